"""Reasons why agreeing outputs may prove little."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from graphpass.analysis.flow import Frame, FrameTensor, walk
from graphpass.ir import MetaGraph
from graphpass.ir.attrs import Shape
from graphpass.messages.wording import listed, shape_text
from graphpass.ops import Trait, has
from graphpass.runtime import Value
from graphpass.verification.compare import is_inexact, varies
from graphpass.verification.feeds.ports import Entry, Feed
from graphpass.verification.judging.rounds import Round, Trials
from graphpass.verification.running.search import Accepted, Trial
from graphpass.verification.running.subject import SelectedModel
from graphpass.verification.tolerance import Tolerance


def doubts(
    before: SelectedModel,
    rounds: Sequence[Round],
    trials: Trials,
    tolerance: Tolerance,
    called: str,
) -> dict[str, str]:
    """For each entry whose agreeing outputs prove little, why. `called` names `before`."""
    found = {}
    for name, accepted in trials.accepted.items():
        entry = before.entries[name]
        unsteady = [one for one in rounds if any(e == name for e, _ in one.unrepeatable)]
        if unsteady:
            keys = sorted({key for one in unsteady for e, key in one.unrepeatable if e == name})
            found[name] = f"two runs of {called} differ in {listed(keys)} of {entry.label}"
            if all(one.agree_when_seeded for one in unsteady):
                found[name] += ", though the models agree once their random ops are seeded"
        elif flat := flat_outputs(before.meta, entry, accepted, tolerance):
            found[name] = flat
    return found


def flat_outputs(meta: MetaGraph, entry: Entry, accepted: Accepted, tolerance: Tolerance) -> str:
    """Say which outputs ignored the feeds although they should not; empty if none did.

    A constant label or an unchanging argmax is normal beside outputs that do respond. An entry
    without inputs has only one answer, so comparing that is complete.
    """
    answers = [(trial.batch, answer) for trial, answer in accepted.answers.items()]
    answers += [(None, accepted.contrast)] if accepted.contrast else []
    if len(answers) < 2:
        return ""
    flat = {
        key: value
        for key, value in answers[0][1].items()
        if not any(
            _responds(one[key], other[key], batch == other_batch, tolerance)
            for (batch, one), (other_batch, other) in combinations(answers, 2)
        )
    }
    if len(flat) < len(answers[0][1]):
        computed = _computed_from_inputs(meta, entry)
        flat = {key: value for key, value in flat.items() if key in computed and is_inexact(value)}
    if not flat:
        return ""
    outputs = f"output {listed(flat)}" if len(flat) == 1 else f"outputs {listed(flat)}"
    return f"{outputs} of {entry.label} did not respond to the inputs"


def nan_outputs(answers: Mapping[Trial, Feed]) -> Iterator[tuple[Trial, list[str]]]:
    """For each entry with outputs that are only NaN on every trial: a trial, and their keys."""
    for name in dict.fromkeys(trial.entry for trial in answers):
        own = {trial: answer for trial, answer in answers.items() if trial.entry == name}
        trial, first = next(iter(own.items()))
        keys = [
            key
            for key, value in sorted(first.items())
            if is_inexact(value) and value.array.size
            if all(np.isnan(answer[key].array).all() for answer in own.values())
        ]
        if keys:
            yield trial, keys


def narrowed_inputs(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> Iterator[str]:
    """Say which inputs AFTER declares with less freedom than BEFORE."""
    for name, entry in before.items():
        for key, old in entry.inputs.items():
            new = after[name].inputs.get(key) if name in after else None
            if new is not None and not _covers(new.shape, old.shape):
                yield (
                    f"AFTER declares input {key} of {entry.label} as {_spelled(new.shape)}, "
                    f"where BEFORE takes {_spelled(old.shape)}"
                )


def _responds(one: Value, other: Value, same_batch: bool, tolerance: Tolerance) -> bool:
    if not same_batch and one.array.shape != other.array.shape:
        # More rows for a larger batch are no response, so only the shared rows count.
        if not one.array.ndim or one.array.shape[1:] != other.array.shape[1:]:
            return False
        rows = min(len(one.array), len(other.array))
        one, other = Value(one.dtype, one.array[:rows]), Value(other.dtype, other.array[:rows])
    return varies(one, other, tolerance)


def _computed_from_inputs(meta: MetaGraph, entry: Entry) -> set[str]:
    top = Frame(meta, meta.graph)
    reached = walk(
        (FrameTensor(top, port.ref) for port in entry.inputs.values()),
        lambda use: () if has(use.node.op, Trait.IGNORES_VALUES) else use.node.outputs(),
    )
    return {key for key, port in entry.outputs.items() if FrameTensor(top, port.ref) in reached}


def _covers(wide: Shape, narrow: Shape) -> bool:
    if wide is None or narrow is None:
        return wide is None
    return len(wide) == len(narrow) and all(
        a in (None, b) for a, b in zip(wide, narrow, strict=True)
    )


def _spelled(shape: Shape) -> str:
    return "any shape" if shape is None else shape_text(shape)
