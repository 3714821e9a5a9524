"""Ops that reduce, rank or transform along axes."""

from collections.abc import Callable

from graphpass.analysis.shapes.dims import Dim, Dims, product, total
from graphpass.analysis.shapes.facts import Fact, elements_of, shaped, valued
from graphpass.analysis.shapes.step import Rule, Step, Unknowable, axis_in, each

# A larger result may have wrapped around.
INT32_LIMIT = 2**31


def reduction(step: Step) -> Fact:
    shape, keep = step.shape(0), step.flag("keep_dims")
    listed = elements_of(step.inputs[1])
    if listed is None or not all(isinstance(axis, int) for axis in listed):
        if keep:
            return Fact(tuple(1 if dim == 1 else None for dim in shape))
        return Fact((None,) * (len(shape) - 1) if shape and listed == (None,) else None)
    axes = {axis_in(axis, len(shape)) for axis in step.ints(1)}
    if keep:
        return Fact(tuple(1 if axis in axes else dim for axis, dim in enumerate(shape)))
    return Fact(tuple(dim for axis, dim in enumerate(shape) if axis not in axes))


def folding(fold: Callable[[Dims], Dim]) -> Rule:
    """A reduction whose value is followed when all elements become one."""

    def rule(step: Step) -> Fact:
        shape, value = reduction(step).shape, step.inputs[0].value
        if value is None:
            return Fact(shape)
        result = fold(value)
        wraps = isinstance(result, int) and not -INT32_LIMIT <= result < INT32_LIMIT
        return valued(shape, [None if wraps else result])

    return rule


def arg_extreme(step: Step) -> Fact:
    shape, (where,) = step.shape(0), step.elements(1)
    if not isinstance(where, int):
        return Fact((None,) * (len(shape) - 1))
    axis = axis_in(where, len(shape))
    return Fact(shape[:axis] + shape[axis + 1 :])


def top_k(step: Step) -> list[Fact]:
    k = step.number("k") if step.op == "TopK" else step.size(1)
    rows = step.shape(0)[:-1]
    return [shaped(*rows, step.fresh(0, len(rows)) if k is None else k)] * 2


def real_fourier(step: Step) -> Fact:
    shape, lengths = step.shape(0), step.elements(1)
    *inner, last = lengths
    if step.op.startswith("RFFT"):
        last = last // 2 + 1 if isinstance(last, int) and last else None
    if len(lengths) > len(shape):
        raise Unknowable
    return shaped(*shape[: len(shape) - len(lengths)], *inner, last)


def _extreme(choose: Callable[[list[int]], int]) -> Callable[[Dims], Dim]:
    def fold(value: Dims) -> Dim:
        numbers = [x for x in value if isinstance(x, int)]
        if numbers and len(numbers) == len(value):
            return choose(numbers)
        return value[0] if len(set(value)) == 1 else None

    return fold


RULES: dict[str, Rule] = {
    **each("EuclideanNorm Mean ReduceJoin", reduction),
    "Prod": folding(product),
    "Sum": folding(total),
    **each("Any Max", folding(_extreme(max))),
    **each("All Min", folding(_extreme(min))),
    **each("ArgMax ArgMin", arg_extreme),
    **each("TopK TopKV2", top_k),
    "NthElement": lambda step: Fact(step.shape(0)[:-1]),
    "MatrixDeterminant": lambda step: Fact(step.shape(0)[:-2]),
    **each("IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D", real_fourier),
}
