"""A TPU cluster of several replicas as the plain ops that it stands for."""

from collections.abc import Iterator, Sequence
from functools import reduce

from graphpass.devices.clusters import TpuCluster
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ir.edit import Builder, Names, identity
from graphpass.ir.tensors import constant_values
from graphpass.ops import Trait, has
from graphpass.proof.trace import UndecidedError

JOINS = {"Add": "AddV2", "Mul": "Mul", "Max": "Maximum", "Min": "Minimum"}
_MOST_NODES = 2_000_000


def joined(builder: Builder, how: str, values: Sequence[Ref], dtype: int) -> Ref:
    return reduce(lambda a, b: builder.add(JOINS[how], a, b, T=dtype), values)


def with_each_replica(meta: MetaGraph, graph: Graph, cluster: TpuCluster) -> Graph:
    """A replicated output then hands on one tensor for each replica."""
    count, nodes, builder = cluster.replicas, graph.nodes, Builder(Names(graph.nodes))
    own = {n for n in cluster.members if nodes[n].op not in ("Const", "TPUReplicateMetadata")}
    if not 0 < count * len(cluster.members) <= _MOST_NODES:
        raise UndecidedError("a cluster has no replica, or too many")
    names = {n: [n, *(builder.names.fresh(f"{i}/{n}") for i in range(1, count))] for n in own}

    def held(ref: Ref, replica: int) -> Ref:
        if (node := nodes[ref.node]).op != "TPUReplicatedInput":
            return Ref(names[ref.node][replica], ref.port) if ref.node in own else ref
        if len(node.inputs) != (1 if node.attr("is_packed") else count):
            raise UndecidedError("an input of a cluster has not one tensor for each replica")
        return node.inputs[replica] if replica and len(node.inputs) > 1 else ref

    def copies(node: Node) -> Iterator[Node]:
        total = None
        if _sums_over_all(graph, node, count):
            parts = [held(node.inputs[0], replica) for replica in range(count)]
            total = joined(builder, node.attr("reduce_op", "Add"), parts, node.attr("T"))
        elif any(map(_meets_others, (node, *meta.nodes_under([node])))):
            raise UndecidedError("the replicas of a cluster meet in a way that has no rule")
        for at, name in enumerate(names[node.name]):
            waits = tuple(names[c][at] if c in own else c for c in node.controls)
            copy = node.moved(tuple(held(ref, at) for ref in node.inputs), waits, name=name)
            yield identity(name, [total], [node.attr("T")], controls=waits) if total else copy

    def outside(node: Node) -> Node:
        inputs = node.inputs
        if node.op == "TPUReplicatedOutput" and inputs[0].node in own:
            if node.attr("num_replicas") != count:
                raise UndecidedError("an output of a cluster has not one tensor for each replica")
            inputs = tuple(held(inputs[0], replica) for replica in range(count))
        return node.moved(inputs, tuple(n for c in node.controls for n in names.get(c, [c])))

    plain = [
        new for n, one in nodes.items() for new in (copies(one) if n in own else [outside(one)])
    ]
    return graph.with_nodes([*plain, *builder.nodes])


def _sums_over_all(graph: Graph, node: Node, count: int) -> bool:
    if node.op not in ("XlaAllReduce", "CrossReplicaSum"):
        return False
    group = graph.nodes[graph.copied_from(node.inputs[1]).node]
    return (
        constant_values(group, count) == tuple(range(count))
        and [dim.size for dim in group.attr("value").tensor_shape.dim] == [1, count]
        and node.attr("reduce_op", "Add") in JOINS
        and node.attr("mode", "CrossReplica") == "CrossReplica"
    )


def _meets_others(node: Node) -> bool:
    is_own = has(node.op, Trait.OWN_CLUSTER) and not has(node.op, Trait.TPU_COPY)
    return is_own or node.op.startswith(("Collective", "AllToAll"))
