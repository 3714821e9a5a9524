"""The batch sizes at which a rewritten model is most likely to go wrong."""

from itertools import pairwise

from graphpass.devices.clusters import tpu_clusters
from graphpass.devices.hosts import REPLICA_ATTR, replica_calls
from graphpass.ir import MetaGraph, Node, make_node
from graphpass.ir.marks import ROUTES_ATTR
from graphpass.messages.wording import shape_text
from graphpass.proof.padding import padding_calls, stated_pad_options

DEFAULT_BATCHES = (1, 2, 5)
# Beyond this a CPU would take too long, and the user can still ask with --test-batches.
_LARGEST_BATCH = 257
_LONGEST = 4097


def telling_batches(meta: MetaGraph) -> tuple[int, ...]:
    """Batches that leave replicas short, even and uneven, and that overflow a batching op."""
    replicas = _replicas(meta)
    sizes = {1, replicas - 1, replicas, 2 * replicas + 1} if replicas > 1 else {*DEFAULT_BATCHES}
    for node in batching_ops(meta):
        limit, allowed = _number(node, "max_batch_size"), node.attr("allowed_batch_sizes")
        sizes.add(1 + (max(allowed) if allowed else limit))
        sizes = {min(size, max(limit, 1)) for size in sizes}
    kept = {size for size in sizes if size <= _LARGEST_BATCH}
    return tuple(sorted(kept if len(kept) > 1 or kept == sizes else DEFAULT_BATCHES))


def few_batches(meta: MetaGraph) -> tuple[int, ...]:
    """For a model that is proved: one row, and a batch that no replicas share evenly."""
    uneven = min(_replicas(meta) + 1, largest_request(meta) or _LARGEST_BATCH, _LARGEST_BATCH)
    return tuple(sorted({1, uneven}))


def _replicas(meta: MetaGraph) -> int:
    counts = [cluster.replicas for cluster in tpu_clusters(meta)]
    counts += [_number(call, REPLICA_ATTR) + 1 for call in replica_calls(meta)]
    return max(counts, default=1)


def largest_request(meta: MetaGraph) -> int | None:
    """The most rows that every batching op takes in one request; None where there is none."""
    return min((max(_number(n, "max_batch_size"), 1) for n in batching_ops(meta)), default=None)


def batching_ops(meta: MetaGraph) -> list[Node]:
    return [n for n in meta.nodes() if n.op == "BatchFunction"]


def length_buckets(meta: MetaGraph) -> tuple[int, ...]:
    """The lengths to which the model pads its requests."""
    calls = padding_calls(meta)
    try:
        return tuple(
            sorted({n for pad in calls.values() for n in stated_pad_options(pad)[1].buckets})
        )
    except (TypeError, ValueError):
        return ()


def telling_lengths(meta: MetaGraph) -> tuple[int, ...]:
    """The shortest length that is padded to each bucket, the longest, and one that is too long."""
    if not (buckets := length_buckets(meta)):
        return ()
    lengths = {*(min(size + 1, limit) for size, limit in pairwise((2, *buckets))), buckets[-1] + 1}
    return tuple(sorted(length for length in {buckets[0], *lengths} if length <= _LONGEST))


def has_bare_queue(meta: MetaGraph) -> bool:
    """Whether requests join some queue without a route that looks at their sizes first."""
    routed = {name for n in meta.nodes() if ROUTES_ATTR in n.attrs for name in meta.callees(n)}
    return any(g.nodes_of("BatchFunction".__eq__) for g in meta.graphs() if g.name not in routed)


def unjoinable_sizes(meta: MetaGraph) -> str | None:
    """Why concurrent requests can fail, if a bare queue joins tensors with open sizes."""
    for graph in meta.graphs():
        for node in (node for node in graph.nodes.values() if node.op == "BatchFunction"):
            for check in filter(None, map(graph.nodes.get, node.controls)):
                shape = check.attr("shape") if check.op == "EnsureShape" else None
                if shape and None in shape[1:]:
                    return (
                        f"{check.inputs[0].node} has the open shape {shape_text(shape)}, so "
                        "concurrent requests that differ in length fail when they meet in a "
                        "batch; --length-buckets, such as 32,128,512, pads them to common lengths"
                    )
    return None


def _number(node: Node, name: str) -> int:
    value = node.attr(name)
    return value if isinstance(value, int) else 0


def without_batching(meta: MetaGraph) -> MetaGraph:
    """`meta` with a plain call for each batching op, so that the tensors inside can be read."""

    def called(node: Node) -> Node:
        is_route = node.op == "Case" and ROUTES_ATTR in node.attrs
        if node.op != "BatchFunction" and not is_route:
            return node
        inputs, takes = node.inputs[is_route:], node.input_dtypes()[is_route:]
        call = make_node(node.name, "StatefulPartitionedCall", inputs, controls=node.controls)
        return call.with_attrs(f=meta.callees(node)[0], Tin=takes, Tout=node.output_dtypes())

    return meta.with_each_node(called)
