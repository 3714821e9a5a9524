"""Rough estimates of work and transfer: enough to rank clusters, not to predict time."""

import math

from graphpass.analysis.shapes import Dim, Shapes
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.schema import dtypes
from graphpass.schema.families import BRANCH_OPS, WHILE_OPS

# What stands in for each size that only a request decides, and for a loop's trip count.
NOMINAL_SIZE = 16

MATRIX_OPS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "SparseMatMul"})
CONVOLUTION_OPS = frozenset(
    {
        *("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput"),
        *("Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput", "XlaConv", "XlaConvV2"),
    }
)
CONTRACTION_OPS = MATRIX_OPS | CONVOLUTION_OPS | {"Einsum", "XlaEinsum", "XlaDot", "XlaDotV2"}
# They hand a tensor on, at most under another shape.
COPY_OPS = frozenset(
    {
        *("Identity", "IdentityN", "StopGradient", "PreventGradient", "NoOp", "EnsureShape"),
        *("Reshape", "Squeeze", "ExpandDims"),
    }
)
_RECURRENT = ("LSTM", "GRUBlock", "CudnnRNN")
_FREE = COPY_OPS | {"Const", "ReadVariableOp", "Shape", "ShapeN", "Size", "Rank", "_Arg"}


class Costs:
    """Work in arithmetic operations. It remembers the functions it has weighed."""

    def __init__(self, meta: MetaGraph) -> None:
        self._meta = meta
        self._functions: dict[tuple[str, Shapes], int] = {}
        self._contracting: dict[str, bool] = {}

    def work(self, node: Node, shapes: Shapes) -> int:
        if callees := [name for name in self._meta.callees(node) if name in self._meta.functions]:
            parts = [self._function(name, shapes.inside(node.name, name)) for name in callees]
            return max(parts) if node.op in BRANCH_OPS else sum(parts) * repeats(node)
        if node.op in _FREE or not node.inputs:
            return 0
        sizes = [elements(shapes, ref) for ref in node.inputs[:8]]
        made = elements(shapes, Ref(node.name))
        if node.op in CONTRACTION_OPS and len(sizes) > 1:
            return 2 * _multiplications(node, shapes, sizes, made)
        if any(word in node.op for word in _RECURRENT):
            return 2 * max(sizes) * NOMINAL_SIZE
        # A gather or a slice reads only what it returns; a reduction reads all its input.
        picks = "Gather" in node.op or "Slice" in node.op or node.op.startswith("TensorList")
        return made if picks else max(made, sizes[0])

    def contracts(self, node: Node) -> bool:
        """Whether the node is, or runs, a matrix product or a convolution."""
        return node.op in CONTRACTION_OPS or any(
            map(self.holds_contraction, self._meta.callees(node))
        )

    def holds_contraction(self, function: str) -> bool:
        if function not in self._contracting:
            self._contracting[function] = False
            if graph := self._meta.functions.get(function):
                self._contracting[function] = any(map(self.contracts, graph.nodes.values()))
        return self._contracting[function]

    def _function(self, name: str, shapes: Shapes) -> int:
        if (name, shapes) not in self._functions:
            self._functions[name, shapes] = 0
            nodes = self._meta.functions[name].nodes.values()
            self._functions[name, shapes] = sum(self.work(node, shapes) for node in nodes)
        return self._functions[name, shapes]


def repeats(node: Node) -> int:
    """How often a node is taken to run its functions."""
    return NOMINAL_SIZE if node.op in WHILE_OPS else 1


def elements(shapes: Shapes, ref: Ref) -> int:
    shape = shapes[ref].shape
    return NOMINAL_SIZE**2 if shape is None else math.prod(map(_nominal, shape))


def transfer_bytes(graph: Graph, shapes: Shapes, ref: Ref) -> int:
    """What it costs each request to pass a tensor; a variable's handle costs nothing."""
    dtype = graph.dtype(ref)
    return 0 if dtype == dtypes.RESOURCE else elements(shapes, ref) * dtypes.size(dtype)


def _nominal(dim: Dim) -> int:
    if isinstance(dim, int):
        return dim
    return NOMINAL_SIZE if dim is None else dim.factor * NOMINAL_SIZE ** len(dim.symbols)


def _multiplications(node: Node, shapes: Shapes, sizes: list[int], made: int) -> int:
    if node.op in CONVOLUTION_OPS:
        kernel = shapes[node.inputs[1]].shape or (None, None)
        if "Backprop" in node.op and len(sizes) > 2:
            return sizes[2] * sizes[1] // max(_nominal(kernel[-1]), 1)
        channels = kernel[-2:] if node.op.startswith("Depthwise") else kernel[-1:]
        return made * sizes[1] // max(math.prod(map(_nominal, channels)), 1)
    operands = [shapes[ref].shape for ref in node.inputs[:2]]
    terms = str(node.attr("equation", "")).partition("->")[0].split(",")
    if len(terms) == 2 and None not in operands:
        extents: dict[str, int] = {}
        for term, shape in zip(terms, operands, strict=True):
            head, dots, tail = term.partition("...")
            unnamed = len(shape or ()) - len(head) - len(tail) if dots else 0
            labels = [*head, *map(str, range(-unnamed, 0)), *tail]
            extents.update(zip(labels, map(_nominal, shape or ()), strict=False))
        return math.prod(extents.values())
    right = operands[1]
    if node.op in MATRIX_OPS and right is not None and len(right) > 1:
        return made * _nominal(right[-1 if node.attr("transpose_b") or node.attr("adj_y") else -2])
    # For [m, k] x [k, n] = [m, n], the three sizes multiply to (m * k * n) squared.
    return math.isqrt(sizes[0] * sizes[1] * made)
