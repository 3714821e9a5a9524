"""The immutable model representation. It borrows the parsed protos and never changes them."""

from graphpass.ir.graph import Graph, Result
from graphpass.ir.metagraph import MetaGraph
from graphpass.ir.model import Files, Model
from graphpass.ir.node import ARG, Node, Origin, Ref, make_node
from graphpass.ir.signature import Signature, TensorInfo

__all__ = [
    "ARG",
    "Files",
    "Graph",
    "MetaGraph",
    "Model",
    "Node",
    "Origin",
    "Ref",
    "Result",
    "Signature",
    "TensorInfo",
    "make_node",
]
