"""Convert corpus models, compile them for a TPU, and print what the compiler said of each.

    python -m tools.corpus.compile [--topology v5e-4] [NAME ...]

Without names it takes the trained applications. Exits 1 if a converted model does not compile.
"""

import argparse
import sys
from typing import Any

import graphpass
from graphpass.messages.wording import in_binary_units
from tools.corpus import CORPUS, manifest
from tools.corpus.convert import selection


def compile_row(entry: dict[str, Any], topology: str) -> tuple[bool, str]:
    """Whether all is well, and the outcome, for the request that the manifest records."""
    chosen = selection(entry)
    keywords = {"signature": chosen.signatures, "inputs": chosen.inputs, "outputs": chosen.outputs}
    try:
        model = graphpass.convert(
            CORPUS / entry["path"], tags=chosen.tags, verify=False, **keywords
        )
    except graphpass.NotApplicableError:
        return True, "nothing to place on a TPU"
    feed = entry.get("feed") and CORPUS / entry["feed"]
    try:
        result = graphpass.compile(model.model, topology=topology, feed=feed, **keywords)
    except graphpass.GraphpassError as error:
        return False, str(error)
    if problems := [f"{p.status}: {p.problem}" for p in result.programs if p.problem]:
        return False, problems[0]
    hbm = max(program.hbm_bytes or 0 for program in result.programs)
    flops = sum(program.flops or 0 for program in result.programs)
    return (
        True,
        f"compiled; clusters {len(result.programs)}, {in_binary_units(hbm)}, {flops:.3g} FLOP",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topology", default="v5e-4")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    sound = True
    for entry in manifest():
        trained = entry["runs_in_tf"] and "trained-application" in entry["features"]
        if entry["name"] in arguments.names or (trained and not arguments.names):
            passed, outcome = compile_row(entry, arguments.topology)
            sound &= passed
            print(f"{entry['name']:40} {outcome}", flush=True)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
