"""Small text files, as editors and shells really save them."""

from pathlib import Path

from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable

NOT_TEXT = "is not text in UTF-8, UTF-16, UTF-32 or Windows-1252; save it as UTF-8"
_MAX_BYTES = 2**28
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_ENCODINGS = ["utf-8", "utf-8-sig", *_WIDE, "cp1252"]


def read_text(path: Path) -> str:
    """With plain line ends. Raises `OptionError`."""
    try:
        return decoded(read_small(path))
    except UnicodeError as error:
        raise OptionError(f"{printable(path)} {NOT_TEXT}") from error


def read_small(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(
            f"{printable(path)} cannot be read: {error.strerror}; check the path"
        ) from error
    if len(content) > _MAX_BYTES:
        raise OptionError(f"{printable(path)} is too large to be this file; check the path")
    return content


def encoding_of(start: bytes) -> str:
    """That of a file which starts so. Raises `UnicodeError`."""
    import chardet

    found = chardet.detect(start, include_encodings=_ENCODINGS, max_bytes=len(start) + 1)
    if found["encoding"] is None:
        raise UnicodeError
    return found["encoding"]


def decoded(content: bytes) -> str:
    """Raises `UnicodeError`."""
    return with_plain_line_ends(content.decode(encoding_of(content)))


def with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
