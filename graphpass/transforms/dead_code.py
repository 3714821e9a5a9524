"""Remove what no result needs, also inside loops of both kinds."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from graphpass.analysis.control_flow import run_conditions
from graphpass.edit.attributes import retyped
from graphpass.edit.context import PassContext
from graphpass.ir import ARG, Graph, MetaGraph, Node, Ref
from graphpass.ir.edit import only, rewired
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.families import (
    MERGE_OPS,
    TF1_CONTROL_FLOW_OPS,
    VARIABLE_OPS,
    WHILE_OPS,
)

IsPure = Callable[[Node], bool]
# TensorFlow takes the first two variables of a While for its counter and its limit.
_RESERVED = 2


def without_dead_code(
    context: PassContext, names: Collection[str], ends: Collection[str], is_pure: IsPure
) -> MetaGraph:
    """`names` are the graphs to clean, and `ends` the top-level nodes that a caller may fetch."""
    meta = context.meta
    pending = sorted(name for name in names if not name or name in meta.functions)
    while pending:
        name = pending.pop()
        graph = meta.functions.get(name, meta.graph)
        named = context.exported(graph).union(() if name else ends)
        meta = meta.with_graphs([graph := _swept(graph, named, is_pure)])
        for loop in (node for node in graph.nodes.values() if node.op in WHILE_OPS):
            is_open = loop.attr("body") in names and loop.name not in named
            if is_open and (graphs := _narrowed(meta, graph, loop, is_pure)):
                meta = meta.with_graphs(graphs)
                pending += (changed.name for changed in graphs)
                break
    return meta


def _effects(graph: Graph, is_pure: IsPure) -> list[str]:
    acting = (node for node in graph.nodes.values() if node.op not in TF1_CONTROL_FLOW_OPS)
    return [node.name for node in acting if node.op != ARG and not is_pure(node)]


def _acting(graph: Graph, effects: Iterable[str]) -> list[str]:
    """Inputs and variables must stay too, but nothing needs to wait for them."""
    nodes = map(graph.nodes.__getitem__, effects)
    return [n.name for n in nodes if n.op not in VARIABLE_OPS and not has(n.op, Trait.INPUT)]


def read_by(graph: Graph, roots: Iterable[str]) -> set[str]:
    """As `Graph.upstream`, but not along control edges."""
    return set(reachable(roots, lambda name: (ref.node for ref in graph.nodes[name].inputs)))


def _swept(graph: Graph, exported: Collection[str], is_pure: IsPure) -> Graph:
    """Waiting for a node keeps it only if that orders an effect, or picks a branch or a frame."""
    nodes, conditions, effects = graph.nodes, run_conditions(graph), _effects(graph, is_pure)
    roots = [*effects, *graph.args, *graph.exits(), *filter(nodes.__contains__, exported)]
    read = read_by(graph, roots)
    acting = _acting(graph, effects)
    after, before = graph.downstream(acting), graph.upstream(acting)
    new: dict[str, Node] = {}
    # The first copy of a Switch's output stands for its branch, or for the body of its loop.
    pivots = {
        conditions[name]: name
        for name in (reversed(graph.order) if conditions else ())
        if nodes[name].op == "Identity" and nodes[nodes[name].inputs[0].node].op == "Switch"
    }

    def needs(name: str) -> Sequence[str]:
        node = nodes[name]
        kept = [c for c in node.controls if c in read or c in after or name in before]
        if node.op in MERGE_OPS or node.op == "ControlTrigger":
            kept = list(node.controls)
        for control in node.controls if conditions else ():
            sources = (*(ref.node for ref in node.inputs), *kept)
            if not conditions[control] <= frozenset().union(*map(conditions.__getitem__, sources)):
                pivot = pivots.get(conditions[control], control)
                kept.append(min(pivot, control, key=graph.position.__getitem__))
        new[name] = (
            node
            if kept == list(node.controls)
            else node.moved(node.inputs, tuple(dict.fromkeys(kept)))
        )
        return new[name].predecessors()

    live = set(reachable(roots, needs))
    if len(live) == len(nodes):
        return graph
    return only(graph.with_nodes(new[name] for name in nodes if name in live), live)


def _narrowed(meta: MetaGraph, graph: Graph, loop: Node, is_pure: IsPure) -> list[Graph]:
    """The graph, the body and the test, without the loop's variables that nothing needs."""
    body, test = (meta.functions[loop.attr(key)] for key in ("body", "cond"))
    exported = meta.source.object_graph_def.concrete_functions
    if any(len(meta.callers[f.name]) > 1 or f.name in exported for f in (body, test)):
        return []
    reads = [ref for name in graph.consumers[loop.name] for ref in graph.nodes[name].inputs]
    reads += (result.ref for result in graph.results)
    slots = {ref.port for ref in reads if ref.node == loop.name}.union(range(_RESERVED))
    slots.update(s for s, dtype in enumerate(loop.input_dtypes()) if dtype == dtypes.RESOURCE)
    slots.update(s for s, arg in enumerate(test.args) if test.consumers[arg] or arg in test.exits())
    while True:
        kept = sorted(slot for slot in slots if slot < len(loop.inputs))
        if len(kept) == len(loop.inputs):
            return []
        narrow = replace(body, results=tuple(body.results[slot] for slot in kept))
        narrow = _swept(narrow, (), is_pure)
        exits = set(narrow.exits())
        used = {s for s, arg in enumerate(body.args) if narrow.consumers[arg] or arg in exits}
        if used <= slots:
            break
        slots |= used

    def taking(function: Graph) -> Graph:
        args = tuple(function.args[slot] for slot in kept)
        attrs = {key: value for key, value in function.attrs.items() if key != "_input_shapes"}
        function = only(function, function.nodes.keys() - {*function.args}.difference(args))
        return replace(function, args=args, attrs=attrs)

    lists = {key: loop.attr(key) for key in ("T", "output_shapes")}
    lists = {key: [items[slot] for slot in kept] for key, items in lists.items() if items}
    new = retyped(loop, **lists).without_attrs("_num_original_outputs")
    # The loop still waits for any effect that came before a dropped input.
    dropped = (ref.node for slot, ref in enumerate(loop.inputs) if slot not in slots)
    after = graph.downstream(_acting(graph, _effects(graph, is_pure)))
    waits = dict.fromkeys((*loop.controls, *filter(after.__contains__, dropped)))
    new = new.moved(tuple(loop.inputs[slot] for slot in kept), tuple(waits))

    def moved(ref: Ref) -> Ref:
        return Ref(ref.node, kept.index(ref.port)) if ref.node == loop.name else ref

    outer = graph.with_nodes(new if n is loop else rewired(n, moved) for n in graph.nodes.values())
    results = tuple(result._replace(ref=moved(result.ref)) for result in graph.results)
    return [replace(outer, results=results), taking(narrow), taking(test)]
