"""Dropping what a shrunken model carries along and does not use. Each step can fail a check."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

from graphpass.analysis.variables import resource_name
from graphpass.edit.metagraph_def import with_metagraph_def
from graphpass.edit.saver import restore_steps
from graphpass.edit.trimming import Saver, trimmed
from graphpass.io.checkpoint import read_index
from graphpass.io.companions import companions, needed_files
from graphpass.io.read import checkpoint_files
from graphpass.io.tensor_data import OBJECT_GRAPH_KEY
from graphpass.ir import Model, Ref
from graphpass.ir.decode import decode_model
from graphpass.ir.encode import encode_model
from graphpass.ir.tensors import constant_tensor
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.messages import Message, message_class

LOADED_COLLECTIONS = re.compile(
    r"(\w+_)?variables|(cond|while)_context|global_step|saved_model_assets|saveable_objects"
)


def extra_files(model: Model) -> list[Path]:
    """The files of a SavedModel's folder that loading does not need."""
    if model.files.folder is None:
        return []
    needed, files = needed_files(model), companions(model, Path()).copies.values()
    return [p for p in files if p.is_file() and needed.isdisjoint((p, *p.parents))]


def with_extra_files(model: Model, spared: Collection[Path] = ()) -> Model:
    """The model with no extra file but these, and no empty folder."""
    if model.files.folder is None:
        return model
    paths, dropped = companions(model, Path()).copies.values(), set(extra_files(model))
    needed, dropped = needed_files(model), dropped.difference(spared)
    kept = [p for p in paths if p not in dropped and (p.is_file() or p in needed)]
    lost = set(paths).difference(kept, *(path.parents for path in kept))
    files = replace(model.files, omitted=model.files.omitted | lost)
    return replace(model, files=files) if lost else model


def without_idle_setup(model: Model) -> Model:
    """The model without the initialisers, and their assets, of what no signature uses."""
    meta, graph = model.metagraphs[0], model.metagraphs[0].graph
    if meta.source.object_graph_def.nodes or not (meta.signatures and meta.init_nodes):
        return model

    def state_under(names: Collection[str]) -> set[tuple[str, str]]:
        nodes = (graph.nodes[name] for name in graph.upstream(names))
        held = (n for n in nodes if not n.inputs and any(map(dtypes.is_handle, n.output_dtypes())))
        return set(map(resource_name, held))

    def members(name: str) -> tuple[str, ...]:
        return graph.nodes[name].controls if graph.nodes[name].op == "NoOp" else ()

    named = [ref.node for s in meta.signatures.values() for ref in (*s.fed, *s.fetched)]
    setup = set(reachable(filter(graph.nodes.__contains__, meta.init_nodes), members))
    states = {name: state_under([name]) for name in setup if graph.nodes[name].op != "NoOp"}
    linked: dict[tuple[str, str], set[tuple[str, str]]] = {}
    for group in states.values():
        for state in group:
            linked.setdefault(state, set()).update(group)
    used = set(reachable(state_under(named), lambda state: linked.get(state, ())))
    idle = {name for name, group in states.items() if group and group.isdisjoint(used)}
    graph = graph.with_nodes(
        replace(n, controls=tuple(c for c in n.controls if c not in idle)) if n.name in setup else n
        for n in graph.nodes.values()
    )
    run = graph.upstream([*named, *(setup - idle), *meta.restore_nodes])

    def drop(proto: Message) -> None:
        _keep(proto.asset_file_def, lambda asset: Ref.parse(asset.tensor_info.name).node in run)
        if "saved_model_assets" in proto.collection_def:
            parse = message_class("tensorflow.AssetFileDef").FromString
            _keep(
                proto.collection_def["saved_model_assets"].any_list.value,
                lambda one: Ref.parse(parse(one.value).tensor_info.name).node in run,
            )
        if "table_initializer" in proto.collection_def:
            names = proto.collection_def["table_initializer"].node_list.value
            _keep(names, lambda name: Ref.parse(name).node not in idle)

    return with_metagraph_def(replace(model, metagraphs=(meta.with_graphs([graph]),)), drop)


def without_objects(model: Model) -> Model:
    """The model without its Python objects, uncalled functions, and a saver of nothing."""
    meta = model.metagraphs[0]
    saver = Saver(meta.source.saver_def.save_tensor_name, meta.source.saver_def.restore_op_name)
    items, others = restore_steps(meta) if meta.restore_nodes else ([], [])
    bare = trimmed(model, meta, meta.signatures, saver if items or others else None)
    # A MetaGraph without a saver may still be given its checkpoint by the one who loads it.
    restores = any(has(op, Trait.RESTORES) for op in bare.metagraphs[0].ops)
    return replace(bare, files=model.files) if restores and not meta.restore_nodes else bare


def without_unread_tensors(model: Model) -> Model:
    """The model with only those entries of its checkpoint that a constant names."""
    meta, files = model.metagraphs[0], model.files
    if not files.checkpoint or not (index := read_index(files.checkpoint, any_byte_order=True)):
        return model
    tensors = filter(None, map(constant_tensor, meta.nodes()))
    keys = {key for tensor in tensors for key in tensor.string_val}
    keys |= {OBJECT_GRAPH_KEY.encode()} if meta.source.object_graph_def.nodes else set()
    kept = keys & {key.encode(errors="surrogateescape") for key in index.entries}
    if kept or any(has(op, Trait.RESTORES) for op in meta.ops):
        return replace(model, files=replace(files, kept_tensors=frozenset(kept)))
    omitted = files.omitted.union(checkpoint_files(model))
    return replace(model, files=replace(files, checkpoint=None, shards={}, omitted=omitted))


def without_debug_info(model: Model) -> Model:
    """The model without source lines, earlier names, and the fields that TensorFlow skips."""
    proto = type(whole := encode_model(model))()
    proto.CopyFrom(whole)
    proto.DiscardUnknownFields()
    top = proto.meta_graphs[0] if model.kind == "savedmodel" else proto
    graph_def = top if model.kind == "graphdef" else top.graph_def
    graph_def.ClearField("debug_info")
    for node in _node_defs(graph_def):
        node.ClearField("experimental_debug_info")
    return decode_model(proto, text=model.text, files=model.files)


def without_unused_op_defs(model: Model) -> Model:
    def drop(proto: Message) -> None:
        ops = {node.op for node in _node_defs(proto.graph_def)}
        _keep(proto.meta_info_def.stripped_op_list.op, lambda op: op.name in ops)

    return with_metagraph_def(model, drop)


def without_unread_collections(model: Model) -> Model:
    """The model without the data that its author attached, and that no loader reads."""

    def drop(proto: Message) -> None:
        proto.meta_info_def.ClearField("any_info")
        for key, held in list(proto.collection_def.items()):
            if not (held.node_list.value or LOADED_COLLECTIONS.fullmatch(key)):
                del proto.collection_def[key]

    return with_metagraph_def(model, drop)


def _node_defs(graph_def: Message) -> Iterator[Message]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def _keep(repeated: Message, wanted: Callable[[Message], bool]) -> None:
    for index in reversed(range(len(repeated))):
        if not wanted(repeated[index]):
            del repeated[index]
