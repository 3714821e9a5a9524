"""Handing a cluster to TensorFlow's own compilers. Nothing is executed."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphpass.runtime.process import Child
from graphpass.runtime.wire import Value


@dataclass(frozen=True)
class Argument:
    """A placeholder of a graph to compile; for a variable, the dtype and shape of its value."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    is_variable: bool = False


def run_bridge(graph_def: bytes, cores: int, timeout: float) -> None:
    """Run the TPU clustering bridge for the cluster's topology, or else for `cores` cores.

    Raises `ChildError`.
    """
    with Child(timeout) as child:
        child.ask("bridge", _attach(graph_def), cores=cores)


def lower_to_xla(
    graph_def: bytes, inputs: Sequence[Argument], outputs: Sequence[str], timeout: float
) -> bytes:
    """A graph's HloModuleProto, from its inputs' shapes, not their values. Raises `ChildError`."""
    arguments = [dataclasses.asdict(argument) for argument in inputs]
    with Child(timeout) as child:
        reply = child.ask("xla", _attach(graph_def), inputs=arguments, outputs=list(outputs))
    return bytes(reply.values["hlo"].array.item())


def _attach(graph_def: bytes) -> dict[str, Value]:
    return {"graph": Value("string", np.array(graph_def, object))}
