"""The values of attributes that an op's definition allows, and its kernel refuses on any device."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from graphpass.auditing.requirements.basics import by_op
from graphpass.ir import Node
from graphpass.ops import Trait, has
from graphpass.schema import dtypes

# Quoted text, a backreference, another escape, a class, a look-around, and a bracket.
_REGEX_PARTS = re.compile(
    r"\\Q.*?(?:\\E|$)|(?P<back>\\[1-9](?![0-7]))|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]"
    r"|(?P<look>\(\?<?[=!])|(?P<bracket>[()\[])|(?P<end>\\$)",
    re.DOTALL,
)


def container_faults(node: Node) -> Iterator[str]:
    """As ContainerInfo::Init in tensorflow/core/framework/resource_mgr.cc."""
    if not re.fullmatch(r"|[A-Za-z0-9.][A-Za-z0-9_./-]*", node.attr("container")):
        yield "container has a character that it may not have"


def _window(node: Node) -> Iterator[str]:
    rank = 5 if "3D" in node.op else 4
    channels = 1 if str(node.attr("data_format")).startswith("NC") else rank - 1
    for name in ("strides", "ksize", "ksizes", "dilations", "rates"):
        if not isinstance(sizes := node.attr(name), tuple):
            continue
        if len(sizes) != rank:
            yield f"{name} has {len(sizes)} numbers, and needs {rank}"
        elif min(sizes) < 1:
            yield f"{name} has a number below 1"
        elif (sizes[0], sizes[channels]) != (1, 1) and not has(node.op, Trait.CHANNELS_LAST_ON_CPU):
            yield f"{name} must be 1 for the batch and the channels"
    margins = node.attr("explicit_paddings") or ()
    if len(margins) != (2 * rank if node.attr("padding") == "EXPLICIT" else 0):
        yield f"explicit_paddings has {len(margins)} numbers, which does not suit the padding"
    elif margins and (min(margins) < 0 or any((*margins[:2], *margins[2 * channels :][:2]))):
        yield "explicit_paddings is negative, or pads the batch or the channels"


def _resize(node: Node) -> Iterator[str]:
    if node.attr("align_corners") and node.attr("half_pixel_centers"):
        yield "align_corners and half_pixel_centers exclude each other"


def _einsum(node: Node) -> Iterator[str]:
    equation = node.attr("equation")
    given, *results = equation.split("->")
    terms = [*given.split(","), *results]
    if len(results) != 1 or any("." in term.replace("...", "", 1) for term in terms):
        yield f"the equation {equation} is malformed"
    elif len(terms) != len(node.inputs) + 1 or len(node.inputs) > 2:
        yield f"the equation {equation} is not one for {len(node.inputs)} operands"
    elif not set(results[0]) - {"."} <= set(given) - {","}:
        yield f"the equation {equation} has a letter in its result alone"


def _regex(node: Node) -> Iterator[str]:
    """TensorFlow's patterns are RE2's, which lack some of what Python's have."""
    depth = 0
    for part in _REGEX_PARTS.finditer(node.attr("pattern")):
        depth += {"(": 1, ")": -1}.get(part[0], 0)
        if part["back"] or part["look"]:
            yield f"the pattern has {part[0]}, which RE2 does not support"
            return
        if part["end"] or part[0] == "[" or depth < 0:
            depth = -1
            break
    if depth:
        yield "the pattern has a bracket or an escape that is not closed"


def _as_string(node: Node) -> Iterator[str]:
    is_real = node.attr("T") in (*dtypes.FLOATS, dtypes.COMPLEX64, dtypes.COMPLEX128)
    styles = node.attr("scientific"), node.attr("shortest")
    if not is_real and (any(styles) or node.attr("precision") >= 0):
        yield "precision, scientific and shortest are for floats only"
    if all(styles):
        yield "scientific and shortest exclude each other"
    if node.attr("fill") not in ("", " ", "+", "-", "0", "#"):
        yield "fill is none of the characters that it may be"


def _format(node: Node) -> Iterator[str]:
    mark = node.attr("placeholder")
    if mark and (count := node.attr("template").count(mark)) != len(node.inputs):
        yield f"the template has {count} places for {len(node.inputs)} tensors"


def _fake_quant(node: Node) -> Iterator[str]:
    yield from _within("num_bits", *range(2, 17))(node)
    if node.op.endswith("Args") and not node.attr("min") < node.attr("max"):
        yield "min is not below max"


def _buckets(node: Node) -> Iterator[str]:
    if any(low > high for low, high in pairwise(node.attr("boundaries"))):
        yield "the boundaries are not sorted"


def _hash_key(node: Node) -> Iterator[str]:
    if len(node.attr("key")) != 2:
        yield "key does not have 2 numbers"


def _radius(node: Node) -> Iterator[str]:
    if node.attr("depth_radius") < 0:
        yield "depth_radius is negative"


def _within(name: str, *allowed: object) -> Callable[[Node], Iterator[str]]:
    def faults(node: Node) -> Iterator[str]:
        if node.attr(name) not in allowed:
            yield f"{name} cannot be {node.attr(name)}"

    return faults


LIMITS: dict[str, Callable[[Node], Iterator[str]]] = by_op(
    {
        """AvgPool AvgPool3D Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 Dilation2D
        DepthwiseConv2dNative ExtractImagePatches MaxPool MaxPool3D""": _window,
        "ResizeBicubic ResizeBilinear ResizeNearestNeighbor": _resize,
        "Einsum": _einsum,
        "StaticRegexFullMatch StaticRegexReplace": _regex,
        "AsString": _as_string,
        "StringFormat": _format,
        """FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
        FakeQuantWithMinMaxVarsPerChannel""": _fake_quant,
        "Bucketize": _buckets,
        "StringToHashBucketStrong": _hash_key,
        "StringLower StringUpper": _within("encoding", "", "utf-8"),
        "LRN": _radius,
        "DecodeImage DecodeJpeg DecodePng": _within("channels", 0, 1, 3, 4),
    }
)
