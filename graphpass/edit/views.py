"""Read-only nodes and tensors, which keep the private IR out of sight."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from graphpass import ir
from graphpass.analysis.selection import Selection, select_signatures
from graphpass.analysis.shapes import Shapes, infer_shapes
from graphpass.io.tensor_data import Array, constant_array
from graphpass.ir.tensors import constant_tensor
from graphpass.schema import dtypes
from graphpass.transforms.job import Job
from graphpass.wording import printable


class Scope:
    """One graph of a model, with what is worked out about it on demand."""

    def __init__(self, job: Job, graph: ir.Graph) -> None:
        self.job, self.graph = job, graph

    @cached_property
    def shapes(self) -> Shapes:
        return infer_shapes(self.job.meta, self.graph)

    @cached_property
    def fed(self) -> frozenset[ir.Ref]:
        return self.job.fed(self.graph)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One op of a model, as `find` gives it, or a new one from `op` or `constant`."""

    _node: ir.Node
    _scope: Scope | None = None
    _inputs: tuple["Tensor", ...] = field(default=())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Node)
            and other._node is self._node
            and other.function == self.function
        )

    def __hash__(self) -> int:
        return id(self._node)

    def __repr__(self) -> str:
        return printable(f"<{self.op} {self.name or '(new)'}>")

    @property
    def name(self) -> str:
        """Empty for a new node."""
        return self._node.name

    @property
    def op(self) -> str:
        """Such as "MatMul". A function's argument is an "_Arg"."""
        return self._node.op

    @property
    def function(self) -> str:
        """The function that holds the node; empty for the top-level graph."""
        return self._scope.graph.name if self._scope else ""

    @property
    def inputs(self) -> tuple["Tensor", ...]:
        if (scope := self._scope) is None:
            return self._inputs
        return tuple(
            Tensor(Node(scope.graph.nodes[ref.node], scope), ref.port) for ref in self._node.inputs
        )

    @property
    def outputs(self) -> tuple["Tensor", ...]:
        return tuple(Tensor(self, index) for index in range(len(self._node.output_dtypes())))

    @property
    def users(self) -> tuple["Node", ...]:
        """The nodes that read an output of this one."""
        if (scope := self._scope) is None:
            return ()
        nodes = map(scope.graph.nodes.__getitem__, scope.graph.consumers[self.name])
        return tuple(Node(n, scope) for n in nodes if any(r.node == self.name for r in n.inputs))

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute, else the op's default for it, else `default`.

        A dtype or a function is its name, a list a tuple, and a tensor a NumPy array.
        """
        value = self._node.attr(name, default)
        kind = self._node.spec.attr_kinds.get(name) if self._node.spec else None
        if value is default:
            return value
        if kind == "list(type)":
            return tuple(map(dtypes.name, value))
        if kind == "type":
            return dtypes.name(value)
        return constant_array(value) if kind == "tensor" else value


@dataclass(frozen=True, repr=False)
class Tensor:
    """One output of a node."""

    node: Node
    index: int

    def __repr__(self) -> str:
        return printable(f"<{self.dtype} {self.node.name or self.node.op}:{self.index}>")

    @property
    def dtype(self) -> str:
        """Such as "float32"; "unknown" for an op that TensorFlow does not define."""
        return dtypes.name(dtype_of(self))

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """None stands for an unknown size, or an unknown rank."""
        if (scope := self.node._scope) is None:
            return None if (value := self.value) is None else value.shape
        return scope.shapes[ref_of(self)].sizes

    @property
    def value(self) -> Array | None:
        """The array of a constant that no caller feeds, else None. bfloat16 comes as float32."""
        node, scope = self.node._node, self.node._scope
        while scope is not None and ir.Ref(node.name) not in scope.fed and node.op == "Identity":
            node = scope.graph.nodes[node.inputs[0].node]
        tensor = None if scope and ir.Ref(node.name) in scope.fed else constant_tensor(node)
        return None if tensor is None else constant_array(tensor)


def find(model: ir.Model, op: str | Iterable[str] | None = None, *, name: str = "*") -> list[Node]:
    """The nodes of the top-level graph and of every function, each after its inputs.

    `op` is one op or several, and `name` a pattern with `*` and `?`.
    """
    job = job_of(model)
    ops = None if op is None else {op} if isinstance(op, str) else set(op)
    scopes = [Scope(job, graph) for graph in job.meta.graphs()]
    return [
        Node(node, scope)
        for scope in scopes
        for node in map(scope.graph.nodes.__getitem__, scope.graph.order)
        if (ops is None or node.op in ops) and fnmatch.fnmatchcase(node.name, name)
    ]


def job_of(model: ir.Model) -> Job:
    if not isinstance(model, ir.Model):
        raise TypeError(f"expected the model, not {type(model).__name__}")
    if len(model.metagraphs) != 1:
        raise ValueError("the model has several MetaGraphs; graphpass.transform gives a pass one")
    return Job(model, select_signatures(model, model.metagraphs[0], Selection()))


def graph_of(job: Job, node: Node) -> ir.Graph:
    """The graph that holds `node`, which must not have changed since the node was found."""
    if not isinstance(node, Node) or node._scope is None:
        raise TypeError(f"expected a node from edit.find, not {node!r}")
    graph = job.meta.functions.get(node.function, job.meta.graph)
    if graph is not node._scope.graph:
        raise ValueError(f"{node!r} was found before an earlier edit of its graph; find it again")
    return graph


def ref_of(tensor: Tensor) -> ir.Ref:
    return ir.Ref(tensor.node.name, tensor.index)


def dtype_of(tensor: Tensor) -> int:
    types = tensor.node._node.output_dtypes()
    return dtypes.base(types[tensor.index]) if tensor.index < len(types) else dtypes.UNKNOWN
