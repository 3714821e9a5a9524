"""Which ops have kernels on which device, from tables made by tools/generate_kernels.py."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

__all__ = ["Device", "bridge_rejects", "constant_inputs", "kernel_constraints"]

Device = Literal["TPU", "CPU", "GPU", "XLA_CPU"]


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


def bridge_rejects(op: str) -> bool:
    """Whether the TPU bridge refuses this op in a cluster although it has a TPU kernel."""
    return op in _table("bridge_rejects")


@cache
def _table(name: str) -> Mapping[str, Any]:
    table: dict[str, Any] = json.loads((Path(__file__).parent / f"data/{name}.json").read_bytes())
    return table
