"""Judging an output that differs from run to run against how much it does."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphpass.verification.compare import Gap
from graphpass.verification.feeds.ports import Feed
from graphpass.verification.judging.answers import Answers, Output, failing, gaps
from graphpass.verification.running.search import Trial
from graphpass.verification.tolerance import Tolerance

# A typical gap is held against the largest between two runs, which few samples underestimate.
_MARGIN = 8
_MARGIN_FOR_FEW = 1000
_FEW = 16
_CONFIRMING_RUNS = 12
_Ask = Callable[[Collection[Trial]], Mapping[Trial, Feed]]


def varying(
    old: Mapping[Trial, Feed], new: Answers, known: set[Output], tolerance: Tolerance, ask: _Ask
) -> set[Output]:
    """The further outputs that BEFORE does not repeat: two runs may agree, as two coins do."""
    wrong = (own for output, own in gaps(old, new, tolerance).items() if output not in known)
    first = {next((t for t, gap in own.items() if gap.problem), None) for own in wrong}
    copies = {replace(t): old[t] for t in old if t in first for _ in range(_CONFIRMING_RUNS)}
    return failing(gaps(copies, ask(copies), tolerance.default)) if copies else set()


def beyond_chance(
    old: Mapping[Trial, Feed],
    again: Mapping[Trial, Feed],
    new: Mapping[Trial, Feed],
    outputs: Collection[Output],
    ask: _Ask,
) -> dict[Output, dict[Trial, Gap]]:
    """Those of `outputs` in which AFTER is much further from BEFORE than BEFORE is from itself.

    One draw may move a whole output, and by chance fall alike twice. So before anything counts,
    `ask` has BEFORE answer the suspect trials several times more.
    """
    reruns = list(again.items())
    found = _beyond(old, reruns, new, outputs)
    if not found:
        return {}
    suspects = dict.fromkeys(trial for own in found.values() for trial in own)
    copies = {replace(trial): trial for trial in suspects for _ in range(_CONFIRMING_RUNS)}
    reruns += ((copies[copy], answer) for copy, answer in ask(copies).items())
    return _beyond(old, reruns, new, found)


def _beyond(
    old: Mapping[Trial, Feed],
    reruns: Sequence[tuple[Trial, Feed]],
    new: Mapping[Trial, Feed],
    outputs: Collection[Output],
) -> dict[Output, dict[Trial, Gap]]:
    found = {}
    for entry, key in sorted(outputs):
        spread, samples, typical = 0.0, 0, {}
        for trial, again in reruns:
            if trial.entry != entry or key not in new.get(trial, {}):
                continue
            arrays = [answer[key].array for answer in (old[trial], again, new[trial])]
            if all(a.dtype.kind in "iuf" and a.size and a.shape == arrays[0].shape for a in arrays):
                first, second, other = np.nan_to_num(np.array(arrays, float), posinf=0, neginf=0)
                spread = max(spread, float(np.abs(second - first).max()))
                samples += int((second != first).sum())
                typical[trial] = float(np.median(np.abs(other - first)))
        bound = spread * (_MARGIN if samples >= _FEW else _MARGIN_FOR_FEW)
        if spread and (beyond := {t: gap for t, gap in typical.items() if gap > bound}):
            found[entry, key] = {
                trial: Gap(f"is off by {gap:.2g}, where two runs of BEFORE differ by {spread:.2g}")
                for trial, gap in beyond.items()
            }
    return found
