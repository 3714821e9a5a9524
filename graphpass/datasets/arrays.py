"""Data as NumPy keeps it: .npz, .npy, or arrays in memory. Nothing is ever unpickled."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphpass.datasets.wanted import Batch, DataError, MisfitError, Wanted, as_request
from graphpass.io.tensor_data import Array
from graphpass.messages.wording import listed, printable

# NumPy's fixed-width strings drop trailing NUL bytes, which binary payloads often have.
_LENGTHS = ".lengths"
_ONE_REQUEST = b"one request"


class Request(dict[str, Array]):
    """Arrays that are one request, however many rows they have."""


class _Column:
    """An array, read from its first row on."""

    def __init__(self, source: Array | IO[bytes]) -> None:
        self._source, self._at = source, 0
        self.lengths: _Column | None = None
        if isinstance(source, np.ndarray):
            self.shape, self.dtype = source.shape, source.dtype
            return
        npy = np.lib.format
        is_first = npy.read_magic(source) == (1, 0)
        header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        self.shape, by_column, self.dtype = header(source)
        if self.dtype.hasobject or self.dtype.names:
            raise ValueError("it holds objects or records")
        if by_column:
            self._source = self._read(source, self.shape[::-1]).T

    def take(self, count: int | None = None) -> Array:
        """The next rows, or else all of it."""
        shape = self.shape if count is None else (count, *self.shape[1:])
        if not isinstance(self._source, np.ndarray):
            array = self._read(self._source, shape)
        else:
            array = self._source if count is None else self._source[self._at : self._at + count]
        self._at += count or 0
        if self.lengths is None:
            return array
        pairs = zip(array.flat, self.lengths.take(count).flat, strict=True)
        items = [bytes(item).ljust(min(int(n), array.itemsize), b"\0") for item, n in pairs]
        return np.array(items, object).reshape(shape)

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> Array:
        content = file.read(size := math.prod(shape) * self.dtype.itemsize)
        if len(content) < size:
            raise ValueError("it is cut short")
        return np.ndarray(shape, self.dtype, content)


def mapping_batches(given: Mapping[str, Any], wanted: Wanted) -> Iterator[Batch]:
    columns = {name: _Column(as_array(value, name)) for name, value in given.items()}
    return _named(columns, wanted, is_whole=isinstance(given, Request))


def npz_batches(path: Path, wanted: Wanted) -> Iterator[Batch]:
    with _plain_arrays(".npz"), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        columns = {name.removesuffix(".npy"): _Column(archive.open(name)) for name in names}
        if not columns:
            raise DataError("holds no arrays; write it with numpy.savez(file, name=array)")
        for name in [name for name in columns if name + _LENGTHS in columns]:
            lengths, column = columns.pop(name + _LENGTHS), columns[name]
            if column.dtype.kind == "S" and lengths.shape == column.shape:
                column.lengths = lengths
        if [*columns] == ["arr_0"] and len(wanted.required) == 1:
            columns = {wanted.required[0]: columns["arr_0"]}
        yield from _named(columns, wanted, is_whole=archive.comment == _ONE_REQUEST)


def npy_batches(path: Path, wanted: Wanted) -> Iterator[Batch]:
    key = path.stem if path.stem in wanted.inputs else wanted.only("an array")[0]
    with _plain_arrays(".npy"), path.open("rb") as file:
        yield from _batches({key: _Column(file)}, wanted)


def write_request(file: IO[bytes], arrays: Mapping[str, Array]) -> None:
    """An .npz file that `npz_batches` gives back exactly, as one request."""
    # `numpy.savez` takes keys as keywords, so an input named "file" would break it.
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = _ONE_REQUEST
        for key, array in arrays.items():
            stored = {key: array.astype("S") if array.dtype == object else array}
            if array.dtype == object and any(item.endswith(b"\0") for item in array.flat):
                stored[key + _LENGTHS] = np.vectorize(len)(array)
            for name, content in stored.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(content), allow_pickle=False)


def as_array(value: object, name: str) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise DataError(f"gives {printable(name)} rows of several lengths; pad them") from error
    return np.asarray(value, object) if array.dtype.kind in "SU" else array


@contextlib.contextmanager
def _plain_arrays(suffix: str) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        MemoryError,
        OverflowError,
        RuntimeError,
        SyntaxError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise DataError(
            f"is not an {suffix} file of plain arrays ({printable(error)}); write it with "
            'numpy.savez, with strings as dtype "S" or "U"'
        ) from error


def _named(columns: Mapping[str, _Column], wanted: Wanted, *, is_whole: bool) -> Iterator[Batch]:
    """Inputs that are left out get generated values, unless a name may be a misspelt one."""
    names = wanted.matched(columns)
    unknown = [name for name in columns if name not in names.values()]
    if unknown and (not names or not names.keys() >= {*wanted.required}):
        raise MisfitError(
            f"names {listed(unknown)}, which is not an input; "
            f"the inputs are {listed(wanted.inputs, 20)}"
        )
    own = {key: columns[name] for key, name in names.items()}
    if is_whole and own:
        yield as_request(wanted, {key: column.take() for key, column in own.items()})
    elif own:
        yield from _batches(own, wanted)


def _batches(columns: Mapping[str, _Column], wanted: Wanted) -> Iterator[Batch]:
    declared = {key: wanted.inputs[key].shape for key in columns}
    # An input without a batch axis has one more axis in the file, and gets one row at a time.
    stacked = {
        key
        for key, shape in declared.items()
        if shape is not None and shape[:1] != (None,) and len(columns[key].shape) > len(shape)
    }
    leading = {
        key: shape[0]
        for key, shape in declared.items()
        if shape and len(shape) == len(columns[key].shape) and shape[0] != columns[key].shape[0]
    }
    counts = {columns[key].shape[0] for key in (*stacked, *leading)}
    # One of unknown rank goes along if it has as many rows.
    leading |= {
        key: None
        for key, shape in declared.items()
        if shape is None and counts.intersection(columns[key].shape[:1])
    }
    is_open = None in leading.values()
    if len(counts) != 1 or counts == {0} or (is_open and not wanted.has_rows):
        yield as_request(wanted, {key: column.take() for key, column in columns.items()})
        return
    (count,), cut = counts, [key for key in columns if key in stacked or key in leading]
    same = {key: column.take() for key, column in columns.items() if key not in cut}
    row_bytes = sum(math.prod(columns[k].shape[1:]) * columns[k].dtype.itemsize for k in cut)
    fixed = 1 if stacked else next(filter(None, leading.values()), None)
    size = fixed or wanted.batch_size(row_bytes)
    for start in range(0, count, size):
        rows, arrays = min(size, count - start), dict(same)
        for key in cut:
            part = columns[key].take(rows)
            filled = part.take(np.arange(fixed), 0, mode="wrap") if fixed else part
            arrays[key] = part.reshape(part.shape[1:]) if key in stacked else filled
        yield Batch(arrays, [f"row {n}" for n in range(start, start + rows)], fixed)
