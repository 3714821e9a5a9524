"""Small text files, as editors and shells really save them."""

import codecs
from pathlib import Path

from graphpass.errors import OptionError
from graphpass.wording import printable

_MAX_BYTES = 2**28
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a mark, and any line ends. Raises `OptionError`."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(
            f"{printable(path)} cannot be read: {error.strerror}; check the path"
        ) from error
    if len(content) > _MAX_BYTES:
        raise OptionError(f"{printable(path)} is too large to be this file; check the path")
    return decoded(content)


def decoded(content: bytes) -> str:
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError:
        # A Windows code page, most often in a comment or an author's name.
        text = content.decode("cp1252", errors="replace")
    return with_plain_line_ends(text)


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(content: bytes) -> str:
    """The codec that the first bytes show, else UTF-8."""
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    if b"\0" in content[:2]:
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8-sig"
