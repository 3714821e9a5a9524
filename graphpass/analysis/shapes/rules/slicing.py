"""Slice and StridedSlice."""

from collections.abc import Sequence
from itertools import product as combinations

from graphpass.analysis.shapes.dims import Dim, Dims, as_size, divide_up, subtract
from graphpass.analysis.shapes.facts import Fact, elements_of, valued
from graphpass.analysis.shapes.step import Rule, Step, Unknowable

# The positions taken along one axis, where they are known.
Picks = Sequence[int] | None


def pick(source: Fact, picks: Sequence[Picks]) -> list[Dim] | None:
    """The elements of a small tensor at every combination of positions, one list per axis."""
    if source.value is None or source.shape is None:
        return None
    offsets, stride = [], 1
    for dim, positions in zip(source.shape[::-1], picks[::-1], strict=True):
        if (
            positions is None
            or not isinstance(dim, int)
            or not all(0 <= i < dim for i in positions)
        ):
            return None
        offsets.append([position * stride for position in positions])
        stride *= dim
    return [source.value[sum(parts)] for parts in combinations(*offsets[::-1])]


def whole(dim: Dim) -> Picks:
    """Every position along an axis."""
    return range(dim) if isinstance(dim, int) else None


def plain_slice(step: Step) -> Fact:
    begins, sizes = elements_of(step.inputs[1]), elements_of(step.inputs[2])
    rank = len(sizes or begins or step.shape(0))
    begins, sizes = begins or (None,) * rank, sizes or (None,) * rank
    shape = tuple(
        subtract(dim, begin) if size == -1 else as_size(size)
        for dim, begin, size in zip(step.ranked(0, rank), begins, sizes, strict=True)
    )
    picks = [
        range(begin, begin + size) if isinstance(begin, int) and isinstance(size, int) else None
        for begin, size in zip(begins, shape, strict=True)
    ]
    return valued(shape, pick(step.inputs[0], picks))


def strided_slice(step: Step) -> Fact:
    source = step.shape(0)
    specs = list(zip(step.elements(1), step.elements(2), step.elements(3), strict=True))
    open_begin, open_end = step.number("begin_mask"), step.number("end_mask")
    ellipsis, shrink = step.number("ellipsis_mask"), step.number("shrink_axis_mask")
    # An ellipsis wins over a new axis, and both over the other masks (strided_slice_op.cc).
    new_axis = step.number("new_axis_mask") & ~ellipsis
    indexed = sum(not (ellipsis | new_axis) >> i & 1 for i in range(len(specs)))
    if indexed > len(source) or ellipsis.bit_count() > 1 or ellipsis >> len(specs):
        raise Unknowable

    shape: list[Dim] = []
    picks: list[Picks] = []

    def keep(axes: Dims) -> None:
        shape.extend(axes)
        picks.extend(map(whole, axes))

    for i, (begin, end, stride) in enumerate(specs):
        if ellipsis >> i & 1:
            keep(source[len(picks) :][: len(source) - indexed])
        elif new_axis >> i & 1:
            shape.append(1)
        elif shrink >> i & 1:
            picks.append(None if open_begin >> i & 1 else _position(source[len(picks)], begin))
        else:
            bounds = (bool(open_begin >> i & 1), begin), (bool(open_end >> i & 1), end)
            size, positions = _span(source[len(picks)], *bounds, stride)
            shape.append(size)
            picks.append(positions)
    keep(source[len(picks) :])
    return valued(tuple(shape), pick(step.inputs[0], picks))


def _position(dim: Dim, index: Dim) -> Picks:
    return [range(dim)[index]] if isinstance(dim, int) and isinstance(index, int) else None


def _span(
    dim: Dim, start: tuple[bool, Dim], stop: tuple[bool, Dim], stride: Dim
) -> tuple[Dim, Picks]:
    """The size and positions of `begin:end:stride`; each bound comes with whether it is open."""
    (open_begin, begin), (open_end, end) = start, stop
    if not isinstance(stride, int):
        return None, None
    first = begin if isinstance(begin, int) and not open_begin else None
    last = end if isinstance(end, int) and not open_end else None
    if isinstance(dim, int) and open_begin == (first is None) and open_end == (last is None):
        positions = range(dim)[first:last:stride]
        return len(positions), positions
    # Bounds are clamped, so x[:3] and even pos[:T] have no size that holds for every input.
    from_start = open_begin or (stride > 0 and begin == 0)
    to_end = open_end or (stride > 0 and end is not None and end == dim)
    return (divide_up(dim, abs(stride)) if from_start and to_end else None), None


RULES: dict[str, Rule] = {
    "Slice": plain_slice,
    "StridedSlice": strided_slice,
    "StridedSliceGrad": lambda step: Fact(step.sizes(0)),
}
