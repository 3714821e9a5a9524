"""HTML built so that text stays text: a string is escaped unless it was made here."""

import html
from collections.abc import Iterable, Sequence
from importlib import resources

from graphpass.messages.wording import printable


class Markup(str):
    """HTML that needs no more escaping."""

    __slots__ = ()


def tag(name: str, *children: str, **attrs: str) -> Markup:
    """An element. `class_` gives `class`, and `aria_label` gives `aria-label`."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(value)}"'
        for key, value in attrs.items()
    )
    return Markup(f"<{name}{spelled}>{together(children)}</{name}>")


def together(parts: Iterable[str]) -> Markup:
    return Markup("".join(p if isinstance(p, Markup) else html.escape(printable(p)) for p in parts))


def table(head: Sequence[str], rows: Sequence[Sequence[str]], most: int = 200) -> Markup:
    """Nothing without rows. It says how many rows past `most` were left out."""
    if not rows:
        return Markup()
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows[:most]]
    if len(rows) > most:
        rest = f"and {len(rows) - most:,} more; --format json lists them all"
        body.append(tag("tr", tag("td", rest, colspan=str(len(head)))))
    header = tag("tr", *(tag("th", text, scope="col") for text in head))
    return tag("table", tag("thead", header), tag("tbody", *body))


def section(title: str, *content: str) -> Markup:
    return tag("section", tag("h2", title), *content, id=title.lower())


def asset(name: str) -> Markup:
    """A file that ships in this package."""
    return Markup((resources.files(__package__) / "assets" / name).read_text(encoding="utf-8"))
