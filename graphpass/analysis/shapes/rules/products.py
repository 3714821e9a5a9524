"""Matrix products and Einsum."""

from functools import reduce

from graphpass.analysis.shapes.dims import Dim, Dims, best, broadcast
from graphpass.analysis.shapes.facts import Fact, shaped
from graphpass.analysis.shapes.step import Rule, Step, Unknowable, each


def matmul(step: Step) -> Fact:
    rows = step.ranked(0, 2)[step.flag("transpose_a")]
    return shaped(rows, step.ranked(1, 2)[not step.flag("transpose_b")])


def batch_matmul(step: Step) -> Fact:
    a, b = step.shape(0), step.shape(1)
    rows, columns = a[-1 if step.flag("adj_x") else -2], b[-2 if step.flag("adj_y") else -1]
    return shaped(*broadcast(a[:-2], b[:-2]), rows, columns)


def sparse_dense_matmul(step: Step) -> Fact:
    rows = (step.inputs[2].value or (None, None))[step.flag("adjoint_a")]
    return shaped(rows, step.ranked(3, 2)[not step.flag("adjoint_b")])


def einsum(step: Step) -> Fact:
    operands, result = step.text("equation").replace(" ", "").replace("...", ".").split("->")
    sizes: dict[str, Dim] = {}
    batches: list[Dims] = []
    for index, labels in enumerate(operands.split(",")):
        if "." in labels:
            shape, start = step.shape(index), labels.index(".")
            stop = start + len(shape) - len(labels) + 1
            if stop < start:
                raise Unknowable
            batches.append(shape[start:stop])
            shape = shape[:start] + shape[stop:]
        else:
            shape = step.ranked(index, len(labels))
        # Only the ellipsis broadcasts: equal labels must have equal sizes.
        for label, dim in zip(labels.replace(".", ""), shape, strict=True):
            sizes[label] = best(sizes.get(label), dim)
    batch: Dims = reduce(broadcast, batches, ())
    return shaped(*(dim for label in result for dim in (batch if label == "." else [sizes[label]])))


def solve(step: Step) -> Fact:
    matrix, right = step.shape(0), step.shape(1)
    return shaped(*broadcast(matrix[:-2], right[:-2]), *right[-2:])


RULES: dict[str, Rule] = {
    **each("MatMul SparseMatMul _FusedMatMul", matmul),
    **each("BatchMatMul BatchMatMulV2 BatchMatMulV3", batch_matmul),
    "SparseTensorDenseMatMul": sparse_dense_matmul,
    **each("Einsum XlaEinsum", einsum),
    **each("MatrixSolve MatrixTriangularSolve", solve),
}
