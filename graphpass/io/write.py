"""Write a model so that it appears whole or not at all, and never over its own input."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import TypeAlias

from graphpass.io.access import make_folders, readers_of, restrict
from graphpass.io.checkpoint_subset import write_kept_tensors
from graphpass.io.companions import companions, needed_files
from graphpass.io.paths import resolved, resolved_above
from graphpass.io.read import (
    PROTO_NAMES,
    checkpoint_beside,
    checkpoint_files,
    checkpoint_prefix,
    shards_at,
)
from graphpass.io.serialize import serialized_parts
from graphpass.io.staging import NEW, move_into_place, move_sparing, staging_folder
from graphpass.ir import Model
from graphpass.messages.errors import OutputError
from graphpass.messages.wording import listed, printable
from graphpass.support.background import in_background

# Waits for the copies that were begun early, and gives each by the file that it is a copy of.
EarlyCopies: TypeAlias = Callable[[], Mapping[Path, Path]]


def save_model(
    model: Model, output: Path, *, force: bool = False, early: EarlyCopies = dict
) -> Path:
    with staged(model, output, force=force, early=early):
        return output


@contextlib.contextmanager
def copying_early(model: Model, output: Path | None) -> Iterator[EarlyCopies]:
    """Copy the checkpoint to beside `output` in the background, while the rewrite is worked out."""
    if output is None:
        yield dict
        return

    def copy(folder: Path) -> dict[Path, Path]:
        copies, needed = {}, sorted(needed_files(model).intersection(checkpoint_files(model)))
        # Whatever is not copied here is tried again later, and its fault reported then.
        with contextlib.suppress(OSError):
            for index, source in enumerate(needed):
                copies[source] = shutil.copyfile(source, folder / str(index))
        return copies

    with contextlib.ExitStack() as stack:
        with _as_output_error(output):
            folder = stack.enter_context(staging_folder(_anchor(output))) / NEW
        copying = in_background(lambda: copy(folder))
        # A refusal or an interruption does not wait for a long copy.
        stack.callback(futures.wait, [copying], 1)
        yield copying.result


@contextlib.contextmanager
def staged(
    model: Model, output: Path, *, force: bool = False, early: EarlyCopies = dict
) -> Iterator[Path]:
    """Write the model beside `output`, yield that path, and move it into place on success."""
    check_output(model, output, force=force)
    target = resolved_above(output)
    with contextlib.ExitStack() as stack:
        with _as_output_error(output):
            stage = stack.enter_context(staging_folder(_anchor(output)))
            write_model(model, stage / NEW / target.name, early=early)
            _restrict_all(model, stage / NEW / target.name)
        yield stage / NEW / target.name
        check_output(model, output, force=force)
        with _as_output_error(output):
            tell_of_foreign(model, output)
            make_folders(target.parent, model.files.readers)
            if _holds_other_files(target):
                aside = move_sparing(stage / NEW / target.name, target)
                message = "%s was no SavedModel, so it was moved to %s"
                logging.getLogger(__name__).warning(message, printable(output), printable(aside))
            else:
                move_into_place(stage, target, _old_shards(model, target), force)


def _holds_other_files(target: Path) -> bool:
    """--force replaces a model, and deletes no other folder."""
    is_full = target.is_dir() and not target.is_symlink() and any(target.iterdir())
    return is_full and not any((target / name).is_file() for name in PROTO_NAMES)


def check_output(model: Model, output: Path, *, force: bool = False) -> None:
    """Raise OutputError unless `model` may be written to `output`."""
    files = model.files
    inputs = [files.proto, files.folder, files.packed, *files.shards.values()]
    if files.given is not None and files.proto is not None and not _is_version(model, output):
        # A TF Serving folder of versions is the input too, when that is what the user named.
        inputs += [
            p for p in files.proto.parents if files.given.is_dir() and p.samefile(files.given)
        ]
    with _as_output_error(output):
        inputs += companions(model, output).copies.values()
        protected = {form for p in inputs if p for form in (resolved(p), resolved_above(p))}
        beside = companions(model, output).copies if model.kind == "metagraph" else ()
        targets = [output, *beside, *_old_shards(model, output)]
        for target in targets:
            for form in (resolved(target), resolved_above(target)):
                if any(form.is_relative_to(p) or p.is_relative_to(form) for p in protected):
                    raise OutputError(
                        f"{printable(target)} is the input {model.label}, or lies inside or above "
                        "it; choose an output path somewhere else"
                    )
        _require_no_other_weights(model, output)
        for target in targets:
            if os.path.lexists(target) and not force:
                raise OutputError(f"{printable(target)} already exists; pass --force to replace it")
            if model.kind != "savedmodel" and target.is_dir() and any(target.iterdir()):
                raise OutputError(
                    f"{printable(target)} is a folder with files in it, and this model is written "
                    "as a file; name a file, such as one inside that folder"
                )


def _is_version(model: Model, output: Path) -> bool:
    """Whether `output` is a numbered folder beside the model's own, as TF Serving has them."""
    folder = model.files.folder
    if folder is None or not (folder.name.isdecimal() and output.name.isdecimal()):
        return False
    return resolved(output.parent) == resolved(folder.parent)


def _old_shards(model: Model, output: Path) -> list[Path]:
    """The files that a MetaGraph's own checkpoint replaces, or that would be read in its place."""
    own = model.files.shards
    found = shards_at(checkpoint_prefix(output)) if own else {}
    # An index hides the files of the V1 format, whose names TFRecords often have too.
    return [path for suffix, path in found.items() if suffix[0] == "." or ".index" not in own]


def _require_no_other_weights(model: Model, output: Path) -> None:
    if model.kind != "metagraph" or model.files.shards or not model.metagraphs[0].restore_nodes:
        return
    if prefix := checkpoint_beside(output)[0]:
        raise OutputError(
            f"{printable(output)} would be read with the checkpoint {printable(prefix)}, which "
            f"{model.label} does not have; choose another output, or put that checkpoint beside "
            "the input"
        )


def write_model(model: Model, path: Path, *, link: bool = False, early: EarlyCopies = dict) -> None:
    """Write to a path that is new. With `link`, weights and assets are linked, not copied."""
    parts = serialized_parts(model)
    if model.kind == "savedmodel":
        path.mkdir()
    copies = companions(model, path).copies
    for target in (target for target, source in copies.items() if source.is_dir()):
        target.mkdir()
    rewritten = write_kept_tensors(model, copies)
    for target, source in copies.items():
        if source.is_dir() or source in rewritten:
            continue
        if source in early():
            early()[source].rename(target)
        elif not (link and _linked(source, target)):
            shutil.copyfile(source, target)
    for name, content in model.files.written.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(content)
    with (path / PROTO_NAMES[model.text] if model.kind == "savedmodel" else path).open(
        "wb"
    ) as file:
        file.writelines(parts)


def _restrict_all(model: Model, path: Path) -> None:
    """Keep the model at `path` to the readers of its source, and each copy to those of its own."""
    files = model.files
    sources = companions(model, path).copies
    if files.folder is not None:
        names = {part for name in files.written for part in (name, *name.parents[:-1])}
        sources |= {path / name: files.folder / name for name in names}
    for written in (path, *sources, *([path / PROTO_NAMES[model.text]] * path.is_dir())):
        own = readers_of([sources[written]] if written in sources and not files.packed else [])
        restrict(written, files.readers & own)


def tell_of_foreign(model: Model, output: Path) -> None:
    if foreign := companions(model, output).foreign:
        top = model.files.folder or foreign[0].parent
        logging.getLogger(__name__).warning(
            "left out what lies outside the model and is not needed to load it: %s",
            listed(str(path.relative_to(top)) for path in foreign),
        )


def _linked(source: Path, target: Path) -> bool:
    for make in (os.link, os.symlink):
        with contextlib.suppress(OSError):
            make(resolved(source), target)
            return True
    return False


def _anchor(output: Path) -> Path:
    """The nearest folder that exists. Missing ones are made last, so a failure leaves none."""
    return next(parent for parent in resolved_above(output).parents if parent.exists())


@contextlib.contextmanager
def _as_output_error(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # A copy that runs out of room names its source, which is not at fault.
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        where = "" if is_full or not error.filename else f" ({printable(error.filename)})"
        raise OutputError(
            f"{printable(output)} cannot be written: {printable(error.strerror or error)}{where}; "
            "nothing was changed"
        ) from error
