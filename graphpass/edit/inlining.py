"""Replace calls by the bodies of their functions, where that loses nothing."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TypeVar

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.selection import by_preference
from graphpass.analysis.tensor_paths import TensorPaths, UnknownTensorError
from graphpass.devices.clusters import CLUSTER_ATTR
from graphpass.ir import Graph, MetaGraph, Model, Node, Ref
from graphpass.ir.edit import only
from graphpass.ir.inline import inline_calls
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable

# An edit gives a model of the class that it was given, such as the public one.
ModelT = TypeVar("ModelT", bound=Model)
# Inlining would lose these: compilation by XLA, the choice of a cuDNN kernel, a TPU cluster.
_KEEPS_A_CALL = ("_XlaMustCompile", "_noinline", "api_implements", CLUSTER_ATTR)


def inlinable(meta: MetaGraph) -> MetaGraph:
    """`meta` without the functions whose calls must stay calls, which hides them from inlining."""
    closed = {name for name, function in meta.functions.items() if _is_marked(function)}
    for graph in meta.graphs():
        # Two copies of a cluster in one graph would share its name, and so be one.
        if any(node.op == "TPUReplicateMetadata" for node in graph.nodes.values()):
            closed.add(graph.name)
        closed.update(c for n in graph.nodes.values() if _is_marked(n) for c in meta.callees(n))
    return replace(meta, functions={n: f for n, f in meta.functions.items() if n not in closed})


def flattened(
    meta: MetaGraph, graph: Graph, calls: Collection[str], keep: Collection[str]
) -> Graph:
    """`graph` with these calls inlined. The constants of a body could not enter a TF1 loop."""
    guarded = inside_control_flow(graph)
    wanted = {name for name in calls if name not in guarded}
    named = () if graph.name else keep
    flat = inline_calls(meta, graph, lambda call: call.name in wanted, named).graph
    # Left alone, a part of a body that nothing uses would look like an output of the model.
    return graph if flat is graph else only(flat, flat.upstream([*graph.nodes, *flat.exits()]))


def with_tensors_at_the_top(model: ModelT, meta: MetaGraph, names: Iterable[str]) -> ModelT:
    """The model with the calls inlined that hold these tensors, in the first signature with all."""
    keys = {key for one in meta.signatures.values() for key in (*one.inputs, *one.outputs)}
    inner = [n for n in names if Ref.parse(n).node not in meta.graph.nodes and n not in keys]
    misses = []
    for running in (
        [*map(meta.graph.run_by, by_preference(meta)), meta.graph.nodes] if inner else ()
    ):
        paths, calls, opened = TensorPaths(meta, running), set[str](), list[Graph]()
        try:
            for name in inner:
                frame = paths.find(name)[0].frame
                above = [*frame.calls_above()]
                calls.update(call.name for _, call in above[-1:])
                opened += (one.graph for one in (frame, *(f for f, _ in above)) if one.graph.name)
        except OptionError as error:
            misses.append(f"{model.label}: --inputs or --outputs names {printable(name)}, {error}")
            if isinstance(error, UnknownTensorError):
                continue
            raise OptionError(misses[-1]) from None
        flat = flattened(inlinable(meta).with_graphs(opened), meta.graph, calls, meta.graph.nodes)
        return model.with_metagraph(meta, meta.with_graphs([flat])) if calls else model
    if misses:
        raise OptionError(misses[0])
    return model


def _is_marked(item: Graph | Node) -> bool:
    return any(item.attrs[key].b or item.attrs[key].s for key in _KEEPS_A_CALL if key in item.attrs)
