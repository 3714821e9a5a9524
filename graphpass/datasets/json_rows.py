"""JSON Lines, a JSON list of rows, and the bodies of TF Serving's REST requests."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphpass.datasets.arrays import mapping_batches
from graphpass.datasets.rows import Columns, Row, columns_for, in_batches
from graphpass.datasets.text import lines_of
from graphpass.datasets.wanted import Batch, DataError, MisfitError, Wanted
from graphpass.messages.wording import printable

_BODIES = ("instances", "inputs", "examples")
_BESIDE = ("signature_name", "context")


def json_batches(path: Path, wanted: Wanted) -> Iterator[Batch]:
    reader = _Reader(wanted)
    items = (item for place, value in _documents(path) for item in reader.items(place, value))
    yield from in_batches(items, wanted)
    if reader.others and not reader.count:
        raise MisfitError(
            f"calls signature {printable(reader.others[0])}; choose that with --signature"
        )


def _documents(path: Path) -> Iterator[tuple[str, Any]]:
    """One for each line. A file that is one document is read whole, and has no place."""
    lines = ((n, line) for n, line in enumerate(lines_of(path), 1) if line.strip())
    first, second = next(lines, None), next(lines, None)
    if first is None:
        return
    try:
        value = _parsed(*first)
    except DataError:
        yield "", _parsed(1, "".join(lines_of(path)))
        return
    is_document = second is None and ".json" in (suffix.lower() for suffix in path.suffixes)
    yield "" if is_document else f"line {first[0]}", value
    if second:
        yield f"line {second[0]}", _parsed(*second)
    yield from ((f"line {n}", _parsed(n, line)) for n, line in lines)


def _parsed(number: int, text: str) -> Any:
    try:
        return json.loads(text.rstrip(), object_pairs_hook=_object)
    except (ValueError, RecursionError, TypeError) as error:
        line, cause = number + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise DataError(f"is not JSON in line {line} ({printable(cause)}); mend that") from error


def _object(pairs: list[tuple[str, Any]]) -> Any:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    if found.keys() == {"b64"}:
        return base64.b64decode(found["b64"], altchars=b"-_")
    return found


class _Reader:
    """`others` are the signatures of the requests that were passed over."""

    def __init__(self, wanted: Wanted) -> None:
        self.wanted, self.count = wanted, 0
        self.others: list[str] = []
        self._columns: dict[tuple[str, ...], Columns] = {}

    def items(self, place: str, value: Any) -> Iterator[Row | Batch]:
        kind = self._body(value)
        if kind is None and (place or not isinstance(value, list)):
            yield self._row(place or "row 0", value)
            return
        name = value.get("signature_name") if kind else None
        if name and name != self.wanted.signature:
            self.others[:] = [str(name)]
            return
        body, prefix = value[kind] if kind else value, f"{place}, " * bool(place)
        if kind == "inputs":
            named = body if isinstance(body, dict) else {self.wanted.only("a tensor")[0]: body}
            for batch in mapping_batches(named, self.wanted):
                self.count += 1
                yield batch._replace(places=[prefix + own for own in batch.places])
            return
        if not isinstance(body, list):
            raise DataError(f"has {kind} that are no list; see TF Serving's REST API")
        context = value.get("context") if kind == "examples" else None
        for number, row in enumerate(body):
            is_joined = isinstance(context, dict) and isinstance(row, dict)
            yield self._row(
                f"{prefix}row {number}", {**(context or {}), **row} if is_joined else row
            )

    def _body(self, value: Any) -> str | None:
        """The key under which a request has its data. A row may have an input of that name."""
        keys = [key for key in value if key not in _BESIDE] if isinstance(value, dict) else []
        if len(keys) != 1 or keys[0] not in _BODIES:
            return None
        if (own := self.wanted.inputs.get(keys[0])) is None or "signature_name" in value:
            return str(keys[0])
        body, depth = value[keys[0]], 0
        while isinstance(body, list) and body:
            body, depth = body[0], depth + 1
        return keys[0] if isinstance(body, dict) or depth == len(own.shape or ()) > 0 else None

    def _row(self, place: str, value: Any) -> Row:
        self.count += 1
        if not isinstance(value, dict):
            return Row(place, {self.wanted.only("values without names")[0]: value})
        if (names := tuple(value)) not in self._columns:
            try:
                self._columns = {names: columns_for(self.wanted, names)}
            except MisfitError as error:
                raise MisfitError(f"at {place} {error}") from error
        return self._columns[names].row(place, value)
