"""Sizes, shares and lists, laid out for a report."""

import re
from collections.abc import Iterable, Mapping

from graphpass.ir.attrs import Shape
from graphpass.messages.wording import printable, shape_text

_WIDTH = 100
_LONGEST_NAME = 60
# A space, but not one that aligns, nor that in `name (Op)` or in `Op 3, ...`.
_BREAK = re.compile(r"(?<! ) (?! |\(\w+\)|\d[\d,]*(?:, |$))")


def joined(lines: Iterable[str]) -> str:
    """Lines as one text, in which nothing from a model can act on a terminal."""
    return "\n".join(printable(line).rstrip() for line in lines)


def wrapped(lines: Iterable[str]) -> str:
    """As `joined`, with each long line carried on below, indented. A name is never broken."""

    def pieces(line: str) -> list[str]:
        text = line.strip()
        indent = " " * (len(line) - len(line.lstrip()))
        word, *rest = _BREAK.split(text)
        found = [indent + word]
        for word in rest:
            if len(found[-1]) + len(word) < _WIDTH:
                found[-1] += f" {word}"
            else:
                found.append(f"{indent}    {word}")
        return found

    return joined(piece for line in lines for piece in pieces(printable(line)))


def shortened(text: str) -> str:
    """With each long node name cut to its last scopes, which is enough for a pattern to match."""

    def tail(found: re.Match[str]) -> str:
        name = found[0]
        start = name.find("/", len(name) - _LONGEST_NAME + 3)
        return f"...{name[start if start > 0 else name.rfind('/') :]}" if "/" in name else name

    return re.sub(rf"\S{{{_LONGEST_NAME + 1},}}", tail, text)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def in_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def in_seconds(seconds: float) -> str:
    for unit, factor in (("µs", 1e6), ("ms", 1e3)):
        if seconds * factor < 999.5:
            return f"{seconds * factor:.3g} {unit}"
    return f"{seconds:,.2f} s"


def percent(share: float) -> str:
    """Never rounded to all or to nothing, unless it is."""
    if 0 < share < 0.001 or 0.999 < share < 1 - 1e-12:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}"


def typed(dtype: str, shape: Shape) -> str:
    return dtype + shape_text(shape)


def example_counts(counts: Mapping[str, int], most: int = 8) -> str:
    """The commonest of `counts`, which is sorted by count."""
    shown = ", ".join(f"{name} {count:,}" for name, count in list(counts.items())[:most])
    return shown + (", ..." if len(counts) > most else "")


def first(lines: list[str], most: int, indent: str) -> list[str]:
    """Up to `most` lines, and how many were left out."""
    rest = [f"and {len(lines) - most:,} more"] if len(lines) > most + 1 else lines[most:]
    return [indent + line for line in (*lines[:most], *rest)]
