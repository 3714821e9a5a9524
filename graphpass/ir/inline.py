"""Replace calls by the bodies of their functions."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from graphpass.ir.edit import Names, identity, only, recolocated, rewired
from graphpass.ir.graph import Graph
from graphpass.ir.limits import MAX_CALL_DEPTH, MAX_INLINED_NODES
from graphpass.ir.marks import COMPILED_ATTR, as_compiled, must_compile
from graphpass.ir.metagraph import MetaGraph
from graphpass.ir.node import Node, Origin, Ref, make_node
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import printable
from graphpass.schema import dtypes
from graphpass.schema.families import READ_OPS, TF1_CONTROL_FLOW_OPS


class Inlined(NamedTuple):
    """`stacks` gives, for each node that came from a function, the calls' functions in order."""

    graph: Graph
    stacks: Mapping[str, tuple[str, ...]]


def inline_calls(
    meta: MetaGraph,
    graph: Graph,
    wanted: Callable[[Node], bool] = lambda call: True,
    keep: Collection[str] = (),
    *,
    mark_compiled: bool = False,
) -> Inlined:
    """Inline the `wanted` calls of `graph`, and every call inside them, where that is safe.

    A call named in `keep` leaves an Identity of that name, so that it can still be fetched.
    Inlined nodes are named `call/node` and record their origin. With `mark_compiled`, those that
    XLA would have compiled get `COMPILED_ATTR`.
    """
    return _Inliner(meta, graph, keep, mark_compiled).run(wanted)


class _Inliner:
    def __init__(self, meta: MetaGraph, graph: Graph, keep: Collection[str], marks: bool) -> None:
        self.meta, self.graph, self.keep, self.marks = meta, graph, keep, marks
        self.names = Names(graph.nodes if meta.calls_in(graph) else ())
        self.forward: dict[Ref, Ref] = {}
        self.joins: set[str] = set()
        self.effectful: list[str] = []
        self.sizes: dict[str, int | None] = {}
        self.effects: dict[str, bool] = {}

    def run(self, wanted: Callable[[Node], bool]) -> Inlined:
        if not self.meta.calls_in(self.graph):
            return Inlined(self.graph, {})
        pending: list[tuple[Node, tuple[str, ...]]]
        pending = [(node, ()) for node in reversed([*self.graph.nodes.values()])]
        nodes: list[Node] = []
        stacks = {}
        total = len(pending)
        while pending:
            node, stack = pending.pop()
            callee = self.meta.callee(node)
            size = self._size(callee, 0) if callee and (stack or wanted(node)) else None
            if callee is None or size is None or not _fits(node, callee):
                nodes.append(node)
                if stack:
                    stacks[node.name] = stack
                continue
            total += 0 if stack else size
            if total > MAX_INLINED_NODES:
                raise ModelError(
                    f"inlining {printable(callee.name)} would give more than "
                    f"{MAX_INLINED_NODES:,} nodes, which is the limit; export a smaller model"
                )
            inner = (*stack, callee.name)
            pending += [(new, inner) for new in reversed(self._expand(node, callee))]
        if not stacks and not self.joins:
            return Inlined(self.graph, {})
        return Inlined(self._connect(nodes), stacks)

    def _size(self, function: Graph, depth: int) -> int | None:
        """How many nodes a call becomes; None for a function that must stay one."""
        if depth > MAX_CALL_DEPTH:
            raise ModelError(
                f"calls of {printable(function.name)} nest more than {MAX_CALL_DEPTH} deep, "
                "which is the limit; export a flatter model"
            )
        if function.name not in self.sizes:
            self.sizes[function.name] = None
            if self._is_movable(function):
                callees = filter(None, map(self.meta.callee, self.meta.calls_in(function)))
                inner = sum(self._size(callee, depth + 1) or 0 for callee in callees)
                self.sizes[function.name] = len(function.nodes) + inner
        return self.sizes[function.name]

    def _is_movable(self, function: Graph) -> bool:
        if function.source is not None and function.source.signature.attr:
            return False  # Its nodes' attributes are filled in by each call.
        for node in function.nodes.values():
            if node.op in TF1_CONTROL_FLOW_OPS or (node.spec is None and not self.graph.name):
                return False
            # A resource with no shared name goes by its node, so each copy would be another one.
            shares = node.spec is not None and "shared_name" in node.spec.attr_kinds
            if shares and not node.attr("shared_name"):
                return False
        return function.name not in self.meta.with_callees(self.meta.called_in(function))

    def _has_effect(self, node: Node) -> bool:
        if not (callees := self.meta.callees(node)):
            return node.is_stateful and node.op not in READ_OPS
        for name in callees:
            if name not in self.effects:
                self.effects[name] = True
                if function := self.meta.functions.get(name):
                    body = (n for n in function.nodes.values() if n.name not in function.args)
                    self.effects[name] = any(map(self._has_effect, body))
        return any(self.effects[name] for name in callees)

    def _expand(self, call: Node, callee: Graph) -> list[Node]:
        """The nodes that stand for `call`; the last takes its name."""
        bound = dict(zip(callee.args, call.inputs, strict=True))
        body = [node for name, node in callee.nodes.items() if name not in bound]
        renamed = {node.name: self.names.fresh(f"{call.name}/{node.name}") for node in body}

        def data(ref: Ref) -> Ref:
            return bound.get(ref.node) or Ref(renamed[ref.node], ref.port, ref.spelling)

        def control(name: str) -> tuple[str]:
            return (bound[name].node if name in bound else renamed[name],)

        mark = call.attr(COMPILED_ATTR) if self.marks else None
        if self.marks and mark is None and (must_compile(call) or must_compile(callee)):
            mark = call.name
        nodes = []
        for node in body if mark is None else (as_compiled(node, mark) for node in body):
            waits = call.controls if renamed.keys().isdisjoint(node.predecessors()) else ()
            moved = node.moved(
                tuple(map(data, node.inputs)),
                (*[control(name)[0] for name in node.controls], *waits),
                name=renamed[node.name],
                device=node.device or call.device,
                origin=Origin(callee.name, node.name),
            )
            nodes.append(recolocated(moved, renamed.get))
        effects = [renamed[node.name] for node in body if self._has_effect(node)]
        results = [data(result.ref) for result in callee.results]
        if call.name in self.keep and results:
            types = [result.dtype for result in callee.results]
            return [
                *nodes,
                identity(call.name, results, types, controls=[*effects, *call.controls]),
            ]
        for port, (ref, result) in enumerate(zip(results, callee.results, strict=True)):
            # A function's own exits make its effects run; at the top level only a fetch does.
            waits = (*(() if self.graph.name else effects), *call.controls)
            if result.ref.node in bound or (effects and not self.graph.name):
                name = self.names.fresh(f"{call.name}/{result.name}")
                nodes.append(identity(name, [ref], [result.dtype], controls=waits))
                ref = Ref(name)
            self.forward[Ref(call.name, port)] = ref
        finished = [*effects, *(ref.node for ref in results), *call.controls]
        finished += (control(name)[0] for name in callee.control_results.values())
        if effects and self.graph.name:
            self.effectful.append(call.name)
        else:
            self.joins.add(call.name)
        return [*nodes, make_node(call.name, "NoOp", controls=dict.fromkeys(finished))]

    def _connect(self, nodes: list[Node]) -> Graph:
        def data(ref: Ref) -> Ref:
            while ref in self.forward:
                ref = self.forward[ref]
            return ref

        graph = self.graph.with_nodes(rewired(node, data) for node in nodes)
        results = tuple(result._replace(ref=data(result.ref)) for result in graph.results)
        exits = dict(graph.control_results)
        exits |= {name: name for name in self.effectful if name not in exits.values()}
        # The NoOp that stands for a finished call is only needed where something waits for it.
        idle = self.joins - set(self.keep)
        used = graph.upstream([*(graph.nodes.keys() - idle), *exits.values()])
        return replace(only(graph, used), results=results, control_results=exits)


def _fits(call: Node, callee: Graph) -> bool:
    """Whether the call passes and expects what the function declares."""
    takes = tuple(callee.nodes[name].attr("T") for name in callee.args)
    return (
        len(call.inputs) == len(takes)
        and call.input_dtypes() == takes
        and call.output_dtypes() == tuple(result.dtype for result in callee.results)
        and dtypes.UNKNOWN not in takes
    )
