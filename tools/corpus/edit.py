"""Change the interface of every model of the corpus in every way, and print what became of each.

    python -m tools.corpus.edit [--prove-only] [-p PASS ...] [NAME ...]

A cell is `proved`, another verdict, `-` where the pass has nothing to act on, or `refused`. Exits 1
if a verification fails.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import graphpass
from tools.corpus import CORPUS, manifest
from tools.corpus.convert import selection

_WORK = ("MatMul", "Conv2D", "Mul", "Add", "AddV2", "BiasAdd", "Relu")


class Subject(NamedTuple):
    """A signature, its first input and output, and a tensor in its middle."""

    name: str
    input: str
    shape: tuple[int | None, ...] | None
    output: str
    inner: str


def _fixed(one: Subject) -> str | None:
    is_open = one.shape and one.shape[0] is None
    return f"{one.input!r}={(2, *(one.shape or ())[1:])}" if is_open else None


# The options of each pass; None where it cannot be tried.
EDITS: dict[str, Callable[[Subject], str | None]] = {
    "rename-inputs": lambda one: f"{one.input!r}=renamed_in" if one.input else None,
    "rename-outputs": lambda one: f"{one.output!r}=renamed_out",
    "rename-signatures": lambda one: f"{one.name!r}=renamed" if one.name else None,
    "copy-signatures": lambda one: f"{one.name!r}=copied" if one.name else None,
    "expose": lambda one: f"exposed={one.inner!r}" if one.inner else None,
    "feed": lambda one: f"fed={one.inner!r}" if one.inner else None,
    "open-batch": lambda _: "",
    "set-shape": _fixed,
    "decode-images": lambda one: "" if len(one.shape or ()) == 4 else None,
    "top-k": lambda one: f"output={one.output!r}, k=1, prefix=top_",
    "wrap-examples": lambda _: "name=records",
    "unwrap-examples": lambda _: "",
    "prepend": lambda one: "function=tools.corpus.edit:unchanged" if one.input else None,
    "append": lambda _: "function=tools.corpus.edit:unchanged",
    "to-saved-model": lambda one: None if one.name else "",
}


def unchanged(tensor: Any) -> Any:
    return tensor


def edit_cell(entry: dict[str, Any], name: str, *, prove_only: bool) -> tuple[str, str]:
    """The outcome, and what was said of it."""
    chosen, model = selection(entry), graphpass.load(CORPUS / entry["path"])
    keywords: dict[str, Any] = {"tags": chosen.tags, "signature": chosen.signatures}
    if not model.metagraph(chosen.tags).signatures:
        keywords |= {"inputs": chosen.inputs, "outputs": chosen.outputs}
    if (options := EDITS[name](_subject(model, keywords))) is None:
        return "-", ""
    with tempfile.TemporaryDirectory() as folder:
        keywords |= {"output": Path(folder, "out"), "prove_only": prove_only}
        try:
            result = graphpass.transform(model, passes=f"{name}({options})", **keywords)
        except graphpass.GraphpassError as error:
            is_fault = isinstance(error, graphpass.VerificationError) or "would add" in str(error)
            return "FAILED" if is_fault else "refused", str(error).replace(model.label, "")
    found = result.verification
    if found is None or not result.passes[0].changed:
        return "-", ""
    is_proved = found.verdict == "equal" and found.proof and found.proof.status == "proved"
    return "proved" if is_proved else found.verdict, found.reason or ""


def _subject(model: graphpass.Model, keywords: dict[str, Any]) -> Subject:
    found = graphpass.inspect(model, tensors="*", **keywords)
    signature = found.metagraphs[0].signatures[0]
    inner = [t.name for t in found.tensors or () if t.op in _WORK and t.shape and t.shape[1:]]
    key, port = next(iter(signature.inputs.items()), ("", None))
    middle = inner[len(inner) // 2] if inner else ""
    shape = port.shape if port else None
    return Subject(signature.name or "", key, shape, next(iter(signature.outputs)), middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("-p", dest="passes", action="append")
    parser.add_argument("--prove-only", action="store_true")
    options = parser.parse_args()
    # One model runs without the asset that it lists, and nothing can be proved of it.
    entries = [
        e
        for e in manifest()
        if e["runs_in_tf"]
        and e["name"] != "tf_empty_tags"
        and e["name"] in (options.names or [e["name"]])
    ]
    if not entries:
        sys.exit(f"no such models in {CORPUS}; set GRAPHPASS_CORPUS to the corpus folder")
    counts: dict[str, Counter[str]] = {name: Counter() for name in options.passes or EDITS}
    for entry in entries:
        for name, count in counts.items():
            outcome, said = edit_cell(entry, name, prove_only=options.prove_only)
            count[outcome] += 1
            if said:
                print(f"{entry['name']}, {name}: {outcome}: {said}", flush=True)
    for name, count in counts.items():
        print(f"{name}: " + ", ".join(f"{n} {kind}" for kind, n in sorted(count.items())))
    sys.exit(any(count["FAILED"] for count in counts.values()))


if __name__ == "__main__":
    main()
