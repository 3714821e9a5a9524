"""The `[tool.graphpass]` table of a pyproject.toml."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphpass.io.text import read_small, read_text
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable

_LISTS = ("select", "extend-select", "ignore")
_TEXTS = ("fail-on", "target", "runtime", "topology", "baseline")
_MAY_HAVE_TABLE = re.compile(rb"""(?s)tool['" \t]*(\.['" \t]*|[\]=].*)graphpass""")


@dataclass(frozen=True)
class Settings:
    """Lists of selectors and plain texts, by key. Paths in them start at the folder of `file`."""

    file: Path | None = None
    lists: Mapping[str, list[str]] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)

    def path(self, key: str) -> Path | None:
        if self.file is None or key not in self.texts:
            return None
        return self.file.parent / Path(self.texts[key]).expanduser()


def nearest_settings(folder: Path) -> Settings:
    """Those of the first pyproject.toml, from `folder` upwards, that has the table."""
    for file in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
        # Another tool's file is none of our business, even if it is broken.
        if file.is_file() and _MAY_HAVE_TABLE.search(read_small(file).replace(b"\0", b"")):
            table = _table(_parsed(file, read_text(file)))
            if table is not None:
                return _checked(file, table)
    return Settings()


def read_settings(file: Path) -> Settings:
    """The table of any TOML file; in one that is not a pyproject.toml, else its top level."""
    document = _parsed(file, read_text(file))
    table = _table(document)
    if table is None:
        table = {} if file.name == "pyproject.toml" else document
    return _checked(file, table)


def _parsed(file: Path, text: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(
            f"{printable(file)} is not valid TOML: {error}; mend it, or pass --isolated"
        ) from error


def _table(document: Mapping[str, Any]) -> object:
    tools = document.get("tool")
    return tools.get("graphpass") if isinstance(tools, dict) else None


def _checked(file: Path, table: object) -> Settings:
    where = f"[tool.graphpass] in {printable(file)}"
    if not isinstance(table, dict):
        raise OptionError(f"{where} must be a table")
    lists, texts = {}, {}
    for written, value in table.items():
        key = written.replace("_", "-")
        if key in _LISTS:
            items = [value] if isinstance(value, str) else value
            if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
                raise OptionError(f'{where}: {key} must be a list of strings, such as ["SAF"]')
            lists[key] = items
        elif key not in _TEXTS:
            close = difflib.get_close_matches(key, (*_LISTS, *_TEXTS), 1)
            step = f"did you mean {close[0]}?" if close else f"use {listed((*_LISTS, *_TEXTS))}"
            raise OptionError(f"{where} has no setting {printable(written)}; {step}")
        elif isinstance(value, str):
            texts[key] = value
        else:
            # As a number, the release 2.10 would read as 2.1.
            raise OptionError(f"{where}: {key} must be a string; put it in quotes")
    return Settings(file, lists, texts)
