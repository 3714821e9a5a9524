"""Matrix products and Einsum."""

from functools import reduce

from graphpass.analysis.shapes.dims import Dim, Dims, best, broadcast
from graphpass.analysis.shapes.facts import Fact, shaped
from graphpass.analysis.shapes.site import Rule, Site, Unknowable, each


def matmul(site: Site) -> Fact:
    rows = site.ranked(0, 2)[site.flag("transpose_a")]
    return shaped(rows, site.ranked(1, 2)[not site.flag("transpose_b")])


def batch_matmul(site: Site) -> Fact:
    a, b = site.shape(0), site.shape(1)
    rows, columns = a[-1 if site.flag("adj_x") else -2], b[-2 if site.flag("adj_y") else -1]
    return shaped(*broadcast(a[:-2], b[:-2]), rows, columns)


def sparse_dense_matmul(site: Site) -> Fact:
    rows = (site.inputs[2].value or (None, None))[site.flag("adjoint_a")]
    return shaped(rows, site.ranked(3, 2)[not site.flag("adjoint_b")])


def einsum(site: Site) -> Fact:
    operands, result = site.text("equation").replace(" ", "").replace("...", ".").split("->")
    sizes: dict[str, Dim] = {}
    batches: list[Dims] = []
    for index, labels in enumerate(operands.split(",")):
        if "." in labels:
            shape, start = site.shape(index), labels.index(".")
            stop = start + len(shape) - len(labels) + 1
            if stop < start:
                raise Unknowable
            batches.append(shape[start:stop])
            shape = shape[:start] + shape[stop:]
        else:
            shape = site.ranked(index, len(labels))
        # Only the ellipsis broadcasts: equal labels must have equal sizes.
        for label, dim in zip(labels.replace(".", ""), shape, strict=True):
            sizes[label] = best(sizes.get(label), dim)
    batch: Dims = reduce(broadcast, batches, ())
    return shaped(*(dim for label in result for dim in (batch if label == "." else [sizes[label]])))


def solve(site: Site) -> Fact:
    matrix, right = site.shape(0), site.shape(1)
    return shaped(*broadcast(matrix[:-2], right[:-2]), *right[-2:])


RULES: dict[str, Rule] = {
    **each("MatMul SparseMatMul _FusedMatMul", matmul),
    **each("BatchMatMul BatchMatMulV2 BatchMatMulV3", batch_matmul),
    "SparseTensorDenseMatMul": sparse_dense_matmul,
    **each("Einsum XlaEinsum", einsum),
    **each("MatrixSolve MatrixTriangularSolve", solve),
}
