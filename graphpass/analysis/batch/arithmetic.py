"""Rules for ops that compute: elementwise ops, products, windows and reductions."""

from graphpass.analysis.batch.step import (
    Outcome,
    Reduction,
    Rule,
    Step,
    Unsplittable,
    WantsWhole,
    each,
)
from graphpass.schema import dtypes

_JOINED_BY = {
    **dict.fromkeys(("Sum", "Mean"), "Add"),
    **dict.fromkeys(("Max", "Any"), "Max"),
    **dict.fromkeys(("Min", "All"), "Min"),
    "Prod": "Mul",
}
# In 16 bits, rounding each replica's partial result would change the answer.
_REDUCIBLE = frozenset({dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64, dtypes.BOOL})


def inner_axes(count: int) -> Rule:
    """The rule of an op that works on the last `count` axes of its first input."""

    def rule(step: Step) -> Outcome:
        step.takes([0])
        if step.split(0).axis >= len(step.shape(0)) - count:
            raise Unsplittable("it works along the batch axis", mixes=True)
        return step.split(0).outer

    return rule


def broadcasting(step: Step) -> Outcome:
    slots = range(len(step.inputs))
    step.takes(slots)
    first = next(slot for slot in slots if step.rows[slot])
    from_end = len(step.shape(first)) - step.split(first).axis
    return step.align({slot: len(step.shape(slot)) - from_end for slot in slots}, broadcasts=True)


def same_shapes(step: Step) -> Outcome:
    """For ops whose operands are scalars, or agree in their leading axes."""
    slots = range(len(step.inputs))
    step.takes(slots)
    axis = next(rows.axis for rows in step.rows if rows)
    return step.align({slot: axis for slot in slots if step.shape(slot)}, broadcasts=False)


def select(step: Step) -> Outcome:
    """A vector as the condition picks along the first axis, not the last."""
    if len(step.shape(0)) == 1 and step.rows[0] is None and step.split(1).axis:
        step.takes([1, 2])
        return step.align(dict.fromkeys((1, 2), step.split(1).axis), broadcasts=False)
    return same_shapes(step)


def bias_add(step: Step) -> Outcome:
    step.takes([0])
    channels = 1 if step.node.attr("data_format") == "NCHW" else len(step.shape(0)) - 1
    if step.split(0).axis == channels:
        raise Unsplittable("its bias differs from row to row", mixes=True)
    return step.split(0).outer


def batched(*slots: int, axis: int = 0) -> Rule:
    """The rule of an op that itself takes one axis of these inputs to be the batch."""

    def rule(step: Step) -> Outcome:
        step.takes(slots)
        if any(rows and rows.axis != axis for rows in step.rows):
            raise Unsplittable("it works along the batch axis", mixes=True)
        return step.align(dict.fromkeys(slots, axis), broadcasts=False)

    return rule


def batch_norm(step: Step) -> Outcome:
    if step.node.attr("is_training"):
        raise Unsplittable("it normalises by the statistics of the batch", mixes=True)
    return batched(0)(step)


def transposed_convolution(step: Step) -> Outcome:
    step.takes([2], counts=[0])
    if step.split(2).axis or step.values(0)[0] != step.extent(2):
        raise Unsplittable("the size it is given for the batch is not seen to be the batch's")
    return step.split(2).outer


def along_axes(step: Step) -> Outcome:
    """For ops that combine or move entries along the axes that their last input names."""
    step.takes([0])
    if step.split(0).axis in step.axes(len(step.inputs) - 1):
        raise Unsplittable("it works along the batch axis", mixes=True)
    return step.split(0).outer


def reduction(step: Step) -> Outcome:
    step.takes([0])
    if step.split(0).axis not in step.axes(1):
        return step.split(0).outer
    if step.node.op == "Mean" and step.node.attr("T") in dtypes.INTEGERS:
        raise Unsplittable("a mean of integers rounds, so it cannot be taken in parts", mixes=True)
    return _reduced(step, _JOINED_BY[step.node.op])._replace(axes=tuple(sorted(step.axes(1))))


def _reduced(step: Step, how: str) -> Reduction:
    types = {*step.node.output_dtypes(), dtypes.base(step.node.input_dtypes()[0])}
    if not types <= _REDUCIBLE:
        name = dtypes.name(min(types - _REDUCIBLE))
        raise Unsplittable(f"it reduces over the batch in {name}", mixes=True)
    return Reduction(how)


def matrix_product(step: Step) -> Outcome:
    node = step.node
    flips = (node.attr(f"transpose_{a}") or node.attr(f"adj_{x}") for a, x in ("ax", "by"))
    terms = [
        "..." + pair[:: -1 if flip else 1] for pair, flip in zip(("ik", "kj"), flips, strict=True)
    ]
    return _contraction(step, terms, "...ij", broadcasts=node.op != "BatchMatMul")


def einsum(step: Step) -> Outcome:
    operands, arrow, result = str(step.node.attr("equation")).replace(" ", "").partition("->")
    if not arrow:
        raise Unsplittable("its equation names no result")
    return _contraction(step, operands.split(","), result, broadcasts=True)


def _contraction(step: Step, terms: list[str], result: str, *, broadcasts: bool) -> Outcome:
    step.takes(range(len(terms)))
    labels = [_labels(term, len(step.shape(slot))) for slot, term in enumerate(terms)]
    found = {labels[slot][rows.axis] for slot, rows in enumerate(step.rows) if rows}
    if len(found) > 1:
        raise WantsWhole(1)
    label = found.pop()
    if any(names.count(label) > 1 for names in labels):
        raise Unsplittable("it takes a diagonal along the batch axis", mixes=True)
    axes = {slot: names.index(label) for slot, names in enumerate(labels) if label in names}
    unnamed = isinstance(label, int)
    outer = step.align(axes, broadcasts=broadcasts and unnamed)
    return outer if ("..." if unnamed else str(label)) in result else _reduced(step, "Add")


def _labels(term: str, rank: int) -> list[str | int]:
    """A label for each axis; those under an ellipsis are numbered from its end."""
    head, _, tail = term.partition("...")
    return [*head, *range(len(head) + len(tail) - rank, 0), *tail]


RULES: dict[str, Rule] = {
    **each(
        """Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0e BesselI1e Bitcast Bucketize Cast
        Ceil ComplexAbs Conj Cos Cosh Digamma Elu Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs
        FakeQuantWithMinMaxVars Floor Identity Imag Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma
        Log Log1p LogicalNot Ndtri Neg OnesLike PopulationCount PreventGradient Real Reciprocal Relu
        Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square
        StopGradient Tan Tanh ZerosLike""",
        inner_axes(0),
    ),
    **each(
        """BesselI0 BesselI1 BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0
        BesselY1 Dawsn Expint FresnelCos FresnelSin Spence""",
        inner_axes(0),
    ),
    **each("MatrixDiagV3 NthElement", inner_axes(1)),
    "MatrixDeterminant": inner_axes(2),
    **each(
        """FFT FakeQuantWithMinMaxVarsPerChannel HSVToRGB IFFT IRFFT LogSoftmax RFFT RGBToHSV
        Softmax TopKV2 AdjustHue AdjustSaturation""",
        inner_axes(1),
    ),
    **each(
        "Cholesky FFT2D IFFT2D IRFFT2D MatrixBandPart MatrixDiagPartV3 MatrixInverse RFFT2D",
        inner_axes(2),
    ),
    **each("AdjustContrastv2 FFT3D IFFT3D IRFFT3D RFFT3D", inner_axes(3)),
    **each(
        """Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan Equal FloorDiv
        FloorMod Greater GreaterEqual Igamma Igammac LeftShift Less LessEqual LogicalAnd LogicalOr
        Maximum Minimum Mod Mul MulNoNan NextAfter NotEqual Polygamma Pow RealDiv RightShift
        SelectV2 SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta""",
        broadcasting,
    ),
    **each(
        """AddN ApproximateEqual ClipByValue EluGrad LeakyReluGrad Relu6Grad ReluGrad RsqrtGrad
        SigmoidGrad SqrtGrad TanhGrad""",
        same_shapes,
    ),
    "Select": select,
    **each("BiasAdd BiasAddV1", bias_add),
    **each(
        """AvgPool AvgPool3D Conv Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D
        ExtractImagePatches LRN MaxPool MaxPool3D ResizeArea ResizeBicubic ResizeBilinear
        ResizeNearestNeighbor SpaceToDepth""",
        batched(0),
    ),
    **each(
        "GRUBlockCell InTopKV2 SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
        batched(0, 1),
    ),
    "LSTMBlockCell": batched(0, 1, 2),
    **each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batch_norm),
    **each(
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
        transposed_convolution,
    ),
    **each(
        "ArgMax ArgMin Cumprod Cumsum CumulativeLogsumexp EuclideanNorm ReverseV2 Roll", along_axes
    ),
    **dict.fromkeys(_JOINED_BY, reduction),
    **each("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul", matrix_product),
    "Einsum": einsum,
}
