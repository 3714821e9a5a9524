"""Convolutions, pooling, resizing and other ops over the spatial axes of an image."""

from collections.abc import Sequence

from graphpass.analysis.shapes.dims import Dim, Dims, add, divide_up, multiply, product
from graphpass.analysis.shapes.facts import Fact, elements_of, shaped
from graphpass.analysis.shapes.site import Rule, Site, Unknowable, each, like


def convolution(site: Site) -> Fact:
    count = 3 if site.op == "Conv3D" else 2
    *window, inputs, outputs = site.ranked(1, count + 2)
    if site.op == "DepthwiseConv2dNative":
        outputs = multiply(inputs, outputs)
    strides, dilations = (_spatial(site, site.numbers(name)) for name in ("strides", "dilations"))
    shape = site.inputs[0].shape
    if shape is not None and len(shape) > count + 2:
        raise Unknowable
    batch, space, _ = site.image(0, count)
    return site.as_image(batch, _slide(site, space, window, strides, dilations), outputs)


def pooling(site: Site) -> list[Fact]:
    if site.op == "MaxPoolV2":
        window, strides = site.ints(1), site.ints(2)
    else:
        window, strides = site.numbers("ksize"), site.numbers("strides")
    batch, space, depth = site.image(0, len(window) - 2)
    # MaxPool can also pool over channels.
    if product(window) != product(_spatial(site, window)):
        raise Unknowable
    if product(strides) != product(_spatial(site, strides)):
        raise Unknowable
    space = _slide(site, space, _spatial(site, window), _spatial(site, strides), [1] * len(space))
    return [site.as_image(batch, space, depth)] * site.outputs


def dilation(site: Site) -> Fact:
    batch, space, depth = site.image(0, 2)
    strides, rates = site.numbers("strides")[1:3], site.numbers("rates")[1:3]
    return shaped(batch, *_slide(site, space, site.ranked(1, 3)[:2], strides, rates), depth)


def patches(site: Site) -> Fact:
    batch, space, depth = site.image(0, 2)
    window, strides, rates = (site.numbers(name)[1:3] for name in ("ksizes", "strides", "rates"))
    return shaped(batch, *_slide(site, space, window, strides, rates), product((depth, *window)))


def transposed_convolution(site: Site) -> Fact:
    count = 3 if "3D" in site.op else 2
    batch = site.image(2, count)[0]
    sizes = elements_of(site.inputs[0])
    if sizes is None:
        return site.as_image(batch, (None,) * count, None)
    if len(sizes) == count:
        return site.as_image(batch, sizes, None)
    # The kernel requires the wanted batch size to be that of the gradient.
    return shaped(batch if sizes[0] is None else sizes[0], *sizes[1:])


def resize(site: Site) -> Fact:
    batch, _, _, depth = site.ranked(0, 4)
    return shaped(batch, *_two_sizes(site, 1), depth)


def crop_and_resize(site: Site) -> Fact:
    return shaped(site.ranked(1, 2)[0], *_two_sizes(site, 3), site.ranked(0, 4)[3])


def bias_gradient(site: Site) -> Fact:
    return shaped(site.shape(0)[1 if site.text("data_format") == "NCHW" else -1])


def _two_sizes(site: Site, index: int) -> Dims:
    height, width = site.inputs[index].value or (None, None)
    return height, width


def _spatial(site: Site, per_axis: Sequence[int]) -> Sequence[int]:
    return per_axis[2:] if site.channels_first() else per_axis[1:-1]


def _slide(
    site: Site, space: Dims, window: Sequence[Dim], strides: Sequence[int], rates: Sequence[int]
) -> Dims:
    """How many positions a window takes along each spatial axis."""
    padding = site.text("padding")
    margins = [0] * len(space)
    if padding == "EXPLICIT":
        ends = site.numbers("explicit_paddings")
        margins = list(_spatial(site, [a + b for a, b in zip(ends[::2], ends[1::2], strict=True)]))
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
        lambda site: Fact(site.sizes(1)),
    ),
    **each("AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 MaxPoolWithArgmax", pooling),
    **each("AvgPool3DGrad AvgPoolGrad", lambda site: Fact(site.sizes(0))),
    **each("MaxPool3DGrad MaxPoolGrad MaxPoolGradV2", like(0)),
    "BiasAddGrad": bias_gradient,
    "Dilation2D": dilation,
    "ExtractImagePatches": patches,
    **each(
        "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate", resize
    ),
    "CropAndResize": crop_and_resize,
}
