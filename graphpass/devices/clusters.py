"""Find the TPU clusters that a model already has."""

from dataclasses import dataclass

from graphpass.ir import Graph, MetaGraph, Node
from graphpass.schema.families import is_tpu_op

CLUSTER_ATTR = "_tpu_replicate"
# Newer exporters write this in its place.
REPLICATION_ATTR = "_replication_info"
# Marks a node of a cluster that runs on the host all the same.
OUTSIDE_ATTR = "_xla_outside_compilation"


@dataclass(frozen=True)
class TpuCluster:
    """The nodes of one graph that carry one cluster name. A sound cluster has `metadata`."""

    name: str
    graph: Graph
    members: tuple[str, ...]
    metadata: Node | None

    @property
    def replicas(self) -> int:
        count = self.metadata.attr("num_replicas") if self.metadata else 1
        return count if isinstance(count, int) else 0


def cluster_of(node: Node) -> str | None:
    for key in (CLUSTER_ATTR, REPLICATION_ATTR):
        if key in node.attrs:
            return str(node.attr(key))
    return None


def clusters_in(graph: Graph) -> list[TpuCluster]:
    members: dict[str, list[Node]] = {}
    for node in graph.nodes.values():
        if (name := cluster_of(node)) is not None:
            members.setdefault(name, []).append(node)
    return [
        TpuCluster(
            name,
            graph,
            tuple(node.name for node in nodes),
            next((node for node in nodes if node.op == "TPUReplicateMetadata"), None),
        )
        for name, nodes in members.items()
    ]


def tpu_clusters(meta: MetaGraph) -> list[TpuCluster]:
    """Every cluster, top-level graph first.

    Nodes of a loop's or a branch's function repeat the name of the cluster that runs them;
    those are part of that cluster, not one of their own.
    """
    found = [cluster for graph in meta.graphs() for cluster in clusters_in(graph)]
    whole = {cluster.name for cluster in found if cluster.metadata}
    return [cluster for cluster in found if cluster.metadata or cluster.name not in whole]


def formed_clusters(meta: MetaGraph) -> list[TpuCluster]:
    """The clusters of a TPU model. In a model with no TPU op, a cluster's mark means nothing."""
    return tpu_clusters(meta) if any(map(is_tpu_op, meta.ops)) else []


def partitioned_calls(meta: MetaGraph, cluster: TpuCluster) -> list[tuple[Graph, Node]]:
    """The TPUPartitionedCalls of the cluster's function."""
    callers = meta.callers.get(cluster.graph.name, ())
    return [(graph, node) for graph, node in callers if node.op == "TPUPartitionedCall"]


def cluster_nodes(meta: MetaGraph, cluster: TpuCluster) -> list[Node]:
    """The cluster's nodes, and those of the functions that they run."""
    nodes = [cluster.graph.nodes[name] for name in cluster.members]
    return nodes + meta.nodes_under(nodes)


def uses_tpu(meta: MetaGraph) -> Node | None:
    """A node that shows the MetaGraph to be written for a TPU, if there is one."""
    ops = set(filter(is_tpu_op, meta.ops))
    marked = (
        n
        for n in meta.nodes()
        if n.op in ops or CLUSTER_ATTR in n.attrs or REPLICATION_ATTR in n.attrs
    )
    return next(marked, None)
