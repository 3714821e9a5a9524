"""Compiling the clusters that one signature launches, at given batch sizes or the largest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from graphpass.compilation.launches import (
    Launch,
    formed_batches,
    inferred_launches,
    observed_launches,
)
from graphpass.compilation.programs import Programs
from graphpass.compilation.requests import InputShapes, Requests, ShapesUnknownError, shapes_of
from graphpass.compilation.result import MaxBatch, Program
from graphpass.compilation.search import MAX_BATCH, Probe, largest_fitting
from graphpass.devices.clusters import TpuCluster
from graphpass.messages.errors import GraphpassError
from graphpass.messages.wording import printable
from graphpass.runtime import Cause, ChildError
from graphpass.verification.running.subject import loaded

DEFAULT_BATCH = 8
# A CPU would take too long to say whether it accepts a larger request.
_MAX_BATCH_TO_RUN = 64


@dataclass(frozen=True, eq=False)
class SignatureCompiler:
    """`clusters` are all of the MetaGraph's. Raises `GraphpassError` where shapes stay unknown."""

    requests: Requests
    clusters: Sequence[TpuCluster]
    programs: Programs
    progress: Callable[[str], None]
    _observed: dict[int | None, tuple[InputShapes, list[Launch]]] = field(default_factory=dict)

    @cached_property
    def reached(self) -> list[TpuCluster]:
        return [launch.cluster for launch in self._inferred({})]

    @property
    def was_observed(self) -> bool:
        """Whether some shape so far came from a run, and so may depend on the data."""
        found = (self._inferred(inputs) for inputs, _ in self._observed.values())
        return any(launch.unknown for launches in found for launch in launches)

    @property
    def default_batch(self) -> int:
        """The user's own, or else a small one that leaves no replica without a row."""
        given = self.requests.given_batch
        return max(DEFAULT_BATCH, *(c.replicas for c in self.reached)) if given is None else given

    @cached_property
    def formed(self) -> list[int]:
        """The batch sizes that the TPU sees behind the signature's batching ops."""
        meta = self.programs.meta
        return sorted({size for one in self._inferred({}) for size in formed_batches(meta, one)})

    @property
    def default_batches(self) -> list[int]:
        return (self.requests.given_batch is None and self.formed) or [self.default_batch]

    def at(self, batch: int | None) -> list[Program]:
        """The programs of one request."""
        programs = self._compiled(batch, *self._launches(batch))
        # A fault in the metadata leaves a program without devices, and is not the request's.
        suspect = [p for p in programs if p.status == "failed" and p.device_ids]
        # What is too large for the chip may be too large for this machine as well.
        is_small = all(p.status != "too-large" for p in programs)
        if suspect and is_small and (cause := self._refusal(batch)):
            problem = (
                f"the model refuses this request on a CPU too ({cause}); "
                "pass a --shape, --test-batches or --feed that it accepts"
            )
            return [
                replace(p, status="not-checked", problem=problem) if p in suspect else p
                for p in programs
            ]
        return programs

    def largest(self) -> tuple[MaxBatch, list[Program]]:
        """The largest batch that fits, with its programs; or none, with those of one row."""
        name = self.requests.entry.name or None
        if not self.requests.is_batched:
            return MaxBatch(name, None, "its inputs leave no batch size open"), self.at(None)
        start = self.default_batch
        if not self._is_provable(start) and self._growth is None:
            limit = "the shapes that reach its clusters do not grow in step with the batch"
            return MaxBatch(name, None, limit), self.at(start)
        tried: dict[int, list[Program]] = {}

        def probe(batch: int) -> Probe:
            tried[batch] = self._compiled(batch, *self._scaled(batch))
            sizes = [program.hbm_bytes or 0 for program in tried[batch]]
            share = max(sizes) / self.programs.hbm_limit if all(sizes) else None
            return Probe(all(program.status == "compiled" for program in tried[batch]), share)

        batch = largest_fitting(probe, start)
        if batch == MAX_BATCH:
            return MaxBatch(name, batch, "no larger batch was tried"), tried[batch]
        beyond = next(p for p in tried[batch + 1] if p.status != "compiled")
        limit = f"cluster {beyond.cluster} at batch {batch + 1:,}: {beyond.problem}"
        if batch == 0:
            return MaxBatch(name, None, limit), self.at(1)
        if beyond.status == "not-checked":
            # A missed deadline is no limit of the chip's, so the search has no answer.
            return MaxBatch(name, None, limit), [*tried[batch], beyond]
        return MaxBatch(name, batch, limit), tried[batch]

    def _compiled(
        self, batch: int | None, inputs: InputShapes, launches: Sequence[Launch]
    ) -> list[Program]:
        programs: list[Program] = []
        name = self.requests.entry.name or None
        size = "" if batch is None else f" at batch {batch:,}"
        for launch in launches:
            step = f"compiling {launch.cluster.name} for {self.programs.topology}{size}"
            program = self.programs.of(launch, partial(self.progress, step))
            program = replace(program, signature=name, batch=batch, inputs=inputs)
            if program not in programs:
                programs.append(program)
        return programs

    def _inferred(self, inputs: InputShapes) -> list[Launch]:
        return inferred_launches(self.programs.meta, self.clusters, self.requests.entry, inputs)

    def _is_provable(self, batch: int) -> bool:
        launches = (
            self._inferred(self.requests.declared(batch)) if self.requests.is_declared else []
        )
        return bool(launches) and not any(launch.unknown for launch in launches)

    def _launches(self, batch: int | None) -> tuple[InputShapes, list[Launch]]:
        """By propagation where that settles every shape, and otherwise by a run."""
        if self.requests.is_declared:
            inputs = self.requests.declared(batch)
            launches = self._inferred(inputs)
            if not any(launch.unknown for launch in launches):
                return inputs, launches
        if batch not in self._observed:
            self.progress("running the model to find the shapes that reach its clusters")
            trial = self.requests.trial(batch)
            launches = self._inferred(shapes_of(trial.feed))
            launches = observed_launches(launches, self.requests, trial)
            self._observed[batch] = shapes_of(trial.feed), launches
        return self._observed[batch]

    @cached_property
    def _growth(self) -> int | None:
        """A batch from which every size either stays, or doubles when the batch does."""
        step = math.lcm(*(max(cluster.replicas, 1) for cluster in self.reached))
        base = step * math.ceil(max(self.requests.given_batch or 0, 2) / step)
        (inputs, small), (doubled, large) = self._launches(base), self._launches(2 * base)
        pairs = [(inputs[key], doubled[key]) for key in inputs]
        for one, other in zip(small, large, strict=True):
            for ref, operand in one.operands.items():
                twice = other.operands[ref].shape
                if operand.shape is None or twice is None or len(operand.shape) != len(twice):
                    return None
                pairs.append((operand.shape, twice))
        sizes = [pair for one, other in pairs for pair in zip(one, other, strict=True)]
        return base if inputs != doubled and all(b in (a, 2 * a) for a, b in sizes) else None

    def _scaled(self, batch: int) -> tuple[InputShapes, list[Launch]]:
        """Like `_launches`, but it never runs the model at a batch that would fill a TPU."""
        base = None if self._is_provable(batch) else self._growth
        if base is None:
            inputs = self.requests.declared(batch)
            return inputs, self._inferred(inputs)
        (inputs, small), (doubled, large) = self._launches(base), self._launches(2 * base)

        def scaled(one: tuple[int, ...] | None, other: tuple[int, ...] | None) -> tuple[int, ...]:
            pairs = zip(one or (), other or (), strict=True)
            return tuple(a if a == b else -(-a * batch // base) for a, b in pairs)

        return {key: scaled(inputs[key], doubled[key]) for key in inputs}, [
            one.with_shapes(
                {r: scaled(o.shape, other.operands[r].shape) for r, o in one.operands.items()}
            )
            for one, other in zip(small, large, strict=True)
        ]

    def _refusal(self, batch: int | None) -> str | None:
        """Why a CPU rejects the request as invalid, if it can be asked and does."""
        requests = self.requests
        if (batch or 0) > _MAX_BATCH_TO_RUN:
            return None
        self.progress("asking whether the model accepts this request on a CPU")
        try:
            trial = requests.trial(batch)
            with loaded(requests.lowered, "v1", requests.options.timeout) as model:
                model.answer(trial.entry, trial.feed)
        except (GraphpassError, ChildError) as error:
            refusal = error.__cause__ if isinstance(error, ShapesUnknownError) else error
            if isinstance(refusal, ChildError) and refusal.cause is Cause.BAD_REQUEST:
                return printable(refusal)
        return None
