"""Convolutions, pooling, resizing and other ops over the spatial axes of an image."""

from collections.abc import Sequence

from graphpass.analysis.shapes.dims import Dim, Dims, add, divide_up, multiply, product
from graphpass.analysis.shapes.facts import Fact, elements_of, shaped
from graphpass.analysis.shapes.step import Rule, Step, Unknowable, each, like


def convolution(step: Step) -> Fact:
    count = 3 if step.op == "Conv3D" else 2
    *window, inputs, outputs = step.ranked(1, count + 2)
    if step.op == "DepthwiseConv2dNative":
        outputs = multiply(inputs, outputs)
    strides, dilations = (_spatial(step, step.numbers(name)) for name in ("strides", "dilations"))
    shape = step.inputs[0].shape
    if shape is not None and len(shape) > count + 2:
        raise Unknowable
    batch, space, _ = step.image(0, count)
    return step.as_image(batch, _slide(step, space, window, strides, dilations), outputs)


def pooling(step: Step) -> list[Fact]:
    if step.op == "MaxPoolV2":
        window, strides = step.ints(1), step.ints(2)
    else:
        window, strides = step.numbers("ksize"), step.numbers("strides")
    batch, space, depth = step.image(0, len(window) - 2)
    # MaxPool can also pool over channels.
    if product(window) != product(_spatial(step, window)):
        raise Unknowable
    if product(strides) != product(_spatial(step, strides)):
        raise Unknowable
    space = _slide(step, space, _spatial(step, window), _spatial(step, strides), [1] * len(space))
    return [step.as_image(batch, space, depth)] * step.outputs


def dilation(step: Step) -> Fact:
    batch, space, depth = step.image(0, 2)
    strides, rates = step.numbers("strides")[1:3], step.numbers("rates")[1:3]
    return shaped(batch, *_slide(step, space, step.ranked(1, 3)[:2], strides, rates), depth)


def patches(step: Step) -> Fact:
    batch, space, depth = step.image(0, 2)
    window, strides, rates = (step.numbers(name)[1:3] for name in ("ksizes", "strides", "rates"))
    return shaped(batch, *_slide(step, space, window, strides, rates), product((depth, *window)))


def transposed_convolution(step: Step) -> Fact:
    count = 3 if "3D" in step.op else 2
    batch = step.image(2, count)[0]
    sizes = elements_of(step.inputs[0])
    if sizes is None:
        return step.as_image(batch, (None,) * count, None)
    if len(sizes) == count:
        return step.as_image(batch, sizes, None)
    # The kernel requires the wanted batch size to be that of the gradient.
    return shaped(batch if sizes[0] is None else sizes[0], *sizes[1:])


def resize(step: Step) -> Fact:
    batch, _, _, depth = step.ranked(0, 4)
    return shaped(batch, *_two_sizes(step, 1), depth)


def crop_and_resize(step: Step) -> Fact:
    return shaped(step.ranked(1, 2)[0], *_two_sizes(step, 3), step.ranked(0, 4)[3])


def bias_gradient(step: Step) -> Fact:
    return shaped(step.shape(0)[1 if step.text("data_format") == "NCHW" else -1])


def _two_sizes(step: Step, index: int) -> Dims:
    height, width = step.inputs[index].value or (None, None)
    return height, width


def _spatial(step: Step, per_axis: Sequence[int]) -> Sequence[int]:
    return per_axis[2:] if step.channels_first() else per_axis[1:-1]


def _slide(
    step: Step, space: Dims, window: Sequence[Dim], strides: Sequence[int], rates: Sequence[int]
) -> Dims:
    """How many positions a window takes along each spatial axis."""
    padding = step.text("padding")
    margins = [0] * len(space)
    if padding == "EXPLICIT":
        ends = step.numbers("explicit_paddings")
        margins = list(_spatial(step, [a + b for a, b in zip(ends[::2], ends[1::2], strict=True)]))
    positions: list[Dim] = []
    for dim, size, stride, rate, margin in zip(space, window, strides, rates, margins, strict=True):
        if padding != "SAME":
            dim = add(dim, margin - (size - 1) * rate) if isinstance(size, int) else None
        positions.append(divide_up(dim, stride))
    return tuple(positions)


RULES: dict[str, Rule] = {
    **each("Conv2D Conv3D DepthwiseConv2dNative _FusedConv2D", convolution),
    **each(
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
        transposed_convolution,
    ),
    **each(
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
        lambda step: Fact(step.sizes(1)),
    ),
    **each("AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 MaxPoolWithArgmax", pooling),
    **each("AvgPool3DGrad AvgPoolGrad", lambda step: Fact(step.sizes(0))),
    **each("MaxPool3DGrad MaxPoolGrad MaxPoolGradV2", like(0)),
    "BiasAddGrad": bias_gradient,
    "Dilation2D": dilation,
    "ExtractImagePatches": patches,
    **each(
        "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate", resize
    ),
    "CropAndResize": crop_and_resize,
}
