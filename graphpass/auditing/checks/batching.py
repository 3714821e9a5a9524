"""Serving: batching ops, which join the requests of different clients."""

from collections.abc import Iterator

from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import rule
from graphpass.ir import Graph, Node

_BATCH = "BatchFunction"


@rule("SRV008", "error", "Move the op out of the batched function, or do not batch it.")
def rows_mixed_behind_batching(subject: AuditedGraph) -> Iterator[Hit]:
    """A function behind a BatchFunction mixes the rows of its batch.

    An answer then depends on padding and on other clients' requests, with no error. Mixing that may
    only steer the computation, such as the longest length in the batch, is a warning. Where rows
    cannot be shown to stay apart, it is a note.
    """
    for frame, node in subject.serving.runs(_BATCH.__eq__) if _BATCH in subject.by_op else ():
        from graphpass.auditing.mixing import mixing_hits

        yield from mixing_hits(subject.meta, node, subject.shapes.of(frame))


@rule("SRV009", "error", "Give each BatchFunction a `shared_name` of its own.")
def shared_batch_queue(subject: AuditedGraph) -> Iterator[Hit]:
    """BatchFunction ops with different functions share one queue.

    Concurrent requests then get the results of each other's function. A queue is known by
    `container`, `shared_name` and `batching_queue`. An empty `shared_name` stands
    for the node's name, so equal node names in different functions are a warning.
    """
    queues: dict[tuple[object, ...], list[tuple[Graph, Node]]] = {}
    for graph, node in subject.serving.nodes if _BATCH in subject.by_op else ():
        if node.op == _BATCH:
            name = node.attr("shared_name") or node.name
            queue = node.attr("container"), node.attr("batching_queue"), name
            queues.setdefault(queue, []).append((graph, node))
    for (*_, name), places in queues.items():
        if len({node.attr("f") for _, node in places}) > 1:
            for graph, node in places:
                message = f"the batch queue {name} serves more than one function"
                yield at(graph, node, message, None if node.attr("shared_name") else "warning")


@rule("SRV010", "error", "List increasing `allowed_batch_sizes` that end at `max_batch_size`.")
def bad_batch_options(subject: AuditedGraph) -> Iterator[Hit]:
    """A BatchFunction has settings that its kernel refuses.

    Allowed sizes must increase, up to the maximum. Without large-batch splitting they must reach
    it, and with that the queue must hold a batch. A timeout cannot be negative.
    """
    for graph, node in subject.placed.get(_BATCH, ()):
        sizes, most = list(node.attr("allowed_batch_sizes")), node.attr("max_batch_size", 1)
        splits = node.attr("enable_large_batch_splitting")
        timeout = node.attr("batch_timeout_micros", 0)
        if timeout < 0 < node.attr("num_batch_threads", 0):
            yield at(graph, node, f"batch_timeout_micros is {timeout}", fix="Set it to 0 or more.")
        if splits and not node.attr("max_enqueued_batches"):
            yield at(graph, node, "max_enqueued_batches is 0", fix="Set it to 1 or more.")
        if most < 1:
            yield at(graph, node, f"max_batch_size is {most}")
        elif sizes != sorted(set(sizes)) or (sizes and sizes[0] < 1):
            yield at(graph, node, f"allowed_batch_sizes {sizes} do not increase from 1 or more")
        elif sizes and (sizes[-1] > most if splits else sizes[-1] != most):
            yield at(graph, node, f"allowed_batch_sizes end at {sizes[-1]}, not at {most}")
