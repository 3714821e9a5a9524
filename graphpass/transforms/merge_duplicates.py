"""The `merge-duplicates` pass."""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import replace

from graphpass.analysis.variables import read_only_variables
from graphpass.edit.context import PassContext
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.edit import recolocated, rewired
from graphpass.messages.wording import counted
from graphpass.ops.effects import is_pure, is_removable
from graphpass.transforms.outcome import Outcome


def merge_duplicates(context: PassContext) -> Outcome:
    """Keep one of each set of equal constants, and of nodes that compute the same from the same.

    Anything stateful, random or fed stays, and so does each node that a caller names.
    """
    meta = context.meta
    steady = read_only_variables(meta, meta.graph.upstream([*context.served, *meta.init_nodes]))
    graphs = [_merged(context, graph, steady) for graph in meta.graphs()]
    count = sum(len(g.nodes) for g in meta.graphs()) - sum(len(g.nodes) for g in graphs)
    summary = f"merged {counted(count, 'node')}" if count else "no two nodes are alike"
    return Outcome(context.with_graphs(graphs), summary)


def _merged(context: PassContext, graph: Graph, steady: set[str]) -> Graph:
    fed, named = {ref.node for ref in context.fed(graph)}, context.exported(graph)
    first: dict[Hashable, str] = {}
    same: dict[str, str] = {}
    digests: dict[int, bytes] = {}

    def data(ref: Ref) -> Ref:
        return ref._replace(node=same[ref.node]) if ref.node in same else ref

    for node in map(graph.nodes.__getitem__, graph.order):
        # Saving reads a variable at another time than a request does.
        is_served = not graph.name and node.name in context.served
        is_read = is_served and node.op == "ReadVariableOp" and node.inputs[0].node in steady
        is_plain = (is_pure(node.op) or node.op in ("Const", "NoOp")) and is_removable(node)
        if node.name in fed or not ((is_plain or is_read) and context.covers(graph, node)):
            continue
        if not graph.name and not graph.consumers[node.name]:
            continue
        if id(node.attrs) not in digests:
            digests[id(node.attrs)] = _digest(node)
        waits = frozenset(same.get(name, name) for name in node.controls)
        key = node.op, node.device, digests[id(node.attrs)], waits, is_served
        kept = first.setdefault((key, *map(data, node.inputs)), node.name)
        if kept != node.name and node.name not in named:
            same[node.name] = kept
    if not same:
        return graph
    nodes = (_redirected(node, same) for node in graph.nodes.values() if node.name not in same)
    results = tuple(result._replace(ref=data(result.ref)) for result in graph.results)
    return replace(graph.with_nodes(nodes), results=results)


def _redirected(node: Node, same: Mapping[str, str]) -> Node:
    def name_of(name: str) -> str:
        return same.get(name, name)

    moved = rewired(node, lambda r: r._replace(node=name_of(r.node)), lambda c: (name_of(c),))
    return recolocated(moved, name_of)


def _digest(node: Node) -> bytes:
    digest = hashlib.sha256()
    for key in sorted(node.attrs.keys() - {"_output_shapes"}):
        content = node.attrs[key].SerializeToString(deterministic=True)
        digest.update(repr((key, len(content))).encode())
        digest.update(content)
    return digest.digest()
