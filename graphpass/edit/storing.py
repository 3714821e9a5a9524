"""A SavedModel as one flat graph and a list of what its checkpoint fills, and back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphpass.analysis.restoring import Restored
from graphpass.analysis.variables import read_only_variables, resource_name
from graphpass.edit.context import PassContext
from graphpass.edit.inlining import flattened, inlinable
from graphpass.edit.metagraph_def import with_records
from graphpass.edit.saver import restored, with_saver
from graphpass.edit.trimming import Saver, require_entry, trimmed
from graphpass.io.new_files import NewTensor, with_new_files
from graphpass.ir import Graph, MetaGraph, Model, Node, Ref
from graphpass.ir.edit import Builder, Names, only
from graphpass.messages.errors import NotApplicableError
from graphpass.schema import dtypes
from graphpass.schema.families import VARIABLE_OPS
from graphpass.schema.messages import Message

SaverBuilder = Callable[[Graph, Ref, Sequence[Restored]], tuple[Graph, str, str]]


class Flat(NamedTuple):
    """What requests and the init op run, with its calls inlined, and what that needs restored.

    `steady` are the restored variables, by `resource_name`, that nothing writes or asks for.
    """

    graph: Graph
    items: Sequence[Restored]
    steady: frozenset[tuple[str, str]]


def flat_of(context: PassContext) -> Flat:
    """Raises `NotApplicableError` unless the model's restore op only copies."""
    meta = context.meta
    require_entry(context)
    ends = [ref.node for s in context.signatures for ref in (*s.fetched, *s.fed)]
    named = [*ends, *meta.init_nodes, *(ref.node for ref, _ in meta.assets)]
    graph = only(meta.graph, meta.graph.upstream(named))
    graph = flattened(inlinable(meta), graph, graph.upstream(ends), {*named, *meta.collected_nodes})
    inner = {resource_name(n) for n in meta.nodes_under(graph.nodes.values()) if _is_state(n)}
    states = inner.union(resource_name(node) for node in graph.nodes.values() if _is_state(node))
    try:
        items = [item for item in restored(meta) if resource_name(item.state) in states]
    except NotApplicableError as error:
        raise NotApplicableError(
            f"{error}, and so does more than copy tensors; start from the model as it was exported"
        ) from error
    handles = graph.nodes_of(VARIABLE_OPS.__contains__)
    read_only = read_only_variables(meta.with_graphs([graph]), graph.nodes).difference(ends)
    unsteady = inner.union(resource_name(n) for n in handles if n.name not in read_only)
    variables = (resource_name(item.state) for item in items if item.state.op in VARIABLE_OPS)
    return Flat(graph, items, frozenset(variables) - unsteady)


def _is_state(node: Node) -> bool:
    return node.spec is not None and "shared_name" in node.spec.attr_kinds


def restoring(
    context: PassContext,
    graphs: Iterable[Graph],
    items: Sequence[Restored],
    tensors: Mapping[bytes, NewTensor],
    build: SaverBuilder = with_saver,
) -> Model:
    """The model of these graphs, without objects. It restores `items`, some from new `tensors`."""
    old, saver = context.meta, None
    meta = old.with_graphs(graphs)
    if items:
        graph, filename = _with_handles(old, meta.graph, items)
        graph, *names = build(graph, filename, items)
        meta, saver = meta.with_graphs([graph]), Saver(*names)
    # A loader pays for running an init op even if that does nothing.
    idle = {n for n in old.init_nodes if _is_idle(meta.graph, n) and not old.assets}
    idle = idle if idle == {*old.init_nodes} else set()
    meta = meta.with_graphs([only(meta.graph, meta.graph.nodes.keys() - idle)])

    def record(proto: Message) -> None:
        if idle:
            proto.collection_def.pop("saved_model_main_op", None)
        if items:
            proto.saver_def.filename_tensor_name = str(filename)

    model = with_records(trimmed(context.model, meta, old.signatures, saver), record)
    if not items:
        return model
    keys = frozenset(tensor.key for item in items for tensor in item.tensors)
    model = replace(model, files=replace(model.files, kept_tensors=keys))
    return with_new_files(model, tensors) if tensors else model


def _is_idle(graph: Graph, name: str) -> bool:
    node = graph.nodes.get(name)
    return node is not None and node.op == "NoOp" and not (node.controls or graph.consumers[name])


def _with_handles(old: MetaGraph, graph: Graph, items: Sequence[Restored]) -> tuple[Graph, Ref]:
    """`graph` with the node of each item, and the tensor that a loader feeds the path to."""
    lacking = old.graph.upstream(i.state.name for i in items if i.state.name not in graph.nodes)
    nodes = [*graph.nodes.values(), *only(old.graph, lacking - graph.nodes.keys()).nodes.values()]
    builder = Builder(Names(node.name for node in nodes), "saver/", nodes=nodes)
    filename = builder.constant(b"model", dtypes.STRING)
    return graph.with_nodes(nodes), filename
