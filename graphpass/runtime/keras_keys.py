"""A Keras file has no signature, so its keys are those of the model that it is compared with."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphpass.ir import MetaGraph, Signature
from graphpass.schema import dtypes
from graphpass.schema.messages import Message

_MADE_UP = re.compile(r"input_layer|keras_tensor|.*\d")


class Port(NamedTuple):
    """An input or an output. `shape` is empty where even the rank is unknown."""

    key: str
    dtype: str
    shape: Sequence[int | None]


class Keys(NamedTuple):
    """The signatures that have these ports, in the order of the call where that is known."""

    signatures: Sequence[str]
    inputs: Sequence[Port]
    outputs: Sequence[Port]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Keys":
        names, inputs, outputs = fields
        return cls(names, [Port(*p) for p in inputs], [Port(*p) for p in outputs])


def keys_of(meta: MetaGraph) -> Keys | None:
    """Those of the default signature, or else of the first."""
    signatures = meta.signatures
    if (main := signatures.get("serving_default") or next(iter(signatures.values()), None)) is None:
        return None
    alike = [name for name, other in signatures.items() if _ports(other) == _ports(main)]
    inputs, outputs = _ports(main)
    # Keras saves the model's own call too, which has the inputs in their order.
    records = sorted(meta.source.object_graph_def.concrete_functions.items())
    calls = (one.canonicalized_input_signature.tuple_value.values[:1] for _, one in records)
    orders = (_names_in(call[0]) for call in calls if call)
    if order := next((names for names in orders if sorted(names) == [*main.inputs]), None):
        inputs.sort(key=lambda port: order.index(port.key))
    return Keys(alike, inputs, outputs)


def is_keras_2(meta: MetaGraph) -> bool:
    """Whether it has the layers, the optimiser and the training functions that Keras 2 saved."""
    objects = meta.source.object_graph_def.nodes
    return any(one.user_object.identifier.startswith("_tf_keras") for one in objects)


def paired(own: Sequence[Port], theirs: Sequence[Port]) -> list[Port]:
    """For each of a Keras model's ports, the one of `theirs` that it is. There are as many."""
    by_key = {port.key: port for port in theirs}
    if by_key.keys() == {port.key for port in own}:
        return [by_key[port.key] for port in own]
    left, found = [*theirs], dict[int, Port]()

    for test in (_has_name, _has_type, _any):
        for at, port in enumerate(own):
            match = next((other for other in left if test(port, other)), None)
            if at not in found and match is not None:
                left.remove(found.setdefault(at, match))
    return [found[at] for at in range(len(own))]


def _has_name(a: Port, b: Port) -> bool:
    """A key that Keras made up may stand for another port in each export."""
    return a.key == b.key and not _MADE_UP.fullmatch(a.key)


def _has_type(a: Port, b: Port) -> bool:
    return (a.dtype, [*a.shape[1:]]) == (b.dtype, [*b.shape[1:]])


def _any(a: Port, b: Port) -> bool:
    return True


def _ports(signature: Signature) -> tuple[list[Port], list[Port]]:
    """In the order of the counters in their keys."""
    inputs, outputs = (
        [
            Port(key, dtypes.name(infos[key].dtype), infos[key].shape or ())
            for key in sorted(infos, key=_counted)
        ]
        for infos in (signature.inputs, signature.outputs)
    )
    return inputs, outputs


def _counted(key: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", key)]


def _names_in(value: Message) -> list[str]:
    if value.HasField("tensor_spec_value"):
        return [value.tensor_spec_value.name]
    items = [*value.tuple_value.values, *value.list_value.values]
    items += (value.dict_value.fields[key] for key in sorted(value.dict_value.fields))
    return [name for item in items for name in _names_in(item)]
