"""Writes that no answer shows, such as those of the seed state in a Keras LSTM with dropout."""

from collections.abc import Collection, Iterable

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.variables import resource_name
from graphpass.edit.context import PassContext
from graphpass.edit.editor import edited_graph, editor_of
from graphpass.ir import Graph, Node
from graphpass.ir.walks import reachable
from graphpass.ops.effects import is_removable
from graphpass.schema.families import VARIABLE_OPS

_WRITES = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})


def without_unread_writes(
    context: PassContext, graph: Graph, variables: Collection[str], outputs: Iterable[str]
) -> tuple[Graph, list[str]]:
    """`graph` without writes to those variables that reach no output or effect, and their names."""
    guarded = inside_control_flow(graph)
    writes: dict[tuple[str, str], list[Node]] = {}
    roots = list(outputs)
    for node in graph.nodes.values():
        handle = graph.copied_from(node.inputs[0]).node if node.op in _WRITES else ""
        if handle in variables and node.name not in guarded:
            writes.setdefault(resource_name(graph.nodes[handle]), []).append(node)
        elif node.inputs and not is_removable(node) and node.op != "DisableCopyOnRead":
            roots.append(node.name)

    def needs(name: str) -> list[str]:
        node = graph.nodes[name]
        own = writes.get(resource_name(node), ()) if node.op in VARIABLE_OPS else ()
        return [*(ref.node for ref in node.inputs), *(write.name for write in own)]

    needed = set(reachable(roots, needs))
    writes = {variable: own for variable, own in writes.items() if own[0].name not in needed}
    # What waited for a write still waits for all that came before it.
    editor = editor_of(context, graph)
    for write in (editor.nodes[node.name] for group in writes.values() for node in group):
        waits = (*(tensor.node for tensor in write.inputs), *write.controls)
        editor.replace(write, write.copy("NoOp", inputs=(), controls=waits))
    return edited_graph(editor, keep_unused=True), [name for _, name in writes]
