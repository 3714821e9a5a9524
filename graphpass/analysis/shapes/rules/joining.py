"""Ops that join, split, repeat or pad tensors."""

from collections.abc import Sequence

from graphpass.analysis.shapes.dims import (
    Dim,
    Dims,
    as_size,
    divide,
    multiply,
    product,
    subtract,
    total,
)
from graphpass.analysis.shapes.facts import Fact, best_shape, elements_of, shaped, valued, vector
from graphpass.analysis.shapes.rules.slicing import pick, whole
from graphpass.analysis.shapes.step import Rule, Step, Unknowable, axis_in, each, replaced


def concat(step: Step) -> Fact:
    parts, where = (step.inputs[1:], 0) if step.op == "Concat" else (step.inputs[:-1], -1)
    shape = best_shape(*(part.shape for part in parts))
    if shape is None:
        raise Unknowable
    (position,) = step.elements(where)
    if not isinstance(position, int):
        return Fact((None,) * len(shape))
    axis = axis_in(position, len(shape))
    size = total(None if part.shape is None else part.shape[axis] for part in parts)
    return _interleaved(replaced(shape, axis, size), axis, parts)


def pack(step: Step) -> Fact:
    shape = best_shape(*(part.shape for part in step.inputs))
    if shape is None:
        raise Unknowable
    axis = axis_in(step.number("axis"), len(shape) + 1)
    parts = [Fact(shape, part.value) for part in step.inputs]
    return _interleaved((*shape[:axis], len(parts), *shape[axis:]), axis, parts)


def unpack(step: Step) -> list[Fact]:
    shape = step.shape(0)
    axis = axis_in(step.number("axis"), len(shape))
    pieces = _pieces(step.inputs[0], shape, axis, [1] * step.outputs)
    return [valued(shape[:axis] + shape[axis + 1 :], piece.value) for piece in pieces]


def split(step: Step) -> list[Fact]:
    shape = step.shape(1)
    axis = axis_in(step.scalar(0), len(shape))
    return _pieces(step.inputs[1], shape, axis, [divide(shape[axis], step.outputs)] * step.outputs)


def split_by_sizes(step: Step) -> list[Fact]:
    shape = step.shape(0)
    axis = axis_in(step.scalar(2), len(shape))
    sizes = list(map(as_size, elements_of(step.inputs[1]) or [None] * step.outputs))
    if sizes.count(None) == 1:
        sizes[sizes.index(None)] = subtract(shape[axis], total(filter(None, sizes)))
    return _pieces(step.inputs[0], shape, axis, sizes)


def tile(step: Step) -> Fact:
    source = step.inputs[0]
    times = elements_of(step.inputs[1]) or (None,) * len(step.shape(0))
    shape = tuple(map(multiply, step.ranked(0, len(times)), times))
    if source.value and len(shape) == 1 and (slots := elements_of(Fact(shape))):
        return vector(source.value * (len(slots) // len(source.value)))
    return Fact(shape)


def pad(step: Step) -> Fact:
    ends = elements_of(step.inputs[1]) or (None,) * (2 * len(step.shape(0)))
    shape = step.ranked(0, len(ends) // 2)
    return Fact(tuple(total((dim, *ends[2 * i : 2 * i + 2])) for i, dim in enumerate(shape)))


def partition(step: Step) -> list[Fact]:
    return [shaped(None, *step.shape(0)[len(step.shape(1)) :])] * step.outputs


def stitch(step: Step) -> Fact:
    return shaped(None, *step.shape(len(step.inputs) // 2)[len(step.shape(0)) :])


def _interleaved(shape: Dims, axis: int, parts: Sequence[Fact]) -> Fact:
    """The join along `axis`, with its elements if it is small."""
    if all(part.value is None for part in parts) or not elements_of(Fact(shape)):
        return Fact(shape)
    rows = product(shape[:axis])
    values = [value for value in map(elements_of, parts) if value is not None]
    if not isinstance(rows, int) or len(values) < len(parts):
        return Fact(shape)
    joined: list[Dim] = []
    for row in range(rows):
        for value in values:
            width = len(value) // rows
            joined += value[row * width : (row + 1) * width]
    return valued(shape, joined)


def _pieces(source: Fact, shape: Dims, axis: int, sizes: Sequence[Dim]) -> list[Fact]:
    """Consecutive pieces of these sizes along `axis`."""
    pieces, picks = [], list(map(whole, shape))
    start: Dim = 0
    for size in sizes:
        stop = total((start, size))
        picks[axis] = (
            range(start, stop) if isinstance(start, int) and isinstance(stop, int) else None
        )
        pieces.append(valued(replaced(shape, axis, size), pick(source, picks)))
        start = stop
    return pieces


RULES: dict[str, Rule] = {
    **each("Concat ConcatV2", concat),
    "Pack": pack,
    "Unpack": unpack,
    "Split": split,
    "SplitV": split_by_sizes,
    "Tile": tile,
    **each("MirrorPad Pad PadV2", pad),
    "DynamicPartition": partition,
    **each("DynamicStitch ParallelDynamicStitch", stitch),
}
