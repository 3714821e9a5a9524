import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphpass.devices.assignment import assign_devices
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.devices.topology import load_topology
from graphpass.ir import make_node
from graphpass.ir.attrs import encode_attr
from graphpass.messages.errors import OptionError
from graphpass.schema.ops import op_spec

SPEC = op_spec("TPUReplicateMetadata")
V5E = load_topology("v5e-4")
PLACED = ReplicateMetadata().with_assignment(assign_devices(V5E, 2))


def read(**attrs):
    return ReplicateMetadata.from_node(make_node("metadata", SPEC.name, **attrs))


def test_it_covers_every_attribute_with_the_ops_own_defaults():
    assert set(ReplicateMetadata().describe()) - {"problems"} == set(SPEC.attr_kinds)
    assert read(num_replicas=1, **SPEC.defaults).attrs() == {"num_replicas": 1}


def test_attributes_survive_a_node():
    options = ReplicateMetadata(allow_soft_placement=True, host_compute_core=("text:1",))
    assignment = assign_devices(load_topology("v3-512"), 128, 2)
    metadata = options.with_assignment(assignment).with_precision("float32")
    again = read(**metadata.attrs())
    assert (again, again.problems()) == (metadata, ())
    assert again.decoded_assignment() == assignment


def test_describe_decodes_the_topology_and_the_assignment():
    data = PLACED.describe()
    assert data["topology"] == {"mesh_shape": [2, 2, 1, 1], "hosts": 1, "devices_per_host": 4}
    assert data["device_assignment"]["device_ids"] == [[0], [1]]


@pytest.mark.parametrize(
    ("precision", "encoded"),
    [
        ("default", b""),
        ("bfloat16", b"\x08\x01"),
        ("float32", b"\x08\x02"),
        ("tensor_float32", b"\x08\x03"),
    ],
)
def test_precision_is_field_one_of_the_compile_options(precision, encoded):
    assert ReplicateMetadata().with_precision(precision).tpu_compile_options_proto == encoded
    assert ReplicateMetadata(tpu_compile_options_proto=encoded).matrix_precision == precision


@pytest.mark.parametrize(
    ("attribute", "value", "severity", "cause"),
    [
        ("num_replicas", 0, "error", "at least 1"),
        ("num_cores_per_replica", -1, "error", "at least 1"),
        ("topology", b"\xff", "error", "not a serialized TopologyProto"),
        ("device_assignment", (), "error", "need 8 coordinates, not 0"),
        ("device_assignment", (0,) * 8, "error", "used twice"),
        ("device_assignment", (0, 0, 0, 0, 2, 0, 0, 0), "error", "replica 1 uses (2,0,0,0)"),
        ("use_tpu", False, "warning", "ignored"),
        ("use_tpu", encode_attr("yes"), "error", "must be a boolean"),
        ("computation_shape", (1, 1, 1, 1), "warning", "deprecated"),
        ("padding_map", ("x",), "warning", "deprecated"),
        ("host_compute_core", ("text",), "error", "not of the form"),
        ("host_compute_core", ("text:0", "text:0"), "error", "twice"),
        ("host_compute_core", ("text:1",), "error", "does not have"),
        ("step_marker_location", "START", "error", "none of STEP_MARK_AT_ENTRY"),
        ("tpu_compile_options_proto", b"\x08\x09", "error", "known precision"),
        ("use_shardy_partitioner", True, "warning", "no effect"),
    ],
)
def test_each_fault_is_one_problem(attribute, value, severity, cause):
    (problem,) = read(**PLACED.attrs() | {attribute: value}).problems()
    assert (problem.attribute, problem.severity) == (attribute, severity)
    assert cause in problem.message


def test_problems_on_a_given_slice():
    assert PLACED.problems(V5E) == ReplicateMetadata(num_replicas=4).problems(V5E) == ()
    assert "but v3-8 is a 2x2x1x2 mesh" in PLACED.problems(load_topology("v3-8"))[0].message
    assert "1 or all 4 devices" in ReplicateMetadata(num_replicas=2).problems(V5E)[0].message


def test_invalid_metadata_is_never_written():
    with pytest.raises(OptionError, match="device_assignment: it is set, but topology is empty"):
        ReplicateMetadata(device_assignment=(0, 0, 0, 0)).attrs()


NUMBERS = st.integers(-(2**40), 2**40)
VALUES = NUMBERS | st.booleans() | st.binary() | st.lists(NUMBERS) | st.lists(st.binary())


@given(st.dictionaries(st.sampled_from(sorted(SPEC.attr_kinds)), VALUES.map(encode_attr)))
def test_any_node_can_be_read_and_described(attrs):
    metadata = read(**attrs)
    assert len(json.loads(json.dumps(metadata.describe()))["problems"]) == len(metadata.problems())
