"""Which narrow weights cause a loss, found by swapping them in one loaded copy of the model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from graphpass.edit.context import context_of
from graphpass.edit.narrowing import WIDTHS, Weight, narrowable
from graphpass.edit.saver import add_restoring
from graphpass.edit.storing import flat_of
from graphpass.io.scratch import temporary_folder
from graphpass.ir import Model, Ref
from graphpass.ir.edit import Builder, Names, alone
from graphpass.measuring.gates import failed_gate, least_agreement
from graphpass.measuring.requests import Request, data_requests, subject_for
from graphpass.measuring.tally import Tally
from graphpass.messages.wording import counted
from graphpass.runtime import Value, wire
from graphpass.schema.dtypes import FLOAT32
from graphpass.verification import VerifyOptions
from graphpass.verification.feeds import given
from graphpass.verification.feeds.ports import Feed
from graphpass.verification.judging.duplicates import duplicates
from graphpass.verification.running.search import find_trials
from graphpass.verification.running.subject import Loaded, SelectedModel, loaded

_MOST_PROBES = 64
_MADE_UP_ROWS = 8
# Each step widens enough weights to leave this share of the squared error.
_STEP = 0.5

Forms = Mapping[str, str]


def wider_choices(
    wide: Model, narrowest: str, options: VerifyOptions, say: Callable[[str], None]
) -> Iterator[Forms]:
    """Ever wider forms for the weights of `wide`, each of which passes the gates.

    Those that cause the most error for their size are widened first. Raises `ChildError`.
    """
    context = context_of(alone(wide, wide.metagraph(options.selection.tags)))
    weights = narrowable(context, flat_of(context))
    forms = {name: weight.form_from(narrowest) for name, weight in weights.items()}
    with _probe(subject_for(wide, options), weights, options) as probe:
        say("finding the weights that cause the loss")
        probe.record()
        ladder = _Ladder(weights, forms, probe.blame(forms))
        while any(form != "float32" for form in forms.values()):
            ladder.climb()
            count = sum(form != narrowest for form in forms.values())
            say(f"trying with {counted(count, 'weight')} wider")
            if probe.passes(forms):
                yield dict(forms)


@dataclass
class _Ladder:
    """`blame` is the squared error that each weight causes in the form that it has now."""

    weights: Mapping[str, Weight]
    forms: dict[str, str]
    blame: dict[str, float]
    _errors: dict[tuple[str, str], float] = field(default_factory=dict)

    def climb(self) -> None:
        goal = sum(self.blame.values()) * _STEP
        while steps := [step for name in self.forms for step in self._steps(name)]:
            *_, left, name, form = max(steps)
            self.forms[name], self.blame[name] = form, left
            if 0 < goal >= sum(self.blame.values()):
                return

    def _steps(self, name: str) -> Iterator[tuple[float, float, float, str, str]]:
        """For each wider form: what it mends for each byte, less its cost, and the blame left."""
        weight, now = self.weights[name], self.forms[name]
        for form in weight.forms[weight.forms.index(now) + 1 :]:
            left = self.blame[name] * self._error(name, form) / (self._error(name, now) or 1)
            cost = weight.value.size * (WIDTHS[form] - WIDTHS[now])
            yield (self.blame[name] - left) / cost, -cost, left, name, form

    def _error(self, name: str, form: str) -> float:
        if (name, form) not in self._errors:
            errors = self.weights[name].widened(form) - self.weights[name].value
            self._errors[name, form] = float(np.square(errors, dtype=np.float64).sum())
        return self._errors[name, form]


@dataclass
class _Probe:
    """`spool` holds each request with the wide model's answer, at the offsets in `requests`."""

    running: Loaded
    weights: Mapping[str, Weight]
    setters: Mapping[str, tuple[Ref, Ref]]
    options: VerifyOptions
    spool: IO[bytes]
    requests: list[tuple[int, Request]] = field(default_factory=list)
    whole: Tally = field(default_factory=Tally)
    held: dict[str, str] = field(default_factory=dict)

    def record(self) -> None:
        for request in self._asked():
            answer = self.running.answer(request.entry, request.feed)
            self.requests.append((self.spool.tell(), request._replace(feed={})))
            wire.send(self.spool, wire.Message({}, wire.join_values([request.feed, answer])))
            self.whole.add(request, answer, answer)

    def blame(self, forms: Forms) -> dict[str, float]:
        """The squared error that each weight causes alone, on the first batch that fails."""
        self.passes(forms)
        names = [name for name, form in forms.items() if form != "float32"]
        size, found = -(-len(names) // _MOST_PROBES), dict.fromkeys(forms, 0.0)
        for group in (names[at : at + size] for at in range(0, len(names), size or 1)):
            self._hold({name: forms[name] if name in group else "float32" for name in forms})
            self._ask(*self.requests[0], tally := Tally(self.whole.labels))
            found |= dict.fromkeys(group, tally.squares / len(group))
        return found

    def passes(self, forms: Forms) -> bool:
        """It stops at the first proof of failure. Requests that missed come first next time."""
        self._hold(forms)
        tally, spare = Tally(self.whole.labels), 1 - least_agreement(self.options) + 1e-12
        limit = float("inf") if self.options.max_error is None else self.options.max_error
        for position, item in enumerate([*self.requests]):
            known = tally.misses.total()
            self._ask(*item, tally)
            if tally.misses.total() > known or tally.error > limit:
                self.requests.insert(0, self.requests.pop(position))
            too_many = (n > spare * self.whole.choices[key] for key, n in tally.misses.items())
            if any(too_many) or tally.error > limit:
                return False
        return not failed_gate(tally.loss(), self.options)

    def _asked(self) -> Iterator[Request]:
        subject = self.running.subject
        same = duplicates(subject, subject)
        names = [name for name, e in subject.entries.items() if e.outputs and name not in same]
        if self.options.feeds:
            yield from data_requests(self.running, names, self.options)
            return
        for maker in given.makers(
            subject.meta, map(subject.entries.__getitem__, names), self.options
        ):
            found = find_trials(self.running, maker, (1, _MADE_UP_ROWS), few=True)
            trials = sorted(found.answers, key=lambda trial: -(trial.batch or 0))
            yield from (Request(trial.entry, trial.feed) for trial in trials)

    def _ask(self, offset: int, request: Request, tally: Tally) -> None:
        self.spool.seek(offset)
        feed, answer = wire.split_values(wire.receive(self.spool).values, 2)
        tally.add(request, answer, self.running.answer(request.entry, feed))

    def _hold(self, forms: Forms) -> None:
        for name, form in forms.items():
            if self.held.get(name, "float32") != form:
                value, done = self.setters[name]
                feed: Feed = {str(value): Value("float32", self.weights[name].widened(form))}
                self.running.runner.run(feed, [str(done)])
                self.held[name] = form


@contextlib.contextmanager
def _probe(
    subject: SelectedModel, weights: Mapping[str, Weight], options: VerifyOptions
) -> Iterator[_Probe]:
    """The model with a way to assign each weight."""
    graph = subject.meta.graph
    builder, setters = Builder(Names(graph.nodes), "probe/", nodes=[*graph.nodes.values()]), {}
    for name, weight in weights.items():
        value = builder.add("Placeholder", dtype=FLOAT32, shape=weight.value.shape)
        write = add_restoring(builder, weight.item, [value])
        setters[name] = value, builder.add("Rank", value, controls=[write], T=FLOAT32)
    subject = subject.with_meta(subject.meta.with_graphs([graph.with_nodes(builder.nodes)]))
    labels: Sequence[str] = [""] * len(options.feeds)
    with (
        temporary_folder() as folder,
        (folder / "requests").open("w+b") as spool,
        loaded(subject, "v1", options.timeout) as running,
    ):
        yield _Probe(running, weights, setters, options, spool, whole=Tally(labels))
