"""Finding feeds that BEFORE accepts, by trying recipes on it."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.runtime import Array, Cause, ChildError, ChildLostError, Value
from graphpass.verification.compare import is_inexact
from graphpass.verification.feeds.batches import DEFAULT_BATCHES
from graphpass.verification.feeds.maker import FeedMaker, FeedTooLargeError, Recipe
from graphpass.verification.feeds.ports import Feed, numpy_dtype
from graphpass.verification.feeds.recipes import Recipes
from graphpass.verification.feeds.samples import Spread
from graphpass.verification.feeds.variations import Variation
from graphpass.verification.running.subject import Loaded

_PLAINEST: Spread = "unit"
_SIZE_STEP = 8
_MAX_SECONDS_WASTED = 60
_MAX_PARTIAL_RECIPES = 3
_MAX_LOSSES = 2
_MAX_WORDS = 4096
# Only small values show a fused kernel that takes another epsilon than the graph has.
_SMALL = Variation(scale=1e-2)
# No other feed would help with these.
_HOPELESS = (Cause.CANNOT_RUN, Cause.UNKNOWN_OP, Cause.NOT_SIMULATED, Cause.ONLY_AS_SERVED)


@dataclass(frozen=True, eq=False)
class Trial:
    """One request to an entry. `batch` is None where no batch size was ours to choose."""

    entry: str
    feed: Feed
    batch: int | None = None


@dataclass(frozen=True)
class Accepted:
    """Trials with BEFORE's answers, and the cause for each batch size that it refused.

    `contrast` is its answer to a variant of the user's feed, which shows what that feed affects.
    `recipe` and `words` made the feeds, unless the user gave them.
    """

    answers: Mapping[Trial, Feed]
    refused: Mapping[int, str]
    contrast: Feed | None = None
    recipe: Recipe | None = None
    words: Mapping[str, Array] = field(default_factory=dict)


def find_trials(
    before: Loaded,
    maker: FeedMaker,
    batches: tuple[int, ...] | None,
    *,
    few: bool = False,
    lengths: tuple[int, ...] = (),
) -> Accepted:
    """The trials for one entry; with `few`, one for each batch size and one of small values.

    There is one more for each of the `lengths` that BEFORE accepts as its open sizes.

    Raises `ChildError` when BEFORE accepts none.
    """
    if maker.further:
        makers = (replace(maker, fixed=feed, further=()) for feed in (maker.fixed, *maker.further))
        each = [find_trials(before, one, batches, few=few, lengths=lengths) for one in makers]
        return replace(each[0], answers={t: a for one in each for t, a in one.answers.items()})
    entry = maker.entry
    for key, port in entry.inputs.items():
        if numpy_dtype(port.dtype) is None:
            raise ChildError(f"input {key} is of type {port.dtype}, which cannot be fed")
    if len(maker.fixed) == len(entry.inputs):
        return _given_trial(before, maker)
    words: dict[str, Array] = {}
    if before.loader == "v1" and maker.tables and not before.subject.host:
        words = {k: v.array for k, v in before.runner.table_keys(maker.tables, _MAX_WORDS).items()}
    plan = _plan(maker, batches)
    if few:
        plan = [(batch, "signed") for batch in dict(plan)]
    search = _Search(before, maker, words, plan)
    return search.with_more(search.best(), lengths, small=few)


def _given_trial(before: Loaded, maker: FeedMaker) -> Accepted:
    trial = Trial(maker.entry.name, maker.fixed)
    try:
        answer = before.answer(trial.entry, trial.feed)
    except ChildError as error:
        if not trial.feed or isinstance(error, ChildLostError) or error.cause in _HOPELESS:
            raise
        raise OptionError(
            f"{before.subject.model.label}: {printable(maker.entry.label)} rejects the --feed "
            f"({printable(error)}); mend the feed, or choose another with --signature"
        ) from error
    variant = {key: _varied(value) for key, value in trial.feed.items()}
    if fingerprint(variant) != fingerprint(trial.feed):
        with contextlib.suppress(ChildError):
            return Accepted({trial: answer}, {}, before.answer(trial.entry, variant))
    return Accepted({trial: answer}, {})


def _varied(value: Value) -> Value:
    """Other values from about the same range."""
    array = np.roll(value.array, 1)
    return Value(value.dtype, np.asarray(array / 2, array.dtype) if is_inexact(value) else array)


def _plan(maker: FeedMaker, batches: tuple[int, ...] | None) -> list[tuple[int, Spread]]:
    """The batch size and spread of each trial. The extra spreads go to the cheapest batch."""
    given = [value.array.shape for value in maker.fixed.values()] + [*maker.shapes.values()]
    declared = [maker.entry.inputs[key].shape for key in maker.fixed]
    declared += [
        maker.entry.inputs[k].shape if k in maker.entry.inputs else None for k in maker.shapes
    ]
    for shape, port in zip(given, declared, strict=True):
        if shape and (not port or port[0] is None):
            # The other inputs must match a batch size that the user has fixed.
            batches = (shape[0],) * len(DEFAULT_BATCHES)
            break
    first, *others = sorted(batches or DEFAULT_BATCHES, key=lambda batch: (batch == 0, batch))
    spreads: tuple[Spread, ...] = ("unit", "signed", "wide")
    return [(first, spread) for spread in spreads] + [(batch, "signed") for batch in others]


class _Search:
    def __init__(
        self,
        before: Loaded,
        maker: FeedMaker,
        words: Mapping[str, Array],
        plan: list[tuple[int, Spread]],
    ) -> None:
        self._before, self._maker, self._words, self._plan = before, maker, words, plan
        self._recipes = Recipes(maker)
        self._tried: set[int] = set()
        self._errors: list[ChildError] = []
        self._seconds_wasted = 0.0

    def best(self) -> Accepted:
        """The first recipe whose trials all pass, or else the best of a few that partly do."""
        partial: list[Accepted] = []
        for recipe in self._recipes:
            # Some of the batch sizes are worth more than a recipe that has none.
            if (partial and not recipe.follows_batch) or not self._is_new(recipe):
                continue
            found = self._try(recipe)
            if found.answers and not found.refused:
                return found
            partial += [found] if found.answers else []
            if len(partial) == _MAX_PARTIAL_RECIPES or self._is_futile():
                break
        if partial:
            return max(partial, key=lambda found: len(found.answers))
        raise self._errors[0]

    def with_more(self, found: Accepted, lengths: tuple[int, ...], *, small: bool) -> Accepted:
        answers, first, maker = dict(found.answers), next(iter(found.answers)), self._maker
        shapes, recipe = maker.open_shapes, found.recipe or Recipe()
        is_open = any(None in (shape or ())[1:] for shape in shapes.values())
        more = [(replace(recipe, size=n), n, Variation()) for n in lengths if is_open]
        if small and any("float" in maker.entry.inputs[key].dtype for key in shapes):
            more.append((recipe, 0, _SMALL))
        for own, seed, variation in more:
            with contextlib.suppress(FeedTooLargeError):
                feed = maker.make(own, first.batch or 1, "signed", seed, self._words, variation)
                if (answer := self._ask(feed)) is not None:
                    answers[replace(first, feed=feed)] = answer
        return replace(found, answers=answers)

    def _is_futile(self) -> bool:
        return (
            self._seconds_wasted > _MAX_SECONDS_WASTED
            or sum(isinstance(error, ChildLostError) for error in self._errors) >= _MAX_LOSSES
            or any(error.cause in _HOPELESS for error in self._errors[-1:])
        )

    def _is_new(self, recipe: Recipe) -> bool:
        """Many recipes differ only in what this entry does not leave open."""
        try:
            largest = max(batch for batch, _ in self._plan)
            key = fingerprint(self._maker.make(recipe, largest, "unit", 0, self._words))
        except FeedTooLargeError:
            if not self._errors:
                raise
            return False
        is_new = key not in self._tried
        self._tried.add(key)
        return is_new

    def _try(self, recipe: Recipe) -> Accepted:
        answers: dict[Trial, Feed] = {}
        refused: dict[int, str] = {}
        batched = recipe.follows_batch and self._maker.batched_inputs
        for seed, (batch, _) in enumerate(self._plan):
            if (batch in refused and not answers) or (self._errors and self._is_futile()):
                refused.setdefault(batch, str(self._errors[-1]))
                continue
            for feed in self._feeds(recipe, seed):
                if (answer := self._ask(feed)) is not None:
                    answers[Trial(self._maker.entry.name, feed, batch if batched else None)] = (
                        answer
                    )
                    break
            else:
                refused[batch] = str(self._errors[-1])
            if not (answers or batched):
                break
        return Accepted(answers, refused, recipe=recipe, words=self._words)

    def _feeds(self, recipe: Recipe, seed: int) -> Iterator[Feed]:
        """The feed for one trial, then plainer ones for a model that refuses it."""
        batch, spread = self._plan[seed]
        if 0 < seed == len(self._plan) - 1:
            with contextlib.suppress(FeedTooLargeError):
                resized = replace(recipe, size=recipe.size + _SIZE_STEP)
                yield self._maker.make(resized, batch, spread, seed, self._words)
        for plainer in dict.fromkeys((spread, _PLAINEST)):
            yield self._maker.make(recipe, batch, plainer, seed, self._words)

    def _ask(self, feed: Feed) -> Feed | None:
        start = time.monotonic()
        try:
            return self._before.answer(self._maker.entry.name, feed)
        except ChildError as error:
            self._seconds_wasted += time.monotonic() - start
            self._errors.append(error)
            self._recipes.learn_from(str(error))
            return None


def fingerprint(feed: Feed) -> int:
    """Equal for equal feeds, so that recipes which differ in nothing that matters run once."""
    arrays = [value.array for value in feed.values()]
    return hash(
        tuple((a.shape, tuple(a.flat) if a.dtype == object else a.tobytes()) for a in arrays)
    )
