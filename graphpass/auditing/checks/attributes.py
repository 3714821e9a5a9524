"""Structure: attributes and constants that do not fit their op."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from graphpass.auditing.attribute_limits import LIMITS, container_faults
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import EXPORT_AGAIN, rule
from graphpass.ir import ARG, Node
from graphpass.ir.attrs import decode_attr
from graphpass.ir.tensors import constant_tensor, tensor_bytes
from graphpass.schema import dtypes
from graphpass.schema.messages import Message
from graphpass.schema.ops import op_defs
from graphpass.schema.releases import releases, releases_lacking

# tf.version.GRAPH_DEF_VERSION, in the newest of the releases.
_GRAPH_VERSION = 2474
_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}
_SIZED = dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL, dtypes.COMPLEX64, dtypes.COMPLEX128}


class _Declared(NamedTuple):
    """An attribute's definition. `field` is where an AttrValue, or its list, holds the items."""

    kind: str
    field: str
    is_list: bool
    required: bool
    allowed: frozenset[object]
    minimum: int | None


@rule("STR008", "error", EXPORT_AGAIN)
def bad_attribute(subject: AuditedGraph) -> Iterator[Hit]:
    """An attribute is missing, is of the wrong kind, or has a value that its op does not allow.

    TensorFlow refuses the node. An attribute that the op does not have is a warning: TensorFlow
    ignores it, so the node may compute something else than its author meant.
    """
    for op, places in subject.by_op.items():
        if op == ARG or op not in op_defs() or op in subject.meta.functions:
            continue
        declared = _declared(op)
        required = [name for name, attr in declared.items() if attr.required]
        sound = set[int]()
        for graph, node in places:
            if id(node.attrs) in sound:
                continue
            faults = [(name, "is missing") for name in required if name not in node.attrs]
            for name in node.attrs:
                if name in declared:
                    if fault := _value_fault(declared[name], node.attrs[name]):
                        faults.append((name, fault))
                elif not name.startswith("_") and not releases_lacking(op, name):
                    yield at(graph, node, f"{op} has no attribute {name}", "warning")
            if "parallel_iterations" in declared and _has_no_iterations(node):
                faults.append(("parallel_iterations", "must be at least 1"))
            if not faults and all(name in declared or name[:1] == "_" for name in node.attrs):
                sound.add(id(node.attrs))
            for name, fault in faults:
                message = f"the attribute {name} of {op} {fault}"
                yield at(graph, node, message, subject.gravity(graph.name))


@rule("STR030", "error", EXPORT_AGAIN)
def refused_attribute(subject: AuditedGraph) -> Iterator[Hit]:
    """An attribute has a value that the op's definition allows, and that no kernel takes.

    Examples are a stride of 0, an equation that does not fit its operands, and a regular expression
    with a look-ahead. It is a warning at a node that nothing runs.
    """
    for op in subject.by_op:
        limits = LIMITS.get(op, container_faults if _is_in_container(op) else None)
        if limits is None:
            continue
        faults: dict[object, list[str]] = {}
        for graph, node in subject.by_op[op]:
            if node.kind not in faults:
                faults[node.kind] = []
                # STR008 reports one of the wrong kind.
                with contextlib.suppress(AttributeError, TypeError):
                    faults[node.kind] += limits(node)
            for fault in faults[node.kind]:
                is_run = graph.name in subject.running.paths or node.name in subject.running.names
                yield at(graph, node, f"in {op}, {fault}", None if is_run else "warning")


@rule("STR009", "error", "Export the model again with its weights.")
def bad_constant(subject: AuditedGraph) -> Iterator[Hit]:
    """A constant's content does not fit its dtype and shape.

    TensorFlow cannot make the tensor. Graphs that were stripped of weights for display have this.
    """
    for graph, node in subject.nodes_of("Const"):
        if fault := node.derived(_constant_fault):
            yield at(graph, node, fault, subject.gravity(graph.name))


@rule("STR010", "error", "Export the model again with a current TensorFlow.")
def retired_op(subject: AuditedGraph) -> Iterator[Hit]:
    """An op was retired at or before the GraphDef version that the model declares.

    TensorFlow runs such an op only in graphs that are older than its retirement. It also refuses a
    graph that asks for a newer reader.
    """
    versions = subject.meta.graph_source.versions
    producer = versions.producer
    if versions.min_consumer > _GRAPH_VERSION or _GRAPH_VERSION in versions.bad_consumers:
        fix = "Serve it with the TensorFlow that exported it."
        yield Hit(f"the graph refuses TensorFlow {releases()[-1]} as its reader", fix=fix)
    for op, places in subject.by_op.items():
        definition = op_defs().get(op)
        if definition is not None and 0 < definition.deprecation.version <= producer:
            message = f"{op} was retired in GraphDef version {definition.deprecation.version}"
            for graph, node in places:
                yield at(graph, node, message, subject.gravity(graph.name))


@cache
def _declared(op: str) -> dict[str, _Declared]:
    found = {}
    for attr in op_defs()[op].attr:
        item = attr.type.removeprefix("list(").removesuffix(")")
        allowed = attr.allowed_values.list
        found[attr.name] = _Declared(
            attr.type,
            _FIELDS.get(item, item),
            item != attr.type,
            not attr.HasField("default_value"),
            frozenset((*allowed.type, *allowed.s)),
            attr.minimum if attr.has_minimum else None,
        )
    return found


def _is_in_container(op: str) -> bool:
    """A variable's handle is the one that takes any."""
    return op in op_defs() and op != "VarHandleOp" and "container" in _declared(op)


def _value_fault(attr: _Declared, value: Message) -> str | None:
    held = value.WhichOneof("value")
    if held == "placeholder":
        return None
    if attr.is_list:
        # Early graphs wrote an empty list as no value at all.
        others = [f for f, _ in value.list.ListFields() if f.name != attr.field]
        if held not in ("list", None) or others:
            return f"must be a {attr.kind}"
        items = getattr(value.list, attr.field)
        if attr.minimum is not None and len(items) < attr.minimum:
            return f"has {len(items)} items, and needs {attr.minimum}"
    elif held != attr.field:
        return f"must be of the kind {attr.kind}"
    elif attr.minimum is not None and held == "i" and value.i < attr.minimum:
        return f"is {value.i}, and must be at least {attr.minimum}"
    else:
        items = (getattr(value, held),)
    if attr.field == "type":
        for item in items:
            if not item or (attr.allowed and item not in attr.allowed):
                return f"cannot be {dtypes.name(item)}"
    elif attr.allowed and not attr.allowed.issuperset(items):
        return f"cannot be {decode_attr(value)!r}"
    return None


def _has_no_iterations(node: Node) -> bool:
    """The op sets no minimum, but the executor crashes on a TF1 loop, and refuses to make one."""
    count = node.attr("parallel_iterations")
    is_tf1 = node.op in ("Enter", "RefEnter") or bool(node.attr("_lower_using_switch_merge"))
    return is_tf1 and isinstance(count, int) and count < 1


def _constant_fault(node: Node) -> str | None:
    tensor = constant_tensor(node)
    if tensor is None:
        return None
    if isinstance(dtype := node.attr("dtype"), int) and dtype != tensor.dtype:
        return f"is declared {dtypes.name(dtype)}, and holds {dtypes.name(tensor.dtype)}"
    if any(dim.size < 0 for dim in tensor.tensor_shape.dim):
        return "holds a tensor with an unknown dimension"
    size, needed = len(tensor.tensor_content), tensor_bytes(tensor)
    if tensor.dtype in _SIZED and size and needed and size != needed:
        return f"holds {size:,} bytes where its dtype and shape need {needed:,}"
    return None
