"""Write docs/options.md from the commands' flags.

python -m tools.generate.option_docs
"""

import inspect
from collections.abc import Iterator
from pathlib import Path

import click

import graphpass
from graphpass.api.keywords import declared
from graphpass.api.options import Comparing
from graphpass.cli import COMMANDS, group

PAGE = Path(__file__).resolve().parents[2] / "docs" / "options.md"
_INTRODUCTION = """# Options

Each keyword of [the Python functions](reference.md#python) is a flag of the command of the same
name, with `-` for `_`; only `passes` is `--pass`, and `goal` is `--for`. `draw` takes those of
`plan` too. A repeatable flag takes a list, and one of the form `NAME=VALUE` also a dict.
This page is written by `python -m tools.generate.option_docs`.

| Keyword | Takes | Of | Meaning |
|---|---|---|---|"""


def keywords(name: str) -> Iterator[tuple[str, str, str]]:
    """Each keyword of a function, with what it takes and its help. Raises for one with neither."""
    command = group.get_command(context := click.Context(group), name)
    flags = {p.name: p for p in command.params if isinstance(p, click.Option)}
    for key, parameter in inspect.signature(getattr(graphpass, name)).parameters.items():
        if key in flags:
            takes = (
                "`True` or `False`"
                if flags[key].is_flag
                else f"`{flags[key].make_metavar(context)}`"
            )
            yield key, takes, flags[key].help
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield key, "A function; it has no flag", declared(Comparing)[key][1].help


def page() -> str:
    rows: dict[tuple[str, str, str], list[str]] = {}
    for name in COMMANDS:
        for row in keywords(name):
            rows.setdefault(row, []).append(name)
    cells = (
        (f"`{k}`", takes, ", ".join(of), text) for (k, takes, text), of in sorted(rows.items())
    )
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in cells)
    return "\n".join([_INTRODUCTION, *lines]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
