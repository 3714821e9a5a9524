"""Unpacking a zip or tar archive, as model hubs hand out."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from graphpass.io.scratch import scratch_folder
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import in_binary_units, printable

MAX_ENTRIES = 100_000
MAX_BYTES = 64 * 2**30
# Weights hardly shrink, and graphs to a tenth or so. Below `_FREELY` any ratio is taken.
MAX_RATIO = 200
_FREELY = 2**30
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError)
_BY_HAND = "unpack it yourself if you trust it, and pass the model inside"


class _Entry(NamedTuple):
    """`open` is None for a folder."""

    name: str
    size: int
    is_plain: bool
    open: Callable[[], IO[bytes] | None] | None


def unpacked(archive: Path) -> Path | None:
    """A temporary folder with the archive's files; None if it is no archive."""
    try:
        entries = _zip_entries(archive) if _is_zip(archive) else _tar_entries(archive)
        first = next(entries)
    except (*_DAMAGE, StopIteration):
        return None
    folder, label = scratch_folder(), printable(archive)
    limit = min(MAX_BYTES, max(_FREELY, MAX_RATIO * archive.stat().st_size))
    try:
        total, entry = 0, first
        for _ in range(MAX_ENTRIES):
            if (total := total + max(entry.size, 0)) > limit:
                raise ModelError(f"{label} unpacks to over {in_binary_units(limit)}; {_BY_HAND}")
            _write(entry, folder, label)
            if (following := next(entries, None)) is None:
                return folder
            entry = following
        raise ModelError(f"{label} has more than {MAX_ENTRIES:,} entries; {_BY_HAND}")
    except (*_DAMAGE, OSError, RuntimeError) as error:
        is_full = isinstance(error, OSError) and not shutil.disk_usage(folder).free
        step = "set TMPDIR to a folder with more room" if is_full else "download it again"
        raise ModelError(f"{label} cannot be unpacked ({printable(error)}); {step}") from error


def _write(entry: _Entry, folder: Path, label: str) -> None:
    # This class takes both kinds of slash for a separator, and knows drives.
    name, shown = PureWindowsPath(entry.name), printable(entry.name)
    if name.anchor or ".." in name.parts:
        raise ModelError(f"{label} has an entry outside its folder, {shown}; do not unpack it")
    if not entry.is_plain:
        raise ModelError(f"{label} holds {shown}, which is a link or a device; {_BY_HAND}")
    if entry.open is None or "__MACOSX" in name.parts or name.name.startswith("._"):
        return
    target = folder.joinpath(*name.parts)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Neither library gives more bytes than the entry declares.
    if source := entry.open():
        with source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _zip_entries(path: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            opener = None if info.is_dir() else partial(archive.open, info)
            is_link = stat.S_ISLNK(info.external_attr >> 16)
            yield _Entry(info.filename, info.file_size, not is_link, opener)


def _tar_entries(path: Path) -> Iterator[_Entry]:
    with tarfile.open(path, "r:*") as archive:
        for info in archive:
            opener = partial(archive.extractfile, info) if info.isfile() else None
            yield _Entry(info.name, info.size, info.isfile() or info.isdir(), opener)
        # A checksum comes at the end, and is checked only by reading that far.
        if archive.fileobj:
            archive.fileobj.read(2**20)
