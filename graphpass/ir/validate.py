"""The structural faults that make a graph unusable."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from graphpass.ir.graph import Graph
from graphpass.ir.limits import require_within_limits
from graphpass.ir.metagraph import MetaGraph
from graphpass.ir.model import Model
from graphpass.ir.node import Ref
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import printable
from graphpass.schema.ops import op_spec


class Fault(NamedTuple):
    """`kind` is duplicate, dangling, cycle, arity or missing-function."""

    kind: str
    function: str
    node: str
    cause: str

    def __str__(self) -> str:
        where = f" in function {printable(self.function)}" if self.function else ""
        return f"node {printable(self.node)}{where} {printable(self.cause)}"


_found: WeakKeyDictionary[Graph, tuple[Fault, ...]] = WeakKeyDictionary()


def require_valid(model: Model) -> None:
    """Raise ModelError for a duplicate name, a dangling input or an illegal cycle.

    So too for a model past the limits.
    """
    for meta in model.metagraphs:
        if "" in meta.functions:
            raise ModelError(f"{model.label} has a function with no name; export the model again")
        require_within_limits(model.label, meta)
        for graph in meta.graphs():
            for fault in wiring_faults(graph):
                raise ModelError(f"{model.label}: {fault}; export the model again")


def wiring_faults(graph: Graph) -> tuple[Fault, ...]:
    """A rewrite shares most of its graphs with the original, and each is looked through once."""
    if graph not in _found:
        _found[graph] = tuple(_wiring_faults(graph))
    return _found[graph]


def _wiring_faults(graph: Graph) -> Iterator[Fault]:
    for node in graph.duplicates:
        yield Fault("duplicate", graph.name, node.name, "has the same name as another node")
    for node in () if graph.is_orderly else graph.nodes.values():
        missing = [str(ref) for ref in node.inputs if not _exists(graph, ref)]
        if node.controls:
            missing += [f"^{name}" for name in node.controls if name not in graph.nodes]
        for text in missing:
            cause = f"has a dangling input: {text} does not exist"
            yield Fault("dangling", graph.name, node.name, cause)
    returned = [(r.name, str(r.ref)) for r in graph.results if not _exists(graph, r.ref)]
    returned += [item for item in graph.control_results.items() if item[1] not in graph.nodes]
    for name, text in returned:
        yield Fault("dangling", graph.name, name, f"is a dangling result: {text} does not exist")
    if graph.cyclic:
        cause = "is on a cycle that is not a while loop"
        yield Fault("cycle", graph.name, _on_cycle(graph), cause)


def call_faults(meta: MetaGraph, graph: Graph) -> Iterator[Fault]:
    """Nodes with the wrong number of inputs, or that name a function the library lacks."""
    calls = set(meta.calls_in(graph))
    for node in graph.nodes.values():
        if node.spec is not None and len(node.inputs) != len(node.input_dtypes()):
            cause = (
                f"has {len(node.inputs)} inputs where {node.op} takes {len(node.input_dtypes())}"
            )
            yield Fault("arity", graph.name, node.name, cause)
        if node not in calls:
            continue
        for name in meta.callees(node):
            if name not in meta.functions and op_spec(name) is None:
                cause = f"calls the function {name}, which the model does not define"
                yield Fault("missing-function", graph.name, node.name, cause)
        callee = meta.callee(node)
        if callee is not None and callee.name != node.op:
            has = len(node.inputs), len(node.output_dtypes())
            takes = len(callee.args), len(callee.results)
            if has != takes:
                cause = (
                    f"has {has[0]} inputs and {has[1]} outputs where {callee.name} has "
                    f"{takes[0]} and {takes[1]}"
                )
                yield Fault("arity", graph.name, node.name, cause)


def _exists(graph: Graph, ref: Ref) -> bool:
    node = graph.nodes.get(ref.node)
    if node is None or node.spec is None:
        return node is not None
    return not ref.spelling and ref.port < len(node.output_dtypes())


def _on_cycle(graph: Graph) -> str:
    """Walk back through the unsorted nodes until one repeats."""
    stuck = set(graph.cyclic)
    name, seen = graph.cyclic[0], set()
    while name not in seen:
        seen.add(name)
        name = next(p for p in graph.nodes[name].predecessors() if p in stuck)
    return name
