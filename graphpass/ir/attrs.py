"""Attribute values: between AttrValue messages and plain Python."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from graphpass.messages.errors import InternalError
from graphpass.schema.messages import AttrValue, Message

# None stands for an unknown rank, or an unknown dimension.
Shape: TypeAlias = tuple[int | None, ...] | None

_LIST_FIELDS = ("i", "type", "s", "f", "b", "shape", "func", "tensor")
_NO_ATTRS: Mapping[str, Message] = {}


class BorrowedAttrs(dict[str, Message]):
    """The attributes that were read, by sorted name. Nodes that are alike share one.

    `extra` has those that were set since, so that only they need writing. `decoded` has what
    `Node.attr` has made of them.
    """

    __slots__ = ("_functions", "_last_update", "decoded", "extra")

    def __init__(self, given: Mapping[str, Message], extra: Mapping[str, Message] = _NO_ATTRS):
        # A proto map's own order changes from one process to the next.
        for key in sorted(given):
            self[key] = given[key]
        self.extra, self.decoded = extra, dict[object, Any]()
        self._last_update: tuple[object, BorrowedAttrs] | None = None
        self._functions: tuple[str, ...] | None = None

    @property
    def functions(self) -> tuple[str, ...]:
        if self._functions is None:
            self._functions = function_names(self)
        return self._functions

    def updated(self, values: Mapping[str, Message]) -> "BorrowedAttrs":
        """Nodes that were alike stay so when each gets the same mark."""
        key = (*values, *map(id, values.values()))
        if self._last_update is None or self._last_update[0] != key:
            self._last_update = key, BorrowedAttrs({**self, **values}, {**self.extra, **values})
        return self._last_update[1]


def function_names(attrs: Mapping[str, Message]) -> tuple[str, ...]:
    """The functions that these attributes name, at any depth."""
    names: list[str] = []
    pending = list(attrs.values())
    for value in pending:
        for func in [value.func] if value.HasField("func") else value.list.func:
            names.append(func.name)
            pending.extend(func.attr[key] for key in sorted(func.attr))
    return tuple(name for name in names if name)


def decode_shape(proto: Message) -> Shape:
    if proto.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def admits(declared: Shape, actual: Shape) -> bool:
    """Whether every tensor of the `actual` shape fits the `declared` one."""
    if declared is None or actual is None:
        return declared is None
    return len(declared) == len(actual) and all(
        size in (None, other) for size, other in zip(declared, actual, strict=True)
    )


def common_shape(first: Shape, second: Shape) -> tuple[bool, Shape]:
    """Whether a tensor can have both shapes, and the shape of those that do."""
    if first is None or second is None:
        return True, second if first is None else first
    pairs = list(zip(first, second, strict=False))
    fits = len(first) == len(second) and all(None in pair or pair[0] == pair[1] for pair in pairs)
    return fits, tuple(ours if theirs is None else theirs for ours, theirs in pairs)


def encode_shape(shape: Shape, proto: Message) -> None:
    proto.SetInParent()
    proto.unknown_rank = shape is None
    for size in shape or ():
        proto.dim.add(size=-1 if size is None else size)


def decode_attr(value: Message) -> Any:
    """The Python form of an AttrValue.

    Strings are `str` (undecodable bytes as surrogates), types are numbers, shapes are `Shape`,
    functions are their names, lists are tuples, and tensors stay TensorProto messages.
    """
    field = value.WhichOneof("value")
    if field == "list":
        items = value.list
        for name in _LIST_FIELDS:
            if found := getattr(items, name):
                return tuple(_decode_item(name, item) for item in found)
        return ()
    if field is None or field == "placeholder":
        return None
    return _decode_item(field, getattr(value, field))


def _decode_item(field: str, item: Any) -> Any:
    if field == "s":
        return item.decode("utf-8", "surrogateescape")
    if field == "shape":
        return decode_shape(item)
    return item.name if field == "func" else item


def encode_attr(value: Any, kind: str | None = None) -> Message:
    """The AttrValue for `value`, where `kind` is an OpDef attribute type such as `list(int)`.

    Without a kind, it is taken from the Python type. An AttrValue passes through.
    """
    if isinstance(value, AttrValue):
        return value
    kind = kind or _kind_of(value)
    proto = AttrValue()
    if not kind.startswith("list("):
        if kind in ("shape", "func", "tensor"):
            _fill(kind, value, getattr(proto, kind))
        else:
            setattr(proto, _SCALAR_FIELDS[kind], _scalar(value))
        return proto
    kind = kind[5:-1]
    proto.list.SetInParent()
    for item in value:
        if kind in _SCALAR_FIELDS:
            getattr(proto.list, _SCALAR_FIELDS[kind]).append(_scalar(item))
        else:
            _fill(kind, item, getattr(proto.list, kind).add())
    return proto


_SCALAR_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type"}
_KINDS = {bool: "bool", int: "int", float: "float", str: "string", bytes: "string"}


def _kind_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"list({_kind_of(value[0]) if value else 'int'})"
    if type(value) not in _KINDS:
        raise InternalError(f"no attribute type fits a {type(value).__name__}")
    return _KINDS[type(value)]


def _scalar(value: Any) -> Any:
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def _fill(kind: str, value: Any, proto: Message) -> None:
    if kind == "shape":
        encode_shape(value, proto)
    elif kind == "func":
        proto.name = value
    else:
        proto.CopyFrom(value)
