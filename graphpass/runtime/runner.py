"""A model loaded in a child process, ready for requests."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from graphpass.runtime.failures import ChildLostError
from graphpass.runtime.process import Child
from graphpass.runtime.tpu_host.process import TpuHost
from graphpass.runtime.wire import Message, Value, join_values, split_values

# "v1" is a Session, as in TF Serving; "v2" is `tf.saved_model.load`.
Loader = Literal["v1", "v2"]


@dataclass(frozen=True)
class Program:
    """Files that TensorFlow can load, and what must run before the first request.

    `path` is a SavedModel's folder, or a binary GraphDef or MetaGraphDef. `initializers` are ops to
    run after restoring, with `assets` (tensor name to file) fed; the v2 loader finds its own.
    `master` is the address of a cluster to run on; empty for this process. Without `as_served`,
    which is for finding a cause, op fusion is off and a tensor may be both fed and fetched.
    """

    kind: Literal["graphdef", "metagraph", "savedmodel"]
    path: str
    tags: tuple[str, ...] = ()
    checkpoint: str | None = None
    initializers: tuple[str, ...] = ()
    assets: Mapping[str, str] = field(default_factory=dict)
    cpus: int = 1
    master: str = ""
    as_served: bool = True
    op_libraries: tuple[str, ...] = ()
    threads: int = 0
    """If it is set, a session runs on so many, and its costs are measured."""


class Runner:
    """One loaded copy of a program. State that a request writes is seen by the next.

    Every method raises `ChildError` when TensorFlow refuses, and so does the constructor. After a
    crash or a missed deadline the next request loads the program again. A simulated TPU `host`
    can only `run`, alone or `together`.
    """

    def __init__(
        self, program: Program, loader: Loader, timeout: float, host: TpuHost | None = None
    ) -> None:
        self._host = host
        self._program = program
        self._loader = loader
        self._timeout = timeout
        self._child: Child | TpuHost | None = self._load()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, feed: Mapping[str, Value], fetches: Sequence[str]) -> Mapping[str, Value]:
        """Feed and fetch tensors by name (v1 only). A fetch that holds no data is left out."""
        return self._ask("run", feed, fetches=list(fetches)).values

    def call(self, signature: str, feed: Mapping[str, Value]) -> Mapping[str, Value]:
        """Call a signature by its keys (v2 only). See `component_key` for composite tensors."""
        return self._ask("call", feed, signature=signature).values

    def together(
        self, feeds: Sequence[Mapping[str, Value]], threads: int, **request: object
    ) -> list[Mapping[str, Value]]:
        """`run` (given `fetches`) or `call` (given `signature`) for each feed, from threads."""
        values = join_values(feeds)
        reply = self._ask("together", values, count=len(feeds), threads=threads, request=request)
        return split_values(reply.values, len(feeds))

    def trace(self, feed: Mapping[str, Value], fetches: Sequence[str]) -> Mapping[str, str]:
        """Like `run`, but returns the device on which each computing op ran (v1 only)."""
        return dict(self._ask("trace", feed, fetches=list(fetches)).fields["devices"])

    def timed(
        self, feed: Mapping[str, Value], fetches: Sequence[str], seconds: float
    ) -> dict[str, float]:
        """The CPU time of a `request`, over so many seconds; that of the `load`; and `memory`."""
        return dict(self._ask("timed", feed, fetches=list(fetches), seconds=seconds).fields)

    def steps(self, feed: Mapping[str, Value], fetches: Sequence[str]) -> list[list[Any]]:
        """TensorFlow's own statistics of a request, as `child/meter.py` lists them (v1 only)."""
        return list(self._ask("steps", feed, fetches=list(fetches)).fields["steps"])

    def table_keys(self, tables: Sequence[str], limit: int) -> Mapping[str, Value]:
        """Up to `limit` keys of each named lookup table that can list them (v1 only)."""
        return self._ask("table_keys", {}, tables=list(tables), limit=limit).values

    def table_values(self, tables: Sequence[str], limit: int) -> Mapping[str, Value]:
        """The values that go with `table_keys`."""
        return self._ask("table_values", {}, tables=list(tables), limit=limit).values

    def hurry(self, seconds: float) -> None:
        """Shorten the deadline of later requests, until the program is loaded again."""
        self._child = self._child or self._load()
        if isinstance(self._child, Child):
            self._child.timeout = min(seconds, self._timeout)

    def close(self) -> None:
        """End the child."""
        if self._child is not None:
            self._child.close()
            self._child = None

    def _load(self) -> Child | TpuHost:
        child = self._host or Child(self._timeout)
        try:
            program = dataclasses.asdict(self._program)
            child.ask("load", loader=self._loader, program=program, timeout=self._timeout)
        except BaseException:
            child.close()
            raise
        return child

    def _ask(self, job: str, values: Mapping[str, Value], **fields: object) -> Message:
        self._child = self._child or self._load()
        try:
            return self._child.ask(job, values, **fields)
        except ChildLostError:
            self.close()
            raise


SPARSE_COMPONENTS = ("indices", "values", "dense_shape")


def component_key(key: str, component: str | int) -> str:
    """The key of one dense part of a composite: a name from `SPARSE_COMPONENTS`, or a position."""
    return f"{key}/{component}"
