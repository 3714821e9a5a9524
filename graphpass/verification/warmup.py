"""The requests with which TF Serving compiles each batch size and bucket before it serves."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import ml_dtypes
import numpy as np

from graphpass.io.read import WARMUP_FILE, stored_file
from graphpass.io.warmup import (
    MAX_RECORDS,
    WarmupError,
    predict_record,
    read_warmup,
    warmup_bytes,
)
from graphpass.ir import Model
from graphpass.ir.attrs import encode_shape
from graphpass.messages.errors import ModelError, NotApplicableError
from graphpass.messages.wording import counted, printable
from graphpass.runtime import ChildError, Value
from graphpass.schema import dtypes
from graphpass.schema.messages import Message, TensorProto
from graphpass.verification.feeds import given
from graphpass.verification.feeds.maker import FeedMaker, Recipe
from graphpass.verification.feeds.ports import Entry, Feed
from graphpass.verification.options import VerifyOptions
from graphpass.verification.running import sides
from graphpass.verification.running.search import find_trials
from graphpass.verification.running.subject import Loaded, loaded, require_harmless, runnable

_MAX_ELEMENTS = 2**28


class Sizes(NamedTuple):
    """What to warm up. `batch_axes` are by an input's key or tensor name."""

    batches: Sequence[int]
    buckets: Sequence[int]
    batch_axes: Mapping[str, int | None]


def with_warmup(
    model: Model, sizes: Sizes, options: VerifyOptions, *, runs: bool
) -> tuple[Model, list[str]]:
    """`model` with records added to those that it has, and notes. If it `runs`, they are tried.

    TF Serving refuses to load a model whose warm-up fails, so a request that is refused raises
    `NotApplicableError`.
    """
    subject, kept, notes = sides.selected(model, options.selection), _existing(model), []
    makers = []
    for maker in given.makers(subject.meta, subject.entries.values(), options):
        entry = maker.entry
        if any(info.encoding != "dense" for info in entry.signature.inputs.values()):
            notes.append(f"{entry.label} is not warmed up, as Predict takes no composite input")
        elif subject.writing_outputs[entry.name]:
            notes.append(f"{entry.label} is not warmed up, as that would change the model's state")
        elif entry.outputs:
            makers.append(maker)
    if runs and not options.trust:
        require_harmless(subject)
    records: list[Message] = []
    try:
        opening = loaded(runnable(subject), "v1", options.timeout) if runs else None
        with opening or contextlib.nullcontext() as running:
            for maker in makers:
                records += _records(maker, sizes, running)
    except ChildError as error:
        raise NotApplicableError(
            f"{model.label}: no warm-up was written, as the converted model refuses its requests "
            f"({printable(error)}); pass a --feed that it accepts, or leave out --warmup"
        ) from error
    records = [record for record in records if record not in kept]
    if len(kept) + len(records) > MAX_RECORDS:
        raise NotApplicableError(
            f"{model.label}: warm-up would take {len(kept) + len(records):,} records, and TF "
            f"Serving reads at most {MAX_RECORDS:,}; choose fewer sizes, buckets or signatures"
        )
    notes.append(
        f"{WARMUP_FILE} gets {counted(len(records), 'request')}"
        + (f", after the {len(kept):,} that it had" if kept else "")
        + ("" if runs else "; none was tried, and TF Serving loads nothing if one fails")
    )
    written = {**model.files.written, WARMUP_FILE: warmup_bytes([*kept, *records])}
    return replace(model, files=replace(model.files, written=written)), notes


def _existing(model: Model) -> list[Message]:
    path = model.files.folder and model.files.folder / WARMUP_FILE
    try:
        return list(read_warmup(stored_file(model, WARMUP_FILE) or b""))
    except (WarmupError, OSError) as error:
        raise ModelError(
            f"{printable(path)} cannot be added to: {printable(error)}; mend or remove it"
        ) from error


def _records(maker: FeedMaker, sizes: Sizes, running: Loaded | None) -> Iterator[Message]:
    """One accepted request, repeated or cut to each size."""
    if running:
        sample = next(iter(find_trials(running, maker, (1,), few=True).answers)).feed
    else:
        sample = maker.make(Recipe(), 1, "unit", 0, {})
    seen = set()
    for batch, length in product(sizes.batches, sizes.buckets or [0]):
        feed = dict(_resized(maker.entry, sample, sizes, batch, length))
        if (shapes := tuple(value.array.shape for value in feed.values())) not in seen:
            seen.add(shapes)
            # Each size and each bucket is tried once. The largest of both would take minutes.
            if running and (batch == sizes.batches[0] or length in (0, *sizes.buckets[:1])):
                running.answer(maker.entry.name, feed)
            yield predict_record(maker.entry.name, {k: _proto(v) for k, v in feed.items()})


def _resized(
    entry: Entry, feed: Feed, sizes: Sizes, batch: int, length: int
) -> Iterator[tuple[str, Value]]:
    for key, value in feed.items():
        port, array = entry.inputs[key], value.array
        stated = sizes.batch_axes.get(key, sizes.batch_axes.get(str(port.ref), 0))
        for axis, declared in enumerate(port.shape or (None,) * min(array.ndim, 1)):
            size = batch if stated is not None and axis == stated % array.ndim else length
            if declared is None and size and array.size:
                if array.size // array.shape[axis] * size > _MAX_ELEMENTS:
                    raise ChildError(f"input {key} would have over {_MAX_ELEMENTS:,} elements")
                array = array.take(np.arange(size), axis, mode="wrap")
        yield key, Value(value.dtype, array)


def _proto(value: Value) -> Message:
    tensor = TensorProto(dtype=dtypes.named(value.dtype))
    encode_shape(value.array.shape, tensor.tensor_shape)
    if value.dtype == "string":
        tensor.string_val.extend(value.array.flat)
    else:
        stored = getattr(ml_dtypes, value.dtype, value.array.dtype)
        tensor.tensor_content = value.array.astype(stored).tobytes()
    return tensor
