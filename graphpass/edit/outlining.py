"""Move nodes into a function of their own."""

import dataclasses
import re
from collections.abc import Iterable

from graphpass import ir
from graphpass.analysis.control_flow import inside_control_flow
from graphpass.edit.attributes import cluster_attrs
from graphpass.edit.context import PassContext, captured_constants, context_of
from graphpass.edit.inlining import ModelT
from graphpass.edit.models import graph_of
from graphpass.edit.views import Node
from graphpass.ir.edit import Builder, Names, identity, recolocated, rewired
from graphpass.ops.effects import is_removable
from graphpass.schema import dtypes
from graphpass.schema.families import PLACEHOLDER_OPS, TF1_CONTROL_FLOW_OPS


def outline(model: ModelT, nodes: Iterable[Node], name: str) -> ModelT:
    """The model with these nodes of one graph moved into a new function, and a call in their place.

    No path may leave the nodes and come back. The function gets a number if `name` is taken.
    """
    context, chosen = context_of(model), list(nodes)
    graphs = {graph_of(context, node) for node in chosen}
    if not graphs:
        return model
    if len(graphs) > 1 or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ValueError("outline takes nodes of one graph, and a name of letters, digits and _")
    (graph,) = graphs
    inside = {node.name for node in chosen}
    members = [node for node in graph.nodes.values() if node.name in inside]
    _require_movable(context, graph, members)
    others = [node for node in graph.nodes.values() if node.name not in inside]
    named = [
        n
        for n in members
        if not graph.name and (n.name in context.exported(graph) or not graph.consumers[n.name])
    ]
    read = (*(r for n in others for r in n.inputs), *(r.ref for r in graph.results))
    outputs = [
        *dict.fromkeys(
            r for r in (*read, *(r for n in named for r in n.outputs())) if r.node in inside
        )
    ]
    inputs = [*dict.fromkeys(r for node in members for r in node.inputs if r.node not in inside)]
    takes, gives = ([dtypes.base(graph.dtype(r)) for r in refs] for refs in (inputs, outputs))

    body = Builder(Names(inside))
    args = {ref: body.argument(ref.node, dtype) for ref, dtype in zip(inputs, takes, strict=True)}
    for node in members:
        moved = rewired(node, lambda r: args.get(r, r), lambda c: (c,) * (c in inside))
        body.nodes.append(recolocated(moved, lambda target: target if target in inside else None))
    effects = [node.name for node in members if not is_removable(node) or node.is_stateful]
    function = body.function(
        Names(context.meta.functions).fresh(name), zip(outputs, gives, strict=True), effects
    )

    call = ir.make_node(
        Names(graph.nodes).fresh(name),
        "StatefulPartitionedCall" if effects else "PartitionedCall",
        inputs,
        controls=dict.fromkeys(c for node in members for c in node.controls if c not in inside),
        f=function.name,
        Tin=takes,
        Tout=gives,
    )
    moved_to = {ref: ir.Ref(call.name, port) for port, ref in enumerate(outputs)}
    kept = [call]
    for node in named:
        refs = [moved_to[ref] for ref in node.outputs()]
        copy = identity(node.name, refs, node.output_dtypes()) if refs else None
        kept.append(copy or ir.make_node(node.name, "NoOp", controls=[call.name]))
    for node in others:
        new = rewired(
            node, lambda r: moved_to.get(r, r), lambda c: (call.name if c in inside else c,)
        )
        kept.append(recolocated(new, lambda target: None if target in inside else target))
    exits = (call.name if node in inside else node for node in graph.control_results.values())
    host = dataclasses.replace(
        graph.with_nodes(kept),
        results=tuple(r._replace(ref=moved_to.get(r.ref, r.ref)) for r in graph.results),
        control_results={node: node for node in exits},
    )
    if host.cyclic:
        raise ValueError("a path leaves the nodes to outline and comes back; add the nodes on it")
    return model.with_metagraph(context.meta, context.meta.with_graphs([host, function]))


def _require_movable(context: PassContext, graph: ir.Graph, members: list[ir.Node]) -> None:
    guarded = inside_control_flow(graph)
    given = {ref.node for ref in context.fed(graph)}.union(
        () if graph.name else captured_constants(context.meta)
    )
    for node in members:
        types = node.types.dtypes
        if node.op in PLACEHOLDER_OPS or node.name in given:
            cause = "is an input, or a loader needs it by name"
        elif node.op in TF1_CONTROL_FLOW_OPS or node.name in guarded or cluster_attrs(node):
            cause = "is part of a TF1 loop or branch, or of a cluster"
        elif node.spec is None:
            cause = "has an op that TensorFlow does not define"
        elif "shared_name" in node.spec.attr_kinds or any(map(dtypes.is_reference, types)):
            cause = "is a variable or a table, or takes a TF1 variable by reference"
        else:
            continue
        raise ValueError(f"{node.name} cannot move into a function, as it {cause}")
