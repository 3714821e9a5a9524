"""Nodes, and the references that join them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field
from typing import Any, NamedTuple, TypeVar

from graphpass.ir.attrs import BorrowedAttrs, decode_attr, encode_attr, function_names
from graphpass.ir.op_types import MAX_TENSORS_PER_ARG, OpTypes, op_types
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import printable
from graphpass.schema.messages import Message
from graphpass.schema.ops import OpSpec, op_spec
from graphpass.support.records import record

# A function's argument is a node with this op, whose name is listed in `Graph.args`.
_T = TypeVar("_T")
ARG = "_Arg"


class Ref(NamedTuple):
    """One output of a node.

    Inside a function an output is spelled by name, and only the op's definition turns that
    into a port. Where there is none, `spelling` keeps the text after the node's name.
    """

    node: str
    port: int = 0
    spelling: str = ""

    def __str__(self) -> str:
        return f"{self.node}:{self.spelling or self.port}"

    @classmethod
    def parse(cls, text: str) -> "Ref":
        """The ref that a GraphDef spells `node` or `node:1`."""
        node, colon, port = text.rpartition(":")
        if colon and port.isascii() and port.isdigit() and len(port) < 10:
            return cls(node, int(port))
        return cls(text)


class Origin(NamedTuple):
    """Where a moved node stood before; `function` is empty for the top-level graph."""

    function: str
    node: str


@record(eq=False)
class Node:
    """One op. `attrs` holds AttrValue messages; `spec` is None for an op nothing defines."""

    name: str
    op: str
    inputs: tuple[Ref, ...]
    controls: tuple[str, ...]
    device: str
    attrs: Mapping[str, Message]
    spec: OpSpec | None
    origin: Origin | None = None
    source: Message | None = None
    # Reading an attribute from a message is slow, and every analysis asks for these.
    _types: OpTypes | None = field(default=None, init=False, repr=False)

    @property
    def is_stateful(self) -> bool:
        """Whether TensorFlow keeps it in a function though nothing uses it. See `ops.effects`."""
        return self.spec is None or self.spec.stateful

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as `decode_attr` gives it, else the op's default, else `default`."""
        attrs = self.attrs
        if name not in attrs:
            value = self.spec.defaults.get(name) if self.spec is not None else None
            return default if value is None else decode_attr(value)
        if type(attrs) is not BorrowedAttrs:
            return decode_attr(attrs[name])
        if name not in attrs.decoded:
            attrs.decoded[name] = decode_attr(attrs[name])
        return attrs.decoded[name]

    def derived(self, rule: Callable[["Node"], _T]) -> _T:
        """What `rule` makes of the attributes alone. Nodes that are alike work it out once."""
        if type(attrs := self.attrs) is not BorrowedAttrs:
            return rule(self)
        if rule not in attrs.decoded:
            attrs.decoded[rule] = rule(self)
        found: _T = attrs.decoded[rule]
        return found

    def predecessors(self) -> tuple[str, ...]:
        """The names behind the data inputs, then the control inputs; a name may repeat."""
        inputs = self.inputs
        if len(inputs) == 1:
            return (inputs[0][0], *self.controls)
        return (*[ref[0] for ref in inputs], *self.controls)

    @property
    def kind(self) -> tuple[str, int]:
        """Equal only for nodes of one op with the same attributes, while those nodes live."""
        return self.op, id(self.attrs)

    @property
    def types(self) -> OpTypes:
        if (found := self._types) is None:
            try:
                found = op_types(self.spec, self.attrs)
            except OverflowError as error:
                raise ModelError(
                    f"node {printable(self.name)} declares {error.args[0]:,} tensors in one list, "
                    f"past the limit of {MAX_TENSORS_PER_ARG:,}; export the model again"
                ) from error
            object.__setattr__(self, "_types", found)
        return found

    def input_dtypes(self) -> tuple[int, ...]:
        """The dtype that the op expects at each input; empty for an undefined op."""
        return (self._types or self.types).takes

    def output_dtypes(self) -> tuple[int, ...]:
        """The dtype at each output port; empty for an undefined op."""
        return (self._types or self.types).gives

    def outputs(self) -> tuple[Ref, ...]:
        return tuple([Ref(self.name, port) for port in range(len(self.output_dtypes()))])

    def function_attrs(self) -> tuple[str, ...]:
        """The functions that the node's attributes name; `MetaGraph.callees` is the one to ask."""
        attrs = self.attrs
        return attrs.functions if isinstance(attrs, BorrowedAttrs) else function_names(attrs)

    def with_attrs(self, **values: Any) -> "Node":
        """A copy with these attributes set from Python values or AttrValue messages."""
        return self.with_messages(_encoded(self.spec, values))

    def with_messages(self, new: Mapping[str, Message]) -> "Node":
        old = self.attrs
        attrs = old.updated(new) if isinstance(old, BorrowedAttrs) else {**old, **new}
        return self._with(attrs, new)

    def without_attrs(self, *names: str) -> "Node":
        if self.attrs.keys().isdisjoint(names):
            return self
        return self._with({k: v for k, v in self.attrs.items() if k not in names}, names)

    def moved(
        self,
        inputs: tuple[Ref, ...],
        controls: tuple[str, ...],
        *,
        name: str | None = None,
        device: str | None = None,
        origin: Origin | None = None,
    ) -> "Node":
        """The same op in another place. For many nodes this is far quicker than `replace`."""
        name, device = name or self.name, self.device if device is None else device
        return self.alike(name, inputs, controls, device, origin or self.origin, self.source)

    def alike(
        self,
        name: str,
        inputs: tuple[Ref, ...],
        controls: tuple[str, ...],
        device: str,
        origin: Origin | None,
        source: Message,
    ) -> "Node":
        """Another node with this op and these attributes."""
        node = Node(name, self.op, inputs, controls, device, self.attrs, self.spec, origin, source)
        node._types = self._types  # type: ignore[misc]
        return node

    def _with(self, attrs: Mapping[str, Message], changed: Iterable[str]) -> "Node":
        rest = self.spec, self.origin, self.source
        node = Node(self.name, self.op, self.inputs, self.controls, self.device, attrs, *rest)
        if self.spec is not None and set(changed).isdisjoint(self.spec.typing_attrs):
            node._types = self._types  # type: ignore[misc]
        return node


def make_node(
    name: str,
    op: str,
    inputs: Iterable[Ref] = (),
    /,
    *,
    controls: Iterable[str] = (),
    device: str = "",
    **attrs: Any,
) -> Node:
    """A new node of a stock op, with attributes given as Python values."""
    spec = op_spec(op)
    return Node(name, op, tuple(inputs), tuple(controls), device, _encoded(spec, attrs), spec)


def _encoded(spec: OpSpec | None, values: Mapping[str, Any]) -> dict[str, Message]:
    kinds = spec.attr_kinds if spec else {}
    return {
        key: encode_attr(value, "list(shape)" if key == "_output_shapes" else kinds.get(key))
        for key, value in values.items()
    }
