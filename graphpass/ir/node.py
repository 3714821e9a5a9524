"""Nodes, and the references that join them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from graphpass.errors import ModelError, printable
from graphpass.ir.attrs import decode_attr, encode_attr
from graphpass.schema import dtypes
from graphpass.schema.messages import Message
from graphpass.schema.ops import ArgSpec, OpSpec, op_spec

# A function's argument is a node with this op, whose name is listed in `Graph.args`.
ARG = "_Arg"
MAX_TENSORS_PER_ARG = 1_000_000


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


@dataclass(frozen=True, slots=True, eq=False)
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
    _takes: tuple[int, ...] | None = field(default=None, init=False, repr=False)
    _gives: tuple[int, ...] | None = field(default=None, init=False, repr=False)

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as `decode_attr` gives it, else the op's default, else `default`."""
        value = self.attrs.get(name)
        if value is None and self.spec is not None:
            value = self.spec.defaults.get(name)
        return default if value is None else decode_attr(value)

    def predecessors(self) -> Iterator[str]:
        """The names behind the data inputs, then the control inputs; a name may repeat."""
        for ref in self.inputs:
            yield ref.node
        yield from self.controls

    def arg_dtypes(self, arg: ArgSpec) -> tuple[int, ...]:
        """The dtype of each tensor that one named input or output stands for."""
        if arg.type_list_attr:
            listed = self.attr(arg.type_list_attr)
            found = tuple(map(_as_int, listed)) if isinstance(listed, tuple) else ()
        else:
            dtype = arg.dtype
            if arg.type_attr:
                value = self.attrs.get(arg.type_attr)
                dtype = (value is not None and value.type) or _as_int(self.attr(arg.type_attr))
            count = _as_int(self.attr(arg.number_attr)) if arg.number_attr else 1
            if count > MAX_TENSORS_PER_ARG:
                raise ModelError(
                    f"node {printable(self.name)} declares {count:,} tensors in one list, past the "
                    f"limit of {MAX_TENSORS_PER_ARG:,}; export the model again"
                )
            found = (dtype,) * count
        return tuple(map(dtypes.reference, found)) if arg.is_ref else found

    def input_dtypes(self) -> tuple[int, ...]:
        """The dtype that the op expects at each input; empty for an undefined op."""
        if self._takes is None:
            object.__setattr__(self, "_takes", self._dtypes(self.spec.inputs if self.spec else ()))
        return self._takes or ()

    def output_dtypes(self) -> tuple[int, ...]:
        """The dtype at each output port; empty for an undefined op."""
        if self._gives is None:
            object.__setattr__(self, "_gives", self._dtypes(self.spec.outputs if self.spec else ()))
        return self._gives or ()

    def _dtypes(self, args: tuple[ArgSpec, ...]) -> tuple[int, ...]:
        if len(args) == 1:
            return self.arg_dtypes(args[0])
        return tuple(chain.from_iterable(map(self.arg_dtypes, args)))

    def input_names(self) -> tuple[str, ...]:
        """The name that the op's definition gives each input; a list repeats its name."""
        args = self.spec.inputs if self.spec else ()
        return tuple(arg.name for arg in args for _ in self.arg_dtypes(arg))

    def outputs(self) -> tuple[Ref, ...]:
        return tuple(Ref(self.name, port) for port in range(len(self.output_dtypes())))

    def function_attrs(self) -> tuple[str, ...]:
        """The functions that the node's attributes name. See also `MetaGraph.callees`."""
        if self.spec is not None and not self.spec.takes_functions:
            return ()
        names: list[str] = []
        pending = list(self.attrs.values())
        for value in pending:
            for func in [value.func] if value.HasField("func") else value.list.func:
                names.append(func.name)
                pending.extend(func.attr[key] for key in sorted(func.attr))
        return tuple(name for name in names if name)

    def with_attrs(self, **values: Any) -> "Node":
        """A copy with these attributes set from Python values or AttrValue messages."""
        return replace(self, attrs={**self.attrs, **_encoded(self.spec, values)})

    def without_attrs(self, *names: str) -> "Node":
        if not any(name in self.attrs for name in names):
            return self
        return replace(self, attrs={k: v for k, v in self.attrs.items() if k not in names})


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


def _as_int(value: Any) -> int:
    """A malformed or missing type or count reads as 0, which is also the unknown dtype."""
    return value if isinstance(value, int) else 0
