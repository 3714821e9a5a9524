"""The serving form: one replica, sent to whichever core is free by TPUPartitionedCall."""

from graphpass.conversion.outline import Call, CallSite, argument_shape, moved_nodes, result_shapes
from graphpass.conversion.tpu_cluster import TpuFunction
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.ir import Ref
from graphpass.schema import dtypes


def call_on_tpu(metadata: ReplicateMetadata, at: CallSite) -> Call:
    graph, cut = at.placement.site.graph, at.cut
    takes = [dtypes.base(graph.dtype(ref)) for ref in cut.inputs]
    gives = [graph.dtype(ref) for ref in cut.outputs]
    function = TpuFunction(at.name, cut.nodes, metadata.attrs(serving=True))
    outside = {
        ref: function.input(ref.node, dtype, shape=argument_shape(at.placement, ref))
        for ref, dtype in zip(cut.inputs, takes, strict=True)
    }
    body = function.finish(
        moved_nodes(at.placement, cut, outside), list(zip(cut.outputs, gives, strict=True))
    )
    call = at.builder.add(
        "TPUPartitionedCall",
        *map(at.resolve, cut.inputs),
        at.builder.add("TPUOrdinalSelector"),
        controls=at.controls,
        Tin=takes,
        Tout=gives,
        f=body.name,
        _output_shapes=result_shapes(at.placement, cut.outputs),
    )
    return Call([Ref(call.node, port) for port in range(len(gives))], call.node, [body])
