"""What loading and requests cost: this process's CPU time and memory, and the time of each op."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graphpass.runtime.child.values import holds_data, to_array
from graphpass.runtime.wire import Value

v1 = tf.compat.v1


class Meter:
    """Make it just before loading. What any first session costs is not the model's doing."""

    def __init__(self, threads: int) -> None:
        config = v1.ConfigProto(
            intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads
        )
        with v1.Session(graph=tf.Graph(), config=config) as session:
            session.run(-v1.placeholder_with_default(1.0, []))
        self._memory, self._start, self._load = _peak_memory(), time.process_time(), 0.0

    def loaded(self) -> None:
        self._load = time.process_time() - self._start

    def timed(
        self, session: Any, feed: Mapping[str, Value], fetches: Sequence[str], seconds: float
    ) -> dict[str, float]:
        """The mean of as many requests as take `seconds`, with the load and the memory so far."""
        request, count, start = _request(session, feed, fetches), 0, time.process_time()
        while not count or time.process_time() - start < seconds:
            request()
            count += 1
        mean = (time.process_time() - start) / count
        return {"request": mean, "load": self._load, "memory": _peak_memory() - self._memory}


def steps(session: Any, feed: Mapping[str, Value], fetches: Sequence[str]) -> list[list[Any]]:
    """For each run of an op in one request: its name, op, seconds, bytes given and first shape."""
    metadata, options = v1.RunMetadata(), v1.RunOptions(trace_level="SOFTWARE_TRACE")
    _request(session, feed, fetches)(options=options, run_metadata=metadata)
    found = []
    for node in (node for device in metadata.step_stats.dev_stats for node in device.node_stats):
        op = node.timeline_label.partition(" = ")[2].partition("(")[0]
        outputs = [output.tensor_description for output in node.output]
        size = sum(one.allocation_description.requested_bytes for one in outputs)
        shape = [dim.size for dim in outputs[0].shape.dim] if outputs else None
        seconds = (node.op_end_rel_nanos - node.op_start_rel_nanos) / 1e9
        found.append([node.node_name, op, max(seconds, 0), size, shape])
    return found


def _request(session: Any, feed: Mapping[str, Value], fetches: Sequence[str]) -> Callable[..., Any]:
    tensors = [t for t in map(session.graph.get_tensor_by_name, fetches) if holds_data(t.dtype)]
    arrays = {name: to_array(value) for name, value in feed.items()}
    return lambda **options: session.run(tensors, arrays, **options)


def _peak_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
