"""Findings that a team has accepted, kept in a file so that only new ones fail."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from graphpass.auditing.engine import stable
from graphpass.auditing.findings import Finding, Place
from graphpass.io.read import PROTO_NAMES
from graphpass.io.staging import write_whole
from graphpass.io.text import read_text
from graphpass.ir.model import Readers
from graphpass.messages.errors import OptionError, OutputError
from graphpass.messages.wording import printable

VERSION = 1
_AGAIN = "write it again with --write-baseline"


class Mark(NamedTuple):
    """What identifies one place of a finding across exports."""

    code: str
    severity: str
    function: str
    node: str
    message: str


@dataclass(frozen=True)
class Baseline:
    """How often each mark is accepted, for each model by its path from `folder`."""

    folder: Path
    models: Mapping[str, Counter[Mark]]

    def sift(self, model: str, findings: Sequence[Finding], *, alone: bool) -> list[Finding]:
        """The findings at their new places only.

        A model that is audited `alone` takes the baseline of a single model wherever it now lies.
        """
        only = next(iter(self.models)) if alone and len(self.models) == 1 else None
        left = Counter(self.models.get(only or _model_key(model, self.folder), {}))
        kept = []
        for finding in findings:
            places = []
            for place in finding.places:
                left[mark := mark_of(finding, place)] -= 1
                if left[mark] < 0:
                    places.append(place)
            if places:
                first = places[0]
                op = finding.op if first == finding.places[0] else ""
                kept.append(replace(finding, **vars(first), op=op, repeats=tuple(places[1:])))
        return kept


def mark_of(finding: Finding, place: Place) -> Mark:
    texts = (place.function, place.node, finding.message)
    return Mark(finding.code, finding.severity, *map(stable, texts))


def read_baseline(path: Path) -> Baseline:
    """A baseline, or a saved `--format json` report. Raises `OptionError`."""
    if not os.path.lexists(path):
        raise OptionError(
            f"the baseline {printable(path)} does not exist; make it with --write-baseline"
        )
    folder, text = path.parent, read_text(path)
    try:
        document = json.loads(text)
        if "audited" in document and "version" not in document:
            return Baseline(Path(), _of_report(document))
        if document["version"] not in (VERSION, str(VERSION)):
            raise OptionError(
                f"{printable(path)} has the format version {printable(document['version'])}, and "
                f"this graphpass reads {VERSION}; upgrade graphpass, or {_AGAIN}"
            )
        models = {name: Counter[Mark]() for name in document["models"]}
        for name, entries in document["models"].items():
            for entry in entries:
                models[name][_mark(entry)] += int(entry.get("count", 1))
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as e:
        raise OptionError(f"{printable(path)} is not a baseline ({_cause(e)}); {_AGAIN}") from e
    return Baseline(folder, models)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}, line {error.lineno}"
    if isinstance(error, KeyError):
        return f"the key {error} is missing"
    return "a value is of the wrong kind: counts are integers, and an entry's other fields strings"


def write_baseline(path: Path, findings: Mapping[str, Sequence[Finding]], readers: Readers) -> None:
    """Accept these findings, by model. What the file accepts of other models stays."""
    models: dict[str, Counter[Mark]] = {}
    if path.is_file() and path.stat().st_size:
        try:
            old = read_baseline(path)
        except OptionError as error:
            raise OutputError(
                f"{printable(path)} exists and is not a baseline that this graphpass reads; "
                "remove it, or name another file"
            ) from error
        for name, marks in old.models.items():
            if (old.folder / name).exists():
                models[_model_key(str(old.folder / name), path.parent)] = marks
    for model, found in findings.items():
        marks = Counter(mark_of(finding, place) for finding in found for place in finding.places)
        models[_model_key(model, path.parent)] = marks
    listing = {
        name: [mark._asdict() | {"count": count} for mark, count in sorted(models[name].items())]
        for name in sorted(models)
    }
    try:
        text = json.dumps({"version": VERSION, "models": listing}, indent=2)
        write_whole(path, f"{text}\n".encode(), readers)
    except OSError as error:
        raise OutputError(
            f"{printable(path)} cannot be written: {error.strerror}; name another file"
        ) from error


def _of_report(report: Mapping[str, Any]) -> dict[str, Counter[Mark]]:
    models = {_model_key(item["model"], Path()): Counter[Mark]() for item in report["audited"]}
    for finding in report["findings"]:
        models[_model_key(finding["model"], Path())].update(_marks_in(finding))
    return models


def _marks_in(finding: Mapping[str, Any]) -> Iterator[Mark]:
    return (_mark({**finding, **place}) for place in (finding, *finding["repeats"]))


def _mark(entry: Mapping[str, Any]) -> Mark:
    return Mark(*(stable(entry[field]) for field in Mark._fields))


def _model_key(model: str, folder: Path) -> str:
    """One name for a SavedModel's folder, its graph file, and each of its numbered versions."""
    path = Path(model)
    path = path.parent if path.name in PROTO_NAMES else path
    path = path.parent if path.name.isdecimal() else path
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # On another drive.
        return path.absolute().as_posix()
