"""Outputs are built under a hidden name, and then put in their place."""

import contextlib
import ctypes
import errno
import filecmp
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from graphpass.io.access import make_folders, readers_of, restrict
from graphpass.io.paths import resolved
from graphpass.io.scratch import abandoned, held_folder, locked
from graphpass.ir.model import Readers

NEW, _OLD = "new", "old"
_PREFIX = ".graphpass-"
_EVERYONE = Readers()
_UNREPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def write_whole(path: Path, content: bytes, readers: Readers = _EVERYONE) -> None:
    """Write one small file, which is then the old one or all of the new. Raises `OSError`."""
    if path.is_file() or not path.exists():
        try:
            _replace_file(resolved(path), content, readers)
            return
        except OSError as error:
            if error.errno not in _UNREPLACEABLE or not path.exists():
                raise
    # A pipe, a device, a mounted file or one in a read-only folder can only be written into.
    if path.is_file():
        with contextlib.suppress(OSError):
            restrict(path, readers)
    path.write_bytes(content)


def _replace_file(target: Path, content: bytes, readers: Readers) -> None:
    make_folders(target.parent, readers)
    with staging_folder(target.parent) as stage:
        new = stage / NEW / target.name
        new.write_bytes(content)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, new)
        restrict(new, readers)
        new.replace(target)


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A folder with an empty `NEW` in it. Those that killed runs left in `parent` are removed."""
    for left in abandoned(parent, _PREFIX, NEW):
        # `_OLD` may be the only copy of an earlier output.
        if not os.path.lexists(left / _OLD):
            shutil.rmtree(left, ignore_errors=True)
    with held_folder(parent, _PREFIX, NEW) as stage:
        yield stage


def move_into_place(stage: Path, target: Path, old: Sequence[Path], force: bool) -> None:
    """Move all that `NEW` holds to beside `target`, the model itself. The `old` files there go."""
    model = stage / NEW / target.name
    beside = [path for path in (stage / NEW).iterdir() if path != model]
    with contextlib.ExitStack() as stack:
        if beside:
            with contextlib.suppress(OSError):
                stack.enter_context(locked(target.parent, wait=True))
        if len(old) == len(beside) and all(_is_copy(stage / NEW / p.name, p) for p in old):
            _move(model, target, stage, force)
        else:
            leaving = filter(os.path.lexists, (target, *old) if force else ())
            _move_together(leaving, [*beside, model], target.parent, stage)


def move_sparing(new: Path, target: Path) -> Path:
    """Give the folder `new` the name of the folder `target`, and return the name that that gets.

    The old files never enter a staging folder, which a later run would remove after a kill.
    """
    names = (f"{target.name}.old{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    aside = next(path for path in map(target.with_name, names) if not os.path.lexists(path))
    ours = new.stat()
    try:
        new.rename(aside)
        if not _exchange(aside, target):
            aside.rename(new)
            target.rename(aside)
            new.rename(target)
    finally:
        if aside.exists() and os.path.samestat(aside.stat(), ours):
            aside.rename(new)
        elif not os.path.lexists(target):
            _put_back(aside, target)
    return aside


def _is_copy(new: Path, old: Path) -> bool:
    is_alike = new.is_file() and old.is_file() and readers_of([new]) == readers_of([old])
    return is_alike and filecmp.cmp(new, old, shallow=False)


def _move_together(
    leaving: Iterable[Path], arriving: Iterable[Path], folder: Path, stage: Path
) -> None:
    """Several names cannot change in one step, so the graph file leaves first and arrives last.

    A kill can then leave no graph file, but never one beside another model's weights. Ctrl-C can
    come between any two lines, so each undoing is registered before its step.
    """
    (stage / _OLD).mkdir()
    with contextlib.ExitStack() as undo:
        for path in leaving:
            undo.callback(_put_back, stage / _OLD / path.name, path)
            path.rename(stage / _OLD / path.name)
        for path in arriving:
            undo.callback(_take_back, path, folder / path.name)
            _move(path, folder / path.name, stage, force=False)
        undo.pop_all()


def _put_back(aside: Path, target: Path) -> None:
    if os.path.lexists(aside):
        aside.replace(target)


def _take_back(source: Path, target: Path) -> None:
    """Remove `target` if `source` was moved or linked there."""
    if target.exists() and (not source.exists() or source.samefile(target)):
        target.unlink()


def _move(source: Path, target: Path, stage: Path, force: bool) -> None:
    """Give `source` its name. What had that name goes into `stage`."""
    aside = stage / _OLD
    if not force and source.is_file():
        # Unlike a rename, a link fails when another run has just taken the name.
        try:
            os.link(source, target)
        except FileExistsError:
            raise
        except OSError:
            source.rename(target)
    elif not force or not os.path.lexists(target) or not (source.is_dir() or target.is_dir()):
        source.replace(target)
    elif not _exchange(source, target):
        try:
            target.rename(aside)
            source.rename(target)
        finally:
            if source.exists():
                _put_back(aside, target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where Linux and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    at_cwd, exchange = -100, 2
    return renameat2 is not None and not renameat2(
        at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), exchange
    )
