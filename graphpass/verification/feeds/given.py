"""The user's own test data: reading it, fitting it to an entry, and saving a feed in that form."""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from graphpass.errors import OptionError
from graphpass.io.scratch import feed_file
from graphpass.ir import MetaGraph
from graphpass.runtime import Array, Value
from graphpass.verification.feeds.maker import FeedMaker
from graphpass.verification.feeds.ports import Entry, Feed, Port, numpy_dtype
from graphpass.verification.options import FeedSource, VerifyOptions
from graphpass.wording import listed, printable, shape_text

_T = TypeVar("_T")

# NumPy's fixed-width strings drop trailing NUL bytes, which binary payloads often have.
_LENGTHS = ".lengths"


def read_feed(source: FeedSource) -> dict[str, Array]:
    """The arrays of an .npz file, which is never unpickled, or of a mapping."""
    if isinstance(source, Mapping):
        return {key: _as_array(key, value) for key, value in source.items()}
    label = f"--feed {printable(source)}"
    try:
        with Path(source).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {key: np.asarray(archive[key]) for key in archive.files}
    except OSError as error:
        raise OptionError(f"{label} cannot be read: {error.strerror}; check the path") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise OptionError(
            f"{label} is not an .npz file of plain arrays ({printable(error)}); write it with "
            'numpy.savez, with strings as dtype "S" or "U"'
        ) from error
    if not arrays:
        raise OptionError(f"{label} holds no arrays; write it with numpy.savez(file, name=array)")
    for key in [key for key in arrays if key + _LENGTHS in arrays]:
        lengths = arrays.pop(key + _LENGTHS)
        if arrays[key].dtype.kind == "S" and lengths.shape == arrays[key].shape:
            width = arrays[key].itemsize
            pairs = zip(arrays[key].flat, lengths.flat, strict=True)
            items = [bytes(item).ljust(min(int(length), width), b"\0") for item, length in pairs]
            arrays[key] = np.array(items, object).reshape(lengths.shape)
    return arrays


def save_feed(feed: Feed) -> str:
    """Write a feed that `read_feed` reads back exactly, and return where. Raises `OSError`."""
    arrays = {}
    for key, value in feed.items():
        arrays[key] = value.array
        if value.dtype == "string":
            arrays[key] = value.array.astype("S")
            if any(item.endswith(b"\0") for item in value.array.flat):
                arrays[key + _LENGTHS] = np.vectorize(len)(value.array)
    descriptor, path = feed_file()
    try:
        # `numpy.savez` takes keys as keywords, so an input named "file" would break it.
        with os.fdopen(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
    except BaseException:
        Path(path).unlink()
        raise
    return path


def saved(feed: Feed) -> str | None:
    """Where a feed that shows a fault was saved; None if it is empty or could not be written."""
    with contextlib.suppress(OSError):
        return save_feed(feed) if feed else None
    return None


def makers(meta: MetaGraph, entries: Iterable[Entry], options: VerifyOptions) -> list[FeedMaker]:
    """One for each entry, with the user's shapes and arrays for it. Raises `OptionError`."""
    given, entries, found = list(map(read_feed, options.feeds)), list(entries), []
    _require_known("--feed", (name for arrays in given for name in arrays), entries)
    _require_known("--shape", options.shapes, entries)
    for entry in entries:
        first, *further = list(filter(None, (fit_feed(entry, arrays) for arrays in given))) or [{}]
        found.append(FeedMaker(meta, entry, fit_shapes(entry, options.shapes), first, (*further,)))
    return found


def _require_known(flag: str, names: Iterable[str], entries: Sequence[Entry]) -> None:
    """Raise `OptionError` for a name that is no input of any entry."""
    ports = [item for entry in entries for item in entry.inputs.items()]
    known = {name for key, port in ports for name in _names(key, port)}
    known |= {key for entry in entries for key in entry.signature.inputs if flag == "--shape"}
    if unknown := [name for name in names if name not in known]:
        raise OptionError(
            f"{flag} names {listed(unknown)}, which is not an input; "
            f"the inputs are {listed(dict.fromkeys(key for key, _ in ports), 20)}"
        )


def fit_feed(entry: Entry, arrays: Mapping[str, Array]) -> Feed:
    """The given arrays that are inputs of `entry`, in its dtypes. Raises `OptionError`."""
    feed = {}
    for key, array in _by_key(entry, arrays).items():
        port = entry.inputs[key]
        _require_shape("--feed", entry, key, array.shape)
        feed[key] = Value(port.dtype, _cast(array, port.dtype, f"--feed {printable(key)}"))
    return feed


def fit_shapes(entry: Entry, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The given shapes that belong to inputs of `entry`. Raises `OptionError`."""
    found = _by_key(entry, shapes)
    for key, shape in found.items():
        _require_shape("--shape", entry, key, shape)
    return {key: shapes[key] for key in entry.signature.inputs if key in shapes} | found


def _names(key: str, port: Port) -> tuple[str, ...]:
    return (key, str(port.ref)) if port.ref.port else (key, str(port.ref), port.ref.node)


def _by_key(entry: Entry, given: Mapping[str, _T]) -> dict[str, _T]:
    found = {}
    for key, port in entry.inputs.items():
        # One input's node may be named like another's key, and then the key is what was meant.
        names = [n for n in _names(key, port) if n in given and (n == key or n not in entry.inputs)]
        if names:
            found[key] = given[names[0]]
    return found


def _require_shape(flag: str, entry: Entry, key: str, shape: tuple[int, ...]) -> None:
    declared = entry.inputs[key].shape
    if declared is not None and (
        len(declared) != len(shape)
        or any(size not in (None, given) for size, given in zip(declared, shape, strict=True))
    ):
        raise OptionError(
            f"{flag} gives {printable(key)} the shape {list(shape)}, but {printable(entry.label)} "
            f"takes {shape_text(declared)}; change it, or choose another signature with --signature"
        )


def _as_array(key: str, value: object) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise OptionError(f"feed {printable(key)} is not rectangular; pass an array") from error
    return np.asarray(value, object) if array.dtype.kind == "S" else array


def _cast(array: Array, dtype: str, label: str) -> Array:
    storage = numpy_dtype(dtype)
    if dtype == "string":
        if all(isinstance(item, str | bytes) for item in array.flat):
            items = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
            return np.array(items, object).reshape(array.shape)
    elif storage is not None and array.dtype.kind in ("biufc" if storage.kind == "c" else "biuf"):
        with np.errstate(all="ignore"):
            cast = array.astype(storage)
        if storage.kind in "fc":
            if np.array_equal(np.isfinite(cast), np.isfinite(array)):
                return cast
        elif np.array_equal(cast, array):
            return cast
    raise OptionError(
        f"{label} holds {array.dtype} values that do not fit the input's {dtype}; convert them"
    )
