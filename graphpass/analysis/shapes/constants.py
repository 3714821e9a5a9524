"""The shape of a TensorProto, and its value where that may take part in a shape."""

import struct

from graphpass.analysis.shapes.facts import Fact, elements_of, valued
from graphpass.ir.attrs import decode_shape
from graphpass.schema import dtypes
from graphpass.schema.messages import Message

# The dtypes whose values are followed, each with the least magnitude that would overflow it.
LIMITS = {dtypes.BOOL: 2, dtypes.INT32: 2**31, dtypes.INT64: 2**63}

_STORAGE = {
    dtypes.BOOL: ("?", "bool_val"),
    dtypes.INT32: ("i", "int_val"),
    dtypes.INT64: ("q", "int64_val"),
}


def constant_fact(tensor: Message) -> Fact:
    """Never touches the content of a large tensor, since reading it would copy it."""
    plain = Fact(decode_shape(tensor.tensor_shape))
    if tensor.dtype not in _STORAGE or (slots := elements_of(plain)) is None:
        return plain
    code, field = _STORAGE[tensor.dtype]
    if content := tensor.tensor_content:
        layout = f"<{len(slots)}{code}"
        if len(content) != struct.calcsize(layout):
            return plain
        return valued(plain.shape, map(int, struct.unpack(layout, content)))
    # A short list is completed with its last entry, an empty one with zeros (tensor.cc).
    listed = [int(number) for number in getattr(tensor, field)[: len(slots)]]
    return valued(plain.shape, listed + (listed[-1:] or [0]) * (len(slots) - len(listed)))
