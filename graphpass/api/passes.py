"""`graphpass.passes`."""

import inspect
from dataclasses import dataclass

from graphpass.transforms.registry import PASSES


@dataclass(frozen=True)
class Pass:
    """A built-in pass of `graphpass.transform`, and the names of its options."""

    name: str
    options: tuple[str, ...]
    summary: str


def passes() -> tuple[Pass, ...]:
    """The built-in passes."""
    return tuple(
        Pass(
            name, tuple(inspect.signature(function).parameters)[1:], inspect.getdoc(function) or ""
        )
        for name, function in PASSES.items()
    )
