"""Doing two things at once, since loading or copying a model keeps only one core busy."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

_T = TypeVar("_T")


def started(task: Callable[[], _T], *, now: bool) -> Callable[[], _T]:
    """A function that returns the task's result. Without `now`, its first call does the task."""
    return in_background(task).result if now else cache(task)


def in_background(task: Callable[[], _T]) -> Future[_T]:
    future: Future[_T] = Future()

    def work() -> None:
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    # An interrupted command must not wait for it.
    threading.Thread(target=work, daemon=True).start()
    return future
