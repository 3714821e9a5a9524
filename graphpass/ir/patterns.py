"""Small expressions of ops, and the ways in which one matches. The graph may be of any kind."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from graphpass.ir.node import Node
from graphpass.schema import dtypes

T = TypeVar("T")
# The node that makes a tensor, and the tensors that it reads.
Look = Callable[[T], tuple[Node, Sequence[T]]]
# Their definitions do not say so.
_COMMUTATIVE = ("Add", "Maximum", "Minimum")


@dataclass(frozen=True)
class Pattern:
    """What `pattern` gives."""

    _ops: frozenset[str]
    _inputs: tuple["Pattern", ...]
    _name: str
    _where: Callable[[Any], object] | None


def pattern(
    op: str | None = None,
    /,
    *inputs: Pattern | str,
    name: str = "",
    where: Callable[[Any], object] | None = None,
) -> Pattern:
    """A tensor that `op` makes from these inputs, and for which `where` holds.

    `op` is one op, several as in "Add|AddV2", or None for any. Without inputs, any will do. An
    input that is a string is any tensor, under that name. A name that is used twice stands for one
    tensor. The two operands of a commutative op match in either order.
    """
    parts = tuple(pattern(name=one) if isinstance(one, str) else one for one in inputs)
    return Pattern(frozenset(op.split("|") if op else ()), parts, name, where)


def bindings(
    wanted: Pattern, tensor: T, look: Look[T], known: Mapping[str, T] | None = None
) -> Iterator[Mapping[str, T]]:
    """For each way in which `tensor` matches, the tensor of each name."""
    known = known or {}
    if known.get(wanted._name, tensor) != tensor:
        return
    node, inputs = look(tensor)
    if (wanted._ops and node.op not in wanted._ops) or len(wanted._inputs) not in (0, len(inputs)):
        return
    if wanted._where is not None and not wanted._where(tensor):
        return
    orders = [inputs, inputs[::-1]] if wanted._inputs and _commutes(node) else [inputs]
    for order in orders:
        found = [{**known, wanted._name: tensor} if wanted._name else known]
        for part, given in zip(wanted._inputs, order, strict=False):
            found = [more for some in found for more in bindings(part, given, look, some)]
        yield from found


def _commutes(node: Node) -> bool:
    is_marked = node.op in _COMMUTATIVE or bool(node.spec and node.spec.source.is_commutative)
    return is_marked and len(node.inputs) == 2 and node.attr("T") != dtypes.STRING
