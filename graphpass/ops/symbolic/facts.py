"""What is known about one tensor, and how two pieces of knowledge combine."""

from collections.abc import Callable, Iterable, Iterator

from graphpass.ops.symbolic.dims import Dim, Dims, Symbolic, best, product
from graphpass.support.records import record

# Enough for shapes, permutations and paddings; keeps the cost per node bounded.
MAX_ELEMENTS = 64


@record(eq=True)
class Fact:
    """What holds for a tensor in every run that produces it."""

    shape: Dims | None = None
    """None when even the rank is unknown."""
    value: Dims | None = None
    """The flattened elements of a small int32, int64 or bool tensor, perhaps only some of them."""
    element: "Fact | None" = None
    """The value of a resource variable, or each element of a TensorList."""
    length: Dim = None
    """How many elements a TensorList has."""
    blank: bool = False
    """A TensorList with nothing written, whose None dimensions the first write will decide."""
    broadcast: tuple[Dims, Dims] | None = None
    """For the axes over which a gradient is summed: the operand's shape and the other operand's, of
    one rank. The first is 1 on each listed axis, and each axis where it alone is 1 is listed."""

    @property
    def sizes(self) -> tuple[int | None, ...] | None:
        """The shape as TensorFlow would declare it, with None for each symbol."""
        if self.shape is None:
            return None
        return tuple(dim if isinstance(dim, int) else None for dim in self.shape)

    @property
    def full_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size is a number."""
        known = tuple(dim for dim in self.shape or () if isinstance(dim, int))
        return known if known == self.shape else None


UNKNOWN = Fact()
SCALAR = Fact(())


def shaped(*dims: Dim) -> Fact:
    """A tensor of this shape."""
    return Fact(dims)


def valued(shape: Dims | None, value: Iterable[Dim] | None) -> Fact:
    """A tensor with these elements, which are kept only if they fit and say something."""
    if shape is None or value is None:
        return Fact(shape)
    elements = tuple(value)
    fits = len(elements) <= MAX_ELEMENTS and product(shape) == len(elements)
    tells = not elements or elements.count(None) < len(elements)
    return Fact(shape, elements if fits and tells else None)


def vector(value: Dims) -> Fact:
    """A vector with these elements."""
    return valued((len(value),), value)


def elements_of(fact: Fact) -> Dims | None:
    """One entry per element of a small tensor, known or not; None for any other tensor."""
    if fact.value is not None or fact.shape is None:
        return fact.value
    count = product(fact.shape)
    return (None,) * count if isinstance(count, int) and count <= MAX_ELEMENTS else None


def best_shape(*shapes: Dims | None) -> Dims | None:
    """All that is known of shapes that an op requires to be equal. The first wins a tie."""
    known = [shape for shape in shapes if shape is not None]
    if not known:
        return None
    return tuple(map(best, *(shape for shape in known if len(shape) == len(known[0]))))


def common_dims(a: Dims | None, b: Dims | None) -> Dims | None:
    """What two shapes, or two values, agree on."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def conflict(a: Dims | None, b: Dims | None) -> bool:
    """Whether two shapes are seen to differ."""
    if a is None or b is None:
        return False
    pairs = zip(a, b, strict=False)
    return len(a) != len(b) or any(
        isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs
    )


def either(a: Fact, b: Fact) -> Fact:
    """What holds for a tensor that is one of the two."""
    if a == b:
        return a
    plain = valued(common_dims(a.shape, b.shape), common_dims(a.value, b.value))
    if a.element is None or b.element is None:
        return plain
    first, second = a.element, b.element
    if a.blank != b.blank:
        # Reading a dimension that a blank list leaves open is an error, so any claim on it holds.
        first, second = (
            (filled(first, second), second) if a.blank else (first, filled(second, first))
        )
    length = a.length if a.length == b.length else None
    return Fact(plain.shape, element=either(first, second), length=length)


def filled(fact: Fact, other: Fact) -> Fact:
    """`fact`, with the unknown parts of its shape and element taken from `other`."""
    shape = other.shape if fact.shape is None else fact.shape
    if fact.shape and other.shape and len(fact.shape) == len(other.shape):
        shape = tuple(b if a is None else a for a, b in zip(fact.shape, other.shape, strict=True))
    element = other.element if fact.element is None else fact.element
    return Fact(shape, fact.value, element, fact.length, fact.blank)


def symbols_in(facts: Iterable[Fact]) -> set[str]:
    """The names of all symbols that the facts mention."""
    dims = (dim for fact in facts for dim in _dims_in(fact))
    return {name for dim in dims if isinstance(dim, Symbolic) for name in dim.symbols}


def substitute(fact: Fact, replace: Callable[[str], Dim]) -> Fact:
    """The fact with each symbol replaced by a dimension."""

    def one(dim: Dim) -> Dim:
        return (
            product((dim.factor, *map(replace, dim.symbols))) if isinstance(dim, Symbolic) else dim
        )

    if not symbols_in([fact]):
        return fact
    shape = None if fact.shape is None else tuple(map(one, fact.shape))
    value = None if fact.value is None else valued(shape, map(one, fact.value)).value
    element = None if fact.element is None else substitute(fact.element, replace)
    blank = fact.blank and _holes(element) == _holes(fact.element)
    return Fact(shape, value, element, one(fact.length), blank)


def _holes(element: Fact | None) -> int:
    return element.shape.count(None) if element and element.shape else 0


def _dims_in(fact: Fact) -> Iterator[Dim]:
    yield from fact.shape or ()
    yield from fact.value or ()
    yield fact.length
    yield from sum(fact.broadcast or (), ())
    if fact.element is not None:
        yield from _dims_in(fact.element)


def as_shape(decoded: object) -> Dims | None:
    """A decoded attribute as a shape; unknown if it is anything else."""
    if not isinstance(decoded, tuple):
        return None
    return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in decoded)
