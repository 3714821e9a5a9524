"""Print the rows of docs/performance.md.

    python -m tools.bench [--folder build/bench] [PART ...]

Models are built in the folder, and kept for the next run.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from tools.bench.measure import Command, Row, compare, graphpass, module, program, run
from tools.bench.optimizing import made, onnx, optimizing, profiling


def converting(model: Path, *flags: str) -> Command:
    return graphpass(
        "convert", model, "-o", model.with_name(f"out{model.suffix}"), "--force", *flags
    )


def graph(folder: Path, shape: str, size: int) -> Path:
    path = folder / f"{shape}_{size}.pb"
    if not path.exists():
        run(module("tools.bench.graphs", shape, str(size), path))
    return path


def reading(folder: Path) -> Iterator[Row]:
    model = made(folder, "resnet50")
    scan = [program("saved_model_cli"), "scan", "--dir", model]
    ours, theirs = compare(graphpass("audit", model), scan)
    ratio = f"{theirs.seconds / ours.seconds:.1f} times faster"
    yield Row("`audit`, ResNet50", str(ours), f"`saved_model_cli scan`: {theirs}", ratio)


def rewriting(folder: Path) -> Iterator[Row]:
    model = made(folder, "resnet50")
    by_hand = module("tools.bench.by_hand", model, folder / "by_hand")
    theirs, proving, checked = compare(
        by_hand, converting(model, "--prove-only"), converting(model)
    )
    peer, ratio = f"by hand: {theirs}", f"{theirs.seconds / proving.seconds:.1f} times faster"
    yield Row("`convert --prove-only`, ResNet50", str(proving), peer, ratio)
    ratio = f"{checked.seconds / theirs.seconds:.2f} times the time"
    yield Row("`convert`, ResNet50", f"{checked.seconds:.2f} s", peer, ratio)


def editing(folder: Path) -> Iterator[Row]:
    for name, title, key, tensor in (
        ("resnet50", "ResNet50", "image", "avg_pool"),
        ("bert", "BERT", "mask", "layer_5_output_norm"),
    ):
        model = made(folder, name)
        passes = f"rename-inputs({key}=other)", f"expose(inner={tensor})"
        flags = "-o", folder / "out", "--force", "--prove-only", "-p"
        edits = (graphpass("transform", model, *flags, one) for one in passes)
        theirs, *costs = compare(module("tools.bench.wrapping", model, folder / "by_hand"), *edits)
        for one, ours in zip(passes, costs, strict=True):
            work = f"`{one.partition('(')[0]} --prove-only`, {title}"
            ratio = f"{theirs.seconds / ours.seconds:.1f} times faster"
            yield Row(work, str(ours), f"load, wrap and save: {theirs}", ratio)


def generating(folder: Path) -> Iterator[Row]:
    model = made(folder, "t5")
    loading = module("tools.bench.wrapping", model)
    theirs, *costs = compare(loading, graphpass("audit", model), converting(model, "--prove-only"))
    for name, ours in zip(("audit", "convert --prove-only"), costs, strict=True):
        ratio = f"{theirs.seconds / ours.seconds:.1f} times faster"
        yield Row(f"`{name}`, T5 `generate`", str(ours), f"loading it: {theirs}", ratio)


def scaling(folder: Path) -> Iterator[Row]:
    few, many = (
        run(converting(graph(folder, "chain", size), "--prove-only")) for size in (10_000, 100_000)
    )
    time, memory = (a / b for a, b in zip(many, few, strict=True))
    ratio = f"{time:.1f} times the time, {memory:.1f} the memory"
    yield Row("`convert --prove-only`, 100,000 nodes", str(many), f"10,000 nodes: {few}", ratio)


def frozen(folder: Path) -> Iterator[Row]:
    model = graph(folder, "frozen", 60)
    size, cost = model.stat().st_size / 1e6, run(converting(model, "--no-verify"))
    ratio = f"{cost.megabytes / size:.1f} times the file"
    yield Row("`convert --no-verify`, frozen", str(cost), f"the file: {size:,.0f} MB", ratio)


PARTS: dict[str, Callable[[Path], Iterator[Row]]] = {
    part.__name__: part
    for part in (
        reading,
        rewriting,
        editing,
        generating,
        scaling,
        frozen,
        optimizing,
        profiling,
        onnx,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| Work | graphpass | Peer | Ratio |\n|---|---|---|---|")
    for name in options.parts or PARTS:
        for row in PARTS[name](options.folder):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
