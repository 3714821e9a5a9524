"""New nodes. They join a model when an editor is given them."""

import difflib
from typing import Any

import numpy as np

from graphpass.edit.attributes import dtype_number, encodable
from graphpass.edit.views import Node, Tensor, dtype_of, tensor_of
from graphpass.io.tensor_data import storage_dtype, tensor_attr
from graphpass.ir import make_node
from graphpass.ir.bfloat16 import bfloat16_bits
from graphpass.messages.wording import listed
from graphpass.schema import dtypes
from graphpass.schema.ops import ArgSpec, op_defs, op_spec

# Python's numbers get the types that TensorFlow gives them.
_OF_PYTHON = {"float64": "float32", "int64": "int32"}


def op(name: str, /, *inputs: Any, **attrs: Any) -> Node:
    """A new node of a TensorFlow op, with the inputs and attributes of `tf.raw_ops`.

    An input is a tensor, a node of one output, or a value for a constant; a list where the op takes
    a list. Types and counts that follow from the inputs are filled in. A dtype is given by name.
    """
    if (spec := op_spec(name)) is None:
        close = difflib.get_close_matches(name, op_defs(), 1)
        raise ValueError(
            f"TensorFlow has no op {name}" + (f"; did you mean {close[0]}?" if close else "")
        )
    if len(inputs) != len(spec.inputs):
        takes = listed(arg.name for arg in spec.inputs)
        raise TypeError(f"{name} was given {len(inputs)} inputs, and takes these: {takes}")
    for key in (key for key in attrs if key not in spec.attr_kinds):
        raise TypeError(f"{name} has no attribute {key}; it has {listed(spec.attr_kinds)}")
    attrs = encodable(spec.attr_kinds, attrs)
    groups = [
        list(given) if arg.number_attr or arg.type_list_attr else [given]
        for arg, given in zip(spec.inputs, inputs, strict=True)
    ]
    for arg, group in zip(spec.inputs, groups, strict=True):
        for item in (item for item in group if arg.type_attr and isinstance(item, Node | Tensor)):
            attrs.setdefault(arg.type_attr, dtype_of(tensor_of(item)))
    tensors = [
        t
        for arg, group in zip(spec.inputs, groups, strict=True)
        for t in _bind(name, arg, group, attrs)
    ]
    if missing := [key for key in spec.attr_kinds if key not in attrs and key not in spec.defaults]:
        raise TypeError(f"{name} needs the attributes {listed(missing)}")
    return Node(make_node("", name).with_attrs(**attrs), None, tuple(tensors))


def _bind(name: str, arg: ArgSpec, group: list[Any], attrs: dict[str, Any]) -> list[Tensor]:
    """The tensors of one named input. The attributes that they decide are set."""
    tensors = []
    for item in group:
        wanted = attrs.get(arg.type_attr, arg.dtype)
        is_value = not isinstance(item, Node | Tensor)
        tensor = tensor_of(
            constant(item, dtypes.name(wanted) if wanted else None) if is_value else item
        )
        if wanted and dtype_of(tensor) not in (wanted, dtypes.UNKNOWN):
            raise TypeError(
                f"input {arg.name} of {name} takes {dtypes.name(wanted)}, not {tensor!r}"
            )
        if arg.type_attr:
            attrs.setdefault(arg.type_attr, dtype_of(tensor))
        tensors.append(tensor)
    if arg.number_attr:
        attrs[arg.number_attr] = len(tensors)
    if arg.type_list_attr:
        attrs[arg.type_list_attr] = [*map(dtype_of, tensors)]
    return tensors


def constant(value: Any, dtype: str | None = None) -> Node:
    """A new Const. Without `dtype`, an array keeps its own, a float is float32, an int int32."""
    array = np.asarray(value)
    if array.dtype.kind in "SUO" or (dtype == "string" and not array.size):
        items = np.asarray(value, object)
        texts = [item.encode() if isinstance(item, str) else item for item in items.flat]
        if dtype not in (None, "string") or not all(isinstance(text, bytes) for text in texts):
            raise TypeError(f"no {dtype or 'constant'} can hold {value!r:.60}")
        array, dtype = np.array(texts, object).reshape(items.shape), "string"
    own = array.dtype.name
    number = dtype_number(dtype or (own if hasattr(value, "dtype") else _OF_PYTHON.get(own, own)))
    if number == dtypes.BFLOAT16:
        array = bfloat16_bits(array)
    elif number != dtypes.STRING or array.dtype != object:
        kind = storage_dtype(number)
        if kind is None or (kind.kind in "iub" and not np.array_equal(array.astype(kind), array)):
            raise TypeError(f"no {dtypes.name(number)} can hold {value!r:.60}")
    return Node(make_node("", "Const", dtype=number, value=tensor_attr(array, number)))
