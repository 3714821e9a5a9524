import pytest

from graphpass.devices.slices import GENERATIONS, slice_names
from graphpass.devices.topology import TopologyProto, load_topology, parse_topology
from graphpass.messages.errors import OptionError

DUMP = """mesh_shape: [1, 2, 1, 1] num_tasks: 1 num_tpu_devices_per_task: 2
device_coordinates: [0, 1, 0, 0,  0, 0, 0, 0]
tpu_hardware_feature { embedding_feature: V2 }"""


@pytest.mark.parametrize(
    ("name", "mesh", "hosts"),
    [
        ("v2-8", (2, 2, 1, 2), 1),
        ("v3-32", (4, 4, 1, 2), 4),
        ("v3-2048", (32, 32, 1, 2), 256),
        ("v4-8", (2, 2, 1, 1), 1),
        ("v4-64", (2, 4, 4, 1), 8),
        ("v4-1536", (8, 8, 12, 1), 192),
        ("v5p-12288", (16, 16, 24, 1), 1536),
        ("v5e-1", (1, 1, 1, 1), 1),
        ("v5litepod-8", (2, 4, 1, 1), 1),
        ("TPU-V6E-128", (8, 16, 1, 1), 32),
        ("v4:2x2x4", (2, 2, 4, 1), 4),
    ],
)
def test_slice_names(name, mesh, hosts):
    topology = load_topology(name)
    assert (topology.mesh_shape, len(topology.hosts)) == (mesh, hosts)


@pytest.mark.parametrize("generation", GENERATIONS.values(), ids=GENERATIONS)
def test_every_preset_has_the_chips_its_name_counts_and_survives_serializing(generation):
    for name in slice_names(generation):
        topology = load_topology(name)
        chips = len(topology.cores) // generation.devices_per_chip
        assert name == f"{generation.name}-{chips * generation.counted_per_chip}"
        assert parse_topology(topology.serialize()) == topology


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_dump_is_read_in_both_forms_and_keeps_its_order_and_features(tmp_path, encoding):
    (tmp_path / "text").write_text(f"# café\n{DUMP}", encoding, newline="\r\n")
    topology = load_topology(tmp_path / "text")
    (tmp_path / "binary").write_bytes(topology.serialize())
    assert load_topology(str(tmp_path / "binary")) == topology
    assert [topology.device_id(core) for core in topology.cores] == [1, 0]
    assert (
        TopologyProto.FromString(topology.serialize()).tpu_hardware_feature.embedding_feature == 2
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("v5e", "use one of v5e-1, v5e-4, v5e-8"),
        ("v5e-3", "not the size of a v5e slice"),
        ("v4-4", "use one of v4-8, v4-16"),
        ("v5e:2x2x2", "such as v5e:2x4"),
        ("v9-8", "not a TPU that graphpass knows"),
        ("absent.pb", "neither a slice name nor a file"),
        (".", "Is a directory"),
    ],
)
def test_bad_names(name, cause):
    with pytest.raises(OptionError, match=cause):
        load_topology(name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is not a TopologyProto"),
        ("mesh: 2", 'no field named "mesh"'),
        (DUMP.replace("[1, 2, 1, 1]", "[1, 2, 1]"), "not four positive sizes"),
        (DUMP.replace("[1, 2, 1, 1]", "[99999, 99999, 1, 1]"), "more cores than any TPU pod"),
        (DUMP.replace("[1, 2, 1, 1]", "[2, 1, 1, 1]"), "outside the mesh"),
        (DUMP.replace("[0, 1,", "[0, 0,"), "listed 2 times"),
        (DUMP.replace("num_tasks: 1", "num_tasks: 2"), "need 16 numbers"),
        (DUMP.replace("num_tasks: 1", "num_tasks: 0"), "0 tasks"),
    ],
)
def test_bad_dumps(tmp_path, content, cause):
    (tmp_path / "dump").write_text(content)
    with pytest.raises(OptionError, match=f"dump .*{cause}"):
        load_topology(tmp_path / "dump")
