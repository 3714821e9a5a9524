"""The contents of constants. Sizes come from dtype and shape, since reading content copies it."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from graphpass.ir.attrs import decode_shape, encode_shape
from graphpass.ir.bfloat16 import bfloat16_bits, bfloat16_values
from graphpass.ir.node import Node, make_node
from graphpass.schema import dtypes
from graphpass.schema.messages import Message, TensorProto

CONSTANT_OPS = ("Const", "HostConst")
# For each dtype: the repeated field that may hold its values, and its struct code.
_LAYOUTS = {
    dtypes.FLOAT32: ("float_val", "f"),
    dtypes.FLOAT64: ("double_val", "d"),
    dtypes.FLOAT16: ("half_val", "H"),
    dtypes.BFLOAT16: ("half_val", "H"),
    dtypes.INT8: ("int_val", "b"),
    dtypes.UINT8: ("int_val", "B"),
    dtypes.INT16: ("int_val", "h"),
    dtypes.UINT16: ("int_val", "H"),
    dtypes.INT32: ("int_val", "i"),
    dtypes.UINT32: ("uint32_val", "I"),
    dtypes.INT64: ("int64_val", "q"),
    dtypes.UINT64: ("uint64_val", "Q"),
    dtypes.BOOL: ("bool_val", "?"),
    dtypes.STRING: ("string_val", ""),
}


def constant_tensor(node: Node) -> Message | None:
    """The TensorProto of a Const node, else None."""
    value = node.attrs.get("value") if node.op in CONSTANT_OPS else None
    return value.tensor if value is not None and value.HasField("tensor") else None


def tensor_shape(tensor: Message) -> tuple[int, ...]:
    return tuple(size or 0 for size in decode_shape(tensor.tensor_shape) or ())


def tensor_bytes(tensor: Message) -> int:
    """The size of a tensor in memory, counting one byte for each string."""
    return math.prod(tensor_shape(tensor)) * dtypes.size(tensor.dtype)


def constant_bytes(node: Node) -> int:
    """`tensor_bytes` of a Const node; 0 for any other node."""
    return node.derived(_value_bytes) if node.op in CONSTANT_OPS else 0


def _value_bytes(node: Node) -> int:
    tensor = constant_tensor(node)
    return 0 if tensor is None else tensor_bytes(tensor)


def tensor_values(tensor: Message, most: int = 64) -> tuple[Any, ...] | None:
    """The flat elements as Python numbers, bools or bytes.

    None for more than `most` elements, a dtype with no such form, or malformed content.
    """
    count = math.prod(tensor_shape(tensor))
    if count > most or tensor.dtype not in _LAYOUTS:
        return None
    field, code = _LAYOUTS[tensor.dtype]
    if content := tensor.tensor_content:
        if not code or len(content) != count * struct.calcsize(f"<{code}"):
            return None
        values = struct.unpack(f"<{count}{code}", content)
    else:
        values = tuple(getattr(tensor, field)[:count])
        # The last value repeats to fill the shape, and no value at all means zeros.
        zero = struct.unpack(f"<{code}", bytes(struct.calcsize(f"<{code}")))[0] if code else b""
        values += (values[-1] if values else zero,) * (count - len(values))
    if tensor.dtype == dtypes.FLOAT16:
        return struct.unpack(f"<{count}e", struct.pack(f"<{count}H", *(v & 0xFFFF for v in values)))
    if tensor.dtype == dtypes.BFLOAT16:
        return tuple(bfloat16_values(values).tolist())
    return values


def constant_values(node: Node, most: int = 64) -> tuple[Any, ...] | None:
    """`tensor_values` of a Const node; None for any other node."""
    tensor = constant_tensor(node)
    return None if tensor is None else tensor_values(tensor, most)


def make_constant(name: str, dtype: int, values: Sequence[Any], shape: tuple[int, ...]) -> Node:
    """A Const node with these flat elements."""
    tensor = TensorProto(dtype=dtype)
    encode_shape(shape, tensor.tensor_shape)
    if dtype == dtypes.FLOAT16:
        values = [struct.unpack("<H", struct.pack("<e", v))[0] for v in values]
    elif dtype == dtypes.BFLOAT16:
        values = bfloat16_bits(values).tolist()
    getattr(tensor, _LAYOUTS[dtype][0]).extend(values)
    return make_node(name, "Const", dtype=dtype, value=tensor)
