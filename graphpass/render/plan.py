"""A plan as text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from graphpass.analysis.reasons import Cause, named
from graphpass.ir import ARG
from graphpass.messages.wording import counted, lines_of, listed, printable
from graphpass.planning.plan import Cluster, ClusterTensor, HostGroup, HostNode, Plan
from graphpass.render.op_tally import op_tally
from graphpass.render.text import (
    first,
    in_bytes,
    paragraphs,
    percent,
    shortened,
    typed,
    wrapped,
)

# These reasons say what a node is, and not what went against it. Each has a noun for such a node.
ROUTINE: Mapping[str, str] = {
    Cause.INPUT: "input",
    Cause.VARIABLE: "variable handle",
    Cause.CAPTURED: "captured constant",
    Cause.NO_INPUT: "constant",
    Cause.RIM: "pass-through node",
}
_MOST_CLUSTERS = 20
_MOST_EXAMPLES = 4


def plan_text(plan: Plan) -> str:
    return paragraphs(plan_lead(plan), plan_details(plan))


def plan_headline(plan: Plan) -> str:
    copies = f" in {counted(plan.replicas, 'replica')}" if plan.replicas else ""
    clusters = f"{counted(len(plan.clusters), 'cluster')} for the {plan.target.upper()}"
    cores = f" of {plan.cores_per_replica} cores" if plan.cores_per_replica > 1 else ""
    text = (
        f"{clusters}{copies or (cores and ' on a replica')}{cores}, "
        f"with {percent(plan.share)} of the estimated work"
    )
    if plan.host_loops:
        loop, more = plan.host_loops[0], len(plan.host_loops) - 1
        text += (
            f", but loop {loop.name} stays on the host, and about "
            f"{in_bytes(loop.bytes_per_step)} cross on each step"
        )
        text += f"; so it is with {counted(more, 'other loop')}" if more else ""
    return text


def plan_lead(plan: Plan) -> str:
    """How much is placed, and the loops that will make that slow."""
    causes = (
        shortened(line)
        for loop in plan.host_loops[:4]
        for line in _explained("  ", loop.name, loop.cause)
    )
    headline = f"{plan.model}: {plan_headline(plan)}"
    return wrapped([headline, *causes]) if plan.host_loops else printable(headline)


def plan_details(plan: Plan, *, brief: bool = False) -> str:
    """Notes, clusters and the host. With `brief`, the host's nodes are counted but not named."""
    terms = [f"note: {note}" for note in plan.notes]
    if plan.devices:
        terms.append(f"devices: {listed(plan.devices)}")
    if plan.batch_sizes:
        terms.append(f"batch sizes: {', '.join(map(str, plan.batch_sizes))}")
    if plan.length_buckets:
        terms.append(f"length buckets: {', '.join(map(str, plan.length_buckets))}")
    parts: list[Iterable[str]] = [terms]
    parts += (map(shortened, _cluster_lines(c)) for c in plan.clusters[:_MOST_CLUSTERS])
    if len(plan.clusters) > _MOST_CLUSTERS:
        parts.append(
            [f"and {len(plan.clusters) - _MOST_CLUSTERS} more; --format json lists them all"]
        )
    return paragraphs(*map(wrapped, [*parts, map(shortened, _host_lines(plan.host, brief))]))


def refusal_text(plan: Plan, subject: str) -> str:
    lead, *rest = lines_of(plan.refusal or "")
    return wrapped([f"{subject}: {lead}", *rest])


def telling_first(host: Sequence[HostGroup]) -> list[HostGroup]:
    """The reasons that keep most work on the host lead, and those that are routine come last."""
    return sorted(host, key=lambda group: (group.reason in ROUTINE, -group.share))


def _cluster_lines(cluster: Cluster) -> Iterator[str]:
    serves = f", for {', '.join(cluster.signatures)}" if cluster.signatures else ""
    size = counted(len(cluster.nodes), "node")
    yield f"{cluster.name}: {size}, {percent(cluster.share)} of the work{serves}"
    yield f"  ops    {op_tally(cluster.ops, 6)}"
    for word, tensors in (("in ", cluster.inputs), ("out", cluster.outputs)):
        yield from first(
            [f"{t.name}: {typed(t.dtype, t.shape)}{_split(t)}" for t in tensors], 5, f"  {word}    "
        )
    if cluster.variables:
        yield f"  reads  {counted(len(cluster.variables), 'variable')}"
    if cluster.reductions:
        yield from first(list(cluster.reductions), 5, "  joins  ")
    if cluster.bfloat16:
        saved = f"its weights take {in_bytes(cluster.saved_bytes)} less HBM"
        yield f"  bfloat16 in {counted(len(cluster.bfloat16), 'node')}; {saved}"
    shards = [f"{s.weight} {list(s.shape)}, on dimension {s.dimension}" for s in cluster.shards]
    yield from first(shards, 5, "  shards ")
    yield from first(
        [f"{name}, outside-compiled" for name in cluster.outside_compiled], 5, "  host   "
    )
    if cluster.after:
        path = (
            cluster.after
            if len(cluster.after) < 5
            else (*cluster.after[:2], "...", cluster.after[-1])
        )
        yield f"  after  {' -> '.join(path)}, on the host"


def _host_lines(host: Sequence[HostGroup], brief: bool) -> Iterator[str]:
    if host:
        yield "on the host"
    for group in (group for group in telling_first(host) if group.reason not in ROUTINE):
        share = f", {percent(group.share)} of the work" if group.share else ""
        ops = op_tally((node.op for node in group.nodes), 4)
        size = counted(len(group.nodes), "node")
        yield f"  {group.reason} ({size}{share}): {ops if brief else group.explanation}"
        if not brief:
            yield from _example_lines(group.nodes)
    if routine := [counted(len(g.nodes), ROUTINE[g.reason]) for g in host if g.reason in ROUTINE]:
        yield f"  as usual: {', '.join(routine)}"


def _example_lines(nodes: Sequence[HostNode]) -> Iterator[str]:
    """Nodes that do work lead, and each op has its turn before any has a second."""
    seen: Counter[str] = Counter()

    def turn(node: HostNode) -> tuple[bool, int]:
        seen[node.op] += 1
        return node.op in (ARG, "Const"), seen[node.op]

    shown = sorted(nodes, key=turn)[: _MOST_EXAMPLES + (len(nodes) == _MOST_EXAMPLES + 1)]
    for node in shown:
        yield from _explained("    ", named(node.name, node.op), node.detail)
    if len(nodes) > len(shown):
        yield f"    and {len(nodes) - len(shown):,} more"


def _explained(indent: str, subject: str, detail: str) -> Iterator[str]:
    line, *rest = lines_of(detail)
    if rest:
        yield f"{indent}{subject}:"
        yield from (f"{indent}  {one}" for one in (line, *rest))
    else:
        yield f"{indent}{subject}{line and ': '}{line}"


def _split(tensor: ClusterTensor) -> str:
    return "" if tensor.batch_axis is None else f", split on axis {tensor.batch_axis}"
