"""What a MetaGraph's restore op puts where, and a new saver for a part of that."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphpass.analysis.variables import resource_name
from graphpass.edit.context import location
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.edit import Builder, Names
from graphpass.ir.inline import inline_calls
from graphpass.ir.tensors import constant_values
from graphpass.messages.errors import NotApplicableError
from graphpass.ops import Trait, has
from graphpass.ops.effects import is_removable
from graphpass.schema import dtypes
from graphpass.schema.families import VARIABLE_OPS

_IMPORTS = {"LookupTableImport": "LookupTableExport", "LookupTableImportV2": "LookupTableExportV2"}
# Unlike other tables these have inputs: the keys that mark a free slot.
DENSE_TABLES = ("MutableDenseHashTable", "MutableDenseHashTableV2")


class Stored(NamedTuple):
    """A tensor of the checkpoint. `part` is a slice such as "10 4 0,5:-", or empty for all."""

    key: bytes
    part: bytes
    dtype: int


class Restored(NamedTuple):
    """A variable with its value, or a table with its keys and values. `op` puts them there."""

    state: Node
    op: str
    tensors: tuple[Stored, ...]


def restored(meta: MetaGraph) -> list[Restored]:
    """Raises `NotApplicableError` for a restore op that does anything else."""
    found, others = restore_steps(meta)
    if others:
        raise NotApplicableError(f"its restore op runs {others[0]}")
    return found


def restore_steps(meta: MetaGraph) -> tuple[list[Restored], list[str]]:
    """What the restore op copies from the checkpoint, and the location of all else that it does."""
    running = meta.graph.upstream(meta.restore_nodes)
    graph = inline_calls(
        meta, meta.graph, lambda call: call.name in running, meta.restore_nodes
    ).graph
    running = graph.upstream(meta.restore_nodes)
    found, others = [], []
    lists: dict[str, tuple[bytes, ...] | None] = {}
    for node in (node for name, node in graph.nodes.items() if name in running):
        if has(node.op, Trait.ASSIGNS) or node.op in _IMPORTS:
            state = meta.graph.nodes.get(graph.copied_from(node.inputs[0]).node)
            tensors = [_stored(graph, graph.copied_from(ref), lists) for ref in node.inputs[1:]]
            if state and _is_state(state, node) and None not in tensors:
                found.append(Restored(state, node.op, tuple(filter(None, tensors))))
                continue
        elif (
            is_removable(node)
            or not node.inputs
            or node.op in ("RestoreV2", "PlaceholderWithDefault", *DENSE_TABLES)
        ):
            continue
        others.append(location(graph, node))
    return found, others


def stored_variable_keys(items: Iterable[Restored]) -> dict[tuple[str, str], str]:
    """The checkpoint's key for each variable, by its `resource_name`."""
    variables = (item for item in items if item.state.op in VARIABLE_OPS)
    return {
        resource_name(v.state): v.tensors[0].key.decode(errors="surrogateescape") for v in variables
    }


def _is_state(state: Node, write: Node) -> bool:
    if write.op in _IMPORTS:
        return not state.inputs or state.op in DENSE_TABLES
    return state.op in VARIABLE_OPS


def _stored(graph: Graph, ref: Ref, lists: dict[str, tuple[bytes, ...] | None]) -> Stored | None:
    node = graph.nodes[ref.node]
    if node.op != "RestoreV2":
        return None
    types, texts = node.output_dtypes(), []
    for name in (graph.copied_from(given).node for given in node.inputs[1:]):
        if name not in lists:
            lists[name] = constant_values(graph.nodes[name], len(types))
        if (values := lists[name]) is None or len(values) != len(types):
            return None
        texts.append(values[ref.port])
    return Stored(texts[0], texts[1], types[ref.port])


def add_restoring(builder: Builder, item: Restored, values: Sequence[Ref]) -> str:
    """Add the node that puts these values in the variable or table."""
    types = [tensor.dtype for tensor in item.tensors]
    keys = {"Assign": ("T",), "AssignVariableOp": ("dtype",)}.get(item.op, ("Tin", "Tout"))
    attrs = dict(zip(keys, types, strict=True))
    node = builder.add(item.op, Ref(item.state.name), *values).node
    builder.nodes[-1] = builder.nodes[-1].with_attrs(**attrs)
    if item.op == "Assign" and None in (item.state.attr("shape") or (None,)):
        builder.nodes[-1] = builder.nodes[-1].with_attrs(validate_shape=False)
    return node


def with_saver(graph: Graph, filename: Ref, items: Sequence[Restored]) -> tuple[Graph, str, str]:
    """`graph` with nodes that save and restore `items`, the save tensor and the restore op."""
    builder = Builder(Names(graph.nodes), "saver/")
    tensors = [tensor for item in items for tensor in item.tensors]
    keys = builder.constant([tensor.key for tensor in tensors], dtypes.STRING)
    parts = builder.constant([tensor.part for tensor in tensors], dtypes.STRING)
    types = [tensor.dtype for tensor in tensors]
    read = builder.add("RestoreV2", filename, keys, parts, dtypes=types).node
    ports = (Ref(read, port) for port in range(len(tensors)))
    writes = [add_restoring(builder, i, [next(ports) for _ in i.tensors]) for i in items]
    restore = builder.add("NoOp", name="restore_all", controls=writes)
    values = [value for item in items for value in _current(builder, item)]
    save = builder.add("SaveV2", filename, keys, parts, *values, dtypes=types)
    saved = builder.add("Identity", filename, name="saved", controls=[save.node], T=dtypes.STRING)
    nodes = {**graph.nodes, **{node.name: node for node in builder.nodes}}
    return replace(graph, nodes=nodes), str(saved), restore.node


def _current(builder: Builder, item: Restored) -> list[Ref]:
    state, types = Ref(item.state.name), [tensor.dtype for tensor in item.tensors]
    if item.op in _IMPORTS:
        export = builder.add(_IMPORTS[item.op], state, Tkeys=types[0], Tvalues=types[1])
        return [export, Ref(export.node, 1)]
    return [state if item.op == "Assign" else builder.add("ReadVariableOp", state, dtype=types[0])]
