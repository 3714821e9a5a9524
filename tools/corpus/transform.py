"""Run every pass on every model of the corpus, and print what became of each.

    python -m tools.corpus.transform [-p PASS ...] [NAME ...]

A cell is the verdict, `-` for nothing to do, `refused`, or `unrun` for a model that stock
TensorFlow cannot run, which is only rewritten. Each result is written and given to the pass again.
Exits 1 if a verification fails, if a second run changes anything, or if folding grows the file.
"""

import argparse
import contextlib
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import graphpass
from graphpass.io.serialize import serialized_parts
from tools.corpus import CORPUS, manifest
from tools.corpus.convert import selection
from tools.corpus.edit import EDITS

# What a pass needs before it, or as options.
_PREPARED = {"fold-batch-norms": "freeze fold-batch-norms", "downgrade": "downgrade(runtime=2.8)"}
# `bind` needs the name of an input. `tools.corpus.edit` tries those that change the interface.
_NAMES = [p.name for p in graphpass.passes() if p.name != "bind" and p.name not in EDITS]
COLUMNS = [_PREPARED.get(name, name) for name in _NAMES]


class Cell(NamedTuple):
    outcome: str
    sound: bool = True
    note: str = ""


def size(model: graphpass.Model) -> int:
    return sum(map(len, serialized_parts(model)))


def transform_cell(entry: dict[str, Any], column: str) -> Cell:
    """The last of the passes in `column` is on trial; any before it prepare the model."""
    *first, name = column.split()
    chosen, runs = selection(entry), entry["runs_in_tf"]
    keywords: dict[str, Any] = {"tags": chosen.tags}
    if runs:
        keywords |= {"inputs": chosen.inputs, "outputs": chosen.outputs}
    with tempfile.TemporaryDirectory() as folder:
        model, out = graphpass.load(CORPUS / entry["path"]), Path(folder, "out")
        if first:
            with contextlib.suppress(graphpass.NotApplicableError):
                model = graphpass.transform(model, passes=first, verify=False, **keywords).model
        try:
            result = graphpass.transform(model, passes=name, output=out, verify=runs, **keywords)
            again = graphpass.transform(out, passes=name, verify=False, **keywords)
        except graphpass.GraphpassError as error:
            refused = isinstance(error, graphpass.NotApplicableError) and "would add" not in str(
                error
            )
            note = str(error).removeprefix(str(CORPUS / entry["path"])).lstrip(": ")
            return Cell("refused" if refused else "failed", refused or not runs, note)
    if not result.passes[0].changed:
        return Cell("-")
    if again.passes[0].changed:
        return Cell("unstable", False, f"a second run {again.passes[0].summary}")
    if name.startswith("fold") and size(result.model) > size(model):
        return Cell("grew", False, "the file grew")
    if result.verification is None:
        return Cell("unrun")
    return Cell(result.verification.verdict)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("-p", dest="passes", action="append")
    options = parser.parse_args()
    entries = [entry for entry in manifest() if not options.names or entry["name"] in options.names]
    if not entries:
        sys.exit(f"no such models in {CORPUS}; set GRAPHPASS_CORPUS to the corpus folder")
    columns = options.passes or COLUMNS
    print(f"{'model':28}", *(f"{column.split()[-1][:9]:9}" for column in columns))
    counts: dict[str, Counter[str]] = {column: Counter() for column in columns}
    sound = True
    for entry in entries:
        cells = {column: transform_cell(entry, column) for column in columns}
        shown = (c.outcome if c.sound else c.outcome.upper() + "!" for c in cells.values())
        print(f"{entry['name']:28}", *(f"{text:9}" for text in shown), flush=True)
        for column, cell in cells.items():
            counts[column][cell.outcome] += 1
            sound = sound and cell.sound
            if cell.note:
                print(f"    {column}: {cell.note}", flush=True)
    for column, count in counts.items():
        print(f"{column}: " + ", ".join(f"{n} {kind}" for kind, n in sorted(count.items())))
    sys.exit(not sound)


if __name__ == "__main__":
    main()
