"""Change what a MetaGraph records beside its graph: signatures, collections, saver, objects."""

from collections.abc import Callable
from dataclasses import replace

from graphpass.io.checkpoint import read_index
from graphpass.ir import Files, MetaGraph, Model
from graphpass.ir.decode import decode_model
from graphpass.ir.encode import encode_model
from graphpass.messages.errors import NotApplicableError
from graphpass.schema.messages import Message


def with_metagraph_def(model: Model, change: Callable[[Message], None]) -> Model:
    """A model of one MetaGraph, after `change` has edited a copy of its MetaGraphDef."""
    proto = encode_model(model)
    if model.kind == "graphdef":
        return _read_again(model, proto)
    change(proto.meta_graphs[0] if model.kind == "savedmodel" else proto)
    return _read_again(model, proto)


def with_records(model: Model, change: Callable[[Message], None]) -> Model:
    """As `with_metagraph_def`, for a `change` that leaves the graphs alone. It is quicker."""
    meta = model.metagraphs[0]
    if model.source is None or model.kind == "graphdef":
        # No file holds these records, but a check can go by them.
        change(own := type(meta.source)())
        return replace(model, metagraphs=(replace(meta, source=own),))
    source = type(model.source)()
    source.CopyFrom(model.source)
    change(own := source.meta_graphs[0] if model.kind == "savedmodel" else source)
    return replace(model, metagraphs=(replace(meta, source=own),), source=source)


def with_rewritten_metagraph(model: Model, meta: MetaGraph, part: Model) -> Model:
    """`model` with `part`, a rewrite of `alone(model, meta)`, in place of that MetaGraph.

    The files lose nothing, since the other MetaGraphs share them.
    """
    if len(model.metagraphs) == 1:
        return part
    if part.files.folder != model.files.folder:
        model = replace(model, files=_with_all_tensors(model, part))
    elif part.files.written:
        model = replace(model, files=replace(model.files, written=part.files.written))
    proto = encode_model(model)
    proto.meta_graphs[model.metagraphs.index(meta)].CopyFrom(encode_model(part).meta_graphs[0])
    return _read_again(model, proto)


def _with_all_tensors(model: Model, part: Model) -> Files:
    """The files of `part`, if the other MetaGraphs can use its new checkpoint."""
    old, new = (read_index(one.files.checkpoint or "") for one in (model, part))
    if old and not (new and new.entries.keys() >= old.entries.keys()):
        raise NotApplicableError(
            f"{model.label}: its other MetaGraphs need weights that these passes remove; run the "
            "passes that add weights in a command of their own"
        )
    return replace(part.files, kept_tensors=None, omitted=frozenset())


def _read_again(model: Model, proto: Message) -> Model:
    read = decode_model(proto, text=model.text, files=model.files)
    return replace(model, metagraphs=read.metagraphs, source=read.source)
