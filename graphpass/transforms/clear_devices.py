"""The `clear-devices` pass."""

from dataclasses import replace

from graphpass.devices.clusters import is_tpu_op
from graphpass.devices.hosts import replica_calls
from graphpass.errors import NotApplicableError
from graphpass.ir import Graph, MetaGraph, Node
from graphpass.ir.edit import recolocated
from graphpass.ir.node import ARG
from graphpass.schema.families import VARIABLE_OPS
from graphpass.schema.messages import Message
from graphpass.transforms.job import Job, Outcome, counts_text, place
from graphpass.transforms.records import with_records


def clear_devices(job: Job) -> Outcome:
    """Remove device pins, and colocation with nodes that do not exist."""
    _require_free_placement(job.meta)
    pins = stale = 0

    def cleared(graph: Graph) -> Graph:
        nonlocal pins, stale
        before, nodes = pins + stale, []
        for node in graph.nodes.values():
            # An argument's colocation names a node of the caller.
            known = recolocated(node, lambda name: name if name in graph.nodes else None)
            nodes.append(node if node.op == ARG else known)
            stale += nodes[-1] is not node
            if _is_pinned(node):
                nodes[-1] = replace(nodes[-1], device="")
                pins += 1
        return graph if pins + stale == before else graph.with_nodes(nodes)

    model = job.rewritten(cleared)
    if saved := sum(bool(o.variable.device) for o in job.meta.source.object_graph_def.nodes):
        model, pins = with_records(model, _clear_saved_devices), pins + saved
    if model is job.model:
        return Outcome(model, "no node is pinned")
    return Outcome(model, f"removed {counts_text((pins, 'pin'), (stale, 'stale colocation'))}")


def _is_pinned(node: Node) -> bool:
    """Within a TPU cluster, a device says which core of a replica runs the node."""
    for_tpu = "TPU_REPLICATED_CORE" in node.device or is_tpu_op(node.op)
    return bool(node.device) and not for_tpu


def _clear_saved_devices(meta: Message) -> None:
    for saved in meta.object_graph_def.nodes:
        if saved.variable.device:
            saved.variable.device = ""


def _require_free_placement(meta: MetaGraph) -> None:
    step = "convert the original model for the devices that you have"
    if replica_calls(meta):
        raise NotApplicableError(f"its pins are what spreads its replicas over devices; {step}")
    pinned = any(_is_pinned(node) for node in meta.nodes())
    devices: dict[tuple[str, str], str] = {}
    for graph in meta.graphs() if pinned else ():
        for node in graph.nodes.values():
            if node.op.startswith(("Collective", "Nccl")) and node.attr("group_size") != 1:
                raise NotApplicableError(
                    f"{place(graph, node)} needs each member of its group on a device of its "
                    f"own; {step}"
                )
            if node.op in VARIABLE_OPS and node.attr("shared_name") and node.device:
                name = node.attr("container"), node.attr("shared_name")
                if devices.setdefault(name, node.device) != node.device:
                    raise NotApplicableError(
                        f"only its device tells {place(graph, node)} from another variable of the "
                        "same shared name; export the model with distinct names"
                    )
