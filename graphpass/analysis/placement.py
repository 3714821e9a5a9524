"""Decide which nodes of which sites go to the device. The rewrite only applies the result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from graphpass.analysis.clusters import Clustering, Cut
from graphpass.analysis.cost import COPY_OPS, Costs, repeats, transfer_bytes
from graphpass.analysis.eligibility import judge_site
from graphpass.analysis.reasons import Reason
from graphpass.analysis.shapes import Shapes, infer_shapes
from graphpass.analysis.sites import Site, find_sites, nested_site
from graphpass.analysis.steering import Steering
from graphpass.analysis.variables import bound_inputs
from graphpass.ir import MetaGraph, Signature
from graphpass.schema.kernels import Device

# A host does about this many operations while one byte crosses, and a call costs as much as
# this many bytes.
WORK_PER_BYTE = 8
CALL_BYTES = 4096


@dataclass(eq=False)
class Placement:
    """One site, divided. Every node that runs is in a cut, or has a reason in `host`, or both.

    `work` is per request, so it counts the iterations of the loops around a nested site.
    """

    site: Site
    shapes: Shapes
    runs: int
    work: Mapping[str, int]
    host: dict[str, Reason]
    clustering: Clustering
    cuts: list[Cut] = field(default_factory=list)

    def work_of(self, names: Iterable[str]) -> int:
        return sum(self.work[name] for name in names)


def place(
    meta: MetaGraph, chosen: Sequence[Signature], steering: Steering, device: Device
) -> tuple[list[Placement], list[Signature]]:
    """The placements, outer sites first, and the unchosen signatures that they also change.

    Such a signature fetches a rewritten tensor, or shares a host node behind a cluster.
    """
    bystanders: list[Signature] = []
    while True:
        costs = Costs(meta)
        placements = _analyse(meta, find_sites(meta, chosen, bystanders), steering, costs, device)
        steering.require_used([placement.site for placement in placements])
        _choose(placements, costs, keep_all=bool(steering.functions))
        names = {signature.name for signature in (*chosen, *bystanders)}
        others = [s for name, s in meta.signatures.items() if name not in names]
        affected = [s for s in others if any(_affects(meta, p, s) for p in placements)]
        if not affected:
            return placements, bystanders
        bystanders += affected


def _analyse(
    meta: MetaGraph, sites: list[Site], steering: Steering, costs: Costs, device: Device
) -> list[Placement]:
    placements = []
    pending = [(site, 1) for site in sites]
    for site, runs in pending:
        graph = site.graph
        shapes = infer_shapes(meta, graph, site.given)
        eligibility = judge_site(meta, site, shapes, device)
        steered = dict(steering.reasons(site))
        host = {**steered, **eligibility.obstacles}
        work = {name: runs * costs.work(graph.nodes[name], shapes) for name in site.demands}
        clustering = Clustering(site, costs, host, eligibility.constants)
        placements.append(Placement(site, shapes, runs, work, host, clustering))
        for name in site.demands:
            node = graph.nodes[name]
            closed = (reasons[name].code for reasons in (host, steered) if name in reasons)
            if name not in host or not {"tf1-control-flow", "kept-on-host"}.isdisjoint(closed):
                continue
            for function in dict.fromkeys(meta.callees(node)):
                body, bound = meta.functions.get(function), bound_inputs(meta, node)
                wanted = steering.functions or costs.holds_contraction(function)
                fits = body and bound is not None and len(body.args) == len(bound)
                if wanted and fits and function not in site.path:
                    pending.append(
                        (nested_site(meta, site, node, function, shapes), runs * repeats(node))
                    )
    return placements


def _choose(placements: Sequence[Placement], costs: Costs, *, keep_all: bool) -> None:
    """Fill in each placement's cuts."""

    def contracts(placement: Placement, names: Iterable[str]) -> bool:
        return any(costs.contracts(placement.site.graph.nodes[name]) for name in names)

    def weight(placement: Placement, names: Iterable[str]) -> tuple[bool, int]:
        names = list(names)
        computes = any(placement.site.graph.nodes[name].op not in COPY_OPS for name in names)
        return contracts(placement, names), placement.work_of(names) + computes

    # Slight islands go first: one that feeds a host op would push all that follows to a later
    # stage, and part it from work that it could have joined.
    islands = [
        (p, island, weight(p, island)) for p in placements for island in p.clustering.islands()
    ]
    heaviest = max((found for _, _, found in islands), default=(False, 0))
    for placement, island, found in islands:
        if not (keep_all or found[0] or found == heaviest or _pays(placement, island)):
            placement.clustering.demote(island, Reason("too-small"))

    homes = {placement: placement.clustering.homes() for placement in placements}
    weights = {(p, key): weight(p, home) for p in placements for key, home in homes[p].items()}
    heaviest = max(weights.values(), default=(False, 0))
    # Each kind of request keeps its own largest cluster, if that multiplies matrices at all.
    largest: dict[tuple[str, int], tuple[bool, int]] = {}
    for (placement, (_, demand)), found in weights.items():
        for request in _requests(placement.site, demand):
            largest[request] = max(largest.get(request, found), found)
    for placement in placements:
        kept = {}
        for key, home in homes[placement].items():
            found = weights[placement, key]
            leads = found == heaviest or (
                found[0] and any(largest[r] == found for r in _requests(placement.site, key[1]))
            )
            if keep_all or leads or _pays(placement, home):
                kept[key] = home
            else:
                placement.clustering.demote(home, Reason("too-small"))
        placement.cuts = placement.clustering.cuts(kept)
        copied = {name for cut in placement.cuts for name in cut.nodes}
        for name in placement.clustering.free - copied:
            placement.host.setdefault(name, Reason("no-input"))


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
    readers = {c for name in inside for c in graph.consumers[name] if c in site.demands} - inside
    taken = (*site.fetched, *(ref for name in readers for ref in graph.nodes[name].inputs))
    crossing.update(ref for ref in taken if ref.node in inside)
    size = sum(transfer_bytes(graph, placement.shapes, ref) for ref in crossing)
    return work >= WORK_PER_BYTE * (size + CALL_BYTES)


def _affects(meta: MetaGraph, placement: Placement, signature: Signature) -> bool:
    """Whether running a signature that was not chosen would call one of these clusters."""
    site = placement.site
    if not placement.cuts:
        return False
    if site.graph.name:
        return site.parent is None and meta.signature_functions.get(signature.name) in site.path
    moved = {name for cut in placement.cuts for name in cut.home}
    rewired = {c for name in moved for c in site.graph.consumers[name] if c in site.demands} - moved
    rewired |= {ref.node for ref in site.fetched} & moved
    needed = site.graph.upstream((ref.node for ref in signature.fetched), set(signature.fed))
    return not rewired.isdisjoint(needed)
