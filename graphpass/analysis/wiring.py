"""Faults in a cluster's wiring that both lowering and the TPU bridge let through."""

from collections.abc import Iterable, Iterator

from graphpass.analysis.flow import Frame, Tensor, Use, walk
from graphpass.devices.clusters import (
    OUTSIDE_ATTR,
    TpuCluster,
    cluster_of,
    clusters_in,
    is_tpu_op,
    tpu_clusters,
)
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.tensors import constant_values
from graphpass.schema import dtypes
from graphpass.schema.families import writes_variable

_HANDLE_COPIES = frozenset({"Identity", "IdentityN", "Switch", "Enter", "TPUReplicatedInput"})
_EXITS = ("TPUReplicatedOutput", "TPUPartitionedOutput")
_COORDINATES = 4


def cluster_faults(meta: MetaGraph, cluster: TpuCluster, served: set[str]) -> Iterator[str]:
    """What a TPU runtime would refuse or get wrong. `served` are the top-level nodes in use."""
    if cluster.metadata is None:
        yield "it has no TPUReplicateMetadata"
        return
    yield from (text for _, text in edge_faults(cluster))
    cores = cluster.replicas * cluster.metadata.attr("num_cores_per_replica")
    if assignment := cluster.metadata.attr("device_assignment"):
        if not cluster.metadata.attr("topology"):
            yield "it has a device_assignment and no topology"
        elif len(assignment) != cores * _COORDINATES:
            yield f"its device_assignment has {len(assignment)} numbers for {cores} cores"
    yield from launch_faults(meta, cluster)
    if partitioned_calls(meta, cluster):
        yield from resource_faults(meta, cluster, served)


def launch_faults(meta: MetaGraph, cluster: TpuCluster) -> Iterator[str]:
    """What a TPUPartitionedCall of the cluster's function would refuse or get wrong."""
    calls = partitioned_calls(meta, cluster)
    for graph, call in calls:
        if not _is_ordinal(graph, call.inputs[-1:]):
            yield f"the last input of {call.name} is not from a TPUOrdinalSelector"
    if calls:
        if cluster.replicas != 1:
            yield f"it has {cluster.replicas} replicas, and a TPUPartitionedCall runs only one"
        if len(clusters_in(cluster.graph)) > 1:
            yield "it shares the function of a TPUPartitionedCall with another cluster"


def formed_clusters(meta: MetaGraph) -> list[TpuCluster]:
    """The clusters of a TPU model. In a model with no TPU op, a cluster's mark means nothing."""
    has_tpu_op = any(is_tpu_op(n.op) for n in meta.nodes())
    return tpu_clusters(meta) if has_tpu_op else []


def stray_boundaries(meta: MetaGraph) -> Iterator[Node]:
    """The replicated inputs and outputs of graphs that hold no cluster."""
    for graph in meta.graphs():
        if not clusters_in(graph):
            yield from (n for n in graph.nodes.values() if n.op.startswith("TPUReplicate"))


def partitioned_calls(meta: MetaGraph, cluster: TpuCluster) -> list[tuple[Graph, Node]]:
    """The TPUPartitionedCalls of the cluster's function."""
    return [
        (graph, node)
        for graph in meta.graphs()
        for node in graph.nodes.values()
        if node.op == "TPUPartitionedCall" and node.attr("f") == cluster.graph.name
    ]


def edge_faults(cluster: TpuCluster) -> Iterator[tuple[str, str]]:
    """The edges that may not cross the cluster's rim, each as a node and a clause."""
    nodes, members = cluster.graph.nodes, set(cluster.members)
    on_tpu = {name for name in members if OUTSIDE_ATTR not in nodes[name].attrs}
    leaving = [result.ref for result in cluster.graph.results]
    for name, node in nodes.items():
        if name not in members and not node.op.startswith(_EXITS):
            leaving += node.inputs
        for control in node.controls:
            if nodes[control].op == "TPUReplicatedOutput":
                yield name, f"{name} has a control input from the TPUReplicatedOutput {control}"
        if name in on_tpu and any(map(dtypes.is_reference, node.output_dtypes())):
            yield name, f"{name} gives a reference to a TF1 variable"
    for ref in leaving:
        if ref.node in on_tpu:
            yield ref.node, f"{ref} leaves it without passing a TPUReplicatedOutput"


def _is_ordinal(graph: Graph, refs: Iterable[Ref]) -> bool:
    """False only where it is certain that the tensor names no core."""
    for ref in refs:
        values = constant_values(graph.nodes[ref.node])
        if graph.dtype(ref) == dtypes.INT32 and (values is None or len(values) == 1):
            return values is None or values[0] >= 0
    return False


def resource_faults(meta: MetaGraph, cluster: TpuCluster, served: set[str]) -> Iterator[str]:
    """The call copies a resource to the TPU once, so it must be a variable that never changes."""
    top = Frame(meta, meta.graph)
    for name, node in meta.graph.nodes.items():
        if name in served and not node.inputs and node.output_dtypes() == (dtypes.RESOURCE,):
            uses = _served_uses(Tensor(top, Ref(name)), served)
            if any(u.frame.graph is cluster.graph and cluster_of(u.node) for u in uses):
                if node.op != "VarHandleOp":
                    yield f"it is given {name}, a {node.op}; only variables can cross"
                elif any(writes_variable(use.node.op) for use in uses):
                    yield f"it holds its own copy of {name}, a variable that a signature writes"


def _served_uses(handle: Tensor, served: set[str]) -> list[Use]:
    """The nodes that take a handle during requests, the calls that pass it on among them."""
    uses: list[Use] = []

    def note(use: Use) -> Iterable[Ref]:
        uses.append(use)
        return use.node.outputs() if use.node.op in _HANDLE_COPIES else ()

    for tensor in walk([handle], note):
        if tensor.frame.parent is not None and tensor.frame.call is not None:
            uses.append(Use(tensor.frame.parent, tensor.frame.call, 0))
    return [use for use in uses if _top_level_name(use) in served]


def _top_level_name(use: Use) -> str:
    frame, name = use.frame, use.node.name
    while frame.parent is not None and frame.call is not None:
        name, frame = frame.call.name, frame.parent
    return name
