"""Measuring models against each other, by turns, so that a busy spell slows them alike."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graphpass.io.companions import companions
from graphpass.io.serialize import serialized_parts
from graphpass.ir import Model
from graphpass.measuring.requests import Request
from graphpass.measuring.result import Measurement
from graphpass.runtime import ChildError
from graphpass.verification.running.subject import Loaded, SelectedModel, is_small, loaded

_TURNS, _MOST_TURNS = 3, 5
_BLOCKS, _BLOCK_SECONDS = 5, 0.01
# With requests this slow, one block for each turn says enough.
_SLOW_SECONDS = 1.0
_NOISE = 0.05
# Smaller differences than these are none, in seconds or bytes.
_FLOORS = {"size": 0, "load": 0.01, "first": 0.01, "ready": 0.02, "latency": 2e-5, "memory": 2**23}


@dataclass(eq=False)
class Contender:
    """`samples` has each figure of each turn. `failure` says why it did not load or answer."""

    subject: SelectedModel
    size: int
    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    failure: ChildError | None = None

    def median(self, figure: str) -> float:
        return self.size if figure == "size" else statistics.median(self.samples[figure])

    @property
    def measurement(self) -> Measurement:
        times = map(self.median, ("load", "first", "latency"))
        return Measurement(
            self.size, next(times), next(times), next(times), int(self.median("memory"))
        )

    def against(self, other: "Contender", figure: str) -> float:
        """Its figure as a multiple of the other's; exactly 1 where that is within the noise."""
        ours, theirs = self.median(figure), other.median(figure)
        if figure != "size":
            pairs = list(zip(self.samples[figure], other.samples[figure], strict=False))
            alike = sum((new > old) == (ours > theirs) for new, old in pairs)
            is_large = abs(ours - theirs) > max(_NOISE * theirs, _FLOORS[figure])
            if not is_large or alike < len(pairs) - len(pairs) // 5:
                return 1.0
        return ours / theirs if theirs else 1.0


def size_of(model: Model) -> int:
    """That of the files which were read, less any that would not go along."""
    files = companions(model, Path("model")).copies.values()
    graph = model.files.proto.stat().st_size if model.files.proto else None
    graph = sum(map(len, serialized_parts(model))) if graph is None else graph
    return graph + sum(path.stat().st_size for path in files if path.is_file())


def race(
    contenders: Sequence[Contender],
    request: Request,
    timeout: float,
    say: Callable[[str], None],
    figures: Sequence[str] = (),
) -> None:
    """Fill in the samples. One that seems worse than the first in `figures` gets further turns."""
    first = contenders[0]
    for one in contenders:
        one.samples.clear()
    for turn in range(_MOST_TURNS):
        alive = [one for one in contenders if not one.failure]
        if first.failure or (turn and len(alive) < min(len(contenders), 2)):
            return
        if turn >= _TURNS and all(one.against(first, f) <= 1 for one in alive for f in figures):
            return
        say(f"measuring, turn {turn + 1}")
        order = alive[turn % len(alive) :] + alive[: turn % len(alive)]
        is_light = all(is_small(one.subject.model) for one in alive)
        is_slow = bool(turn) and first.median("latency") > _SLOW_SECONDS
        for group in [order] if is_light else [[one] for one in order]:
            _turn(group, request, timeout, 1 if is_slow else _BLOCKS)


def _turn(group: Sequence[Contender], request: Request, timeout: float, blocks: int) -> None:
    running: dict[Contender, Loaded] = {}
    with contextlib.ExitStack() as stack:
        for one in (*group, *[*group] * blocks):
            try:
                if one in running and not one.failure:
                    ends = running[one].ends(request.entry, request.feed)
                    found = running[one].runner.timed(*ends, _BLOCK_SECONDS)
                    one.samples["latency"].append(found["request"])
                elif not one.failure:
                    running[one] = _started(stack, one, request, timeout)
            except ChildError as error:
                one.failure = error


def traced(one: Contender, request: Request, timeout: float) -> list[list[list[Any]]]:
    """One turn alone, and then the steps of a few requests. Raises `ChildError`."""
    with contextlib.ExitStack() as stack:
        running = _started(stack, one, request, timeout)
        ends = running.ends(request.entry, request.feed)
        for _ in range(_BLOCKS):
            one.samples["latency"].append(running.runner.timed(*ends, _BLOCK_SECONDS)["request"])
        return [running.runner.steps(*ends) for _ in range(_BLOCKS)]


def _started(
    stack: contextlib.ExitStack, one: Contender, request: Request, timeout: float
) -> Loaded:
    running = stack.enter_context(loaded(replace(one.subject, threads=1), "v1", timeout))
    ends = running.ends(request.entry, request.feed)
    start, warm = running.runner.timed(*ends, 0), running.runner.timed(*ends, _BLOCK_SECONDS)
    found = start["load"], start["request"], start["load"] + start["request"], warm["memory"]
    for figure, value in zip(("load", "first", "ready", "memory"), found, strict=True):
        one.samples[figure].append(value)
    return running
