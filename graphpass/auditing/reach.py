"""The nodes that some top-level nodes can run, through every function on the way."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from graphpass.analysis.flow import MAX_DEPTH, Frame
from graphpass.ir import Graph, MetaGraph, Node
from graphpass.ir.walks import reachable
from graphpass.ops.calls import variant_for

# Functions that each call the next twice would otherwise unfold without end.
_MAX_FRAMES = 20_000


@dataclass(eq=False)
class Library:
    """What each function runs on one kind of device, worked out once."""

    meta: MetaGraph
    device: str
    _live: dict[str, list[Node]] = field(default_factory=dict)
    _calls: dict[Node, tuple[str, ...]] = field(default_factory=dict)

    def live(self, function: Graph) -> list[Node]:
        """The nodes that survive pruning: those behind a result, or behind an op with state."""
        if function.name not in self._live:
            nodes = function.nodes.values()
            stateful = [n.name for n in nodes if n.is_stateful or "TPU" in n.op]
            needed = function.upstream([*function.exits(), *stateful])
            self._live[function.name] = [node for node in nodes if node.name in needed]
        return self._live[function.name]

    def live_calls(self, function: Graph) -> list[Node]:
        """Those of the `live` nodes that may run functions."""
        calls = set(self.meta.calls_in(function))
        return list(filter(calls.__contains__, self.live(function))) if calls else []

    def callees(self, graph: Graph, node: Node) -> tuple[str, ...]:
        """The defined functions that a node runs on this device."""
        if node.spec and not node.spec.takes_functions and node.op not in self.meta.functions:
            return ()
        if node not in self._calls:
            names = self._for_device(graph, node, self.meta.callees(node))
            called = filter(None, map(self.meta.functions.get, names))
            self._calls[node] = tuple(variant_for(self.meta, f, self.device).name for f in called)
        return self._calls[node]

    def _for_device(self, graph: Graph, node: Node, names: tuple[str, ...]) -> tuple[str, ...]:
        """Keras 2 picks an RNN's cuDNN branch by DeviceIndex, which is folded before placement."""
        index = graph.nodes.get(node.inputs[0].node) if node.inputs else None
        if not node.op.endswith("Case") or index is None or index.op != "DeviceIndex":
            return names
        devices = index.attr("device_names")
        known = isinstance(devices, tuple) and self.device in devices
        return names[devices.index(self.device) :][:1] if known else names[-1:]


@dataclass(frozen=True, eq=False)
class Reach:
    """`names` are nodes of `graph`; the functions that they run are reached too."""

    library: Library
    graph: Graph
    names: Container[str]

    @cached_property
    def own(self) -> list[Node]:
        return [node for name, node in self.graph.nodes.items() if name in self.names]

    @cached_property
    def paths(self) -> Mapping[str, tuple[str, ...]]:
        """For each function, the first node and the functions of a shortest way to it."""
        library, found = self.library, dict[str, tuple[str, ...]]()
        calls = [node for node in library.meta.calls_in(self.graph) if node.name in self.names]
        pending: list[tuple[Graph, list[Node]]] = [(self.graph, calls)]
        for graph, nodes in pending:
            for node in nodes:
                for name in library.callees(graph, node):
                    if name not in found:
                        found[name] = (*found.get(graph.name, (node.name,))[:MAX_DEPTH], name)
                        function = library.meta.functions[name]
                        pending.append((function, library.live_calls(function)))
        return found

    @cached_property
    def nodes(self) -> list[tuple[Graph, Node]]:
        functions = [self.library.meta.functions[name] for name in self.paths]
        inner = [(f, node) for f in functions for node in self.library.live(f)]
        return [(self.graph, node) for node in self.own] + inner

    @cached_property
    def calls(self) -> list[tuple[Graph, Node]]:
        """Those of `nodes` that run a function on this device."""
        library, meta = self.library, self.library.meta
        found = [(self.graph, n) for n in meta.calls_in(self.graph) if n.name in self.names]
        functions = map(meta.functions.__getitem__, self.paths)
        found += (
            (function, node) for function in functions for node in library.live_calls(function)
        )
        return [place for place in found if library.callees(*place)]

    @cached_property
    def ops(self) -> frozenset[str]:
        live = (self.library.live(self.library.meta.functions[name]) for name in self.paths)
        return frozenset([node.op for nodes in (self.own, *live) for node in nodes])

    def runs(self, wanted: Callable[[str], bool]) -> Iterator[tuple[Frame, Node]]:
        """The nodes with a wanted op, once for each call that leads to them."""
        ops = set(filter(wanted, self.library.meta.ops))
        if not ops or not (ops := ops & self.ops):
            return
        library, leading = self.library, self._leading_to(ops)
        frames, calls = [Frame(library.meta, self.graph)], {node for _, node in self.calls}
        for frame in frames:
            for node in library.live(frame.graph) if frame.parent else self.own:
                if node.op in ops:
                    yield frame, node
                for name in library.callees(frame.graph, node) if node in calls else ():
                    if name in leading and len(frames) < _MAX_FRAMES and frame.may_enter(name):
                        function = library.meta.functions[name]
                        frames.append(Frame(library.meta, function, frame, node, frame.depth + 1))

    @cached_property
    def _callers(self) -> Mapping[str, set[str]]:
        """Unlike `MetaGraph.callers`, this knows which variant of a function the device runs."""
        found: dict[str, set[str]] = {}
        for graph, node in self.calls:
            for name in self.library.callees(graph, node):
                found.setdefault(name, set()).add(graph.name)
        return found

    def _leading_to(self, ops: set[str]) -> set[str]:
        functions = map(self.library.meta.functions.__getitem__, self.paths)
        holders = (f.name for f in functions if any(n.op in ops for n in self.library.live(f)))
        return set(reachable(holders, lambda name: self._callers.get(name, ())))


def reach_from(library: Library, roots: Iterable[str]) -> Reach:
    """What running these top-level nodes can run."""
    top = library.meta.graph
    return Reach(library, top, top.upstream(roots))
