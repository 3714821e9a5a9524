"""Move nodes that were inlined from a compiled function into compiled functions again."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from graphpass.analysis.cost import only_copies
from graphpass.conversion.mirrored_weights import add_call
from graphpass.ir import Graph, Node, Origin, Ref
from graphpass.ir.attrs import encode_attr
from graphpass.ir.edit import Builder, Names, only, rewired
from graphpass.ir.marks import COMPILED_ATTR, MUST_COMPILE, NOINLINE
from graphpass.ir.tensors import constant_values
from graphpass.planning.stages import Stages
from graphpass.schema import dtypes


def with_xla_calls(graph: Graph, chosen: Collection[str], function_names: Names) -> list[Graph]:
    """`graph`, without marks, and the fewest compiled functions that hold its `chosen` nodes.

    Nodes of different calls stay apart, since a request may have the inputs of only one.
    """
    groups = _groups(graph, chosen)
    nodes = {name: node.without_attrs(COMPILED_ATTR) for name, node in graph.nodes.items()}
    graph = replace(graph, nodes=nodes)
    builder, functions = Builder(Names(nodes)), []
    owner = {name: index for index, group in enumerate(groups) for name in group}
    leaving: list[dict[Ref, None]] = [{} for _ in groups]
    reads = [(owner.get(name), ref) for name, node in nodes.items() for ref in node.inputs]
    for reader, ref in (*reads, *((None, result.ref) for result in graph.results)):
        if owner.get(ref.node, reader) != reader:
            leaving[owner[ref.node]][ref] = None

    moved: dict[Ref, Ref] = {}
    calls: dict[str, str] = {}
    for group, outputs in zip(groups, leaving, strict=True):
        inside = {**_small_integers(graph, group), **group}
        members = [nodes[name] for name in inside]
        inputs = list(dict.fromkeys(r for n in members for r in n.inputs if r.node not in inside))
        waits = list(dict.fromkeys(c for n in members for c in n.controls if c not in inside))
        name = function_names.fresh("graphpass_compiled")
        functions.append(_function(name, graph, members, inputs, outputs))
        device = next((node.device for node in members if node.device), "")
        on_device = builder.within(name, device)
        call = add_call(on_device, functions[-1], inputs, waits, _XlaMustCompile=True).node
        moved |= {ref: Ref(call, port) for port, ref in enumerate(outputs)}
        calls |= dict.fromkeys(group, call)

    def data(ref: Ref) -> Ref:
        return moved.get(ref, ref)

    rest = (node for node in (*nodes.values(), *builder.nodes) if node.name not in owner)
    graph = replace(
        graph.with_nodes(rewired(node, data, lambda n: (calls.get(n, n),)) for node in rest),
        results=tuple(result._replace(ref=data(result.ref)) for result in graph.results),
        control_results={key: calls.get(n, n) for key, n in graph.control_results.items()},
    )
    return [only(graph, graph.nodes), *functions]


def _groups(graph: Graph, chosen: Collection[str]) -> list[Mapping[str, None]]:
    """Sets of nodes that no path leaves and enters again, each in dependency order."""
    nodes = graph.nodes
    able = {
        name
        for name in chosen
        if nodes[name].inputs and dtypes.STRING not in nodes[name].types.dtypes
    }
    # A tensor list cannot enter or leave a compiled function.
    ties = [
        (ref.node, name)
        for name, node in nodes.items()
        for ref in node.inputs
        if graph.dtype(ref) == dtypes.VARIANT
    ]
    waiting = {n for n in chosen if nodes[n].op == "NoOp"}
    groups: dict[tuple[int, str], dict[str, None]] = {}
    for name, stage in Stages(graph, ties).assign(able | waiting).items():
        groups.setdefault((stage, nodes[name].attr(COMPILED_ATTR, "")), {})[name] = None
    working = [
        g
        for g in groups.values()
        if any(
            not (only_copies(nodes[name].op) or nodes[name].op in ("Const", "ReadVariableOp"))
            for name in g
        )
    ]
    return [{**_own_constants(graph, group), **group} for group in working]


def _own_constants(graph: Graph, group: Collection[str]) -> dict[str, None]:
    """The constants of the same call that nothing else needs. The rest are passed as arguments."""
    exits = set(graph.exits())
    sources = (graph.nodes[ref.node] for name in group for ref in graph.nodes[name].inputs)
    return {
        node.name: None
        for node in sources
        if node.op == "Const"
        and COMPILED_ATTR in node.attrs
        and not node.controls
        and node.name not in exits
        and all(user in group for user in graph.consumers[node.name])
    }


def _small_integers(graph: Graph, group: Collection[str]) -> dict[str, None]:
    """These are copied in, as XLA works out more shapes from constants than from arguments."""
    sources = (graph.nodes[ref.node] for name in group for ref in graph.nodes[name].inputs)
    return {
        node.name: None
        for node in sources
        if node.attr("dtype") in dtypes.INTEGERS and constant_values(node, 64) is not None
    }


def _function(
    name: str,
    graph: Graph,
    members: Collection[Node],
    inputs: Iterable[Ref],
    outputs: Iterable[Ref],
) -> Graph:
    inside = {node.name for node in members}
    builder = Builder(Names(inside))
    args = {ref: builder.argument(ref.node, dtypes.base(graph.dtype(ref))) for ref in inputs}
    builder.nodes += (
        node.moved(
            tuple(args.get(ref, ref) for ref in node.inputs),
            tuple(control for control in node.controls if control in inside),
            device="",
            origin=node.origin or Origin(graph.name, node.name),
        ).without_attrs("_class")
        for node in members
    )
    effects = [node.name for node in members if node.is_stateful]
    function = builder.function(name, [(ref, graph.dtype(ref)) for ref in outputs], effects)
    return replace(function, attrs=dict.fromkeys((MUST_COMPILE, NOINLINE), encode_attr(True)))
