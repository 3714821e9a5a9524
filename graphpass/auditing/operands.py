"""The operands that XLA must know at compile time, and that it cannot.

What a tensor's value depends on is a bit mask: bit 0 for something that is never known when
compiling, and one further bit for each argument. Each function is summarised once.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphpass.analysis.op_support import constant_slots
from graphpass.auditing.audited_cluster import AuditedCluster
from graphpass.auditing.reach import Library
from graphpass.devices.clusters import OUTSIDE_ATTR
from graphpass.ir import ARG, Graph, Node, Ref
from graphpass.ir.walks import topological_order
from graphpass.ops import Trait, has
from graphpass.ops.calls import bound_inputs, is_invariant
from graphpass.schema.families import BRANCH_OPS, WHILE_OPS
from graphpass.schema.kernels import constant_inputs

_UNKNOWN = 1


class Operand(NamedTuple):
    graph: Graph
    node: Node
    name: str


@dataclass
class _Summary:
    results: list[int] = field(default_factory=list)
    needs: dict[Operand, int] = field(default_factory=dict)


@dataclass
class _Scan:
    """`is_unknown` tells the nodes whose results are never known when compiling."""

    library: Library
    is_unknown: Callable[[Node], bool]
    summaries: dict[str, _Summary] = field(default_factory=dict)

    def summarise(self, function: Graph) -> None:
        masks = {Ref(arg): 2 << index for index, arg in enumerate(function.args)}
        live = {node.name for node in self.library.live(function) if node.op != ARG}
        ordered = [function.nodes[name] for name in function.order if name in live]
        self.summaries[function.name] = _summary(self, function, ordered, masks)


def unknown_operands(program: AuditedCluster) -> list[Operand]:
    if not any(map(constant_inputs, {node.op for _, node in program.body})):
        return []
    scan = _Scan(program.library, _is_run_time_state)
    for function in _callees_first(program):
        scan.summarise(function)
    graph, members = program.graph, program.members
    entering = (ref for node in members.values() for ref in node.inputs if ref.node not in members)
    masks = {ref: _UNKNOWN for ref in entering if not _is_constant(graph, ref)}
    ordered = sorted(members.values(), key=lambda node: graph.position[node.name])
    return list(_summary(scan, graph, ordered, masks).needs)


def unknown_when_compiled(library: Library, functions: Collection[str]) -> list[Operand]:
    """Those of functions with `jit_compile=True`, where XLA knows the arguments' values."""
    scan = _Scan(library, _is_not_evaluated)
    for name in filter(set(functions).__contains__, library.meta.callees_first):
        scan.summarise(library.meta.functions[name])
    needs = (pair for summary in scan.summaries.values() for pair in summary.needs.items())
    return list(dict.fromkeys(operand for operand, mask in needs if mask & _UNKNOWN))


def _is_run_time_state(node: Node) -> bool:
    return has(node.op, Trait.READS_VARIABLE) or bool(node.spec and node.spec.stateful)


def _is_not_evaluated(node: Node) -> bool:
    """xla/hlo/builder/value_inference.cc takes what these give for unknown."""
    return has(node.op, Trait.CONTRACTION) or (has(node.op, Trait.RANDOM) and node.is_stateful)


def _is_constant(graph: Graph, ref: Ref) -> bool:
    """The runtime moves the host's constants into a cluster; all else arrives as a parameter."""
    return graph.nodes[graph.copied_from(ref).node].op == "Const"


def _callees_first(program: AuditedCluster) -> Iterator[Graph]:
    """The cluster's functions, each after those that it runs. Recursive ones are left out."""
    callers: dict[str, list[str]] = {}
    for graph, node in program.body:
        for name in () if OUTSIDE_ATTR in node.attrs else program.library.callees(graph, node):
            callers.setdefault(name, []).extend([graph.name] * (graph is not program.graph))
    return (program.library.meta.functions[name] for name in topological_order(callers)[0])


def _summary(
    scan: _Scan,
    graph: Graph,
    ordered: Iterable[Node],
    masks: dict[Ref, int],
) -> _Summary:
    found = _Summary()
    for node in ordered:
        inputs = [masks.get(ref, 0) for ref in node.inputs]
        count = len(node.output_dtypes())
        if OUTSIDE_ATTR in node.attrs:
            outputs = [_UNKNOWN] * count
        elif scan.library.callees(graph, node):
            outputs = _through_call(scan, graph, node, masks, found)
        else:
            for slot in constant_slots(node):
                if slot < len(inputs) and inputs[slot]:
                    found.needs[Operand(graph, node, node.types.input_names[slot])] = inputs[slot]
            is_known = has(node.op, Trait.IGNORES_VALUES) or node.op == "XlaSetBound"
            mask = 0 if is_known else _union(inputs) | scan.is_unknown(node)
            outputs = inputs if node.op == "IdentityN" else [mask] * count
        masks.update((Ref(node.name, port), mask) for port, mask in enumerate(outputs) if mask)
    found.results = [masks.get(result.ref, 0) for result in graph.results]
    return found


def _through_call(
    scan: _Scan,
    graph: Graph,
    node: Node,
    masks: dict[Ref, int],
    found: _Summary,
) -> list[int]:
    meta = scan.library.meta
    given = [masks.get(ref, 0) for ref in bound_inputs(meta, node) or ()]
    if node.op in WHILE_OPS:
        given = [m if is_invariant(meta, node, s) else m | _UNKNOWN for s, m in enumerate(given)]
    chooser = masks.get(node.inputs[0], 0) if node.op in BRANCH_OPS else 0
    outputs = [chooser] * len(node.output_dtypes())
    for name in scan.library.callees(graph, node):
        summary = scan.summaries.get(name, _Summary())
        for operand, mask in summary.needs.items():
            if outer := _bound(mask, given):
                found.needs[operand] = found.needs.get(operand, 0) | outer
        for port, mask in enumerate(summary.results[: len(outputs)]):
            outputs[port] |= _bound(mask, given)
    return given if node.op in WHILE_OPS else outputs


def _bound(mask: int, given: Sequence[int]) -> int:
    """A function's mask in its caller's terms."""
    found, mask = mask & _UNKNOWN, mask >> 1
    while mask:
        index = mask.bit_length() - 1
        found |= given[index] if index < len(given) else 0
        mask ^= 1 << index
    return found


def _union(masks: Iterable[int]) -> int:
    found = 0
    for mask in masks:
        found |= mask
    return found
