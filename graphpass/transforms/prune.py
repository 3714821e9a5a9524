"""The `prune` pass."""

from dataclasses import replace

from graphpass import edit
from graphpass.analysis.restoring import Restored
from graphpass.analysis.selection import housekeeping
from graphpass.analysis.variables import resource_name
from graphpass.edit.context import PassContext, captured_constants
from graphpass.edit.editor import edited_graph, editor_of
from graphpass.edit.kept_objects import NO_OBJECTS, methods_of, own_functions
from graphpass.edit.objects import functions_of, has_objects
from graphpass.edit.saver import restored, with_saver
from graphpass.edit.trimming import (
    Saver,
    named_in,
    require_entry,
    trimmed,
)
from graphpass.ir import Graph, MetaGraph, Ref
from graphpass.ir.edit import only
from graphpass.ir.walks import reachable
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import counted, listed
from graphpass.ops import Trait, has
from graphpass.ops.calls import functions_needed
from graphpass.schema import dtypes
from graphpass.schema.families import PLACEHOLDER_OPS, VARIABLE_OPS
from graphpass.transforms.cutting import cut_down
from graphpass.transforms.outcome import Outcome, counts_text

_VARIABLE_COLLECTIONS = ("variables", "local_variables")


def prune(context: PassContext, *, objects: bool = True) -> Outcome:
    """Keep what the chosen signatures or outputs need, with init ops, restore ops and assets.

    The saver and the checkpoint are cut to the variables and tables in use, and `--inputs` become
    placeholders. A saver that does more than copy V2 tensors is kept whole. An assignment to
    what is no variable any more, as freezing leaves behind, goes even if an init op runs it.

    With keys or inner tensors for `--outputs` and `--inputs`, the signatures that have them are cut
    down to those, and still work. Of the Python objects, the variables and tables in use stay, and
    the model's own functions that need no others. `objects=false` drops them all.
    """
    require_entry(context)
    if context.ends.narrows:
        context = cut_down(context)
    editor, stale = edit.editors(context)[0], 0
    for node in editor.order:
        is_stale = has(node.op, Trait.ASSIGNS) and node.inputs[0].node.op == "Const"
        if is_stale and not node.users and node.name not in context.served:
            editor.remove(node)
            stale += 1
    outcome = _pruned(replace(context, model=edit.apply(context, [editor])), objects=objects)
    if stale:
        removed = _summary(context.meta, outcome.model.metagraphs[0])
        notes = (*outcome.notes, f"dropped {counted(stale, 'assignment')} to a constant")
        outcome = outcome._replace(summary=removed, notes=notes)
    if has_objects(context.meta) and not has_objects(outcome.model.metagraphs[0]):
        kept, note = (context.model, ()) if objects else (None, (NO_OBJECTS,))
        outcome = outcome._replace(objects=kept, notes=(*outcome.notes, *note))
    return outcome._replace(makes_runnable=outcome.model is not context.model)


def _pruned(context: PassContext, *, objects: bool) -> Outcome:
    meta, notes = context.meta, []
    graph, cut = _cut_at_inputs(context)
    roots = [ref.node for s in context.chosen for ref in (*s.fetched, *s.fed)]
    roots += [*meta.init_nodes, *(ref.node for ref, _ in meta.assets)]
    try:
        items = restored(meta)
    except NotApplicableError as error:
        items = []
        roots += [*meta.restore_nodes, *meta.save_nodes]
        notes.append(f"the saver was kept whole with all that it restores, as {error}")
    kept = _with_initializers(meta, graph, roots)
    graph = _with_narrowed_groups(context, graph, kept)
    states = {resource_name(graph.nodes[name]) for name in kept}
    needed = [item for item in items if resource_name(item.state) in states]
    is_partial = len(needed) < len(items)
    saver: Saver | None = None
    if meta.restore_nodes and not is_partial:
        saver = Saver(meta.source.saver_def.save_tensor_name, meta.source.saver_def.restore_op_name)
        kept |= graph.upstream([*meta.restore_nodes, *meta.save_nodes])
    signatures = _whole_signatures(context, kept, cut)
    dropped = [name for name in meta.signatures if name not in signatures]
    if not (dropped or cut or is_partial) and _objects_hold_no_more(meta, kept, with_own=objects):
        return _tidied(context, kept, notes)
    if needed and not saver:
        graph, saver = _with_partial_saver(meta, graph, kept, needed)
    else:
        graph = only(graph, kept)
    model = trimmed(context.model, replace(meta, graph=graph), signatures, saver)
    if is_partial and saver:
        keys = frozenset(tensor.key for item in needed for tensor in item.tensors)
        model = replace(model, files=replace(model.files, kept_tensors=keys))
    notes += [f"dropped the signatures {listed(dropped)}"] if dropped else []
    new = model.metagraphs[0]
    had_objects = bool(meta.source.object_graph_def.nodes)
    if _sizes(meta) == _sizes(new) and not (cut or is_partial or dropped or had_objects):
        return Outcome(context.model, "everything is needed", tuple(notes))
    lost = f", among them {len(items) - len(needed):,} that the checkpoint fills"
    return Outcome(model, _summary(meta, new) + lost * is_partial, tuple(notes))


def _sizes(meta: MetaGraph) -> tuple[int, ...]:
    edges = sum(len(node.controls) for node in meta.graph.nodes.values())
    return len(meta.graph.nodes), len(meta.functions), edges


def _summary(old: MetaGraph, new: MetaGraph) -> str:
    nodes = len(old.graph.nodes.keys() - new.graph.nodes.keys())
    functions = len(old.functions) - len(new.functions)
    return f"removed {counts_text((functions, 'function'), (nodes, 'node'))}"


def _cut_at_inputs(context: PassContext) -> tuple[Graph, set[str]]:
    """The graph with a placeholder for each tensor of --inputs, and the names of those."""
    graph, cut = context.meta.graph, set()
    editor = editor_of(context, graph)
    fetched = [ref for signature in context.chosen for ref in signature.fetched]
    read = {*fetched, *(ref for name in context.served for ref in graph.nodes[name].inputs)}
    ported = {ref.node for ref in read if ref.port}
    for info in (info for s in context.chosen if not s.name for info in s.inputs.values()):
        ref = info.refs[0]
        node = editor.nodes[ref.node]
        if node.op in PLACEHOLDER_OPS or node.op == "PlaceholderWithDefault":
            continue
        if ref.port or node.name in ported or not info.dtype:
            raise NotApplicableError(
                f"--inputs names one of several outputs of {node.location}, which no "
                "placeholder can stand for; name a tensor before or after it"
            )
        dtype = dtypes.name(info.dtype)
        editor.replace(
            node, node.copy("Placeholder", inputs=(), controls=(), dtype=dtype, shape=info.shape)
        )
        cut.add(node.name)
    return edited_graph(editor, keep_unused=True), cut


def _with_initializers(meta: MetaGraph, graph: Graph, roots: list[str]) -> set[str]:
    """What `roots` need, and the nodes that fill the variables and tables among that.

    Without a saver, those include the assignments of any restore op that the graph holds.
    """
    chores = housekeeping(meta)
    if meta.restore_nodes:
        chores -= graph.downstream(
            n.name for n in graph.nodes.values() if has(n.op, Trait.RESTORES)
        )
    follows: dict[str, list[str]] = {}
    for name, node in graph.nodes.items():
        if name in chores and node.inputs and (has(node.op, Trait.ASSIGNS | Trait.FILLS_TABLE)):
            follows.setdefault(node.inputs[0].node, []).append(name)
    for key in _VARIABLE_COLLECTIONS:
        collections = meta.source.collection_def
        for blob in collections[key].bytes_list.value if key in collections else ():
            names = named_in(blob, graph)
            for variable in (name for name in names if graph.nodes[name].op in VARIABLE_OPS):
                follows.setdefault(variable, []).extend(names)
    starts = (name for name in roots if name in graph.nodes)
    return set(reachable(starts, lambda n: (*graph.nodes[n].predecessors(), *follows.get(n, ()))))


def _with_narrowed_groups(context: PassContext, graph: Graph, kept: set[str]) -> Graph:
    """A NoOp such as `init`, which callers run by name, joins `kept` with its kept assignments."""
    members = {
        name for name in kept if has(graph.nodes[name].op, Trait.ASSIGNS | Trait.FILLS_TABLE)
    }
    members &= housekeeping(context.meta)
    editor = editor_of(context, graph)
    for node in (node for node in editor.order if node.op == "NoOp"):
        if controls := [control for control in node.controls if control.name in members]:
            members.add(node.name)
            if node.name not in kept:
                editor.replace(node, node.copy(controls=controls))
                kept.add(node.name)
    return edited_graph(editor, keep_unused=True)


def _whole_signatures(context: PassContext, kept: set[str], cut: set[str]) -> list[str]:
    """The chosen signatures; where tensors were chosen instead, those that these leave whole."""
    if all(signature.name for signature in context.chosen):
        return [signature.name for signature in context.chosen]
    graph = context.meta.graph
    return [
        name
        for name, signature in context.meta.signatures.items()
        if kept.issuperset(ref.node for ref in (*signature.fed, *signature.fetched))
        and not cut & graph.upstream(ref.node for ref in signature.fetched)
    ]


def _objects_hold_no_more(meta: MetaGraph, kept: set[str], *, with_own: bool) -> bool:
    """Whether there is an object graph, and it holds only what the signatures and loading use.

    `with_own` lets it hold the model's own functions too.
    """
    saved = meta.source.object_graph_def
    if not saved.nodes:
        return False
    used = functions_needed(meta, (meta.graph.nodes[name] for name in kept))
    methods = [one for at in range(len(saved.nodes)) for one in methods_of(saved, at)]
    for at in (*methods, *(own_functions(saved.nodes[0]) if with_own else ())):
        used.update(functions_of(saved, at) if 0 <= at < len(saved.nodes) else ())
    return used.issuperset(saved.concrete_functions) and kept.issuperset(captured_constants(meta))


def _tidied(context: PassContext, kept: set[str], notes: list[str]) -> Outcome:
    meta = context.meta
    kept = meta.graph.upstream(kept | context.exported(meta.graph))
    if len(kept) == len(meta.graph.nodes):
        return Outcome(context.model, "everything is needed", tuple(notes))
    model = context.with_graphs([only(meta.graph, kept)])
    return Outcome(model, _summary(meta, model.metagraphs[0]), tuple(notes))


def _with_partial_saver(
    meta: MetaGraph, graph: Graph, kept: set[str], needed: list[Restored]
) -> tuple[Graph, Saver]:
    filename = Ref.parse(meta.source.saver_def.filename_tensor_name)
    kept = kept | graph.upstream([filename.node, *(item.state.name for item in needed)])
    graph, save, restore = with_saver(only(graph, kept), filename, needed)
    return graph, Saver(save, restore)
