"""A plan as text."""

from collections import Counter
from collections.abc import Iterator

from graphpass.analysis.plan import Cluster, HostGroup, Plan, Tensor
from graphpass.errors import listed
from graphpass.render.words import counted, first, joined, percent, tally, typed


def plan_text(plan: Plan, *, brief: bool = False) -> str:
    """With `brief`, the host's nodes are counted by reason but not named."""
    copies = f" in {counted(plan.replicas, 'replica')}" if plan.replicas else ""
    lines = [
        f"{plan.model}: {counted(len(plan.clusters), 'cluster')} for the {plan.target.upper()}{copies}, "
        f"with {percent(plan.share)} of the estimated work"
    ]
    if plan.devices:
        lines.append(f"devices: {listed(plan.devices)}")
    clusters = [list(_cluster_lines(cluster)) for cluster in plan.clusters[:20]]
    lines += [line for cluster in clusters for line in ("", *cluster)]
    if len(plan.clusters) > len(clusters):
        lines += [
            "",
            f"and {len(plan.clusters) - len(clusters)} more; --format json lists them all",
        ]
    if plan.host:
        lines += ["", "on the host"]
    for group in plan.host:
        lines += _host_lines(group, brief)
    if plan.notes:
        lines += ["", *(f"note: {note}" for note in plan.notes)]
    return joined(lines)


def _cluster_lines(cluster: Cluster) -> Iterator[str]:
    serves = f", for {', '.join(cluster.signatures)}" if cluster.signatures else ""
    size = counted(len(cluster.nodes), "node")
    yield f"{cluster.name}: {size}, {percent(cluster.share)} of the work{serves}"
    yield f"  ops    {tally(cluster.ops)}"
    for word, tensors in (("in ", cluster.inputs), ("out", cluster.outputs)):
        yield from first(
            [f"{t.name}: {typed(t.dtype, t.shape)}{_split(t)}" for t in tensors], 5, f"  {word}    "
        )
    if cluster.variables:
        yield f"  reads  {counted(len(cluster.variables), 'variable')}"
    if cluster.reductions:
        yield from first(list(cluster.reductions), 5, "  joins  ")
    if cluster.after:
        path = (
            cluster.after
            if len(cluster.after) < 5
            else (*cluster.after[:2], "...", cluster.after[-1])
        )
        yield f"  after  {' -> '.join(path)}, on the host"


def _host_lines(group: HostGroup, brief: bool) -> Iterator[str]:
    share = f", {percent(group.share)} of the work" if group.share else ""
    ops = tally(dict(Counter(node.op for node in group.nodes).most_common()), 4)
    yield f"  {group.reason} ({counted(len(group.nodes), 'node')}{share}): {ops if brief else group.explanation}"
    if not brief:
        nodes = [f"{n.op} {n.name}{f': {n.detail}' if n.detail else ''}" for n in group.nodes]
        yield from first(nodes, 4, "    ")


def _split(tensor: Tensor) -> str:
    return "" if tensor.batch_axis is None else f", split on axis {tensor.batch_axis}"
