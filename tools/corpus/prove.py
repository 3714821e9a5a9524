"""Convert every corpus model in each form, and prove the written file equal to its original.

    python -m tools.corpus.prove [--form FORM ...] [NAME ...]

Exits 1 if less than 95% of the serving or the replicated conversions are proved. A model that
TensorFlow cannot load is left out.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import graphpass
from graphpass.results import Proof
from tools.corpus import CORPUS, manifest
from tools.corpus.convert import selection

FORMS: dict[str, dict[str, Any]] = {
    "serving": {},
    "batched": {"batch_sizes": "2,8"},
    "sharded": {"cores_per_replica": 2},
    "replicated": {"replicas": 4, "topology": "v5e-4"},
    "on-cpus": {"replicas": 2, "target": "cpu"},
    "collectives": {"replicas": 2, "target": "cpu", "collectives": True},
}
# It lacks its weights.
CANNOT_LOAD = {"tf_bert_no_variables"}
LEAST_PROVED = 0.95


def proof_of(entry: dict[str, Any], options: dict[str, Any]) -> Proof | None:
    """None if `convert` finds nothing to do, or refuses the model."""
    chosen, original = selection(entry), CORPUS / entry["path"]
    tensors = {"tags": chosen.tags, "inputs": chosen.inputs, "outputs": chosen.outputs}
    with tempfile.TemporaryDirectory() as folder:
        written = Path(folder, original.name)
        try:
            graphpass.convert(original, output=written, verify=False, **tensors, **options)
        except (graphpass.NotApplicableError, graphpass.ModelError):
            return None
        return graphpass.verify(original, written, prove_only=True, **tensors).proof


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--form", action="append", choices=FORMS)
    given = parser.parse_args()
    entries = [e for e in manifest() if e["name"] in (given.names or {e["name"]} - CANNOT_LOAD)]
    if not entries:
        sys.exit(f"no such models in {CORPUS}; set GRAPHPASS_CORPUS to the corpus folder")
    counts = {form: Counter[str]() for form in given.form or FORMS}
    for entry in entries:
        for form, count in counts.items():
            start = time.monotonic()
            if (proof := proof_of(entry, FORMS[form])) is None:
                continue
            count[proof.status] += 1
            for first in proof.differences[:1]:
                print(
                    f"{entry['name']:28} {form:11} {time.monotonic() - start:4.1f} s {first}",
                    flush=True,
                )
    for form, count in counts.items():
        print(f"{form}: {count['proved']} of {count.total()} proved")
    judged = (count for form, count in counts.items() if form in ("serving", "replicated"))
    sys.exit(any(count["proved"] < LEAST_PROVED * count.total() for count in judged))


if __name__ == "__main__":
    main()
