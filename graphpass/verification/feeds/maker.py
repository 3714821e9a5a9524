"""Making a whole seeded feed for an entry, from a recipe for whatever the model leaves open."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from graphpass.analysis.flow import Frame, FrameTensor
from graphpass.ir import MetaGraph
from graphpass.ir.attrs import Shape
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.runtime import Array, Value
from graphpass.verification.feeds.hints import Hints, hints_for
from graphpass.verification.feeds.ports import Entry, Feed, is_ragged, is_sparse, part_keys
from graphpass.verification.feeds.samples import Caution, Sampler, Spread, is_mode_flag
from graphpass.verification.feeds.variations import Variation

_MAX_ELEMENTS = 2**28
# Where the sizes are our own guess, a huge input only shows that the guess is bad.
_MAX_GUESSED_ELEMENTS = 2**22
# Strings are made one at a time, and may be whole files.
_STRING_COST = 2**10

# How exporters name the dense parts of a sparse tensor that the signature does not mark as one.
_SPARSE_SUFFIXES = (
    ("", "_1", "_2"),
    *(
        (f"{joint}indices{port}", f"{joint}values{port}", f"{joint}{shape}{port}")
        for joint in "/_"
        for shape in ("shape", "dense_shape")
        for port in ("", ":0")
    ),
)


class FeedTooLargeError(OptionError):
    """An input would need more elements than a test feed may have."""


@dataclass(frozen=True)
class Recipe:
    """A guess at what a model accepts.

    Free dimensions get `size`, except that a leading one gets the batch size if `batched`. An
    unknown rank becomes `rank`. If `hinted`, a shape that consumers suggest goes before either.
    With `ragged`, inputs named `x` and `x_1` are the values and row splits of one tensor.
    `leading` gives single inputs a leading size of their own, and an image has `depth` channels.
    `stretched` is an axis and the size that it gets wherever it is free.
    """

    size: int = 16
    rank: int = 1
    hinted: bool = True
    batched: bool = True
    ragged: bool = False
    depth: int = 3
    leading: tuple[tuple[str, int], ...] = ()
    caution: Caution = Caution.NONE
    stretched: tuple[int, int] | None = None

    @property
    def follows_batch(self) -> bool:
        return self.batched and not self.leading


@dataclass(frozen=True)
class FeedMaker:
    """Makes feeds for one entry. `shapes` and `fixed` hold what the user gave, by key.

    `further` are the user's other feeds, each of which takes the place of `fixed` in turn.
    """

    meta: MetaGraph
    entry: Entry
    shapes: Mapping[str, tuple[int, ...]]
    fixed: Feed
    further: tuple[Feed, ...] = ()

    @cached_property
    def hints(self) -> Mapping[str, Hints]:
        top = Frame(self.meta, self.meta.graph)
        return {
            key: hints_for(FrameTensor(top, port.ref)) for key, port in self.entry.inputs.items()
        }

    @property
    def tables(self) -> list[str]:
        """The lookup tables whose keys make good values."""
        found = [*self.hints.values()]
        found += [feature.hints for hints in found for feature in hints.features.values()]
        return sorted({table for hints in found for table in hints.tables})

    @property
    def open_shapes(self) -> dict[str, Shape]:
        """The declared shapes of the inputs that the user has not settled."""
        settled = {*self.shapes, *self.fixed}
        return {key: port.shape for key, port in self.entry.inputs.items() if key not in settled}

    @property
    def batched_inputs(self) -> list[str]:
        """The open inputs whose leading size is free."""
        return [k for k, shape in self.open_shapes.items() if shape is None or shape[:1] == (None,)]

    def make(
        self,
        recipe: Recipe,
        batch: int,
        spread: Spread,
        seed: int,
        words: Mapping[str, Array],
        variation: Variation | None = None,
    ) -> Feed:
        """The same arguments always give the same feed. Raises `FeedTooLargeError`."""
        rng = np.random.default_rng([seed, batch, zlib.crc32(repr([*self.entry.inputs]).encode())])
        sampler = Sampler(rng, spread, recipe.caution, recipe.size, words, variation)
        arrays: dict[str, Array] = {}
        for keys, shape in self._sparse_inputs():
            arrays |= self._sparse(keys, _filled(shape, recipe, batch), sampler)
        for keys in self.ragged_inputs(guess=recipe.ragged):
            arrays |= self._ragged(keys, batch, sampler)
        feed = {}
        for key, port in self.entry.inputs.items():
            if key not in arrays and key not in self.fixed:
                arrays[key] = self._sample(key, self._shape(key, recipe, batch), sampler)
            feed[key] = self.fixed.get(key) or Value(port.dtype, arrays[key])
        return feed

    def ragged_inputs(self, *, guess: bool) -> Iterator[tuple[str, ...]]:
        """The keys of each ragged input: its values, then its row splits, outermost first."""
        inputs = self.entry.inputs
        for key, info in self.entry.signature.inputs.items():
            if is_ragged(info):
                yield part_keys(key, info)
            elif guess and key in inputs and (inputs[key].shape or (0,))[0] is None:
                keys = [key]
                while (splits := inputs.get(f"{key}_{len(keys)}")) and (
                    splits.dtype in ("int32", "int64") and len(splits.shape or ()) == 1
                ):
                    keys.append(f"{key}_{len(keys)}")
                if len(keys) > 1:
                    yield tuple(keys)

    def _sparse_inputs(self) -> Iterator[tuple[tuple[str, ...], tuple[int | None, ...]]]:
        """The keys of each sparse input's parts, and its dense shape."""
        inputs = self.entry.inputs
        for key, info in self.entry.signature.inputs.items():
            for keys in [part_keys(key, info)] if is_sparse(info) else self._sparse_by_name(key):
                rank = (inputs[keys[0]].shape or (None,))[-1] or 2
                declared = info.shape if is_sparse(info) else None
                shape = self.shapes.get(key) or declared or (None,) * rank
                if len(shape) == 2 and shape[1] is None:
                    shape = shape[0], self.hints[keys[0]].width
                yield keys, shape

    def _sparse_by_name(self, key: str) -> Iterator[tuple[str, ...]]:
        inputs = self.entry.inputs
        if key in inputs and (parts := self.hints[key].sparse_parts):
            by_ref = {port.ref: name for name, port in inputs.items()}
            if all(ref in by_ref for ref in parts):
                yield (key, *(by_ref[ref] for ref in parts))
                return
        for suffixes in _SPARSE_SUFFIXES:
            keys = tuple(key.removesuffix(suffixes[0]) + suffix for suffix in suffixes)
            if keys[0] == key and all(part in inputs for part in keys):
                indices, values, shape = (inputs[part] for part in keys)
                ranks = [len(port.shape or ()) for port in (indices, values, shape)]
                named = bool(suffixes[0])
                if indices.dtype == shape.dtype == "int64" and (named or ranks == [2, 1, 1]):
                    yield keys

    def _sparse(
        self, keys: tuple[str, ...], shape: tuple[int, ...], sampler: Sampler
    ) -> dict[str, Array]:
        count = min(3 * shape[0], math.prod(shape))
        drawn = sampler.rng.integers(0, np.maximum(shape, 1), (count, len(shape)))
        indices = np.unique(drawn, axis=0)
        values = self._sample(keys[1], (len(indices),), sampler)
        return dict(zip(keys, (indices, values, np.array(shape, np.int64)), strict=True))

    def _ragged(self, keys: tuple[str, ...], batch: int, sampler: Sampler) -> dict[str, Array]:
        arrays, rows = {}, batch
        for key in keys[1:]:
            port = self.entry.inputs[key]
            fixed = (port.shape or (None,))[0]
            lengths = sampler.rng.integers(1, 5, fixed - 1 if fixed else rows)
            arrays[key] = np.cumsum([0, *lengths]).astype(port.dtype)
            rows = int(lengths.sum())
        inner = (self.entry.inputs[keys[0]].shape or ())[1:]
        shape = (rows, *(sampler.size if size is None else size for size in inner))
        return arrays | {keys[0]: self._sample(keys[0], shape, sampler)}

    def _sample(self, key: str, shape: tuple[int, ...], sampler: Sampler) -> Array:
        dtype = self.entry.inputs[key].dtype
        declared = self.shapes.get(key, self.entry.inputs[key].shape)
        is_varied = sampler.size != Recipe.size or sampler.variation is not None
        guessed = is_varied and (declared is None or None in declared)
        limit = _MAX_GUESSED_ELEMENTS if guessed else _MAX_ELEMENTS
        if math.prod(shape) * (_STRING_COST if dtype == "string" else 1) > limit:
            raise FeedTooLargeError(
                f"input {printable(key)} of shape {list(shape)} is too large to make test data "
                "for; pass a smaller --shape or --test-batches, or a --feed"
            )
        if sampler.variation and sampler.variation.only not in (None, key):
            sampler = replace(sampler, variation=None)
        return sampler.sample(key, dtype, shape, self.hints[key])

    def _shape(self, key: str, recipe: Recipe, batch: int) -> tuple[int, ...]:
        if key in self.shapes:
            return self.shapes[key]
        shape, suggested = self.entry.inputs[key].shape, self.hints[key].shapes
        if shape is None and (is_mode_flag(key) or () in suggested):
            return ()
        suggested = suggested if recipe.hinted else []
        if shape is None:
            shape = suggested[0] if suggested else (None,) * recipe.rank
        for other in suggested:
            if len(other) == len(shape):
                shape = tuple(b if a is None else a for a, b in zip(shape, other, strict=True))
        return _filled(shape, recipe, dict(recipe.leading).get(key, batch))


def _filled(shape: tuple[int | None, ...], recipe: Recipe, batch: int) -> tuple[int, ...]:
    free = [batch if recipe.batched else recipe.size, *[recipe.size] * len(shape)]
    if shape[1:] == (None, None, None):
        free[3] = recipe.depth
    if recipe.stretched and recipe.stretched[0] < len(shape):
        free[recipe.stretched[0]] = recipe.stretched[1]
    return tuple(free[axis] if size is None else size for axis, size in enumerate(shape))
