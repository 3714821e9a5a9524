"""Assertions and numeric checks stay on the host, and still fire, without parting a cluster."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from graphpass.analysis.checks import is_check
from graphpass.analysis.cost import Costs, only_copies
from graphpass.analysis.sites import Site, named_nodes
from graphpass.ir import Graph, MetaGraph, Ref
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has, passed_input
from graphpass.schema import dtypes
from graphpass.schema.families import BRANCH_OPS, WHILE_OPS


def checks_of(meta: MetaGraph, site: Site, costs: Costs) -> tuple[list[str], list[str]]:
    """The checks that come before any product or convolution, and those that come behind one."""
    nodes = site.graph.nodes_of(lambda op: op in BRANCH_OPS or has(op, Trait.CHECKS))
    checks = [node.name for node in nodes if node.name in site.demands and is_check(meta, node)]
    if not checks:
        return [], []
    behind = site.graph.downstream(site.demands.keys() & costs.contracting(site.graph))
    return [name for name in checks if name not in behind], [n for n in checks if n in behind]


def checked_indices(site: Site, early: Collection[str]) -> Iterator[str]:
    """The integer and boolean nodes between a request and its `early` checks."""
    graph = site.graph
    before = graph.upstream(early)

    def onward(name: str) -> Iterator[str]:
        users = (graph.nodes[user] for user in graph.consumers[name] if user in before)
        for node in users:
            is_exact = dtypes.FLOATS.isdisjoint(node.output_dtypes())
            if is_exact and node.inputs and not has(node.op, Trait.SHAPE_ONLY):
                yield node.name

    return reachable((ref.node for ref in site.fed if ref.node in before), onward)


def with_checks_deferred(
    meta: MetaGraph, site: Site, late: Collection[str], host: Collection[str]
) -> Site:
    """Where a device's node waited for a `late` check, whatever leaves the device behind it does.

    So no answer is given, and nothing on the host runs, that the check would have prevented.
    """
    if not late:
        return site
    graph, nodes = site.graph, dict(site.graph.nodes)
    gates = _gates(graph, late)
    passable = _passable(meta, site, host) - gates.keys()
    # The gates that a passable node no longer waits for, and some that any other is known to.
    owed: dict[str, frozenset[str]] = {}
    covered: dict[str, frozenset[str]] = {}
    for name in graph.in_order(graph.downstream(late)):
        node = nodes[name]
        due = {gate for other in node.predecessors() for gate in owed.get(other, ())}
        if name in passable:
            due.update(filter(gates.__contains__, node.controls))
            inputs = []
            for ref in node.inputs:
                while signal := gates.get(ref.node):
                    due.add(ref.node)
                    ref = signal
                inputs.append(ref)
            nodes[name] = node.moved(tuple(inputs), tuple(c for c in node.controls if c not in due))
        due -= {earlier for gate in due for earlier in covered.get(gate, ())}
        if name in passable:
            owed[name] = frozenset(due)
        elif due:
            covered[name] = frozenset(due)
            nodes[name] = node.moved(node.inputs, (*node.controls, *sorted(due - {*node.controls})))
        elif name in gates and node.inputs:
            covered[name] = covered.get(node.inputs[0].node, frozenset())
    return replace(site, graph=replace(graph, nodes=nodes))


def _passable(meta: MetaGraph, site: Site, host: Collection[str]) -> set[str]:
    """A loop waits as it did, since the check may be what makes it end."""
    nodes, fixed = site.graph.nodes, {*host, *site.graph.exits(), *(r.node for r in site.fetched)}
    fixed |= set() if site.graph.name else named_nodes(meta, ())
    return {
        name
        for name in site.demands.keys() - fixed
        if not any(n.op in WHILE_OPS for n in (nodes[name], *meta.nodes_under([nodes[name]])))
    }


def _gates(graph: Graph, checks: Collection[str]) -> dict[str, Ref | None]:
    """The nodes through which the checks are awaited, each with the tensor that it hands on."""
    nodes = graph.nodes

    def only_signals(name: str) -> bool:
        users = map(nodes.__getitem__, graph.consumers[name])
        is_read = any(ref.node == name for user in users for ref in user.inputs)
        return only_copies(nodes[name].op) and bool(nodes[name].inputs) and not is_read

    gates = {check: passed_input(nodes[check], 0, Trait.TAP) for check in checks}
    # An assertion inside a branch is awaited through a copy of the branch's result.
    copies = (user for check in checks if not gates[check] for user in graph.consumers[check])
    return dict.fromkeys(filter(only_signals, copies)) | gates
