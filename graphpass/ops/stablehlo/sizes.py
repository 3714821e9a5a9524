"""What is known of a tensor in a module, and the integer arithmetic that computes shapes."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphpass.ops.batch_rule import has_examples, per_example
from graphpass.ops.stablehlo.module import Instruction
from graphpass.ops.symbolic import dims
from graphpass.ops.symbolic.dims import Dim, Dims, Symbolic
from graphpass.ops.symbolic.facts import MAX_ELEMENTS


class ModuleTensor(NamedTuple):
    """A None in `shape` or `value` is unknown, but the same for any batch, unless `is_counted`."""

    shape: Dims
    value: Dims | None = None
    is_counted: bool = False
    """Its elements depend on the number of examples in a way that `value` does not show."""

    @property
    def axis(self) -> int | None:
        """Where it has the examples."""
        return next((axis for axis, dim in enumerate(self.shape) if has_examples(dim)), None)

    @property
    def holds_count(self) -> bool:
        return self.is_counted or any(map(has_examples, self.value or ()))

    def elements(self) -> Dims:
        """Those of a small tensor, known or not. Raises `ValueError` for others."""
        if self.value is not None:
            return self.value
        if (count := _count(self.shape)) is None:
            raise ValueError("it is no vector of sizes")
        return (None,) * count


_ORDERS = {name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _count(shape: Dims) -> int | None:
    """How many elements a small tensor has."""
    count = dims.product(shape)
    return count if isinstance(count, int) and count <= MAX_ELEMENTS else None


def _order(a: Dim, b: Dim) -> set[int]:
    """The signs that a - b may have. As in JAX, a batch has at least one example."""
    if isinstance(a, int) and isinstance(b, int):
        return {(a > b) - (a < b)}
    if dims.equal(a, b):
        return {0}
    if isinstance(a, int) and isinstance(b, Symbolic):
        return {-sign for sign in _order(b, a)}
    if isinstance(a, Symbolic) and isinstance(b, int) and b <= (least := per_example(a) or 0):
        return {1} if b < least else {0, 1}
    return {-1, 0, 1}


def _maximum(a: Dim, b: Dim) -> Dim:
    return a if -1 not in _order(a, b) else b if 1 not in _order(a, b) else None


def _minimum(a: Dim, b: Dim) -> Dim:
    return b if -1 not in _order(a, b) else a if 1 not in _order(a, b) else None


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": dims.add,
    "subtract": dims.subtract,
    "multiply": dims.multiply,
    "divide": dims.divide,
    "remainder": lambda a, b: None if dims.divide(a, b) is None else 0,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(low, x), high),
    "select": lambda test, a, b: a if test == 1 or dims.equal(a, b) else b if test == 0 else None,
    "convert": lambda a: a,
}
_LOGIC: dict[str, Callable[..., Dim]] = {
    "and": lambda a, b: 0 if 0 in (a, b) else 1 if a == b == 1 else None,
    "or": lambda a, b: 1 if 1 in (a, b) else 0 if a == b == 0 else None,
}


def folded(instruction: Instruction, given: Sequence[ModuleTensor]) -> ModuleTensor | None:
    """The result of an op on a few integers; None for any other op."""
    op, attrs, results = instruction.op, instruction.attrs, instruction.results
    if len(results) != 1 or results[0].dtype not in ("i1", "i32", "i64"):
        return None
    shape, is_logic = results[0].sizes, results[0].dtype == "i1"
    if shape is None or not (count := _count(shape)):
        return None
    if op == "constant":
        value = attrs["value"]
        return ModuleTensor(shape, tuple(map(abs, value) if is_logic else value))
    if op == "get_dimension_size":
        return ModuleTensor(shape, (given[0].shape[attrs["dimension"]],))
    if not given or any(one.is_counted or not _count(one.shape) for one in given):
        return None
    vectors = [one.elements() for one in given]
    if op == "reshape" or (op == "concatenate" and attrs["dimension"] == 0):
        return ModuleTensor(shape, sum(vectors, ()))
    if op == "slice" and len(shape) == 1:
        start, limit, stride = (attrs[k][0] for k in ("start_indices", "limit_indices", "strides"))
        return ModuleTensor(shape, vectors[0][start:limit:stride])
    if op == "gather" and len(given[0].shape) == len(shape) == 1 and attrs["collapsed_slice_dims"]:
        # Indices are clamped.
        last, known = len(vectors[0]) - 1, [i for i in vectors[1] if isinstance(i, int)]
        picked = tuple(vectors[0][max(min(index, last), 0)] for index in known)
        return ModuleTensor(shape, picked) if len(picked) == count else None
    if op == "broadcast_in_dim" and len(vectors[0]) == 1:
        return ModuleTensor(shape, vectors[0] * count)
    rows = list(zip(*(one * count if len(one) == 1 else one for one in vectors), strict=False))
    if op == "compare":
        test = _ORDERS[attrs["comparison_direction"]]
        answers = [{int(test(sign, 0)) for sign in _order(*row)} for row in rows]
        found: list[Dim] = [answer.pop() if len(answer) == 1 else None for answer in answers]
    elif rule := (_LOGIC if is_logic else _ARITHMETIC).get(op):
        found = [rule(*row) for row in rows]
    else:
        return None
    # A number that might wrap around is not followed.
    found = [None if isinstance(x, int) and abs(x) >= 2**31 else x for x in found]
    lost = (x is None and any(map(has_examples, row)) for x, row in zip(found, rows, strict=True))
    return ModuleTensor(shape, tuple(found), any(lost))
