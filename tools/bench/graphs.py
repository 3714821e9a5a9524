"""Write a large GraphDef: python -m tools.bench.graphs chain|frozen SIZE FILE"""

import os
import sys
from pathlib import Path
from typing import Any

from graphpass.schema.dtypes import FLOAT32
from graphpass.schema.messages import GraphDef

_ACTIVATIONS = ("Tanh", "Relu", "Sigmoid", "Neg")
_FROZEN_WIDTH = 2048


def _add(nodes: Any, name: str, op: str, *inputs: str) -> Any:
    node = nodes.add(name=name, op=op, input=inputs)
    node.attr["dtype" if op in ("Const", "Placeholder") else "T"].type = FLOAT32
    return node


def _start(width: int) -> Any:
    graph = GraphDef()
    graph.versions.producer = 1900
    shape = _add(graph.node, "x", "Placeholder").attr["shape"].shape
    shape.dim.add(size=-1)
    shape.dim.add(size=width)
    return graph


def _weight(graph: Any, name: str, width: int) -> None:
    tensor = _add(graph.node, name, "Const").attr["value"].tensor
    tensor.dtype = FLOAT32
    for _ in range(2):
        tensor.tensor_shape.dim.add(size=width)
    tensor.tensor_content = os.urandom(4 * width**2) if width > 16 else bytes(4 * width**2)


def build(shape: str, nodes: int) -> Any:
    """A chain of about so many nodes, or so many frozen layers."""
    if shape == "frozen":
        return _frozen(nodes)
    graph = _start(16)
    _weight(graph, "w", 16)
    last = _add(graph.node, "product", "MatMul", "x", "w").name
    for i in range(nodes):
        last = _add(graph.node, f"block_{i // 100}/n{i}", _ACTIVATIONS[i % 4], last).name
    _add(graph.node, "y", "Softmax", last)
    return graph


def _frozen(layers: int) -> Any:
    """Layers of 16 MiB each."""
    graph, last = _start(_FROZEN_WIDTH), "x"
    for i in range(layers):
        _weight(graph, f"w{i}", _FROZEN_WIDTH)
        last = _add(graph.node, f"layer{i}", "MatMul", last, f"w{i}").name
    _add(graph.node, "y", "Softmax", last)
    return graph


if __name__ == "__main__":
    Path(sys.argv[3]).write_bytes(build(sys.argv[1], int(sys.argv[2])).SerializeToString())
