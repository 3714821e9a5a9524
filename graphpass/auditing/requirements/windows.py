"""What the ops that slide over, cut up or resize an image require of its sizes."""

from graphpass.analysis.shapes import product
from graphpass.auditing.requirements.basics import (
    Found,
    Requirement,
    Same,
    at_least,
    by_op,
    divides,
)
from graphpass.ops import describe
from graphpass.ops.families.windows import convolution_shape
from graphpass.ops.shape_rule import ShapeContext
from graphpass.ops.symbolic.facts import Fact


def _fits(ctx: ShapeContext) -> Found:
    """A window may overhang by one step, which leaves no position, and by no more."""
    rule = describe(ctx.op).shape
    if rule is not None and ctx.text("padding") != "SAME":
        result = rule(ctx)
        shape = (result if isinstance(result, Fact) else result[0]).shape
        if any(isinstance(size, int) and size < 0 for size in shape or ()):
            yield "has a window that is larger than its image"


def _transposed(ctx: ShapeContext) -> Found:
    """The gradient has the shape that the convolution would give."""
    sizes = ctx.elements(0)
    if len(sizes) == 2:
        return
    yield Same("ranks", len(sizes), len(ctx.shape(1)))
    yield from at_least("a size", sizes)
    forward = ShapeContext(ctx.node, [Fact(sizes), ctx.inputs[1]], "", 0)
    wanted = convolution_shape(forward).shape or ()
    for axis, pair in enumerate(zip(wanted, ctx.shape(2), strict=True)):
        yield Same(f"sizes on axis {axis}", *pair)
    channels = sizes[1 if ctx.channels_first() else -1]
    yield from divides("a depth", channels, ctx.shape(1)[-2])


def _resize(ctx: ShapeContext) -> Found:
    if ctx.op == "CropAndResize":
        yield Same("numbers of coordinates", ctx.ranked(1, 2)[1], 4)
    yield Same("numbers of sizes", len(ctx.elements(-1)), 2)
    yield from at_least("a size", ctx.elements(-1), 1)


def _blocks(ctx: ShapeContext) -> Found:
    _, space, depth = ctx.image(0, 2)
    block = ctx.number("block_size")
    if ctx.op == "DepthToSpace":
        yield from divides("a depth", depth, block * block)
    for size in space if ctx.op == "SpaceToDepth" else ():
        yield from divides("a size", size, block)


def _batch_blocks(ctx: ShapeContext) -> Found:
    blocks, margins, shape = ctx.ints(1), ctx.elements(2), ctx.shape(0)
    yield from at_least("a block", blocks, 1)
    yield from at_least("a margin", margins)
    yield Same("numbers of margins", len(margins), 2 * len(blocks))
    if len(shape) <= len(blocks):
        yield f"has {len(blocks)} blocks for a tensor of rank {len(shape)}"
    if ctx.op == "BatchToSpaceND":
        yield from divides("a batch", shape[0], product(blocks))
    for axis, (size, block) in enumerate(zip(shape[1:], blocks, strict=False)):
        added = sum(ctx.ints(2)[2 * axis : 2 * axis + 2])
        if isinstance(size, int) and ctx.op == "SpaceToBatchND":
            yield from divides("a padded size", size + added, block)
        elif isinstance(size, int):
            yield from at_least("a cropped size", (size * block - added,))


def _colour(ctx: ShapeContext) -> Found:
    yield Same("channels", ctx.shape(0)[-1], 3)


REQUIREMENTS: dict[str, Requirement] = by_op(
    {
        """AvgPool AvgPool3D Conv2D Conv3D DepthwiseConv2dNative Dilation2D ExtractImagePatches
        MaxPool MaxPool3D""": _fits,
        "Conv2DBackpropInput Conv3DBackpropInputV2": _transposed,
        "CropAndResize ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor": _resize,
        "DepthToSpace SpaceToDepth": _blocks,
        "BatchToSpaceND SpaceToBatchND": _batch_blocks,
        "AdjustHue AdjustSaturation HSVToRGB RGBToHSV": _colour,
    }
)
