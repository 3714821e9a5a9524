"""TF Serving's warm-up file: a TFRecord file of PredictionLog messages.

Its limit and how it is read are those of saved_model_warmup_util.cc in TF Serving.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from itertools import count
from typing import IO

from google.protobuf.message import DecodeError

from graphpass.io.checksum import masked_crc
from graphpass.schema.messages import Message, add_descriptors, message_class

MAX_RECORDS = 1000
# No message is longer.
_LONGEST = 2**31

add_descriptors("serving.binpb")
PredictionLog = message_class("tensorflow.serving.PredictionLog")

_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


class WarmupError(ValueError):
    """TF Serving could not read the file. The text names the record, and not the file."""


def read_warmup(content: bytes) -> Iterator[Message]:
    """The records of a file. Raises `WarmupError` at the first that is damaged."""
    for number, record in enumerate(read_records(BytesIO(content)), 1):
        try:
            yield PredictionLog.FromString(record)
        except DecodeError as error:
            raise WarmupError(f"record {number} is not a PredictionLog") from error


def read_records(file: IO[bytes]) -> Iterator[bytes]:
    """Those of any TFRecord file. Raises `WarmupError` at the first that is damaged."""
    for number in count(1):
        if not (start := file.read(1)):
            return
        head = _checked(file, _LENGTH.size, number, start)
        yield _checked(file, min(_LENGTH.unpack(head)[0], _LONGEST), number)


def warmup_bytes(records: Iterable[Message]) -> bytes:
    parts: list[bytes] = []
    for record in records:
        content = record.SerializeToString(deterministic=True)
        for part in _LENGTH.pack(len(content)), content:
            parts += part, _CHECKSUM.pack(masked_crc([part]))
    return b"".join(parts)


def predict_record(signature: str, inputs: Mapping[str, Message]) -> Message:
    """The record of one Predict request, from its TensorProtos."""
    record = PredictionLog()
    request = record.predict_log.request
    request.model_spec.signature_name = signature
    for key, tensor in inputs.items():
        request.inputs[key].CopyFrom(tensor)
    return record


def called_signatures(record: Message) -> list[str]:
    kind = record.WhichOneof("log_type")
    if kind in (None, "session_run_log"):
        return []
    request = getattr(record, kind).request
    tasks = request.tasks if kind == "multi_inference_log" else [request]
    tasks = request if kind == "predict_streamed_log" else tasks
    return [task.model_spec.signature_name or "serving_default" for task in tasks]


def _checked(file: IO[bytes], size: int, number: int, start: bytes = b"") -> bytes:
    """The next `size` bytes, of which `start` has been read. Their checksum follows them."""
    part, checksum = start + file.read(size - len(start)), file.read(_CHECKSUM.size)
    if len(checksum) < _CHECKSUM.size:
        raise WarmupError(f"record {number} is cut short")
    if _CHECKSUM.unpack(checksum) != (masked_crc([part]),):
        raise WarmupError(f"record {number} has a wrong checksum, or the file is not a TFRecord")
    return part
