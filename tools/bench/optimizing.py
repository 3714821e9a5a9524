"""`optimize` and `profile` on models with real weights, and ONNX Runtime on the same."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphpass.measuring.machine import has_bfloat16
from graphpass.measuring.requests import subject_for, typical_request
from graphpass.render.text import in_bytes, in_seconds
from graphpass.verification import VerifyOptions
from graphpass.verification.feeds.given import save_feed
from tools.bench.measure import Row, graphpass, module, run

_HERE = Path(__file__).parent
_EXPORTING = "tensorflow==2.20.* tf-keras transformers<5 safetensors pillow scikit-image"
_ONNX = "tensorflow==2.20.* tf2onnx onnxruntime"
# The title, the model and its data.
_MODELS = (
    ("ResNet50", "resnet50_real", "photos"),
    ("DistilBERT", "distilbert", "sentences.jsonl"),
    ("ResNet18 with Adam", "resnet18_adam", "photos"),
)
# The multiply-adds that are commonly quoted.
_PUBLISHED = (("ResNet50", "resnet50_real", 4.089e9), ("BERT-base, 128 tokens", "bert", 11.17e9))


def _python(folder: Path, name: str, packages: str) -> Path:
    """An environment of its own, since these packages need another TensorFlow."""
    python = folder / name / "bin" / "python"
    if not (folder / name / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *packages.split()], check=True)
        (folder / name / "ready").touch()
    return python


def made(folder: Path, name: str) -> Path:
    if not (folder / name).exists() and name in ("bert", "resnet50"):
        run(module("tools.fixtures.large_models", folder, name))
    elif not (folder / name).exists():
        run([_python(folder, "exporting", _EXPORTING), _HERE / "real_models.py", folder, name])
    return folder / name


def _json(*arguments: str | Path) -> dict[str, Any]:
    command = graphpass(*arguments, "--format", "json")
    return dict(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def _figures(one: dict[str, Any]) -> str:
    ready = in_seconds(one["load_seconds"] + one["first_request_seconds"])
    latency, memory = in_seconds(one["latency_seconds"]), in_bytes(one["memory_bytes"])
    return f"{in_bytes(one['size_bytes'])}, ready in {ready}, latency {latency}, {memory}"


def _row(title: str, folder: Path, model: Path, *flags: str | Path) -> Row:
    found = _json("optimize", model, "-o", folder / "optimized", "--force", *flags)
    ratios, verification = found["ratios"], found["verification"]
    text = (
        f"{ratios['size']:.1%} of the size, {1 / ratios['ready']:.2f} times sooner, "
        f"{1 / ratios['latency']:.2f} times faster, {ratios['memory']:.0%} of the memory; "
        f"{found['chosen']}, {verification['verdict']}"
    )
    if loss := verification["loss"]:
        text += f", {loss['top1_agreement']:.1%} of {loss['rows']} top classes"
    return Row(title, _figures(found["after"]), f"the original: {_figures(found['before'])}", text)


def optimizing(folder: Path) -> Iterator[Row]:
    for title, name, rows in _MODELS:
        model, feed = made(folder, name), ("--feed", made(folder, rows))
        shape = [f"--shape={key}=1,32" for key in ("input_ids", "attention_mask")]
        start = time.perf_counter()
        yield _row(f"`optimize`, {title}", folder, model, *shape * (name == "distilbert"))
        seconds = time.perf_counter() - start
        for form in ("float16", "int8") if name != "resnet18_adam" else ():
            yield _row(f"`--weights {form}`, {title}", folder, model, "--weights", form, *feed)
        if name == "resnet50_real":
            peer = run(graphpass("convert", model, "-o", folder / "out", "--force")).seconds
            ratio = f"{seconds / peer:.1f} times the time"
            yield Row(
                f"`optimize` itself, {title}", f"{seconds:.0f} s", f"`convert`: {peer:.1f} s", ratio
            )
            yield _row(f"`--for latency`, {title}", folder, model, "--for", "latency")
            if has_bfloat16():
                flags = "--for", "latency", "--bfloat16", *feed
                yield _row(f"`--for latency --bfloat16`, {title}", folder, model, *flags)


def onnx(folder: Path) -> Iterator[Row]:
    from graphpass import load

    for title, name, rows in _MODELS:
        model, options = load(made(folder, name)), VerifyOptions(feeds=(made(folder, rows),))
        feed = Path(save_feed(typical_request(subject_for(model, options), options).feed))
        try:
            python, path = _python(folder, "onnx", _ONNX), folder / f"{name}.onnx"
            if not path.exists():
                convert = ["-m", "tf2onnx.convert", "--saved-model", model.files.folder, "--output"]
                chosen = ["--signature_def", "serving_default", "--opset", "17"]
                subprocess.run([python, *convert, path, *chosen], capture_output=True, check=True)
            command = [python, _HERE / "onnx_runtime.py", path, feed]
            found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        except subprocess.CalledProcessError:
            yield Row(f"ONNX Runtime, {title}", "", "it does not install, convert or load", "")
            continue
        finally:
            feed.unlink()
        old = _json("profile", folder / name, "--feed", folder / rows)["measurement"]
        sooner, faster = (
            sum(old[key] for key in keys) / sum(found[key] for key in keys)
            for keys in (("load_seconds", "first_request_seconds"), ("latency_seconds",))
        )
        ratio = f"{sooner:.2f} times sooner, {faster:.2f} times faster"
        yield Row(
            f"ONNX Runtime, {title}", _figures(found), f"the original: {_figures(old)}", ratio
        )


def profiling(folder: Path) -> Iterator[Row]:
    for title, name, published in _PUBLISHED:
        count = _json("profile", made(folder, name))["multiply_adds"]
        ratio = f"{count / published - 1:+.2%}"
        yield Row(f"`profile`, {title}", f"{count:,}", f"published: {published:,.0f}", ratio)
