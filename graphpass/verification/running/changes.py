"""The rows of embeddings, and the keys of tables, that two models hold differently."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphpass.analysis.flow import FrameTensor, source
from graphpass.edit.saver import restore_steps
from graphpass.edit.weights import checkpoint_of, stored_value, stored_variables
from graphpass.io.tensor_data import as_numbers, constant_array
from graphpass.ir import Node
from graphpass.ir.tensors import constant_tensor
from graphpass.messages.errors import NotApplicableError
from graphpass.ops import Trait, has
from graphpass.runtime import Array
from graphpass.schema.families import VARIABLE_OPS
from graphpass.verification.running.subject import Loaded, SelectedModel
from graphpass.verification.running.thresholds import running

_MAX_CHANGES = 32
_MAX_KEYS = 2**21

Items = set[tuple[Any, Any]]


def _stored_array(subject: SelectedModel, node: Node) -> Array | None:
    """The value of a constant, or of a top-level variable after loading, if it can be read."""
    if (tensor := constant_tensor(node)) is not None:
        return constant_array(tensor)
    if node.op in VARIABLE_OPS:
        stored = stored_variables(subject.meta.graph, restore_steps(subject.meta)[0])
        with contextlib.suppress(NotApplicableError, KeyError):
            index, part = checkpoint_of(subject.model, any_byte_order=True), stored[node.name]
            # TensorFlow has loaded the model, and so has checked the checksums.
            return as_numbers(stored_value(index, part, checked=False), part.dtype)
    return None


def changed_rows(before: SelectedModel, after: SelectedModel, rtol: float) -> tuple[int, ...]:
    """Some of the rows in which a gathered weight differs from the likest one of AFTER."""
    news, found = _gathered(after), set[int]()
    for old in _gathered(before):
        alike = [_differing(old, new, rtol) for new in news if new.shape[1:] == old.shape[1:]]
        found.update(_some(min(alike, key=len).tolist()) if alike else ())
    return tuple(_some(sorted(found)))


def table_items(model: Loaded) -> Items:
    """The keys and values of all tables that can list them. Raises `ChildError`."""
    nodes = model.subject.nodes()
    names = [node.name for graph, node in nodes if not graph.name and has(node.op, Trait.TABLE)]
    keys = model.runner.table_keys(names, _MAX_KEYS) if names else {}
    values = model.runner.table_values(names, _MAX_KEYS) if keys else {}
    return {
        (key, repr(value) if isinstance(value, list) else value)
        for name, held in values.items()
        for key, value in zip(keys[name].array.tolist(), held.array.tolist(), strict=True)
    }


def changed_keys(old: Items, new: Items, rows: tuple[int, ...]) -> list[Any]:
    """Some of the keys that were added, lost or given another value, or that lead to `rows`."""
    keys = {key for key, _ in old ^ new} | {key for key, value in old if value in rows}
    return _some(sorted(keys, key=repr))


def _gathered(subject: SelectedModel) -> list[Array]:
    weights = dict.fromkeys(
        source(FrameTensor(frame, node.inputs[0])).node
        for frame, node in running(subject)
        if has(node.op, Trait.GATHERS) and node.inputs
    )
    arrays: Iterator[Array | None] = (_stored_array(subject, node) for node in weights)
    return [array for array in arrays if array is not None and array.ndim and array.size]


def _differing(old: Array, new: Array, rtol: float) -> Array:
    shared, most = sorted((len(old), len(new)))
    old, new = old[:shared], new[:shared]
    is_rounded = rtol and old.dtype.kind == new.dtype.kind == "f"
    same = np.isclose(old, new, rtol, 0) if is_rounded else np.asarray(old == new)
    unequal = ~same.reshape(shared, -1).all(1)
    return np.concatenate([np.flatnonzero(unequal), np.arange(shared, most)])


def _some(items: list[Any]) -> list[Any]:
    return items[:: 1 + len(items) // _MAX_CHANGES]
