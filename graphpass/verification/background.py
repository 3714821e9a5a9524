"""Doing two things at once, since loading a model keeps only one core busy."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

from graphpass.io.read import checkpoint_files
from graphpass.ir import Model

_T = TypeVar("_T")
# A loaded model takes several times its size, so larger ones are loaded one at a time.
_MAX_BYTES_TO_OVERLAP = 2**29


def is_small(model: Model) -> bool:
    files = [*checkpoint_files(model), *filter(None, [model.files.proto])]
    return sum(path.stat().st_size for path in files if path.is_file()) <= _MAX_BYTES_TO_OVERLAP


def started(task: Callable[[], _T], *, now: bool) -> Callable[[], _T]:
    """A function that returns the task's result. Without `now`, its first call does the task."""
    if not now:
        return cache(task)
    future: Future[_T] = Future()

    def work() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    # An interrupted command must not wait for it.
    threading.Thread(target=work, daemon=True).start()
    return future.result
