"""The `fold-batch-norms` pass."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphpass.analysis.shapes import Shapes, infer_shapes
from graphpass.io.tensor_data import Array
from graphpass.ir import Graph, Node, Ref
from graphpass.schema import dtypes
from graphpass.schema.families import VARIABLE_OPS
from graphpass.transforms.constants import Constants, evaluate, find_constants
from graphpass.transforms.job import Job, Outcome, captured_constants
from graphpass.transforms.rewrite import Rewrite, marks, retyped, standing_for, tensor_attr
from graphpass.wording import counted

_TRANSPOSED = frozenset({"Conv2DBackpropInput", "Conv3DBackpropInputV2"})
_BATCHED = frozenset({"BatchMatMul", "BatchMatMulV2"})
# The second input of each is its weights.
_PRODUCTS = _TRANSPOSED | _BATCHED | {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul"}
_FUSED = frozenset({"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"})
_SCALINGS = _FUSED | {"Mul", "RealDiv"}
_AFFINE = _SCALINGS | {"BiasAdd", "Add", "AddV2", "Sub", "Identity"}
# BiasAdd takes no more in older releases.
_MOST_AXES = 5


class _Chain(NamedTuple):
    """A product, the Squeeze of a 1-D convolution or Reshape of a tensordot, then affine steps."""

    product: Node
    moves: tuple[Node, ...]
    steps: tuple[Node, ...]
    rank: int
    axis: int


@dataclass(frozen=True)
class _Fold:
    chain: _Chain
    weights: Array
    bias: Array


def fold_batch_norms(job: Job) -> Outcome:
    """Fold batch normalisation into the constant weights of the convolution or MatMul before it."""
    total, current = 0, job
    while True:
        found = {graph: _Finder(current, graph) for graph in current.meta.graphs()}
        wanted = {graph: refs for graph, finder in found.items() if (refs := finder.operands())}
        folds = {g: found[g].folds(values) for g, values in evaluate(current, wanted).items()}
        if not (count := sum(map(len, folds.values()))):
            break
        graphs = [_folded(current, g, found[g].constants, folds[g]) for g in folds]
        total, current = total + count, replace(current, model=current.with_graphs(graphs))
    notes = []
    served = [f for g, f in found.items() if not g.name or g.name in current.served_functions]
    meta = current.meta
    if any(n.op in VARIABLE_OPS for n in meta.graph.nodes.values()) or captured_constants(meta):
        if any(finder.has_norm() for finder in served):
            notes.append("a batch norm's weights are not constants; put `-p freeze` before this")
    elif any(finder.has_norm() for finder in served):
        notes.append(
            "a batch norm stays: it is in training mode or a narrow type, follows no product with "
            "constant weights, or shares those weights or that product"
        )
    summary = f"folded {counted(total, 'batch norm')}" if total else "no batch norm can be folded"
    return Outcome(current.model, summary, tuple(notes))


class _Finder:
    def __init__(self, job: Job, graph: Graph) -> None:
        self.job, self.graph = job, graph
        products = [n for n in graph.nodes.values() if n.op in _PRODUCTS and job.covers(graph, n)]
        self.constants = find_constants(job, graph) if products else {}
        self.named = job.pinned(graph) | {result.ref.node for result in graph.results}
        read = {ref for node in graph.nodes.values() for ref in node.inputs}
        read |= job.fetched(graph) | job.fed(graph) | {result.ref for result in graph.results}
        self.side_outputs = {ref.node for ref in read if ref.port}
        self.chains = [chain for node in products if (chain := self._chain(node))]

    def has_norm(self) -> bool:
        """Whether a fused batch norm is left, or the Rsqrt of a spelled-out one's variance."""
        return any(
            node.op in _FUSED or (node.op == "Rsqrt" and "batchnorm" in node.name.lower())
            for node in self.graph.nodes.values()
        )

    def operands(self) -> list[Ref]:
        nodes = (node for chain in self.chains for node in (chain.product, *chain.steps))
        return [ref for node in nodes for ref in node.inputs if ref.node in self.constants]

    def folds(self, values: Mapping[Ref, Array]) -> list[_Fold]:
        """Weights that several products share are folded only if all get the same new ones."""
        groups: dict[str, list[_Fold]] = {}
        for chain in self.chains:
            if fold := _fold(chain, values):
                source = chain.product.inputs[1].node
                while self.graph.nodes[source].inputs:
                    source = self.graph.nodes[source].inputs[0].node
                groups.setdefault(source, []).append(fold)
        found = []
        for source, group in groups.items():
            # One signature may go on to scale what it shares with another.
            common = min(len(fold.chain.steps) for fold in group)
            cut = (
                fold
                if len(fold.chain.steps) == common
                else _fold(fold.chain._replace(steps=fold.chain.steps[:common]), values)
                for fold in group
            )
            alike = [fold for fold in cut if fold]
            is_whole = set(self._readers(source)) == {fold.chain.product.name for fold in alike}
            if is_whole and len({_digest(fold.weights) for fold in alike}) == 1:
                found += alike
        return found

    def _readers(self, constant: str) -> Iterator[str]:
        """What needs a constant's value, looking through the nodes that only rearrange it."""
        pending, seen = [constant], {constant}
        for name in pending:
            if name in self.named or name not in self.constants or not self.graph.consumers[name]:
                yield name
                continue
            for user in self.graph.consumers[name]:
                if user not in seen and any(r.node == name for r in self.graph.nodes[user].inputs):
                    seen.add(user)
                    pending.append(user)

    @cached_property
    def _shapes(self) -> Shapes:
        return infer_shapes(self.job.meta, self.graph, recorded=False)

    def _next(self, node: Node) -> Node | None:
        users = self.graph.consumers[node.name]
        if node.name in self.named or len(users) != 1:
            return None
        user = self.graph.nodes[users[0]]
        data = user.inputs[:1] if user.op == "Reshape" else user.inputs
        variable = [ref for ref in data if ref.node not in self.constants]
        is_next = variable == [Ref(node.name)] and node.name not in user.controls
        return user if is_next and marks(user) == marks(node) else None

    def _chain(self, product: Node) -> _Chain | None:
        if product.attr("T") not in (dtypes.FLOAT32, dtypes.FLOAT64):
            return None
        if product.inputs[1].node not in self.constants or product.name in self.constants:
            return None
        layout = product.attr("data_format", "NC")
        if layout not in ("NC", "NHWC", "NCHW", "NDHWC", "NCDHW"):
            return None
        rank, axis = len(layout), layout.index("C")
        if product.op in _BATCHED:
            if not 2 <= (rank := len(self._shapes[Ref(product.name)].shape or ())) <= _MOST_AXES:
                return None
            axis = rank - 1
        moves: list[Node] = []
        node = self._next(product)
        while node is not None and axis == rank - 1 and (after := self._moved_rank(node, rank)):
            moves.append(node)
            rank, axis, node = after, after - 1, self._next(node)
        steps: list[Node] = []
        while node is not None and node.op in _AFFINE and node.name not in self.side_outputs:
            steps.append(node)
            node = self._next(node)
        scales = any(step.op in _SCALINGS for step in steps)
        return _Chain(product, tuple(moves), tuple(steps), rank, axis) if scales else None

    def _moved_rank(self, node: Node, rank: int) -> int:
        """The rank after a node that only regroups the axes before the channels, else 0."""
        if node.op == "Reshape":
            old, new = (self._shapes[ref].shape or () for ref in (node.inputs[0], Ref(node.name)))
            is_kept = old and new and isinstance(old[-1], int) and old[-1] == new[-1]
            return len(new) if is_kept and 2 <= len(new) <= _MOST_AXES else 0
        axes: tuple[int, ...] = node.attr("squeeze_dims") if node.op == "Squeeze" else ()
        return rank - 1 if len(axes) == 1 and 0 < axes[0] % rank < rank - 1 else 0


def _fold(chain: _Chain, values: Mapping[Ref, Array]) -> _Fold | None:
    """The longest start of the chain that is one scale and one shift for each channel."""
    product = chain.product
    if (weights := values.get(product.inputs[1])) is None or weights.ndim < 2:
        return None
    shape = weights.shape[-2:] if product.op.startswith("Depthwise") else weights.shape[-1:]
    if product.attr("transpose_b") or product.attr("adj_y") or product.op in _TRANSPOSED:
        shape = (weights.shape[-2], 1)
    channels = int(np.prod(shape))
    if product.op in _TRANSPOSED and channels == 1:
        # That may be one channel for each of several groups.
        return None
    scale, shift, fold, is_norm = np.ones(channels), np.zeros(channels), None, False
    for count, step in enumerate(chain.steps, 1):
        with np.errstate(all="ignore"):
            if (affine := _affine(step, chain, channels, values)) is None:
                break
            scale, shift = scale * affine[0], shift * affine[0] + affine[1]
        is_norm = is_norm or (step.op in _SCALINGS and np.size(affine[0]) == channels)
        if is_norm and step.op != "Identity":
            fold = chain._replace(steps=chain.steps[:count]), scale, shift
    if fold is None:
        return None
    with np.errstate(all="ignore"):
        scaled = (weights * fold[1].reshape(shape)).astype(weights.dtype)
        bias = fold[2].astype(weights.dtype)
    return (
        _Fold(fold[0], scaled, bias)
        if np.isfinite(scaled).all() and np.isfinite(bias).all()
        else None
    )


def _affine(
    step: Node, chain: _Chain, channels: int, values: Mapping[Ref, Array]
) -> tuple[Array | float, Array | float] | None:
    """The step as a scale and a shift of each channel, if it is that."""
    given = [values[ref].astype(np.float64) for ref in step.inputs if ref in values]
    leads = step.inputs[0] not in values
    if len(given) != len(step.inputs) - 1:
        return None
    if step.op == "Identity":
        return 1.0, 0.0
    if step.op in _FUSED or step.op == "BiasAdd":
        axis = 1 if step.attr("data_format").startswith("NC") else chain.rank - 1
        if not leads or axis != chain.axis or any(a.shape != (channels,) for a in given):
            return None
        if step.op == "BiasAdd":
            return 1.0, given[0]
        gamma, beta, mean, variance = given
        scale = gamma / np.sqrt(variance + step.attr("epsilon"))
        return None if step.attr("is_training") else (scale, beta - mean * scale)
    shape = (1,) * (chain.rank - given[0].ndim) + given[0].shape
    along = tuple(channels if axis == chain.axis else 1 for axis in range(chain.rank))
    if shape not in (along, (1,) * chain.rank):
        return None
    operand = given[0].reshape(-1)
    if step.op == "RealDiv":
        return (1 / operand, 0.0) if leads else None
    if step.op == "Sub":
        return (1.0, -operand) if leads else (-1.0, operand)
    return (operand, 0.0) if step.op == "Mul" else (1.0, operand)


def _folded(job: Job, graph: Graph, constants: Constants, folds: list[_Fold]) -> Graph:
    """The scaled product gets a new name, so that no name stays and changes its value."""
    if not folds:
        return graph
    rewrite = Rewrite(graph, job.pinned(graph))
    # A control edge from a constant orders nothing but what that constant waits for.
    rewrite.waits |= constants
    shared: dict[object, Ref] = {}

    def constant(host: Node, suffix: str, array: Array, users: tuple[Node, ...]) -> Ref:
        waits = dict.fromkeys(w for n in users for r in n.inputs for w in constants.get(r.node, ()))
        key = _digest(array), tuple(waits), repr(marks(host))
        if key not in shared:
            node = standing_for(host, "Const", dtype=dtype, value=tensor_attr(array, dtype))
            shared[key] = rewrite.beside(host, suffix, replace(node, controls=tuple(waits)))
        return shared[key]

    for fold in folds:
        product, moves, steps, rank, axis = fold.chain
        dtype, last = product.attr("T"), steps[-1]
        weights = constant(product, "weights", fold.weights, (product,))
        inputs = (product.inputs[0], weights, *product.inputs[2:])
        ref = rewrite.beside(product, "scaled", replace(product, inputs=inputs))
        for move in moves:
            moved = replace(retyped(move), inputs=(ref, *move.inputs[1:]))
            ref = rewrite.beside(move, "scaled", moved)
        bias = constant(last, "bias", fold.bias, steps)
        layout = "NHWC" if axis == rank - 1 else "NCHW"
        added = standing_for(last, "BiasAdd", (ref, bias), T=dtype, data_format=layout)
        controls = dict.fromkeys(name for step in steps for name in step.controls)
        rewrite.put(replace(added, controls=tuple(controls)))
    return rewrite.finish()


def _digest(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest()
