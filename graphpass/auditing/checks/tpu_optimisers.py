"""TPU: what TensorFlow's optimisers do to a cluster that no TPUPartitionedCall protects.

They run on a function before the TPU passes do, and leave a top-level cluster alone.
"""

from collections.abc import Iterator
from itertools import takewhile

from graphpass.analysis.flow import Frame, FrameTensor, trace
from graphpass.auditing.audited_cluster import AuditedCluster
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import rule
from graphpass.devices.clusters import OUTSIDE_ATTR
from graphpass.ir import ARG, Node, Ref
from graphpass.ir.marks import LOWER_TO_SWITCH, UNOPTIMISED, has_flag, is_noinline
from graphpass.schema.families import BRANCH_OPS, CALL_OPS, WHILE_OPS

_HANDLE_ATTRS = ("_handle_dtypes", "_handle_shapes")
_AGAIN = "Convert the plain model again."


@rule("TPU020", "error", f"{_AGAIN} In another model, remove `{LOWER_TO_SWITCH}` from the node.")
def lowered_control_flow(subject: AuditedGraph) -> Iterator[Hit]:
    """A loop or a branch of a replicated cluster becomes Switch and Merge before it is compiled.

    The new nodes are not part of the cluster, so the first request fails with "Undeclared output of
    TPU computation". This befalls a cluster in a function that no TPUPartitionedCall launches.
    """
    for program in _optimised(subject):
        for node in program.members.values():
            if _is_lowered(node) and OUTSIDE_ATTR not in node.attrs:
                yield program.hit(f"this {node.op} is lowered, and leaves its cluster", node)


@rule(
    "TPU021",
    "error",
    f"{_AGAIN} In another model, set `_noinline` on the cluster's function, and `_handle_dtypes` "
    "and `_handle_shapes` on its resource arguments.",
)
def untyped_variable(subject: AuditedGraph) -> Iterator[Hit]:
    """A replicated cluster gets a variable through an argument that has no handle type and shape.

    In a session, as in TF Serving, the first request fails with "arg_shape.handle_type !=
    DT_INVALID". Inner calls are inlined first, so the argument that counts is that of the nearest
    function which stays one. `tpu.rewrite` and `tpu.replicate` within a `tf.function` do not set
    these attributes.
    """
    for program, frame in _unprotected(subject):
        for name in program.handle_arguments:
            *_, handle = _inlined_through(FrameTensor(frame, Ref(name)))
            if handle.node.op == ARG and not all(map(handle.node.attr, _HANDLE_ATTRS)):
                message = (
                    f"has no handle type and shape, which cluster {program.cluster.name} needs"
                )
                yield at(handle.frame.graph, handle.node, message)


@rule("TPU022", "error", f"{_AGAIN} In another model, set `_noinline` on the cluster's function.")
def inlined_cluster(subject: AuditedGraph) -> Iterator[Hit]:
    """Inlining parts a replicated cluster from its variables.

    If a call with control inputs is inlined, each argument becomes an Identity that waits for them.
    The TPU passes take a variable only from its handle or from an argument, so the first request
    fails with "Cannot handle variable input".
    """
    for program, frame in _unprotected(subject):
        for name in program.handle_arguments:
            *passed, _ = _inlined_through(FrameTensor(frame, Ref(name)))
            for inner in (tensor.frame for tensor in passed if tensor.node.op == ARG):
                call, caller = inner.call, inner.parent
                if call and caller and call.op in CALL_OPS and call.controls:
                    message = (
                        f"once inlined, it hides a variable from cluster {program.cluster.name}"
                    )
                    yield at(caller.graph, call, message)


@rule(
    "TPU023",
    "error",
    f"{_AGAIN} In another model, give each replica's output an Identity that is a control result "
    "of the cluster's function.",
)
def unread_replica_output(subject: AuditedGraph) -> Iterator[Hit]:
    """A replicated cluster's output is read for some replicas only.

    This is usual after an all-reduce, where one replica's result is enough. In a function the
    optimisers remove what nothing reads, and TensorFlow's TPU rewrite then crashes the process on
    the missing edge. An output that never had a reader does the same.
    """
    for program, frame in _unprotected(subject):
        read = _read_tensors(subject, frame)
        users = {user.name: user for own in program.outer_users.values() for user in own}
        for node in users.values():
            is_read = {ref in read for ref in node.outputs()}
            if node.op == "TPUReplicatedOutput" and is_read == {True, False}:
                yield program.hit("nothing reads this output for some of the replicas", node)


@rule(
    "TPU024",
    "warning",
    f"{_AGAIN} In another model, set `{UNOPTIMISED}` on the "
    "cluster's function, or check it with `graphpass rehearse`.",
)
def optimised_cluster(subject: AuditedGraph) -> Iterator[Hit]:
    """In a session, Grappler rewrites a replicated cluster's function before it is compiled.

    Some of its rewrites, such as those of a batch norm, make nodes that lack the cluster's mark.
    The first request then fails with "Undeclared output of TPU computation".
    """
    for program in _optimised(subject):
        yield program.hit("the optimisers may replace its nodes", severity="warning")


def _optimised(subject: AuditedGraph) -> list[AuditedCluster]:
    """A TPUPartitionedCall anywhere makes Grappler leave every function alone."""
    if "TPUPartitionedCall" in subject.placed:
        return []
    programs = dict.fromkeys(program for program, _ in _unprotected(subject))
    return [program for program in programs if not has_flag(program.graph, UNOPTIMISED)]


def _read_tensors(subject: AuditedGraph, frame: Frame) -> set[Ref]:
    """The tensors that still have a reader once a function has lost the results that have none."""
    graph = frame.graph
    if frame.parent is None or frame.call is None:
        kept = subject.served
        returned = [ref for signature in subject.signatures.values() for ref in signature.fetched]
        if not subject.signatures:
            returned = [r for n in kept if not graph.consumers[n] for r in graph.nodes[n].outputs()]
    else:
        outer, call = _read_tensors(subject, frame.parent), frame.call
        returned = [
            result.ref
            for port, result in enumerate(graph.results)
            if call.op not in CALL_OPS or Ref(call.name, port) in outer
        ]
        stateful = (n.name for n in graph.nodes.values() if n.is_stateful)
        roots = [*(ref.node for ref in returned), *graph.control_results.values(), *stateful]
        kept = graph.upstream(roots)
    return {*returned, *(ref for name in kept for ref in graph.nodes[name].inputs)}


def _unprotected(subject: AuditedGraph) -> Iterator[tuple[AuditedCluster, Frame]]:
    """Each run of a cluster that stands in a function, with no TPUPartitionedCall above it."""
    programs = {p.cluster.metadata: p for p in subject.tpu if p.graph.name}
    for frame, node in subject.serving.runs("TPUReplicateMetadata".__eq__) if programs else ():
        if node in programs and not frame.is_launched:
            yield programs[node], frame


def _inlined_through(handle: FrameTensor) -> list[FrameTensor]:
    """The tensors that a handle is, back to its source or to a function that is not inlined."""
    path = []
    for tensor in takewhile(lambda t: t.ref.node in t.frame.graph.nodes, trace(handle)):
        path.append(tensor)
        if tensor.node.op == ARG and not _is_inlined(tensor.frame):
            break
    return path


def _is_inlined(frame: Frame) -> bool:
    """A session does not inline a top-level call that leads to a cluster."""
    if frame.call is None or frame.parent is None or is_noinline(frame.graph):
        return False
    if frame.call.op in CALL_OPS:
        return frame.parent.parent is not None
    return _is_lowered(frame.call) or frame.call.op == frame.graph.name


def _is_lowered(node: Node) -> bool:
    return node.op in WHILE_OPS | BRANCH_OPS and has_flag(node, LOWER_TO_SWITCH)
