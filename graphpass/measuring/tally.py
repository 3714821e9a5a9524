"""How far two models' answers are apart over any number of rows, in a fixed amount of memory."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from graphpass.measuring.requests import Request
from graphpass.runtime import Array, Value
from graphpass.verification.compare import choices, is_inexact
from graphpass.verification.feeds.ports import Feed
from graphpass.verification.result import Loss, RowDifference

_MOST_ROWS = 5


@dataclass
class Tally:
    """`labels` name the feeds. The counts of `choices` and `misses` are by entry and output."""

    labels: Sequence[str] = ()
    error: float = 0.0
    squares: float = 0.0
    choices: Counter[tuple[str, str]] = field(default_factory=Counter)
    misses: Counter[tuple[str, str]] = field(default_factory=Counter)
    worst: Sequence[RowDifference] = ()
    _rows: Counter[tuple[int, str]] = field(default_factory=Counter)

    def add(self, request: Request, old: Feed, new: Feed) -> None:
        count, found = len(request.places), dict[str, RowDifference]()
        self._rows[request.source, request.entry] += count
        for key, before in old.items():
            if (after := new.get(key)) is None or after.array.shape != before.array.shape:
                continue
            # Rows that only fill a batch up do not count.
            has_rows = bool(count) and before.array.shape[:1] in ((count,), (request.filled,))
            ours, theirs = (
                Value(v.dtype, v.array[:count]) if has_rows else v for v in (before, after)
            )
            errors, missed = _errors(ours, theirs), np.asarray(choices(ours) != choices(theirs))
            self.error = max(self.error, float(errors.max(initial=0)))
            self.squares += _relative_squares(ours, errors, missed)
            self.choices[request.entry, key] += missed.size
            self.misses[request.entry, key] += int(missed.sum())
            for place, error, changed in _by_row(request.places, errors, missed, has_rows):
                own = RowDifference(self.labels[request.source], place, key, error, changed)
                found[place] = max(own, found.get(place, own), key=_weight)
        known = {(row.feed, row.place): row for row in (*self.worst, *found.values())}
        self.worst = heapq.nlargest(_MOST_ROWS, known.values(), key=_weight)

    @property
    def rows(self) -> int:
        """A row that several signatures take counts once."""
        most: dict[int, int] = {}
        for (source, _), count in self._rows.items():
            most[source] = max(most.get(source, 0), count)
        return sum(most.values())

    def loss(self, *, generated: bool = False) -> Loss:
        shares = {key: 1 - self.misses[key] / count for key, count in self.choices.items() if count}
        least = min(shares, key=shares.__getitem__, default=None)
        if least is None:
            return Loss(self.error, None, 0, generated)
        return Loss(self.error, shares[least], self.choices[least], generated)


def _weight(row: RowDifference) -> tuple[bool, float]:
    return row.changes_class, row.error


def _errors(old: Value, new: Value) -> Array:
    """A NaN or an infinity that only one side has is an infinite error."""
    if not is_inexact(old):
        return np.zeros(old.array.shape)
    with np.errstate(all="ignore"):
        errors = np.abs(new.array.astype(np.result_type(old.array, np.float64)) - old.array)
    is_same = (old.array == new.array) | (np.isnan(old.array) & np.isnan(new.array))
    return np.where(is_same, 0.0, np.where(np.isnan(errors), np.inf, errors))


def _relative_squares(old: Value, errors: Array, missed: Array) -> float:
    if not is_inexact(old):
        return float(missed.mean()) if missed.size else 0.0
    if missed.size and old.array.min() >= 0 and np.allclose(old.array.sum(-1), 1, atol=1e-3):
        # Among probabilities, an error counts by the size of its own.
        return float((np.square(np.minimum(errors, 1)) / (old.array + 1e-6)).mean())
    sizes = np.abs(old.array[np.isfinite(old.array)]).astype(np.float64)
    return float(np.square(np.minimum(errors, 1e30)).sum() / (np.square(sizes).sum() or 1))


def _by_row(
    places: Sequence[str], errors: Array, missed: Array, has_rows: bool
) -> list[tuple[str, float, bool]]:
    """Those that differ. An output without rows stands for its whole batch."""
    if not has_rows:
        places = [" to ".join(dict.fromkeys((places[0], places[-1])))] if places else []
    if not places or not errors.size:
        return []
    peaks = errors.reshape(len(places), -1).max(1)
    changed = np.asarray(missed.reshape(len(places), -1).any(1) if missed.size else peaks < 0)
    return [
        (places[n], float(peaks[n]), bool(changed[n]))
        for n in np.flatnonzero(changed | (peaks > 0)).tolist()
    ]
