"""CSV, with a column for each input."""

import contextlib
import csv
import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from graphpass.datasets.rows import Columns, Row, columns_for, in_batches
from graphpass.datasets.text import lines_of
from graphpass.datasets.wanted import Batch, DataError, Input, MisfitError, Wanted
from graphpass.messages.wording import counted, printable

_DELIMITERS = ",;\t|"
# A title and comments may stand above the header.
_MOST_ABOVE = 20
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
# 1,234 could have a separator of thousands.
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d{4,},\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?")
csv.field_size_limit(2**30)


def csv_batches(path: Path, wanted: Wanted) -> Iterator[Batch]:
    try:
        yield from in_batches(_rows(path, wanted), wanted)
    except csv.Error as error:
        raise DataError(f"is not CSV ({printable(error)}); look for a stray quote") from error


def _records(path: Path, delimiter: str, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the number of its last line."""
    lines = islice(lines_of(path), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    return ((skipped + reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def _rows(path: Path, wanted: Wanted) -> Iterator[Row]:
    misfits = []
    for number, line in enumerate(islice(lines_of(path), _MOST_ABOVE)):
        for delimiter in sorted(_DELIMITERS, key=lambda one: -line.count(one)) * bool(line.strip()):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip() for cell in cells]
            try:
                columns = columns_for(wanted, header)
            except MisfitError as error:
                misfits.append((error, delimiter))
                continue
            return _named(_records(path, delimiter, number + 1), header, columns)
    if not misfits:
        return iter(())
    return _spread(_records(path, misfits[0][1]), wanted, misfits[0][0])


def _named(
    records: Iterator[tuple[int, list[str]]], header: Sequence[str], columns: Columns
) -> Iterator[Row]:
    for name in (name for name in columns.names.values() if header.count(name) > 1):
        raise DataError(f"has two columns named {printable(name)}; keep one")
    slots = {key: header.index(name) for key, name in columns.names.items()}
    for line, cells in records:
        if [cell.strip() for cell in cells] == header:
            continue
        if any(map(str.strip, cells[len(header) :])) or any(header[len(cells) :]):
            raise DataError(
                f"has {counted(len(cells), 'cell')} in line {line}, and {len(header)} in its "
                "header; quote each cell that holds the separator, and remove what is no row"
            )
        values = {
            header[slot]: _value(cells[slot], columns.inputs[key], f"{header[slot]} in line {line}")
            for key, slot in slots.items()
        }
        yield columns.row(f"line {line}", values)


def _spread(
    records: Iterator[tuple[int, list[str]]], wanted: Wanted, misfit: MisfitError
) -> Iterator[Row]:
    """The columns, if they are just as many, are the numbers of the only input."""
    key, one = wanted.required[0], wanted.inputs[wanted.required[0]]
    if len(wanted.required) > 1 or one.dtype == "string" or not one.shape or None in one.shape[1:]:
        raise misfit
    width = math.prod(size or 0 for size in one.shape[1:])
    for index, (line, cells) in enumerate(records):
        if len(cells) != width:
            raise MisfitError(
                f"has no column {printable(key)}, and line {line} has {counted(len(cells), 'cell')}"
                f" for its {counted(width, 'number')}; name a column so, or keep just those"
            )
        is_header = not index and not any(_is_number(cell) for cell in cells)
        if not is_header:
            yield Row(f"line {line}", {key: [_number(cell, f"line {line}") for cell in cells]})


def _value(cell: str, one: Input, place: str) -> Any:
    """None for an empty cell. A list is written as JSON, or with spaces between its numbers."""
    is_list = one.shape is None or any(size != 1 for size in one.shape[1:] or one.shape[:0])
    is_list = is_list or bool(one.shape and one.shape[0] not in (None, 1))
    text = cell.strip()
    if text.startswith("[") and (is_list or one.dtype != "string"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    if one.dtype == "string":
        return cell
    if is_list and len(parts := text.strip("[]").replace(", ", " ").split()) > 1:
        return [_number(part, place) for part in parts]
    if one.shape and math.prod(size or 1 for size in one.shape[1:]) > 1 and "," in text:
        return [_number(part, place) for part in text.split(",")]
    return _number(text, place) if text else None


def _is_number(text: str) -> bool:
    with contextlib.suppress(DataError):
        return _number(text, "") is not None
    return False


def _number(cell: str, place: str) -> float:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if text.casefold() in _TRUTHS:
        return _TRUTHS[text.casefold()]
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    raise DataError(
        f"has {printable(repr(cell[:40]))} for {printable(place)}, which is no plain number; "
        "write it like -1234.5"
    )
