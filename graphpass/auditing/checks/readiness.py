"""Structure: whatever a request uses must have been prepared by loading."""

from collections.abc import Iterator

from graphpass.analysis.flow import Frame
from graphpass.analysis.startup import has_init_op
from graphpass.analysis.variables import is_mirror, read_only_variables
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, Severity, at
from graphpass.auditing.reach import reach_from
from graphpass.auditing.readiness import OTHER_KINDS, TABLE, VARIABLE, Kind, Readiness, Use
from graphpass.auditing.rule import rule
from graphpass.schema import dtypes
from graphpass.schema.families import REFERENCE_VARIABLE_OPS


@rule(
    "STR017",
    "error",
    "Track the variable from the saved object; export a Keras 3 model with `model.export` or "
    "`keras.export.ExportArchive`.",
)
def unrestored_variable(subject: AuditedGraph) -> Iterator[Hit]:
    """A signature uses a variable that neither the restore op nor the init op gives a value.

    TF Serving fails each request with "Could not find variable", even where `tf.saved_model.load`
    works, as it does for a Keras 3 model saved inside a `tf.Module`. It is a warning where a
    request may assign or test the variable first, and in graphs whose caller runs the initialisers.
    """
    meta, state = subject.meta, _readiness(subject, VARIABLE)
    yield from _unset_inside_functions(subject, state)
    unset = [node for node in subject.variables if state.preparer(node) != "loading"]
    if not unset:
        return
    untouched = read_only_variables(meta, {node.name for node in subject.loading.own})
    for node in (node for node in unset if node.name in untouched or state.is_dropped(node)):
        is_assigned = state.preparer(node) == "request"
        if is_mirror(node) and is_assigned:
            continue
        if not subject.is_servable:
            fix = "Run the graph's initialisers after loading it, or export a SavedModel."
            yield at(meta.graph, node, "loading gives this variable no value", "warning", fix)
        elif is_assigned:
            message = "this variable has no value until a request assigns it"
            yield at(meta.graph, node, message, "warning")
        elif any(_is_served_test(subject, user) for user in meta.graph.consumers[node.name]):
            yield at(meta.graph, node, "a request finds this variable without a value", "warning")
        else:
            yield at(meta.graph, node, "a signature reads this variable, and nothing restores it")


@rule("STR018", "error", "Export the model with the table's initialiser as its init op.")
def uninitialised_table(subject: AuditedGraph) -> Iterator[Hit]:
    """A signature looks up a table that nothing initialises.

    Requests fail with "Table not initialized". Freezing and pruning often drop the initialiser, and
    an anonymous table does not outlive the init op. It is a warning where the graph has an
    initialiser that its caller must run: TF Serving ignores the collection `table_initializer`.
    """
    if not any(map(TABLE.makes, subject.by_op)):
        return
    is_listed = bool(subject.meta.init_nodes) and not has_init_op(subject.meta)
    for graph, node, preparer in _readiness(subject, TABLE).uses():
        if preparer in ("caller", "nothing"):
            by_caller = preparer == "caller" and (is_listed or not subject.is_servable)
            message, fix = "a request looks up this table, and loading does not initialise it", ""
            if node.op.startswith("Anonymous"):
                message = "each request of a session gets a new, empty copy of this anonymous table"
                fix = "Make the table without `experimental_is_anonymous`."
            yield at(graph, node, message, "warning" if by_caller else "error", fix)


@rule("STR021", "error", "Export the model with its inputs fed directly, or prepare it on loading.")
def unprepared_resource(subject: AuditedGraph) -> Iterator[Hit]:
    """A request needs an iterator, a queue or another resource that nothing has prepared.

    It fails with "the iterator has not been initialized", or waits for ever: TF Serving starts no
    queue runner. The same holds for staging areas, barriers, accumulators and tree ensembles, and
    for any resource that loading itself needs. It is a warning where a caller can prepare it, and
    where only loading fills what each request drains.
    """
    severity: Severity = "error" if subject.is_servable else "warning"
    for kind in (*OTHER_KINDS, TABLE, VARIABLE):
        if not any(map(kind.makes, subject.by_op)):
            continue
        state, verb = _readiness(subject, kind), "waits for ever on" if kind.waits else "uses"
        lack = f"{verb} this {kind.noun}, which loading does not prepare"
        references = _references_read(subject, state) if kind is VARIABLE else ()
        for graph, node, preparer in (*state.uses(by_loading=True), *references):
            if preparer != "loading":
                yield at(graph, node, f"loading itself {lack}", severity)
        for graph, node, preparer in state.uses() if kind in OTHER_KINDS else ():
            if preparer in ("caller", "nothing"):
                yield at(graph, node, f"a request {lack}", severity)
            elif preparer == "loading" and kind.drains and not state.is_refilled(node):
                message = f"requests drain this {kind.noun}, which only loading fills"
                yield at(graph, node, message, "warning")


def _references_read(subject: AuditedGraph, state: Readiness) -> Iterator[Use]:
    """The TF1 variables that loading is sure to read: any op that takes one as a value does."""
    top = Frame(subject.meta, subject.meta.graph)
    variables = {node.name for node in top.graph.nodes_of(REFERENCE_VARIABLE_OPS.__contains__)}
    for user in state.loading.own if variables else ():
        for ref, dtype in zip(user.inputs, user.input_dtypes(), strict=False):
            is_read = ref.node in variables and not dtypes.is_reference(dtype)
            if is_read and not subject.is_guarded(top, user):
                node = top.graph.nodes[ref.node]
                yield Use(top.graph, node, state.preparer(node))


def _is_served_test(subject: AuditedGraph, name: str) -> bool:
    return name in subject.served and "Initialized" in subject.meta.graph.nodes[name].op


def _readiness(subject: AuditedGraph, kind: Kind) -> Readiness:
    loading = subject.loading
    if subject.is_servable and not has_init_op(subject.meta):
        # A server does not run the collection of table initialisers.
        loading = reach_from(subject.library, subject.meta.restore_nodes)
    return Readiness(kind, loading, subject.serving, subject.anything)


def _unset_inside_functions(subject: AuditedGraph, state: Readiness) -> Iterator[Hit]:
    """A TF1 model that was saved again by TF2 keeps its reference variables, with no values."""
    ops = ("VariableV2", "VarHandleOp")
    inner = [(g, n) for op in ops for g, n in subject.placed.get(op, ()) if g.name]
    read = {use.node for use in state.uses()} if inner else set()
    for graph, node in inner:
        if graph.name not in subject.serving.paths or (node.op == ops[1] and node not in read):
            continue
        if state.preparer(node) in ("caller", "nothing"):
            which = "reference variable" if node.op == ops[0] else "variable"
            message = f"a function reads this {which}, and nothing restores it"
            fix = "Freeze the TF1 model, or export it with resource variables, before wrapping it."
            severity: Severity | None = None if subject.is_servable else "warning"
            yield at(graph, node, message, severity, fix if node.op == ops[0] else "")
