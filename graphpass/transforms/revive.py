"""The `revive` pass."""

from dataclasses import replace

import numpy as np

from graphpass.auditing import imports
from graphpass.auditing.object_graph import is_loaded_as_objects
from graphpass.edit.context import PassContext
from graphpass.edit.metagraph_def import with_metagraph_def, with_records
from graphpass.edit.trimming import without_objects
from graphpass.io.checkpoint import OBJECT_GRAPH_KEY, read_index
from graphpass.io.new_files import NewTensor, with_new_files
from graphpass.ir import MetaGraph, Model
from graphpass.ir.edit import without_orphans
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import counted, listed
from graphpass.schema import dtypes
from graphpass.schema.messages import Message
from graphpass.transforms.copy_fed_outputs import with_outputs_copied
from graphpass.transforms.loadable_objects import with_loadable_objects
from graphpass.transforms.outcome import Outcome


def revive(context: PassContext) -> Outcome:
    """Make `tf.saved_model.load` take an old model, with no other package than TensorFlow.

    It drops only what is in the way: the slots of a Keras 2 optimiser that no function uses,
    functions with a type or an op that TensorFlow lacks, and entries of collections that name
    nothing. A TF1 signature that returns a variable by reference returns a copy. If a signature's
    own objects are at fault, the model keeps its signatures and loses its other attributes.
    """
    model, done, notes = context.model, list[str](), list[str]()
    if model.kind != "savedmodel":
        raise NotApplicableError("it is no SavedModel; `-p to-saved-model` makes one")
    unusable = _unusable_functions(context.meta)
    if is_loaded_as_objects(model):
        model = _with_objects_mended(model, unusable, done, notes)
    if dropped := unusable & model.metagraphs[0].functions.keys():
        meta = model.metagraphs[0]
        kept = {name: one for name, one in meta.functions.items() if name not in dropped}
        model = replace(model, metagraphs=(replace(meta, functions=kept),))
        done.append(f"dropped {counted(len(dropped), 'function')} that Python cannot import")
    model = _with_records_mended(model, done)
    meta = model.metagraphs[0]
    if not is_loaded_as_objects(model):
        found = {n: imports.reference_outputs(meta, one) for n, one in meta.signatures.items()}
        if count := sum(map(len, found.values())):
            model = with_outputs_copied(model, found)
            done.append(f"copied {counted(count, 'output')} that referred to a variable")
    return Outcome(model, "; ".join(done) or "nothing is in the way", tuple(notes))


def _unusable_functions(meta: MetaGraph) -> set[str]:
    """Those that Python cannot import, or that call one, and that a session never runs."""
    unknown = (
        name
        for name, function in meta.functions.items()
        if any(n.spec is None and n.name not in function.args for n in function.nodes.values())
    )
    found = meta.with_callers([*unknown, *imports.recursive_functions(meta)])
    return set(found).difference(meta.functions_under(meta.graph.nodes.values()))


def _with_objects_mended(
    model: Model, unusable: set[str], done: list[str], notes: list[str]
) -> Model:
    meta, prefix = model.metagraphs[0], model.files.checkpoint
    mended = with_loadable_objects(meta, read_index(prefix) if prefix else None, unusable)
    if mended is None:
        if not meta.signatures:
            raise NotApplicableError(
                "it has no signature, and none of its objects can be kept; export it again"
            )
        done.append("dropped the object graph, as what the signatures need of it is at fault")
        notes.append("`tf.saved_model.load` now gives `.signatures`, and no other attribute")
        return without_objects(model)
    if mended.saved != meta.source.object_graph_def:
        model = with_records(model, lambda proto: proto.object_graph_def.CopyFrom(mended.saved))
        model = replace(model, metagraphs=(without_orphans(meta, model.metagraphs[0]),))
    if prefix is None:
        # A server ran no restore op so far, and would now find a checkpoint.
        model = with_records(model, lambda proto: proto.ClearField("saver_def"))
    if mended.stored is not None:
        listing = np.array(mended.stored.SerializeToString(deterministic=True), object)
        model = with_new_files(
            model, {OBJECT_GRAPH_KEY.encode(): NewTensor(listing, dtypes.STRING)}
        )
    done += mended.done
    if mended.lost:
        notes.append(f"`tf.saved_model.load` does not give {listed(mended.lost)}")
    return model


def _with_records_mended(model: Model, done: list[str]) -> Model:
    meta, files = model.metagraphs[0], model.files
    # A model that has lost its init op does not work without it.
    lost = [one for one in imports.lost_in_collections(meta) if not one[0].endswith("_op")]

    def drop(proto: Message) -> None:
        for key, position, _ in reversed(lost):
            collection = proto.collection_def[key]
            del (collection.node_list.value or collection.bytes_list.value)[position]

    if files.folder and imports.has_bad_debug_info(model):
        omitted = files.omitted | {files.folder / imports.DEBUG_INFO}
        model = replace(model, files=replace(files, omitted=omitted))
        done.append(f"dropped {imports.DEBUG_INFO}")
    if lost:
        model = with_metagraph_def(model, drop)
        done.append(f"dropped {listed(name for *_, name in lost)} from collections")
    return model
