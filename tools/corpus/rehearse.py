"""Convert every corpus model that can run, in each form, and rehearse it on the simulated TPU host.

    python -m tools.corpus.rehearse [--form FORM ...] [NAME ...]

Exits 1 if the host fails a request or gives a wrong answer that the emulation does not give too.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import graphpass
from tools.corpus import CORPUS, manifest
from tools.corpus.convert import selection

FORMS = {
    "serving": {},
    "batched": {"batch_sizes": "2,8"},
    "bfloat16": {"bfloat16": True},
    "sharded": {"cores_per_replica": 2},
    "replicated": {"replicas": 4, "topology": "v5e-4"},
}


def outcome(entry: dict[str, Any], options: dict[str, Any]) -> tuple[str, str]:
    """The rehearsal's verdict and reason, or that `convert` would have refused the model."""
    chosen, original = selection(entry), CORPUS / entry["path"]
    tensors = {"tags": chosen.tags, "inputs": chosen.inputs, "outputs": chosen.outputs}
    with tempfile.TemporaryDirectory() as folder:
        written = Path(folder, original.name)
        try:
            graphpass.convert(original, output=written, verify=False, **tensors, **options)
        except graphpass.NotApplicableError:
            return "refused", ""
        result = graphpass.rehearse(written, against=original, **tensors)
        if result.verdict == "different":
            emulated = graphpass.verify(original, written, **tensors)
            if emulated.verdict == "different":
                return "unverified", f"convert would not write it: {emulated.reason}"
    return result.verdict, result.reason or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--form", action="append", choices=FORMS)
    given = parser.parse_args()
    entries = [
        e for e in manifest() if e["runs_in_tf"] and e["name"] in (given.names or [e["name"]])
    ]
    if not entries:
        sys.exit(f"no such models in {CORPUS}; set GRAPHPASS_CORPUS to the corpus folder")
    counts = {form: Counter[str]() for form in given.form or FORMS}
    for entry in entries:
        for form, count in counts.items():
            verdict, reason = outcome(entry, FORMS[form])
            count[verdict] += 1
            if verdict != "refused":
                print(f"{entry['name']:28} {form:11} {verdict:11} {reason}", flush=True)
    for form, count in counts.items():
        print(f"{form}: {', '.join(f'{n} {verdict}' for verdict, n in count.most_common())}")
    sys.exit(any(count["failed"] or count["different"] for count in counts.values()))


if __name__ == "__main__":
    main()
