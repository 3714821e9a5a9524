"""Put a cluster's call behind BatchFunction, so that concurrent requests share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from graphpass.analysis.batch import Source
from graphpass.conversion.batch_shares import count_examples
from graphpass.conversion.indexing import all_equal, arithmetic, dimension, vector
from graphpass.conversion.outline import Call, Caller, CallSite
from graphpass.conversion.routes import call_routed, first_seen, way_of
from graphpass.ir import Graph, Ref
from graphpass.ir.edit import Builder, Names
from graphpass.messages.errors import OptionError

# One request takes no more than this part of a queue, so that it leaves room for others.
_LARGEST_PART = 16
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Batching:
    """`sizes` are those that a batch is padded to, and `queue` counts full batches.

    `limit` is the largest request that joins the queue. A larger one runs alone.
    """

    sizes: tuple[int, ...]
    timeout_micros: int = 5000
    threads: int = 4
    queue: int = 256
    limit: int | None = None
    splits: bool = True

    def __post_init__(self) -> None:
        if any(a >= b for a, b in pairwise((0, *self.sizes))) or not (self.sizes or self.limit):
            raise OptionError("--batch-sizes takes positive sizes in rising order, such as 1,8,32")
        for flag, value, least in (
            ("--batch-sizes", self.largest, 1),
            ("--batch-timeout-micros", self.timeout_micros, 0),
            ("--batch-threads", self.threads, 1),
            ("--batch-queue", self.queue, 1),
        ):
            if not least <= value <= _MAX_INT32:
                raise OptionError(f"{flag} is {value}; give {least} to {_MAX_INT32:,}")

    @property
    def largest(self) -> int:
        """The most rows that one call gets."""
        return max(self.sizes, default=self.limit or 0)

    @property
    def largest_request(self) -> int:
        return self.limit or min(self.largest * max(self.queue // _LARGEST_PART, 1), _MAX_INT32)


def call_batched(
    batching: Batching, buckets: Sequence[int], key: str, caller: Caller, at: CallSite
) -> Call:
    """What `caller` builds, moved into a function. `key` sets the queue apart from all others.

    A request that cannot share a batch calls that function alone. Where rows have open sizes,
    each of the `buckets` gets a queue; without any, the one queue is for the first request's sizes.
    """
    way, placement, splitting = way_of(caller, at), at.placement, at.placement.splitting
    sources = {s.ref: s for s in splitting.sources_of(at.subgraph.inputs)} if splitting else {}
    for ref in at.subgraph.inputs:
        if ref not in sources and (rows := placement.rows(ref)):
            sizes = placement.shapes[ref].sizes or (None,) * rows.rank
            sources[ref] = Source(ref, 0, 1, (None, *sizes[1:]))
    checked = [
        (source._replace(ref=at.resolve(ref)), placement.site.graph.dtype(ref))
        for ref, source in sources.items()
    ]
    joined = {source.ref: source for source, _ in checked if source.ref in way.takes}
    takes = {ref: way.takes[ref] for ref in (*joined, *way.takes)}
    function = way.function(f"{at.name}_batch", takes)

    builder, name = at.builder.within("batching"), f"{at.name}_{key}"
    count, fits = count_examples(builder, checked)
    is_small = arithmetic(builder, "LessEqual", count, batching.largest_request)
    lengths = [
        dimension(builder, ref, takes[ref], axis)
        for ref, source in joined.items()
        for axis, size in enumerate(source.sizes)
        if axis and size is None
    ]
    labels = [f"_{size}" for size in buckets] if lengths and buckets else [""]
    index = _queue_index(builder, name, lengths, buckets) if lengths else 0
    shares = builder.add("LogicalAnd", fits, is_small)
    index = arithmetic(builder, "SelectV2", shares, index, len(labels))
    queues = [_queue(function, len(joined), batching, name, label) for label in labels]
    call = call_routed(builder, index, [*queues, function], list(takes), at)
    return call._replace(functions=[*way.call.functions, *call.functions])


def _queue_index(
    builder: Builder, name: str, lengths: Sequence[Ref], buckets: Sequence[int]
) -> Ref:
    """The position of the queue that is for these lengths; past the last if there is none."""
    found = vector(builder, *lengths)
    wanted: Sequence[Ref | int] = buckets or [
        first_seen(builder, f"{name}_lengths", found, len(lengths))
    ]
    index = builder.constant(len(wanted))
    for position, sizes in enumerate(wanted):
        index = arithmetic(builder, "SelectV2", all_equal(builder, found, sizes), position, index)
    return index


def _queue(function: Graph, joined: int, batching: Batching, name: str, label: str) -> Graph:
    """Runs `function` on a batch, in which its first `joined` arguments are those of many."""
    builder = Builder(Names())
    takes = [function.dtype(Ref(arg)) for arg in function.args]
    gives = [result.dtype for result in function.results]
    batched = builder.add(
        "BatchFunction",
        *(builder.argument(f"input_{slot}", dtype) for slot, dtype in enumerate(takes)),
        f=function.name,
        num_batch_threads=batching.threads,
        max_batch_size=batching.largest_request,
        batch_timeout_micros=batching.timeout_micros,
        max_enqueued_batches=batching.queue,
        allowed_batch_sizes=list(batching.sizes),
        enable_large_batch_splitting=batching.splits,
        shared_name=f"{name}{label}",
        Tin=takes[:joined],
        Tcaptured=takes[joined:],
        Tout=gives,
    ).node
    results = ((Ref(batched, port), dtype) for port, dtype in enumerate(gives))
    return builder.function(f"{function.name}_queue{label}", results)
