"""Find and change nodes anywhere in a model, through one editor for each of its graphs."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, overload

from graphpass import ir
from graphpass.edit.context import PassContext, context_of
from graphpass.edit.editor import Editor, Replacement, edited_graph, editor_of
from graphpass.edit.inlining import ModelT
from graphpass.edit.signature_functions import with_loaders_agreeing
from graphpass.edit.views import Node, Tensor, tensor_of

_T = TypeVar("_T")


def editors(model: ir.Model | PassContext) -> list[Editor]:
    """An editor for the top-level graph, then one for each function."""
    context = context_of(model)
    return [editor_of(context, graph) for graph in context.meta.graphs()]


@overload
def apply(model: ModelT, editors: Iterable[Editor]) -> ModelT: ...
@overload
def apply(model: PassContext, editors: Iterable[Editor]) -> ir.Model: ...
def apply(model: ir.Model | PassContext, editors: Iterable[Editor]) -> ir.Model:
    """The model with the changes that its editors hold; the very same model if there are none."""
    context = context_of(model)
    by_graph: dict[str, Editor] = {}
    for editor in editors:
        if editor._graph is not context.meta.functions.get(editor.function, context.meta.graph):
            raise ValueError(
                "an editor was made before an earlier edit of its graph; make it again"
            )
        if by_graph.setdefault(editor.function, editor) is not editor:
            raise ValueError("two editors have the same graph; collect its changes in one")
    edited = context.with_graphs(map(edited_graph, by_graph.values()))
    # A built-in pass changes every graph alike, or mends the objects itself.
    return edited if context is model else with_loaders_agreeing(context.model, edited)


def find(model: ir.Model, op: str | Iterable[str] | None = None, *, name: str = "*") -> list[Node]:
    """The nodes of the top-level graph and of every function, each after its inputs.

    `op` is one op or several, and `name` a pattern with `*` and `?`.
    """
    ops = None if op is None else {op} if isinstance(op, str) else set(op)
    return [
        node
        for editor in editors(model)
        for node in editor.order
        if (ops is None or node.op in ops) and fnmatch.fnmatchcase(node.name, name)
    ]


def replace(model: ModelT, changes: Mapping[Node, Replacement]) -> ModelT:
    """The model with each node replaced: by a node, or by one tensor for each of its outputs.

    The replacement takes over the name, the device and the control edges. Nodes that this leaves
    unused go, unless they have an effect. Replacing a node by `[]` removes one without outputs.
    """
    return _edited(model, changes, Editor.replace)


def insert(model: ModelT, changes: Mapping[Node | Tensor, Node | Tensor]) -> ModelT:
    """The model where all that read a tensor, signatures too, read a new one made from it."""
    grouped: dict[Node, dict[int, Node | Tensor]] = {}
    for old, new in changes.items():
        grouped.setdefault(tensor_of(old).node, {})[tensor_of(old).index] = new
    return _edited(model, grouped, Editor.insert)


def remove(model: ModelT, nodes: Iterable[Node]) -> ModelT:
    """The model without these nodes, which no other may read. Control edges keep their order."""
    return _edited(model, dict.fromkeys(nodes), lambda editor, node, _: editor.remove(node))


def graph_of(context: PassContext, node: Node) -> ir.Graph:
    """The graph that holds `node`, which must not have changed since the node was found."""
    if not isinstance(node, Node) or node._view is None:
        raise TypeError(f"expected a node from edit.find, not {node!r}")
    graph = context.meta.functions.get(node.function, context.meta.graph)
    if graph is not node._view.graph:
        raise ValueError(f"{node!r} was found before an earlier edit of its graph; find it again")
    return graph


def _edited(
    model: ModelT, changes: Mapping[Node, _T], change: Callable[[Editor, Node, _T], None]
) -> ModelT:
    context = context_of(model)
    by_name = {editor.function: editor for editor in editors(context)}
    for node, value in changes.items():
        change(by_name[graph_of(context, node).name], node, value)
    return apply(model, by_name.values())
