"""Load transformed models in real builds of libtensorflow, whose C++ loader TF Serving uses too.

    python -m tools.checks.libtensorflow FOLDER [--model RESNET50]

Installs libtensorflow 2.8 and the newest one from conda-forge into FOLDER, with micromamba, and
exports ResNet50 there unless --model names an export. Then, through the C API: the export must
fail in 2.8; downgraded, it must run there; converted and lowered, it must run in the newest.
Each answer is compared with that of the installed TensorFlow. Exits 1 if any of this fails.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import graphpass
from graphpass.analysis.selection import Selection
from graphpass.verification import VerifyOptions
from tools.corpus.running import run_model

SIGNATURE = "serving_default"
PACKAGES = {"2.8": "libtensorflow=2.8.*=cpu*", "current": "libtensorflow=*=cpu*"}
TF_FLOAT = 1


class Output(ctypes.Structure):
    _fields_ = (("operation", ctypes.c_void_p), ("index", ctypes.c_int))


def answer(library: str, model: str, fed: str, fetched: str, image: np.ndarray) -> dict[str, Any]:
    """Load a SavedModel and run one request. A process can hold only one libtensorflow."""
    tf = ctypes.CDLL(library)

    def call(name: str, *args: Any, gives: Any = ctypes.c_void_p) -> Any:
        function = getattr(tf, name)
        function.restype = gives
        result = function(*args)
        return ctypes.c_void_p(result) if gives is ctypes.c_void_p else result

    def output(tensor: str) -> Output:
        node, _, port = tensor.rpartition(":")
        return Output(call("TF_GraphOperationByName", graph, node.encode()), int(port))

    def error() -> str:
        return call("TF_Message", status, gives=ctypes.c_char_p).decode()

    version = call("TF_Version", gives=ctypes.c_char_p).decode()
    status, graph, options = map(call, ("TF_NewStatus", "TF_NewGraph", "TF_NewSessionOptions"))
    tags = (ctypes.c_char_p * 1)(b"serve")
    session = call(
        "TF_LoadSessionFromSavedModel", options, None, model.encode(), tags, 1, graph, None, status
    )
    if error():
        return {"version": version, "error": error()}
    dims = (ctypes.c_int64 * image.ndim)(*image.shape)
    given = call("TF_AllocateTensor", TF_FLOAT, dims, image.ndim, ctypes.c_size_t(image.nbytes))
    ctypes.memmove(call("TF_TensorData", given), image.tobytes(), image.nbytes)
    result, at = ctypes.c_void_p(), ctypes.byref
    feeds, fetches = (at(output(fed)), at(given), 1), (at(output(fetched)), at(result), 1)
    call("TF_SessionRun", session, None, *feeds, *fetches, None, 0, None, status, gives=None)
    if error():
        return {"version": version, "error": error()}
    size = call("TF_TensorByteSize", result, gives=ctypes.c_size_t)
    values = np.frombuffer(ctypes.string_at(call("TF_TensorData", result), size), np.float32)
    return {"version": version, "values": values.tolist()}


def installed(folder: Path, release: str) -> Path:
    library = folder / release / "lib" / "libtensorflow.so"
    if not library.exists():
        create = ["micromamba", "create", "-qy", "-p", folder / release, "-c", "conda-forge"]
        try:
            subprocess.run([*create, PACKAGES[release]], check=True, stdout=sys.stderr)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"libtensorflow {release} could not be installed with micromamba: {error}")
    return library


def in_child(library: Path, model: Path, image: Path) -> dict[str, Any]:
    signature = graphpass.load(model).metagraph().signatures[SIGNATURE]
    tensors = (*signature.fed, *signature.fetched)
    command = [
        sys.executable,
        "-m",
        "tools.checks.libtensorflow",
        "--child",
        library,
        model,
        *tensors,
        image,
    ]
    # NumPy would otherwise load the system's C++ runtime first, which may be too old.
    env = {**os.environ, "LD_LIBRARY_PATH": str(library.parent)}
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=env)
    if done.returncode:
        return {
            "version": library.parents[1].name,
            "error": done.stderr.strip().rpartition("\n")[2],
        }
    return json.loads(done.stdout)


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(answer(*sys.argv[2:6], np.load(sys.argv[6]))))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--model", type=Path)
    options = parser.parse_args()
    folder, model = options.folder, options.model or options.folder / "resnet50"
    folder.mkdir(parents=True, exist_ok=True)
    old, current = (installed(folder, release) for release in PACKAGES)
    if not options.model and not model.exists():
        subprocess.run(
            [sys.executable, "-m", "tools.fixtures.large_models", folder, "resnet50"], check=True
        )

    downgraded, lowered = folder / "downgraded", folder / "lowered"
    graphpass.transform(
        model, passes="downgrade(runtime=2.8)", output=downgraded, force=True, verify=False
    )
    graphpass.lower(graphpass.convert(model, verify=False).model, output=lowered, force=True)
    source = graphpass.load(model)
    (key,) = source.metagraph().signatures[SIGNATURE].inputs
    image = np.random.default_rng(0).uniform(size=(2, 224, 224, 3)).astype(np.float32)
    np.save(folder / "image.npy", image)
    (wanted,) = run_model(
        source, VerifyOptions(Selection(None, (SIGNATURE,)), ({key: image},))
    ).values()

    sound = True
    for label, library, path, must_run in (
        ("as exported", old, model, False),
        ("downgraded", old, downgraded, True),
        ("converted and lowered", current, lowered, True),
    ):
        found = in_child(library, path, folder / "image.npy")
        if "error" in found:
            passed, outcome = (
                not must_run and "not registered" in found["error"],
                f"fails: {found['error'][:90]}",
            )
        else:
            gap = (
                np.abs(np.reshape(found["values"], wanted.shape) - wanted).max()
                / np.abs(wanted).max()
            )
            passed, outcome = (
                must_run and gap < 1e-4,
                f"runs; worst error {gap:.1e} of the largest output",
            )
        sound = sound and passed
        print(
            f"{'ok' if passed else 'WRONG':5} libtensorflow {found['version']}, {label}: {outcome}"
        )
    sys.exit(not sound)


if __name__ == "__main__":
    main()
