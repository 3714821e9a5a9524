"""Dimensions: whole numbers, products of named unknowns, or nothing known.

Every function answers None where the exact result is not one of these. Beware that two Nones
compare equal in Python although nothing is known about them: use `equal`.
"""

from collections.abc import Iterable
from typing import TypeAlias

from graphpass.support.records import record


@record(eq=True)
class Symbolic:
    """A positive `factor` times one or more sorted `symbols`, each a size of zero or more."""

    factor: int
    symbols: tuple[str, ...]

    def __str__(self) -> str:
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))


Dim: TypeAlias = int | Symbolic | None
Dims: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Symbolic:
    """The unknown size called `name`."""
    return Symbolic(1, (name,))


def equal(a: Dim, b: Dim) -> bool:
    """Whether the two are proved equal."""
    return a is not None and a == b


def multiply(a: Dim, b: Dim) -> Dim:
    """The product."""
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    if a == 0 or b == 0:
        return 0
    if a is None or b is None:
        return None
    (m, xs), (n, ys) = _parts(a), _parts(b)
    return _monomial(m * n, tuple(sorted(xs + ys)))


def product(dims: Iterable[Dim]) -> Dim:
    """The product of all; 1 for none."""
    result: Dim = 1
    for dim in dims:
        result = multiply(result, dim)
    return result


def divide(a: Dim, b: Dim) -> Dim:
    """The quotient, where `b` divides `a` for every value of the symbols that leaves it nonzero."""
    if a is None or b is None or b == 0:
        return None
    if a == 0:
        return 0
    (m, xs), (n, ys) = _parts(a), _parts(b)
    left = list(xs)
    for name in ys:
        if name not in left:
            return None
        left.remove(name)
    return None if m % n else _monomial(m // n, tuple(left))


def add(a: Dim, b: Dim) -> Dim:
    """The sum."""
    if a is None or b is None:
        return None
    if a == 0 or b == 0:
        return b if a == 0 else a
    (m, xs), (n, ys) = _parts(a), _parts(b)
    return _monomial(m + n, xs) if xs == ys else None


def total(dims: Iterable[Dim]) -> Dim:
    """The sum of all; 0 for none."""
    result: Dim = 0
    for dim in dims:
        result = add(result, dim)
    return result


def subtract(a: Dim, b: Dim) -> Dim:
    """The difference."""
    if a is None or b is None:
        return None
    if b == 0:
        return a
    (m, xs), (n, ys) = _parts(a), _parts(b)
    return _monomial(m - n, xs) if xs == ys else None


def divide_up(a: Dim, b: int) -> Dim:
    """The quotient, rounded up."""
    return -(-a // b) if isinstance(a, int) else divide(a, b)


def as_size(value: Dim) -> Dim:
    """A number as a dimension: TensorFlow writes an unknown one as negative."""
    return None if isinstance(value, int) and value < 0 else value


def best(*dims: Dim) -> Dim:
    """The most telling of dimensions that an op requires to be equal."""
    found: Dim = None
    for dim in dims:
        if isinstance(dim, int):
            return dim
        if found is None:
            found = dim
    return found


def broadcast_dim(a: Dim, b: Dim) -> Dim:
    """The result of broadcasting. Of two different symbols either might be the one that is 1."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    return best(*(dim for dim in (a, b) if _is_never_one(dim)))


def broadcast(a: Dims, b: Dims) -> Dims:
    """The shape that two shapes broadcast to."""
    if a == b or not b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    return tuple(map(broadcast_dim, a, b))


def _is_never_one(dim: Dim) -> bool:
    return dim is not None and _parts(dim)[0] != 1


def _parts(dim: int | Symbolic) -> tuple[int, tuple[str, ...]]:
    return (dim, ()) if isinstance(dim, int) else (dim.factor, dim.symbols)


def _monomial(factor: int, symbols: tuple[str, ...]) -> Dim:
    if not symbols or factor == 0:
        return factor
    return Symbolic(factor, symbols) if factor > 0 else None
