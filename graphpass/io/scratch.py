"""Private temporary folders. One is locked while in use, so a later run can remove what is left."""

import atexit
import contextlib
import glob
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

_PREFIX = "graphpass-"
# No folder of the user's, such as a checkout in graphpass-main, holds this.
_INNER = "graphpass-scratch"
_FEEDS = "graphpass-feed-"
_until_exit = contextlib.ExitStack()
_in_use: set[Path] = set()
_is_ending, _making = threading.Event(), threading.RLock()
_feed_marks: list[Path] = []


@atexit.register
def _remove_all() -> None:
    """A background thread never leaves its `with` once the process ends."""
    with _making:
        _is_ending.set()
    _until_exit.close()
    # The second time is for what a thread wrote during the first.
    for folder in [*_in_use] * 2:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    remove_abandoned()
    with contextlib.ExitStack() as stack:
        with _making:
            if _is_ending.is_set() and threading.current_thread().daemon:
                raise OSError("the process is ending")
            folder = stack.enter_context(held_folder(Path(tempfile.gettempdir()), _PREFIX, _INNER))
            _in_use.add(folder)
        yield folder / _INNER
    _in_use.remove(folder)


def scratch_folder() -> Path:
    """It lasts as long as the process, since a model's weights stay in their files."""
    return _until_exit.enter_context(temporary_folder())


def feed_file() -> tuple[int, str]:
    """As `mkstemp`. The file is for the user, and stays unless a signal ends this process."""
    if not _feed_marks or not _feed_marks[-1].exists():
        _feed_marks.append(scratch_folder().parent)
    return tempfile.mkstemp(prefix=_feed_prefix(_feed_marks[-1]), suffix=".npz")


@contextlib.contextmanager
def dropping_feeds() -> Iterator[None]:
    """For a block whose feeds nobody is told of."""
    earlier = _saved_feeds()
    try:
        yield
    finally:
        drop_feeds(earlier)


def drop_feeds(spared: Collection[Path] = ()) -> None:
    """Remove the files of `feed_file` that this process has made."""
    for feed in _saved_feeds().difference(spared):
        feed.unlink(missing_ok=True)


def _saved_feeds() -> set[Path]:
    return {feed for mark in _feed_marks for feed in _feeds_of(mark)}


def remove_abandoned() -> None:
    """Remove what killed runs left in the temporary folder."""
    with contextlib.suppress(OSError):
        for left in abandoned(Path(tempfile.gettempdir()), _PREFIX, _INNER):
            for feed in _feeds_of(left):
                feed.unlink(missing_ok=True)
            shutil.rmtree(left, ignore_errors=True)


def _feed_prefix(mark: Path) -> str:
    return f"{_FEEDS}{mark.name.removeprefix(_PREFIX)}-"


def _feeds_of(mark: Path) -> list[Path]:
    return list(mark.parent.glob(f"{glob.escape(_feed_prefix(mark))}*.npz"))


@contextlib.contextmanager
def held_folder(parent: Path, prefix: str, inner: str) -> Iterator[Path]:
    """A new folder that only its owner can enter. `inner` is made in it once the lock is held."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        (folder / inner).mkdir(0o700)
        yield folder


def abandoned(parent: Path, prefix: str, inner: str) -> Iterator[Path]:
    """Each `held_folder` that no living run holds. It is locked until the next is asked for."""
    for left in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError):
            if (left / inner).is_dir() and not left.is_symlink():
                with locked(left):
                    yield left


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Raises `OSError` where there are no locks, and without `wait` if a living run holds it."""
    if sys.platform == "win32":
        raise OSError("folders cannot be locked")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
