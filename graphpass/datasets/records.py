"""TFRecord files: of tf.Examples, or TF Serving's warm-up requests."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphpass.datasets.rows import Example, Row, columns_for, in_batches
from graphpass.datasets.text import opened
from graphpass.datasets.wanted import Batch, DataError, MisfitError, Wanted, as_request
from graphpass.io.read import WARMUP_FILE
from graphpass.io.tensor_data import constant_array
from graphpass.io.warmup import PredictionLog, WarmupError, called_signatures, read_records
from graphpass.messages.wording import printable
from graphpass.schema.messages import Message


def record_batches(path: Path, wanted: Wanted) -> Iterator[Batch]:
    try:
        with opened(path) as file:
            records = enumerate(read_records(file), 1)
            for first in records:
                is_log = WARMUP_FILE.name in path.name or _is_predict(first[1])
                read = _requests if is_log else _examples
                yield from in_batches(read(chain([first], records), wanted), wanted)
    except WarmupError as error:
        raise DataError(f"is damaged: {error}; write it again") from error
    except DecodeError as error:
        raise DataError("holds neither tf.Examples nor warm-up requests; convert it") from error


def _is_predict(record: bytes) -> bool:
    try:
        return bool(PredictionLog.FromString(record).HasField("predict_log"))
    except DecodeError:
        return False


def _examples(records: Iterator[tuple[int, bytes]], wanted: Wanted) -> Iterator[Row]:
    """A model that parses Examples gets each as it is, and any other the features of its keys."""
    parsing = [key for key, one in wanted.inputs.items() if one.features]
    for number, record in records:
        place = f"record {number}"
        if parsing and wanted.required == parsing[:1]:
            yield Row(place, {parsing[0]: record})
            continue
        features = Example.FromString(record).features.feature
        cells = {name: _values(features[name]) for name in sorted(features)}
        yield columns_for(wanted, [*cells]).row(place, cells)


def _values(feature: Message) -> Any:
    if (kind := feature.WhichOneof("kind")) is None:
        return None
    values = list(getattr(feature, kind).value)
    return values[0] if len(values) == 1 else values


def _requests(records: Iterator[tuple[int, bytes]], wanted: Wanted) -> Iterator[Row | Batch]:
    other, is_met = "", False
    for number, content in records:
        record, place = PredictionLog.FromString(content), f"record {number}"
        kind, names = record.WhichOneof("log_type"), called_signatures(record)
        if wanted.signature not in names or kind == "predict_streamed_log":
            other = names[0] if names else other
            continue
        request, is_met = getattr(record, kind).request, True
        if kind == "predict_log":
            names_of = wanted.matched(request.inputs)
            arrays = {key: constant_array(request.inputs[n]) for key, n in names_of.items()}
            if len(found := {k: a for k, a in arrays.items() if a is not None}) < len(arrays):
                raise DataError(f"has a malformed tensor in {place}; write it again")
            if found:
                yield as_request(wanted, found, place)
            continue
        key, listed = wanted.only("tf.Examples")[0], request.input.example_list_with_context
        context = listed.context.SerializeToString()
        for index, example in enumerate((*request.input.example_list.examples, *listed.examples)):
            yield Row(f"{place}, row {index}", {key: context + example.SerializeToString()})
    if other and not is_met:
        raise MisfitError(f"calls signature {printable(other)}; choose that with --signature")
