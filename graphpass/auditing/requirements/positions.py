"""The axes, indices and sizes that an op is given as constants, and that must lie in a range."""

from graphpass.analysis.shapes import Dim, product
from graphpass.auditing.requirements.basics import (
    Found,
    Requirement,
    Same,
    alike,
    at_least,
    by_op,
    in_rank,
    least_rank,
)
from graphpass.ops.families.slicing import slice_masks
from graphpass.ops.refusals import index_slot, range_of
from graphpass.ops.shape_rule import ShapeContext
from graphpass.ops.symbolic.facts import UNKNOWN
from graphpass.schema import dtypes


def _below(what: str, index: Dim, size: Dim, least: int = 0) -> Found:
    if isinstance(index, int) and isinstance(size, int) and not least <= index < size:
        yield f"gets {index} for {what}, which must be from {least} to {size - 1}"


def _plus(size: Dim, more: int) -> Dim:
    return size + more if isinstance(size, int) else None


def _indices(ctx: ShapeContext) -> Found:
    slot, allowed = index_slot(ctx.node), range_of(ctx.node, ctx.inputs, UNKNOWN)
    if slot is not None and allowed and allowed.tests == ("GreaterEqual", "Less"):
        for place, index in enumerate(ctx.inputs[slot].value or ()):
            yield from at_least("an index", (index,))
            yield from _below("an index", index, allowed.limits[place % len(allowed.limits)])


def _gather(ctx: ShapeContext) -> Found:
    shape = ctx.held(0).shape if ctx.op.startswith("Resource") else ctx.shape(0)
    shared, indices = ctx.node.attr("batch_dims", 0), ctx.inputs[1].shape
    if shape is None:
        return
    axis = ctx.scalar(2) if ctx.op == "GatherV2" else max(shared, 0)
    yield from in_rank((axis,), len(shape))
    if shared and indices is not None:
        count = shared + len(indices) * (shared < 0)
        if not 0 <= count <= len(indices) or count >= len(shape) or 0 < axis % len(shape) < count:
            yield f"cannot share {shared} axes between its operands"
            return
        yield from alike(shape[:count], indices[:count])
        if axis == 0:
            return
    yield from _indices(ctx)


def _by_coordinates(ctx: ShapeContext) -> Found:
    yield from least_rank(1, 1)(ctx)
    yield from _below("the length of an index", ctx.shape(1)[-1], len(ctx.shape(0)) + 1)
    yield from _indices(ctx)
    if ctx.op.startswith("TensorScatter") and len(ctx.shape(1)) > 1:
        count = ctx.shape(1)[-1]
        if isinstance(count, int):
            yield from alike(ctx.shape(2), (*ctx.shape(1)[:-1], *ctx.shape(0)[count:]))


def _segments(ctx: ShapeContext) -> Found:
    yield from alike(ctx.shape(0)[: len(ctx.shape(1))], ctx.shape(1))
    if ctx.op.startswith("Unsorted"):
        yield from at_least("the number of segments", ctx.elements(2))
        for index in ctx.inputs[1].value or ():
            yield from _below(
                "a segment", max(index, 0) if isinstance(index, int) else None, ctx.scalar(2)
            )


def _strided_slice(ctx: ShapeContext) -> Found:
    begins, ends, strides = (ctx.elements(slot) for slot in (1, 2, 3))
    yield Same("numbers of bounds", len(begins), len(ends))
    yield Same("numbers of bounds", len(begins), len(strides))
    ellipsis, new_axis, indexed = slice_masks(ctx.node, len(begins))
    if ellipsis.bit_count() > 1 or ellipsis < 0:
        yield "has more than one ellipsis"
        return
    shape, axis = ctx.shape(0), 0
    if indexed > len(shape):
        yield f"indexes {indexed} axes of a tensor of rank {len(shape)}"
        return
    for entry, (begin, stride) in enumerate(zip(begins, strides, strict=False)):
        if ellipsis >> entry & 1:
            axis += len(shape) - indexed
        elif not new_axis >> entry & 1:
            size, axis = shape[axis], axis + 1
            if stride == 0:
                yield "has a stride of 0"
            elif ctx.number("shrink_axis_mask") >> entry & 1:
                yield from at_least("the stride of an index", (stride,), 1)
                yield from _below("an index", begin, size, -size if isinstance(size, int) else 0)


def _slice(ctx: ShapeContext) -> Found:
    yield from at_least("a start", ctx.elements(1))
    yield from at_least("a size", ctx.elements(2), -1)
    for size, start, taken in zip(ctx.shape(0), ctx.elements(1), ctx.elements(2), strict=True):
        if isinstance(start, int) and isinstance(taken, int):
            yield from _below("an end", start + max(taken, 0), _plus(size, 1))


def _split_sizes(ctx: ShapeContext) -> Found:
    yield Same("numbers of parts", len(ctx.elements(1)), ctx.number("num_split"))
    yield from at_least("a size", sizes := ctx.ints(1), -1)
    yield from in_rank(ctx.ints(2), len(ctx.shape(0)))
    whole = ctx.shape(0)[ctx.scalar(2)]
    if sizes.count(-1) > 1:
        yield "is asked to infer several sizes"
    elif -1 in sizes:
        yield from _below("the sum of the sizes", sum(sizes) + 1, _plus(whole, 1))
    else:
        yield Same("sizes of the whole and of its parts", whole, sum(sizes))


def _pad(ctx: ShapeContext) -> Found:
    yield Same("numbers of margins on an axis", ctx.shape(1)[1], 2)
    yield from at_least("a margin", ctx.elements(1))
    for place, margin in enumerate(ctx.elements(1) if ctx.op == "MirrorPad" else ()):
        most = _plus(ctx.shape(0)[place // 2], int(ctx.text("mode") == "SYMMETRIC"))
        yield from _below("a mirrored margin", margin, most) if margin else ()


def _one_hot(ctx: ShapeContext) -> Found:
    yield from at_least("the depth", ctx.elements(1))
    yield from _below("the axis", ctx.number("axis"), len(ctx.shape(0)) + 1, -1)


def _top_k(ctx: ShapeContext) -> Found:
    yield from at_least("k", ctx.elements(1))
    yield from _below("k", ctx.scalar(1), _plus(ctx.shape(0)[-1], 1))


def _range(ctx: ShapeContext) -> Found:
    if ctx.scalar(2) == 0:
        yield "has a step of 0"
    elif (ctx.scalar(1) - ctx.scalar(0)) * ctx.scalar(2) < 0:
        yield f"cannot go from {ctx.scalar(0)} to {ctx.scalar(1)} by {ctx.scalar(2)}"


def _reverse_sequence(ctx: ShapeContext) -> Found:
    axes = ctx.number("batch_dim"), ctx.number("seq_dim")
    if axes[0] == axes[1]:
        yield "takes one axis for both the batch and the sequence"
    for axis in axes:
        yield from _below("an axis", axis, len(ctx.shape(0)))
    yield Same("numbers of rows", ctx.shape(0)[axes[0]], ctx.shape(1)[0])


def _roll(ctx: ShapeContext) -> Found:
    yield from alike(ctx.shape(1), ctx.shape(2))
    yield from in_rank(ctx.ints(2), len(ctx.shape(0)))


def _division(ctx: ShapeContext) -> Found:
    if ctx.number("T") in dtypes.INTEGERS and product(ctx.shape(0)) != 0:
        if ctx.op == "Pow":
            yield from at_least("a whole power", ctx.elements(1))
        elif 0 in ctx.elements(1):
            yield "divides whole numbers by 0"


def _list_item(ctx: ShapeContext) -> Found:
    yield from at_least("an index", ctx.elements(1))
    if not ctx.node.attr("resize_if_index_out_of_bounds"):
        yield from _below("an index", ctx.scalar(1), ctx.inputs[0].length)


def _asserted(ctx: ShapeContext) -> Found:
    if ctx.inputs[0].value == (0,):
        yield "is given a condition that is always false"


def _sized_by(slot: int) -> Requirement:
    return lambda ctx: at_least("a size", ctx.elements(slot))


REQUIREMENTS: dict[str, Requirement] = by_op(
    {
        "Gather GatherV2 ResourceGather": _gather,
        "GatherNd TensorScatterAdd TensorScatterSub TensorScatterUpdate": _by_coordinates,
        "SparseSoftmaxCrossEntropyWithLogits": _indices,
        """SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum UnsortedSegmentMax
        UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum""": _segments,
        "StridedSlice": _strided_slice,
        "Slice": _slice,
        "SplitV": _split_sizes,
        "MirrorPad Pad PadV2": _pad,
        "OneHot": _one_hot,
        "TopKV2": _top_k,
        "Range": _range,
        "ReverseSequence": _reverse_sequence,
        "Roll": _roll,
        "Div FloorDiv FloorMod Mod Pow TruncateDiv TruncateMod": _division,
        "TensorListGetItem TensorListSetItem": _list_item,
        "Assert": _asserted,
        "Fill RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal": _sized_by(0),
        "NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5": _sized_by(2),
        "TensorListReserve Tile": _sized_by(1),
    }
)
