"""Judge the static audit by stock TensorFlow, under each loader, on seeded mutants.

python -m tools.fuzz.judge_audit --failing 500 --seed 1 --keep build/judged

It prints each mutant that fails and has no new finding, which is a rule to write, and each that
answers and has a new error. One TensorFlow process serves until a mutant ends it.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import graphpass
from tools.corpus import CORPUS, manifest
from tools.fuzz.judge_audit.faults import fault_in
from tools.fuzz.mutate import mutate
from tools.fuzz.sabotage.judge import Judge
from tools.fuzz.sabotage.trial import remove

_MOST_BYTES = 100_000
# Each entry gets a batch of five, and then one of one.
_ROUNDS = 2


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--failing", type=int, default=100, help="stop when so many mutants have failed")
    add("--seed", type=int, default=0, help="the first mutant's; each next one adds 1")
    add("--only", default="", help="a part of the models' names")
    add("--keep", type=Path, help="keep the models and TensorFlow's verdicts here, and reuse them")
    return parser.parse_args(words)


def _parents(folder: Path) -> Iterator[Path]:
    """The project's own models twice, as they have more to break, and the small public ones."""
    if not folder.exists():
        folder.mkdir(parents=True)
        command = [sys.executable, "-m", "tools.fuzz.judge_audit.models", str(folder)]
        subprocess.run(command, check=True, capture_output=True)
    yield from sorted(filter(Path.is_dir, folder.iterdir())) * 2
    for path in (CORPUS / entry["path"] for entry in manifest() if entry["runs_in_tf"]):
        if path.is_dir() and sum(file.stat().st_size for file in path.rglob("*")) < _MOST_BYTES:
            yield path


def _failure(judge: Judge, path: Path) -> str:
    """Why a loader refuses the model, or an entry each request; empty if neither does."""
    for loader, as_objects in (("a session", False), ("tf.saved_model.load", True)):
        found = judge.call("stock", "answers", path, (), _ROUNDS, as_objects)
        if isinstance(found, str):
            return f"{loader}: {found}"
        entries = max(1, len(found) // _ROUNDS)
        for answers in (found[entry::entries] for entry in range(entries)):
            if answers and all(isinstance(answer, str) for answer in answers):
                return f"{loader}: {answers[0]}"
    return ""


def _findings(path: Path) -> set[tuple[str, str, str]]:
    try:
        found = graphpass.audit(path, isolated=True).findings
    except graphpass.GraphpassError as error:
        return {("error", "unreadable", str(error))}
    # A rule that gave up has found nothing.
    return {
        (f.severity, f.code, f.message)
        for f in found
        if f.severity != "note" and f.code != "STR000"
    }


def judge_audit(words: Sequence[str] | None = None) -> Counter[str]:
    args, counts, kinds = _arguments(words), Counter[str](), Counter[tuple[str, bool]]()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        judge = stack.enter_context(contextlib.closing(Judge(scratch)))
        kept = (args.keep or scratch).resolve()
        record = kept / "verdicts.json"
        verdicts: dict[str, str] = json.loads(record.read_text()) if record.exists() else {}
        stack.callback(lambda: record.write_text(json.dumps(verdicts, indent=0)))

        def failure(key: str, path: Path) -> str:
            if key not in verdicts:
                verdicts[key] = " ".join(_failure(judge, path).split())[:1500]
            return verdicts[key]

        named = (
            (p, p.parent.name if p.is_relative_to(CORPUS) else p.name)
            for p in _parents(kept / "models")
        )
        parents = [
            (p, name, _findings(p))
            for p, name in named
            if args.only in name and not failure(name, p)
        ]
        for seed in count(args.seed):
            if counts["fail, found"] + counts["fail, missed"] >= args.failing:
                break
            parent, name, known = parents[seed % len(parents)]
            remove(mutant := scratch / "mutant")
            change = mutate(parent, mutant, seed, change=fault_in)
            key = f"{name} {seed} {change.description}"
            cause, new = failure(key, mutant), _findings(mutant) - known
            errors = sorted(one[1:] for one in new if one[0] == "error")
            if cause:
                outcome = "fail, found" if new else "fail, missed"
                kinds[change.kind, bool(new)] += 1
            else:
                outcome = "answer, with a new error" if errors else "answer"
            counts[outcome] += 1
            if outcome not in ("fail, found", "answer"):
                print(f"{outcome}: {key}: {cause or errors}", flush=True)
    for kind in sorted({kind for kind, _ in kinds}):
        print(f"{kinds[kind, True]:5} of {kinds[kind, True] + kinds[kind, False]} found: {kind}")
    for outcome, number in sorted(counts.items()):
        print(f"{number:5} {outcome}")
    return counts


if __name__ == "__main__":
    judge_audit()
