"""Read the small protobuf files that describe a slice or an assignment, binary or text."""

import contextlib
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphpass.io.text import decoded
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.schema.messages import Message

# A whole pod in text form is under 1 MiB.
_MAX_BYTES = 16 * 2**20


def read_message(path: Path, message_class: Any) -> Message:
    """The message in a file, told from its content. Anything else is an OptionError."""
    from google.protobuf import text_format

    label, name = printable(path), message_class.DESCRIPTOR.name
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(f"cannot read {label}: {error.strerror}; pass a {name} file") from error
    cause = ""
    if len(content) <= _MAX_BYTES:
        text = "\0"
        try:
            text = decoded(content)
            proto = text_format.Parse(text, message_class())
        except (text_format.ParseError, ValueError) as error:
            proto = message_class()
            # Mistyped text often parses as binary, by accident.
            if (bare := "".join(text.split())).isascii() and bare.isprintable():
                cause = f" ({printable(str(error)[:200])})"
            else:
                with contextlib.suppress(DecodeError):
                    proto = message_class.FromString(content)
        if proto.ListFields():
            return proto
    raise OptionError(f"{label} is not a {name}{cause}; pass one in binary or text form")
