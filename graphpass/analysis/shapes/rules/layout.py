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
from graphpass.analysis.shapes.site import Rule, Site, Unknowable, axis_in, each
from graphpass.schema import dtypes


def shape_of(fact: Fact) -> Fact:
    return shaped(None) if fact.shape is None else vector(fact.shape)


def size(site: Site) -> Fact:
    shape = site.inputs[0].shape
    return valued((), [None if shape is None else product(shape)])


def rank(site: Site) -> Fact:
    shape = site.inputs[0].shape
    return valued((), [None if shape is None else len(shape)])


def reshape(site: Site) -> Fact:
    source, wanted = site.inputs[0], site.elements(1)
    shape = list(map(as_size, wanted))
    if shape.count(None) == 1 and source.shape is not None:
        index = shape.index(None)
        others = product(shape[:index] + shape[index + 1 :])
        # Beside a size that may be 0, an operand we cannot see may be anything at all.
        if wanted[index] == -1 or isinstance(others, int):
            shape[index] = divide(product(source.shape), others)
    return valued(tuple(shape), source.value)


def expand_dims(site: Site) -> Fact:
    shape, (where,) = site.shape(0), site.elements(1)
    if not isinstance(where, int):
        return Fact((None,) * (len(shape) + 1))
    axis = axis_in(where, len(shape) + 1)
    return valued((*shape[:axis], 1, *shape[axis:]), site.inputs[0].value)


def squeeze(site: Site) -> Fact:
    shape = site.shape(0)
    axes = {axis_in(axis, len(shape)) for axis in site.numbers("squeeze_dims")}
    if not axes:
        if any(not isinstance(dim, int) and (dim is None or dim.factor == 1) for dim in shape):
            return Fact()
        axes = {axis for axis, dim in enumerate(shape) if dim == 1}
    kept = tuple(dim for axis, dim in enumerate(shape) if axis not in axes)
    return valued(kept, site.inputs[0].value)


def transpose(site: Site) -> Fact:
    source, order = site.inputs[0], elements_of(site.inputs[1])
    if order is None:
        return Fact((None,) * len(site.shape(0)))
    before = site.ranked(0, len(order))
    shape = tuple(before[axis] if isinstance(axis, int) else None for axis in order)
    if source.value is not None and order == (1, 0) and isinstance(width := before[1], int):
        return valued(shape, (x for column in range(width) for x in source.value[column::width]))
    return Fact(shape)


def invert_permutation(site: Site) -> Fact:
    if site.inputs[0].value is None:
        return Fact(site.ranked(0, 1))
    order = site.elements(0)
    return vector(tuple(order.index(i) if i in order else None for i in range(len(order))))


def reverse(site: Site) -> Fact:
    source = site.inputs[0]
    if (
        source.value is not None
        and len(site.shape(0)) == 1
        and site.inputs[1].value in ((0,), (-1,))
    ):
        return vector(source.value[::-1])
    return Fact(source.shape)


def ensure_shape(site: Site) -> Fact:
    source = site.inputs[0]
    shape = best_shape(source.shape, site.declared("shape"))
    return Fact(shape, source.value, source.element, source.length, source.blank)


def broadcast_to(site: Site) -> Fact:
    return repeated(site.sizes(1), site.inputs[0])


def repeated(shape: Dims | None, source: Fact) -> Fact:
    """A tensor of `shape` made by repeating `source`."""
    slots = elements_of(Fact(shape))
    if source.value is None or len(source.value) != 1 or slots is None:
        return Fact(shape)
    return valued(shape, source.value * len(slots))


def bitcast(site: Site) -> Fact:
    before, after = _width(site.number("T")), _width(site.number("type"))
    shape = site.shape(0)
    if before == after:
        return Fact(shape)
    return Fact((*shape, before // after) if before > after else shape[:-1])


def space_to_depth(site: Site) -> Fact:
    batch, (height, width), depth = site.image(0, 2)
    block = site.number("block_size")
    space = divide(height, block), divide(width, block)
    return site.as_image(batch, space, multiply(depth, block * block))


def depth_to_space(site: Site) -> Fact:
    batch, (height, width), depth = site.image(0, 2)
    block = site.number("block_size")
    space = multiply(height, block), multiply(width, block)
    return site.as_image(batch, space, divide(depth, block * block))


def space_to_batch(site: Site) -> Fact:
    shape, (blocks, margins) = site.shape(0), _blocks_and_margins(site)
    space = map(divide, map(add, shape[1:], margins), blocks)
    return shaped(multiply(shape[0], product(blocks)), *space, *shape[1 + len(blocks) :])


def batch_to_space(site: Site) -> Fact:
    shape, (blocks, margins) = site.shape(0), _blocks_and_margins(site)
    space = map(subtract, map(multiply, shape[1:], blocks), margins)
    return shaped(divide(shape[0], product(blocks)), *space, *shape[1 + len(blocks) :])


def matrix_diag(site: Site) -> Fact:
    shape = site.shape(0)
    if site.op == "MatrixDiag" or [site.ints(i) for i in (1, 2, 3)] == [(0,), (-1,), (-1,)]:
        return shaped(*shape, shape[-1])
    return Fact()


def matrix_diag_part(site: Site) -> Fact:
    *batch, rows, columns = site.shape(0)
    if site.op != "MatrixDiagPart" and site.ints(1) != (0,):
        return Fact()
    if isinstance(rows, int) and isinstance(columns, int):
        return shaped(*batch, min(rows, columns))
    return shaped(*batch, rows if rows == columns else None)


def diag_part(site: Site) -> Fact:
    shape = site.shape(0)
    return Fact(tuple(map(best, shape, shape[len(shape) // 2 :])))


def _width(dtype: int) -> int:
    if dtype not in dtypes.FLOATS | dtypes.INTEGERS | {dtypes.COMPLEX64, dtypes.COMPLEX128}:
        raise Unknowable
    return dtypes.size(dtype)


def _blocks_and_margins(site: Site) -> tuple[Dims, list[Dim]]:
    """For each spatial axis the block size, and what is padded or cropped at both ends."""
    blocks = site.elements(1) if site.op.endswith("ND") else (site.number("block_size"),) * 2
    ends = elements_of(site.inputs[-1]) or (None,) * (2 * len(blocks))
    return blocks, [total(ends[2 * i : 2 * i + 2]) for i in range(len(blocks))]


RULES: dict[str, Rule] = {
    "Shape": lambda site: shape_of(site.inputs[0]),
    "ShapeN": lambda site: [shape_of(fact) for fact in site.inputs],
    "VariableShape": lambda site: shape_of(site.held(0)),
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
    "BroadcastArgs": lambda site: vector(broadcast(site.elements(0), site.elements(1))),
    "Bitcast": bitcast,
    "SpaceToDepth": space_to_depth,
    "DepthToSpace": depth_to_space,
    **each("SpaceToBatch SpaceToBatchND", space_to_batch),
    **each("BatchToSpace BatchToSpaceND", batch_to_space),
    "Diag": lambda site: Fact(site.shape(0) * 2),
    "DiagPart": diag_part,
    **each("MatrixDiag MatrixDiagV2 MatrixDiagV3", matrix_diag),
    **each("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3", matrix_diag_part),
}
