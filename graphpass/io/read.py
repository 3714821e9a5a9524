"""Find a model's files from the path that a user gives, and read them."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from graphpass.io.access import readers_of
from graphpass.io.parse import BARE_CHECKPOINT, CHUNKED, parse_file
from graphpass.ir import Files, Model
from graphpass.ir.decode import decode_model
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import listed, printable
from graphpass.schema.messages import message_class

PROTO_NAMES = ("saved_model.pb", "saved_model.pbtxt")
WARMUP_FILE = Path("assets.extra/tf_serving_warmup_requests")
OLD_SHARDS = "-?????-of-?????"

_SHARD_SUFFIX = re.compile(r"\.index|(\.data)?-\d{5}-of-\d{5}")
_KERAS_PARTS = ("config.json", "metadata.json", "model.weights.h5")
_PRETRAINED_WEIGHTS = ("tf_model*.h5", "*.safetensors", "pytorch_model*.bin", "flax_model*.msgpack")
# A folder that has one of these is read as a whole.
_KNOWN_NAMES = (*PROTO_NAMES, "saved_model", "saved_model.cpb", "config.json")
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_log = logging.getLogger(__name__)

# From a Keras file or folder, and the suffix of its format, to a SavedModel's folder.
ExportKeras: TypeAlias = Callable[[Path, str], Path]


def read_model(source: Any, export: ExportKeras | None = None, like: Model | None = None) -> Model:
    """The model at a path, or in one of TensorFlow's own messages. A Model passes through.

    The graph is not validated, so that a broken one can be examined. `like` is for `decode_model`.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        try:
            return _read_path(Path(source), export, like)
        except OSError as error:
            where = printable(error.filename or source)
            raise ModelError(f"{where} cannot be read: {error.strerror}; check the path") from error
    name = getattr(getattr(source, "DESCRIPTOR", None), "full_name", "")
    if name in ("tensorflow.GraphDef", "tensorflow.MetaGraphDef"):
        return decode_model(message_class(name).FromString(source.SerializeToString()))
    raise ModelError(
        f"a {type(source).__name__} is not a model; pass a path, a model from graphpass.load, "
        "or a GraphDef"
    )


def _read_path(given: Path, export: ExportKeras | None, like: Model | None) -> Model:
    if not given.exists():
        if Path(f"{given}.meta").is_file():
            return _read_path(Path(f"{given}.meta"), export, like)
        if Path(f"{given}.index").is_file():
            raise ModelError(f"{printable(given)} is {BARE_CHECKPOINT}")
        raise ModelError(f"{printable(given)} does not exist; check the path")
    folder = _unpacked(given) if given.is_file() and not _keras_suffix(given) else None
    if folder is None:
        return _read_place(given, given, export, like)
    try:
        return _read_place(given, _inside(folder), export, like)
    except ModelError as error:
        raise ModelError(str(error).replace(str(folder), printable(given))) from error


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def _unpacked(path: Path) -> Path | None:
    start = _start_of(path)
    if not start.startswith(_ARCHIVES) and not start.startswith(b"ustar", 257):
        return None
    from graphpass.io.archives import unpacked

    return unpacked(path)


def _inside(folder: Path) -> Path:
    """What an archive wraps in folders: a model's own folder, or its one file."""
    while folder.is_dir():
        found = [path for path in folder.iterdir() if not path.name.startswith(".")]
        models = found if len(found) == 1 else sorted(filter(_holds_a_model, found))
        is_known = any(p.name in _KNOWN_NAMES or p.suffix == ".meta" for p in found)
        if (
            not models
            or (is_known and len(found) > 1)
            or any(p.name.isdecimal() for p in models[1:])
        ):
            break
        if len(models) > 1:
            names = listed(path.name for path in models)
            raise ModelError(f"{folder} holds several models, {names}; unpack it, and pass one")
        folder = models[0]
    return folder


def _holds_a_model(path: Path) -> bool:
    files = path.rglob("*") if path.is_dir() else [path]
    return any(file.suffix in (".pb", ".pbtxt", ".meta", ".keras", ".h5") for file in files)


def is_keras(source: object) -> bool:
    """Whether it is the path of a Keras file or folder."""
    with contextlib.suppress(OSError, ValueError):
        return isinstance(source, str | os.PathLike) and _keras_suffix(Path(source)) is not None
    return False


def _keras_suffix(path: Path) -> str | None:
    """The suffix by which Keras knows the format of a file; empty for an unpacked model."""
    if path.is_dir():
        is_saved = any((path / name).exists() for name in PROTO_NAMES)
        return "" if not is_saved and all((path / name).exists() for name in _KERAS_PARTS) else None
    start = _start_of(path) if path.is_file() else b""
    if start.startswith(b"PK\x03\x04"):
        import zipfile

        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return ".keras" if _KERAS_PARTS[-1] in archive.namelist() else None
    return ".h5" if start.startswith(b"\x89HDF") else None


def _read_place(given: Path, place: Path, export: ExportKeras | None, like: Model | None) -> Model:
    if (suffix := _keras_suffix(place)) is not None:
        if export is None:
            raise ModelError(f"{printable(place)} is a Keras model; pass it to graphpass.load")
        place = export(place, suffix)
    path = _proto_in(place) if place.is_dir() else place
    if place.is_dir() and path.parent != place:
        inner = path.parent.relative_to(place)
        what = f"version {inner}, the newest," if str(inner).isdecimal() else inner
        _log.info("reading %s of %s", printable(what), printable(given))
    if not path.is_file():
        raise ModelError(f"{printable(path)} is not a regular file; save the model to disk first")
    proto, text = parse_file(path)
    # Absolute, so that the model can still be saved after the working directory changes.
    path = path.absolute()
    if proto.DESCRIPTOR.name == "SavedModel":
        prefix = path.parent / "variables" / "variables"
        checkpoint = str(prefix) if Path(f"{prefix}.index").exists() else None
        # A copy under another name, as in a downloads folder, does not own what lies beside it.
        owns = path.name in PROTO_NAMES or checkpoint or (path.parent / "assets").is_dir()
        files = Files(given, path, path.parent if owns else None, checkpoint)
    elif proto.DESCRIPTOR.name == "MetaGraphDef":
        files = Files(given, path, None, *checkpoint_beside(path))
    else:
        files = Files(given, path)
    files = files if place == given else replace(files, packed=given.absolute())
    model = decode_model(proto, text=text, files=files, like=like)
    return replace(model, files=replace(files, readers=readers_of(_guards(model, given))))


def _guards(model: Model, given: Path) -> set[Path]:
    """The files and folders that one has to get through to read the model."""
    if model.files.packed:
        return {given, *(given / name for name in _KERAS_PARTS)}
    found = {model.files.proto or given, *checkpoint_files(model), *asset_paths(model)}
    top = given.absolute() if given.is_dir() else model.files.folder
    return found | {up for path in found for up in path.parents if top and up.is_relative_to(top)}


def asset_paths(model: Model) -> set[Path]:
    """The files and folders that any MetaGraph of a SavedModel lists as its assets."""
    folder, metas = model.files.folder, model.metagraphs
    return {folder / "assets" / name for m in metas for _, name in m.assets} if folder else set()


def _proto_in(folder: Path) -> Path:
    """The graph file of a SavedModel, of the newest version of one, or the only graph there."""
    versions = [p for p in folder.iterdir() if p.name.isdecimal() and p.is_dir()]
    for candidate in (folder, *sorted(versions, key=lambda p: int(p.name), reverse=True)):
        for name in PROTO_NAMES:
            if (candidate / name).exists():
                return candidate / name
    label = printable(folder)
    if (folder / "saved_model.cpb").exists():
        raise ModelError(f"{label} is {CHUNKED}")
    graphs = sorted(p for p in folder.iterdir() if p.suffix in (".pb", ".pbtxt", ".meta"))
    if len(graphs) == 1 and graphs[0].suffix == ".meta":
        return graphs[0]
    # Where `save_pretrained` and the Object Detection API put theirs.
    if any(any(folder.glob(f"saved_model/{n}saved_model.pb")) for n in ("", "[0-9]*/")):
        return _proto_in(folder / "saved_model")
    if (folder / "config.json").exists():
        if (folder / "model.weights.h5").exists():
            raise ModelError(
                f"{label} is an unpacked Keras model without its metadata.json; load it in Keras "
                "and call model.export(FOLDER)"
            )
        if any(any(folder.glob(pattern)) for pattern in _PRETRAINED_WEIGHTS):
            raise ModelError(
                f"{label} holds a Hugging Face model's weights but no graph; load it with its TF "
                "class, and call model.save_pretrained(FOLDER, saved_model=True)"
            )
    graphs += sorted(p.parent for name in PROTO_NAMES for p in folder.glob(f"*/{name}"))
    if not graphs and any(folder.glob("*.index")):
        raise ModelError(f"{label} is {BARE_CHECKPOINT}")
    step = (
        f"did you mean {printable(graphs[0])}?" if graphs else "pass a SavedModel or a graph file"
    )
    raise ModelError(f"{label} holds no saved_model.pb or saved_model.pbtxt; {step}")


def stored_file(model: Model, name: Path) -> bytes | None:
    """A file of a SavedModel's folder, as a rewrite has left it. Raises `OSError`."""
    files = model.files
    if name in files.written or files.folder is None:
        return files.written.get(name)
    path = files.folder / name
    return path.read_bytes() if path.is_file() and path not in files.omitted else None


def served_folder(model: Model) -> Path | None:
    """The folder from which TensorFlow would read the very graph file that `model` came from."""
    folder = model.files.folder
    found = (folder / name for name in PROTO_NAMES if folder and (folder / name).exists())
    is_named_truly = folder and model.files.proto == folder / PROTO_NAMES[model.text]
    return folder if is_named_truly and next(found, None) == model.files.proto else None


def checkpoint_prefix(meta_file: Path) -> Path:
    """The prefix of the checkpoint that belongs beside a MetaGraph file."""
    return meta_file.with_suffix("") if meta_file.suffix == ".meta" else meta_file


def shards_at(prefix: Path) -> dict[str, Path]:
    """The checkpoint files of either format with this prefix, by what follows it."""
    return {
        suffix: path
        for path in sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}*"))
        if _SHARD_SUFFIX.fullmatch(suffix := path.name.removeprefix(prefix.name))
    }


def checkpoint_beside(meta_file: Path) -> tuple[str | None, dict[str, Path]]:
    """The checkpoint that a MetaGraph file is read with, as in `Files`."""
    for prefix in _candidate_prefixes(meta_file):
        shards = shards_at(prefix)
        if ".index" in shards:
            return str(prefix), {s: p for s, p in shards.items() if s.startswith(".")}
        if old := {s: p for s, p in shards.items() if s.startswith("-")}:
            return f"{prefix}{OLD_SHARDS}", old
        if meta_file.suffix == ".meta" and prefix != meta_file and prefix.is_file():
            return str(prefix), {"-00000-of-00001": prefix}
    return None, {}


def _candidate_prefixes(meta_file: Path) -> list[Path]:
    """The file's own prefix, then what a `checkpoint` file in its folder names as the latest."""
    prefixes = [checkpoint_prefix(meta_file), meta_file.with_suffix("")]
    state = meta_file.parent / "checkpoint"
    if state.is_file():
        with state.open(errors="replace") as lines:
            latest = re.match(r'model_checkpoint_path:\s*"(?:.*[/\\])?(.+)"', lines.readline(4096))
        if latest:
            prefixes.append(meta_file.parent / latest[1])
    return prefixes


def checkpoint_files(model: Model) -> list[Path]:
    """The files that hold a model's variables."""
    if model.kind != "savedmodel" or model.files.folder is None:
        return list(model.files.shards.values())
    found = set(model.files.folder.glob("variables/variables*")) - model.files.omitted
    return sorted(path for path in found if path.is_file())
