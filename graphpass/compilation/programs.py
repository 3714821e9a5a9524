"""Taking one launch of a cluster through TensorFlow's bridge and lowering, and the TPU compiler."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from graphpass.compilation import diagnosis
from graphpass.compilation.launches import Launch
from graphpass.compilation.result import Program
from graphpass.compilation.target import placement
from graphpass.devices.clusters import TpuCluster, cluster_nodes, partitioned_calls
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.devices.topology import Topology
from graphpass.ir import MetaGraph, Node, make_node
from graphpass.ir.tensors import constant_tensor, tensor_shape
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import in_binary_units
from graphpass.runtime import Cause, ChildError, ChildLostError
from graphpass.runtime.compilers import Argument, lower_to_xla, run_bridge
from graphpass.runtime.tpu import TpuCompiler
from graphpass.schema import dtypes
from graphpass.verification.clusters import excerpts
from graphpass.verification.clusters.checks import xla_obstacle


@dataclass(frozen=True, eq=False)
class Programs:
    """Compiles the clusters of one MetaGraph, each once for each set of shapes."""

    meta: MetaGraph
    topology: Topology
    compiler: TpuCompiler
    hbm_limit: int
    timeout: float
    _known: dict[Any, Program] = field(default_factory=dict)
    _bridged: dict[tuple[str, str], ChildError | None] = field(default_factory=dict)

    def of(self, launch: Launch, announce: Callable[[], None]) -> Program:
        """The outcome for a launch, without the fields that describe the request.

        `announce` is called before any real work.
        """
        key = (launch.cluster.graph.name, launch.cluster.name, *launch.operands.values())
        if key not in self._known:
            announce()
            self._known[key] = self._build(launch)
        return self._known[key]

    def _build(self, launch: Launch) -> Program:
        cluster = launch.cluster
        program = Program(cluster.name, None, None, {}, cluster.replicas, 1, (), "failed")
        if cluster.metadata is None:
            return replace(program, problem="it has no TPUReplicateMetadata")
        metadata = ReplicateMetadata.from_node(cluster.metadata)
        program = replace(program, cores_per_replica=metadata.num_cores_per_replica)
        try:
            serving = bool(partitioned_calls(self.meta, cluster))
            devices = placement(metadata, self.topology, serving=serving).device_ids
        except OptionError as error:
            return replace(program, node=cluster.metadata.name, problem=str(error))
        program = replace(program, device_ids=devices)
        if refusal := self._bridge_refusal(cluster, sum(map(len, devices))):
            return _refused(program, refusal, cluster_nodes(self.meta, cluster))
        meta, cluster = _with_stock_ops(self.meta, cluster)
        if obstacle := xla_obstacle(meta, cluster) or _obstacle(launch, metadata):
            return replace(program, status="not-checked", problem=obstacle)
        try:
            hlo = self._lower(meta, replace(launch, cluster=cluster))
        except ChildError as error:
            return _refused(program, error)
        return self._compile(program, hlo, metadata.matrix_precision or "default")

    def _bridge_refusal(self, cluster: TpuCluster, cores: int) -> ChildError | None:
        """The lowering below uses the CPU's XLA kernels, which take ops that a TPU's do not."""
        key = (cluster.graph.name, cluster.name)
        if key not in self._bridged:
            self._bridged[key] = None
            try:
                run_bridge(excerpts.with_boundary(self.meta, cluster), cores, self.timeout)
            except ChildError as error:
                self._bridged[key] = error.reworded(f"TensorFlow's TPU bridge: {error}")
        return self._bridged[key]

    def _lower(self, meta: MetaGraph, launch: Launch) -> bytes:
        body = excerpts.body(meta, launch.cluster, weights_as_inputs=True)
        arguments = []
        for ref, name in body.inputs.items():
            node = launch.cluster.graph.nodes[ref.node]
            if (weight := constant_tensor(node)) is not None:
                arguments.append(Argument(name, dtypes.name(weight.dtype), tensor_shape(weight)))
            else:
                dtype, shape, is_variable = launch.operands[ref]
                arguments.append(Argument(name, dtype, shape or (), is_variable))
        return lower_to_xla(body.graph_def, arguments, body.outputs, self.timeout)

    def _compile(self, program: Program, hlo: bytes, precision: str) -> Program:
        try:
            figures = self.compiler.compile(hlo, program.device_ids, precision)
        except ChildError as error:
            if not diagnosis.is_out_of_hbm(str(error)):
                return _refused(program, error)
            return self._too_large(replace(program, hbm_bytes=diagnosis.hbm_needed(str(error))))
        program = replace(
            program,
            status="compiled",
            hbm_bytes=figures.hbm_bytes,
            argument_bytes=figures.argument_bytes,
            flops=figures.flops,
            estimated_seconds=figures.seconds,
        )
        return self._too_large(program) if figures.hbm_bytes > self.hbm_limit else program

    def _too_large(self, program: Program) -> Program:
        needed = None if program.hbm_bytes is None else in_binary_units(program.hbm_bytes)
        offered = in_binary_units(self.hbm_limit)
        problem = f"it needs {needed} of HBM, and a core of {self.topology} has {offered}"
        if needed in (None, offered):
            problem = f"it needs more HBM than the {offered} that a core of {self.topology} has"
        return replace(program, status="too-large", problem=problem)


def _obstacle(launch: Launch, metadata: ReplicateMetadata) -> str | None:
    if metadata.num_cores_per_replica > 1 and not metadata.use_spmd_for_xla_partitioning:
        return "it has a program for each core, which only TensorFlow's TPU runtime can compile"
    for ref, operand in launch.operands.items():
        if operand.shape is None or operand.dtype == "variant":
            return f"the shape of its {operand.dtype} input {ref} could not be found"
    return None


def _refused(program: Program, error: ChildError, nodes: Iterable[Node] = ()) -> Program:
    if isinstance(error, ChildLostError):
        step = "; try a longer --timeout" if error.cause is Cause.LATE else ""
        return replace(program, status="not-checked", problem=f"{error}{step}")
    return replace(program, node=diagnosis.node(error, nodes), problem=diagnosis.cause(str(error)))


def _with_stock_ops(meta: MetaGraph, cluster: TpuCluster) -> tuple[MetaGraph, TpuCluster]:
    """CrossReplicaSum has no kernel in the stock wheel; XlaAllReduce lowers to the same HLO."""

    def stock(node: Node) -> Node:
        if node.op != "CrossReplicaSum":
            return node
        attrs = {"T": node.attr("T"), "reduce_op": "Add", "mode": "CrossReplica"}
        return make_node(node.name, "XlaAllReduce", node.inputs, controls=node.controls, **attrs)

    meta = meta.with_each_node(stock)
    return meta, replace(cluster, graph=meta.functions.get(cluster.graph.name, meta.graph))
