"""TPU: the ops inside a cluster, and the shapes that they are compiled for."""

from collections.abc import Iterator
from functools import partial

from graphpass.analysis.op_support import is_reduced_away, kernel_obstacle, only_picks
from graphpass.analysis.variables import resource_name
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import rule
from graphpass.auditing.shardings import sharding_faults, split_variable_fault, variable_tiles
from graphpass.devices.clusters import OUTSIDE_ATTR, cluster_of
from graphpass.ir import Graph, MetaGraph, Node
from graphpass.ir.marks import PADS_ATTR, is_last_resort
from graphpass.ir.tensors import constant_values
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.families import TF1_CONTROL_FLOW_OPS

_ON_HOST = "Keep the op on the host, as `graphpass convert` does with the plain model."
_FRAME_OPS = ("NoOp", "TPUReplicate", "TPUPartitioned", "TPUCompilationResult", "GuaranteeConst")
_DROPPED = frozenset(
    {
        *("Assert", "Print", "CheckNumerics", "CheckNumericsV2", "ScalarSummary", "ImageSummary"),
        *("AudioSummary", "AudioSummaryV2", "HistogramSummary", "MergeSummary", "TensorSummary"),
        "TensorSummaryV2",
    }
)
# XLA turns these into a dynamic slice, if it can tell the size of the result.
_MAY_VARY = {"Slice": ("begin",), "StridedSlice": ("begin", "end")}


@rule("TPU013", "error", _ON_HOST)
def unsupported_op(subject: AuditedGraph) -> Iterator[Hit]:
    """A cluster, or a loop, branch or function under it, holds an op that a TPU cannot run.

    Ops are judged by the TPU kernel table for their dtypes, and by what the bridge and the compiler
    refuse beyond it. Strings, placeholders and reference variables never compile. A node that is
    marked for outside compilation is not a finding. `allow_soft_placement` excuses nothing, as the
    passes that serve a model in open-source TensorFlow never read it.
    """
    for program in subject.tpu:
        for graph, node in program.body_where(partial(_obstacle, subject.meta)):
            if not _is_host_text(graph, node):
                yield program.hit(_obstacle(subject.meta, node), node, graph=graph)


@rule("TPU014", "warning", _ON_HOST)
def ineffective_op(subject: AuditedGraph) -> Iterator[Hit]:
    """A cluster holds a check, a summary or TF1 control flow.

    Assertions and summaries are dropped when the cluster is compiled, so a bad request passes. The
    bridge declares Switch, Merge and Enter unsupported, and only logs that.
    """
    for program in subject.tpu:
        for graph, node in program.body_where(
            lambda n: n.op in TF1_CONTROL_FLOW_OPS or n.op in _DROPPED
        ):
            if node.op in TF1_CONTROL_FLOW_OPS:
                yield at(graph, node, "the TPU bridge does not support TF1 control flow")
            elif OUTSIDE_ATTR not in node.attrs:
                yield at(graph, node, f"{node.op} does nothing in a TPU cluster")


@rule("TPU015", "error", _ON_HOST)
def shape_operand_not_constant(subject: AuditedGraph) -> Iterator[Hit]:
    """An operand that XLA needs at compile time depends on a request's values, or on a variable.

    The first request fails with "must be a compile-time constant". Operands that follow from
    constants and from the shapes of tensors are fine. The bounds of a strided slice may vary if
    its size does not, which is a warning unless they only pick one position.
    """
    for program in subject.tpu:
        from graphpass.auditing.operands import unknown_operands

        for graph, node, name in unknown_operands(program):
            message = f"the operand {name} of {node.op} is not known at compile time"
            if name not in _MAY_VARY.get(node.op, ()):
                yield program.hit(message, node, graph=graph)
            elif node.op != "Slice" and not only_picks(
                node, constant_values(graph.nodes[node.inputs[3].node]) or ()
            ):
                yield program.hit(message, node, "warning", graph)


@rule(
    "TPU016",
    "warning",
    "Pad requests to a few shapes, as `convert --batch-sizes` and `--length-buckets` do.",
)
def recompiles(subject: AuditedGraph) -> Iterator[Hit]:
    """A cluster's input has a size that varies, and each new size compiles it again.

    That stalls a request for seconds or minutes. It is a note where only the first dimension
    varies, and nothing behind a BatchFunction with `allowed_batch_sizes`. A length that is padded
    to buckets does not count. Ops whose result has a size that depends on values, such as Where,
    are reported too, unless that is only reduced.
    """
    if not subject.tpu:
        return

    for program in subject.tpu:
        for graph, node in program.body_where(lambda n: has(n.op, Trait.VALUE_SHAPED)):
            is_meant = node.op.startswith("Xla") or is_reduced_away(graph, node)
            if not is_meant and OUTSIDE_ATTR not in node.attrs:
                message = f"the size of {node.op}'s result depends on values, so XLA must pad it"
                yield at(graph, node, message, fix=_ON_HOST)
    programs = {program.cluster.metadata: program for program in subject.tpu}
    for frame, node in subject.serving.runs("TPUReplicateMetadata".__eq__):
        callers = (frame, *(caller for caller, _ in frame.calls_above()))
        is_rare = any(one.call and is_last_resort(one.call, one.graph) for one in callers)
        if (found := programs.get(node)) is None or is_rare:
            continue
        axes = set[int]()
        for ref in (r for n in found.members.values() for r in n.inputs):
            if ref.node not in found.members and frame.graph.dtype(ref) != dtypes.RESOURCE:
                source = frame.graph.nodes[ref.node]
                given = source.inputs[0] if source.op == "TPUReplicatedInput" else ref
                dims = enumerate(subject.shapes.shape(frame, given) or ())
                axes.update(axis for axis, size in dims if not isinstance(size, int))
        name = f"cluster {found.cluster.name}"
        if any(PADS_ATTR in n.attrs for caller in callers for n in caller.graph.nodes.values()):
            axes &= {0}
        if axes - {0}:
            yield found.hit(f"{name} has open sizes beyond the batch", None, "warning")
        elif axes and not any(call.attr("allowed_batch_sizes") for _, call in frame.calls_above()):
            yield found.hit(f"{name} is compiled again for each batch size", None, "note")


@rule("TPU017", "note", "Move the host's work before or after the cluster, if it is slow.")
def host_round_trip(subject: AuditedGraph) -> Iterator[Hit]:
    """A request goes from the TPU to the host and back.

    The TPU waits meanwhile. This happens at nodes that are marked for outside compilation, and
    between clusters that feed one another.
    """
    for program in subject.tpu:
        for graph, node in program.body_where(lambda node: OUTSIDE_ATTR in node.attrs):
            yield at(graph, node, f"runs on the host, inside cluster {program.cluster.name}")
    holders = {program.graph.name for program in subject.tpu}
    launches: dict[Graph, list[Node]] = {}
    for graph, node in subject.serving.nodes if len(subject.tpu) > 1 else ():
        calls = not holders.isdisjoint(subject.library.callees(graph, node))
        if node.op == "TPUReplicatedOutput" or (calls and cluster_of(node) is None):
            launches.setdefault(graph, []).append(node)
    for graph, nodes in launches.items():
        later = graph.downstream(user for node in nodes for user in graph.consumers[node.name])
        message = "this cluster waits for another, whose result passes through the host"
        yield from (at(graph, node, message) for node in nodes if node.name in later)


@rule("TPU018", "error", "Shard over the cores that `num_cores_per_replica` gives.")
def bad_sharding(subject: AuditedGraph) -> Iterator[Hit]:
    """A sharding or a core's name does not fit the replica.

    A maximal sharding names one core within range, a tiled one has a core for each tile, and a
    tuple has an entry for each result. Under TPUPartitionedCall a variable may be split along one
    dimension only, and evenly.
    """
    for program in subject.tpu:
        for graph, node in program.body:
            for fault in sharding_faults(program, graph, node):
                yield program.hit(fault, node, graph=graph)
    for frame, node in subject.serving.runs("XlaSharding".__eq__) if subject.tpu else ():
        if frame.is_launched and (split := split_variable_fault(frame, node)):
            yield at(frame.graph, node, split)


@rule("TPU019", "error", "Give the variable one sharding in all clusters, as `convert` does.")
def variable_sharded_two_ways(subject: AuditedGraph) -> Iterator[Hit]:
    """Two TPUPartitionedCalls take one variable with different shardings.

    A core holds one copy of a variable, cut as the first call to run wanted it. The other call
    then gets a part of the wrong shape, and its request fails.
    """
    programs = {p.cluster.metadata: p for p in subject.tpu if p.launches}
    if all(program.metadata.num_cores_per_replica == 1 for program in programs.values()):
        return
    first: dict[tuple[str, str], tuple[tuple[int, ...], str]] = {}
    for frame, node in subject.serving.runs("TPUReplicateMetadata".__eq__):
        if (program := programs.get(node)) is None:
            continue
        for variable, tiles in variable_tiles(program, frame):
            name = program.cluster.name
            other, holder = first.setdefault(resource_name(variable), (tiles, name))
            if other != tiles:
                now, then = (f"in {list(t)} parts" if t else "whole" for t in (tiles, other))
                yield program.hit(
                    f"cluster {name} takes {variable.name} {now}, and {holder} {then}"
                )


def _is_host_text(graph: Graph, node: Node) -> bool:
    """The text of an assertion goes with it, and a constant follows its user to the host."""
    if node.op != "Const" or node.output_dtypes() != (dtypes.STRING,):
        return False
    users = map(graph.nodes.__getitem__, graph.consumers[node.name])
    return all(user.op in _DROPPED or OUTSIDE_ATTR in user.attrs for user in users)


def _obstacle(meta: MetaGraph, node: Node) -> str:
    op = node.op
    if OUTSIDE_ATTR in node.attrs or op in _DROPPED or op in TF1_CONTROL_FLOW_OPS:
        return ""
    if op.startswith(_FRAME_OPS):
        return ""
    if op in ("Placeholder", "PlaceholderV2"):
        return "a placeholder inside a cluster cannot be fed"
    if any(map(dtypes.is_reference, node.types.dtypes)):
        return f"{op} handles a TF1 reference variable, which a TPU cannot hold"
    if dtypes.STRING in node.types.dtypes:
        return f"{op} handles strings, which a TPU cannot hold"
    if meta.callees(node):
        return ""
    reason = kernel_obstacle(node, "TPU")
    return reason.detail if reason else ""
