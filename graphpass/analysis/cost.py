"""Rough estimates of work and transfer: enough to rank clusters, not to predict time."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from graphpass.analysis.shapes import Shapes
from graphpass.ir import ARG, Graph, MetaGraph, Node, Ref
from graphpass.ops import Trait, describe, has
from graphpass.ops.cost_rule import NOMINAL_SIZE, elements
from graphpass.ops.stablehlo.axes import RULES
from graphpass.ops.stablehlo.follow import follow
from graphpass.ops.stablehlo.module import CALL_MODULE, CONTRACTIONS, module_of
from graphpass.schema import dtypes
from graphpass.schema.families import BRANCH_OPS, WHILE_OPS

_PRODUCTS = Trait.CONTRACTION | Trait.SUMS_PRODUCTS


class Costs:
    """Work in arithmetic operations. It remembers the functions it has weighed.

    With `only_guesses`, a node counts only if its cost is unknown.
    """

    def __init__(self, meta: MetaGraph, *, only_guesses: bool = False) -> None:
        self._meta, self._only_guesses = meta, only_guesses
        self._functions: dict[tuple[str, Shapes], int] = {}
        self._spreads: dict[tuple[str, Shapes], Counter[tuple[str, str]]] = {}
        self._contracting: dict[str, bool] = {}
        self._graphs: dict[Graph, set[str]] = {}

    def works(self, nodes: Iterable[Node], shapes: Shapes) -> dict[str, int]:
        """`work` by name. An elementwise op is weighed once for each result that it has."""
        found, known = {}, dict[tuple[str, int], int]()
        for node in nodes:
            key = node.op, id(shapes[Ref(node.name)])
            if (amount := known.get(key)) is None:
                amount = self.work(node, shapes)
                if has(node.op, Trait.ELEMENTWISE) and len(node.inputs) == 1:
                    known[key] = amount
            found[node.name] = amount
        return found

    def spread(self, nodes: Iterable[Node], shapes: Shapes) -> Counter[tuple[str, str]]:
        """The `work` of these nodes, by the function and the name of each node that does some."""
        found = Counter[tuple[str, str]]()
        for node in nodes:
            callees = [name for name in self._meta.callees(node) if name in self._meta.functions]
            if not callees:
                found[shapes.graph.name, node.name] += self.work(node, shapes)
            parts = [self._spread(name, shapes.inside(node.name, name)) for name in callees]
            for part in (
                [max(parts, key=Counter.total)] if parts and node.op in BRANCH_OPS else parts
            ):
                found.update({place: amount * repeats(node) for place, amount in part.items()})
        return +found

    def multiply_adds(self, node: Node, shapes: Shapes) -> int:
        """Those of a product, a convolution or a module of them. Any other node has none."""
        if node.op == CALL_MODULE and self.contracts(node):
            given = tuple(shapes[ref].shape for ref in node.inputs)
            with contextlib.suppress(LookupError, ValueError):
                return follow(module_of(node), given, only_products=True).work // 2
        return self.work(node, shapes) // 2 if has(node.op, _PRODUCTS) else 0

    def contracting(self, graph: Graph) -> set[str]:
        """The nodes of which `contracts` is true."""
        if graph not in self._graphs:
            products = graph.nodes_of(lambda op: op == CALL_MODULE or has(op, _PRODUCTS))
            nodes = (*products, *self._meta.calls_in(graph))
            self._graphs[graph] = {node.name for node in nodes if self.contracts(node)}
        return self._graphs[graph]

    def work(self, node: Node, shapes: Shapes) -> int:
        if callees := [name for name in self._meta.callees(node) if name in self._meta.functions]:
            parts = [self._function(name, shapes.inside(node.name, name)) for name in callees]
            return max(parts) if node.op in BRANCH_OPS else sum(parts) * repeats(node)
        is_unknown = bool(unknown_ops(node))
        if self._only_guesses and not is_unknown:
            return 0
        inputs, result = [shapes[ref] for ref in node.inputs], shapes[Ref(node.name)]
        try:
            return describe(node.op).cost(node, inputs, result) if inputs or is_unknown else 0
        except IndexError:  # The node lacks an operand, which `audit` reports.
            return 0

    def contracts(self, node: Node) -> bool:
        """Whether the node is, or runs, a matrix product or a convolution."""
        if node.op == CALL_MODULE:
            return not CONTRACTIONS.isdisjoint(module_of(node).ops)
        return has(node.op, _PRODUCTS) or any(map(self.holds_contraction, self._meta.callees(node)))

    def holds_contraction(self, function: str) -> bool:
        if function not in self._contracting:
            self._contracting[function] = False
            if graph := self._meta.functions.get(function):
                self._contracting[function] = bool(self.contracting(graph))
        return self._contracting[function]

    def _spread(self, name: str, shapes: Shapes) -> Counter[tuple[str, str]]:
        if (name, shapes) not in self._spreads:
            self._spreads[name, shapes] = Counter()
            self._spreads[name, shapes] = self.spread(shapes.graph.nodes.values(), shapes)
        return self._spreads[name, shapes]

    def _function(self, name: str, shapes: Shapes) -> int:
        if (name, shapes) not in self._functions:
            self._functions[name, shapes] = 0
            nodes = self._meta.functions[name].nodes.values()
            self._functions[name, shapes] = sum(self.work(node, shapes) for node in nodes)
        return self._functions[name, shapes]


def unknown_ops(node: Node) -> list[str]:
    """The node's op if the table does not list it; for a module, the kernels that it calls."""
    if node.op != CALL_MODULE:
        return [] if describe(node.op).names or node.op in (ARG, "NoOp") else [node.op]
    if (module := module_of(node)).problem:
        return [node.op]
    return [op for op in module.ops if op[0] == "@" and op not in (*RULES, "@shape_assertion")]


@lru_cache(maxsize=4096)
def only_copies(op: str) -> bool:
    """Whether the op does no more than hand a tensor on, at most under another shape."""
    return op == "NoOp" or has(op, Trait.COPY | Trait.RESHAPES)


def repeats(node: Node) -> int:
    """How often a node is taken to run its functions."""
    return NOMINAL_SIZE if node.op in WHILE_OPS else 1


def transfer_bytes(graph: Graph, shapes: Shapes, ref: Ref) -> int:
    """What it costs each request to pass a tensor; a variable's handle costs nothing."""
    dtype = graph.dtype(ref)
    return 0 if dtype == dtypes.RESOURCE else elements(shapes[ref]) * dtypes.size(dtype)
