"""Pad a request to the next of a few lengths, mend the ops that would notice, and cut results back.

A request that cannot be padded gets no added position, and every mend then changes nothing.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from graphpass.analysis.padding import (
    Align,
    Freeze,
    Length,
    Neutral,
    PaddedInput,
    Padding,
    Place,
    Rescale,
    TrueCount,
)
from graphpass.analysis.sites import Site
from graphpass.ir import Graph, MetaGraph, Ref
from graphpass.ir.edit import Names
from graphpass.ir.marks import CUTS_ATTR, OWN_INDICES_ATTR, PADS_ATTR
from graphpass.ir.splice import Splice
from graphpass.schema import dtypes


class _Extent(NamedTuple):
    """One length in one request: its padded size, and how much of that was added.

    `by_row` is `added` as a column. Only that can join a batch, or be split among replicas.
    """

    size: Ref
    added: Ref
    by_row: Ref


def with_padding(meta: MetaGraph, site: Site, padding: Padding, names: Names) -> list[Graph]:
    """The site's graph with its padding, then the functions that it newly calls."""
    splice, inputs = Splice(site.graph, names, "length_buckets/"), padding.inputs
    mark = json.dumps([list(site.signatures), *padding.pad_options], sort_keys=True)
    shapes = [*(one.shape for one in inputs), *[(), (), (None, 1)] * len(padding.lengths)]
    attrs: dict[str, object] = {PADS_ATTR: mark, "_output_shapes": shapes}
    given = iter(splice.call("pad", partial(_pad, padding), [one.ref for one in inputs], **attrs))
    for one in inputs:
        splice.set_tensor(one.ref, next(given))
    extents = {length: _Extent(next(given), next(given), next(given)) for length in padding.lengths}
    mender = _Mender(splice, extents)
    for mend in padding.mends:
        match mend:
            case Neutral() | Align() | TrueCount():
                operand = splice.operand(mend.node, mend.slot)
                splice.set_operand(mend.node, mend.slot, mender.operand(mend, operand))
            case Rescale():
                splice.set_tensor(Ref(mend.node), mender.rescaled(mend))
            case Freeze():
                mender.freeze(mend, meta.functions)
    for index, (ref, (shape, axes)) in enumerate(padding.cuts.items()):
        taken = [splice.now(ref), *(extents[length].added for length in axes.values())]
        write = partial(_cut, len(shape or ()), list(axes))
        attrs = {CUTS_ATTR: True, "_output_shapes": [shape]}
        splice.set_result(ref, splice.call(f"pad_cut_{index}", write, taken, **attrs)[0])
    return [splice.finished(site.fetched), *splice.functions]


def _pad(padding: Padding, op: Splice, *args: Ref) -> list[Ref]:
    """The padded inputs, then the `_Extent` of each length."""
    sizes: dict[int | None, list[Ref]] = {}
    for one, arg in zip(padding.inputs, args, strict=True):
        for at in (at for at, size in enumerate(one.shape) if size is None):
            sizes.setdefault(one.lengths.get(at), []).append(op.size(arg, at))
    both = partial(op, "LogicalAnd")
    rows = sizes[None][0] if None in sizes else op.constant(1)
    equal = (op("Equal", own[0], other) for own in sizes.values() for other in own[1:])
    agree = reduce(both, equal, op.constant(True, dtypes.BOOL))
    lengths = {base: sizes[base][0] for base in padding.shortest}
    longest = reduce(partial(op, "Maximum"), lengths.values())
    conditions = [agree, op("Greater", rows, 0), op("LessEqual", longest, padding.buckets[-1])]
    conditions += (op("GreaterEqual", lengths[base], n) for base, n in padding.shortest.items())
    is_padded = reduce(both, conditions)
    buckets = op.constant(padding.buckets)
    large_enough = op("SelectV2", op("LessEqual", longest, buckets), buckets, padding.buckets[-1])
    bucket = op("Min", large_enough, 0)
    # One row broadcasts against any number, so inputs that disagree are answered as they came.
    column = [op("SelectV2", agree, rows, 1), 1]

    def extent(length: Length) -> tuple[Ref, Ref]:
        ends = [
            op("SelectV2", is_padded, n, padding.shortest[length.base])
            for n in (bucket, lengths[length.base])
        ]
        size, real = (op("FloorDiv", op("AddV2", n, length.offset), length.stride) for n in ends)
        return size, op("Sub", size, real)

    results = []
    for one, arg in zip(padding.inputs, args, strict=True):
        ends = {at: extent(Length(base))[1] for at, base in one.lengths.items()}
        margins = [[0, ends.get(at, 0)] for at in range(len(one.shape))]
        results.append(op("PadV2", arg, margins, _filler(op, one)) if ends else op("Identity", arg))
    for size, added in map(extent, padding.lengths):
        results += size, added, op("Fill", column, added)
    return results


def _filler(op: Splice, one: PaddedInput) -> Ref:
    if one.dtype == dtypes.STRING:
        return op.constant(str(one.value).encode(), one.dtype)
    return op.constant(bool(one.value) if one.dtype == dtypes.BOOL else one.value, one.dtype)


def _cut(rank: int, axes: Sequence[int], op: Splice, tensor: Ref, *added: Ref) -> list[Ref]:
    surplus = [added[axes.index(at)] if at in axes else 0 for at in range(rank)]
    return [op("Slice", tensor, [0] * rank, op("Sub", op("Shape", tensor), surplus))]


def _along(op: Splice, values: Ref, axis: int, rank: int) -> Ref:
    """The values on one axis of a tensor that broadcasts along all others."""
    return op("Reshape", values, [-1 if at == axis else 1 for at in range(rank)])


class _Mender(NamedTuple):
    """Sizes are read from the tensors themselves, so that XLA and the batch analysis know them."""

    op: Splice
    extents: Mapping[Length, _Extent]

    def operand(self, mend: Neutral | Align | TrueCount, tensor: Ref) -> Ref:
        if isinstance(mend, TrueCount):
            return self._true_count(mend, tensor)
        op, place = self.op, mend.place
        size = op.size(tensor, place.axis)
        if isinstance(mend, Align):
            return self._aligned(tensor, size, place)
        positions = _along(op, op("Range", 0, size, 1), place.axis, place.rank)
        is_real = op("Less", positions, self._true_length(tensor, size, place))
        return op("SelectV2", is_real, tensor, op.constant(mend.value, op.dtype(tensor)))

    def rescaled(self, mend: Rescale) -> Ref:
        op, mean = self.op, self.op.now(Ref(mend.node))
        size = op.size(op.operand(mend.node, 0), mend.place.axis)
        real = self._true_length(mean, size, mend.place)
        ratio = op("RealDiv", *(op("Cast", n, DstT=_ratio_dtype(op, mean)) for n in (size, real)))
        return op("Mul", mean, op("Cast", ratio, DstT=op.dtype(mean)))

    def freeze(self, mend: Freeze, functions: Mapping[str, Graph]) -> None:
        extent = self.extents[mend.length]
        by_row = all(axis is not None for _, axis in mend.states.values())
        bound = self.op.operand(mend.node, mend.bound)
        steps = self.op("Sub", bound, extent.by_row if by_row else extent.added)

        def frozen(op: Splice, real_steps: Ref) -> dict[int, Ref]:
            body, states = op.graph, {}
            is_real = op("Less", Ref(body.args[mend.counter]), real_steps)
            for slot, (rank, axis) in mend.states.items():
                moves = is_real if axis is None else _along(op, is_real, axis, rank)
                states[slot] = op("SelectV2", moves, body.results[slot].ref, Ref(body.args[slot]))
            for node, slot in mend.items.items():
                op.set_operand(node, 2, states[slot])
            return states

        self.op.into_loop(mend.node, functions, steps, frozen)

    def _true_length(self, tensor: Ref, size: Ref, place: Place) -> Ref:
        """In a shape that broadcasts against `tensor`."""
        op, extent = self.op, self.extents[place.length]
        if place.rows is None:
            return op("Sub", size, extent.added)
        axis, each = place.rows
        sizes = op("Fill", [op("FloorDiv", op.size(tensor, axis), each), each], size)
        return _along(op, op("Sub", sizes, extent.by_row), axis, place.rank)

    def _aligned(self, tensor: Ref, size: Ref, place: Place) -> Ref:
        op, marks = self.op, {OWN_INDICES_ATTR: True}
        if place.rows is None:
            earlier = op("Sub", op("Range", 0, size, 1), self.extents[place.length].added)
            return op("GatherV2", tensor, op("Maximum", earlier, 0), place.axis, **marks)
        lengths = op("Reshape", self._true_length(tensor, size, place), [-1])
        axes = {"seq_dim": place.axis, "batch_dim": place.rows.axis, **marks}
        return op("ReverseV2", op("ReverseSequence", tensor, lengths, **axes), [place.axis])

    def _true_count(self, mend: TrueCount, count: Ref) -> Ref:
        op, extent = self.op, self.extents[mend.length]
        where = op("Reshape", list(mend.where), op("Shape", count))
        size, added = (
            op("Cast", n, DstT=op.dtype(count))
            for n in (extent.size, op("Mul", where, extent.added))
        )
        return op("Sub", count, op("Mul", op("FloorDiv", count, size), added))


def _ratio_dtype(op: Splice, mean: Ref) -> int:
    """Sixteen bits would round a length."""
    return dtypes.FLOAT64 if op.dtype(mean) == dtypes.FLOAT64 else dtypes.FLOAT32
