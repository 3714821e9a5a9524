"""Which weights can be stored in fewer bits, and their values then."""

import math
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from graphpass.analysis.flow import Frame, FrameTensor, Use, walk
from graphpass.analysis.restoring import Restored
from graphpass.analysis.variables import resource_name
from graphpass.edit.context import PassContext
from graphpass.edit.storing import Flat
from graphpass.edit.weights import checkpoint_of, stored_value
from graphpass.io.tensor_data import Array
from graphpass.ir import Node, Ref
from graphpass.ops import Trait, has
from graphpass.schema import dtypes

# From the narrowest to the widest, with the bytes of an element. `blocks` is int8 with a scale for
# each few elements of a channel.
BLOCK = 32
WIDTHS = {"int8": 1, "blocks": 1 + 4 / BLOCK, "float16": 2, "float32": 4}
_LEAST_ELEMENTS = 1024
# A vector is a bias or a statistic, which is small and touchy, unless it is this long.
_LEAST_IN_A_VECTOR = 2**16
# With fewer, a scale would take much of what is saved.
_LEAST_IN_A_CHANNEL = 16
_LEVELS = 127
_LEAST_NORMAL = 2.0**-14


class Weight(NamedTuple):
    """`channels` are the axes along which int8 has a scale for each place. `forms` are those that
    can hold it, narrowest first."""

    item: Restored
    value: Array
    channels: tuple[int, ...]
    forms: tuple[str, ...]

    def form_from(self, narrowest: str) -> str:
        return next(form for form in self.forms if WIDTHS[form] >= WIDTHS[narrowest])

    def stored(self, form: str) -> tuple[Array, ...]:
        """The rounded elements; for int8, with the scale of each channel."""
        if form.startswith("float"):
            return (self.value.astype(form),)
        value, channels = self.value, self.channels
        if form == "blocks":
            value, channels = value.reshape(-1, BLOCK, _beside(value, channels)), (0, 2)
        scale = _scales(value, channels)
        levels = np.rint(value / np.where(scale, scale, np.float32(1)))
        return levels.astype(np.int8), scale

    def widened(self, form: str) -> Array:
        """What loading makes of `stored`."""
        elements, *scales = self.stored(form)
        wide = elements.astype(np.float32) * (scales[0] if scales else np.float32(1))
        return wide.reshape(self.value.shape)


def narrowable(context: PassContext, flat: Flat) -> dict[str, Weight]:
    """The large float32 variables that nothing writes, by name, in the order of their use."""
    found, top = {}, Frame(context.meta, flat.graph)
    items = [item for item in flat.items if resource_name(item.state) in flat.steady]
    items = [item for item in items if item.tensors[0].dtype == dtypes.FLOAT32]
    index = checkpoint_of(context.model) if items else None
    for item in items:
        value = stored_value(index, item.tensors[0]) if index else np.empty(0)
        if value.size < (_LEAST_ELEMENTS if value.ndim > 1 else _LEAST_IN_A_VECTOR):
            continue
        peak = max(float(value.max()), -float(value.min()))
        if not math.isfinite(value.max()) or not math.isfinite(value.min()):
            continue
        axes = _channel_axes(top, item.state.name, value.ndim)
        sizes = (math.prod(value.shape[axis] for axis in own) for own in axes)
        roomy = [
            a for a, n in zip(axes, sizes, strict=True) if value.size >= n * _LEAST_IN_A_CHANNEL
        ]
        forms = ["int8"] * bool(roomy and _are_normal(_scales(value, roomy[0])))
        if forms:
            length = value.size // math.prod(value.shape[axis] for axis in roomy[0])
            forms += ["blocks"] * (length > BLOCK and not length % BLOCK)
        forms += ["float16"] * (not peak or _LEAST_NORMAL * 2**4 <= peak <= 65504)
        if forms:
            found[item.state.name] = Weight(item, value, (*roomy, ())[0], (*forms, "float32"))
    return found


def _beside(value: Array, channels: tuple[int, ...]) -> int:
    """How many channels lie side by side in memory, so that a block must step over them."""
    last = takewhile(channels.__contains__, reversed(range(value.ndim)))
    return math.prod(value.shape[axis] for axis in last)


def _scales(value: Array, channels: tuple[int, ...]) -> Array:
    others = tuple(axis for axis in range(value.ndim) if axis not in channels)
    peaks = np.maximum(value.max(others, keepdims=True), -value.min(others, keepdims=True))
    scales: Array = np.abs(peaks) / np.float32(_LEVELS)
    # TensorFlow would take a smaller scale for zero.
    return np.where(scales < np.finfo(np.float32).tiny, np.float32(0), scales)


def _are_normal(scales: Array) -> bool:
    return bool(np.isfinite(scales * np.float32(_LEVELS)).all())


def _channel_axes(top: Frame, name: str, rank: int) -> list[tuple[int, ...]]:
    """The choices of axes, best first: a channel is what makes one element of a result."""
    users: list[Node] = []

    def onward(use: Use) -> Iterable[Ref]:
        if use.node.op == "ReadVariableOp" or has(use.node.op, Trait.COPY | Trait.GATE):
            return use.node.outputs()
        users.append(use.node)
        return ()

    def preferred() -> Iterator[tuple[int, ...]]:
        for node in users:
            if has(node.op, Trait.GATHERS):
                yield (0,)
            elif node.op.startswith("Depthwise"):
                yield rank - 2, rank - 1
            elif node.attr("transpose_b") or node.attr("adj_y") or "BackpropInput" in node.op:
                yield (rank - 2,)
            elif node.op == "Einsum":
                operands, _, result = str(node.attr("equation")).partition("->")
                labels = operands.rpartition(",")[2]
                if len(labels) == rank:
                    yield tuple(axis for axis, label in enumerate(labels) if label in result)

    if name in top.graph.nodes:
        walk([FrameTensor(top, Ref(name))], onward)
    return [*preferred(), (rank - 1,)] if rank > 1 else []
