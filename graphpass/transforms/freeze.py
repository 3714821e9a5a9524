"""The `freeze` pass."""

from dataclasses import replace

from graphpass import edit
from graphpass.analysis.restoring import DENSE_TABLES, Restored, Stored
from graphpass.analysis.variables import read_only_variables, resource_name
from graphpass.analysis.write_backs import without_write_backs
from graphpass.devices.clusters import uses_tpu
from graphpass.devices.hosts import replica_calls
from graphpass.edit.context import PassContext, captured_constants, location
from graphpass.edit.inlining import flattened, inlinable
from graphpass.edit.metagraph_def import with_metagraph_def
from graphpass.edit.objects import has_objects
from graphpass.edit.saver import add_restoring, restored
from graphpass.edit.trimming import require_entry, trimmed
from graphpass.edit.weights import checkpoint_of, stored_bytes, stored_value, stored_variables
from graphpass.io.checkpoint import CheckpointIndex
from graphpass.io.parse import MAX_PROTO_BYTES
from graphpass.io.tensor_data import Array, storage_dtype, tensor_attr
from graphpass.ir import Graph, MetaGraph, Model, Node, Ref
from graphpass.ir.edit import Builder, Names, only
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import in_binary_units, listed, printable
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.families import VARIABLE_OPS
from graphpass.schema.messages import Message
from graphpass.transforms.freeze_handles import Frozen, HandleRemover
from graphpass.transforms.freeze_writes import without_unread_writes
from graphpass.transforms.outcome import Outcome, counts_text, left_alone

# A loader adds nodes of its own, and copies the graph into larger messages.
_MOST_BYTES = 0.95 * MAX_PROTO_BYTES
# In a text file, a byte may be written as an escape of four characters.
_TEXT_GROWTH = 4
# The peak memory of a frozen ResNet50 or DistilBERT, in sizes of its weights.
_COPIES = 14
_COSTLY_BYTES = 2**23
_WRITTEN = (
    "a request may write such state, which starts from its stored value (if only training does, "
    "put `-p prune --signature NAME` or `-p 'bind(FLAG=false)' -p fold-constants` first)"
)


def freeze(context: PassContext) -> Outcome:
    """Turn variables into constants and inline calls. Tables and assets keep working.

    That reaches into loops and branches. The checkpoint goes, and so does what no output needs.
    Each weight is checked against its checksum, also with `--no-verify`. Large constants cost much
    memory and time at load, and a note says how much. `unfreeze` is the reverse.

    In a SavedModel, a variable that requests write stays one, as the state of a stateful LSTM does,
    and the init op gives it its stored value. A write outside loops and branches is dropped if no
    output depends on it, as with the seed of a Keras LSTM.

    Refused: written variables in another format or with nothing else to freeze, no V2 checkpoint, a
    model converted for TPU serving, or a graph past 95% of 2 GiB.
    """
    meta = context.meta
    ends = [ref.node for s in context.signatures for ref in (*s.fetched, *s.fed)]
    starts = [*meta.init_nodes, *(ref.node for ref, _ in meta.assets)]
    graph = only(meta.graph, _with_table_initializers(meta, meta.graph.upstream([*ends, *starts])))
    items = _restored_in(meta, graph)
    serving = graph.upstream(ends)
    captures = [
        name
        for name in captured_constants(meta)
        if name in serving and graph.dtype(Ref(name)) in dtypes.FLOATS
    ]
    _require_values(context, graph, items)
    if not items and not captures:
        return Outcome(context.model, "no output needs anything from a checkpoint")
    require_entry(context)
    values = {}
    if items:
        index = checkpoint_of(context.model)
        _require_room(context, index, items)
        values = {t: stored_value(index, t) for item in items for t in item.tensors}
    variables = {resource_name(i.state) for i in items if i.state.op in VARIABLE_OPS}
    tables = [item for item in items if item.state.op not in VARIABLE_OPS]

    graph = flattened(inlinable(meta), graph, serving, {*ends, *starts, *meta.collected_nodes})
    stored = stored_variables(graph, items)
    graph = without_write_backs(graph, frozenset(stored))
    graph, unread = without_unread_writes(context, graph, stored, ends)
    state = _state_among(context, graph, stored, items)
    variables -= (kept := {resource_name(item.state) for item in state})
    stored = {n: t for n, t in stored.items() if resource_name(graph.nodes[n]) not in kept}
    frozen = {Ref(name): Frozen(name, t.dtype, values[t].shape) for name, t in stored.items()}
    remover = HandleRemover(context)
    graph = remover.run(graph, frozen)
    _require_no_handle_outside(context, graph, frozen, variables)
    graph, new_init = _with_imports(meta, graph, [*tables, *state], values)
    model = trimmed(
        context.model, meta.with_graphs([graph, *remover.functions.values()]), meta.signatures, None
    )
    if new_init:
        model = with_metagraph_def(model, lambda proto: _set_init_op(proto, model.kind, new_init))
    # The weights come last, so that the steps above do not copy them.
    model = with_constants(replace(context, model=model), stored, values)
    frozen_kinds = counts_text(
        (len(variables), "variable"), (len(tables), "table"), (len(captures), "captured constant")
    )
    notes = [*left_alone(((item.state.name, _WRITTEN) for item in state), "variable")]
    if (size := sum(value.nbytes for value in values.values())) >= _COSTLY_BYTES:
        notes.append(
            f"the graph now holds {in_binary_units(size)} of weights, which TensorFlow copies as "
            f"it loads: expect about {in_binary_units(size * _COPIES)} of memory, and a first "
            "answer several times later; `graphpass optimize` folds into the checkpoint instead"
        )
    if unread:
        notes.append(f"dropped the writes to {listed(unread, 3)}, on which no output depends")
    if new_init and model.kind != "savedmodel":
        notes.append(f"run the node {new_init} to fill the tables")
    summary = f"froze {frozen_kinds}, and removed what no output needs"
    return Outcome(
        model, summary, tuple(notes), objects=context.model if has_objects(meta) else None
    )


def _state_among(
    context: PassContext, graph: Graph, stored: dict[str, Stored], items: list[Restored]
) -> list[Restored]:
    """The variables that stay so. Only a SavedModel's loader will give them their values."""
    if context.model.kind != "savedmodel":
        return []
    read_only = read_only_variables(context.meta.with_graphs([graph]), graph.nodes)
    written = {resource_name(graph.nodes[name]) for name in stored if name not in read_only}
    if all(resource_name(graph.nodes[name]) in written for name in stored):
        return []
    return [item for item in items if resource_name(item.state) in written]


def _with_table_initializers(meta: MetaGraph, kept: set[str]) -> set[str]:
    """Without an init op, a table's own initialiser is what callers run."""
    fills = (
        node.name
        for node in meta.graph.nodes.values()
        if has(node.op, Trait.FILLS_TABLE) and node.inputs[0].node in kept
    )
    restoring = meta.graph.downstream(
        n.name for n in meta.graph.nodes.values() if has(n.op, Trait.RESTORES)
    )
    return kept | meta.graph.upstream(
        n for n in fills if n not in restoring and not meta.init_nodes
    )


def _restored_in(meta: MetaGraph, graph: Graph) -> list[Restored]:
    states = {
        resource_name(node) for node in graph.nodes.values() if node.spec and node.spec.stateful
    }
    restoring = (meta.graph.nodes[name] for name in meta.graph.upstream(meta.restore_nodes))
    if states.isdisjoint(map(resource_name, restoring)):
        return []
    try:
        return [item for item in restored(meta) if resource_name(item.state) in states]
    except NotApplicableError as error:
        step = "save it again with a current TensorFlow if it is old, or leave it unfrozen"
        if uses_tpu(meta) or replica_calls(meta):
            step = "freeze the model before converting it"
        raise NotApplicableError(
            f"{error}, and so does more than copy tensors from a V2 checkpoint; {step}"
        ) from error


def _require_values(context: PassContext, graph: Graph, items: list[Restored]) -> None:
    """A variable that the init op fills, such as the path of an asset, stays a variable."""
    meta = context.meta
    serving = set().union(
        *(graph.upstream((r.node for r in s.fetched), set(s.fed)) for s in context.signatures)
    )
    known = {resource_name(item.state) for item in items}
    others = [
        node
        for name, node in graph.nodes.items()
        if name in serving and node.op in VARIABLE_OPS and resource_name(node) not in known
    ]
    starting = graph.upstream(meta.init_nodes)
    if unfilled := [node.name for node in others if node.name not in starting]:
        raise NotApplicableError(
            f"no checkpoint holds the variables {listed(unfilled, 3)}; give the SavedModel, or "
            "the .meta file with its checkpoint beside it"
        )
    read_only = read_only_variables(meta, serving) if others else set()
    if written := [node.name for node in others if node.name not in read_only]:
        raise NotApplicableError(
            f"a request writes the variables {listed(written, 3)}, so they cannot be constants; "
            "if only some signatures write, keep the others with `-p prune --signature NAME` first"
        )


def _require_room(context: PassContext, index: CheckpointIndex, items: list[Restored]) -> None:
    """The values must fit in constants, and those in a graph."""
    size = 0
    for item in items:
        for tensor in item.tensors:
            size += stored_bytes(index, tensor)
            if storage_dtype(tensor.dtype) is None and tensor.dtype != dtypes.STRING:
                cause = f"holds a {dtypes.name(tensor.dtype)}, which no constant can"
                raise NotApplicableError(f"{printable(item.state.name)} {cause}; leave it unfrozen")
    size = size * (_TEXT_GROWTH if context.model.text else 1) + context.meta.graph_source.ByteSize()
    if size > _MOST_BYTES:
        raise NotApplicableError(
            f"the frozen graph would take {size / 2**30:.2f} GiB, too near the 2 GiB that "
            "TensorFlow can load; keep the weights in variables"
        )


def _require_no_handle_outside(
    context: PassContext, graph: Graph, frozen: dict[Ref, Frozen], names: set[tuple[str, str]]
) -> None:
    meta = context.meta
    for ref in context.fetched(graph) & frozen.keys():
        if meta.graph.dtype(ref) == dtypes.RESOURCE:
            raise NotApplicableError(
                f"the output {printable(ref)} is a variable's handle; leave it unfrozen"
            )
    for function in map(meta.functions.__getitem__, meta.functions_under(graph.nodes.values())):
        for node in function.nodes.values():
            if node.op in VARIABLE_OPS and resource_name(node) in names:
                raise NotApplicableError(
                    f"{location(function, node)} finds a variable by its name; leave it unfrozen"
                )


def _with_imports(
    meta: MetaGraph, graph: Graph, tables: list[Restored], values: dict[Stored, Array]
) -> tuple[Graph, str]:
    """`graph` with an init op that also fills this state, and its name if it is new."""
    if not tables:
        return graph, ""
    starting = graph.upstream(meta.init_nodes)
    for item in (item for item in tables if item.state.name in starting):
        raise NotApplicableError(
            f"both the checkpoint and the init op use {location(graph, item.state)}; "
            "leave it unfrozen"
        )
    builder, imports = Builder(Names(graph.nodes), "frozen_tables/"), []
    for item in tables:
        refs = [
            builder.add("Const", dtype=t.dtype, value=tensor_attr(values[t], t.dtype))
            for t in item.tensors
        ]
        if item.state.op in DENSE_TABLES:
            # Its keys are a matrix, which the shape function of the import op would refuse.
            refs = [
                builder.add("PlaceholderWithDefault", ref, dtype=tensor.dtype, shape=None)
                for ref, tensor in zip(refs, item.tensors, strict=True)
            ]
        imports.append(add_restoring(builder, item, refs))
    changed: list[Node] = builder.nodes
    name = ""
    if meta.init_nodes != meta.collection_nodes("table_initializer"):
        init = graph.nodes[meta.init_nodes[0]]
        changed.append(replace(init, controls=(*init.controls, *imports)))
    else:
        name = builder.add("NoOp", name="init", controls=(*meta.init_nodes, *imports)).node
    return replace(graph, nodes={**graph.nodes, **{node.name: node for node in changed}}), name


def _set_init_op(proto: Message, kind: str, name: str) -> None:
    key = "saved_model_main_op" if kind == "savedmodel" else "table_initializer"
    proto.collection_def[key].node_list.value[:] = [name]


def with_constants(
    context: PassContext, stored: dict[str, Stored], values: dict[Stored, Array]
) -> Model:
    editor = edit.editors(context)[0]
    for name, tensor in stored.items():
        node, dtype = editor.nodes[name], dtypes.name(tensor.dtype)
        editor.replace(node, node.copy("Const", dtype=dtype, value=values[tensor]))
    return edit.apply(context, [editor])
