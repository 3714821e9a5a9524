"""Checking each TPU cluster as far as is possible without a TPU: TensorFlow's bridge, then XLA."""

from collections.abc import Mapping, Sequence

from graphpass.analysis.flow import Frame, FrameTensor, source
from graphpass.devices.clusters import OUTSIDE_ATTR, TpuCluster, cluster_nodes, formed_clusters
from graphpass.ir import MetaGraph, Ref
from graphpass.runtime import ChildError, Value
from graphpass.runtime.compilers import Argument, lower_to_xla, run_bridge
from graphpass.schema import dtypes
from graphpass.schema.kernels import kernel_constraints
from graphpass.verification.clusters import excerpts
from graphpass.verification.feeds.batches import without_batching
from graphpass.verification.feeds.ports import Entry
from graphpass.verification.result import ClusterCheck
from graphpass.verification.running.probes import read_tensors, readable_tensors
from graphpass.verification.running.search import Trial
from graphpass.verification.running.subject import SelectedModel

# The dtype and shape of each tensor that enters a cluster, or of the variable behind it.
_Observed = Mapping[Ref, tuple[str, tuple[int, ...]]]


def check_compilation(
    meta: MetaGraph, lowered: SelectedModel, trials: Sequence[Trial], timeout: float
) -> list[ClusterCheck]:
    """Give each cluster to the bridge, then to XLA with the shapes that a trial brings to it."""
    clusters = formed_clusters(meta)
    if not clusters:
        return []
    lowered = lowered.with_meta(without_batching(lowered.meta))
    observed = _observe(clusters, lowered, trials, timeout)
    checks = []
    for cluster, shapes in zip(clusters, observed, strict=True):
        checks += [_bridge(meta, cluster, timeout), _xla(meta, cluster, shapes, timeout)]
    return checks


def _bridge(meta: MetaGraph, cluster: TpuCluster, timeout: float) -> ClusterCheck:
    per_replica = cluster.metadata.attr("num_cores_per_replica") if cluster.metadata else 1
    try:
        run_bridge(excerpts.with_boundary(meta, cluster), cluster.replicas * per_replica, timeout)
    except ChildError as error:
        return ClusterCheck(cluster.name, "bridge", "failed", str(error))
    return ClusterCheck(cluster.name, "bridge", "passed")


def _xla(meta: MetaGraph, cluster: TpuCluster, seen: _Observed, timeout: float) -> ClusterCheck:
    body = excerpts.body(meta, cluster)
    obstacle = xla_obstacle(meta, cluster)
    if obstacle is None and (unseen := [ref for ref in body.inputs if ref not in seen]):
        obstacle = f"no request showed the shape of its input {unseen[0]}"
    if obstacle is not None:
        return ClusterCheck(cluster.name, "xla", "not-checked", obstacle)
    arguments = [
        Argument(name, *seen[ref], is_variable=cluster.graph.dtype(ref) == dtypes.RESOURCE)
        for ref, name in body.inputs.items()
    ]
    try:
        lower_to_xla(body.graph_def, arguments, body.outputs, timeout)
    except ChildError as error:
        return ClusterCheck(cluster.name, "xla", "failed", str(error))
    return ClusterCheck(cluster.name, "xla", "passed")


def xla_obstacle(meta: MetaGraph, cluster: TpuCluster) -> str | None:
    """Why the stock wheel's XLA cannot speak for this cluster."""
    for node in cluster_nodes(meta, cluster):
        if OUTSIDE_ATTR in node.attrs:
            return f"{node.name} is marked to run on the host"
        if kernel_constraints("TPU", node.op) and not kernel_constraints("XLA_CPU", node.op):
            return f"this TensorFlow has no XLA kernel for {node.op}, which TPUs have"
    return None


def _observe(
    clusters: Sequence[TpuCluster], lowered: SelectedModel, trials: Sequence[Trial], timeout: float
) -> list[_Observed]:
    """Lowering keeps the names of a cluster's inputs, so they can be read from a lowered run."""
    observed: list[_Observed | None] = [None] * len(clusters)
    # A batch of one lets shapes agree by accident, so each entry's largest batch is taken.
    for trial in {t.entry: t for t in sorted(trials, key=lambda t: t.batch or 0)}.values():
        readable = readable_tensors(lowered.meta, lowered.entries[trial.entry])
        frames = {tensor.frame.graph.name: tensor.frame for tensor in readable}
        wanted = {
            index: [
                FrameTensor(frames[cluster.graph.name], ref) for ref in excerpts.entering(cluster)
            ]
            for index, cluster in enumerate(clusters)
            if observed[index] is None and _runs_in(cluster, frames, readable)
        }
        tensors = [*{t for own in wanted.values() for t in own}.intersection(readable)]
        values = _fed(tensors, lowered.entries[trial.entry], trial)
        try:
            if computed := [tensor for tensor in tensors if tensor not in values]:
                values |= read_tensors(lowered, trial, computed, timeout)
        except ChildError:
            continue
        for index, own in wanted.items():
            data = {t.ref: (values[t].dtype, values[t].array.shape) for t in own if t in values}
            observed[index] = {**_variables(own), **data}
    return [found or {} for found in observed]


def _fed(tensors: Sequence[FrameTensor], entry: Entry, trial: Trial) -> dict[FrameTensor, Value]:
    """The tensors that are copies of the feed, for whose shapes nothing need run."""
    feed = {entry.inputs[key].ref: value for key, value in trial.feed.items()}
    sources = {tensor: source(tensor) for tensor in tensors}
    return {
        tensor: Value(dtypes.name(tensor.frame.graph.dtype(tensor.ref)), feed[found.ref].array)
        for tensor, found in sources.items()
        if found.frame.parent is None and found.ref in feed
    }


def _runs_in(
    cluster: TpuCluster, frames: Mapping[str, Frame], readable: Sequence[FrameTensor]
) -> bool:
    frame, outputs = frames.get(cluster.graph.name), set(excerpts.output_nodes(cluster))
    return any(tensor.frame is frame and tensor.ref.node in outputs for tensor in readable)


def _variables(tensors: Sequence[FrameTensor]) -> _Observed:
    found = {}
    for tensor in tensors:
        if tensor.frame.graph.dtype(tensor.ref) == dtypes.RESOURCE:
            node = source(tensor).node
            shape = node.attr("shape") if node.op == "VarHandleOp" else None
            if shape is not None and None not in shape:
                found[tensor.ref] = (dtypes.name(node.attr("dtype")), shape)
    return found
