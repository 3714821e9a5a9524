"""Exporting a Keras file as a SavedModel."""

import importlib
import importlib.util
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphpass.runtime.failures import ChildError
from graphpass.runtime.keras_keys import Keys, Port, paired

_DEFAULT = "serving_default"
# These hold bytecode or a pickle, call any function by its name, or open another model.
_CODE = re.compile(r"(Lambda|__lambda__|TFOpLambda|TFSMLayer|TorchModuleWrapper|(Jax|Flax)Layer)")
_PLAIN_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|ops|initializers|regularizers|constraints"
    r"|activations|dtype_policies|mixed_precision|quantizers|random|legacy\.layers)(\.\w+)*)?"
)


def export(path: Path, output: Path, *, trust: bool, keys: Any = None) -> None:
    """`path` ends as its format demands, and `keys` came through JSON. Raises `ChildError`."""
    # Keras unpacks weights and assets, and a child that is killed removes nothing.
    tempfile.tempdir = str(output.parent)
    config, version = _config(path)
    if isinstance(config, dict):
        # `compile=False` drops only this one, and the inner models' would still be rebuilt.
        config.pop("compile_config", None)
    if path.suffix != ".h5" and (plain := _uncompiled(config)) != config:
        config, path = plain, _with_config(path, plain, output.with_name("uncompiled.keras"))
    if not trust and (code := next(_code_in(config), None)):
        raise ChildError(
            f"it holds code, {code}, which loading would run; pass --trust if you trust where it "
            "came from"
        )
    is_old = version.startswith(("1", "2"))
    has_old = importlib.util.find_spec("tf_keras") is not None
    keras = importlib.import_module("tf_keras" if is_old and has_old else "keras")
    try:
        model = keras.models.load_model(str(path), compile=False, safe_mode=not trust)
        _export(keras, model, str(output), keys and Keys.from_json(keys))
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


def _export(keras: Any, model: Any, output: str, keys: Keys | None) -> None:
    """Keras's own export opens the batch, which a layer with state cannot follow."""
    inputs, outputs = (getattr(model, side, None) or () for side in ("inputs", "outputs"))
    is_stateful = any(getattr(layer, "stateful", False) for layer in model._flatten_layers())
    if keys and (len(keys.inputs), len(keys.outputs)) != (len(inputs), len(outputs)):
        keys = None
    if not (keys or (is_stateful and inputs)):
        model.export(output)
        return
    own = [_port(tensor.name, tensor) for tensor in inputs]
    theirs, specs = paired(own, keys.inputs) if keys else own, []
    for port, other in zip(own, theirs, strict=True):
        is_fixed = is_stateful or [*other.shape[:1]] == [*port.shape[:1]]
        shape = port.shape if is_fixed else (None, *port.shape[1:])
        specs.append(tf.TensorSpec(shape, port.dtype, other.key))
    is_nested = not isinstance(model, keras.Sequential)
    signature = [tf.nest.pack_sequence_as(model.input, specs)] if is_nested else specs
    archive = keras.export.ExportArchive()
    archive.track(model)
    # The archive makes its first endpoint the default too.
    names = [name for name in (keys.signatures if keys else ["serve"]) if name != _DEFAULT]
    for name in names or [_DEFAULT]:
        archive.add_endpoint(name, _call(model, keys.outputs if keys else ()), signature)
    archive.write_out(output)


def _call(model: Any, wanted: Sequence[Port]) -> Any:
    """The model as a function whose results have these keys."""
    results = getattr(model, "output", None)
    is_named = isinstance(results, dict) and len(results) == len(model.outputs)
    plain = (
        sorted(results or ()) if is_named else [f"output_{n}" for n in range(len(model.outputs))]
    )
    if not wanted or {port.key for port in wanted} == {*plain}:
        return model.__call__
    # Keras 2 names each output after its layer.
    names = plain if is_named else getattr(model, "output_names", None) or plain
    keys = [port.key for port in paired([*map(_port, names, model.outputs)], wanted)]
    return lambda *inputs: dict(zip(keys, tf.nest.flatten(model(*inputs)), strict=True))


def _port(key: str, tensor: Any) -> Port:
    return Port(key, tf.as_dtype(tensor.dtype).name, [*tensor.shape])


def _uncompiled(config: Any) -> Any:
    if isinstance(config, dict):
        return {k: _uncompiled(v) for k, v in config.items() if k != "compile_config"}
    return [*map(_uncompiled, config)] if isinstance(config, list) else config


def _with_config(path: Path, config: Any, copy: Path) -> Path:
    """The Keras file or folder again, with another architecture."""
    root = path if path.is_dir() else zipfile.Path(path)
    pending: list[tuple[str, Any]] = [(item.name, item) for item in root.iterdir()]
    try:
        with zipfile.ZipFile(copy, "w") as new:
            new.writestr("config.json", json.dumps(config))
            for name, item in pending:
                if item.is_dir():
                    pending += ((f"{name}/{inner.name}", inner) for inner in item.iterdir())
                elif name != "config.json":
                    with item.open("rb") as old, new.open(name, "w", force_zip64=True) as file:
                        shutil.copyfileobj(old, file)
    except (OSError, zipfile.BadZipFile) as error:
        raise ChildError(f"it cannot be copied ({error}); check it, and the free space") from error
    return copy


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
        config = list(config.values())
    for item in config if isinstance(config, list) else ():
        yield from _code_in(item)
