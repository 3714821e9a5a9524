"""Which operands hold what a caller sent, so that a bad value in it can make their op fail."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.marks import COMPILED_ATTR, OWN_INDICES_ATTR, must_compile
from graphpass.ops import Trait, has
from graphpass.ops.calls import bound_inputs
from graphpass.schema.families import WHILE_OPS


@dataclass
class RequestValues:
    """Follows values through functions. A size and the place of a maximum are the model's own.

    `slot_of` gives the operand for which an op may fail.
    """

    meta: MetaGraph
    slot_of: Callable[[Node], int | None]
    _known: dict[tuple[str, frozenset[int]], set[Ref]] = field(default_factory=dict)

    def spread(self, graph: Graph, sent: Iterable[Ref]) -> set[Ref]:
        """`sent`, and the tensors that are computed from their values."""
        found = set(sent)
        for node in map(graph.nodes.__getitem__, graph.order):
            if found.isdisjoint(node.inputs) or has(node.op, Trait.SHAPE_ONLY | Trait.RANKS):
                continue
            if bodies := self._bodies(node, found):
                found.update(
                    Ref(node.name, port)
                    for body, inner in bodies
                    for port, result in enumerate(body.results)
                    if result.ref in inner and body.name != node.attr("cond")
                )
            else:
                found.update(node.outputs())
        return found

    def failing(self, node: Node, sent: Collection[Ref]) -> list[tuple[str, Node]]:
        """The node, or those that it runs, that may fail for what is `sent`, by function.

        What XLA had to compile never failed.
        """
        if COMPILED_ATTR in node.attrs or OWN_INDICES_ATTR in node.attrs or must_compile(node):
            return []
        if (slot := self.slot_of(node)) is not None:
            return [("", node)] if node.inputs[slot:] and node.inputs[slot] in sent else []
        return [
            (function or body.name, failing)
            for body, inner in self._bodies(node, sent)
            if not must_compile(body)
            for one in body.nodes.values()
            for function, failing in self.failing(one, inner)
        ]

    def _bodies(self, node: Node, sent: Collection[Ref]) -> list[tuple[Graph, set[Ref]]]:
        names = [name for name in self.meta.callees(node) if name in self.meta.functions]
        if not names:
            return []
        bound = bound_inputs(self.meta, node) or ()
        slots = frozenset(slot for slot, ref in enumerate(bound) if ref in sent)
        while node.op in WHILE_OPS and (body := self.meta.functions.get(node.attr("body"))):
            inner = self._inside(body, slots)
            carried = {slot for slot, result in enumerate(body.results) if result.ref in inner}
            if carried <= slots:
                break
            slots |= carried
        functions = map(self.meta.functions.__getitem__, names)
        return [(one, self._inside(one, slots)) for one in functions] if slots else []

    def _inside(self, function: Graph, slots: frozenset[int]) -> set[Ref]:
        if (key := (function.name, slots)) not in self._known:
            # A function that calls itself finds this.
            self._known[key] = set()
            args = (Ref(arg) for slot, arg in enumerate(function.args) if slot in slots)
            self._known[key] = self.spread(function, args)
        return self._known[key]
