"""Which attributes count. One that this file does not excuse is compared exactly.

Those of a computing op are part of its term. Those of what a proof looks through, such as a copy,
a call or a function, are marks, and both models must have the same marks at the same values.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import TypeAlias

from graphpass.diffing.values import canonical, wire_fields
from graphpass.ir import Graph, Node
from graphpass.ops.calls import IMPLEMENTS, PARTNERS, PREFERRED_DEVICE
from graphpass.schema.messages import Message

Attrs: TypeAlias = tuple[tuple[str, Hashable], ...]


def _each(field: str, *keys: str) -> dict[str, str]:
    return dict.fromkeys(keys, field)


# Each with the field that must hold its value, since TensorFlow refuses or misreads another.
_EXCUSED = {
    # Stated shapes are checked on their own.
    **_each("list", "_output_shapes", "_handle_dtypes", "_handle_shapes"),
    # Only Python reads these, while it traces or differentiates.
    **_each("list", "_read_only_resource_inputs", "_collective_manager_ids"),
    **_each("b", "_has_manual_control_dependencies", "_acd_function_control_output"),
    **_each("s", "_user_specified_name", "_gradient_op_type"),
    **_each("i", "_num_original_outputs"),
    # They place an op, or keep an optimiser from it. The audit finds those that cannot be met.
    **_each("list", "_class"),
    **_each("b", "_grappler_do_not_remove", "_lower_using_switch_merge"),
    # They make a TPU cluster, for which the audit's wiring rules answer.
    **_each("s", "_tpu_replicate", "_replication_info", "_xla_compile_device_type"),
    **_each("s", "_xla_outside_compilation", "_XlaSharding", "_tpu_compilation_status"),
    **_each("s", "_pivot_for_cluster"),
    **_each("b", "_tpu_input_identity", "_tpu_output_identity"),
}
# TensorFlow never reads our own marks, and a proof takes them as hints.
_OURS = ("_graphpass_", "_members")
# The interpreter acts on these where it looks through a node or a function.
_FOLLOWED = {
    **_each("b", "is_constant", "use_node_name_sharing"),
    **_each("s", "frame_name", "shared_name", "container", "debug_name", "message"),
    "value": "tensor",
    "shape": "shape",
    "output_shapes": "list",
    "batch_dims": "i",
}
# Python refuses most others on a function, and a session some on what is no call.
_OF_CALLS = {
    "_input_shapes": "list",
    **_each("b", "_XlaMustCompile", "_noinline", "_tf_data_function"),
    **_each("b", "_disable_call_shape_inference"),
    **_each("s", IMPLEMENTS, PREFERRED_DEVICE, *PARTNERS),
    **_each("s", "_construction_context", "_original_func_name"),
    # Keras 2 leaves these on an RNN's function, for TensorFlow Lite's converter.
    **_each("b", "time_major", "go_backwards"),
}
_ON_NODES = _EXCUSED | _FOLLOWED
_ON_CALLS = _ON_NODES | _OF_CALLS
# In a ConfigProto: the number of devices, their memory, and soft placement.
_PLACING_FIELDS = (1, 6, 7, 18)


def counted(node: Node) -> Attrs:
    """The attributes that mean something, less those at their default."""
    defaults = node.spec.defaults if node.spec else {}
    return tuple(
        (key, canonical(key, value))
        for key, value in sorted(node.attrs.items())
        if not (_is_in(_EXCUSED, key, value) or key.startswith(_OURS) or defaults.get(key) == value)
    )


def undeclared(node: Node) -> Attrs:
    """Those that count, and that the op's definition does not know."""
    declared = node.spec.attr_kinds if node.spec else node.attrs
    return _unfollowed({k: v for k, v in node.attrs.items() if k not in declared}, _known(node))


def unfollowed(node: Node) -> Attrs:
    """Those that count, and that say more than the types, the functions and `_FOLLOWED`."""
    kinds, defaults = (node.spec.attr_kinds, node.spec.defaults) if node.spec else ({}, {})
    return _unfollowed(
        {
            key: value
            for key, value in node.attrs.items()
            if defaults.get(key) != value and not _is_plain(key, kinds.get(key, ""), value)
        },
        _known(node),
    )


def of_function(function: Graph) -> Attrs:
    """Its attributes that count, and the fields of its definition that a proof does not read."""
    return (
        *_unfollowed(function.attrs, _OF_CALLS),
        *(_unread(function.source) if function.source else ()),
    )


def _known(node: Node) -> Mapping[str, str]:
    is_call = node.spec is None or not node.spec.stock or node.spec.takes_functions
    return _ON_CALLS if is_call else _ON_NODES


def _unfollowed(attrs: Mapping[str, Message], known: Mapping[str, str]) -> Attrs:
    return tuple(
        (key, canonical(key, value))
        for key, value in sorted(attrs.items())
        if not (_is_in(known, key, value) or key.startswith(_OURS))
    )


def _is_in(table: Mapping[str, str], key: str, value: Message) -> bool:
    # Some writers leave an empty list out.
    return key in table and (value.WhichOneof("value") or "list") == table[key]


def _is_plain(key: str, kind: str, value: Message) -> bool:
    if "func" in kind:
        return not any(function.attr for function in (value.func, *value.list.func))
    if key == "config_proto" and (fields := wire_fields(value.s)) is not None:
        return all(number in _PLACING_FIELDS or data == b"" for number, data in fields)
    return "type" in kind or (key, kind) == ("N", "int")


def _unread(proto: Message) -> Iterator[tuple[str, Hashable]]:
    signature = proto.signature
    if proto.resource_arg_unique_id:
        yield "resource_arg_unique_id", tuple(sorted(proto.resource_arg_unique_id.items()))
    if sorted(signature.control_output) != sorted(proto.control_ret):
        yield "control_output", tuple(signature.control_output)
    args = (*signature.input_arg, *signature.output_arg)
    is_generic = any(a.type_attr or a.number_attr or a.type_list_attr or a.is_ref for a in args)
    flags = ("is_commutative", "is_aggregate", "allows_uninitialized_input")
    if is_generic or signature.attr or any(getattr(signature, flag) for flag in flags):
        yield "signature", signature.SerializeToString(deterministic=True)
