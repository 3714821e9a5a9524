"""Lets a result show itself in a notebook."""

from collections.abc import Callable
from typing import ClassVar


class Displayed:
    """A base for results. The package's `__init__` says how they are drawn."""

    _drawer: ClassVar[Callable[[object], str]]

    @staticmethod
    def draw_with(drawer: Callable[[object], str]) -> None:
        Displayed._drawer = drawer

    def _repr_html_(self) -> str:
        return Displayed._drawer(self)
