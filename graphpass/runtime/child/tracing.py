"""Tracing a Python function of tensors, and saving it as a model of one signature."""

import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphpass.runtime.failures import ChildError


def export(request: Mapping[str, Any], output: Path) -> None:
    """`request` is a `runtime.functions.Tracing`. Raises `ChildError`."""
    sys.path += request["path"]
    importlib.invalidate_caches()
    module_name, _, name = request["function"].rpartition(":")
    try:
        module = importlib.import_module(module_name)
        if not callable(function := getattr(module, name, None)):
            raise ChildError(f"module {module_name} has no function {name}; check the name")
        root = tf.Module()
        # Saving refuses a table or an asset that no object holds.
        root.held = [one for one in vars(module).values() if _is_trackable(one)]
        specs = _specs(function, request)
        call = tf.function(partial(_as_dict, partial(function, **request["options"])))
        traced = call.get_concrete_function(**specs)
        root.held += traced.variables
        tf.saved_model.save(root, str(output), traced)
    except ChildError:
        raise
    except (Exception, SystemExit) as error:
        # AutoGraph puts the user's frames into the message, and the cause on its last line.
        places = re.findall(r'File "([^"]*)", line (\d+)', traceback.format_exc())
        own = [p for p in places if Path(p[0]).stem == module_name.rpartition(".")[2]]
        where, kind = f" at {':'.join(own[-1])}" if own else "", type(error).__name__
        cause = str(error).rpartition(f"{kind}: ")[2]
        raise ChildError(f"it raised {kind}{where}: {' '.join(cause.split())[:400]}") from None


def _is_trackable(item: object) -> bool:
    kinds = (
        tf.Variable,
        tf.Module,
        tf.saved_model.Asset,
        tf.saved_model.experimental.TrackableResource,
    )
    return isinstance(item, kinds)


def _as_dict(function: Callable[..., Any], /, **inputs: Any) -> dict[str, Any]:
    found = function(**inputs)
    if isinstance(found, Mapping) and found and all(isinstance(key, str) for key in found):
        return {key: tf.convert_to_tensor(value) for key, value in found.items()}
    if not tf.is_tensor(found):
        raise ChildError(f"it returned {type(found).__name__}; return a dict of tensors by key")
    return {"output_0": found}


def _specs(function: Any, request: Mapping[str, Any]) -> dict[str, tf.TensorSpec]:
    """What the user stated comes first, then what the function does, then what it is joined to."""
    parameters = inspect.signature(getattr(function, "python_function", function)).parameters
    own = dict(zip(parameters, getattr(function, "input_signature", None) or (), strict=False))
    wanted = {}
    for name, one in parameters.items():
        declared = [own.get(name), one.annotation, one.default]
        spec = next((spec for spec in declared if isinstance(spec, tf.TensorSpec)), None)
        is_optional = one.default is not one.empty or one.kind in (
            one.VAR_KEYWORD,
            one.VAR_POSITIONAL,
        )
        if spec is not None or not is_optional or name in {**request["stated"], **request["known"]}:
            wanted[name] = spec and (spec.dtype.name, spec.shape)
    for name in request["stated"].keys() - wanted.keys():
        raise ChildError(f"it has no parameter {name}; its parameters are {', '.join(parameters)}")
    specs, known = {}, request["known"]
    wanted = {name: spec for name, spec in wanted.items() if name not in request["options"]}
    for name, spec in wanted.items():
        sole = request["sole"] if len(wanted) == 1 else None
        if (found := request["stated"].get(name) or spec or known.get(name) or sole) is None:
            raise ChildError(
                f"nothing tells the type of its parameter {name}; name it after one of "
                f"{', '.join(known)}, or add an option such as {name}=float32[None, 3]"
            )
        specs[name] = tf.TensorSpec(found[1], found[0], name)
    return specs
