"""Text files, read a line at a time."""

import gzip
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import IO, cast

from graphpass.datasets.rows import Row, in_batches
from graphpass.datasets.wanted import Batch, DataError, MisfitError, Wanted
from graphpass.io.text import NOT_TEXT, encoding_of
from graphpass.messages.wording import printable

_GZIP = b"\x1f\x8b\x08"
_START_BYTES = 2**20


def opened(path: Path) -> IO[bytes]:
    """The file's content, which may be gzipped."""
    with path.open("rb") as file:
        is_packed = file.read(len(_GZIP)) == _GZIP
    return cast(IO[bytes], gzip.open(path)) if is_packed else path.open("rb")


def lines_of(path: Path) -> Iterator[str]:
    """Each with its end."""
    try:
        with opened(path) as file:
            encoding = encoding_of(file.read(_START_BYTES))
            file.seek(0)
            for line in TextIOWrapper(file, encoding):
                if "\0" in line:
                    raise DataError("is not text; give it the suffix of its format")
                yield line.removesuffix("\x1a")
    except UnicodeError as error:
        raise DataError(f"{NOT_TEXT}, or give it the suffix of its format") from error


def text_batches(path: Path, wanted: Wanted) -> Iterator[Batch]:
    """Each line that is not blank is a row."""
    key, one = wanted.only("lines of text")
    if one.dtype != "string" or one.features or one.decodes:
        kind = "tf.Examples" if one.features else "files" if one.decodes else one.dtype
        form = "a folder of pictures, JSON Lines" if one.decodes else "CSV, JSON Lines"
        raise MisfitError(
            f"holds lines of text, and {printable(key)} takes {kind}; give what the model takes, "
            f"as {form} or .npz"
        )
    lines = enumerate(lines_of(path), 1)
    rows = (Row(f"line {n}", {key: line.rstrip("\n")}) for n, line in lines if line.strip())
    return in_batches(rows, wanted)
