"""How every message spells a model's text, a list, a count and a shape."""

from collections.abc import Iterable, Sequence
from typing import Self


class Itemised(str):
    """A message that is one line in JSON, and these `lines` on a terminal."""

    lines: tuple[str, ...]

    def __new__(cls, text: str, lines: Iterable[str] = ()) -> Self:
        message = super().__new__(cls, text)
        message.lines = tuple(lines)
        return message


def lines_of(message: str) -> tuple[str, ...]:
    return message.lines if isinstance(message, Itemised) else (message,)


def printable(text: object) -> str:
    """`text` on one line, with control and invisible characters written as escapes."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in plain)


def listed(names: Iterable[str], most: int = 8) -> str:
    """Names for a message: escaped, separated by commas, and cut after `most`."""
    items = list(names)
    shown = ", ".join(map(printable, items[:most])) or "none"
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shape_text(shape: Sequence[int | None] | None) -> str:
    """Such as `[?, 3]`; an unknown rank is `[...]`."""
    sizes = ["..."] if shape is None else ["?" if size is None else str(size) for size in shape]
    return f"[{', '.join(sizes)}]"


def in_binary_units(size: float) -> str:
    """HBM is sold and reported in powers of two."""
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"
