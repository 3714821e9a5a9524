"""TF Serving refuses a model whose warm-up file names a signature or an input that a pass took."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from graphpass.analysis.selection import Selection, signature_shape
from graphpass.edit.relation import Core, Edit
from graphpass.io.read import WARMUP_FILE, stored_file
from graphpass.ir import MetaGraph, Model
from graphpass.ir.attrs import admits, decode_shape
from graphpass.messages.wording import counted, listed
from graphpass.schema.messages import Message
from graphpass.verification import VerifyOptions

_METHODS = {
    "classify_log": ("/classify",),
    "regress_log": ("/regress",),
    "multi_inference_log": ("/classify", "/regress"),
}
# Before the key of an input that an edit has taken.
_GONE = "\0"


def with_warmup_fitted(
    old: MetaGraph, model: Model, edits: Sequence[Edit], options: VerifyOptions, *, runs: bool
) -> tuple[Model, tuple[str, ...]]:
    """`model`, whose one MetaGraph was `old`, with records that it can answer, and notes.

    A record follows each new name. Where a signature takes something that its records lack, it gets
    new requests of as many rows, which are tried if it `runs`.
    """
    new = model.metagraphs[0]
    is_same = all(
        name in new.signatures and one.inputs.keys() == new.signatures[name].inputs.keys()
        for name, one in old.signatures.items()
    )
    if "serve" not in old.tags or (is_same and not edits):
        return model, ()
    try:
        if not (content := stored_file(model, WARMUP_FILE)):
            return model, ()
        # Its messages are slow to load.
        from graphpass.io.warmup import called_signatures, read_warmup, warmup_bytes

        records = given = list(read_warmup(content))
    except (ValueError, OSError):
        return model, ()  # The audit reports it.
    for edit in edits:
        records = [
            one for record in records for one in _followed(record, called_signatures(record), edit)
        ]
    named = [r for r in records if all(name in new.signatures for name in called_signatures(r))]
    kept, stale = list[Message](), dict[str, set[int]]()
    for record in named:
        names = called_signatures(record)
        if (fitted := _fitted(record, names, old, new)) is not None:
            kept.append(fitted)
        for name in names if fitted is None else ():
            stale.setdefault(name, set()).add(_rows(record))
    if kept == given:
        return model, ()
    lost = counted(len(records) - len(named), "warm-up record")
    notes = [f"dropped {lost} for lost signatures"] * (len(named) < len(records))
    changed = sum(record not in given for record in kept)
    notes += [f"fitted {counted(changed, 'warm-up record')} to the new inputs and names"] * bool(
        changed
    )
    written = {**model.files.written, WARMUP_FILE: warmup_bytes(kept)}
    model = replace(model, files=replace(model.files, written=written))
    if stale:
        from graphpass.verification.warmup import Sizes, with_warmup

        sizes = Sizes(sorted(set().union(*stale.values())), (), {})
        own = replace(options, selection=Selection(signatures=tuple(stale)))
        model, told = with_warmup(model, sizes, own, runs=runs)
        notes += [f"the warm-up records of {listed(stale)} no longer fit, and are replaced", *told]
    return model, tuple(notes)


def _followed(record: Message, names: Sequence[str], edit: Edit) -> Iterator[Message]:
    """The record for each signature that came from the one which it calls."""
    kind = record.WhichOneof("log_type")
    if kind == "multi_inference_log":
        yield (moved := _copy(record))
        renamed = {core.old: core.new for core in edit.cores if core.old in edit.replaced}
        for task, name in zip(moved.multi_inference_log.request.tasks, names, strict=True):
            task.model_spec.signature_name = renamed.get(name, task.model_spec.signature_name)
        return
    if not names or names[0] not in edit.replaced:
        yield record
    for core in (
        core for core in edit.cores if [core.old] == names and kind != "predict_streamed_log"
    ):
        yield _renamed(record, kind, core)


def _renamed(record: Message, kind: str, core: Core) -> Message:
    moved = _copy(record)
    request = getattr(moved, kind).request
    if core.new != core.old:
        request.model_spec.signature_name = core.new
    if kind == "predict_log":
        given = record.predict_log.request
        request.inputs.clear()
        for key in (key for key in given.inputs if key in core.input_keys):
            request.inputs[core.input_keys[key]].CopyFrom(given.inputs[key])
        request.output_filter[:] = filter(None, map(core.output_keys.get, given.output_filter))
        # `_fitted` drops these, and `_rows` may need them first.
        for key in (key for key in given.inputs if key not in core.input_keys):
            request.inputs[_GONE + key].CopyFrom(given.inputs[key])
    return moved


def _fitted(
    record: Message, names: Sequence[str], old: MetaGraph, new: MetaGraph
) -> Message | None:
    """The record without the inputs that are gone. None if it lacks one, or cannot be sent."""
    kind = record.WhichOneof("log_type")
    if kind != "predict_log":
        methods = _METHODS.get(kind, ("",))
        return record if all(new.signatures[n].method.endswith(methods) for n in names) else None
    signature, moved = new.signatures[names[0]], _copy(record)
    inputs, was = moved.predict_log.request.inputs, old.signatures.get(names[0])
    for key in [
        k
        for k in inputs
        if k not in signature.inputs and (k.startswith(_GONE) or not was or k in was.inputs)
    ]:
        del inputs[key]
    defaults: Mapping[str, Message] = new.source.signature_def[names[0]].defaults
    for key, info in signature.inputs.items():
        if key not in inputs and key not in defaults:
            return None
        shape = signature_shape(new, info, info.refs[0])
        if key in inputs and not admits(shape, decode_shape(inputs[key].tensor_shape)):
            return None
    return moved


def _rows(record: Message) -> int:
    kind = record.WhichOneof("log_type")
    request = getattr(record, kind).request
    if kind != "predict_log":
        return max(1, len(request.input.example_list.examples))
    sizes = (tensor.tensor_shape.dim[:1] for tensor in request.inputs.values())
    return max((dim.size for first in sizes for dim in first), default=1) or 1


def _copy(record: Message) -> Message:
    (copied := type(record)()).CopyFrom(record)
    return copied
