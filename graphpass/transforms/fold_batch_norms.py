"""The `fold-batch-norms` pass."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from graphpass import edit
from graphpass.edit import Node, Tensor
from graphpass.edit.context import PassContext, captured_constants
from graphpass.edit.views import is_selected
from graphpass.io.tensor_data import Array
from graphpass.ir.walks import reachable
from graphpass.messages.wording import counted
from graphpass.schema.families import VARIABLE_OPS
from graphpass.transforms.constant_values import Constants, evaluate, find_constants
from graphpass.transforms.outcome import Outcome, left_alone

_TRANSPOSED = frozenset({"Conv2DBackpropInput", "Conv3DBackpropInputV2"})
_BATCHED = frozenset({"BatchMatMul", "BatchMatMulV2"})
# The second input of each is its weights.
_PRODUCTS = _TRANSPOSED | _BATCHED | {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul"}
_FUSED = frozenset({"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"})
_SCALINGS = _FUSED | {"Mul", "RealDiv"}
_AFFINE = _SCALINGS | {"BiasAdd", "Add", "AddV2", "Sub", "Identity"}
_MOVES = frozenset({"BatchToSpaceND", "Reshape", "Squeeze"})
# BiasAdd takes no more in older releases.
_MOST_AXES = 5


class _Chain(NamedTuple):
    """A product, the moves of a 1-D or dilated convolution or of a tensordot, then affine steps."""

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


def fold_batch_norms(context: PassContext) -> Outcome:
    """Fold batch normalisation into the constant weights of the convolution or MatMul before it.

    That covers `FusedBatchNorm*` and the spelled-out form of Keras 3, and depthwise, dilated and
    transposed convolutions. It leaves variables (put `-p freeze` first), training mode, 16-bit
    floats (put `-p to-float32` first), and weights or products that something else reads. A
    convolution that may be grouped gets an `AddV2`, as TensorFlow would fuse a `BiasAdd` into a
    kernel that fails.
    """
    total, current = 0, context
    while True:
        found = {editor: _Finder(editor) for editor in edit.editors(current)}
        values = evaluate(current, [t for finder in found.values() for t in finder.operands()])
        folds = {editor: finder.folds(values) for editor, finder in found.items()}
        if not (count := sum(map(len, folds.values()))):
            break
        for editor in (editor for editor in folds if folds[editor]):
            _apply(editor, found[editor].constants, folds[editor])
        total, current = total + count, replace(current, model=edit.apply(current, folds))
    served = (
        f for e, f in found.items() if not e.function or e.function in current.served_functions
    )
    meta = current.meta
    is_frozen = not captured_constants(meta) and VARIABLE_OPS.isdisjoint(
        n.op for n in meta.graph.nodes.values()
    )
    notes = left_alone((pair for f in served for pair in f.norms_left(is_frozen)), "batch norm")
    summary = f"folded {counted(total, 'batch norm')}" if total else "no batch norm can be folded"
    return Outcome(current.model, summary, notes)


class _Finder:
    def __init__(self, editor: edit.Editor) -> None:
        self.nodes = editor.nodes.values()
        products = [node for node in self.nodes if node.op in _PRODUCTS and is_selected(node)]
        self.constants = find_constants(editor) if products else {}
        self.named = {n for n in self.nodes if n.is_exported} | {t.node for t in editor.results}
        read = {tensor for node in self.nodes for tensor in node.inputs}.union(editor.results)
        read.update(tensor for node in self.named for tensor in node.outputs if tensor.is_fed)
        self.side_outputs = {tensor.node for tensor in read if tensor.index}
        self.chains = [chain for node in products if (chain := self._chain(node))]

    def norms_left(self, is_frozen: bool) -> Iterator[tuple[str, str]]:
        """Each fused batch norm, and the Mul that applies a spelled-out one, with why it stays."""
        for node in filter(is_selected, self.nodes):
            if node.op in _FUSED:
                yield node.location, self._obstacle(node, node.inputs[0], is_frozen)
            elif node.op == "Mul" and any(_is_scale(tensor.node) for tensor in node.inputs):
                for tensor in (t for t in node.inputs if not _is_scale(t.node)):
                    if len(tensor.shape or (0, 0)) > 1:
                        yield node.location, self._obstacle(node, tensor, is_frozen)

    def _obstacle(self, norm: Node, data: Tensor, is_frozen: bool) -> str:
        unknown = "are not constants" + " (put `-p freeze` before this)" * (not is_frozen)
        if norm.attr("is_training"):
            return "it is in training mode"
        if norm.attr("T") not in ("float32", "float64"):
            return f"it computes in {norm.attr('T')} (put `-p to-float32` before this)"
        path = [data.node]
        while path[-1].op in _AFFINE | _MOVES and path[-1].op not in _FUSED:
            inputs = path[-1].inputs
            path.append(next((t for t in inputs if t.node not in self.constants), inputs[0]).node)
        if (product := path[-1]).op not in _PRODUCTS:
            return f"it follows a {product.op}, and no convolution or MatMul"
        if any(
            t.node not in self.constants for t in (product.inputs[1], *norm.inputs) if t != data
        ):
            return f"its statistics or the weights before it {unknown}"
        if norm in self.side_outputs:
            return "something reads its statistics"
        if any(self._next(node) is None for node in path):
            return "something else reads or names what it normalises"
        return "the weights are shared, or it is no finite scale of each channel of the product"

    def operands(self) -> list[Tensor]:
        nodes = (node for chain in self.chains for node in (chain.product, *chain.steps))
        return [tensor for node in nodes for tensor in node.inputs if tensor.node in self.constants]

    def folds(self, values: Mapping[Tensor, Array]) -> list[_Fold]:
        """Weights that several products share are folded only if all get the same new ones."""
        groups: dict[Node, list[_Fold]] = {}
        for chain in self.chains:
            if fold := _fold(chain, values):
                source = chain.product.inputs[1].node
                while source.inputs:
                    source = source.inputs[0].node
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
            is_whole = set(self._readers(source)) == {fold.chain.product for fold in alike}
            if is_whole and len({_digest(fold.weights) for fold in alike}) == 1:
                found += alike
        return found

    def _readers(self, constant: Node) -> Iterator[Node]:
        """What needs a constant's value, looking through the nodes that only rearrange it."""

        def reads(node: Node) -> bool:
            return node in self.named or node not in self.constants or not node.dependents

        return filter(reads, reachable([constant], lambda node: () if reads(node) else node.users))

    def _next(self, node: Node) -> Node | None:
        if node in self.named or len(node.dependents) != 1:
            return None
        (user,) = node.dependents
        data = user.inputs[:1] if user.op in _MOVES else user.inputs
        variable = [tensor for tensor in data if tensor.node not in self.constants]
        is_next = variable == [Tensor(node, 0)] and node not in user.controls
        return user if is_next and user.cluster == node.cluster else None

    def _chain(self, product: Node) -> _Chain | None:
        if product.attr("T") not in ("float32", "float64"):
            return None
        if product.inputs[1].node not in self.constants or product in self.constants:
            return None
        layout = product.attr("data_format", "NC")
        if layout not in ("NC", "NHWC", "NCHW", "NDHWC", "NCDHW"):
            return None
        rank, axis = len(layout), layout.index("C")
        if product.op in _BATCHED:
            if not 2 <= (rank := len(product.outputs[0].inferred_shape or ())) <= _MOST_AXES:
                return None
            axis = rank - 1
        moves: list[Node] = []
        node = self._next(product)
        while node is not None and axis == rank - 1 and (after := self._moved_rank(node, rank)):
            moves.append(node)
            rank, axis, node = after, after - 1, self._next(node)
        steps: list[Node] = []
        while node is not None and node.op in _AFFINE and node not in self.side_outputs:
            steps.append(node)
            node = self._next(node)
        scales = any(step.op in _SCALINGS for step in steps)
        return _Chain(product, tuple(moves), tuple(steps), rank, axis) if scales else None

    def _moved_rank(self, node: Node, rank: int) -> int:
        """The rank after a node that only regroups the axes before the channels, else 0."""
        if node.op == "BatchToSpaceND":
            # A dilated convolution. The block must not reach the channels.
            (blocked,) = node.inputs[1].inferred_shape or (None,)
            return rank if blocked is not None and blocked <= rank - 2 else 0
        if node.op == "Reshape":
            old, new = (t.inferred_shape or () for t in (node.inputs[0], node.outputs[0]))
            is_kept = old and new and isinstance(old[-1], int) and old[-1] == new[-1]
            return len(new) if is_kept and 2 <= len(new) <= _MOST_AXES else 0
        axes: tuple[int, ...] = node.attr("squeeze_dims") if node.op == "Squeeze" else ()
        return rank - 1 if len(axes) == 1 and 0 < axes[0] % rank < rank - 1 else 0


def _is_scale(node: Node) -> bool:
    """Whether it is the Rsqrt of a batch norm's variance, or that times gamma, folded or not."""
    if node.op == "Const":
        return any(user.op == "Mul" and "batchnorm" in user.name.lower() for user in node.users)
    roots = (node, *(tensor.node for tensor in node.inputs if node.op == "Mul"))
    return any(root.op == "Rsqrt" and "batchnorm" in root.name.lower() for root in roots)


def _fold(chain: _Chain, values: Mapping[Tensor, Array]) -> _Fold | None:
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
    step: Node, chain: _Chain, channels: int, values: Mapping[Tensor, Array]
) -> tuple[Array | float, Array | float] | None:
    """The step as a scale and a shift of each channel, if it is that."""
    given = [values[tensor].astype(np.float64) for tensor in step.inputs if tensor in values]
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


def _apply(editor: edit.Editor, constants: Constants, folds: list[_Fold]) -> None:
    """The scaled product gets a new name, so that no name stays and changes its value."""
    # A control edge from a constant orders nothing but what that constant waits for.
    for node, waits in constants.items():
        editor.redirect_controls(node, waits)
    shared: dict[object, Node] = {}

    def constant(host: Node, suffix: str, array: Array, users: tuple[Node, ...]) -> Node:
        waits = dict.fromkeys(w for n in users for t in n.inputs for w in constants.get(t.node, ()))
        key = _digest(array), tuple(waits), host.cluster
        if key not in shared:
            new = host.copy("Const", inputs=(), controls=waits, dtype=dtype, value=array)
            shared[key] = editor.add(host, suffix, new)
        return shared[key]

    for fold in folds:
        product, moves, steps, rank, axis = fold.chain
        dtype, last = product.attr("T"), steps[-1]
        weights = constant(product, "weights", fold.weights, (product,))
        inputs = (product.inputs[0], *weights.outputs, *product.inputs[2:])
        scaled = editor.add(product, "scaled", product.copy(inputs=inputs))
        for move in moves:
            moved = move.copy(inputs=(scaled, *move.inputs[1:]), keep_shapes=False)
            scaled = editor.add(move, "scaled", moved)
        if _may_be_grouped(product, fold.weights):
            bias = constant(last, "bias", fold.bias.reshape(-1, *[1] * (rank - 1 - axis)), steps)
            added = last.copy("AddV2", inputs=(scaled, bias), T=dtype)
        else:
            bias = constant(last, "bias", fold.bias, steps)
            layout = "NHWC" if axis == rank - 1 else "NCHW"
            added = last.copy("BiasAdd", inputs=(scaled, bias), T=dtype, data_format=layout)
        editor.replace(last, added.copy(controls=[c for step in steps for c in step.controls]))


def _may_be_grouped(product: Node, weights: Array) -> bool:
    """Grappler fuses a BiasAdd into any convolution, and the fused kernel refuses groups."""
    if product.op not in ("Conv2D", "Conv3D"):
        return False
    shape = product.inputs[0].shape or ()
    axis: int = product.attr("data_format").index("C")
    return len(shape) <= axis or shape[axis] != int(weights.shape[-2])


def _digest(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest()
