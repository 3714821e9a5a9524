"""Convert and verify every model of the corpus, and print what became of each.

    python -m tools.corpus.convert [FLAGS OF CONVERT] [NAME ...]

Exits 1 if a model fails in any way but a refusal, or misses its publishers' outputs, or if one with
a matrix product or a convolution outside TF1 control flow is refused. With replicas, that holds
only for models whose batch is known to split; batching may always be refused. Without flags, each
outcome and its reason must also be those in outcomes.txt.
"""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import graphpass
from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.cost import Costs
from graphpass.analysis.selection import Selection, select
from graphpass.api.values import feeds
from graphpass.verification import VerifyOptions
from tools.corpus import CORPUS, manifest
from tools.corpus.running import run_model

OUTCOMES = Path(__file__).with_name("outcomes.txt")


class Row(NamedTuple):
    name: str
    sound: bool
    outcome: str
    clusters: str = ""
    share: str = ""
    note: str = ""


def selection(entry: dict[str, Any]) -> Selection:
    """What the manifest says was run: its signature, or its tensors."""
    tags = None if entry["tags"] is None else tuple(entry["tags"])
    if entry["signature"]:
        return Selection(tags, (entry["signature"],))
    return Selection(tags, (), tuple(entry["inputs"]), tuple(entry["outputs"]))


def must_convert(entry: dict[str, Any]) -> bool:
    """Whether it runs a matrix product or a convolution outside TF1 control flow."""
    meta, (signature,) = select(graphpass.load(CORPUS / entry["path"]), selection(entry))
    running = meta.graph.upstream((ref.node for ref in signature.fetched), set(signature.fed))
    running -= inside_control_flow(meta.graph)
    return any(map(Costs(meta).contracts, (meta.graph.nodes[name] for name in running)))


def reproduces_expected(entry: dict[str, Any], converted: graphpass.Model) -> bool:
    """`run_model` lowers a TPU model first."""
    feed = CORPUS / entry["expected"]["input"]
    found = run_model(converted, VerifyOptions(selection(entry), feeds(feed), most_rows=10_000))
    atol = entry.get("expected_atol") or 1e-5
    with np.load(CORPUS / entry["expected"]["output"]) as expected:
        return all(
            np.allclose(found[key], expected[key].reshape(found[key].shape), 1e-4, atol)
            for key in expected
        )


def convert_row(entry: dict[str, Any], **options: Any) -> Row:
    """Convert with no help but the tensors of a graph without signatures."""
    name, chosen = entry["name"], selection(entry)
    try:
        result = graphpass.convert(
            CORPUS / entry["path"],
            tags=chosen.tags,
            inputs=chosen.inputs if entry["runs_in_tf"] else None,
            outputs=chosen.outputs if entry["runs_in_tf"] else None,
            verify=entry["runs_in_tf"],
            **options,
        )
    except graphpass.GraphpassError as error:
        refused = isinstance(error, graphpass.NotApplicableError)
        splits = not options.get("replicas") or entry.get("splits_by_batch")
        splits = splits and not options.get("batch_sizes")
        sound = refused and not (entry["runs_in_tf"] and splits and must_convert(entry))
        note = str(error).removeprefix(str(CORPUS / entry["path"])).lstrip(": ")
        return Row(name, sound, "refused" if refused else "failed", note=note)
    sound, note, outcome = True, "it does not run in stock TensorFlow", "converted"
    if result.verification is not None:
        outcome, note = result.verification.verdict, result.verification.reason or ""
        if entry["expected"] and not options.get("bfloat16"):
            sound = reproduces_expected(entry, result.model)
            note = f"expected outputs {'reproduced' if sound else 'MISSED'}; {note}".strip("; ")
    return Row(
        name, sound, outcome, str(len(result.plan.clusters)), f"{result.plan.share:.0%}", note
    )


def pinned_row(entry: dict[str, Any]) -> Row:
    """`convert_row` without flags, which is sound only if it is as outcomes.txt says."""
    row = convert_row(entry)
    lines = (line.split(maxsplit=3) for line in OUTCOMES.read_text().splitlines())
    wanted = next((words[1:] for words in lines if words[:1] == [row.name]), None)
    if (
        wanted
        and wanted[:2] == [row.outcome, row.clusters or "-"]
        and "".join(wanted[2:]) in row.note
    ):
        return row
    found = f"{row.outcome} {row.clusters or '-'} {row.note}"
    return row._replace(sound=False, note=f"{found}; expected: {' '.join(wanted or ['no line'])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="tpu")
    parser.add_argument("--replicas", type=int)
    parser.add_argument("--collectives", action="store_true")
    parser.add_argument("--topology")
    parser.add_argument("--cores-per-replica", type=int)
    parser.add_argument("--batch-sizes")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--soft-placement", action="store_true")
    options = vars(parser.parse_args())
    names = options.pop("names")
    entries = [entry for entry in manifest() if not names or entry["name"] in names]
    if not entries:
        sys.exit(f"no such models in {CORPUS}; set GRAPHPASS_CORPUS to the corpus folder")
    print(f"{'model':28} {'outcome':10} {'clusters':>8} {'share':>5}  note")
    rows = []
    is_plain = all(value == parser.get_default(key) for key, value in options.items())
    for entry in entries:
        rows.append(row := pinned_row(entry) if is_plain else convert_row(entry, **options))
        outcome = row.outcome if row.sound else row.outcome.upper() + "!"
        note = row.note[:120] if row.sound else row.note
        print(f"{row.name:28} {outcome:10} {row.clusters:>8} {row.share:>5}  {note}", flush=True)
    outcomes = [row.outcome for row in rows]
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in sorted(set(outcomes))))
    sys.exit(not all(row.sound for row in rows))


if __name__ == "__main__":
    main()
