"""Remove the side of a Switch, an If or a Case that a constant never takes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from graphpass import edit, ir
from graphpass.analysis.control_flow import inside_control_flow
from graphpass.edit import Tensor
from graphpass.edit.attributes import with_op
from graphpass.edit.context import PassContext
from graphpass.edit.editor import edited_graph, editor_of
from graphpass.edit.trimming import with_collections_filtered, without_flow_contexts
from graphpass.edit.views import is_selected
from graphpass.io.tensor_data import Array
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.edit import only, rewired
from graphpass.ir.walks import reachable
from graphpass.ops.calls import IMPLEMENTS, PARTNERS, bound_inputs, branch_taken, is_invariant
from graphpass.ops.effects import is_removable
from graphpass.schema import dtypes
from graphpass.schema.families import (
    BRANCH_OPS,
    IF_OPS,
    MERGE_OPS,
    NEXT_ITERATION_OPS,
    WHILE_OPS,
)
from graphpass.transforms.dead_code import read_by

SWITCHES = ("Switch", "RefSwitch")


def choosers(editor: edit.Editor) -> Iterator[tuple[edit.Node, Tensor]]:
    """Each selected Switch, If and Case, with the tensor that it goes by. Loops are left out."""
    for node in editor.nodes.values():
        if (node.op in SWITCHES or node.op in BRANCH_OPS) and is_selected(node):
            tensor = node.inputs[node.op in SWITCHES]
            while not tensor.is_fed and (
                tensor.node.op == "Identity"
                or (tensor.node.op == "Enter" and tensor.node.attr("is_constant"))
            ):
                tensor = tensor.node.inputs[0]
            if tensor.node.op != "LoopCond":
                yield node, tensor


def without_dead_branches(
    context: PassContext, editors: list[edit.Editor], values: Mapping[Tensor, Array]
) -> tuple[ir.Model, int]:
    """The new model, and how many nodes no longer choose."""
    graphs, count = [], 0
    for editor, graph in zip(editors, context.meta.graphs(), strict=True):
        known = {}
        for node, tensor in choosers(editor):
            if (value := _scalar(tensor, values)) is not None:
                known[node.name] = value
        if known and not graph.name:
            context = without_flow_contexts(context)
        # A caller that names a Switch may name either output.
        named = {ref.node for ref in (*context.fed(graph), *context.fetched(graph))}
        switches = {n: int(v) for n, v in known.items() if graph.nodes[n].op in SWITCHES}
        new = _without_switches(context, graph, {n: switches[n] for n in switches.keys() - named})
        calls = [name for name in known if name in new.nodes and name not in switches]
        count += len(calls) + (len(switches.keys() - named) if new is not graph else 0)
        if calls:
            new = _with_calls(context, new, {name: known[name] for name in calls})
        graphs += [new] * (new is not graph)
    if not count:
        return context.model, 0
    return with_collections_filtered(context.with_graphs(graphs), context.meta.graph), count


def _with_calls(context: PassContext, graph: Graph, choices: Mapping[str, float]) -> Graph:
    editor = editor_of(context, graph)
    for name, choice in choices.items():
        node, attrs = editor.nodes[name], graph.nodes[name].attrs
        if node.op in IF_OPS:
            function = attrs["then_branch" if choice else "else_branch"]
        else:
            chosen = attrs["branches"].list.func[branch_taken(graph.nodes[name], choice)]
            function = type(attrs["branches"])(func=chosen)
        call = node.copy(
            "PartitionedCall" if node.op.startswith("Stateless") else "StatefulPartitionedCall",
            inputs=node.inputs[1:],
            controls=editor.controls_for(node, node.inputs[:1]),
            Tin=node.attr("Tin"),
            Tout=node.attr("Tout"),
            f=function,
        )
        editor.replace(node, call)
    return edited_graph(editor)


def _without_switches(context: PassContext, graph: Graph, taken: Mapping[str, int]) -> Graph:
    """`taken` is the live port of each Switch. The graph stays if a caller needs what is dead."""
    if not taken:
        return graph
    dead: set[str] = set()

    def is_dead(ref: Ref) -> bool:
        return ref.node in dead or taken.get(ref.node, ref.port) != ref.port

    for node in map(graph.nodes.__getitem__, graph.order):
        if node.op in MERGE_OPS:
            entering = (r for r in node.inputs if graph.nodes[r.node].op not in NEXT_ITERATION_OPS)
            dies = all(map(is_dead, entering))
        else:
            dies = any(map(is_dead, node.inputs)) or not dead.isdisjoint(node.controls)
        if dies and node.op != "ControlTrigger":
            dead.add(node.name)
    meta = context.meta
    ends = [*context.fed(graph), *context.fetched(graph), *(r.ref for r in graph.results)]
    loading = () if graph.name else (*meta.init_nodes, *meta.restore_nodes, *meta.save_nodes)
    if any(map(is_dead, ends)) or not dead.isdisjoint(loading):
        return graph
    indexed = {ref.node for ref in ends if ref.port}
    indexed.update(
        r.node for n in graph.nodes.values() for r in n.inputs if r.port and n.name not in dead
    )

    def moved(ref: Ref) -> Ref:
        return Ref(ref.node) if ref.node in taken else ref

    nodes: dict[str, Node] = {}
    for name in (name for name in graph.order if name not in dead):
        node = graph.nodes[name]
        live = tuple(ref for ref in node.inputs if not is_dead(ref))
        if node.op in MERGE_OPS and len(live) < len(node.inputs) and name in indexed:
            return graph  # Its second output counts the inputs.
        is_cut = len(live) < len(node.inputs)
        node = rewired(node.moved(live, node.controls), moved, lambda c: () if c in dead else (c,))
        if name in taken:
            node = _copy(nodes, node, _waits(nodes, node.inputs[1]))
        elif is_cut and node.op in MERGE_OPS:
            # Unlike an Identity, a Merge does not die with a node that it waits for.
            is_plain = len(live) == 1 and not node.controls
            node = _copy(nodes, node, ()) if is_plain else node.with_attrs(N=len(live))
        nodes[name] = node
    new = replace(
        graph.with_nodes(nodes[name] for name in graph.nodes if name in nodes),
        results=tuple(result._replace(ref=moved(result.ref)) for result in graph.results),
        control_results={k: n for k, n in graph.control_results.items() if n not in dead},
    )
    return _without_leftovers(context, graph, new)


def _copy(nodes: Mapping[str, Node], node: Node, waits: tuple[str, ...]) -> Node:
    """Freezing leaves a RefSwitch on what is now a constant."""
    source = node.inputs[0]
    is_reference = node.op.startswith("Ref") and any(
        map(dtypes.is_reference, nodes[source.node].output_dtypes()[source.port :][:1])
    )
    new = with_op(node, "RefIdentity" if is_reference else "Identity", [source], T=node.attr("T"))
    return new.moved(new.inputs, tuple(dict.fromkeys((*node.controls, *waits))))


def _waits(nodes: Mapping[str, Node], predicate: Ref) -> tuple[str, ...]:
    """A constant that waits for something passes that on to the Switch."""
    behind = reachable([nodes[predicate.node]], lambda n: (nodes[ref.node] for ref in n.inputs))
    is_free = all(node.op in ("Const", "Identity") and not node.controls for node in behind)
    return () if is_free else (predicate.node,)


def _without_leftovers(context: PassContext, old: Graph, new: Graph) -> Graph:
    """Drop what only the dead side used, and the unused ends of the live one."""
    guarded, fed = inside_control_flow(old), {ref.node for ref in context.fed(old)}
    roots = [
        name
        for name, node in new.nodes.items()
        if name in context.exported(old)
        or not is_removable(node)
        or not (old.consumers[name] or name in guarded)
    ]
    return only(new, new.upstream([*roots, *fed, *new.exits()]))


def with_flags_passed_in(
    context: PassContext, each: list[edit.Editor], values: Mapping[Tensor, Array]
) -> ir.Model:
    """Make a constant of each argument that steers a branch, if every caller passes the same."""
    meta = context.meta
    editors = {editor.function: editor for editor in each}
    steering: dict[str, set[str]] = {}
    for name in meta.callees_first:
        function = meta.functions[name]
        roots = [tensor.node.name for _, tensor in choosers(editors[name])]
        for node in function.nodes.values():
            for callee in filter(steering.get, meta.callees(node)):
                pairs = zip(
                    meta.functions[callee].args, bound_inputs(meta, node) or (), strict=False
                )
                roots += (ref.node for arg, ref in pairs if arg in steering[callee])
        steering[name] = read_by(function, roots).intersection(function.args)
    for name in (name for name, args in steering.items() if args and _is_private(meta, name)):
        for slot, arg in enumerate(meta.functions[name].args):
            flag = editors[name].nodes[arg]
            if arg in steering[name] and flag.users:
                given = {
                    _passed(meta, editors[g.name], call, slot, values)
                    for g, call in meta.callers[name]
                }
                if len(given) == 1 and (value := given.pop()) is not None:
                    editors[name].redirect(flag, edit.constant(value, flag.outputs[0].dtype))
    return edit.apply(context, editors.values())


def _is_private(meta: ir.MetaGraph, name: str) -> bool:
    """Whether only nodes of the model call a function, and not Python or TensorFlow's optimiser."""
    objects, attrs = meta.source.object_graph_def, meta.functions[name].attrs
    is_paired = any(key in attrs for key in (IMPLEMENTS, *PARTNERS))
    return name not in objects.concrete_functions and not is_paired


def _passed(
    meta: ir.MetaGraph, editor: edit.Editor, call: Node, slot: int, values: Mapping[Tensor, Array]
) -> float | None:
    refs = (bound_inputs(meta, call) or ())[slot:]
    if not refs or (call.op in WHILE_OPS and not is_invariant(meta, call, slot)):
        return None
    return _scalar(Tensor(editor.nodes[refs[0].node], refs[0].port), values)


def _scalar(tensor: Tensor, values: Mapping[Tensor, Array]) -> float | None:
    value = values.get(tensor, tensor.value)
    if value is None or value.ndim or value.dtype.kind not in "biuf":
        return None
    number: float = value.item()
    return number
