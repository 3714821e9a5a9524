"""A MetaGraph as one labelled graph, in which no generated name is left.

Whatever refers to something by name does so by an edge. Two MetaGraphs are then equal exactly when
a pairing of their vertices keeps every field and every edge.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from graphpass.ir import MetaGraph, Node, Ref
from graphpass.messages.errors import InternalError
from graphpass.schema.families import CALL_OPS, LAUNCH_OPS

CONTROL = "control inputs"
COLOCATION = "colocated with"
CONTROL_RESULTS = "control results"
CALLS = CALL_OPS | LAUNCH_OPS
# Edges from a function to each of its nodes.
MEMBER = "member"


def carries_data(slot: str) -> bool:
    return slot.startswith(("input ", "result ", "output "))


class Edge(NamedTuple):
    """Edges of one vertex that share a slot have no order."""

    slot: str
    target: int
    port: int | str = 0


# This skips the Python code of a named tuple's constructor.
new_edge: Callable[[tuple[str, int, int | str]], Edge] = partial(tuple.__new__, Edge)


@dataclass(slots=True, eq=False)
class Vertex:
    """`kind` is the subject of a change to it, or "name" for a name that several nodes share.

    `name` is for people and for breaking ties, and is never compared. `owner` is the function that
    holds a node. `weight` stands for the content of a constant that is data.
    """

    kind: str
    name: str
    fields: Mapping[str, Hashable] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)
    owner: int = -1
    node: Node | None = None
    weight: Hashable = None


@dataclass(eq=False)
class LabelledGraph:
    """Vertex 0 is the top-level graph. `nodes` has each function's vertices by name.

    `clusters` names the cluster of each node that is in one, and of each function that is one.
    """

    meta: MetaGraph
    vertices: list[Vertex] = field(default_factory=list)
    functions: dict[str, int] = field(default_factory=dict)
    nodes: dict[str, dict[str, int]] = field(default_factory=dict)
    clusters: dict[int, str] = field(default_factory=dict)

    def add(self, vertex: Vertex) -> int:
        self.vertices.append(vertex)
        return len(self.vertices) - 1

    def link(self, vertex: Vertex, slot: str, target: int | None, name: object) -> None:
        """Add an edge. Where there is nothing to point at, the name itself is compared."""
        if target is None:
            vertex.fields = {
                **vertex.fields,
                slot: f"{vertex.fields.get(slot, '')}{name} (missing)",
            }
        else:
            vertex.edges.append(Edge(slot, target))

    def link_tensor(self, vertex: Vertex, slot: str, ref: Ref, function: str = "") -> None:
        target = self.nodes[function].get(ref.node)
        if target is None:
            self.link(vertex, slot, None, ref)
        else:
            vertex.edges.append(new_edge((slot, target, ref.spelling or ref.port)))

    def node(self, vertex: int) -> Node:
        if (node := self.vertices[vertex].node) is None:
            raise InternalError(f"a {self.vertices[vertex].kind} was taken for a node")
        return node

    def function_of(self, vertex: int) -> str:
        owner = self.vertices[vertex].owner
        return self.vertices[owner].name if owner >= 0 else ""

    def callee(self, vertex: int) -> int | None:
        """The function that a call runs, be it plain, batched or for a TPU."""
        node = self.vertices[vertex].node
        if node is None or not (node.op in CALLS or node.op in self.functions):
            return None
        name = node.op if node.op in self.functions else node.attr("f")
        return self.functions.get(name) if name else None
