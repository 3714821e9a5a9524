"""The plan as users see it: clusters, their boundaries, and why the rest stays on the host."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphpass.analysis.batch import Reduction
from graphpass.analysis.cost import transfer_bytes
from graphpass.analysis.reasons import Cause
from graphpass.analysis.sites import Parent
from graphpass.ir import Ref
from graphpass.ir.attrs import Shape
from graphpass.messages.display import Displayed
from graphpass.messages.wording import lines_of
from graphpass.planning.clusters import Subgraph
from graphpass.planning.placement import Placement
from graphpass.schema import dtypes
from graphpass.schema.families import WHILE_OPS


@dataclass(frozen=True)
class ClusterTensor:
    """A tensor by name. In `shape`, None is an unknown size, or an unknown rank.

    `batch_axis` is the axis along which replicas share it, and None where each holds it whole.
    """

    name: str
    dtype: str
    shape: Shape
    batch_axis: int | None


@dataclass(frozen=True)
class Shard:
    """A weight that is split evenly over the cores of a replica."""

    weight: str
    shape: tuple[int, ...]
    dimension: int


@dataclass(frozen=True)
class Cluster:
    """Nodes that run as one call. `function` is where they stood; empty for the top level.

    `variables` are read inside the cluster. `after` is a path through the host from an earlier
    cluster, which is why the two are apart. `reductions` are the nodes that reduce over the batch,
    whose results the replicas join. `outside_compiled` nodes run on the host from within the
    cluster. `bfloat16` nodes compute in that type, and the weights then take `saved_bytes` less.
    """

    name: str
    function: str
    signatures: tuple[str, ...]
    nodes: tuple[str, ...]
    ops: Mapping[str, int]
    inputs: tuple[ClusterTensor, ...]
    variables: tuple[str, ...]
    outputs: tuple[ClusterTensor, ...]
    share: float
    after: tuple[str, ...]
    reductions: tuple[str, ...]
    outside_compiled: tuple[str, ...] = ()
    bfloat16: tuple[str, ...] = ()
    saved_bytes: int = 0
    shards: tuple[Shard, ...] = ()


@dataclass(frozen=True)
class HostNode:
    function: str
    name: str
    op: str
    detail: str


@dataclass(frozen=True)
class HostGroup:
    """The nodes that stay on the host for one reason."""

    reason: str
    explanation: str
    share: float
    nodes: tuple[HostNode, ...]


@dataclass(frozen=True)
class HostLoop:
    """A loop that stays on the host, and calls clusters on each step.

    `bytes_per_step` cross to and from them, if each open size is 16.
    """

    function: str
    name: str
    cause: str
    bytes_per_step: int


@dataclass(frozen=True)
class Plan(Displayed):
    """What `convert` would do. Shares are fractions of the estimated work of one request.

    `refusal` says why `convert` would write nothing, and is None when it would. `replicas` is None
    for the TPU serving form. `uncertain_share` is the work of ops that have no cost rule, which
    is a guess.
    """

    model: str
    target: str
    replicas: int | None
    devices: tuple[str, ...]
    signatures: tuple[str, ...]
    clusters: tuple[Cluster, ...]
    host: tuple[HostGroup, ...]
    share: float
    notes: tuple[str, ...]
    refusal: str | None
    cores_per_replica: int = 1
    batch_sizes: tuple[int, ...] = ()
    uncertain_share: float = 0.0
    length_buckets: tuple[int, ...] = ()
    host_loops: tuple[HostLoop, ...] = ()


def describe_placements(
    placements: Sequence[Placement], names: Mapping[Subgraph, str]
) -> tuple[tuple[Cluster, ...], tuple[HostGroup, ...], float]:
    """The clusters, the host's groups, and the share of work in clusters."""
    # A loop or a branch with a site of its own is counted there.
    opened = {placement.site.parent for placement in placements}
    work = {
        p: {name: 0 if (p.site, name) in opened else amount for name, amount in p.work.items()}
        for p in placements
    }
    total = max(sum(sum(amounts.values()) for amounts in work.values()), 1)
    clusters = []
    groups: dict[str, list[tuple[HostNode, int]]] = {}
    for placement in placements:
        graph, uncounted = placement.site.graph, dict(work[placement])
        for subgraph in placement.subgraphs:
            share = sum(uncounted.pop(name, 0) for name in subgraph.nodes) / total
            clusters.append(_cluster(placement, subgraph, names[subgraph], share))
        for name, amount in uncounted.items():
            reason = placement.host[name]
            node = HostNode(graph.name, name, graph.nodes[name].op, reason.detail)
            groups.setdefault(reason.code, []).append((node, amount))
    host = tuple(
        HostGroup(
            code.value,
            code.text,
            sum(amount for _, amount in groups[code]) / total,
            tuple(node for node, _ in groups[code]),
        )
        for code in Cause
        if code in groups
    )
    return tuple(clusters), host, min(sum(cluster.share for cluster in clusters), 1.0)


def host_loops(placements: Sequence[Placement]) -> Iterator[HostLoop]:
    by_site = {placement.site: placement for placement in placements}
    crossing: Counter[Parent] = Counter()
    for placement in placements:
        site, parent = placement.site, placement.site.parent
        while parent and parent.site.graph.nodes[parent.node].op not in WHILE_OPS:
            parent = parent.site.parent
        if parent is not None and placement.subgraphs:
            refs = (ref for one in placement.subgraphs for ref in (*one.inputs, *one.outputs))
            crossing[parent] += sum(transfer_bytes(site.graph, placement.shapes, r) for r in refs)
    for (site, name), size in crossing.items():
        reason = by_site[site].host[name]
        cause = lines_of(reason.detail)[0] or reason.detail or reason.code.text
        yield HostLoop(site.graph.name, name, cause, size)


def _cluster(placement: Placement, subgraph: Subgraph, name: str, share: float) -> Cluster:
    site = placement.site
    graph = site.graph

    def tensor(ref: Ref) -> ClusterTensor:
        dtype = dtypes.name(dtypes.base(graph.dtype(ref)))
        rows = placement.rows(ref)
        return ClusterTensor(str(ref), dtype, placement.shapes[ref].sizes, rows and rows.axis)

    handles = [ref for ref in subgraph.inputs if graph.dtype(ref) == dtypes.RESOURCE]
    changes = placement.splitting.changes if placement.splitting else {}
    signatures = site.signatures
    if not graph.name:
        signatures = tuple(
            s for bit, s in enumerate(signatures) if s and subgraph.demand >> bit & 1
        )
    return Cluster(
        name,
        graph.name,
        signatures,
        subgraph.nodes,
        dict(Counter(graph.nodes[node].op for node in subgraph.nodes).most_common()),
        tuple(tensor(ref) for ref in subgraph.inputs if graph.dtype(ref) != dtypes.RESOURCE),
        tuple(ref.node for ref in handles),
        tuple(map(tensor, subgraph.outputs)),
        share,
        _path_from_earlier(placement, subgraph),
        tuple(name for name in subgraph.nodes if isinstance(changes.get(name), Reduction)),
        tuple(name for name in subgraph.nodes if name in placement.outside),
    )


def _path_from_earlier(placement: Placement, subgraph: Subgraph) -> tuple[str, ...]:
    """The host nodes on a shortest path from the cluster of the stage before to this one."""
    earlier = [other for other in placement.subgraphs if other.stage < subgraph.stage]
    if not earlier:
        return ()
    graph = placement.site.graph
    goal = earlier[-1].home
    starts = [*(ref.node for ref in subgraph.inputs), *subgraph.controls]
    onward: dict[str, str | None] = {name: None for name in starts if name not in goal}
    pending = list(onward)
    for name in pending:
        for before in graph.nodes[name].predecessors():
            if before in goal:
                path = [name]
                while (following := onward[path[-1]]) is not None:
                    path.append(following)
                return tuple(path)
            if before not in onward:
                onward[before] = name
                pending.append(before)
    return ()
