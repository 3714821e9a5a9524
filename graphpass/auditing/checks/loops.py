"""Structure: loops whose condition cannot come to an end."""

from collections.abc import Iterator
from dataclasses import dataclass

from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import rule
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.tensors import constant_values
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has, passed_input
from graphpass.schema.families import ENTER_OPS, MERGE_OPS, NEXT_ITERATION_OPS, WHILE_OPS

# The sign that the first operand's gain on the second needs, for the comparison to turn false.
_ENDS_BY = {"Less": 1, "LessEqual": 1, "Greater": -1, "GreaterEqual": -1}
_SIGNS = {"Add": 1, "AddV2": 1, "Sub": -1}


@rule("STR031", "warning", "Make the loop's body move what its condition tests.")
def endless_loop(subject: AuditedGraph) -> Iterator[Hit]:
    """A loop's condition tests only what stays the same, or a counter that moves away from its end.

    Once the loop starts, the request does not answer, and holds a thread of the server.
    """
    ops, functions = {"LoopCond", *WHILE_OPS}, subject.meta.functions
    for graph, node in subject.running.nodes if ops & subject.meta.ops else ():
        if node.op == "LoopCond" and node.inputs:
            is_endless = _Loop(graph, graph).stays(node.inputs[0])
        elif node.op in WHILE_OPS and functions.keys() >= {node.attr("cond"), node.attr("body")}:
            test = functions[node.attr("cond")]
            loop = _Loop(test, functions[node.attr("body")])
            is_endless = any(loop.stays(result.ref) for result in test.results[:1])
        else:
            continue
        if is_endless:
            yield at(graph, node, "nothing in this loop keeps moving its condition towards false")


@dataclass(frozen=True)
class _Loop:
    """In TF1, the condition and the body are parts of one graph."""

    test: Graph
    body: Graph

    def stays(self, ref: Ref) -> bool:
        """Whether the condition, once true, is so for ever."""

        def parts(one: Ref) -> tuple[Ref, ...]:
            node = _source(self.test, one)
            return node.inputs if node and node.op == "LogicalAnd" else ()

        tests = (_source(self.test, one) for one in reachable([ref], parts) if not parts(one))
        return all(node is not None and self._holds(node) for node in tests)

    def _holds(self, node: Node) -> bool:
        if node.op == "Const":
            return constant_values(node) == (True,)
        if not has(node.op, Trait.COMPARES) and node.op not in (*_ENDS_BY, "NotEqual"):
            return self._step(node) == 0
        steps = [self._step(_source(self.test, ref)) for ref in node.inputs]
        if len(steps) != 2 or steps[0] is None or steps[1] is None:
            return False
        gain = steps[0] - steps[1]
        return gain == 0 or gain * _ENDS_BY.get(node.op, 0) < 0

    def _step(self, node: Node | None) -> float | None:
        """By how much each iteration changes an operand of the condition, if by a constant."""
        if node is None:
            return None
        if node.op == "Const" or (node.op in ENTER_OPS and node.attr("is_constant")):
            return 0
        if node.name in self.test.args:
            slot = self.test.args.index(node.name)
            if slot >= min(len(self.body.args), len(self.body.results)):
                return None
            own, nexts = self.body.nodes[self.body.args[slot]], [self.body.results[slot].ref]
        else:
            nodes, own = self.body.nodes, node
            back = (ref for ref in node.inputs if node.op in MERGE_OPS and ref.node in nodes)
            nexts = [ref for ref in back if nodes[ref.node].op in NEXT_ITERATION_OPS]
        new = _source(self.body, nexts[0]) if len(nexts) == 1 else None
        if new is None or new is own:
            return None if new is None else 0
        operands = [_source(self.body, ref) for ref in new.inputs]
        if new.op != "Sub" and operands[1:] == [own]:
            operands.reverse()
        if len(operands) != 2 or operands[0] is not own or operands[1] is None:
            return None
        match constant_values(operands[1], 1):
            case (int(amount) | float(amount),) if new.op in _SIGNS:
                return _SIGNS[new.op] * amount
            case (_,) if new.op in ("Maximum", "Minimum"):
                # It moves once at most, so a loop that needs a second step never gets one.
                return 0
            case (1,) if new.op in ("Mul", "RealDiv", "FloorDiv"):
                return 0
        return None


def _source(graph: Graph, ref: Ref) -> Node | None:
    """The node behind copies, and behind the gates inside a TF1 loop."""

    def earlier(one: Ref) -> list[Ref]:
        node = graph.nodes.get(one.node)
        is_passing = node and node.op not in ENTER_OPS | MERGE_OPS
        passed = (
            passed_input(node, one.port, Trait.COPY | Trait.GATE) if node and is_passing else None
        )
        return [passed] if passed else []

    *_, first = reachable([ref], earlier)
    return graph.nodes.get(first.node)
