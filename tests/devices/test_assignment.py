import itertools
import math

import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

from graphpass.devices.assignment import Assignment, assign_devices, load_assignment
from graphpass.devices.rings import ring
from graphpass.devices.topology import Core, Topology, load_topology
from graphpass.messages.errors import OptionError

SLICES = ["v2-8", "v3-32", "v4-8", "v4-32", "v5p-64", "v5e-1", "v5e-8", "v6e-32", "v5e:6x2"]


def beside(a, b):
    return sum(abs(p - q) for p, q in zip(a[:3], b[:3], strict=True)) <= 1


def test_a_walk_closes_whenever_a_grid_has_such_a_cycle():
    for grid in itertools.product(range(1, 6), range(1, 6), range(1, 4)):
        for count in range(1, math.prod(grid) + 1):
            cells = ring(grid, count)
            assert len(set(cells)) == count
            assert all(0 <= at < size for c in cells for at, size in zip(c, grid, strict=True))
            assert all(beside(a, b) for a, b in itertools.pairwise(cells))
            if count % 2 == 0 and max(grid) < math.prod(grid):
                assert beside(cells[0], cells[-1]), (grid, count)


@pytest.mark.parametrize("name", SLICES)
def test_every_demand_that_fits_gets_adjacent_cores_and_neighbouring_replicas(name):
    topology = load_topology(name)
    for size in range(1, min(len(topology.cores), 9) + 1):
        for replicas in range(1, len(topology.cores) // size + 1):
            found = assign_devices(topology, replicas, size)
            assert (found.replicas, found.cores_per_replica) == (replicas, size)
            for cores in found.cores:
                assert all(beside(a, b) for a, b in itertools.pairwise(cores))
            for here, there in itertools.pairwise(found.cores):
                assert any(beside(a, b) for a in here for b in there)
            closes = any(beside(a, b) for a in found.cores[0] for b in found.cores[-1])
            assert found.is_ring == closes
            assert closes or (replicas * size % 2 and topology.mesh_shape[3] == 1)


def test_a_whole_pod_is_one_ring():
    assert assign_devices(load_topology("v5p-12288"), 6144).is_ring


def test_a_small_job_on_a_pod_stays_on_one_host():
    topology = load_topology("v5e-256")
    assert {topology.host_of(cores[0]) for cores in assign_devices(topology, 4).cores} == {0}


def test_a_replica_of_four_is_a_square():
    found = assign_devices(load_topology("v5e-8"), 2, 4)
    assert found.device_ids == ((0, 1, 3, 2), (4, 5, 7, 6))


def test_devices_missing_from_a_dump_are_left_out():
    present = (Core(1, 0, 0, 0), Core(0, 1, 0, 0))
    topology = Topology((2, 2, 1, 1), (present,))
    assert assign_devices(topology, 2).device_ids == ((1,), (2,))
    with pytest.raises(OptionError, match="has gaps"):
        assign_devices(topology, 1, 2)


@given(st.data())
def test_coordinates_and_proto_convert_exactly(data):
    topology = load_topology(data.draw(st.sampled_from(SLICES)))
    cores = data.draw(st.permutations(topology.cores))
    size = data.draw(st.integers(1, len(cores)))
    replicas = data.draw(st.integers(1, len(cores) // size))
    flat = tuple(at for core in cores[: replicas * size] for at in core)
    proto = Assignment.from_coordinates(topology, flat, replicas, size).to_proto()
    assert Assignment.from_proto(topology, proto).coordinates == flat


@pytest.mark.parametrize(
    ("name", "replicas", "size"), [("v3-32", 8, 4), ("v4-32", 16, 1), ("v5e-16", 3, 2)]
)
def test_tensorflow_accepts_assignments(tf, name, replicas, size):
    ours = assign_devices(load_topology(name), replicas, size)
    theirs = tf.tpu.experimental.DeviceAssignment(
        tf.tpu.experimental.Topology(ours.topology.serialize()),
        np.reshape(ours.coordinates, (replicas, size, 4)),
    )
    for replica, logical in itertools.product(range(replicas), range(size)):
        core = ours.cores[replica][logical]
        task = ours.topology.host_of(core)
        expected = f"/task:{task}/device:TPU:{ours.topology.hosts[task].index(core)}"
        assert theirs.tpu_device(replica, logical) == expected


def test_files_are_read_in_both_forms(tmp_path):
    found = assign_devices(load_topology("v3-8"), 4, 2)
    (tmp_path / "a").write_bytes(found.serialize())
    (tmp_path / "b").write_text(text_format.MessageToString(found.to_proto()))
    assert [load_assignment(tmp_path / name, found.topology) for name in "ab"] == [found, found]


@pytest.mark.parametrize(
    ("replicas", "computations", "ids", "cause"),
    [
        (2, 1, [0, 4], "v5e-4 has no device with id 4"),
        (2, 1, [0, -1], "no device with id -1"),
        (2, 1, [1, 1], r"device 1 at \(1,0,0,0\) is used twice, by replica 0 and by replica 1"),
        (3, 1, [0, 1], "replica_count is 3, but a computation lists 2 devices"),
        (2, 2, [0, 1], "computation_count is 2, but there are 1 computation_devices"),
        (0, 1, [], "the number of replicas is 0"),
        (5, 1, [0, 1, 2, 3, 4], "5 replicas need 5 devices, but v5e-4 has 4"),
    ],
)
def test_a_misfit_names_its_cause(tmp_path, replicas, computations, ids, cause):
    path = tmp_path / "assignment.pbtxt"
    path.write_text(
        f"replica_count: {replicas} computation_count: {computations} "
        f"computation_devices {{ replica_device_ids: {ids} }}"
    )
    with pytest.raises(OptionError, match=f"assignment.pbtxt does not fit: .*{cause}"):
        load_assignment(path, load_topology("v5e-4"))


def test_too_many_replicas_for_megacore_says_why():
    with pytest.raises(OptionError, match=r"v4-8 has 4 \(each chip's two cores act as one"):
        assign_devices(load_topology("v4-8"), 8)
