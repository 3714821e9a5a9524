"""What ops require of their operands' shapes. A shape rule assumes that these hold."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple, TypeAlias

from graphpass.analysis.flow import Frame
from graphpass.analysis.frame_shapes import FrameShapes
from graphpass.analysis.shapes import Dim, Dims, Symbolic, product
from graphpass.analysis.shapes.sweep import GIVING_UP
from graphpass.auditing.reach import Reach
from graphpass.ir import Node
from graphpass.ops import Trait, describe, has
from graphpass.ops.shape_rule import ShapeContext


class Same(NamedTuple):
    """Two sizes that must be equal, or with `broadcasts` of which one may be 1 instead."""

    what: str
    first: Dim
    second: Dim
    broadcasts: bool = False


# A text is a requirement that is seen to fail. A rule may give up as a shape rule does.
Found: TypeAlias = Iterator[Same | str]


def unmet(reach: Reach, shapes: FrameShapes) -> Iterator[tuple[Frame, Node, Same | str]]:
    """Each requirement that fails, or that sets an open size against a number."""
    facts = cache(shapes.of)
    for frame, node in reach.runs(lambda op: op in _RANKS or _rule(op) is not None):
        if len(node.inputs) == 1 and _rule(node.op) is _broadcast:
            continue
        known, rule = facts(frame), _rule(node.op)
        ctx = ShapeContext(node, [known[ref] for ref in node.inputs], "", 0)
        try:
            for found in chain(_operand_ranks(ctx), rule(ctx) if rule else ()):
                if isinstance(found, str) or _is_telling(found.first, found.second):
                    yield frame, node, found
        except GIVING_UP:
            continue


def _is_telling(*sizes: Dim) -> bool:
    return sizes[0] != sizes[1] and None not in sizes and any(isinstance(n, int) for n in sizes)


@cache
def _rule(op: str) -> Callable[[ShapeContext], Found] | None:
    if op in _BY_OP:
        return _BY_OP[op]
    if has(op, Trait.ELEMENTWISE) and op not in ("Select", "ClipByValue"):
        return _broadcast
    return _ranked if describe(op).rank else None


def _alike(first: Dims, second: Dims, skipped: int | None = None) -> Found:
    yield Same("ranks", len(first), len(second))
    for axis, pair in enumerate(zip(first, second, strict=False)):
        if axis != skipped and len(first) == len(second):
            yield Same(f"sizes on axis {axis}", *pair)


def _axes(axes: tuple[int, ...], rank: int) -> Found:
    yield from (
        f"has no axis {a} in a tensor of rank {rank}" for a in axes if not -rank <= a < rank
    )


def _known(ctx: ShapeContext, count: int | None = None) -> list[Dims]:
    return [fact.shape for fact in ctx.inputs[:count] if fact.shape is not None]


def _operand_ranks(ctx: ShapeContext) -> Found:
    for fact, rank in zip(ctx.inputs, _RANKS.get(ctx.op, ()), strict=False):
        if fact.shape is not None and rank is not None and len(fact.shape) != rank:
            yield Same("ranks", len(fact.shape), rank)


def _ranked(ctx: ShapeContext) -> Found:
    yield Same("ranks", len(ctx.shape(0)), describe(ctx.op).rank)


def _broadcast(ctx: ShapeContext) -> Found:
    if len(ctx.inputs) == 2 and ctx.node.attr("incompatible_shape_error", True):
        yield from _broadcasting(ctx.shape(0), ctx.shape(1))


def _broadcasting(first: Dims, second: Dims) -> Found:
    for pair in zip(reversed(first), reversed(second), strict=False) if first != second else ():
        if 1 not in pair:
            yield Same("sizes that broadcast", *pair, broadcasts=True)


def _all_alike(ctx: ShapeContext) -> Found:
    first, *others = _known(ctx)
    for other in others:
        yield from _alike(first, other)


def _concat(ctx: ShapeContext) -> Found:
    # Old graphs join scalars, and a kernel skips what has no elements.
    first, *others = (shape for shape in _known(ctx, -1) if shape and 0 not in shape)
    yield from _axes((axis := ctx.scalar(-1),), len(first))
    for other in others:
        yield from _alike(first, other, axis % len(first))


def _matmul(ctx: ShapeContext) -> Found:
    for shape in _known(ctx):
        if len(shape) < 2 or (ctx.op == "MatMul" and len(shape) > 2):
            yield Same("ranks", len(shape), 2)
    left, right = ctx.shape(0), ctx.shape(1)
    names = ("transpose_a", "transpose_b") if ctx.op == "MatMul" else ("adj_x", "adj_y")
    turned = [ctx.flag(name) for name in names]
    yield Same("inner sizes", left[-1 - turned[0]], right[-2 + turned[1]])
    yield from _broadcasting(left[:-2], right[:-2])


def _per_channel(ctx: ShapeContext) -> Found:
    if ctx.channels_first() and len(ctx.shape(0)) < 3:
        yield "takes channels first only in a tensor of rank 3 or more"
    given = 3 if ctx.node.attr("is_training") else None
    for fact in ctx.inputs[1:given]:
        if fact.shape is not None:
            yield Same("ranks", len(fact.shape), 1)
            yield Same("channels", ctx.shape(0)[1 if ctx.channels_first() else -1], fact.shape[0])


def _convolution(ctx: ShapeContext) -> Found:
    rank = 5 if ctx.op == "Conv3D" else 4
    yield from (Same("ranks", len(shape), rank) for shape in _known(ctx))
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
    yield from _axes(ctx.ints(1), len(order))


def _squeeze(ctx: ShapeContext) -> Found:
    shape, axes = ctx.shape(0), ctx.numbers("squeeze_dims")
    yield from _axes(axes, len(shape))
    yield from (Same("sizes", shape[axis], 1) for axis in axes)


def _unpack(ctx: ShapeContext) -> Found:
    yield from _axes((ctx.number("axis"),), len(ctx.shape(0)))
    yield Same("numbers of parts", ctx.shape(0)[ctx.number("axis")], ctx.number("num"))


def _split(ctx: ShapeContext) -> Found:
    yield from _axes(ctx.ints(0), len(ctx.shape(1)))
    size, parts = ctx.shape(1)[ctx.scalar(0)], ctx.number("num_split")
    if isinstance(size, int) and size % parts:
        yield f"cannot cut a size of {size} into {parts} parts"


def _reduction(ctx: ShapeContext) -> Found:
    axes, rank = ctx.ints(1), len(ctx.shape(0))
    yield from _axes(axes, rank)
    if len({axis % rank for axis in axes}) < len(axes):
        yield f"gets the axes {list(axes)}, of which one is there twice"


def _one_per_axis(ctx: ShapeContext) -> Found:
    for fact in ctx.inputs[1 : 3 if ctx.op == "Slice" else 2]:
        if fact.shape and ctx.shape(0):
            yield Same("ranks", fact.shape[0], len(ctx.shape(0)))


def _update(ctx: ShapeContext) -> Found:
    held = ctx.held(0).shape if ctx.op.endswith("VariableOp") else ctx.shape(0)
    if held is not None and ctx.node.attr("validate_shape", True):
        yield from _alike(held, ctx.shape(1))


def _scalar_test(ctx: ShapeContext) -> Found:
    yield Same("numbers of elements in a condition", product(ctx.shape(-(ctx.op != "Assert"))), 1)


_RANKS: dict[str, tuple[int | None, ...]] = {
    op: ranks
    for ops, ranks in {
        "AvgPool DepthToSpace LRN MaxPool SpaceToDepth": (4,),
        "BatchToSpaceND SpaceToBatchND": (None, 1, 2),
        "MirrorPad Pad PadV2": (None, 2),
        "OneHot": (None, 0, 0, 0),
        "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor": (4, 1),
        "StridedSlice": (None, 1, 1, 1),
        "RestoreV2 Slice": (None, 1, 1),
        "Tile Transpose": (None, 1),
        "TopKV2": (None, 0),
    }.items()
    for op in ops.split()
}
_BY_OP: dict[str, Callable[[ShapeContext], Found]] = {
    op: rule
    for ops, rule in {
        "AddN Pack": _all_alike,
        "ConcatV2": _concat,
        "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3": _matmul,
        "BiasAdd FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": _per_channel,
        "Conv2D Conv3D DepthwiseConv2dNative": _convolution,
        "Reshape": _reshape,
        "Transpose": _transpose,
        "Squeeze": _squeeze,
        "Unpack": _unpack,
        "Split": _split,
        "All Any ArgMax ArgMin Max Mean Min Prod Sum": _reduction,
        "ExpandDims": lambda ctx: _axes(ctx.ints(1), len(ctx.shape(0)) + 1),
        "EnsureShape": lambda ctx: _alike(ctx.shape(0), ctx.declared("shape") or ctx.shape(0)),
        "MirrorPad Pad PadV2 Slice Tile": _one_per_axis,
        "Assign AssignAdd AssignSub AssignAddVariableOp AssignSubVariableOp": _update,
        "Assert LoopCond RefSwitch Switch": _scalar_test,
    }.items()
    for op in ops.split()
}
