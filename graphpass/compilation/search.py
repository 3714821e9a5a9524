"""Finding the largest batch that fits in few tries, since each one is a whole compilation."""

from collections.abc import Callable
from typing import NamedTuple

MAX_BATCH = 2**24
_MAX_GROWTH = 64


class Probe(NamedTuple):
    """Whether a batch fits, and the share of HBM it needs where the compiler says."""

    fits: bool
    share: float | None


def largest_fitting(probe: Callable[[int], Probe], start: int) -> int:
    """A batch that fits while the next does not; 0 if one row is too many; at most MAX_BATCH.

    Memory is close to linear in the batch, so the shares guide the guesses. It also moves in
    steps, so each guess aims past the limit, and further with every try that stays on one side.
    """
    low, high = 0, MAX_BATCH + 1
    shares: dict[int, float] = {}
    batch, fitted, step = min(max(start, 1), MAX_BATCH), None, 0
    while True:
        fits, share = probe(batch)
        low, high = (batch, high) if fits else (low, batch)
        if high - low == 1:
            return low
        if share is not None:
            shares[batch] = share
        guess = _where_full(shares)
        onward = None if guess is None else (guess - batch if fits else batch - guess)
        # With no upper end yet, the middle of the range could be far too large to compile.
        most = low * _MAX_GROWTH - low if high > MAX_BATCH else (high - low) // 2
        if onward is None or onward < 0:
            step = most if low or share is not None else batch - 1
        else:
            step = min(max(onward + onward // 16 + 1, 2 * step if fits == fitted else 0), most)
        batch, fitted = min(max(batch + (step if fits else -step), low + 1), high - 1), fits


def _where_full(shares: dict[int, float]) -> int | None:
    """Where the line through the two tries nearest to a full HBM reaches it."""
    if len(shares) < 2:
        return None
    a, b = sorted(shares, key=lambda batch: abs(shares[batch] - 1))[:2]
    slope = (shares[b] - shares[a]) / (b - a)
    return int(a + (1 - shares[a]) / slope) if slope > 0 else None
