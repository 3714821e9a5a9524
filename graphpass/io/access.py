"""Who may read a model, and keeping what is made from it to those."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from graphpass.ir.model import Readers


def readers_of(paths: Iterable[Path]) -> Readers:
    """Those who can read each of these files and enter each of these folders, where they exist."""
    found = Readers()
    for path in paths if os.name == "posix" else ():
        with contextlib.suppress(OSError, ValueError):
            status = path.stat()
            group = stat.S_IXGRP if stat.S_ISDIR(status.st_mode) else stat.S_IRGRP
            if not status.st_mode & group:
                return Readers(everyone=False)
            if not status.st_mode & (group >> 3):
                found &= Readers(everyone=False, group=status.st_gid)
    return found


def restrict(path: Path, readers: Readers) -> None:
    """Take from a file or folder of our own the rights of all others. It never gives any."""
    if readers.everyone:
        return
    status, kept = path.stat(), stat.S_IRWXU | stat.S_ISGID
    with contextlib.suppress(OSError):
        if readers.group is not None:
            if status.st_gid != readers.group:
                os.chown(path, -1, readers.group)
            kept |= stat.S_IRWXG
    # A file system without modes, such as FAT, refuses.
    with contextlib.suppress(PermissionError):
        path.chmod(status.st_mode & kept)


def make_folders(folder: Path, readers: Readers) -> None:
    """Make `folder`, and those above it that are missing."""
    for missing in [path for path in (folder, *folder.parents) if not path.is_dir()][::-1]:
        missing.mkdir(exist_ok=True)
        restrict(missing, readers)
