"""Choosing what to run in each model, and matching AFTER's part to BEFORE's."""

from dataclasses import replace

from graphpass.analysis import startup
from graphpass.analysis.selection import Selection, select_signatures
from graphpass.devices.clusters import formed_clusters
from graphpass.io.shards import require_shards
from graphpass.ir import MetaGraph, Model
from graphpass.ir.validate import require_valid
from graphpass.messages.errors import OptionError
from graphpass.verification.running.subject import SelectedModel, subject_of


def selected(model: Model, selection: Selection) -> SelectedModel:
    """The part of a model that the user chose. Raises `GraphpassError`."""
    require_valid(model)
    require_shards(model)
    try:
        meta = model.metagraph(selection.tags)
    except OptionError:
        # Tags that name the TPU form of a model also name the plain form, and the reverse.
        alike = _tagged_alike(model, selection.tags) if selection.tags is not None else []
        if not alike:
            raise
        meta = alike[0]
    return subject_of(model, meta, select_signatures(model, meta, selection))


def for_tpu(model: Model, selection: Selection) -> Selection:
    """Without --tags, the one MetaGraph that has clusters is the one that was meant."""
    found = [meta for meta in model.metagraphs if formed_clusters(meta)]
    if selection.tags is None and len(found) == 1 < len(model.metagraphs):
        return replace(selection, tags=found[0].tags)
    return selection


def counterpart(before: SelectedModel, model: Model) -> SelectedModel | None:
    """The part of `model` that should behave like `before`; None if it has no such MetaGraph."""
    require_valid(model)
    require_shards(model)
    model = model.with_op_libraries(before.model.files.op_libraries)
    both_saved = before.model.kind == model.kind == "savedmodel"
    alike = _tagged_alike(model, before.meta.tags) if both_saved else [model.metagraph()]
    if not alike:
        return None
    # Beside a plain MetaGraph, the one for the TPU is what a conversion made.
    meta = next((meta for meta in alike if "tpu" in meta.tags), alike[0])
    by_tensors = "" in before.entries or not (meta.signatures or both_saved)
    if by_tensors:
        own = meta.signatures if "" in before.entries else {}
        signatures = [own.get(name, entry.signature) for name, entry in before.entries.items()]
    else:
        signatures = [meta.signatures[name] for name in before.entries if name in meta.signatures]
    after = subject_of(model, meta, signatures)
    needs_init_op = startup.inherits_init_op(before.model, before.meta, model)
    return replace(after, initializers=()) if needs_init_op else after


def _tagged_alike(model: Model, tags: tuple[str, ...]) -> list[MetaGraph]:
    return [meta for meta in model.metagraphs if {*meta.tags, "tpu"} == {*tags, "tpu"}] or [
        # Converting for a TPU drops the tag `gpu`.
        meta
        for meta in model.metagraphs
        if {*meta.tags} == {*tags, "tpu"} - {"gpu"}
    ]
