"""The claim that two formulas are one layer norm over the last axis, as Keras 2 and 3 write it."""

from typing import NamedTuple

from graphpass.proof.constants import Constants, sizes_of
from graphpass.proof.patterns import Op, integers, match, op, operands, reshaped
from graphpass.proof.rows import Facts

_MEAN = op("Mean", "x", "axes", keep_dims=True)
_CENTRED = op("Sub", "x", _MEAN)
_SQUARES = op("Mean", op("Square", _CENTRED), "axes", keep_dims=True)
_DRIFT = op("Square", op("Mean", _CENTRED, "axes", keep_dims=True))
_VARIANCES = (
    op("Mean", op("SquaredDifference", "x", _MEAN), "axes", keep_dims=True),
    op("Maximum", op("Sub", _SQUARES, _DRIFT), "zero"),
)
_SCALES = [op("Mul", op("Rsqrt", op("AddV2", one, "epsilon")), "gamma") for one in _VARIANCES]
_FILLS = [op("Fill", op("Pack", "rows"), name) for name in ("one", "zero")]
_CHANNELS = reshaped("x", 1, "rows", "size", 1)
_BATCH_NORM = op(
    "FusedBatchNormV3", _CHANNELS, *_FILLS, "none", "none", epsilon=..., data_format="NCHW"
)
_FORMULAS = (
    op("AddV2", op("Mul", op("Reshape", _BATCH_NORM, op("Shape", "x")), "gamma"), "beta"),
    *(op("AddV2", op("Mul", _CENTRED, scale), "beta") for scale in _SCALES),
    *(op("AddV2", op("Mul", "x", s), op("Sub", "beta", op("Mul", _MEAN, s))) for s in _SCALES),
)


class LayerNorm(NamedTuple):
    """`operands` are the data, the scale and the shift."""

    formula: Op
    epsilon: float
    operands: tuple[int, ...]


def layer_norm(facts: Facts, constants: Constants, term: int) -> LayerNorm | None:
    terms = facts.trace.terms

    def number(one: int) -> float | None:
        known = constants.value(one) if one in constants else None
        return float(known.array) if known and known.array.shape == () else None

    for formula in _FORMULAS:
        if not (found := match(terms, term, formula)) or not (sizes := sizes_of(facts, found["x"])):
            continue
        if "axes" in found:
            epsilon = number(found["epsilon"])
            is_last = integers(terms, found["axes"]) in ((-1,), (len(sizes) - 1,))
        else:
            norm = operands(terms, operands(terms, operands(terms, term)[0])[0])[0]
            epsilon = terms.nodes[norm].attr("epsilon")
            is_last = bool(sizes[-1]) and facts.of(found["size"]).value == sizes[-1:]
        given = ((found[name], due) for due, name in enumerate(("zero", "one")) if name in found)
        if is_last and epsilon is not None and all(number(one) == due for one, due in given):
            return LayerNorm(formula, epsilon, (found["x"], found["gamma"], found["beta"]))
    return None
