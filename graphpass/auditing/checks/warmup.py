"""Serving: the requests that TF Serving replays before it reports a model ready."""

from collections.abc import Iterator, Sequence

from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, Severity
from graphpass.auditing.rule import rule
from graphpass.io.read import WARMUP_FILE, stored_file
from graphpass.ir import MetaGraph, Signature
from graphpass.ir.attrs import decode_shape
from graphpass.ir.tensors import tensor_bytes
from graphpass.messages.wording import listed, shape_text
from graphpass.schema import dtypes
from graphpass.schema.messages import Message


@rule("SRV013", "error", "Write the file again as a TFRecord of PredictionLog, or remove it.")
def bad_warmup(subject: AuditedGraph) -> Iterator[Hit]:
    """The warm-up file is corrupt, has over 1,000 records, or does not fit the signatures.

    TF Serving replays `assets.extra/tf_serving_warmup_requests` while loading, and refuses the
    model if a record fails. A shape that the signature does not declare is a warning, as the graph
    may take it. So is a record without a request, which only its TFRT variant refuses.
    """
    meta = subject.meta
    try:
        content = stored_file(subject.model, WARMUP_FILE) if "serve" in meta.tags else None
    except OSError as error:
        yield Hit(f"the warm-up file cannot be read: {error.strerror}")
        return
    if not content:
        return
    # Its messages are loaded only for a model that has the file.
    from graphpass.io.warmup import MAX_RECORDS, WarmupError, called_signatures, read_warmup

    try:
        for number, record in enumerate(read_warmup(content), 1):
            if number > MAX_RECORDS:
                yield Hit(f"the warm-up file has more than {MAX_RECORDS:,} records")
                return
            for severity, fault in _faults(record, called_signatures(record), meta):
                yield Hit(f"a warm-up record {fault}", severity=severity)
    except WarmupError as error:
        yield Hit(f"the warm-up file is corrupt: {error}")


def _faults(
    record: Message, called: Sequence[str], meta: MetaGraph
) -> Iterator[tuple[Severity, str]]:
    kind, signatures = record.WhichOneof("log_type"), meta.signatures
    if kind is None:
        yield "warning", "holds no request"
    elif kind in ("session_run_log", "predict_streamed_log"):
        yield "error", "holds no Predict, Classify, Regress or MultiInference request"
        return
    for name in called:
        if name not in signatures:
            yield "error", f"calls the signature {name}, which the model lacks"
        elif kind == "predict_log":
            defaults = meta.source.signature_def[name].defaults
            yield from _predict_faults(record.predict_log.request, signatures[name], {*defaults})
        elif [(k, i.dtype) for k, i in signatures[name].inputs.items()] != [
            ("inputs", dtypes.STRING)
        ]:
            yield "error", f"sends examples to {name}, which takes no such string named inputs"


def _predict_faults(
    request: Message, signature: Signature, optional: set[str]
) -> Iterator[tuple[Severity, str]]:
    name = signature.name
    if not signature.inputs.keys() - optional <= set(request.inputs) <= signature.inputs.keys():
        takes = f"{name} takes {listed(signature.inputs)}"
        yield "error", f"has the inputs {listed(sorted(request.inputs))}, and {takes}"
    for key in (key for key in request.output_filter if key not in signature.outputs):
        yield "error", f"asks for the output {key}, which {name} lacks"
    if len(set(request.output_filter)) < len(request.output_filter):
        yield "error", "asks for one output twice"
    for key in sorted(signature.inputs.keys() & request.inputs):
        tensor, info = request.inputs[key], signature.inputs[key]
        shape, size = decode_shape(tensor.tensor_shape), len(tensor.tensor_content)
        gives = f"gives {key} of {name}"
        if info.dtype and tensor.dtype != dtypes.base(info.dtype):
            yield "error", f"{gives} as {dtypes.name(tensor.dtype)}, not {dtypes.name(info.dtype)}"
        elif shape is None or None in shape:
            yield "error", f"{gives} a shape with an unknown size"
        elif size and tensor.dtype != dtypes.STRING and size != tensor_bytes(tensor):
            yield "error", f"{gives} {size:,} bytes, where its shape needs {tensor_bytes(tensor):,}"
        elif info.shape and (
            len(shape) != len(info.shape)
            or any(a not in (None, b) for a, b in zip(info.shape, shape, strict=True))
        ):
            yield "warning", f"{gives} the shape {shape_text(shape)}, not {shape_text(info.shape)}"
