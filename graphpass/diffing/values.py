"""Attribute values in a form that is equal exactly when they mean the same, and as text."""

import hashlib
import math
import re
from collections.abc import Hashable

import numpy as np
from google.protobuf import text_format
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from graphpass.io.checkpoint_objects import parse_objects, spelled_out
from graphpass.io.tensor_data import Array, as_numbers, constant_elements
from graphpass.ir.attrs import Shape, decode_shape
from graphpass.ir.tensors import tensor_shape
from graphpass.messages.wording import shape_text
from graphpass.ops.stablehlo.module import CONTRACTIONS, MAGIC, Module, producer, read_module
from graphpass.schema import dtypes
from graphpass.schema.messages import Message

# Older savers write into a folder with a random name.
_SAVER_FOLDER = re.compile(rb"_temp_[0-9a-f]{32}/part")
_MOST_IN_AN_OPERAND = 16
_MOST_SHOWN = 12
_MOST_CHARACTERS = 160


def is_weight(tensor: Message) -> bool:
    """Whether a constant is data, and not an operand such as an axis, a shape or an epsilon."""
    count = math.prod(tensor_shape(tensor))
    if tensor.dtype in dtypes.FLOATS:
        return count > 1
    return count > _MOST_IN_AN_OPERAND and tensor.dtype != dtypes.STRING


def canonical(key: str, value: Message) -> Hashable:
    """The meaning of an AttrValue that holds no function."""
    if value.HasField("tensor"):
        return canonical_tensor(value.tensor)
    if key == "module" and (module := _module(value)):
        # Its bytes also hold the paths and the line numbers of the code that was exported.
        return producer(value.s), module.digest
    fields = wire_fields(value.s) if key == "config_proto" else None
    if fields and not any(isinstance(data, UnknownFieldSet) for _, data in fields):
        # Its first field is a map, whose order changes from one export to the next.
        devices = sorted(repr(data) for number, data in fields if number == 1)
        return (*devices, *(field for field in fields if field[0] != 1))
    content: bytes = value.SerializeToString(deterministic=True)
    return content


def _module(value: Message) -> Module | None:
    """The StableHLO in an attribute, if it can be read."""
    module = read_module(value.s) if value.s.startswith(MAGIC) else None
    return None if module is None or module.problem else module


def _module_text(module: Module, version: str, whole: bool) -> str:
    """The digest comes last, so that two texts first differ at an op, unless only weights do."""
    if whole:
        return f"{' '.join(module.text.split())} {version} {module.digest[:12]}"
    ops = sorted(module.ops.most_common(), key=lambda pair: pair[0] not in CONTRACTIONS)
    counts = ", ".join(f"{count} {op}" for op, count in ops)
    return f"{version} {module.digest[:12]}, {module.ops.total():,} ops: {counts}"


def canonical_tensor(tensor: Message) -> Hashable:
    """The same for each encoding of one tensor. A repeated last value is never spelled out."""
    elements = constant_elements(tensor)
    if elements is None:
        return hashlib.sha256(tensor.SerializeToString(deterministic=True)).digest()
    if tensor.dtype == dtypes.STRING:
        strings = list(elements)
        while len(strings) > 1 and strings[-1] == strings[-2]:
            strings.pop()
        content = repr([_string(text) for text in strings]).encode()
    else:
        content = _without_repeats(elements).tobytes()
    if len(content) > 32:
        content = hashlib.sha256(content).digest() + b"digest"
    return tensor.dtype, decode_shape(tensor.tensor_shape), content


def bits(elements: Array) -> Array:
    """A row of unsigned integers for each element, so that NaN equals NaN and -0 is not 0."""
    width = min(elements.itemsize, 8)
    return elements.view(f"<u{width}").reshape(elements.size, elements.itemsize // width)


def _without_repeats(elements: Array) -> Array:
    if elements.size < 2 or elements[-1:].tobytes() != elements[-2:-1].tobytes():
        return elements
    rows = bits(elements)
    differs = (rows != rows[-1]).any(axis=1)[::-1]
    return elements[: elements.size - int(differs.argmax()) + 1 if differs.any() else 1]


def _string(text: bytes) -> object:
    if _SAVER_FOLDER.fullmatch(text):
        return b"_temp/part"
    objects = parse_objects(text) if b".ATTRIBUTES/" in text else None
    return text if objects is None else spelled_out(objects)


def wire_fields(content: bytes) -> list[tuple[int, object]] | None:
    """The number and data of each field of a serialised message; None if it is not one."""
    try:
        fields: Message = UnknownFieldSet(Empty.FromString(content))
    except DecodeError:
        return None
    return [(field.field_number, field.data) for field in fields]


def unknown_fields(message: Message) -> str:
    """What a message holds beyond the schema, as text."""
    fields: Message = UnknownFieldSet(message)
    return _unknown(fields) if len(fields) else ""


def _unknown(fields: Message) -> str:
    parts = (
        f"{f.field_number}: {_unknown(f.data) if isinstance(f.data, UnknownFieldSet) else f.data!r}"
        for f in fields
    )
    return ", ".join(parts)


def message_text(message: Message) -> str:
    return text_format.MessageToString(message, as_one_line=True, print_unknown_fields=True)


def tensor_type(dtype: int, shape: Shape) -> str:
    return dtypes.name(dtype) + shape_text(shape)


def attr_text(value: Message, *, whole: bool = False) -> str:
    """An AttrValue as people read it. Unless `whole`, it is cut to a line."""
    field = value.WhichOneof("value")
    if field == "s" and (module := _module(value)):
        text = _module_text(module, producer(value.s), whole)
    elif field == "list":
        items = [(f.name, item) for f, found in value.list.ListFields() for item in found]
        shown = [_item(kind, item, whole) for kind, item in items[: None if whole else _MOST_SHOWN]]
        text = f"[{', '.join(shown)}{f', ... ({len(items):,})' if len(items) > len(shown) else ''}]"
    else:
        text = _item(field, getattr(value, field), whole) if field else "none"
    return text if whole or len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _item(field: str, item: Message, whole: bool) -> str:
    if field == "s":
        return repr(item)[1:]
    if field == "type":
        return dtypes.name(item)
    if field == "shape":
        return shape_text(decode_shape(item))
    if field == "func":
        return str(item.name) + (f" {message_text(item)}" if item.attr else "")
    if field == "tensor":
        return _tensor_text(item, whole)
    return (
        str(np.float32(item)) if field == "f" else str(item).lower() if field == "b" else str(item)
    )


def _tensor_text(tensor: Message, whole: bool) -> str:
    shape = tensor_shape(tensor)
    kind, count = tensor_type(tensor.dtype, shape), math.prod(shape)
    if count > _MOST_IN_AN_OPERAND and not (whole and tensor.dtype == dtypes.STRING):
        return kind
    if (elements := constant_elements(tensor)) is None:
        return f"{kind} {message_text(tensor)}"
    values = [
        repr(v)[1:] if isinstance(v, bytes) else str(v) for v in as_numbers(elements, tensor.dtype)
    ]
    values += values[-1:] * (min(count, _MOST_IN_AN_OPERAND) - len(values))
    return f"{kind} {', '.join(values)}".rstrip()


def contrasted(before: str | None, after: str | None) -> tuple[str | None, str | None]:
    """Two texts cut to a line each, around the first place where they differ."""
    start = 0
    if before and after and max(len(before), len(after)) > _MOST_CHARACTERS:
        pairs = enumerate(zip(before, after, strict=False))
        first = next((at for at, (a, b) in pairs if a != b), min(len(before), len(after)))
        start = max(first - _MOST_CHARACTERS // 4, 0)

    def cut(text: str | None) -> str | None:
        if text is None:
            return None
        end = start + _MOST_CHARACTERS
        return f"{'...' if start else ''}{text[start:end]}{'...' if len(text) > end else ''}"

    return cut(before), cut(after)
