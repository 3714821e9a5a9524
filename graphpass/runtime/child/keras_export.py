"""Exporting a Keras file as a SavedModel."""

import importlib
import importlib.util
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphpass.runtime.failures import ChildError

# These hold bytecode or a pickle, call any function by its name, or open another model.
_CODE = re.compile(r"(Lambda|__lambda__|TFOpLambda|TFSMLayer|TorchModuleWrapper|(Jax|Flax)Layer)")
_PLAIN_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|ops|initializers|regularizers|constraints"
    r"|activations|dtype_policies|mixed_precision|legacy\.layers)(\.\w+)*)?"
)


def export(path: Path, output: Path, *, trust: bool) -> None:
    """`path` ends as its format demands. Raises `ChildError`."""
    # Keras unpacks weights and assets, and a child that is killed removes nothing.
    tempfile.tempdir = str(output.parent)
    config, version = _config(path)
    if not trust and (code := next(_code_in(config), None)):
        raise ChildError(
            f"it holds code, {code}, which loading would run; pass --trust if you trust where it "
            "came from"
        )
    is_old = version.startswith(("1", "2"))
    has_old = importlib.util.find_spec("tf_keras") is not None
    keras = importlib.import_module("tf_keras" if is_old and has_old else "keras")
    try:
        keras.models.load_model(str(path), compile=False, safe_mode=not trust).export(str(output))
    except Exception as error:
        while error.__context__ and isinstance(error.__context__, TypeError | ValueError):
            error = error.__context__
        step = (
            f"it was saved by Keras {version}, so `pip install tf-keras`"
            if is_old and not has_old
            else "name the package of any custom layer with --op-library, or load it in Keras "
            "and call model.export(FOLDER)"
        )
        raise ChildError(
            f"Keras refuses it ({' '.join(str(error).split())[:300]}); {step}"
        ) from None


def _config(path: Path) -> tuple[Any, str]:
    """The model's architecture, and the version of Keras that saved it."""
    try:
        if path.suffix == ".h5":
            return _hdf5_config(path)
        root = path if path.is_dir() else zipfile.Path(path)
        about = json.loads((root / "metadata.json").read_text())
        return json.loads((root / "config.json").read_text()), str(about.get("keras_version", ""))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        kind = "HDF5 file" if path.suffix == ".h5" else "Keras model"
        raise ChildError(
            f"it is a damaged {kind} ({error}); download it again, or build the model in Keras "
            "and call model.export(FOLDER)"
        ) from error


def _hdf5_config(path: Path) -> tuple[Any, str]:
    with importlib.import_module("h5py").File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise ChildError(
                "it holds weights but no model; build the model, load them, and call "
                "model.export(FOLDER)"
            )
        version = file.attrs.get("keras_version", "")
        text = version.decode() if isinstance(version, bytes) else str(version)
        return json.loads(file.attrs["model_config"]), text


def _code_in(config: Any) -> Iterator[str]:
    """What is more than Keras's own layers. Its safe mode misses some formats and releases."""
    if isinstance(config, dict):
        kind, module = str(config.get("class_name")), config.get("module")
        # Keras looks a function of `builtins` up among its own, such as the activations.
        is_own = module is None or (module, kind) == ("builtins", "function")
        if _CODE.fullmatch(kind):
            yield f"a {kind.strip('_')} layer"
        elif "class_name" in config and not (is_own or _PLAIN_MODULES.fullmatch(str(module))):
            yield f"{module}.{kind}"
        elif isinstance(config.get("vocabulary"), str):
            yield "a layer that reads its vocabulary from a path"
        config = [value for key, value in config.items() if key != "compile_config"]
    for item in config if isinstance(config, list) else ():
        yield from _code_in(item)
