"""The few requests that confirm a proof, as some optimisations of TensorFlow change results."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial

from graphpass.runtime import ChildError, Loader
from graphpass.support.background import started
from graphpass.verification.feeds.ports import Feed
from graphpass.verification.judging.answers import Answers, answered, gaps, replay
from graphpass.verification.judging.rounds import (
    Round,
    Trials,
    concluded,
    judged,
    reference,
    run_round,
)
from graphpass.verification.options import VerifyOptions
from graphpass.verification.running.search import Trial
from graphpass.verification.running.subject import SelectedModel, loaded


def run_proved_rounds(
    before: SelectedModel,
    after: SelectedModel,
    loaders: Sequence[Loader],
    trials: Trials,
    options: VerifyOptions,
    *,
    overlaps: bool,
) -> list[Round]:
    """The least that shows that a proved AFTER loads and answers. BEFORE is loaded only once.

    Where that does not settle it, the loader gets an ordinary round.
    """
    first = Round("v1")
    expected: Future[dict[Trial, Feed]] = Future()

    def requests() -> Iterator[Trial]:
        yield from expected.result()

    def compared(loader: Loader, old: dict[Trial, Feed], new: Answers) -> Round:
        return concluded(Round(loader), before, old, new, gaps(old, new, options.tolerance))

    def confirmed(loader: Loader) -> Round:
        new, old = replay(after, loader, requests(), options.timeout), expected.result()
        one = compared(loader, old, new)
        if one.mismatch is None or loader == "v1":
            return one
        # Each loader fuses ops in its own way, so BEFORE may round otherwise under this one too.
        own = answered(replay(before, loader, old, options.timeout))
        return compared(loader, own, new) if own.keys() == old.keys() else one

    rounds_of = {loader: started(partial(confirmed, loader), now=overlaps) for loader in loaders}
    old: dict[Trial, Feed] = {}
    try:
        with loaded(before, "v1", options.timeout) as model:
            old = reference(model, trials, options, first.skipped)
    except ChildError as error:
        first.skipped = dict.fromkeys(trials.makers, error)
    finally:
        expected.set_result(old)
        trials.found.set()
    rounds = []
    for loader in loaders:
        one = rounds_of[loader]() if old else compared(loader, {}, {})
        if one.mismatch is None and not first.skipped:
            rounds.append(one)
        elif loader == "v1":
            rounds.append(judged(first, before, after, dict(old), options) if old else first)
        else:
            rounds.append(run_round(before, after, loader, trials, options))
    return rounds
