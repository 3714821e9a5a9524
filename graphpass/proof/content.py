"""Terms for stored data, by the bytes that loading gives and never by name."""

import math
from pathlib import Path

import numpy as np

from graphpass.io.checkpoint import CheckpointIndex
from graphpass.io.tensor_data import Array, constant_elements, entry_shape, read_tensor
from graphpass.ir import Node
from graphpass.ir.tensors import CONSTANT_OPS, constant_tensor, tensor_shape
from graphpass.proof.terms import Small, Terms
from graphpass.schema import dtypes
from graphpass.schema.messages import Message

_SMALL = 64
_SAMPLE = 16
_CHUNK = 2**22


class Contents:
    """Tensors are compared in full, which is exact, and several times quicker than a digest."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._alike: dict[object, list[tuple[Array, int]]] = {}
        self._stored: dict[tuple[str, str], int] = {}
        # A node's kind stands for its attributes only while it lives.
        self._constants: dict[object, tuple[Node, int | None]] = {}
        self._checksums: dict[int, int] = {}

    def constant(self, node: Node) -> int | None:
        """None for a node that is no constant."""
        if node.op not in CONSTANT_OPS:
            return None
        if node.kind not in self._constants:
            tensor = constant_tensor(node)
            self._constants[node.kind] = node, None if tensor is None else self._tensor(tensor)
        return self._constants[node.kind][1]

    def _tensor(self, tensor: Message) -> int:
        elements = constant_elements(tensor)
        if elements is None:
            return self._terms.number("data", tensor.SerializeToString(deterministic=True))
        return self._number(tensor.dtype, tensor_shape(tensor), elements)

    def stored(self, index: CheckpointIndex, key: str) -> int:
        """One tensor of a checkpoint. Raises `ModelError` where the files do not hold it."""
        if (index.prefix, key) not in self._stored:
            entry, array = index.entries[key], read_tensor(index, key)
            if array is None:
                number = self._terms.number("data", ("unreadable", index.prefix, key))
            else:
                number = self._number(entry.dtype, entry_shape(entry), array.reshape(-1))
                # TensorFlow refuses right bytes under a wrong checksum.
                is_plain = not entry.slices and not index.big_endian
                if is_plain and self._checksums.setdefault(number, entry.crc32c) != entry.crc32c:
                    number = self._terms.number("data", ("checksum", entry.crc32c), number)
            self._stored[index.prefix, key] = number
        return self._stored[index.prefix, key]

    def files(self, *paths: Path) -> int:
        """Stands for the path of an asset, or of a checkpoint that only TensorFlow can read."""
        contents = (np.fromfile(path, np.uint8) for path in paths if path.is_file())
        return self._terms.number("file", (), *(self._number(0, (c.size,), c) for c in contents))

    def _number(self, dtype: int, shape: tuple[int, ...], elements: Array) -> int:
        """`elements` are flat. If they are fewer than the shape holds, the last one repeats."""
        count = math.prod(shape)
        if elements.size < count <= _SMALL:
            elements = np.pad(elements, (0, count - elements.size), "edge")
        if dtype == dtypes.STRING:
            number = self._terms.number("data", (dtype, shape, tuple(elements)))
        elif count <= _SMALL:
            number = self._terms.number("data", (dtype, shape, elements.tobytes()))
        else:
            number = self._large(dtype, shape, elements)
        self._terms.shapes[number], self._terms.dtypes[number] = shape, dtype
        if dtype not in (dtypes.STRING, dtypes.UNKNOWN):
            self._terms.arrays[number] = elements
        if count <= _SMALL or dtype == dtypes.STRING:
            self._terms.small[number] = Small(dtype, shape, tuple(elements.tolist()))
        return number

    def _large(self, dtype: int, shape: tuple[int, ...], elements: Array) -> int:
        sample = np.linspace(0, math.prod(shape) - 1, _SAMPLE).astype(np.int64)
        key = dtype, shape, elements[np.minimum(sample, elements.size - 1)].tobytes()
        alike = self._alike.setdefault(key, [])
        for other, number in alike:
            if _same(elements, other):
                return number
        alike.append((elements, self._terms.number("data", (key, len(alike)))))
        return alike[-1][1]


def _same(one: Array, other: Array) -> bool:
    """Bit for bit, where the shorter one goes on with its last element."""
    width = min(one.itemsize, 8)
    short, long = sorted(
        (np.ascontiguousarray(a).view(f"u{width}").reshape(a.size, -1) for a in (one, other)),
        key=len,
    )
    head = long[: len(short)]
    return bool((long[len(short) :] == short[-1]).all()) and all(
        np.array_equal(short[at : at + _CHUNK], head[at : at + _CHUNK])
        for at in range(0, len(short), _CHUNK)
    )
