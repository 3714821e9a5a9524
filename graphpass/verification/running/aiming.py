"""Finding feeds that BEFORE accepts and that ordinary ones miss: odd values, rows and sizes."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphpass.runtime import ChildError, ChildLostError
from graphpass.verification.feeds.maker import FeedMaker, FeedTooLargeError, Recipe
from graphpass.verification.feeds.ports import Feed
from graphpass.verification.feeds.variations import STYLES, Variation
from graphpass.verification.running.search import Accepted, Trial, fingerprint
from graphpass.verification.running.subject import Loaded
from graphpass.verification.running.thresholds import Thresholds

_LARGE_BATCH = 33
_LENGTHS = (130, 512, 2048)
_MAX_SIZE = 4096
_MAX_THRESHOLDS = 12
_MAX_SINGLE_INPUTS = 4
_MAX_RANK = 5
_SCALES = (1e-3, 1e2, 1e4)
# What BEFORE may spend on each entry's values, and again on its sizes.
_SECONDS = 5.0
# An odd value may be a loop's count. A request that takes this long is given up.
_DEADLINE_SECONDS = 30.0


@dataclass(frozen=True)
class Aims:
    """What to try. `rows` and `words` are those that changed, and no batch exceeds `most_rows`.

    Where the models round differently, only `gentle` values can be compared.
    """

    marks: Thresholds
    rows: tuple[int, ...]
    words: tuple[bytes, ...]
    most_rows: int | None
    gentle: bool


def aimed_answers(
    before: Loaded, maker: FeedMaker, plain: Accepted, aims: Aims
) -> dict[Trial, Feed]:
    """BEFORE's answers to those of the aimed feeds that it accepts."""
    if plain.recipe is None:
        return {}
    search = _Search(before, maker, plain, plain.recipe, aims)
    # A child that was lost has lost its state too, so what it answered until then is all.
    with contextlib.suppress(ChildLostError):
        search.sizes()
        search.values()
    return search.answers


def _variations(aims: Aims, takes_text: bool) -> Iterator[Variation]:
    """The likeliest to tell come first, as a slow model gets only some."""
    marks = aims.marks
    if aims.rows or aims.words:
        yield Variation(aims.rows, aims.words, share=1)
    yield Variation((0,), marks.words, padded=True)
    yield from (Variation(style=style) for style in STYLES if takes_text)
    yield Variation(ignores_names=True)
    for number in marks.numbers[:_MAX_THRESHOLDS]:
        yield Variation(_around(number))
        if number in marks.unshared:
            step = max(abs(number), 1)
            yield from (Variation((n,), share=1) for n in (number, number + step, number - step))
    yield Variation((0,), (b"",), share=1)
    yield Variation((-1,), padded=True)
    yield Variation((0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2), repeats=64)
    if marks.tests_for_nan:
        yield from (Variation((odd,), share=0.1) for odd in (math.nan, math.inf, -math.inf))
    if not aims.gentle:
        yield from (Variation(scale=scale) for scale in _SCALES)
        yield Variation((127, 128, 255, 256, 257, 1000, 2049, -129))


def _around(number: float) -> tuple[float, ...]:
    """A threshold, what 16 or 32 bits can barely tell from it, and values well past it."""
    near = [float(np.nextafter(np.float32(number), np.float32(end))) for end in (-np.inf, np.inf)]
    # Kernels differ in whether they flush the neighbours of zero.
    near = near if number else []
    far = [number * factor for factor in (0.999, 1.001, 0.5, 2, 10, -1)]
    return (number, number, *near, number - 1, number + 1, *far)


class _Search:
    def __init__(
        self, before: Loaded, maker: FeedMaker, plain: Accepted, recipe: Recipe, aims: Aims
    ) -> None:
        self._before, self._maker, self._recipe, self._aims = before, maker, recipe, aims
        self._words = plain.words
        self._batches = sorted({trial.batch or 1 for trial in plain.answers})
        self._is_batched = any(trial.batch is not None for trial in plain.answers)
        self._tried: set[int] = set()
        self._seconds = 0.0
        self._last_seconds = 0.0
        self.answers: dict[Trial, Feed] = {}

    def sizes(self) -> None:
        """Grow each open size until BEFORE refuses it, or would take too long."""
        past = [size + 1 for size in self._aims.marks.sizes if size < _MAX_SIZE][-2:]
        recipe, least = self._recipe, self._batches[0]
        # The first request also pays for optimising the graph.
        self._ask(recipe, least, Variation())
        self._seconds = 0.0
        shapes = self._maker.open_shapes.values()
        for axis in range(1 if recipe.follows_batch else 0, _MAX_RANK):
            if not any(shape is None or shape[axis : axis + 1] == (None,) for shape in shapes):
                continue
            self._ask(replace(recipe, stretched=(axis, 1)), least, Variation())
            lengths = sorted({*_LENGTHS, *(size for size in past if size > recipe.size)})
            for length, following in zip(lengths, [*lengths[1:], 0], strict=True):
                is_accepted = self._ask(
                    replace(recipe, stretched=(axis, length)), least, Variation()
                )
                if not is_accepted and length == lengths[0]:
                    self._ask(
                        replace(recipe, stretched=(axis, 2 * recipe.size + 8)), least, Variation()
                    )
                if not is_accepted or self._is_too_slow(following / length):
                    break
        last = self._batches[-1]
        self._ask(recipe, last, Variation())
        for wanted in sorted({_LARGE_BATCH, *past}) if self._is_batched else ():
            batch = min(wanted, self._aims.most_rows or wanted)
            if batch > last:
                if self._is_too_slow(batch / last) or not self._ask(recipe, batch, Variation()):
                    break
                # Where many rows cost little, the odd values get them too.
                if batch <= _LARGE_BATCH and self._last_seconds < _SECONDS / 50:
                    self._batches.append(batch)
                last = batch

    def values(self) -> None:
        self._seconds = 0.0
        keys, batch = list(self._maker.open_shapes), self._batches[-1]
        takes_text = any(self._maker.entry.inputs[key].dtype == "string" for key in keys)
        for variation in _variations(self._aims, takes_text):
            if self._seconds > _SECONDS:
                break
            # With few elements to a request, it takes several to hold every value.
            for seed in range(1 if self._is_batched else 3):
                is_accepted = self._ask(self._recipe, batch, variation, seed)
            # One input that refuses a value must not keep it from the others.
            if len(keys) > 1 and (not is_accepted or variation.share == 1):
                for key in keys[:_MAX_SINGLE_INPUTS]:
                    self._ask(self._recipe, batch, replace(variation, only=key))

    def _is_too_slow(self, growth: float) -> bool:
        return self._seconds + self._last_seconds * growth > _SECONDS

    def _ask(self, recipe: Recipe, batch: int, variation: Variation, seed: int = 0) -> bool:
        """False if the feed is refused. One that was tried before is not sent again."""
        name = self._maker.entry.name
        try:
            feed = self._maker.make(recipe, batch, "signed", 100 + seed, self._words, variation)
        except FeedTooLargeError:
            return False
        if (key := fingerprint(feed)) in self._tried:
            return True
        self._tried.add(key)
        start = time.monotonic()
        try:
            answer = self._before.answer(name, feed)
        except ChildLostError:
            raise
        except ChildError:
            return False
        finally:
            self._last_seconds = time.monotonic() - start
            self._seconds += self._last_seconds
        self.answers[Trial(name, feed, batch if self._is_batched else None)] = answer
        self._before.runner.hurry(_DEADLINE_SECONDS)
        return True
