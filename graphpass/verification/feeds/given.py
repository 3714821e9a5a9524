"""The user's own test data: fitting it to an entry, and saving a feed in that form."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from graphpass.analysis.flow import Frame, FrameTensor
from graphpass.analysis.shapes import infer_shapes
from graphpass.datasets.arrays import write_request
from graphpass.datasets.formats import batches_of, label_of
from graphpass.datasets.wanted import Input, MisfitError, Wanted
from graphpass.io.scratch import feed_file
from graphpass.ir import MetaGraph
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable, shape_text
from graphpass.runtime import Array, Value
from graphpass.verification.feeds.batches import largest_request
from graphpass.verification.feeds.hints import Hints, hints_for
from graphpass.verification.feeds.maker import FeedMaker
from graphpass.verification.feeds.ports import Entry, Feed, Port, numpy_dtype
from graphpass.verification.options import FeedSource, VerifyOptions


def save_feed(feed: Feed) -> str:
    """Write a feed that is read back exactly, and return where. Raises `OSError`."""
    descriptor, path = feed_file()
    try:
        with os.fdopen(descriptor, "wb") as file:
            write_request(file, {key: value.array for key, value in feed.items()})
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
    """One for each entry, with the user's shapes and the first batch of each data set that is for
    it. Raises `OptionError`."""
    entries = list(entries)
    known = {name for entry in entries for name in entry.signature.inputs}
    known |= {n for e in entries for k, port in e.inputs.items() for n in (k, *_aliases(port))}
    if unknown := [name for name in options.shapes if name not in known]:
        keys = dict.fromkeys(key for entry in entries for key in entry.inputs)
        raise OptionError(
            f"--shape names {listed(unknown)}, which is not an input; "
            f"the inputs are {listed(keys, 20)}"
        )
    firsts: dict[str, list[Feed]] = {entry.name: [] for entry in entries}
    for source in options.feeds:
        misfits = []
        for entry in entries:
            try:
                batch = next(batches(meta, entry, source, options), None)
                firsts[entry.name] += [batch[0]] if batch else []
            except MisfitError as error:
                misfits.append((entry.name != "serving_default", error))
        if misfits and len(misfits) == len(entries):
            raise min(misfits, key=lambda one: one[0])[1]
    return [
        FeedMaker(meta, entry, fit_shapes(entry, options.shapes), first, (*further,))
        for entry in entries
        for first, *further in [firsts[entry.name] or [{}]]
    ]


def batches(
    meta: MetaGraph, entry: Entry, source: FeedSource, options: VerifyOptions
) -> Iterator[tuple[Feed, Sequence[str], int | None]]:
    """Each batch of a data set, in the form of a `Batch`. Raises `MisfitError` at the first,
    if the data may be for another entry, and otherwise `OptionError`."""
    is_later, label = False, label_of(source)
    if not (inputs := {key: _input(meta, port) for key, port in entry.inputs.items()}):
        raise MisfitError(f"{label} is of no use, as the model has no inputs; leave it out")
    chosen, has_rows = max(options.test_batches or (0,)), _has_rows(meta, entry)
    rows = chosen or min(options.most_rows, largest_request(meta) or options.most_rows)
    wanted = Wanted(entry.name, inputs, rows, has_rows, bool(chosen), options.pixel_range)
    try:
        for arrays, places, filled in batches_of(source, wanted):
            where = f"{label}, from {places[0]} on," if is_later else label
            feed = {}
            for key, array in arrays.items():
                _require_shape(where, entry, key, array.shape)
                dtype = inputs[key].dtype
                feed[key] = Value(dtype, _cast(array, dtype, f"{where} {printable(key)}"))
            yield feed, places, filled
            is_later = True
    except MisfitError as error:
        raise (OptionError(str(error)) if is_later else error) from None


def _input(meta: MetaGraph, port: Port) -> Input:
    is_text = port.dtype == "string"
    hints = hints_for(FrameTensor(Frame(meta, meta.graph), port.ref)) if is_text else Hints()
    features = {name.decode(errors="replace"): one.dtype for name, one in hints.features.items()}
    decodes = hints.decoder is not None
    return Input(port.dtype, port.shape, _aliases(port), features, decodes, hints.base64)


def _has_rows(meta: MetaGraph, entry: Entry) -> bool:
    """The first axis of a sparse tensor's parts is none of rows, nor is that of a lone signal."""
    if any(info.encoding != "dense" for info in entry.signature.inputs.values()):
        return False
    port, *others = entry.inputs.values()
    if others or port.dtype == "string" or len(port.shape or ()) != 1:
        return True
    shapes = infer_shapes(meta, meta.graph)
    firsts = {(shapes[one.ref].shape or (None,))[0] for one in entry.outputs.values()}
    return (shapes[port.ref].shape or (0,))[0] in firsts


def fit_shapes(entry: Entry, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The given shapes that belong to inputs of `entry`. Raises `OptionError`."""
    inputs = {key: Input(p.dtype, p.shape, _aliases(p)) for key, p in entry.inputs.items()}
    found = {key: shapes[name] for key, name in Wanted("", inputs, 1).matched(shapes).items()}
    for key, shape in found.items():
        _require_shape("--shape", entry, key, shape)
    return {key: shapes[key] for key in entry.signature.inputs if key in shapes} | found


def _aliases(port: Port) -> tuple[str, ...]:
    return (str(port.ref),) if port.ref.port else (str(port.ref), port.ref.node)


def _require_shape(flag: str, entry: Entry, key: str, shape: tuple[int, ...]) -> None:
    declared = entry.inputs[key].shape
    if declared is not None and (
        len(declared) != len(shape)
        or any(size not in (None, given) for size, given in zip(declared, shape, strict=True))
    ):
        raise MisfitError(
            f"{flag} gives {printable(key)} the shape {list(shape)}, but {printable(entry.label)} "
            f"takes {shape_text(declared)}; change it, or choose another signature with --signature"
        )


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
    raise MisfitError(
        f"{label} holds {array.dtype} values that do not fit the input's {dtype}; convert them"
    )
