"""Taking a verification on through all of the user's data.

The first batch of each feed is judged by `verify_models`. The rest passes by in a stream, and a
batch that fails there goes back to it, since only that can tell a fault from rounding.
"""

import contextlib
import heapq
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from graphpass.datasets.arrays import Request as Whole
from graphpass.datasets.wanted import MisfitError
from graphpass.ir import Model
from graphpass.measuring.gates import failed_gate
from graphpass.measuring.requests import Request, data_requests
from graphpass.measuring.tally import Tally
from graphpass.messages.errors import GraphpassError, OptionError
from graphpass.messages.wording import counted, printable
from graphpass.runtime import ChildError
from graphpass.verification import Verification, VerifyOptions, verifier
from graphpass.verification.compare import is_inexact
from graphpass.verification.execution import is_settled
from graphpass.verification.feeds import given
from graphpass.verification.feeds.ports import Feed
from graphpass.verification.judging.answers import gaps
from graphpass.verification.judging.duplicates import duplicates
from graphpass.verification.judging.loss import allowing_for_weights
from graphpass.verification.judging.rounding import allowing_for_rounding
from graphpass.verification.running import sides
from graphpass.verification.running.search import Trial
from graphpass.verification.running.subject import Loaded, SelectedModel, loaded, runnable

_MOST_SUSPECTS = 16
_SECONDS_BETWEEN_REPORTS = 5.0

Progress = Callable[[str], None]


def with_all_rows(
    found: Verification, before: Model, after: Model, options: VerifyOptions, say: Progress | None
) -> Verification:
    old = sides.selected(before, options.selection)
    if (new := sides.counterpart(old, after)) is None or found.proof is None:
        return found
    same = duplicates(old, old) if is_settled(found.proof) else {}
    names = [n for n, e in old.entries.items() if n in new.entries and e.outputs and n not in same]
    if found.verdict == "equal" and (rows := _rows_if_all_were_sent(old, names, options)):
        return replace(found, rows=rows)
    judging = allowing_for_rounding(replace(options, by_column=True), old, new)
    unsteady = {
        (one.signature or "", output.name)
        for one in found.comparisons
        for output in one.outputs
        if output.status == "unrepeatable"
    }
    stream = _Stream(allowing_for_weights(judging, found.proof), unsteady, say or (lambda _: None))
    stream.run(runnable(old), runnable(new, options.master), names)
    tally, suspects = stream.tally, [request for *_, request in sorted(stream.suspects)[::-1]]
    loss = found.loss and (tally.loss() if tally.rows else found.loss)
    found = replace(found, rows=tally.rows, worst_rows=tuple(tally.worst), loss=loss)
    if found.verdict == "different" or not suspects or (loss and failed_gate(loss, options)):
        return found
    return _judged_again(found, suspects, stream.failures, before, after, options, say)


def _rows_if_all_were_sent(old: SelectedModel, names: Sequence[str], options: VerifyOptions) -> int:
    total = 0
    for source in options.feeds:
        rows = 0
        for name in names:
            with contextlib.suppress(MisfitError):
                batches = given.batches(old.meta, old.entries[name], source, options)
                rows = max(rows, len(next(batches, ({}, ()))[1]))
                if next(batches, None):
                    return 0
        total += rows
    return total


def _judged_again(
    found: Verification,
    suspects: Sequence[Request],
    count: int,
    before: Model,
    after: Model,
    options: VerifyOptions,
    say: Progress | None,
) -> Verification:
    for name in dict.fromkeys(request.entry for request in suspects):
        own = [request for request in suspects if request.entry == name]
        feeds = tuple(Whole({key: v.array for key, v in one.feed.items()}) for one in own)
        chosen = replace(options.selection, signatures=(name,)) if name else options.selection
        again = verifier.verify_models(
            before, after, replace(options, feeds=feeds, selection=chosen), say
        )
        if again.verdict in ("different", "not-run"):
            places = " to ".join(dict.fromkeys((own[0].places[0], own[0].places[-1])))
            where = f"{places} of {_label(options, own[0].source)}"
            reason = f"{again.reason}; the worst batch is {where}"
            return replace(again, reason=reason, rows=found.rows, worst_rows=found.worst_rows)
    if count <= len(suspects):
        return found
    reason = (
        f"{count:,} batches are outside the tolerance; rounding explains the worst "
        f"{len(suspects)}, and the others were not judged"
    )
    return replace(found, verdict="weak", reason="; ".join(filter(None, (found.reason, reason))))


def _label(options: VerifyOptions, number: int) -> str:
    source = options.feeds[number]
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"feed {number + 1}"


@dataclass
class _Stream:
    """`suspects` are the worst of the `failures`: the batches outside the tolerance."""

    options: VerifyOptions
    unsteady: set[tuple[str, str]]
    say: Progress
    tally: Tally = field(default_factory=Tally)
    suspects: list[tuple[float, int, Request]] = field(default_factory=list)
    failures: int = 0

    def run(self, old: SelectedModel, new: SelectedModel, names: Sequence[str]) -> None:
        options, told = self.options, time.monotonic()
        self.tally.labels = [_label(options, number) for number in range(len(options.feeds))]
        self.say("comparing the models on every row")
        old = replace(old, as_served=not options.mends_fusion)
        try:
            with (
                loaded(old, "v1", options.timeout) as ours,
                loaded(new, "v1", options.timeout) as theirs,
            ):
                for request in data_requests(ours, names, options):
                    wanted = self._expected(ours, request)
                    try:
                        self._compare(request, wanted, theirs.answer(request.entry, request.feed))
                    except ChildError:
                        self._suspect(request, float("inf"))
                    if time.monotonic() - told > _SECONDS_BETWEEN_REPORTS:
                        told = time.monotonic()
                        self.say(f"compared {counted(self.tally.rows, 'row')}")
        except ChildError as error:
            raise GraphpassError(
                f"{old.model.label} was not compared on all rows: {printable(error)}; try again"
            ) from error

    def _expected(self, before: Loaded, request: Request) -> Feed:
        try:
            found = before.answer(request.entry, request.feed)
        except ChildError as error:
            raise OptionError(
                f"BEFORE rejects {printable(request.places[0])} to {printable(request.places[-1])} "
                f"of --feed {printable(self.tally.labels[request.source])} ({printable(error)}); "
                "mend or remove the row at fault"
            ) from error
        return {key: v for key, v in found.items() if (request.entry, key) not in self.unsteady}

    def _compare(self, request: Request, old: Feed, new: Feed) -> None:
        self.tally.add(request, old, new)
        trial, options = Trial(request.entry, request.feed), self.options
        errors = []
        for (_, key), own in gaps({trial: old}, {trial: new}, options.tolerance).items():
            gap = own[trial]
            # Where rounding may turn a choice, the share of all rows is for the gate to judge.
            is_turned = options.narrow and gap.choices and not is_inexact(old[key])
            if gap.problem and not is_turned:
                errors.append(float("inf") if gap.absolute is None else gap.absolute)
        if errors:
            self._suspect(request, max(errors))

    def _suspect(self, request: Request, error: float) -> None:
        self.failures += 1
        keep = heapq.heappush if len(self.suspects) < _MOST_SUSPECTS else heapq.heappushpop
        keep(self.suspects, (error, -self.failures, request))
