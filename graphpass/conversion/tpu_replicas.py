"""The replicated TPU form: one cluster of N replicas, in a function behind a plain call."""

from graphpass.conversion.outline import Call, CallSite, argument_shape
from graphpass.conversion.replica_body import ReplicaBody, Tally
from graphpass.conversion.replicate import Replication
from graphpass.conversion.tpu_cluster import TpuFunction
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.ir import Ref
from graphpass.ir.edit import Builder
from graphpass.ir.tensors import make_constant
from graphpass.schema import dtypes

# XlaAllReduce takes no 64-bit types, so the host joins those.
ALL_REDUCE_DTYPES = frozenset({dtypes.FLOAT32, dtypes.INT32, dtypes.BOOL})


def call_on_tpu_replicas(metadata: ReplicateMetadata, at: CallSite) -> Call:
    graph, cut, replicas = at.placement.site.graph, at.cut, metadata.num_replicas

    def all_reduce(builder: Builder, partial: Ref, dtype: int, how: str) -> Ref:
        if dtype == dtypes.BOOL:
            number = builder.add("Cast", partial, SrcT=dtype, DstT=dtypes.INT32)
            joined = all_reduce(builder, number, dtypes.INT32, how)
            return builder.add("Cast", joined, SrcT=dtypes.INT32, DstT=dtype)
        name = builder.names.fresh(f"{builder.scope}replicas")
        builder.nodes.append(make_constant(name, dtypes.INT32, range(replicas), (1, replicas)))
        return builder.add(
            "XlaAllReduce", partial, Ref(name), T=dtype, reduce_op=how, mode="CrossReplica"
        )

    host = Replication(at, replicas)
    function = TpuFunction(at.name, cut.nodes, metadata.attrs())
    dealt = [*host.inputs, *host.tally]
    inside = [
        function.input(
            d.ref.node,
            d.dtype,
            shared=len(d.tensors) == 1,
            shape=argument_shape(at.placement, d.ref),
        )
        for d in dealt
    ]
    tally = Tally(*inside[len(host.inputs) :]) if host.tally else None
    nodes = Builder(function.builder.names)
    ReplicaBody(at.placement, nodes, tally, all_reduce).add(
        cut, dict(zip(cut.inputs, inside, strict=False))
    )
    body = function.finish(nodes.nodes, [(ref, graph.dtype(ref)) for ref in cut.outputs])
    call = at.builder.add(
        "StatefulPartitionedCall",
        *(tensor for d in dealt for tensor in d.tensors),
        controls=at.controls,
        Tin=[d.dtype for d in dealt for _ in d.tensors],
        Tout=[result.dtype for result in body.results],
        f=body.name,
    )
    outputs = [
        [Ref(call.node, index * replicas + replica) for replica in range(replicas)]
        for index in range(len(cut.outputs))
    ]
    return Call(host.results(outputs), call.node, [body])
