"""Optimise each model of the corpus that runs, and print what became of it.

    python -m tools.corpus.optimize [NAME ...]

Exits 1 unless each is verified, and none is larger or slower.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import graphpass
from tools.corpus import CORPUS, manifest
from tools.corpus.convert import selection


def main() -> None:
    counts = Counter[str]()
    for entry in manifest():
        if not entry["runs_in_tf"] or entry["name"] not in (sys.argv[1:] or [entry["name"]]):
            continue
        chosen = selection(entry)
        ends = {"tags": chosen.tags, "inputs": chosen.inputs, "outputs": chosen.outputs}
        with tempfile.TemporaryDirectory() as folder:
            try:
                done = graphpass.optimize(
                    CORPUS / entry["path"], output=Path(folder, "out"), **ends
                )
            except graphpass.GraphpassError as error:
                counts["failed"] += 1
                print(f"{entry['name']:28} FAILED! {error}", flush=True)
                continue
        verdict = done.verification and done.verification.verdict
        ratios = {name: done.ratios[name] for name in ("size", "ready", "latency")}
        counts[done.chosen if verdict == "equal" and max(ratios.values()) <= 1 else "failed"] += 1
        figures = "  ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        print(f"{entry['name']:28} {done.chosen:9} {verdict:6} {figures}", flush=True)
        for one in (one for one in done.candidates if one.outcome != "kept"):
            print(f"    {one.name}: {one.outcome}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())))
    sys.exit(bool(counts["failed"]) or not counts)


if __name__ == "__main__":
    main()
