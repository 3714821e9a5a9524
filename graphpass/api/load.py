"""`graphpass.load`, and how every command refuses a malformed model."""

import contextlib
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeAlias, TypeVar

from graphpass import ir
from graphpass.analysis.selection import NO_SIGNATURE, lacks_signatures
from graphpass.api.model import Model, public
from graphpass.api.options import Opening
from graphpass.api.values import Names, comma_separated, repeated
from graphpass.io.read import is_keras, read_model
from graphpass.ir.validate import require_valid
from graphpass.messages import steps
from graphpass.messages.errors import GraphpassError, ModelError, OptionError
from graphpass.messages.wording import printable

if TYPE_CHECKING:
    from graphpass.runtime.keras_keys import Keys

_log = logging.getLogger(__name__)
_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Message(Protocol):
    def SerializeToString(self) -> bytes: ...


ModelSource: TypeAlias = str | os.PathLike[str] | Model | _Message


def load(model: ModelSource, *, trust: bool = False, op_library: Names = None) -> Model:
    """Read a model by its content. TensorFlow is not imported into this process.

    `model` is a GraphDef, MetaGraph or Keras file, a SavedModel's folder, a TF Serving folder of
    numbered versions (the newest is read), a `save_pretrained` folder, a zip or tar archive of one
    of those, or TensorFlow's own `GraphDef`. A Keras model is exported by a child process, and
    needs `trust` if it holds code. Whatever runs the model first loads each `op_library`. Raises
    `ModelError`, and `OptionError` for a library that is not there.
    """
    loaded = read(model, trust=trust, op_library=op_library)
    require_valid(loaded)
    return public(loaded)


def load_pair(
    before: ModelSource, after: ModelSource, given: Mapping[str, Any], *, whole: bool = False
) -> tuple[Model, Model]:
    """Two models to compare. A Keras file has no keys of its own, and gets those of the other.

    Unless `whole`, it and an export of Keras 2 lose their objects, which have nothing in common.
    """
    is_turned = is_keras(before) and not is_keras(after)
    first = loaded(after if is_turned else before, given)
    source = before if is_turned else after
    if is_keras(source):
        from graphpass.edit.trimming import without_objects
        from graphpass.runtime.keras_keys import is_keras_2, keys_of

        meta = next((m for m in first.metagraphs if "serve" in m.tags), first.metagraphs[0])
        exported = read(source, keys=keys_of(meta), **opening(given))
        source = public(_with_only(exported, meta.signatures.keys()))
        if not whole and is_keras_2(meta) and len(first.metagraphs) == 1:
            _log.info("%s is from Keras 2, so only its signatures are compared", first.label)
            first, source = public(without_objects(first)), public(without_objects(source))
    second = load(source, **opening(given))
    # It may have other tags, or lack a tensor, which the comparison then reports.
    with contextlib.suppress(OptionError):
        second = loaded(second, given)
    return (second, first) if is_turned else (first, second)


def _with_only(model: ir.Model, names: Set[str]) -> ir.Model:
    """Keras adds a default signature to every export."""
    from graphpass.edit.metagraph_def import with_records
    from graphpass.edit.objects import drop_signature

    def drop(proto: Any) -> None:
        for name in own - names:
            del proto.signature_def[name]
            drop_signature(proto.object_graph_def, name)

    own = model.metagraphs[0].signatures.keys()
    return with_records(model, drop) if own & names and own - names else model


def read(
    model: ModelSource, *, trust: bool = False, op_library: Names = None, keys: "Keys | None" = None
) -> ir.Model:
    """As `load`, but the graph may be broken. `keys` are for the export of a Keras file."""
    libraries = tuple(map(_library, repeated(op_library or ())))

    def export(path: Path, suffix: str) -> Path:
        from graphpass.runtime import ChildError
        from graphpass.runtime.keras_files import export_keras

        _log.info("exporting %s with Keras", printable(model))
        try:
            return export_keras(path, suffix, libraries, trust=trust, keys=keys)
        except ChildError as error:
            cause = printable(error)
            raise ModelError(f"{printable(path)} cannot be exported, as {cause}") from error

    if isinstance(model, str | os.PathLike):
        steps.begin(f"reading {model}")
    found = read_model(model, export)
    if found is not model and found.kind == "savedmodel" and lacks_signatures(found):
        _log.info("%s %s", found.label, NO_SIGNATURE)
    return found.with_op_libraries(libraries)


def opening(given: Mapping[str, Any]) -> Opening:
    """Those of a command's keywords that `load` takes."""
    return {"trust": bool(given.get("trust")), "op_library": given.get("op_library")}


def opened(model: ModelSource, given: Mapping[str, Any]) -> ModelSource:
    """`model` for a later plain `load`. It is read now only if the keywords bear on that."""
    is_needed = any(opening(given).values()) or given.get("inputs") or given.get("outputs")
    return loaded(model, given) if is_needed else model


def loaded(model: ModelSource, given: Mapping[str, Any]) -> Model:
    """`load` by a command's keywords. The calls around a tensor that they name are inlined."""
    source = load(model, **opening(given))
    if not (names := [n for key in ("inputs", "outputs") for n in comma_separated(given.get(key))]):
        return source
    from graphpass.edit.inlining import with_tensors_at_the_top

    tags = given.get("tags")
    return with_tensors_at_the_top(source, source.metagraph(tags and comma_separated(tags)), names)


def _library(given: str) -> str:
    """The absolute path of a shared library, or the name of a package."""
    if Path(given).is_file():
        return str(Path(given).absolute())
    name = str(given).replace("-", "_")
    if not all(map(str.isidentifier, name.split("."))) or name.endswith((".so", ".dylib", ".dll")):
        raise OptionError(f"--op-library {printable(given)} is no file; check the path")
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        raise OptionError(
            f"--op-library {printable(given)} is no file, and no installed package; install it "
            "beside graphpass, in the release for its TensorFlow"
        )
    return name


def blames_malformed(command: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make a command that trips over a malformed `model` say what is wrong with it.

    `load` checks only edges and names. Types and attributes are checked once something has failed.
    """

    @functools.wraps(command)
    def guarded(*args: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            return command(*args, **keywords)
        except (GraphpassError, MemoryError, OSError):
            raise
        except Exception as error:
            # A wrong keyword fails before the command has begun.
            if error.__traceback__ and error.__traceback__.tb_next:
                require_well_formed(args[0] if args else keywords.get("model"))
            raise

    return guarded


def require_well_formed(source: Any) -> None:
    """Raise `ModelError` for the first error of the audit's Structure rules at a node."""
    from graphpass.auditing.engine import examine
    from graphpass.auditing.registry import CHECKS

    try:
        model = read_model(source)
        findings, _ = examine(model, [c for c in CHECKS if c.rule.code.startswith("STR")])
    except GraphpassError:
        return
    found = next((each for each in findings if each.severity == "error" and each.node), None)
    if found is not None:
        inside = f" in function {found.function}" if found.function else ""
        fault = printable(f"node {found.node}{inside}: {found.message}")
        raise ModelError(f"{model.label}: {fault}; `graphpass audit` lists every fault")
