"""Which nodes and weights of a cluster can be held in bfloat16.

Matrix products, convolutions and embedding lookups start a bfloat16 region. It spreads through ops
that only move, add or compare values, and ends at everything else: exponentials, divisions,
reductions and normalisations stay in float32, as does any arithmetic on the request's own values.
So does whatever `analysis.exact_values` finds that rounding would harm.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from graphpass.analysis.batch import Reduction
from graphpass.analysis.exact_values import FunctionTensor, ValueFlow
from graphpass.analysis.op_support import kernel_obstacle
from graphpass.analysis.sites import Site
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ops import Trait, has
from graphpass.planning.clusters import Subgraph
from graphpass.planning.placement import Placement
from graphpass.planning.weights import is_weight, weights_of
from graphpass.schema import dtypes
from graphpass.schema.kernels import Device

_MOVING = Trait.COPY | Trait.RESHAPES | Trait.MOVES
_FOLLOWING = _MOVING | Trait.BFLOAT16_SAFE | Trait.SHAPE_ONLY
# A narrower table is more likely to hold exact numbers, such as prices, than embeddings.
_MIN_EMBEDDING_WIDTH = 8


@dataclass(frozen=True)
class Bfloat16Choice:
    """The `nodes` that compute in bfloat16, the same for each function that the cluster runs,
    the variables that are read as bfloat16, and the bytes by which the weights shrink."""

    nodes: frozenset[str]
    functions: Mapping[str, frozenset[str]]
    variables: tuple[Ref, ...]
    saved_bytes: int


def needing_float32(meta: MetaGraph, site: Site) -> set[tuple[str, str]]:
    """The nodes in and around a site that rounding would harm, by function and name."""
    inner = []
    while site.parent is not None:
        inner.append(site.graph)
        site = site.parent.site
    flow = ValueFlow(meta, site.graph, site.demands, inner, [graph.name for graph in inner])
    return flow.harmed_by_rounding(FunctionTensor(site.graph.name, ref) for ref in site.fed)


def choose_bfloat16(
    meta: MetaGraph,
    placement: Placement,
    subgraph: Subgraph,
    device: Device,
    kept: Callable[[Node], bool],
    harmed: Collection[tuple[str, str]],
) -> Bfloat16Choice:
    """`kept` says which nodes the user keeps in float32; `harmed` is from `needing_float32`."""
    site = placement.site
    graph, changes = site.graph, placement.splitting.changes if placement.splitting else {}

    def is_able(owner: Graph, node: Node) -> bool:
        return (
            not kept(node) and (owner.name, node.name) not in harmed and _has_kernel(node, device)
        )

    able = [
        name
        for name in subgraph.nodes
        if is_able(graph, graph.nodes[name])
        and name not in placement.outside
        and not isinstance(changes.get(name), Reduction)
    ]
    weights = {weight.ref: weight for weight in weights_of(placement, subgraph)}
    tables = {
        ref.node
        for ref, weight in weights.items()
        if len(weight.shape) > 1 and weight.shape[-1] >= _MIN_EMBEDDING_WIDTH
    }
    steady = {ref.node for ref in subgraph.inputs if is_weight(site, ref)}
    nodes = _narrow(
        graph, subgraph.nodes, set(able), steady, tables, {r.node for r in subgraph.outputs}
    )
    members, variables = set(subgraph.nodes), []
    for ref in subgraph.inputs:
        if ref.node in site.variables:
            readers = members.intersection(graph.consumers[ref.node])
            if ref in weights and readers <= nodes:
                variables.append(ref)
            else:
                nodes -= readers
    functions = {}
    for name in meta.functions_under(graph.nodes[name] for name in subgraph.nodes):
        body = meta.functions[name]
        own = {
            n
            for n, node in body.nodes.items()
            if is_able(body, node) and not has(node.op, Trait.READS_VARIABLE)
        }
        functions[name] = frozenset(_narrow(body, body.order, own, set(), set(), set(body.exits())))
    saved = sum(w.bytes // 2 for ref, w in weights.items() if ref.node in nodes)
    saved += sum(weights[ref].bytes // 2 for ref in variables)
    return Bfloat16Choice(
        frozenset(nodes), functions if any(functions.values()) else {}, tuple(variables), saved
    )


def retyped(node: Node, old: int, new: int) -> Node:
    """`node` with each of its type attributes that is `old` set to `new`."""
    kinds = node.spec.attr_kinds if node.spec else {}
    changed = {key: new for key, kind in kinds.items() if kind == "type" and node.attr(key) == old}
    return node.with_attrs(**changed) if changed else node


def _has_kernel(node: Node, device: Device) -> bool:
    """The CPU must have one too, or the result could be neither verified nor lowered."""
    narrow = retyped(node, dtypes.FLOAT32, dtypes.BFLOAT16)
    return narrow is not node and not any(kernel_obstacle(narrow, d) for d in (device, "CPU"))


def _narrow(
    graph: Graph,
    order: Sequence[str],
    able: Collection[str],
    steady: set[str],
    tables: set[str],
    exits: Collection[str],
) -> set[str]:
    """`steady` nodes do not depend on the request; `tables` are wide enough to be embeddings."""
    narrow: set[str] = set()
    for node in (graph.nodes[name] for name in order):
        sources = [ref.node for ref in node.inputs]
        if node.op == "Const" or (sources and steady.issuperset(sources)):
            steady.add(node.name)
        if (has(node.op, Trait.COPY) or node.op == "ReadVariableOp") and sources[0] in tables:
            tables.add(node.name)
        if node.name not in able:
            continue
        floats = {ref.node for ref in node.inputs if graph.dtype(ref) == dtypes.FLOAT32}
        follows = not narrow.isdisjoint(floats) and all(n in narrow or n in steady for n in floats)
        if (
            has(node.op, Trait.CONTRACTION)
            or (has(node.op, Trait.GATHERS) and has(node.op, Trait.PICKS) and sources[0] in tables)
            or (follows and has(node.op, _FOLLOWING))
        ):
            narrow.add(node.name)
    # A weight that only bfloat16 nodes use is stored that way.
    members = set(order)
    for name in reversed(order):
        op, users = graph.nodes[name].op, members.intersection(graph.consumers[name])
        holds = op in ("Const", "ReadVariableOp") or has(op, _MOVING)
        is_weight_only = holds and name in steady and name not in exits
        if is_weight_only and name in able and users and users <= narrow:
            narrow.add(name)
    return narrow
