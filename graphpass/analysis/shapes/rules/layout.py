"""Ops that read a shape, or give the same elements another one."""

from graphpass.analysis.shapes.dims import (
    Dim,
    Dims,
    add,
    as_size,
    best,
    broadcast,
    divide,
    multiply,
    product,
    subtract,
    total,
)
from graphpass.analysis.shapes.facts import Fact, best_shape, elements_of, shaped, valued, vector
from graphpass.analysis.shapes.step import Rule, Step, Unknowable, axis_in, each
from graphpass.schema import dtypes


def shape_of(fact: Fact) -> Fact:
    return shaped(None) if fact.shape is None else vector(fact.shape)


def size(step: Step) -> Fact:
    shape = step.inputs[0].shape
    return valued((), [None if shape is None else product(shape)])


def rank(step: Step) -> Fact:
    shape = step.inputs[0].shape
    return valued((), [None if shape is None else len(shape)])


def reshape(step: Step) -> Fact:
    source, wanted = step.inputs[0], step.elements(1)
    shape = list(map(as_size, wanted))
    if shape.count(None) == 1 and source.shape is not None:
        index = shape.index(None)
        others = product(shape[:index] + shape[index + 1 :])
        # Beside a size that may be 0, an operand we cannot see may be anything at all.
        if wanted[index] == -1 or isinstance(others, int):
            shape[index] = divide(product(source.shape), others)
    return valued(tuple(shape), source.value)


def expand_dims(step: Step) -> Fact:
    shape, (where,) = step.shape(0), step.elements(1)
    if not isinstance(where, int):
        return Fact((None,) * (len(shape) + 1))
    axis = axis_in(where, len(shape) + 1)
    return valued((*shape[:axis], 1, *shape[axis:]), step.inputs[0].value)


def squeeze(step: Step) -> Fact:
    shape = step.shape(0)
    axes = {axis_in(axis, len(shape)) for axis in step.numbers("squeeze_dims")}
    if not axes:
        if any(not isinstance(dim, int) and (dim is None or dim.factor == 1) for dim in shape):
            return Fact()
        axes = {axis for axis, dim in enumerate(shape) if dim == 1}
    kept = tuple(dim for axis, dim in enumerate(shape) if axis not in axes)
    return valued(kept, step.inputs[0].value)


def transpose(step: Step) -> Fact:
    source, order = step.inputs[0], elements_of(step.inputs[1])
    if order is None:
        return Fact((None,) * len(step.shape(0)))
    before = step.ranked(0, len(order))
    shape = tuple(before[axis] if isinstance(axis, int) else None for axis in order)
    if source.value is not None and order == (1, 0) and isinstance(width := before[1], int):
        return valued(shape, (x for column in range(width) for x in source.value[column::width]))
    return Fact(shape)


def invert_permutation(step: Step) -> Fact:
    if step.inputs[0].value is None:
        return Fact(step.ranked(0, 1))
    order = step.elements(0)
    return vector(tuple(order.index(i) if i in order else None for i in range(len(order))))


def reverse(step: Step) -> Fact:
    source = step.inputs[0]
    if (
        source.value is not None
        and len(step.shape(0)) == 1
        and step.inputs[1].value in ((0,), (-1,))
    ):
        return vector(source.value[::-1])
    return Fact(source.shape)


def ensure_shape(step: Step) -> Fact:
    source = step.inputs[0]
    shape = best_shape(source.shape, step.declared("shape"))
    return Fact(shape, source.value, source.element, source.length, source.blank)


def broadcast_to(step: Step) -> Fact:
    return repeated(step.sizes(1), step.inputs[0])


def repeated(shape: Dims | None, source: Fact) -> Fact:
    """A tensor of `shape` made by repeating `source`."""
    slots = elements_of(Fact(shape))
    if source.value is None or len(source.value) != 1 or slots is None:
        return Fact(shape)
    return valued(shape, source.value * len(slots))


def bitcast(step: Step) -> Fact:
    before, after = _width(step.number("T")), _width(step.number("type"))
    shape = step.shape(0)
    if before == after:
        return Fact(shape)
    return Fact((*shape, before // after) if before > after else shape[:-1])


def space_to_depth(step: Step) -> Fact:
    batch, (height, width), depth = step.image(0, 2)
    block = step.number("block_size")
    space = divide(height, block), divide(width, block)
    return step.as_image(batch, space, multiply(depth, block * block))


def depth_to_space(step: Step) -> Fact:
    batch, (height, width), depth = step.image(0, 2)
    block = step.number("block_size")
    space = multiply(height, block), multiply(width, block)
    return step.as_image(batch, space, divide(depth, block * block))


def space_to_batch(step: Step) -> Fact:
    shape, (blocks, margins) = step.shape(0), _blocks_and_margins(step)
    space = map(divide, map(add, shape[1:], margins), blocks)
    return shaped(multiply(shape[0], product(blocks)), *space, *shape[1 + len(blocks) :])


def batch_to_space(step: Step) -> Fact:
    shape, (blocks, margins) = step.shape(0), _blocks_and_margins(step)
    space = map(subtract, map(multiply, shape[1:], blocks), margins)
    return shaped(divide(shape[0], product(blocks)), *space, *shape[1 + len(blocks) :])


def matrix_diag(step: Step) -> Fact:
    shape = step.shape(0)
    if step.op == "MatrixDiag" or [step.ints(i) for i in (1, 2, 3)] == [(0,), (-1,), (-1,)]:
        return shaped(*shape, shape[-1])
    return Fact()


def matrix_diag_part(step: Step) -> Fact:
    *batch, rows, columns = step.shape(0)
    if step.op != "MatrixDiagPart" and step.ints(1) != (0,):
        return Fact()
    if isinstance(rows, int) and isinstance(columns, int):
        return shaped(*batch, min(rows, columns))
    return shaped(*batch, rows if rows == columns else None)


def diag_part(step: Step) -> Fact:
    shape = step.shape(0)
    return Fact(tuple(map(best, shape, shape[len(shape) // 2 :])))


def _width(dtype: int) -> int:
    if dtype not in dtypes.FLOATS | dtypes.INTEGERS | {dtypes.COMPLEX64, dtypes.COMPLEX128}:
        raise Unknowable
    return dtypes.size(dtype)


def _blocks_and_margins(step: Step) -> tuple[Dims, list[Dim]]:
    """For each spatial axis the block size, and what is padded or cropped at both ends."""
    blocks = step.elements(1) if step.op.endswith("ND") else (step.number("block_size"),) * 2
    ends = elements_of(step.inputs[-1]) or (None,) * (2 * len(blocks))
    return blocks, [total(ends[2 * i : 2 * i + 2]) for i in range(len(blocks))]


RULES: dict[str, Rule] = {
    "Shape": lambda step: shape_of(step.inputs[0]),
    "ShapeN": lambda step: [shape_of(fact) for fact in step.inputs],
    "VariableShape": lambda step: shape_of(step.held(0)),
    "Size": size,
    "Rank": rank,
    "Reshape": reshape,
    "ExpandDims": expand_dims,
    "Squeeze": squeeze,
    **each("Transpose ConjugateTranspose", transpose),
    "InvertPermutation": invert_permutation,
    "ReverseV2": reverse,
    "EnsureShape": ensure_shape,
    "BroadcastTo": broadcast_to,
    "BroadcastArgs": lambda step: vector(broadcast(step.elements(0), step.elements(1))),
    "Bitcast": bitcast,
    "SpaceToDepth": space_to_depth,
    "DepthToSpace": depth_to_space,
    **each("SpaceToBatch SpaceToBatchND", space_to_batch),
    **each("BatchToSpace BatchToSpaceND", batch_to_space),
    "Diag": lambda step: Fact(step.shape(0) * 2),
    "DiagPart": diag_part,
    **each("MatrixDiag MatrixDiagV2 MatrixDiagV3", matrix_diag),
    **each("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3", matrix_diag_part),
}
