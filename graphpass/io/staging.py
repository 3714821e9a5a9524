"""The hidden folder in which an output is built, and the step that puts it in its place."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

NEW, _OLD = "new", "old"
_PREFIX = ".graphpass-"


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A folder with an empty `NEW` in it. Those that killed runs left in `parent` are removed."""
    for left in parent.glob(f"{_PREFIX}*"):
        # `NEW` is made once the lock is held, and `_OLD` may be the only copy of an earlier output.
        with contextlib.suppress(OSError):
            if (left / NEW).is_dir() and not os.path.lexists(left / _OLD):
                with _locked(left):
                    shutil.rmtree(left)
    stage = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_locked(stage))
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        (stage / NEW).mkdir()
        yield stage


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises `OSError` if a living run holds the folder, or where there are no locks."""
    if sys.platform == "win32":
        raise OSError("folders cannot be locked")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def move_into_place(source: Path, target: Path, stage: Path, force: bool) -> None:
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
        target.rename(aside)
        try:
            source.rename(target)
        except BaseException:
            aside.rename(target)
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where Linux and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    at_cwd, exchange = -100, 2
    return renameat2 is not None and not renameat2(
        at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), exchange
    )
