"""Deciding whether two tensors are the same."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from graphpass.runtime import Array, Value
from graphpass.verification.tolerance import ATOL_SHARE, BFLOAT16_RTOL, RTOL, Tolerance

# Logits are masked by adding -10,000, -1e9 or the like, which sets them far apart from the rest.
_HIGHEST_MASK = -9000
_MASK_GAP = 100


@dataclass(frozen=True)
class Gap:
    """How far apart two tensors are. `problem` is None when they pass.

    `agreeing` of its `choices` (see `choices`) are the same. `typical` is BEFORE's median size.
    """

    problem: str | None = None
    absolute: float | None = None
    relative: float | None = None
    agreeing: int = 0
    choices: int = 0
    typical: float | None = None


def compare(
    before: Value,
    after: Value | None,
    tolerance: Tolerance,
    scale: float = 0.0,
    columns: Array | None = None,
    allowance: Array | None = None,
) -> Gap:
    """Compare one tensor of each model.

    The default atol follows the size of `before`, so a tensor of tiny values is held to a tiny
    tolerance. `scale` is a floor for that size, for values that are near zero only by chance.
    `columns` bounds that size for each element (see `column_sizes`). `allowance` is the error that
    rounding explains in each element; where it is infinite, the element is not judged.
    """
    if after is None:
        return Gap("is missing")
    if before.dtype != after.dtype:
        return Gap(f"has dtype {after.dtype}, not {before.dtype}")
    if (
        allowance is not None
        and np.isinf(allowance).all()
        and before.array.ndim == after.array.ndim
    ):
        return Gap(None, 0.0, 0.0)
    if before.array.shape != after.array.shape:
        return Gap(f"has shape {list(after.array.shape)}, not {list(before.array.shape)}")
    if allowance is not None:
        after = Value(after.dtype, np.where(np.isinf(allowance), before.array, after.array))
    if is_inexact(before):
        gap = _compare_inexact(before, after, tolerance, scale, columns, allowance)
    elif (unequal := np.asarray(before.array != after.array)).any():
        gap = Gap(_describe(unequal, int(unequal.argmax()), before.array, after.array))
    else:
        gap = Gap(None, 0.0, 0.0)
    # A tolerance of the user's own can be wide enough to hide that every row changed its class.
    is_loose = is_inexact(before) and bool(tolerance.atol or tolerance.rtol)
    if not (tolerance.narrow or is_loose):
        return gap
    same = np.asarray(choices(before) == choices(after))
    return replace(gap, agreeing=int(same.sum()), choices=same.size)


def choices(value: Value) -> Array:
    """What a caller would decide by: a discrete value itself, or the top class of each row."""
    if not is_inexact(value):
        return value.array
    has_classes = value.array.ndim > 1 and value.array.shape[-1] > 1
    return np.asarray(value.array.argmax(-1)) if has_classes else np.empty(0)


def is_inexact(value: Value) -> bool:
    """Whether the value is of a type that rounds."""
    return value.array.dtype.kind in "fc"


def typical_magnitude(values: Iterable[Value]) -> float:
    """The size of an ordinary element: a median, which one huge element cannot inflate."""
    medians = sorted(_median_magnitude(value.array) for value in values if is_inexact(value))
    return medians[(len(medians) - 1) // 2] if medians else 0.0


def largest_magnitude(array: Array) -> float:
    return float(_magnitudes(array).max(initial=0.0))


def column_sizes(arrays: Sequence[Array]) -> list[Array | None]:
    """For each array, the largest magnitude that any of them has in each element's column.

    A column is a place on the last axis or on the second, where channels may be; the smaller
    counts. One of zeros alone says nothing of its scale, and is infinite.
    """
    peaks: dict[tuple[int, int, int], Array] = {}
    for array in arrays:
        sizes = np.where(np.isfinite(array), np.abs(array), 0)
        for axis in _column_axes(array):
            key = (array.ndim, axis, array.shape[axis])
            peaks[key] = np.maximum(peaks.get(key, 0), column_peaks(sizes, axis))
    found: list[Array | None] = []
    for array in arrays:
        own = [peaks[array.ndim, axis, array.shape[axis]] for axis in _column_axes(array)]
        own = [np.where(peak > 0, peak, np.inf) for peak in own]
        found.append(reduce(np.minimum, own) if own else None)
    return found


def column_peaks(sizes: Array, axis: int) -> Array:
    """The largest element at each place on `axis`, shaped to broadcast against `sizes`."""
    others = tuple(other for other in range(sizes.ndim) if other != axis)
    return np.asarray(sizes.max(others, keepdims=True, initial=0))


def _column_axes(array: Array) -> set[int]:
    return {1, array.ndim - 1} if array.ndim > 1 else set()


def varies(first: Value, second: Value, tolerance: Tolerance) -> bool:
    """Whether two answers of one model differ by enough for a comparison to have noticed."""
    if first.array.size == 0 or second.array.size == 0:
        return False
    if first.array.shape != second.array.shape:
        return True
    if is_inexact(first):
        finite = np.isfinite(first.array) & np.isfinite(second.array)
        first = Value(first.dtype, first.array[finite])
        second = Value(second.dtype, second.array[finite])
    return compare(first, second, tolerance).problem is not None


def _compare_inexact(
    before: Value,
    after: Value,
    tolerance: Tolerance,
    scale: float,
    columns: Array | None,
    allowance: Array | None,
) -> Gap:
    wide = np.complex128 if before.array.dtype.kind == "c" else np.float64
    old, new = before.array.astype(wide).ravel(), after.array.astype(wide).ravel()
    finite = np.isfinite(old) & np.isfinite(new)
    broken = ~finite & (old != new) & ~(np.isnan(old) & np.isnan(new))
    if broken.any():
        return Gap(_describe(broken, int(broken.argmax()), before.array, after.array))

    default = BFLOAT16_RTOL if tolerance.narrow else RTOL.get(before.dtype, 0.0)
    rtol = default if tolerance.rtol is None else tolerance.rtol
    typical = _median_magnitude(old)
    atol: Array | float | None = tolerance.atol
    if atol is None:
        share = tolerance.atol_share if tolerance.narrow else ATOL_SHARE * min(default, rtol)
        reference: Array | float = max(
            scale, largest_magnitude(old) if tolerance.narrow else typical
        )
        if columns is not None:
            reference = np.minimum(reference, np.broadcast_to(columns, before.array.shape).ravel())
        atol = share * reference
    if allowance is not None:
        atol = np.maximum(atol, np.broadcast_to(allowance, before.array.shape).ravel())
    with np.errstate(all="ignore"):
        error = np.where(finite, np.abs(new - old), 0.0)
        size = np.where(finite, np.abs(old), 0.0)
        relative = np.where(error > 0, error / size, 0.0)
        excess = error - (atol + rtol * size)
    problem = None
    if (excess > 0).any():
        problem = _describe(excess > 0, int(excess.argmax()), before.array, after.array)
    return Gap(problem, _finite_maximum(error), _finite_maximum(relative), typical=typical)


def _magnitudes(array: Array) -> Array:
    """The sizes that say what scale a tensor has, so not those of zeros, infinities and masks."""
    values = array[np.isfinite(array) & (array != 0)].ravel()
    sizes: Array = np.abs(values)
    masks = values.real <= _HIGHEST_MASK
    if masks.any() and not masks.all() and sizes[masks].min() / _MASK_GAP > sizes[~masks].max():
        sizes = sizes[~masks]
    return sizes


def _median_magnitude(array: Array) -> float:
    sizes = _magnitudes(array)
    middle = (sizes.size - 1) // 2
    return float(np.partition(sizes, middle)[middle]) if sizes.size else 0.0


def _finite_maximum(array: Array) -> float | None:
    largest = float(array.max(initial=0.0))
    return largest if np.isfinite(largest) else None


def _describe(wrong: Array, position: int, before: Array, after: Array) -> str:
    index = [int(axis) for axis in np.unravel_index(position, before.shape)]
    change = f"{before.flat[position]!s:.60} became {after.flat[position]!s:.60}"
    if not index:
        return f"differs: {change}"
    return f"differs in {int(wrong.sum())} of {wrong.size} elements: at {index}, {change}"
