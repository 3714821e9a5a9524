"""Decide which nodes of which sites go to the device. The rewrite only applies the result."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TypeAlias

from graphpass.analysis.batch import BatchAxes, Reduction, Rows, Splitting, split_site
from graphpass.analysis.cost import Costs, only_copies, repeats, transfer_bytes
from graphpass.analysis.reasons import Cause, Reason
from graphpass.analysis.shapes import Shapes, infer_shapes
from graphpass.analysis.sites import Site, find_sites, nested_site
from graphpass.ir import MetaGraph, Ref, Signature
from graphpass.ir.marks import CUTS_ATTR, PADS_ATTR
from graphpass.ops import Trait, has
from graphpass.ops.calls import bound_inputs
from graphpass.planning.checks import checked_indices, checks_of, with_checks_deferred
from graphpass.planning.clusters import Clustering, Subgraph
from graphpass.planning.eligibility import judge_site
from graphpass.planning.indices import unchecked_indices
from graphpass.planning.outside import outside_compiled
from graphpass.planning.steering import Steering
from graphpass.schema.kernels import Device

# A host does about this many operations while one byte crosses, and a call costs as much as
# this many bytes.
WORK_PER_BYTE = 8
CALL_BYTES = 4096
# No clusters are looked for inside a loop or a branch that is on the host for these reasons.
_SEALED = ("tf1-control-flow", "kept-on-host", "length-bucket")

# A node, after the name of its graph.
NodeKey: TypeAlias = tuple[str, str]
# Whether a cluster multiplies matrices, then its work.
_Weight: TypeAlias = tuple[bool, int]


@dataclass(frozen=True)
class Target:
    """The kind of device. With several replicas or `batched`, clusters are split by batch.

    `joins_inside` has the dtypes in which replicas can all-reduce without leaving the cluster.
    With `soft`, a cluster may hold nodes that the device cannot run. `padded` gives a site
    as it is with length buckets.
    """

    device: Device
    replicas: int | None = None
    batch_axes: BatchAxes = field(default_factory=dict)
    joins_inside: frozenset[int] = frozenset()
    batched: bool = False
    soft: bool = False
    padded: Callable[[Site], Site] | None = None


@dataclass(eq=False)
class Placement:
    """One site, divided. Every node that runs is in a subgraph, or has a reason in `host`, or both.

    `work` is per request, so it counts the iterations of the loops around a nested site. The nodes
    in `outside` join a cluster, yet run on the host. `stated` are the shapes that a file may
    record: in a nested site, those that hold whatever its caller passes.
    """

    site: Site
    shapes: Shapes
    stated: Shapes
    runs: int
    work: Mapping[str, int]
    host: dict[str, Reason]
    clustering: Clustering
    splitting: Splitting | None
    outside: Collection[str] = ()
    subgraphs: list[Subgraph] = field(default_factory=list)

    @property
    def is_padded(self) -> bool:
        return bool(_bucket_calls(self.site))

    def work_of(self, names: Iterable[str]) -> int:
        return sum(map(self.work.__getitem__, names))

    def rows(self, ref: Ref) -> Rows | None:
        """Where the examples lie in a tensor that replicas hold split."""
        return self.splitting.rows.get(ref) if self.splitting else None


def place(
    meta: MetaGraph,
    chosen: Sequence[Signature],
    steering: Steering,
    target: Target,
    left_out: Mapping[NodeKey, Reason] = MappingProxyType({}),
) -> tuple[list[Placement], list[Signature]]:
    """The placements, outer sites first, and the unchosen signatures that they also change.

    Such a signature fetches a rewritten tensor, or shares a host node behind a cluster.
    """
    affected_signatures: list[Signature] = []
    while True:
        costs = Costs(meta)
        sites = find_sites(meta, chosen, affected_signatures)
        sites = [*map(target.padded, sites)] if target.padded else sites
        placements = _analyse(meta, sites, steering, costs, target, left_out)
        steering.require_used([placement.site for placement in placements])
        _choose(placements, costs, keep_all=bool(steering.functions))
        names = {signature.name for signature in (*chosen, *affected_signatures)}
        others = [s for name, s in meta.signatures.items() if name not in names]
        affected = [s for s in others if any(_affects(meta, p, s) for p in placements)]
        if not affected:
            return placements, affected_signatures
        affected_signatures += affected


def _analyse(
    meta: MetaGraph,
    sites: list[Site],
    steering: Steering,
    costs: Costs,
    target: Target,
    left_out: Mapping[NodeKey, Reason],
) -> list[Placement]:
    placements = []
    pending = [(site, 1) for site in sites]
    for site, runs in pending:
        steered = {name: why for (graph, name), why in left_out.items() if graph == site.graph.name}
        steered |= steering.reasons(site)
        steered |= dict.fromkeys(_bucket_calls(site), Reason(Cause.LENGTH_BUCKET))
        placements.append(placement := _placement(meta, site, runs, steered, costs, target))
        site = placement.site
        for node in (call for call in meta.calls_in(site.graph) if call.name in site.demands):
            name = node.name
            codes = {reasons[name].code for reasons in (placement.host, steered) if name in reasons}
            if not codes or not codes.isdisjoint(_SEALED):
                continue
            for function in dict.fromkeys(meta.callees(node)):
                body, bound = meta.functions.get(function), bound_inputs(meta, node)
                wanted = steering.functions or costs.holds_contraction(function)
                fits = body and bound is not None and len(body.args) == len(bound)
                if wanted and fits and function not in site.path:
                    inner = nested_site(meta, site, node, function, placement.shapes)
                    pending.append((inner, runs * repeats(node)))
    return placements


def _bucket_calls(site: Site) -> list[str]:
    calls = site.graph.nodes_of("PartitionedCall".__eq__)
    return [call.name for call in calls if PADS_ATTR in call.attrs or CUTS_ATTR in call.attrs]


def _placement(
    meta: MetaGraph,
    site: Site,
    runs: int,
    steered: Mapping[str, Reason],
    costs: Costs,
    target: Target,
) -> Placement:
    shapes = infer_shapes(meta, site.graph, site.given)
    stated = infer_shapes(meta, site.graph) if site.parent else shapes
    eligibility = judge_site(meta, site, shapes, target.device)
    unchecked = unchecked_indices(meta, site, shapes) if target.device == "TPU" else {}
    host = {**unchecked, **steered, **eligibility.obstacles}
    early, late = checks_of(meta, site, costs)
    if target.batched:
        host = dict.fromkeys(checked_indices(site, early), Reason(Cause.CHECKED)) | host
    site = with_checks_deferred(meta, site, late, host)
    graph = site.graph
    work = costs.works(map(graph.nodes.__getitem__, site.demands), shapes)
    work = work if runs == 1 else {name: runs * amount for name, amount in work.items()}
    outside = outside_compiled(site, shapes, host) - steered.keys() if target.soft else set()
    host = {name: reason for name, reason in host.items() if name not in outside}
    if (target.replicas or 1) == 1 and not target.batched:
        clustering = Clustering(site, costs, host, eligibility.constants)
        return Placement(site, shapes, stated, runs, work, host, clustering, None, outside)
    # Constants outside a chosen function are still copied into it.
    fixed = {
        n for n, why in host.items() if why.code != Cause.OUTSIDE_FUNCTION or graph.nodes[n].inputs
    }
    splitting = split_site(
        meta,
        site,
        shapes,
        fixed,
        eligibility.constants,
        target.batch_axes,
        knows_total=not target.batched,
    )
    host |= splitting.host
    barriers = {
        name
        for name, change in splitting.changes.items()
        if isinstance(change, Reduction) and graph.dtype(Ref(name)) not in target.joins_inside
    }
    # A batching op joins requests on the first axis, so the reshapes to and from that stay inside.
    inner = splitting.rows.keys() - splitting.leading if target.batched else ()
    clustering = Clustering(
        site, costs, host, eligibility.constants, barriers, splitting.counts, splitting.rows, inner
    )
    return Placement(site, shapes, stated, runs, work, host, clustering, splitting, outside)


def _choose(placements: Sequence[Placement], costs: Costs, *, keep_all: bool) -> None:
    """Fill in each placement's subgraphs."""

    def weight(placement: Placement, names: Collection[str]) -> _Weight:
        graph = placement.site.graph
        computes = any(not only_copies(graph.nodes[name].op) for name in names)
        return not costs.contracting(graph).isdisjoint(names), placement.work_of(names) + computes

    # Slight islands go first: one that feeds a host op would push all that follows to a later
    # stage, and part it from work that it could have joined.
    islands = [
        (p, island, weight(p, island))
        for p in placements
        for island in p.clustering.islands()
        if _is_split(p, island)
    ]
    heaviest = max((found for _, _, found in islands), default=(False, 0))
    for placement, island, found in islands:
        if not (keep_all or found[0] or found == heaviest or _pays(placement, island)):
            placement.clustering.demote(island, Reason(Cause.TOO_SMALL))

    homes = {
        (p, key): home
        for p in placements
        for key, home in p.clustering.homes().items()
        if _is_split(p, home) and _is_read(p, home)
    }
    weights = {(p, key): weight(p, home) for (p, key), home in homes.items()}
    heaviest = max(weights.values(), default=(False, 0))
    # Each kind of request keeps its own largest cluster, unless that is slight beside another's.
    largest: dict[tuple[str, int], tuple[Placement, tuple[int, int]]] = {}
    for placement, key in sorted(weights, key=weights.__getitem__, reverse=True):
        for request in _requests(placement.site, key[1]):
            largest.setdefault(request, (placement, key))
    leading = {c for c in largest.values() if weights[c][0] or weights[c] == heaviest}
    kept: dict[Placement, dict[tuple[int, int], set[str]]] = {p: {} for p in placements}
    for (placement, key), home in homes.items():
        if keep_all or (placement, key) in leading or _pays(placement, home):
            kept[placement][key] = home
        else:
            placement.clustering.demote(home, Reason(Cause.TOO_SMALL))
    for placement in placements:
        placement.subgraphs = placement.clustering.subgraphs(kept[placement])
        copied = {name for subgraph in placement.subgraphs for name in subgraph.nodes}
        for name in placement.clustering.free - copied:
            placement.host.setdefault(name, Reason(Cause.NO_INPUT))


def _is_split(placement: Placement, names: Collection[str]) -> bool:
    """Whether replicas would share the work of these nodes. If not, they go back to the host."""
    nodes = (placement.site.graph.nodes[name] for name in names)
    working = (node for node in nodes if not has(node.op, Trait.SHAPE_ONLY))
    if placement.splitting is None or any(placement.rows(r) for n in working for r in n.inputs):
        return True
    placement.clustering.demote(names, Reason(Cause.NOT_SPLIT))
    return False


def _is_read(placement: Placement, home: Collection[str]) -> bool:
    """Whether these nodes give a result. If not, they go back to the host."""
    if next(_results(placement.site, home), None) is not None:
        return True
    placement.clustering.demote(home, Reason(Cause.TOO_SMALL, "only control edges wait for it"))
    return False


def _results(site: Site, home: Collection[str]) -> Iterator[Ref]:
    graph = site.graph
    yield from (ref for ref in site.fetched if ref.node in home)
    readers = {c for n in home for c in graph.consumers[n] if c in site.demands and c not in home}
    yield from (ref for name in readers for ref in graph.nodes[name].inputs if ref.node in home)


def _requests(site: Site, demand: int) -> list[tuple[str, int]]:
    if site.graph.name:
        return [(signature, -1) for signature in site.signatures]
    return [("", bit) for bit in range(demand.bit_length()) if demand >> bit & 1]


def _pays(placement: Placement, home: Iterable[str]) -> bool:
    """Whether a cluster's work outweighs sending its inputs and fetching its results."""
    site, inside = placement.site, set(home)
    graph, work = site.graph, placement.work_of(inside) // placement.runs
    if work < WORK_PER_BYTE * CALL_BYTES:
        return False
    members = placement.clustering.members(inside)
    crossing = {r for name in members for r in graph.nodes[name].inputs if r.node not in members}
    crossing.update(_results(site, inside))
    size = sum(transfer_bytes(graph, placement.shapes, ref) for ref in crossing)
    return work >= WORK_PER_BYTE * (size + CALL_BYTES)


def _affects(meta: MetaGraph, placement: Placement, signature: Signature) -> bool:
    """Whether running a signature that was not chosen would call one of these clusters."""
    site = placement.site
    if not placement.subgraphs:
        return False
    if site.graph.name:
        return site.parent is None and meta.signature_functions.get(signature.name) in site.path
    moved = {name for subgraph in placement.subgraphs for name in subgraph.home}
    rewired = {c for name in moved for c in site.graph.consumers[name] if c in site.demands} - moved
    rewired |= {ref.node for ref in site.fetched} & moved
    needed = site.graph.upstream((ref.node for ref in signature.fetched), set(signature.fed))
    return not rewired.isdisjoint(needed)
