"""Which reader a data set needs: by its first bytes, else by its suffix."""

import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphpass.datasets.arrays import mapping_batches, npy_batches, npz_batches
from graphpass.datasets.images import image_batches, pictures_in
from graphpass.datasets.json_rows import json_batches
from graphpass.datasets.tables import csv_batches
from graphpass.datasets.text import opened, text_batches
from graphpass.datasets.wanted import Batch, DataError, Wanted
from graphpass.io.checksum import masked_crc
from graphpass.io.read import WARMUP_FILE
from graphpass.messages.wording import printable

Source = str | os.PathLike[str] | Mapping[str, Any]

_BY_SUFFIX = {
    ".npz": npz_batches,
    ".npy": npy_batches,
    **dict.fromkeys((".csv", ".tsv"), csv_batches),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_batches),
    ".txt": text_batches,
}
_FORMATS = ".npz, .npy, .csv, .tsv, .json, .jsonl or .txt, a TFRecord file, or a folder of pictures"


def label_of(source: Source) -> str:
    return "--feed" if isinstance(source, Mapping) else f"--feed {printable(source)}"


def batches_of(source: Source, wanted: Wanted) -> Iterator[Batch]:
    """Raises `DataError`, which is a `MisfitError` if the data may be for another signature."""
    try:
        if isinstance(source, Mapping):
            yield from mapping_batches(source, wanted)
            return
        is_empty = True
        for batch in _read(Path(source), wanted):
            is_empty = False
            yield batch
        if is_empty:
            raise DataError("holds no rows; check the path")
    except DataError as error:
        raise type(error)(f"{label_of(source)} {error}") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = printable(getattr(error, "strerror", None) or error)
        raise DataError(f"{label_of(source)} cannot be read: {cause}; check the path") from error


def _read(path: Path, wanted: Wanted) -> Iterator[Batch]:
    if (path / WARMUP_FILE).is_file():
        path /= WARMUP_FILE
    if pictures := pictures_in(path):
        return image_batches(path, pictures, wanted)
    if path.is_dir():
        raise DataError("is a folder without pictures; name each file with a --feed of its own")
    with opened(path) as file:
        start = file.read(12)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if masked_crc([start[:8]]).to_bytes(4, "little") == start[8:] or "tfrec" in suffix:
        # Its messages are slow to load.
        from graphpass.datasets.records import record_batches

        return record_batches(path, wanted)
    if start.startswith(b"PK\3\4") and suffix not in (".xlsx", ".ods"):
        return npz_batches(path, wanted)
    if start.startswith(b"\x93NUMPY"):
        return npy_batches(path, wanted)
    if suffix not in _BY_SUFFIX:
        raise DataError(f"is in no known format; give {_FORMATS}")
    return _BY_SUFFIX[suffix](path, wanted)
