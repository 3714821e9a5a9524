"""The ranks and sizes that the operands of common ops must share."""

import math

from graphpass.analysis.shapes import Dim, Symbolic, product
from graphpass.auditing.requirements.basics import (
    Found,
    Requirement,
    Same,
    alike,
    at_least,
    broadcasting,
    by_op,
    in_rank,
    known,
    least_rank,
)
from graphpass.ops import describe
from graphpass.ops.shape_rule import ShapeContext
from graphpass.schema import dtypes


def operand_ranks(ctx: ShapeContext) -> Found:
    for fact, rank in zip(ctx.inputs, RANKS.get(ctx.op, ()), strict=False):
        if fact.shape is not None and rank is not None and len(fact.shape) != rank:
            yield Same("ranks", len(fact.shape), rank)


def ranked(ctx: ShapeContext) -> Found:
    yield Same("ranks", len(ctx.shape(0)), describe(ctx.op).rank)


def broadcast(ctx: ShapeContext) -> Found:
    if len(ctx.inputs) == 2 and ctx.node.attr("incompatible_shape_error", True):
        yield from broadcasting(ctx.shape(0), ctx.shape(1))


def _all_alike(ctx: ShapeContext) -> Found:
    first, *others = known(ctx)
    for other in others:
        yield from alike(first, other)


def _concat(ctx: ShapeContext) -> Found:
    # Old graphs join scalars, and a kernel skips what has no elements.
    first, *others = (shape for shape in known(ctx, -1) if shape and 0 not in shape)
    yield from in_rank((axis := ctx.scalar(-1),), len(first))
    for other in others:
        yield from alike(first, other, axis % len(first))


def _matmul(ctx: ShapeContext) -> Found:
    for shape in known(ctx):
        if len(shape) < 2 or (ctx.op == "MatMul" and len(shape) > 2):
            yield Same("ranks", len(shape), 2)
    left, right = ctx.shape(0), ctx.shape(1)
    names = ("transpose_a", "transpose_b") if ctx.op == "MatMul" else ("adj_x", "adj_y")
    turned = [ctx.flag(name) for name in names]
    yield Same("inner sizes", left[-1 - turned[0]], right[-2 + turned[1]])
    yield from broadcasting(left[:-2], right[:-2])


def _per_channel(ctx: ShapeContext) -> Found:
    if ctx.channels_first() and len(ctx.shape(0)) < 3:
        yield "takes channels first only in a tensor of rank 3 or more"
    if ctx.op != "BiasAdd":
        yield Same("ranks", len(ctx.shape(0)), len(ctx.text("data_format")))
    given = 3 if ctx.node.attr("is_training") else None
    for fact in ctx.inputs[1:given]:
        if fact.shape is not None:
            yield Same("ranks", len(fact.shape), 1)
            yield Same("channels", ctx.shape(0)[1 if ctx.channels_first() else -1], fact.shape[0])


def _convolution(ctx: ShapeContext) -> Found:
    rank = 5 if ctx.op == "Conv3D" else 4
    yield from (Same("ranks", len(shape), rank) for shape in known(ctx))
    depth, wanted = ctx.shape(0)[1 if ctx.channels_first() else -1], ctx.shape(1)[-2]
    if ctx.op == "DepthwiseConv2dNative":
        yield Same("channels", depth, wanted)
    elif isinstance(depth, int) and isinstance(wanted, int) and depth % wanted:
        yield f"gets {depth} channels for a filter of depth {wanted}"
    elif isinstance(depth, int) and isinstance(wanted, int):
        filters, groups = ctx.shape(1)[-1], depth // wanted
        if isinstance(filters, int) and filters % groups:
            yield f"cannot share {filters} filters among {groups} groups"


def _reshape(ctx: ShapeContext) -> Found:
    count, sizes = product(ctx.shape(0)), ctx.elements(1)
    yield from at_least("a size", sizes, -1)
    if -1 not in sizes:
        wanted = product(sizes)
        if isinstance(count, Symbolic) and isinstance(wanted, Symbolic):
            if count.symbols == wanted.symbols:
                yield Same("numbers of elements in a row", count.factor, wanted.factor)
        else:
            yield Same("numbers of elements", count, wanted)
    elif sizes.count(-1) > 1:
        yield "is asked to infer several sizes"
    elif isinstance(count, int) and count % (part := math.prod(ctx.ints(1))):
        yield f"cannot cut {count} elements into parts of {-part}"


def _transpose(ctx: ShapeContext) -> Found:
    order = ctx.elements(1)
    yield Same("ranks", len(ctx.shape(0)), len(order))
    if len({axis % len(order) for axis in ctx.ints(1)}) < len(order):
        yield f"gets {list(order)}, which is no permutation"
    yield from in_rank(ctx.ints(1), len(order))


def _squeeze(ctx: ShapeContext) -> Found:
    shape, axes = ctx.shape(0), ctx.numbers("squeeze_dims")
    yield from in_rank(axes, len(shape))
    yield from (Same("sizes", shape[axis], 1) for axis in axes)


def _unpack(ctx: ShapeContext) -> Found:
    yield from in_rank((ctx.number("axis"),), len(ctx.shape(0)))
    yield Same("numbers of parts", ctx.shape(0)[ctx.number("axis")], ctx.number("num"))


def _split(ctx: ShapeContext) -> Found:
    yield from in_rank(ctx.ints(0), len(ctx.shape(1)))
    size, parts = ctx.shape(1)[ctx.scalar(0)], ctx.number("num_split")
    if isinstance(size, int) and size % parts:
        yield f"cannot cut a size of {size} into {parts} parts"


def _reduction(ctx: ShapeContext) -> Found:
    axes, rank = ctx.ints(1), len(ctx.shape(0))
    if ctx.op.startswith("Arg"):
        yield Same("numbers of axes", len(axes), 1)
    yield from in_rank(axes, rank)
    if len({axis % rank for axis in axes}) < len(axes):
        yield f"gets the axes {list(axes)}, of which one is there twice"


def _one_per_axis(ctx: ShapeContext) -> Found:
    for fact in ctx.inputs[1 : 3 if ctx.op == "Slice" else 2]:
        if fact.shape and ctx.shape(0):
            yield Same("ranks", fact.shape[0], len(ctx.shape(0)))


def _update(ctx: ShapeContext) -> Found:
    held = ctx.held(0).shape if ctx.op.endswith("VariableOp") else ctx.shape(0)
    if held is not None and ctx.node.attr("validate_shape", True):
        yield from alike(held, ctx.shape(1))


def _scalar_test(ctx: ShapeContext) -> Found:
    yield Same("numbers of elements in a condition", product(ctx.shape(-(ctx.op != "Assert"))), 1)


def _select(ctx: ShapeContext) -> Found:
    if ctx.op == "SelectV2":
        shapes = known(ctx)
        for first, second in zip(shapes, [*shapes[1:], *shapes[:1]], strict=True):
            yield from broadcasting(first, second)
        return
    yield from alike(ctx.shape(1), ctx.shape(2))
    if test := ctx.shape(0):
        yield from alike(test, ctx.shape(1)[: 1 if len(test) == 1 else None])


def _clip(ctx: ShapeContext) -> Found:
    for bound in filter(None, (fact.shape for fact in ctx.inputs[1:])):
        yield from alike(ctx.shape(0), bound)


def _stack(ctx: ShapeContext) -> Found:
    yield from _all_alike(ctx)
    yield from in_rank((ctx.number("axis"),), len(known(ctx)[0]) + 1)


def _broadcast_to(ctx: ShapeContext) -> Found:
    wanted = ctx.elements(1)
    yield from at_least("a size", wanted)
    if len(ctx.shape(0)) > len(wanted):
        yield f"cannot give a tensor of rank {len(ctx.shape(0))} the rank {len(wanted)}"
    for have, want in zip(ctx.shape(0)[::-1], wanted[::-1], strict=False):
        if isinstance(have, int) and have != 1:
            yield Same("sizes", have, want)


def _einsum(ctx: ShapeContext) -> Found:
    sizes: dict[str, Dim] = {}
    terms = ctx.text("equation").partition("->")[0].split(",")
    for term, fact in zip(terms, ctx.inputs, strict=True):
        start, dots, end = term.partition("...")
        if (shape := fact.shape) is None:
            continue
        if len(start + end) > len(shape) or (not dots and len(start) != len(shape)):
            yield f"has the term {term} for a tensor of rank {len(shape)}"
            continue
        for letter, size in (
            *zip(start, shape, strict=False),
            *zip(end[::-1], shape[::-1], strict=False),
        ):
            yield Same(f"sizes for {letter}", sizes.setdefault(letter, size), size)


def _square(ctx: ShapeContext) -> Found:
    yield from least_rank(2)(ctx)
    yield Same("rows and columns", ctx.shape(0)[-2], ctx.shape(0)[-1])


def _bitcast(ctx: ShapeContext) -> Found:
    if (parts := dtypes.size(ctx.number("type")) // dtypes.size(ctx.number("T"))) > 1:
        yield from least_rank(1)(ctx)
        yield Same("last sizes", ctx.shape(0)[-1], parts)


def _cross_entropy(ctx: ShapeContext) -> Found:
    if ctx.op.startswith("Sparse"):
        yield Same("numbers of rows", ctx.shape(0)[0], ctx.shape(1)[0])
    else:
        yield from broadcasting(ctx.shape(0), ctx.shape(1))


def _table_entries(ctx: ShapeContext) -> Found:
    value = ctx.held(0).shape
    if ctx.op.startswith("LookupTableFind"):
        if value is not None and ctx.shape(2) != value:
            yield from alike(ctx.shape(2), ctx.shape(1) + value if ctx.shape(2) else value)
    elif value is not None and "Import" not in ctx.op:
        yield from alike(ctx.shape(2), ctx.shape(1) + value)
    else:
        yield Same("numbers of keys and values", ctx.shape(1)[0], ctx.shape(2)[0])


RANKS: dict[str, tuple[int | None, ...]] = by_op(
    {
        "AvgPool DepthToSpace ExtractImagePatches LRN MaxPool SpaceToDepth": (4,),
        "AvgPool3D MaxPool3D": (5,),
        "BatchToSpaceND SpaceToBatchND": (None, 1, 2),
        "Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput": (1, 4, 4),
        "CropAndResize": (4, 2, 1, 1),
        "Cumprod Cumsum NthElement TopKV2": (None, 0),
        "Dilation2D": (4, 3),
        "Fill": (None, 0),
        "FakeQuantWithMinMaxVars MatrixBandPart": (None, 0, 0),
        "GatherV2": (None, None, 0),
        "InitializeTableV2": (None, 1, 1),
        "InitializeTableFromTextFileV2": (None, 0),
        "InTopKV2": (2, 1, 0),
        "InvertPermutation Unique": (1,),
        "LowerBound UpperBound": (2, 2),
        "MirrorPad Pad": (None, 2),
        "PadV2": (None, 2, 0),
        "NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5": (2, 1, 0, 0, 0),
        "OneHot": (None, 0, 0, 0),
        "Range": (0, 0, 0),
        "RegexReplace": (None, 0, 0),
        "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor": (4, 1),
        "SparseSoftmaxCrossEntropyWithLogits": (2, 1),
        "StridedSlice": (None, 1, 1, 1),
        "StringSplit StringSplitV2": (1, 0),
        "RestoreV2 Slice": (None, 1, 1),
        "ReverseSequence ReverseV2 SegmentMax SegmentMean SegmentSum Tile Transpose": (None, 1),
    }
)
REQUIREMENTS: dict[str, Requirement] = by_op(
    {
        "AddN": _all_alike,
        "Pack": _stack,
        "ConcatV2": _concat,
        "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3": _matmul,
        "Einsum": _einsum,
        "BiasAdd FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": _per_channel,
        "Conv2D Conv3D DepthwiseConv2dNative": _convolution,
        "Reshape": _reshape,
        "Transpose": _transpose,
        "Squeeze": _squeeze,
        "Unpack": _unpack,
        "Split": _split,
        "All Any ArgMax ArgMin Cumprod Cumsum Max Mean Min Prod ReverseV2 Sum": _reduction,
        "ExpandDims": lambda ctx: in_rank(ctx.ints(1), len(ctx.shape(0)) + 1),
        "EnsureShape": lambda ctx: alike(ctx.shape(0), ctx.declared("shape") or ctx.shape(0)),
        "MirrorPad Pad PadV2 Slice Tile": _one_per_axis,
        "Assign AssignAdd AssignSub AssignAddVariableOp AssignSubVariableOp": _update,
        "Assert LoopCond RefSwitch Switch": _scalar_test,
        "Select SelectV2": _select,
        "ClipByValue": _clip,
        "BroadcastTo": _broadcast_to,
        "Bitcast": _bitcast,
        "Cholesky MatrixDeterminant MatrixInverse MatrixSolve": _square,
        "LogSoftmax Softmax TopKV2": least_rank(1),
        "MatrixBandPart": least_rank(2),
        "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
        """InitializeTableV2 LookupTableFindV2 LookupTableImportV2
        LookupTableInsertV2""": _table_entries,
    }
)
