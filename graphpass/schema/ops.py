"""Op definitions: the inputs, outputs and attributes of each TensorFlow op."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from graphpass.schema.messages import DATA, Message, OpList


class ArgSpec(NamedTuple):
    """One named input or output, which attributes may turn into a list of tensors."""

    name: str
    dtype: int
    type_attr: str
    number_attr: str
    type_list_attr: str
    is_ref: bool


@dataclass(frozen=True, slots=True, eq=False)
class OpSpec:
    """An OpDef in plain Python. `defaults` holds AttrValue messages.

    `typing_attrs` name the op's types and the lengths of its lists. `typings` is where the IR
    remembers what follows from each choice of those.
    """

    name: str
    inputs: tuple[ArgSpec, ...]
    outputs: tuple[ArgSpec, ...]
    defaults: Mapping[str, Message]
    attr_kinds: Mapping[str, str]
    takes_functions: bool
    stateful: bool
    source: Message
    typing_attrs: tuple[str, ...]
    typings: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def stock(self) -> bool:
        """Whether stock TensorFlow defines the op, and not only the model."""
        return self.name in op_defs()


def spec_of(op_def: Message) -> OpSpec:
    """The spec of an OpDef message, be it an op's or a function's signature."""

    def args(protos: Message) -> tuple[ArgSpec, ...]:
        return tuple(
            ArgSpec(a.name, a.type, a.type_attr, a.number_attr, a.type_list_attr, a.is_ref)
            for a in protos
        )

    defaults = {a.name: a.default_value for a in op_def.attr if a.HasField("default_value")}
    kinds = {a.name: a.type for a in op_def.attr}
    inputs, outputs = args(op_def.input_arg), args(op_def.output_arg)
    typing = [name for name, kind in kinds.items() if kind in ("type", "list(type)")]
    typing += (
        k for a in (*inputs, *outputs) for k in (a.type_attr, a.number_attr, a.type_list_attr)
    )
    return OpSpec(
        op_def.name,
        inputs,
        outputs,
        defaults,
        kinds,
        any("func" in kind for kind in kinds.values()),
        op_def.is_stateful,
        op_def,
        tuple(dict.fromkeys(filter(None, typing))),
    )


@cache
def op_defs() -> Mapping[str, Message]:
    """The OpDef of every op in stock TensorFlow, by name."""
    return {op.name: op for op in OpList.FromString((DATA / "ops.binpb").read_bytes()).op}


@cache
def op_spec(op: str) -> OpSpec | None:
    """The spec of a stock op, or None for an op that stock TensorFlow lacks."""
    op_def = op_defs().get(op)
    return None if op_def is None else spec_of(op_def)
