"""The exceptions graphpass raises, and the escaping of model text in what it prints."""

from collections.abc import Iterable


class GraphpassError(Exception):
    """The job could not be done. The message names the cause and the next step."""

    exit_code = 2


class ModelError(GraphpassError):
    """A model cannot be read, or is not well formed."""


class OptionError(GraphpassError):
    """An option or a feed does not fit the model."""


class OutputError(GraphpassError):
    """The output cannot be written where it was asked for."""


class NotApplicableError(GraphpassError):
    """The model is sound, but the rewrite does not apply to it."""

    exit_code = 1


class InternalError(Exception):
    """graphpass broke one of its own invariants; the input is not at fault."""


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
