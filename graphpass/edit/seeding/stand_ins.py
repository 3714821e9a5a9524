"""Values that can stand where others stood, and tell next to nothing of them."""

import math
import random
import re
import string

import numpy as np

from graphpass.io.tensor_data import Array

# Not a seed that anyone's own weights were drawn with.
_SEED = 0x5EED_ED00
_NUMBER = re.compile(r"([-+]?\d*\.?\d*)([eE][-+]?\d+)?")
_WORD = re.compile(r"[^\s,;]+")
_TRIES = 20


class UnseedableError(Exception):
    """Something may hold a weight, and has no stand-in."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} may hold weights and cannot be seeded")


def is_setting(value: Array, *, is_narrow: bool = False) -> bool:
    """Whether one number is of the kind that people write, such as 2, 0.5, 1e-5 or the least float.

    Nearly every `is_narrow` float has few digits.
    """
    if value.dtype.kind not in "fc":
        return True
    parts = (value.real.flat[0], value.imag.flat[0])
    digits = 1 if is_narrow or value.dtype.itemsize < 4 else 3
    return all(not abs(float(x)) < 1e30 or type(x)(f"{x:.{digits}g}") == x for x in parts)


def as_text(content: bytes) -> str | None:
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return None
    return None if re.search(r"[\0-\x08\x0e-\x1f]", text) else text


class StandIns:
    """Equal strings get equal stand-ins, and others unequal ones, so that tables still fill."""

    def __init__(self) -> None:
        self._rng, self._letters = np.random.default_rng(_SEED), random.Random(_SEED)
        self._words: dict[str, str] = {}
        self._taken: set[str] = set()

    def like(self, old: Array) -> Array:
        """It keeps what ops demand: a sign, an order, distinct keys, and indices in range."""
        if not old.size:
            return old
        if old.dtype.kind == "O":
            return np.array([*map(self.string, old.flat)], object).reshape(old.shape)
        if old.dtype.kind == "b":
            return np.asarray(self._rng.random(old.shape) < 0.5)
        new = self._integers(old) if old.dtype.kind in "iu" else self._floats(old)
        is_sorted = old.ndim == 1 and (old[:-1] <= old[1:]).all()
        return np.asarray(np.sort(new) if is_sorted else new).astype(old.dtype)

    def _integers(self, old: Array) -> Array:
        least = int(old.min() > 0)
        if old.ndim == 1 and np.unique(old).size == old.size:
            return self._rng.permutation(old.size) + least
        most = 126 if old.min() < 0 else min(int(old.max()), 126)
        return np.asarray(self._rng.integers(least, most + 1, old.shape))

    def _floats(self, old: Array) -> Array:
        if old.size == 1 and 0 < abs(one := float(old.real.flat[0])) < math.inf:
            decade = 10.0 ** min(math.floor(math.log10(abs(one))), 3)
            return np.asarray(np.copysign(self._rng.uniform(1, 10, old.shape) * decade, one))
        new = self._rng.standard_normal(old.shape) / math.sqrt(math.prod(old.shape[:-1]))
        return np.asarray(new if (old.real < 0).any() else np.abs(new))

    def string(self, old: bytes) -> bytes:
        """Text keeps its spaces and punctuation, and a number stays a number."""
        if (text := as_text(old)) is None:
            return self._rng.bytes(len(old))
        return _WORD.sub(lambda match: self._word(match[0]), text).encode()

    def _word(self, old: str) -> str:
        if old not in self._words:
            number = _NUMBER.fullmatch(old)
            stem, end = (number[1], number[2] or "") if number and number[1] else (old, "")
            new, tries = old, 0
            while new in self._taken or (new == old and any(map(str.isalnum, stem))):
                tries += 1
                new = "".join(map(self._character, stem + "0" * (tries // _TRIES))) + end
            self._words[old] = new
            self._taken.add(new)
        return self._words[old]

    def _character(self, old: str) -> str:
        if not old.isalnum():
            return old
        return self._letters.choice(string.digits if old.isdigit() else string.ascii_lowercase)
