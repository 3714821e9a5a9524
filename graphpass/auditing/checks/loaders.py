"""Loaders: what Python's `tf.saved_model.load` refuses, though TF Serving may serve it."""

from collections import Counter
from collections.abc import Iterator

from graphpass.auditing import structures
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit
from graphpass.auditing.imports import (
    DEBUG_INFO,
    has_bad_debug_info,
    lost_in_collections,
    recursive_functions,
    reference_outputs,
)
from graphpass.auditing.object_graph import Kind, is_loaded_as_objects
from graphpass.auditing.rule import EXPORT_AGAIN, REVIVE, rule, transform
from graphpass.io.checkpoint import OBJECT_GRAPH_KEY, CheckpointIndex
from graphpass.ir import Signature
from graphpass.ir.metagraph import INIT_SIGNATURE
from graphpass.messages.wording import shape_text
from graphpass.ops.symbolic.facts import conflict

_FIX = f"Run {transform(REVIVE)}."
_FAILS = "tf.saved_model.load fails:"


@rule("STR013", "error", EXPORT_AGAIN)
def stale_object_graph(subject: AuditedGraph) -> Iterator[Hit]:
    """The object graph is at odds with the function library, or with itself.

    `tf.saved_model.load` rebuilds the model from the object graph and fails, although TF Serving,
    which ignores it, may still work. Renaming or removing a function has this effect.
    """
    fix = f"For `tf.saved_model.load`, run {transform(REVIVE)}; or export the model again."
    for one in (one for one in subject.obstacles if one.kind == "malformed"):
        yield Hit(one.message, one.function, fix=fix, repair=REVIVE)


@rule("LDR001", "warning", _FIX)
def optimizer_slots(subject: AuditedGraph) -> Iterator[Hit]:
    """The model was saved with a Keras 2 optimiser, whose slots today's TensorFlow cannot rebuild.

    `tf.saved_model.load` fails with "'_UserObject' object has no attribute 'add_slot'", unless
    `tf-keras` is installed.
    """
    return _obstacles(subject, "slots")


@rule("LDR002", "warning", _FIX)
def unknown_type(subject: AuditedGraph) -> Iterator[Hit]:
    """A function or an object needs a type that stock TensorFlow does not have.

    `tf.saved_model.load` fails with "has not been registered", even if no signature uses it, unless
    the package that defines it was imported first. Every TF-Agents policy has such a function,
    which returns a distribution of TensorFlow Probability.
    """
    return _obstacles(subject, "type")


@rule("LDR003", "warning", _FIX)
def function_not_rebuilt(subject: AuditedGraph) -> Iterator[Hit]:
    """Python cannot rebuild one of the model's functions.

    `tf.saved_model.load` rebuilds them all, used or not. It fails on a function that calls itself,
    on a trace whose arguments do not fit the recorded parameters, and on a name that Python does
    not allow. It gives no signature that the object graph lacks.
    """
    yield from _obstacles(subject, "function")
    if subject.model.kind == "savedmodel":
        for name in recursive_functions(subject.meta):
            is_used = name in subject.anything.paths
            fix = "Export the model with a loop in place of the recursion." * is_used
            yield Hit(
                f"{_FAILS} this function calls itself",
                name,
                "",
                None,
                fix,
                None,
                REVIVE * (not is_used),
            )


@rule("LDR004", "warning", _FIX)
def objects_not_restored(subject: AuditedGraph) -> Iterator[Hit]:
    """The checkpoint does not fit the objects that `tf.saved_model.load` rebuilds.

    That loader ignores the restore op. It needs a checkpoint even for a model without variables,
    and finds each variable's value by its path from the root. A saver that another package
    registers is passed over, which leaves its variables empty.
    """
    model, index = subject.model, subject.checkpoint
    if not is_loaded_as_objects(model) or model.files.folder is None:
        return
    yield from _obstacles(subject, "checkpoint")
    has_variables = any(n.HasField("variable") for n in subject.meta.source.object_graph_def.nodes)
    if model.files.checkpoint is None and not subject.variables:
        yield Hit(f"{_FAILS} variables/variables.index is missing", repair=REVIVE)
    elif not isinstance(index, CheckpointIndex) or subject.stored_objects is not None:
        return
    elif has_variables or OBJECT_GRAPH_KEY in index.entries:
        yield Hit(f"{_FAILS} the checkpoint has no readable object graph", repair=REVIVE)


@rule("LDR005", "warning", "Export the model again with other inputs or outputs.")
def signature_not_imported(subject: AuditedGraph) -> Iterator[Hit]:
    """`tf.saved_model.load` cannot make a function of a TF1 signature.

    One such signature fails the whole load. A function cannot return a TF1 variable by reference,
    take one tensor twice, or have two keys that are one name in Python. An output must also fit the
    shape that the signature declares.
    """
    if subject.model.kind != "savedmodel" or is_loaded_as_objects(subject.model):
        return
    for name, signature in subject.meta.signatures.items():
        start = f"{_FAILS} signature {name}"
        for ref in reference_outputs(subject.meta, signature):
            yield Hit(f"{start} returns a variable by reference", "", ref.node, repair=REVIVE)
        for fault, node in _signature_faults(subject, signature):
            yield Hit(f"{start} {fault}", "", node)


@rule("LDR006", "warning", _FIX)
def stale_record(subject: AuditedGraph) -> Iterator[Hit]:
    """A collection or the init op names the wrong thing, or the debug information is damaged.

    Python fails on a collection that names a lost node, and on an init op that is a tensor.
    Removing nodes from a MetaGraph by hand leaves such a collection.
    """
    if subject.model.kind != "savedmodel":
        return
    loader = (
        "tf.compat.v1.saved_model.load fails:" if is_loaded_as_objects(subject.model) else _FAILS
    )
    for key, _, name in lost_in_collections(subject.meta):
        yield Hit(
            f"{loader} the collection {key} names {name}, which does not exist", repair=REVIVE
        )
    source = subject.meta.source
    named = [
        i.name
        for key, one in source.signature_def.items()
        if key == INIT_SIGNATURE
        for i in one.outputs.values()
    ]
    if not named and "saved_model_main_op" in source.collection_def:
        named += source.collection_def["saved_model_main_op"].node_list.value
    for name in (name for name in named if ":" in name):
        yield Hit(
            f"{loader} the init op is the tensor {name}", fix="Export the model with an op there."
        )
    if subject.first and has_bad_debug_info(subject.model):
        yield Hit(f"{_FAILS} {DEBUG_INFO} is damaged", repair=REVIVE)


def _obstacles(subject: AuditedGraph, *kinds: Kind) -> Iterator[Hit]:
    for one in subject.obstacles if is_loaded_as_objects(subject.model) else ():
        if one.kind in kinds:
            yield Hit(f"{_FAILS} {one.message}", one.function, repair=REVIVE)


def _signature_faults(subject: AuditedGraph, signature: Signature) -> Iterator[tuple[str, str]]:
    fed = Counter(ref for info in signature.inputs.values() for ref in info.refs)
    yield from ((f"takes {ref} under several keys", ref.node) for ref in fed if fed[ref] > 1)
    try:
        structures.keywords_of(
            key for key, one in signature.inputs.items() if one.encoding == "dense"
        )
    except ValueError as error:
        yield f"cannot be called, as {error}", ""
    for key, info in (*signature.inputs.items(), *signature.outputs.items()):
        try:
            if info.encoding == "composite" and info.source is not None:
                structures.require_known_type(info.source.composite_tensor.type_spec)
        except ValueError as error:
            yield f"gives {key} {error}", ""
    for key, info in signature.outputs.items():
        if info.encoding == "dense" and info.refs[0].node in subject.meta.graph.nodes:
            # A shape that is left out reads as a scalar's.
            declared = (
                info.shape if info.source is None or info.source.HasField("tensor_shape") else ()
            )
            if conflict(declared, sizes := subject.shapes.top[info.refs[0]].sizes):
                fault = f"declares {key} as {shape_text(declared)}, which is {shape_text(sizes)}"
                yield fault, info.refs[0].node
