"""The `clear-devices` pass."""

from graphpass import edit
from graphpass.devices.hosts import replica_calls
from graphpass.edit.context import PassContext
from graphpass.edit.metagraph_def import with_metagraph_def
from graphpass.messages.errors import NotApplicableError
from graphpass.schema.families import VARIABLE_OPS, is_tpu_op
from graphpass.schema.messages import Message
from graphpass.transforms.outcome import Outcome, counts_text

_NEXT_STEP = "convert the original model for the devices that you have"


def clear_devices(context: PassContext) -> Outcome:
    """Remove device pins, and colocation with nodes that do not exist.

    Cores within a TPU cluster stay. Pinned replicas and collectives are refused.
    """
    if replica_calls(context.meta):
        raise NotApplicableError(
            f"its pins are what spreads its replicas over devices; {_NEXT_STEP}"
        )
    editors = edit.editors(context)
    _require_free_placement([node for editor in editors for node in editor.nodes.values()])
    pins = stale = 0
    for editor in editors:
        for node in editor.nodes.values():
            new = _without_stale_colocation(editor, node)
            stale += new is not node
            if _is_pinned(node):
                new = new.copy(device="")
                pins += 1
            editor.replace(node, new)
    model = edit.apply(context, editors)
    if saved := sum(bool(o.variable.device) for o in context.meta.source.object_graph_def.nodes):
        model, pins = with_metagraph_def(model, _clear_saved_devices), pins + saved
    if model is context.model:
        return Outcome(model, "no node is pinned")
    summary = f"removed {counts_text((pins, 'pin'), (stale, 'stale colocation'))}"
    return Outcome(model, summary, makes_runnable=True)


def _is_pinned(node: edit.Node) -> bool:
    """Within a TPU cluster, a device says which core of a replica runs the node."""
    return bool(node.device) and not ("TPU_REPLICATED_CORE" in node.device or is_tpu_op(node.op))


def _without_stale_colocation(editor: edit.Editor, node: edit.Node) -> edit.Node:
    groups = node.attr("_class")
    # An argument's colocation names a node of the caller.
    if node.op == "_Arg" or not isinstance(groups, tuple):
        return node
    kept = tuple(group for group in groups if str(group).removeprefix("loc:@") in editor.nodes)
    if kept == groups:
        return node
    return node.copy(_class=kept) if kept else node.copy(without=["_class"])


def _clear_saved_devices(meta: Message) -> None:
    for saved in meta.object_graph_def.nodes:
        if saved.variable.device:
            saved.variable.device = ""


def _require_free_placement(nodes: list[edit.Node]) -> None:
    devices: dict[tuple[str, str], str] = {}
    for node in nodes if any(map(_is_pinned, nodes)) else ():
        if node.op.startswith(("Collective", "Nccl")) and node.attr("group_size") != 1:
            raise NotApplicableError(
                f"{node.location} needs each member of its group on a device of its own; "
                f"{_NEXT_STEP}"
            )
        if node.op in VARIABLE_OPS and node.attr("shared_name") and node.device:
            name = node.attr("container"), node.attr("shared_name")
            if devices.setdefault(name, node.device) != node.device:
                raise NotApplicableError(
                    f"only its device tells {node.location} from another variable of the same "
                    "shared name; export the model with distinct names"
                )
