"""Which ops have kernels on which device, from tables made by tools/generate/kernels.py."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

from graphpass.schema import dtypes

__all__ = ["Device", "bridge_rejects", "casts", "constant_inputs", "kernel_constraints"]

Device = Literal["TPU", "CPU", "GPU", "XLA_CPU"]

_WHOLE = dtypes.INTEGERS | {*map(dtypes.named, ("qint8", "quint8", "qint16", "quint16", "qint32"))}
_NUMBERS = _WHOLE | dtypes.FLOATS | {dtypes.BOOL, dtypes.COMPLEX64, dtypes.COMPLEX128}
_NIBBLES = frozenset(map(dtypes.named, ("int4", "uint4")))
_FLOAT8 = frozenset(map(dtypes.named, ("float8_e5m2", "float8_e4m3fn")))
# Cast is registered for any types, and has code for these sources and results (cast_op.cc).
_CASTS = (
    (_NUMBERS | _FLOAT8, _NUMBERS),
    (dtypes.FLOATS | _FLOAT8, _FLOAT8),
    (_WHOLE | _NIBBLES, _WHOLE | _NIBBLES),
)


@cache
def kernel_constraints(device: Device, op: str) -> tuple[Mapping[str, frozenset[int]], ...]:
    """The op's kernels on a device, each as the DataType numbers it allows by type attribute.

    A node can run if it satisfies one of them; an attribute that a kernel does not name is free.
    The tuple is empty when the op has no kernel there.
    """
    kernels = _table(f"kernels_{device.lower()}").get(op, ())
    return tuple({attr: frozenset(types) for attr, types in kernel.items()} for kernel in kernels)


@cache
def constant_inputs(op: str) -> frozenset[str]:
    """The names of the input arguments whose values XLA must know when it compiles the op."""
    return frozenset(_table("constant_inputs").get(op, ()))


def casts(source: int, result: int, *, compiled: bool) -> bool:
    """Whether Cast takes this pair of dtypes. XLA converts between any numbers."""
    if compiled:
        return source == result or {source, result}.isdisjoint((dtypes.RESOURCE, dtypes.VARIANT))
    return source == result or any(source in taken and result in given for taken, given in _CASTS)


def bridge_rejects(op: str) -> bool:
    """Whether the TPU bridge refuses this op in a cluster although it has a TPU kernel."""
    return op in _table("bridge_rejects")


@cache
def _table(name: str) -> Mapping[str, Any]:
    table: dict[str, Any] = json.loads((Path(__file__).parent / f"data/{name}.json").read_bytes())
    return table
