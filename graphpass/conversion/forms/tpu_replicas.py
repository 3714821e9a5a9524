"""The replicated TPU form: one cluster of N replicas, in a function behind a plain call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graphpass.conversion.mirrored_weights import MirroredWeights
from graphpass.conversion.outline import Call, CallSite, argument_shape
from graphpass.conversion.replica_body import AllReduce, ExampleCounts, ReplicaBody
from graphpass.conversion.replicate import ReplicaInput, Replication
from graphpass.conversion.tpu_cluster import TpuFunction
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.ir import Graph, Ref
from graphpass.ir.attrs import encode_attr
from graphpass.ir.edit import Builder
from graphpass.ir.marks import LOWER_TO_SWITCH, NOINLINE, UNOPTIMISED
from graphpass.ir.tensors import make_constant
from graphpass.planning.weights import known_shape, weights_of
from graphpass.schema import dtypes

# XlaAllReduce takes no 64-bit types, so the host joins those.
ALL_REDUCE_DTYPES = frozenset({dtypes.FLOAT32, dtypes.INT32, dtypes.BOOL})
# Every generation has at least this many devices on a host.
_SMALLEST_HOST = 4


def resident_devices(metadata: ReplicateMetadata) -> tuple[str, ...]:
    """The device of each replica, if its variables can stay there; otherwise none.

    A function can name only the devices of its own host, and a replica of several cores would need
    a variable for each shard.
    """
    assignment = metadata.decoded_assignment()
    if assignment is None:
        numbers = range(metadata.num_replicas if metadata.num_replicas <= _SMALLEST_HOST else 0)
        return tuple(f"/device:TPU:{number}" for number in numbers)
    host, *others = assignment.topology.hosts
    if others or assignment.cores_per_replica > 1:
        return ()
    return tuple(f"/device:TPU:{host.index(core)}" for (core,) in assignment.cores)


@dataclass
class TpuReplicaCaller:
    """Builds the calls of every cluster of one model. The fields are as in `HostCaller`."""

    metadata: ReplicateMetadata
    key: str
    narrowed: Mapping[str, Sequence[Ref]]
    mirrors: list[MirroredWeights]

    def __call__(self, at: CallSite) -> Call:
        graph, subgraph, replicas = at.placement.site.graph, at.subgraph, self.metadata.num_replicas
        host = Replication(at, replicas)
        function = TpuFunction(at.name, subgraph.nodes, self.metadata.attrs())
        narrowed, devices = set(self.narrowed.get(at.name, ())), resident_devices(self.metadata)
        # The runtime cannot ask a core for the shape of a variable, so that must be known.
        sized = [weight.ref for weight in weights_of(at.placement, subgraph)] if devices else []
        variables = [ref for ref in sized if graph.dtype(ref) == dtypes.RESOURCE]
        mirrors = MirroredWeights(at.placement, at.name, self.key, variables, devices, narrowed)
        waits, functions = list(at.controls), list[Graph]()
        if variables:
            ready, functions = mirrors.ensure(at.builder.within("weights"), at.controls)
            waits.append(ready)
            self.mirrors.append(mirrors)

        dealt = [d for d in (*host.inputs, *host.example_counts) if d.ref not in mirrors.index]
        inside = {d.ref: _input(function, at, d, d.ref in narrowed) for d in dealt}
        for ref in variables:
            cores = (function.builder.within("weights", device) for device in devices)
            inside[ref] = function.mirrored_input([mirrors.read(core, ref) for core in cores])
        example_counts = (
            ExampleCounts(*(inside[d.ref] for d in host.example_counts))
            if host.example_counts
            else None
        )
        nodes = Builder(function.builder.names)
        ReplicaBody(at.placement, nodes, example_counts, _all_reducer(replicas)).add(
            subgraph, inside
        )
        # Grappler gets this function before the TPU passes do, and would take the cluster apart:
        # by inlining it, lowering its loops, or replacing nodes with ones that lack its mark.
        whole = [node.without_attrs(LOWER_TO_SWITCH) for node in nodes.nodes]
        body = function.finish(whole, [(ref, graph.dtype(ref)) for ref in subgraph.outputs])
        body = replace(
            body,
            attrs=dict.fromkeys((NOINLINE, UNOPTIMISED), encode_attr(True)),
            control_results={f"keep_{result.name}": result.ref.node for result in body.results},
        )
        call = at.builder.add(
            "StatefulPartitionedCall",
            *(tensor for d in dealt for tensor in d.tensors),
            controls=waits,
            Tin=[d.dtype for d in dealt for _ in d.tensors],
            Tout=[result.dtype for result in body.results],
            f=body.name,
        )
        # It would also drop results that nothing reads, without which those passes crash.
        types = [result.dtype for result in body.results]
        results = (Ref(call.node, port) for port in range(len(types)))
        read = at.builder.add(
            "IdentityN", *results, name="results", T=types, _grappler_do_not_remove=True
        )
        outputs = [
            [Ref(read.node, index * replicas + replica) for replica in range(replicas)]
            for index in range(len(subgraph.outputs))
        ]
        return Call(host.results(outputs), call.node, [body, *functions])


def _input(function: TpuFunction, at: CallSite, dealt: ReplicaInput, is_narrowed: bool) -> Ref:
    ref, placement = dealt.ref, at.placement
    if dealt.dtype != dtypes.RESOURCE:
        shape = argument_shape(placement, ref)
        return function.input(ref.node, dealt.dtype, shared=len(dealt.tensors) == 1, shape=shape)
    held = dtypes.BFLOAT16 if is_narrowed else placement.site.variables[ref.node]
    return function.variable_input(ref.node, held, known_shape(placement, ref))


def _all_reducer(replicas: int) -> AllReduce:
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

    return all_reduce
