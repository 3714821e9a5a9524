"""What all replicated forms share: deal the inputs out, run the replicas, join the results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphpass.conversion.batch_shares import BatchShares
from graphpass.conversion.combine import combine
from graphpass.conversion.outline import CallSite, result_shapes
from graphpass.conversion.replica_body import ExampleCounts, needs_example_counts, reductions_in
from graphpass.ir import Node, Ref
from graphpass.ir.edit import Builder, identity
from graphpass.schema import dtypes


class ReplicaInput(NamedTuple):
    """One input of a cluster: a tensor for each replica, or one for them all."""

    ref: Ref
    dtype: int
    tensors: Sequence[Ref]


class Joins(NamedTuple):
    """How replicas meet. Both take the builder, each replica's tensor and the dtype."""

    concatenate: Callable[[Builder, Sequence[Ref], int, int], Ref]
    """Also takes the axis."""
    reduce: Callable[[Builder, Sequence[Ref], int, str], Ref]
    """Also takes Add, Mul, Max or Min."""


def _concatenate(builder: Builder, parts: Sequence[Ref], dtype: int, axis: int) -> Ref:
    return builder.add("ConcatV2", *parts, builder.constant(axis), N=len(parts), T=dtype)


PLAIN_JOINS = Joins(_concatenate, lambda b, parts, dtype, how: combine(b, how, parts, dtype))


class Replication:
    """The host side of one replicated cluster."""

    def __init__(self, at: CallSite, replicas: int) -> None:
        self._at, self._replicas = at, replicas
        graph, splitting = at.placement.site.graph, at.placement.splitting
        self._shares = None
        if splitting is not None and replicas > 1:
            sources = [(s, graph.dtype(s.ref)) for s in splitting.sources_of(at.subgraph.inputs)]
            self._shares = BatchShares(at.builder.within("batch"), replicas, sources)
        self.inputs = [self._deal(ref, dtypes.base(graph.dtype(ref))) for ref in at.subgraph.inputs]
        self.example_counts: list[ReplicaInput] = []
        if self._shares is not None and needs_example_counts(at.placement, at.subgraph):
            # Only a reduction asks how many of a replica's examples are padding.
            real = [self._shares.each]
            if reductions_in(at.placement, at.subgraph):
                real = [self._shares.real(replica) for replica in range(replicas)]
            values = ([self._shares.total], [self._shares.each], real)
            names = (Ref(f"{field}_examples") for field in ExampleCounts._fields)
            self.example_counts = [
                ReplicaInput(n, dtypes.INT32, v) for n, v in zip(names, values, strict=True)
            ]

    def _deal(self, ref: Ref, dtype: int) -> ReplicaInput:
        tensor, rows = self._at.resolve(ref), self._at.placement.rows(ref)
        if self._shares is None or rows is None:
            return ReplicaInput(ref, dtype, [tensor])
        return ReplicaInput(ref, dtype, self._shares.deal(tensor, dtype, rows))

    def results(self, outputs: Sequence[Sequence[Ref]], joins: Joins = PLAIN_JOINS) -> list[Ref]:
        """The cluster's results, given for each of them every replica's tensor."""
        at = self._at
        builder, graph = at.builder.within("join"), at.placement.site.graph
        reductions = reductions_in(at.placement, at.subgraph)
        shapes = result_shapes(at.placement, at.subgraph.outputs)
        results, copies = list[Ref](), list[Node]()
        for ref, parts, shape in zip(at.subgraph.outputs, outputs, shapes, strict=True):
            dtype, result = graph.dtype(ref), parts[0]
            if self._shares is not None and (rows := at.placement.rows(ref)):
                joined = joins.concatenate(builder, parts, dtype, rows.axis)
                result = self._shares.collect(joined, dtype, rows)
            elif ref.node in at.placement.clustering.barriers:
                result = joins.reduce(builder, parts, dtype, reductions[ref.node].how)
            name = builder.names.fresh(f"{builder.scope}result")
            node = identity(name, [result], [dtype], _output_shapes=[shape])
            (copies if result == parts[0] else builder.nodes).append(node)
            results.append(Ref(name))
        # A result that is taken from one replica may have waited for rows that the others hold.
        taken = {node.name for node in copies}
        waits = tuple(ref.node for ref in results if ref.node not in taken)
        if len(copies) > 1 and len(waits) > 1:
            waits = (builder.add("NoOp", controls=waits).node,)
        builder.nodes.extend(replace(node, controls=waits) for node in copies)
        return results
