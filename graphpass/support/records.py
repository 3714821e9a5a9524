"""A dataclass for what a model has millions of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(*, eq: bool) -> Callable[[type[_T]], type[_T]]:
    """Frozen for the type checker alone, as one that is frozen at run time is five times slower
    to make. With `eq` it compares and hashes by value."""
    return dataclass(slots=True, eq=eq, unsafe_hash=eq)
