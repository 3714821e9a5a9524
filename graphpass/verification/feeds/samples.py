"""Random values that one input is likely to accept."""

import base64
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np

from graphpass.ir import Node
from graphpass.runtime import Array
from graphpass.schema import dtypes
from graphpass.verification.feeds import encodings
from graphpass.verification.feeds.hints import Hints
from graphpass.verification.feeds.ports import numpy_dtype
from graphpass.verification.feeds.variations import Variation

# Negative values tell Relu from Identity, and wide ones tell Relu6 from Relu.
Spread = Literal["unit", "signed", "wide"]

_WORDS = b"the a good bad red small river model light seven north paper if for 0 42".split()
_MASK = re.compile(r"mask(?!ed)", re.IGNORECASE)
_KEEP = re.compile(r"keep", re.IGNORECASE)
_DROP = re.compile(r"drop|train|phase", re.IGNORECASE)
_COUNT = re.compile(r"len(?!s)|size|steps|count|num|width|height|(\b|_)k\b", re.IGNORECASE)
_IMAGE_SIDE = 64
_AUDIO_FRAMES = 16000


class Caution(IntEnum):
    """How far values retreat from variety, for a model that rejected bolder ones."""

    NONE = 0
    SMALL_UNBOUNDED = 1
    SMALL = 2
    ONES = 3
    ZEROS = 4


def is_mode_flag(name: str) -> bool:
    """Whether an input's name says that it switches training behaviour on."""
    return bool(_KEEP.search(name) or _DROP.search(name))


@dataclass(frozen=True)
class Sampler:
    """Draws values. `size` is the length given to free dimensions; `words` are tables' keys.

    A `variation` changes every array of numbers, and every text that is no encoded file.
    """

    rng: np.random.Generator
    spread: Spread
    caution: Caution
    size: int
    words: Mapping[str, Array]
    variation: Variation | None = None

    def sample(self, name: str, dtype: str, shape: tuple[int, ...], hints: Hints) -> Array:
        """An array for the input of this name, in the storage dtype of `dtype`."""
        storage = numpy_dtype(dtype)
        if dtype == "string":
            items = [self._string(name, hints) for _ in range(math.prod(shape))]
            return np.array(items, object).reshape(shape)
        kind = np.dtype(storage).kind
        ignores_names = self.variation is not None and self.variation.ignores_names
        if not shape and kind in "bf" and is_mode_flag(name):
            # Inference settings, so that dropout does not make the model unrepeatable.
            setting = bool(_KEEP.search(name))
            if not ignores_names or kind == "b":
                return np.array(setting != ignores_names, storage)
        name = "" if ignores_names else name
        if _MASK.search(name) and shape and hints.bound is None:
            lengths = self.rng.integers(shape[-1] // 2, shape[-1] + 1, (*shape[:-1], 1))
            return np.asarray(np.arange(shape[-1]) < np.maximum(lengths, 1), storage)
        if kind == "b":
            values: Array = np.asarray(self.rng.random(shape) < 0.5)
        elif kind in "iu" or hints.bound is not None or hints.tables:
            values = self._integers(name, dtype, shape, hints)
        elif kind == "c":
            values = self._floats(name, shape) + 1j * self._floats(name, shape)
        else:
            values = self._floats(name, shape)
        array = np.asarray(values).astype(storage)
        return self.variation.of_numbers(array, hints.bound, self.rng) if self.variation else array

    def _floats(self, name: str, shape: tuple[int, ...]) -> Array:
        if not shape and _COUNT.search(name):
            return np.asarray(self.rng.integers(self.size // 2, self.size) + 1)
        if self.spread == "unit" or self.caution >= Caution.SMALL:
            # Scalars are often rates and factors, and a loop may rely on one being well below 1.
            return np.asarray(
                self.rng.uniform(0, 1, shape) if shape else self.rng.uniform(0.5, 0.8)
            )
        return np.asarray(self.rng.normal(0, 1 if self.spread == "signed" else 16, shape))

    def _integers(self, name: str, dtype: str, shape: tuple[int, ...], hints: Hints) -> Array:
        known = self._vocabulary(hints, "iu")
        if self.caution >= Caution.ONES:
            return np.full(shape, self.caution == Caution.ONES)
        if self.caution < Caution.SMALL and known.size:
            return np.asarray(self.rng.choice(known, shape))
        if self.caution < Caution.SMALL and hints.bound is not None:
            low, high = 0, min(hints.bound, 128 if dtype == "int8" else 2**31)
        elif self.caution > Caution.NONE:
            low, high = 0, 2
        elif dtype in ("uint8", "quint8"):
            low, high = 0, 256
        elif _COUNT.search(name):
            low, high = 1, min(self.size, 8) + 1
        elif self.spread == "wide":
            low, high = (0 if dtype.startswith("u") else -20), 100
        else:
            low, high = 0, 10
        return np.asarray(self.rng.integers(low, high, shape))

    def _vocabulary(self, hints: Hints, kinds: str) -> Array:
        tables = [self.words[name] for name in hints.tables if name in self.words]
        tables = [keys for keys in tables if keys.dtype.kind in kinds]
        return tables[self.rng.integers(len(tables))] if tables else np.empty(0)

    def _string(self, name: str, hints: Hints) -> bytes:
        if hints.features:
            data = self._example(hints)
        elif hints.decoder is not None:
            data = self._encoded(name, hints.decoder)
        else:
            count = self.rng.integers(3, 13) if hints.sentences else 1
            data = b" ".join(self._word(hints) for _ in range(count))
            data = self.variation.of_text(data, self.rng) if self.variation else data
        return base64.urlsafe_b64encode(data) if hints.base64 else data

    def _word(self, hints: Hints) -> bytes:
        known = self._vocabulary(hints, "O")
        unknown = self.caution == Caution.NONE and self.rng.random() < 0.1
        words = _WORDS if unknown or not known.size else known
        return bytes(words[self.rng.integers(len(words))])

    def _example(self, hints: Hints) -> bytes:
        features, feature_lists = {}, {}
        steps = int(self.rng.integers(1, 5)) if self.caution == Caution.NONE else 1
        for key, feature in hints.features.items():
            # Features of free length often come in parallel, such as ids and their weights.
            shape = (steps if feature.count is None else feature.count,)
            arguments = (key.decode(errors="replace"), feature.dtype, shape, feature.hints)
            if feature.in_sequence:
                feature_lists[key] = [self.sample(*arguments) for _ in range(steps)]
            else:
                features[key] = self.sample(*arguments)
        return encodings.example(features, feature_lists)

    def _encoded(self, name: str, decoder: Node) -> bytes:
        match decoder.op:
            case "DecodeWav":
                frames = max(decoder.attr("desired_samples"), _AUDIO_FRAMES)
                channels = max(decoder.attr("desired_channels"), 1)
                tone = np.sin(np.arange(frames) * self.rng.uniform(0.02, 1))[:, None]
                noise = self.rng.uniform(-1, 1, (frames, channels))
                return encodings.wav((tone + noise) * self.rng.uniform(0.05, 0.5))
            case "StringToNumber":
                return b"%d" % self.rng.integers(10)
            case "DecodeCSV":
                fields = [b"%d" % self.rng.integers(10) for _ in decoder.attr("OUT_TYPE")]
                return str(decoder.attr("field_delim")).encode().join(fields)
            case "DecodeRaw" | "DecodePaddedRaw":
                dtype = dtypes.name(decoder.attr("out_type"))
                return self.sample(name, dtype, (self.size,), Hints()).tobytes()
        # One kernel stands behind all the image decoders, and it goes by the file's content.
        side = max(self.size, _IMAGE_SIDE)
        return encodings.png(self.rng.integers(0, 256, (side, side, 3), np.uint8))
