"""Weights that loading widens from float16 or int8 are stored data, and known by their parts."""

import math
from collections.abc import Sequence

import numpy as np

from graphpass.io.tensor_data import Array
from graphpass.ir import Node
from graphpass.proof.terms import Terms
from graphpass.schema import dtypes

WIDENED = "widened"
_LEVELS = 127


def widened(terms: Terms, node: Node, inputs: Sequence[int]) -> int | None:
    """The term of a Cast of such a tensor to float32, or of that times scales, and of that in
    another shape."""
    if node.op not in ("Cast", "Mul", "Reshape") or node.output_dtypes() != (dtypes.FLOAT32,):
        return None
    if any(one not in terms.arrays for one in inputs):
        return None
    first, shapes = terms[inputs[0]], [terms.shapes[one] or () for one in inputs]
    if node.op == "Cast" and terms.dtypes[inputs[0]] in (dtypes.FLOAT16, dtypes.INT8):
        parts: tuple[int, ...] = (*inputs,)
    elif node.op == "Mul" and first.attrs == WIDENED and len(first.inputs) == 1:
        parts = first.inputs[0], inputs[1]
        fits = len(shapes[0]) == len(shapes[1]) and terms[inputs[1]].attrs != WIDENED
        fits = fits and all(own in (1, size) for size, own in zip(*shapes, strict=True))
        if not fits or terms.dtypes[parts[0]] != dtypes.INT8:
            return None
    elif node.op == "Reshape" and first.attrs == WIDENED and len(first.inputs) == 2:
        parts, sizes = (*first.inputs, inputs[1]), tuple(terms.arrays[inputs[1]].tolist())
        if shapes[1] != (len(sizes),) or min(sizes, default=0) < 1:
            return None
        if math.prod(sizes) != math.prod(size or 0 for size in shapes[0]):
            return None
        shapes[0] = sizes
    else:
        return None
    term = terms.number("data", WIDENED, *parts)
    terms.arrays[term] = terms.arrays[parts[0]]
    terms.shapes[term], terms.dtypes[term] = shapes[0], dtypes.FLOAT32
    return term


def half_steps(levels: Array, scale: Array) -> Array:
    """How far rounding may have moved an element: nowhere, unless its channel uses all levels."""
    others = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    top, bottom = (pick(levels, others, keepdims=True, initial=0) for pick in (np.max, np.min))
    return np.where((top >= _LEVELS) | (bottom <= -_LEVELS), np.abs(scale) / 2, np.float32(0))
