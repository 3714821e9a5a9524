"""Emulate a TPU cluster's replicas: one copy of its nodes each, joined by plain ops."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphpass.conversion.combine import combine
from graphpass.devices.clusters import cluster_of
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.edit import Builder, Names, identity, recolocated, rewired
from graphpass.ir.inline import inline_calls
from graphpass.ir.marks import COMPILED_ATTR, as_compiled
from graphpass.ir.tensors import constant_values
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import printable
from graphpass.ops import Trait, has, passed_input
from graphpass.schema import dtypes

MAX_UNROLLED_NODES = 2_000_000
CROSS_REPLICA_OPS = frozenset(
    {
        *("CrossReplicaSum", "XlaAllReduce", "XlaReduceScatter", "AllToAll"),
        *("CollectivePermute", "XlaReplicaId", "CollectiveReduceV2"),
    }
)


def unroll_replicas(meta: MetaGraph, graph: Graph, cluster: str) -> Graph:
    """`graph` with one copy of the cluster for each replica; the first keeps the names.

    Afterwards each TPUReplicatedOutput has one input for each replica.
    """

    def hides_collective(node: Node) -> bool:
        return any(inner.op in CROSS_REPLICA_OPS for inner in meta.nodes_under([node]))

    calls = {
        n.name for n in graph.nodes.values() if cluster_of(n) == cluster and hides_collective(n)
    }
    graph, stacks = inline_calls(meta, graph, lambda node: node.name in calls, calls)
    members = {
        name: node
        for name, node in graph.nodes.items()
        if cluster_of(node) == cluster or name in stacks
    }
    count = next(n for n in members.values() if n.op == "TPUReplicateMetadata").attr("num_replicas")
    if not isinstance(count, int) or not 0 < count * len(members) <= MAX_UNROLLED_NODES:
        raise NotApplicableError(
            f"cluster {printable(cluster)} has {count} replicas of {len(members):,} nodes; "
            f"emulation needs at least one replica, and at most {MAX_UNROLLED_NODES:,} nodes"
        )
    for node in members.values():
        if hides_collective(node):
            raise _refusal(node, "holds a cross-replica op inside a loop or a branch")
        if count > 1 and has(node.op, Trait.WRITES_VARIABLE):
            raise _refusal(node, "writes a variable from several replicas, as training does")

    names = Names(graph.nodes)
    # Constants are shared, so that the weights are not written once for each replica.
    shared = {n for n, node in members.items() if node.op in ("Const", "TPUReplicateMetadata")}
    copies = [
        {n: n if not i or n in shared else names.fresh(f"replica_{i}/{n}") for n in members}
        for i in range(count)
    ]

    def in_replica(ref: Ref, replica: int) -> Ref:
        producer = graph.nodes[ref.node]
        if producer.op != "TPUReplicatedInput":
            return ref._replace(node=copies[replica].get(ref.node, ref.node))
        if len(producer.inputs) != count and not producer.attr("is_packed"):
            raise _refusal(producer, f"has {len(producer.inputs)} inputs for {count} replicas")
        return producer.inputs[replica] if replica and not producer.attr("is_packed") else ref

    def everywhere(name: str) -> list[str]:
        return [copy.get(name, name) for copy in copies]

    def copied(node: Node, replica: int) -> Node:
        rename = copies[replica]
        node = rewired(node, lambda r: in_replica(r, replica), lambda n: [rename.get(n, n)])
        if replica and COMPILED_ATTR in node.attrs:
            # On one CPU the replicas' copies of a variable are one, which XLA cannot take twice.
            node = as_compiled(node, f"replica_{replica}/{node.attr(COMPILED_ATTR)}")
        return recolocated(replace(node, name=rename[node.name]), lambda n: rename.get(n, n))

    builder = Builder(names)
    nodes: list[Node] = []
    for name, node in graph.nodes.items():
        if name in members:
            versions = [copied(node, i) for i in range(1 if name in shared else count)]
            if node.op in CROSS_REPLICA_OPS:
                refs = _emulate(graph, node, [v.inputs for v in versions], builder.within(name))
                versions = [
                    identity(version.name, [ref], node.output_dtypes(), controls=version.controls)
                    for version, ref in zip(versions, refs, strict=True)
                ]
            nodes += versions
        elif node.op == "TPUReplicatedOutput" and any(ref.node in members for ref in node.inputs):
            if node.attr("num_replicas") != count:
                raise _refusal(
                    node, f"has {node.attr('num_replicas')} outputs for {count} replicas"
                )
            inputs = tuple(in_replica(node.inputs[0], i) for i in range(count))
            nodes.append(replace(node, inputs=inputs))
        else:
            nodes.append(rewired(node, lambda ref: ref, everywhere))
    return graph.with_nodes([*nodes, *builder.nodes])


def _emulate(
    graph: Graph, node: Node, inputs: Sequence[tuple[Ref, ...]], builder: Builder
) -> list[Ref]:
    """Each replica's result of a cross-replica op, given each replica's inputs."""
    count = len(inputs)
    if node.op == "XlaReplicaId":
        return [builder.constant(replica) for replica in range(count)]
    values, dtype = [refs[0] for refs in inputs], node.attr("T")
    if node.op == "CollectivePermute":
        pairs = _rows(graph, node, 1)
        senders = {pair[-1]: pair[0] for pair in pairs}
        if any(len(p) != 2 or not 0 <= min(p) <= max(p) < count for p in pairs) or (
            len(set(senders.values())) != len(pairs)
        ):
            raise _refusal(node, f"has pairs that are no permutation of {count} replicas")
        return [
            values[senders[i]] if i in senders else builder.add("ZerosLike", values[i], T=dtype)
            for i in range(count)
        ]
    # Under XLA a CollectiveReduceV2 spans all replicas, and so does an empty assignment.
    groups = (node.op != "CollectiveReduceV2" and _rows(graph, node, 1)) or [tuple(range(count))]
    if sorted(replica for group in groups for replica in group) != list(range(count)):
        raise _refusal(node, f"has groups that do not list each of {count} replicas once")
    results: dict[int, Ref] = {}
    for group in groups:
        parts = _GROUP_OPS[node.op](graph, node, [values[replica] for replica in group], builder)
        results.update(zip(group, parts, strict=True))
    return [results[replica] for replica in range(count)]


def _all_reduce(graph: Graph, node: Node, values: list[Ref], builder: Builder) -> list[Ref]:
    dtype = node.attr("T")
    how = node.attr("reduce_op") or node.attr("merge_op") or "Add"
    total = combine(builder, "Add" if how == "Mean" else how, values, dtype)
    if how == "Mean" or node.attr("final_op") == "Div":
        total = builder.add("Div", total, builder.constant(len(values), dtype), T=dtype)
    return [total] * len(values)


def _reduce_scatter(graph: Graph, node: Node, values: list[Ref], builder: Builder) -> list[Ref]:
    total = _all_reduce(graph, node, values, builder)[0]
    axis = builder.constant(_rows(graph, node, 2)[0][0])
    parts = builder.add("Split", axis, total, num_split=len(values), T=node.attr("T"))
    return [Ref(parts.node, position) for position in range(len(values))]


def _all_to_all(graph: Graph, node: Node, values: list[Ref], builder: Builder) -> list[Ref]:
    size, dtype = len(values), node.attr("T")
    if node.attr("split_count") != size:
        raise _refusal(node, f"splits {node.attr('split_count')} ways in a group of {size}")
    if size == 1:
        return values
    across, along = (builder.constant(node.attr(f"{a}_dimension")) for a in ("split", "concat"))
    splits = [builder.add("Split", across, value, num_split=size, T=dtype) for value in values]
    return [
        builder.add("ConcatV2", *(Ref(s.node, position) for s in splits), along, N=size, T=dtype)
        for position in range(size)
    ]


_GROUP_OPS: dict[str, Callable[[Graph, Node, list[Ref], Builder], list[Ref]]] = {
    "CrossReplicaSum": _all_reduce,
    "XlaAllReduce": _all_reduce,
    "CollectiveReduceV2": _all_reduce,
    "XlaReduceScatter": _reduce_scatter,
    "AllToAll": _all_to_all,
}


def _rows(graph: Graph, node: Node, slot: int) -> list[tuple[int, ...]]:
    """The rows of a constant integer operand."""
    source = graph.nodes[node.inputs[slot].node]
    port = node.inputs[slot].port
    while ref := passed_input(source, port):
        source, port = graph.nodes[ref.node], ref.port
    values = constant_values(source, MAX_UNROLLED_NODES)
    if values is None or source.attr("dtype") not in dtypes.INTEGERS:
        raise _refusal(
            node, f"takes its {node.types.input_names[slot]} from what is not a constant"
        )
    dims = source.attr("value").tensor_shape.dim
    width = max(dims[-1].size if dims else 1, 1)
    return [values[start : start + width] for start in range(0, len(values), width)]


def _refusal(node: Node, cause: str) -> NotApplicableError:
    return NotApplicableError(f"node {printable(node.name)} ({printable(node.op)}) {cause}")
