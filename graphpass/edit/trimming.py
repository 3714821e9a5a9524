"""Cut a model down to some of its top-level nodes, and make its records agree."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from graphpass.edit.context import PassContext
from graphpass.edit.metagraph_def import with_metagraph_def
from graphpass.io.read import checkpoint_files
from graphpass.ir import Graph, MetaGraph, Model, Ref
from graphpass.ir.metagraph import INIT_SIGNATURE, strings_in
from graphpass.ir.signature import decode_signature
from graphpass.messages.errors import NotApplicableError
from graphpass.ops.calls import functions_needed
from graphpass.schema.messages import Message

_FLOW_CONTEXTS = ("cond_context", "while_context")


class Saver(NamedTuple):
    """The names that a SaverDef gives."""

    save_tensor: str
    restore_op: str


def require_entry(context: PassContext) -> None:
    if context.meta.source.object_graph_def.nodes and not context.meta.signatures:
        raise NotApplicableError(
            "it has no signature, so only its Python objects can be called, and those would be "
            "lost; export it with `signatures=`"
        )
    if not any(signature.fetched for signature in context.chosen):
        raise NotApplicableError("it has no outputs; name some with --outputs")


def named_in(blob: bytes, graph: Graph) -> list[str]:
    """The nodes that one entry of a collection names."""
    names = (Ref.parse(text).node for text in strings_in(blob))
    return [name for name in names if name in graph.nodes]


def trimmed(
    model: Model, meta: MetaGraph, signatures: Collection[str], saver: Saver | None
) -> Model:
    """`model` with the graphs of `meta`, these signatures, and no object graph.

    Whatever names a node that is gone goes too. Without a `saver`, so does the checkpoint.
    """
    old, graph = model.metagraphs[0], meta.graph
    needed = functions_needed(meta, graph.nodes.values())
    meta = replace(meta, functions={n: f for n, f in meta.functions.items() if n in needed})

    def agree(proto: Message) -> None:
        proto.ClearField("object_graph_def")
        for name in list(proto.signature_def):
            fetched = decode_signature(name, proto.signature_def[name]).fetched
            is_whole = all(ref.node in graph.nodes for ref in fetched)
            if name == INIT_SIGNATURE or not (
                name in signatures if name in old.signatures else is_whole
            ):
                del proto.signature_def[name]
        for key in list(proto.collection_def):
            if not _filter_collection(proto.collection_def[key], old.graph, graph):
                del proto.collection_def[key]
        if INIT_SIGNATURE in old.source.signature_def and old.init_nodes:
            # Without objects, tf.saved_model.load would take it for a signature, and feed no asset.
            proto.collection_def["saved_model_main_op"].node_list.value[:] = old.init_nodes[:1]
        if saver is None:
            proto.ClearField("saver_def")
            # From this, TensorFlow's Python loaders would try to build a saver of their own.
            proto.collection_def.pop("saveable_objects", None)
        elif saver != (proto.saver_def.save_tensor_name, proto.saver_def.restore_op_name):
            proto.saver_def.save_tensor_name, proto.saver_def.restore_op_name = saver
            proto.saver_def.sharded, proto.saver_def.version = False, proto.saver_def.V2
        listed = proto.graph_def.library.registered_gradients
        for index in reversed(range(len(listed))):
            if listed[index].gradient_func not in needed:
                del listed[index]

    files = model.files
    if files.folder is not None and old.source.object_graph_def.nodes:
        files = replace(files, omitted=files.omitted | {files.folder / "keras_metadata.pb"})
    if saver is None:
        omitted = files.omitted.union(checkpoint_files(model))
        files = replace(files, checkpoint=None, shards={}, omitted=omitted)
    return with_metagraph_def(replace(model, metagraphs=(meta,), files=files), agree)


def without_flow_contexts(context: PassContext) -> PassContext:
    """Drop the records with which Python builds further ops in a TF1 loop or branch.

    They name every node of one, so none could be removed. Running the graph does not need them.
    """
    keys = [key for key in _FLOW_CONTEXTS if key in context.meta.source.collection_def]

    def drop(proto: Message) -> None:
        for key in keys:
            del proto.collection_def[key]

    return replace(context, model=with_metagraph_def(context.model, drop)) if keys else context


def with_collections_filtered(model: Model, before: Graph) -> Model:
    """`model` without the entries of collections that name a node which only `before` has."""
    meta = model.metagraphs[0]

    def agree(proto: Message) -> None:
        for key in list(proto.collection_def):
            if not _filter_collection(proto.collection_def[key], before, meta.graph):
                del proto.collection_def[key]

    return with_metagraph_def(model, agree) if meta.source.collection_def else model


def _filter_collection(collection: Message, before: Graph, after: Graph) -> bool:
    """Remove the entries that name a lost node; False if that leaves none."""
    kind = collection.WhichOneof("kind")
    if kind not in ("node_list", "bytes_list", "any_list"):
        return True
    values = getattr(collection, kind).value
    had_some = bool(values)
    for index in reversed(range(len(values))):
        if kind == "node_list":
            names = [Ref.parse(values[index]).node]
        else:
            names = named_in(values[index] if kind == "bytes_list" else values[index].value, before)
        if any(name not in after.nodes for name in names):
            del values[index]
    return bool(values) or not had_some


def without_objects(model: Model) -> Model:
    """`model` with all that a session runs, so that `tf.saved_model.load` takes it as a TF1 one."""
    meta, names = model.metagraphs[0], model.metagraphs[0].source.saver_def
    saver = Saver(names.save_tensor_name, names.restore_op_name) if model.files.checkpoint else None
    return trimmed(model, meta, meta.signatures, saver)
