"""From rows with named values to batches."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphpass.datasets.arrays import as_array
from graphpass.datasets.wanted import Batch, DataError, Input, MisfitError, Wanted
from graphpass.io.tensor_data import Array
from graphpass.ir.attrs import Shape, admits
from graphpass.messages.wording import listed, printable, shape_text
from graphpass.schema.messages import message_class

Example = message_class("tensorflow.Example")
_LISTS = {"string": "bytes_list", "int64": "int64_list"}


class Row(NamedTuple):
    """`values` are by input key."""

    place: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Columns:
    """`names` has the column of each input, or of each feature of the input `packed`."""

    names: Mapping[str, str]
    inputs: Mapping[str, Input]
    packed: str | None = None

    def row(self, place: str, cells: Mapping[str, Any]) -> Row:
        values = {key: cells[name] for key, name in self.names.items() if name in cells}
        values = {key: value for key, value in values.items() if value is not None}
        if self.packed is not None:
            return Row(place, {self.packed: example_of(place, values, self.inputs)})
        for name in (name for key, name in self.names.items() if key not in values):
            raise DataError(f"has no value for {printable(name)} at {place}; fill that in")
        return Row(place, values)


def columns_for(wanted: Wanted, given: Sequence[str]) -> Columns:
    """Raises `MisfitError` unless each input has a column, or an Example's features have some."""
    names = wanted.matched(given)
    names = _loosely([key for key in wanted.inputs if key not in names], given) | names
    if names and names.keys() >= {*wanted.required}:
        return Columns(names, wanted.inputs)
    lacking = [key for key in wanted.required if key not in names]
    if len(wanted.required) == 1 and (features := wanted.inputs[lacking[0]].features):
        if names := _loosely(features, given) | {key: key for key in features if key in given}:
            inputs = {key: Input(dtype, (None, None)) for key, dtype in features.items()}
            return Columns(names, inputs, lacking[0])
        lacking = [*features]
    raise MisfitError(
        f"has nothing for {listed(lacking)}, only {listed(given)}; name its columns after the "
        "model's inputs"
    )


def _loosely(keys: Iterable[str], given: Sequence[str]) -> dict[str, str]:
    """Where just one name differs from a key only in case, spaces and hyphens."""

    def plain(name: str) -> str:
        return "_".join(name.casefold().replace("-", " ").split())

    alike: dict[str, list[str]] = {}
    for name in given:
        alike.setdefault(plain(name), []).append(name)
    return {key: alike[plain(key)][0] for key in keys if len(alike.get(plain(key), ())) == 1}


def example_of(place: str, values: Mapping[str, Any], inputs: Mapping[str, Input]) -> bytes:
    example = Example()
    for key, value in values.items():
        items, dtype = as_array(value, key).ravel().tolist(), inputs[key].dtype
        items = [item.encode() if isinstance(item, str) else item for item in items]
        if dtype == "int64":
            items = [int(n) if isinstance(n, float) and n.is_integer() else n for n in items]
        try:
            held = getattr(example.features.feature[key], _LISTS.get(dtype, "float_list"))
            held.value.extend(items)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"gives {printable(key)} a value that is no {dtype}, at {place}; convert it"
            ) from error
    return bytes(example.SerializeToString(deterministic=True))


def in_batches(items: Iterable[Row | Batch], wanted: Wanted) -> Iterator[Batch]:
    """Rows that follow each other share a batch if they have one shape. Nothing is padded."""
    pending: list[tuple[str, dict[str, Array]]] = []
    last: object = None
    whole: dict[str, Array] = {}
    room, fixed = 0, None

    def finished() -> Iterator[Batch]:
        if pending:
            rows = [own for _, own in pending]
            rows += rows[-1:] * ((fixed or 0) - len(rows))
            arrays = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
            yield Batch(whole | arrays, [place for place, _ in pending], fixed)
            pending.clear()

    for item in items:
        if isinstance(item, Batch):
            yield from (*finished(), item)
            continue
        own, shared = _shaped(item, wanted)
        form = [a.shape for a in own.values()], own and [a.tolist() for a in shared.values()]
        if form != last or len(pending) >= room:
            yield from finished()
            last, whole = form, shared
            fixed = next(filter(None, ((wanted.inputs[k].shape or (0,))[0] for k in own)), None)
            room = fixed or (wanted.batch_size(sum(map(_bytes, own.values()))) if own else 1)
        pending.append((item.place, own))
    yield from finished()


def _bytes(array: Array) -> int:
    if array.dtype != object:
        return array.nbytes
    return sum(len(item) for item in array.flat if isinstance(item, str | bytes))


def _shaped(row: Row, wanted: Wanted) -> tuple[dict[str, Array], dict[str, Array]]:
    """The values that are one row of their input, and those that are all of it."""
    own, shared = {}, {}
    for key, value in row.values.items():
        array, shape = as_array(value, f"{key}, at {row.place},"), wanted.inputs[key].shape
        if shape is None:
            own[key] = array
        elif shape and (fitted := _reshaped(array, shape[1:])) is not None:
            own[key] = fitted
        elif admits(shape, array.shape):
            shared[key] = array
        elif None not in shape and (fitted := _reshaped(array, shape)) is not None:
            shared[key] = fitted
        else:
            raise MisfitError(
                f"gives {printable(key)} the shape {list(array.shape)} at {row.place}, and the "
                f"model takes {shape_text(shape)}; mend that row"
            )
    return own, shared


def _reshaped(array: Array, shape: Shape) -> Array | None:
    """A flat list fills any shape. Otherwise only axes of one may come or go."""
    if shape is None or admits(shape, array.shape):
        return array
    if array.ndim > 1 and math.prod(array.shape) != max(array.shape):
        return array[..., None] if admits(shape, (*array.shape, 1)) else None
    with contextlib.suppress(ValueError):
        return array.reshape([-1 if size is None else size for size in shape])
    return None
