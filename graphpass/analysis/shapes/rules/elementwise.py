"""Ops that keep or broadcast shapes, and the arithmetic that models do on shapes."""

import operator
from collections.abc import Callable
from functools import reduce

from graphpass.analysis.shapes import dims
from graphpass.analysis.shapes.constants import LIMITS
from graphpass.analysis.shapes.dims import Dim, Dims, Symbolic
from graphpass.analysis.shapes.facts import SCALAR, Fact, best_shape, either, elements_of, valued
from graphpass.analysis.shapes.step import Rule, Step, each, like
from graphpass.schema.dtypes import BOOL

Arithmetic = Callable[[Dim, Dim], Dim]


def identity(step: Step) -> Fact:
    return step.inputs[0]


def same_shapes(step: Step) -> Fact:
    return Fact(best_shape(*(fact.shape for fact in step.inputs)))


def broadcasting(step: Step) -> Fact:
    return Fact(reduce(dims.broadcast, map(step.shape, range(len(step.inputs)))))


def cast(step: Step) -> Fact:
    source = step.inputs[0]
    if source.value is None:
        return Fact(source.shape)
    dtype = step.number("DstT")
    if dtype == BOOL:
        return valued(
            source.shape, (int(x != 0) if isinstance(x, int) else None for x in source.value)
        )
    return _typed(source.shape, source.value, dtype)


def unary(function: Callable[[Dim], Dim]) -> Rule:
    def rule(step: Step) -> Fact:
        source = step.inputs[0]
        if source.value is None:
            return Fact(source.shape)
        return _typed(source.shape, tuple(map(function, source.value)), _dtype(step))

    return rule


def binary(function: Arithmetic) -> Callable[[Step], Fact]:
    def rule(step: Step) -> Fact:
        a, b = step.inputs
        shape = dims.broadcast(step.shape(0), step.shape(1))
        if a.value is None and b.value is None:
            return Fact(shape)
        xs, ys = _spread(a, shape), _spread(b, shape)
        if xs is None or ys is None:
            return Fact(shape)
        return _typed(shape, tuple(map(function, xs, ys)), _dtype(step))

    return rule


def equality(function: Arithmetic) -> Rule:
    compare = binary(function)

    def rule(step: Step) -> Fact:
        a, b = step.shape(0), step.shape(1)
        # Without this flag, shapes that do not broadcast give a scalar instead of an error.
        if not step.flag("incompatible_shape_error") and not all(
            dims.equal(x, y) or 1 in (x, y) for x, y in zip(a[::-1], b[::-1], strict=False)
        ):
            return Fact()
        return compare(step)

    return rule


def select(step: Step) -> Fact:
    if step.op == "Select":
        shape = best_shape(step.inputs[1].shape, step.inputs[2].shape)
    else:
        shape = broadcasting(step).shape
    if shape is None or (step.inputs[1].value is None and step.inputs[2].value is None):
        return Fact(shape)
    tests, xs, ys = (_spread(fact, shape) for fact in step.inputs)
    if tests is None or xs is None or ys is None:
        return Fact(shape)
    return valued(shape, map(_choose, tests, xs, ys))


def batch_norm(step: Step) -> list[Fact]:
    x = step.inputs[0].shape
    if x is None:
        return []
    axis = 1 if step.text("data_format").startswith("NC") else len(x) - 1
    channels = dims.best(x[axis], *step.ranked(1, 1))
    # After the mean and the variance comes scratch space, whose shape varies with the kernel.
    return [Fact((*x[:axis], channels, *x[axis + 1 :])), Fact((channels,)), Fact((channels,))]


def bias_add(step: Step) -> Fact:
    x = list(step.shape(0))
    axis = 1 if step.op == "BiasAdd" and step.text("data_format") == "NCHW" else -1
    x[axis] = dims.best(x[axis], *step.ranked(1, 1))
    return Fact(tuple(x))


def cross_entropy(step: Step) -> list[Fact]:
    logits = step.ranked(0, 2)
    if step.op == "SoftmaxCrossEntropyWithLogits":
        logits = dims.broadcast(step.shape(0), step.shape(1))
    return [Fact(logits[:1]), Fact(logits)]


def _dtype(step: Step) -> int:
    return BOOL if step.op.startswith("Logical") else step.number("T")


def _typed(shape: Dims | None, value: Dims, dtype: int) -> Fact:
    """A result of this dtype, without the elements that would have wrapped around."""
    limit = LIMITS.get(dtype)
    if limit is None:
        return Fact(shape)
    return valued(shape, (x if _fits(x, limit) else None for x in value))


def _fits(x: Dim, limit: int) -> bool:
    return x is not None and -limit <= (x if isinstance(x, int) else x.factor) < limit


def _spread(fact: Fact, shape: Dims) -> Dims | None:
    """The elements after broadcasting to `shape`, where that only repeats one or none."""
    elements, target = elements_of(fact), elements_of(Fact(shape))
    if elements is None or target is None:
        return None
    if len(elements) == len(target):
        return elements
    return elements * len(target) if len(elements) == 1 else None


def _choose(test: Dim, x: Dim, y: Dim) -> Dim:
    if isinstance(test, int):
        return x if test else y
    return x if x == y else None


def _numbers(function: Callable[[int, int], int]) -> Arithmetic:
    return lambda a, b: int(function(a, b)) if isinstance(a, int) and isinstance(b, int) else None


def _at_least(a: Dim, b: Dim) -> bool:
    """Whether a >= b is proved."""
    if isinstance(a, Symbolic) and isinstance(b, int):
        return b <= 0
    difference = dims.subtract(a, b)
    return isinstance(difference, Symbolic) or (difference is not None and difference >= 0)


def _less(a: Dim, b: Dim) -> Dim:
    if _at_least(a, b):
        return 0
    return 1 if isinstance(a, int) and _at_least(b, a + 1) else None


def _equal(a: Dim, b: Dim) -> Dim:
    if dims.equal(a, b):
        return 1
    return 0 if _less(a, b) or _less(b, a) else None


def _not(x: Dim) -> Dim:
    return 1 - x if isinstance(x, int) else None


def _maximum(a: Dim, b: Dim) -> Dim:
    return a if _at_least(a, b) else b if _at_least(b, a) else None


def _minimum(a: Dim, b: Dim) -> Dim:
    return b if _at_least(a, b) else a if _at_least(b, a) else None


def _floor_divide(a: Dim, b: Dim) -> Dim:
    return a // b if isinstance(a, int) and isinstance(b, int) and b else dims.divide(a, b)


def _floor_modulo(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int) and b:
        return a % b
    return None if dims.divide(a, b) is None else 0


def _unsigned(function: Arithmetic) -> Arithmetic:
    """For ops that truncate, which is the same as rounding down while nothing is negative."""
    return lambda a, b: function(a, b) if _at_least(a, 0) and _at_least(b, 0) else None


RULES: dict[str, Rule] = {
    **each(
        """DebugGradientIdentity DebugIdentityV2 DeepCopy Enter Exit GuaranteeConst Identity
        LoopCond NextIteration PreventGradient Print RefEnter RefExit RefIdentity RefNextIteration
        Snapshot StopGradient""",
        identity,
    ),
    "TPUReplicatedInput": lambda step: reduce(either, step.inputs),
    "TPUReplicatedOutput": lambda step: [Fact(step.inputs[0].shape)] * step.outputs,
    "IdentityN": lambda step: step.inputs,
    **each("Switch RefSwitch", lambda step: [step.inputs[0]] * 2),
    **each(
        """Acos Acosh AdjustContrastv2 AdjustHue AdjustSaturation Angle Asin Asinh Atan Atanh
        BatchNormWithGlobalNormalization BesselI0 BesselI0e BesselI1 BesselI1e Bucketize Ceil
        CheckNumerics CheckNumericsV2 Cholesky ClipByValue ComplexAbs Conj Cos Cosh CrossReplicaSum
        Cumprod Cumsum CumulativeLogsumexp Dequantize Digamma Elu Erf Erfc Erfinv Exp Expm1 FFT
        FFT2D FFT3D FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
        FakeQuantWithMinMaxVarsPerChannel Floor HSVToRGB IFFT IFFT2D IFFT3D Imag InplaceAdd
        InplaceSub InplaceUpdate Inv Invert IsFinite IsInf IsNan LRN LeakyRelu Lgamma Log Log1p
        LogSoftmax MatrixBandPart MatrixInverse MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3 Ndtri
        OnesLike PopulationCount QuantizeAndDequantize QuantizeAndDequantizeV2
        QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 QuantizeV2 RGBToHSV RandomShuffle Real
        Reciprocal Relu Relu6 Reverse ReverseSequence Rint Roll Round Rsqrt Selu Sigmoid Sign Sin
        Sinh Softmax Softplus Softsign Sqrt Square Tan Tanh TensorScatterAdd TensorScatterMax
        TensorScatterMin TensorScatterSub TensorScatterUpdate TensorStridedSliceUpdate XlaAllReduce
        XlaSharding ZerosLike""",
        like(0),
    ),
    **each(
        """BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Dawsn Expint
        FresnelCos FresnelSin Spence""",
        like(0),
    ),
    **each(
        """AccumulateNV2 AddN Cross EluGrad LeakyReluGrad Relu6Grad ReluGrad SeluGrad
        SoftplusGrad""",
        same_shapes,
    ),
    **each("ApproximateEqual ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad", like(0)),
    **each(
        """Atan2 Betainc BitwiseAnd BitwiseOr BitwiseXor Complex DivNoNan Igamma Igammac LeftShift
        MulNoNan NextAfter Polygamma Pow RealDiv RightShift SquaredDifference Xdivy Xlog1py Xlogy
        Zeta""",
        broadcasting,
    ),
    "Cast": cast,
    "Abs": unary(lambda x: abs(x) if isinstance(x, int) else x),
    "Neg": unary(lambda x: dims.multiply(x, -1)),
    "LogicalNot": unary(_not),
    **each("Add AddV2", binary(dims.add)),
    "Sub": binary(dims.subtract),
    "Mul": binary(dims.multiply),
    "FloorDiv": binary(_floor_divide),
    "FloorMod": binary(_floor_modulo),
    **each("Div TruncateDiv", binary(_unsigned(_floor_divide))),
    **each("Mod TruncateMod", binary(_unsigned(_floor_modulo))),
    "Maximum": binary(_maximum),
    "Minimum": binary(_minimum),
    "Less": binary(_less),
    "Greater": binary(lambda a, b: _less(b, a)),
    "GreaterEqual": binary(lambda a, b: _not(_less(a, b))),
    "LessEqual": binary(lambda a, b: _not(_less(b, a))),
    "Equal": equality(_equal),
    "NotEqual": equality(lambda a, b: _not(_equal(a, b))),
    "LogicalAnd": binary(dims.multiply),
    "LogicalOr": binary(_numbers(operator.or_)),
    **each("Select SelectV2", select),
    **each("BiasAdd BiasAddV1", bias_add),
    **each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", batch_norm),
    **each("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", cross_entropy),
    "L2Loss": lambda step: SCALAR,
}
