"""Numbers for values: two tensors with one number are equal for every input.

Terms are interned exactly, in one table for both models, so no digest can collide.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from graphpass.io.tensor_data import Array
from graphpass.ir import Node
from graphpass.proof.attributes import Attrs, counted, unfollowed


class Term(NamedTuple):
    """`op` is TensorFlow's, or begins in lower case for what only a proof knows."""

    op: str
    attrs: Hashable = ()
    inputs: tuple[int, ...] = ()


class Small(NamedTuple):
    """A constant that is small enough to be an axis, a shape or an index."""

    dtype: int
    shape: tuple[int, ...]
    values: tuple[Any, ...]


class Terms:
    """`nodes` has one node that computes each term of a TensorFlow op."""

    def __init__(self) -> None:
        self._numbers: dict[Term, int] = {}
        # No term is 0, so that each is true.
        self._terms = [Term("nothing")]
        # Each node is kept, so that no other attributes come to have the address of its own.
        self._attrs: dict[object, tuple[Attrs, Node]] = {}
        self.nodes: dict[int, Node] = {}
        self.small: dict[int, Small] = {}
        self.arrays: dict[int, Array] = {}
        """The flat elements of stored numbers. If they are too few, the last one repeats."""
        self.dtypes: dict[int, int] = {}
        self.shapes: dict[int, tuple[int | None, ...] | None] = {}
        """Of the leaves: stored data, inputs, and what a variable holds."""

    def __getitem__(self, number: int) -> Term:
        return self._terms[number]

    def number(self, op: str, attrs: Hashable = (), *inputs: int) -> int:
        term = tuple.__new__(Term, (op, attrs, inputs))
        number = self._numbers.setdefault(term, len(self._terms))
        if number == len(self._terms):
            self._terms.append(term)
        return number

    def of_node(self, node: Node, inputs: Sequence[int]) -> int:
        """The term of the node's first output."""
        number = self.number(node.op, self.attrs_of(node), *inputs)
        self.nodes.setdefault(number, node)
        return number

    def port(self, first: int, port: int) -> int:
        """Another output of the op whose first is given."""
        return self.number("port", port, first) if port else first

    def split(self, number: int) -> tuple[int, int]:
        """The inverse of `port`."""
        term = self._terms[number]
        if term.op == "port" and isinstance(term.attrs, int):
            return term.inputs[0], term.attrs
        return number, 0

    def attrs_of(self, node: Node) -> Attrs:
        """The attributes that mean something, less those at their default."""
        return self._once(counted, node)

    def marks_of(self, node: Node) -> Attrs:
        """The attributes that would be lost by looking through the node."""
        return self._once(unfollowed, node)

    def _once(self, choose: Callable[[Node], Attrs], node: Node) -> Attrs:
        if (found := self._attrs.get(kind := (choose, *node.kind, id(node.spec)))) is None:
            found = self._attrs[kind] = choose(node), node
        return found[0]
