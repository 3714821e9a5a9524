"""TPU: a cluster's metadata, and the call that launches it."""

from collections.abc import Iterable, Iterator

from graphpass.analysis.flow import Frame, FrameTensor, Use, constant, walk
from graphpass.analysis.variables import read_only_variables
from graphpass.auditing.audited_cluster import AuditedCluster
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.checks.tpu_wiring import CONVERT_AGAIN
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import rule
from graphpass.devices.clusters import TpuCluster, cluster_of
from graphpass.ir import Graph, MetaGraph, Node, Ref
from graphpass.ops import Trait, has
from graphpass.schema import dtypes

_PASSES_ON = Trait.COPY | Trait.GATE | Trait.TPU_COPY
_PLACEMENT = ("topology", "device_assignment")
# What TPUOrdinalSelector returns; the call then chooses a core.
_ANY_CORE = -8193
_TAKE_ORDINALS = ("TPUExecute", "Infeed", "Outfeed", "_Xla", "XlaSendFromHost", "XlaRecvAtHost")


@rule(
    "TPU007",
    "error",
    "Set the attribute with `graphpass convert --tpu-metadata KEY=VALUE`.",
    wiring=True,
)
def bad_metadata(subject: AuditedGraph) -> Iterator[Hit]:
    """An attribute of TPUReplicateMetadata has a value that the runtime refuses or ignores.

    All 13 attributes are checked. The bridge lets several faults through, such as an unknown
    `step_marker_location`. Deprecated and ineffective settings are warnings.
    """
    for program in subject.tpu:
        for problem in program.metadata.problems(subject.topology):
            supplied = problem.attribute == "num_cores_per_replica" and problem.severity != "error"
            if problem.attribute in _PLACEMENT or (supplied and program.launches):
                continue
            severity = "error" if supplied else problem.severity
            yield program.hit(f"{problem.attribute}: {problem.message}", None, severity)


@rule("TPU008", "error", "Convert the plain model with the slice's `--topology`.", wiring=True)
def bad_assignment(subject: AuditedGraph) -> Iterator[Hit]:
    """A cluster's topology or device assignment is invalid, or does not fit `--topology`.

    Each coordinate must be in the mesh and used once. The bridge accepts any bytes here. Under
    TPUPartitionedCall a replica of several cores may leave its assignment empty, and another
    topology than the real one is a warning, as the call replaces it.
    """
    for program in subject.tpu:
        metadata = program.metadata
        filled = bool(program.launches) and metadata.num_cores_per_replica > 1
        for problem in metadata.problems(subject.topology):
            if problem.attribute not in _PLACEMENT:
                continue
            message = f"{problem.attribute}: {problem.message}"
            if filled and problem.attribute == "topology" and metadata.decoded_topology():
                yield program.hit(message, None, "warning")
            elif not filled or problem.attribute == "topology" or metadata.device_assignment:
                yield program.hit(message, None, problem.severity)


@rule("TPU009", "error", CONVERT_AGAIN, wiring=True)
def bad_launch(subject: AuditedGraph) -> Iterator[Hit]:
    """A TPUPartitionedCall cannot launch its function.

    It runs one cluster of one replica, within one host, on the core that its last input names. Its
    function is rewritten on the first request, so loading shows none of this. A function with no
    cluster runs on the host, which is a warning.
    """
    launched: dict[tuple[Graph, Node], list[AuditedCluster]] = {}
    for program in subject.tpu:
        for launch in program.launches:
            launched.setdefault(launch, []).append(program)
        if program.launches:
            yield from map(program.hit, _launch_faults(subject, program))
    for graph, call in (
        subject.placed.get("TPUPartitionedCall", ()) if subject.target == "tpu" else ()
    ):
        programs = launched.get((graph, call), [])
        names = sorted({program.cluster.name for program in programs})
        if len(names) > 1:
            yield at(graph, call, f"its function holds {len(names)} clusters, and may hold one")
        elif not names:
            yield at(graph, call, "its function holds no cluster", "warning")
        ordinal = constant(Frame(subject.meta, graph), call, max(len(call.inputs) - 1, 0))
        if call.inputs and graph.dtype(call.inputs[-1]) not in (dtypes.INT32, dtypes.UNKNOWN):
            yield at(graph, call, "its last input, the device ordinal, is not an int32")
        cores = len(subject.topology.hosts[0]) if subject.topology else 2**31
        if ordinal and not (
            len(ordinal) == 1 and ordinal[0] in (_ANY_CORE, *_below(ordinal, cores))
        ):
            yield at(graph, call, f"its device ordinal {list(ordinal)} names no core of a host")
        for program in programs if ordinal != (0,) else ():
            if program.metadata.num_cores_per_replica > 1 and program.metadata.device_assignment:
                message = "its cluster has a device_assignment, which only ordinal 0 accepts"
                yield at(graph, call, message, "error" if ordinal else "warning")


@rule(
    "TPU010",
    "error",
    "Read the resource on the host, and pass its value to the cluster.",
    wiring=True,
)
def copied_resource(subject: AuditedGraph) -> Iterator[Hit]:
    """A TPUPartitionedCall is given a table, or a variable that a request writes.

    The call copies each resource to each core once. Only variables can be copied, and after that
    neither side sees what the other writes.
    """
    programs = [program for program in subject.tpu if program.launches]
    if not programs:
        return
    top, constants = subject.meta.graph, read_only_variables(subject.meta, subject.served)
    handles = {
        name for name in subject.served if dtypes.RESOURCE in top.nodes[name].output_dtypes()
    }
    # A read-only variable is sound, and following thousands of them would be slow.
    followed = subject.served - (handles & constants)
    for program in programs if handles - constants else ():
        for clause in _resource_faults(subject.meta, program.cluster, followed):
            yield program.hit(f"cluster {program.cluster.name}: {clause}")


@rule("TPU011", "warning", "Export the model's inference function, and convert that.")
def manages_the_tpu(subject: AuditedGraph) -> Iterator[Hit]:
    """The model feeds a TPU through queues, or starts or stops the TPU system.

    Infeed and outfeed belong to a TPU training graph, whose host loop no server runs. TF Serving
    initialises the TPU once for all models, and doing so again resets it.
    """
    system = ("ConfigureDistributedTPU", "ShutdownDistributedTPU", "ShutdownTPUSystem")
    for graph, node in subject.running.nodes if subject.target == "tpu" else ():
        if node.op.startswith(("Infeed", "Outfeed")):
            yield at(graph, node, "infeed and outfeed make this a TPU training graph")
        elif node.op in system:
            yield at(graph, node, f"{node.op} acts on the TPU that other models share")


@rule("TPU012", "warning", "Run `graphpass convert MODEL -o OUT --target tpu`.")
def nothing_on_tpu(subject: AuditedGraph) -> Iterator[Hit]:
    """The target is a TPU, and the model has no cluster.

    All of it runs on the host's CPU.
    """
    rewritten = any(op.startswith(("TPUExecute", "TPUCompile")) for op in subject.by_op)
    if subject.target == "tpu" and not subject.tpu and not rewritten:
        yield Hit("the model has no TPU cluster")


def _resource_faults(meta: MetaGraph, cluster: TpuCluster, served: set[str]) -> Iterator[str]:
    """`served` are the top-level nodes in use."""
    top = Frame(meta, meta.graph)
    for name, node in meta.graph.nodes.items():
        if name in served and not node.inputs and node.output_dtypes() == (dtypes.RESOURCE,):
            uses = [u for u in _uses(FrameTensor(top, Ref(name))) if _top_level_name(u) in served]
            if any(u.frame.graph is cluster.graph and cluster_of(u.node) for u in uses):
                if node.op != "VarHandleOp":
                    yield f"it is given {name}, a {node.op}; only variables can cross"
                elif any(has(use.node.op, Trait.WRITES_VARIABLE) for use in uses):
                    yield f"it holds its own copy of {name}, a variable that a signature writes"


def _uses(handle: FrameTensor) -> list[Use]:
    """The nodes that take a handle, the calls that pass it on among them."""
    uses: list[Use] = []

    def note(use: Use) -> Iterable[Ref]:
        uses.append(use)
        return use.node.outputs() if has(use.node.op, _PASSES_ON) else ()

    for tensor in walk([handle], note):
        if tensor.frame.parent is not None and tensor.frame.call is not None:
            uses.append(Use(tensor.frame.parent, tensor.frame.call, 0))
    return uses


def _top_level_name(use: Use) -> str:
    return [use.node, *(call for _, call in use.frame.calls_above())][-1].name


def _below(values: tuple[object, ...], limit: int) -> list[int]:
    return [value for value in values if isinstance(value, int) and 0 <= value < limit]


def _launch_faults(subject: AuditedGraph, program: AuditedCluster) -> Iterator[str]:
    metadata, topology = program.metadata, subject.topology
    if metadata.num_replicas > 1:
        yield f"it has {metadata.num_replicas} replicas, and a TPUPartitionedCall runs only one"
    cores, topology = metadata.num_cores_per_replica, topology or metadata.decoded_topology()
    if cores > 1 and topology is not None:
        if len(topology.hosts) > 1:
            yield f"a TPUPartitionedCall cannot run {cores} cores on a slice of several hosts"
        elif cores > len(topology.hosts[0]):
            yield f"it needs {cores} cores, and a host of {topology} has {len(topology.hosts[0])}"
    bound = [node for node in program.graph.nodes.values() if "device_ordinal" in node.attrs]
    for op in sorted({node.op for node in bound if not node.op.startswith(_TAKE_ORDINALS)}):
        yield f"{op} has a device_ordinal, which a TPUPartitionedCall cannot set"
    if len({node.attr("device_ordinal") for node in bound}) > 1:
        yield "its function names several device ordinals"
