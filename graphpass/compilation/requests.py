"""The requests to compile for: their shapes, and data of those shapes where a run is needed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from graphpass.messages.errors import GraphpassError, NotApplicableError
from graphpass.messages.wording import printable
from graphpass.runtime import ChildError, Value
from graphpass.verification.feeds.batches import without_batching
from graphpass.verification.feeds.maker import FeedMaker
from graphpass.verification.feeds.ports import Entry, Feed
from graphpass.verification.options import VerifyOptions
from graphpass.verification.running.search import Trial, find_trials
from graphpass.verification.running.subject import SelectedModel, loaded, require_harmless, runnable

InputShapes: TypeAlias = Mapping[str, tuple[int, ...]]

_SAMPLE_BATCHES = (1, 2)


class ShapesUnknownError(GraphpassError):
    """Only a run could show the shapes that reach a cluster, and the model does not run here."""


@dataclass(frozen=True, eq=False)
class Requests:
    """Requests to one entry, at any batch size. `shapes` and `fixed` are what the user gave."""

    subject: SelectedModel
    entry: Entry
    shapes: InputShapes
    fixed: Feed
    options: VerifyOptions

    @cached_property
    def given(self) -> InputShapes:
        return {**self.shapes, **shapes_of(self.fixed)}

    @property
    def given_batch(self) -> int | None:
        """The leading size that the user gave to the first input that leaves it open."""
        return next((self.given[key][0] for key in self._open_leading(self.given)), None)

    @property
    def is_declared(self) -> bool:
        """Whether the signature and the user settle every size but the batch."""
        return self._is_dense and all(
            key in self.given or (port.shape is not None and None not in port.shape[1:])
            for key, port in self.entry.inputs.items()
        )

    @property
    def is_batched(self) -> bool:
        """Whether there is a batch size to choose. Without `is_declared` this runs the model."""
        if self.given_batch is not None:
            return True
        if self.is_declared:
            return bool(self._open_leading(self.declared(1)))
        return self._sample.batch is not None

    def declared(self, batch: int | None) -> InputShapes:
        """The shapes at one batch size; it needs `is_declared`."""
        first = self.given_batch or 1
        shapes = {
            key: self.given.get(key, tuple(first if n is None else n for n in port.shape or ()))
            for key, port in self.entry.inputs.items()
        }
        if batch is None:
            return shapes
        return shapes | {key: (batch, *shapes[key][1:]) for key in self._batched(shapes)}

    def trial(self, batch: int | None) -> Trial:
        """A request with data. Its rows repeat one sample's, so that text keeps its length."""
        sample = self._sample
        if batch is None:
            return sample
        keys = self._batched(shapes_of(sample.feed))
        maker = self._maker
        if not self._is_dense or next(maker.ragged_inputs(guess=True), None):
            # Indices and row splits cannot simply be repeated.
            return sample if self.given else self._accepted(maker, (batch,))
        tiled = {key: _tiled(sample.feed[key], batch) for key in keys}
        return Trial(sample.entry, {**sample.feed, **tiled}, batch)

    @cached_property
    def lowered(self) -> SelectedModel:
        """The model in the form that runs here. Raises `UntrustedModelError`."""
        if not self.options.trust:
            require_harmless(self.subject)
        try:
            return runnable(self.subject.with_meta(without_batching(self.subject.meta)))
        except NotApplicableError as error:
            raise self.unknown(error) from error

    def unknown(self, cause: Exception) -> ShapesUnknownError:
        return ShapesUnknownError(
            f"{self.subject.model.label}: only a run can show the shapes that "
            f"{printable(self.entry.label)} brings to its clusters, and that run failed "
            f"({printable(cause)}); pass a --shape or a --feed that the model accepts"
        )

    @property
    def _is_dense(self) -> bool:
        return all(info.encoding == "dense" for info in self.entry.signature.inputs.values())

    @property
    def _maker(self) -> FeedMaker:
        return FeedMaker(self.lowered.meta, self.entry, self.shapes, self.fixed)

    @cached_property
    def _sample(self) -> Trial:
        maker = self._maker
        if not self.fixed and self._is_dense and (self.given_batch or 0) > _SAMPLE_BATCHES[-1]:
            # The search runs the whole model several times, which a large batch makes slow.
            small = {
                k: (_SAMPLE_BATCHES[-1], *self.shapes[k][1:]) for k in self._batched(self.shapes)
            }
            try:
                return self._accepted(replace(maker, shapes={**self.shapes, **small}), None)
            except ShapesUnknownError:
                return self._accepted(maker, None)
        return self._accepted(maker, _SAMPLE_BATCHES)

    def _accepted(self, maker: FeedMaker, batches: tuple[int, ...] | None) -> Trial:
        try:
            with loaded(self.lowered, "v1", self.options.timeout) as model:
                trials = list(find_trials(model, maker, batches).answers)
        except ChildError as error:
            raise self.unknown(error) from error
        # A batch of one cannot tell the batch from a size that happens to be one.
        return max(trials, key=lambda trial: trial.batch or 0)

    def _open_leading(self, shapes: InputShapes) -> list[str]:
        ports = self.entry.inputs
        return [k for k in ports if shapes.get(k) and (ports[k].shape or (None,))[0] is None]

    def _batched(self, shapes: InputShapes) -> list[str]:
        """The inputs whose leading size is the batch: it is open, and equals the first such."""
        keys = self._open_leading(shapes)
        return [key for key in keys if shapes[key][0] == shapes[keys[0]][0]]


def shapes_of(feed: Feed) -> InputShapes:
    return {key: tuple(value.array.shape) for key, value in feed.items()}


def _tiled(value: Value, rows: int) -> Value:
    return Value(value.dtype, np.resize(value.array, (rows, *value.array.shape[1:])))
