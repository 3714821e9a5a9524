"""Print the rows of docs/performance.md and docs/optimize.md.

    python -m tools.bench [--folder build/bench] [PART ...]

Models are built in the folder, and kept for the next run.
"""

import argparse
import itertools
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from graphpass import verify
from tools.bench.graphs import SHAPES
from tools.bench.measure import Command, Cost, Row, compare, graphpass, module, program, run
from tools.bench.optimizing import onnx, optimizing, profiling
from tools.fuzz.mutate import mutate

_DEMO = Path(__file__).parents[2] / "testdata" / "sentiment"


def converting(model: Path, *flags: str) -> Command:
    return graphpass(
        "convert", model, "-o", model.with_name(f"out{model.suffix}"), "--force", *flags
    )


def keras_model(folder: Path, name: str) -> Path:
    if not (folder / name).exists():
        run(module("tools.fixtures.large_models", folder))
    return folder / name


def graph(folder: Path, shape: str, size: int, *edited: str) -> Path:
    path = folder / f"{'_'.join((shape, str(size), *edited))}.pb"
    if not path.exists():
        run(module("tools.bench.graphs", shape, str(size), path, *edited))
    return path


def reading(folder: Path) -> Iterator[Row]:
    model = keras_model(folder, "resnet50")
    for command, peer in (("inspect", ["show", "--all"]), ("audit", ["scan"])):
        stock = [program("saved_model_cli"), *peer, "--dir", model]
        ours, theirs = compare(graphpass(command, model), stock)
        faster, smaller = theirs.seconds / ours.seconds, theirs.megabytes / ours.megabytes
        yield Row(
            f"`{command}`, ResNet50",
            str(ours),
            f"`saved_model_cli {' '.join(peer)}`: {theirs}",
            f"{faster:.1f} times faster, 1/{smaller:.0f} of the memory",
        )


def rewriting(folder: Path) -> Iterator[Row]:
    for name, title in (("resnet50", "ResNet50"), ("bert", "BERT")):
        model = keras_model(folder, name)
        by_hand = module("tools.bench.by_hand", model, folder / "by_hand")
        verified = [converting(model)] if name == "resnet50" else []
        quick = (converting(model, flag) for flag in ("--no-verify", "--prove-only"))
        ours, proving, theirs, *checked = compare(*quick, by_hand, *verified)
        faster = theirs.seconds / ours.seconds
        work, peer = f"`convert --no-verify`, {title}", f"by hand: {theirs}"
        yield Row(work, str(ours), peer, f"{faster:.1f} times faster")
        faster = theirs.seconds / proving.seconds
        work = f"`convert --prove-only`, {title}"
        yield Row(work, str(proving), peer, f"{faster:.1f} times faster")
        for cost in checked:
            slower = cost.seconds / theirs.seconds
            time = f"{cost.seconds:.2f} s"
            yield Row(f"`convert`, {title}", time, peer, f"{slower:.2f} times the time")


def failing(folder: Path) -> Iterator[Row]:
    """The demo model against its conversion, and against that with a weight changed."""
    model, right, wrong = _DEMO, folder / "right", folder / "wrong"
    run(graphpass("convert", model, "-o", right, "--force", "--no-verify"))
    for seed in itertools.count():
        shutil.rmtree(wrong, ignore_errors=True)
        if (
            mutate(right, wrong, seed).kind == "weight"
            and verify(model, wrong).verdict == "different"
        ):
            break
    fails, passes = compare(*(graphpass("verify", model, after) for after in (wrong, right)))
    ratio = f"{fails.seconds / passes.seconds:.2f} times the time"
    yield Row(
        "`verify` that fails",
        f"{fails.seconds:.2f} s",
        f"one that passes: {passes.seconds:.2f} s",
        ratio,
    )


def on_graph(folder: Path, shape: str, size: int) -> Iterator[tuple[str, Cost]]:
    """Each command, run once. `verify` takes what `convert` has just written."""
    model = graph(folder, shape, size)
    for name, command in {
        "plan": graphpass("plan", model),
        "audit": graphpass("audit", model),
        "convert --no-verify": converting(model, "--no-verify"),
        "diff": graphpass("diff", model, graph(folder, shape, size, "edited")),
        "verify --prove-only": graphpass("verify", model, folder / "out.pb", "--prove-only"),
    }.items():
        yield name, run(command)


def large(folder: Path) -> Iterator[Row]:
    for shape in SHAPES:
        importing = module("tools.bench.importing", graph(folder, shape, 200_000))
        theirs = float(subprocess.run(importing, capture_output=True, check=True).stdout)
        for name, ours in on_graph(folder, shape, 200_000):
            work, peer = f"`{name}`, 200,000 nodes, {shape}", f"{theirs:.2f} s"
            ratio = f"{theirs / ours.seconds:.2f} times the speed"
            yield Row(work, str(ours), f"`tf.import_graph_def`: {peer}", ratio)


def scaling(folder: Path) -> Iterator[Row]:
    for shape in SHAPES:
        few = dict(on_graph(folder, shape, 100_000))
        for name, many in on_graph(folder, shape, 1_000_000):
            time, memory = (a / b for a, b in zip(many, few[name], strict=True))
            yield Row(
                f"`{name}`, 1,000,000 nodes, {shape}",
                str(many),
                f"100,000 nodes: {few[name]}",
                f"{time:.1f} times the time, {memory:.1f} the memory",
            )


def frozen(folder: Path) -> Iterator[Row]:
    model = graph(folder, "frozen", 60)
    size = model.stat().st_size / 1e6
    for name, command in {
        "inspect": graphpass("inspect", model),
        "audit": graphpass("audit", model),
        "convert --no-verify": converting(model, "--no-verify"),
        "convert --no-verify --bfloat16": converting(model, "--no-verify", "--bfloat16"),
        "diff": graphpass("diff", model, model),
    }.items():
        cost = run(command)
        ratio = cost.megabytes / size
        peer = f"the file: {size:,.0f} MB"
        yield Row(f"`{name}`, frozen", str(cost), peer, f"{ratio:.1f} times the file")


def latency(folder: Path) -> Iterator[Row]:
    model = keras_model(folder, "resnet50")
    run(converting(model, "--target", "cpu", "--replicas", "2", "--no-verify"))
    command = module("tools.bench.latency", "128", model.with_name("out"), model)
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ours, theirs = map(float, printed.split())
    yield Row(
        "ResNet50 on 2 CPU replicas, batch 128",
        f"{ours:.2f} s",
        f"the original: {theirs:.2f} s",
        f"{ours / theirs:.2f} times the latency",
    )


PARTS: dict[str, Callable[[Path], Iterator[Row]]] = {
    part.__name__: part
    for part in (
        reading,
        rewriting,
        failing,
        large,
        scaling,
        frozen,
        latency,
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
