"""What a command is doing, on stderr.

The library names its long steps to a `progress` function. It logs the others at level DEBUG, and
only a terminal shows those.
"""

import contextlib
import itertools
import logging
import os
import sys
import threading
import time
import unicodedata
from collections.abc import Callable, Iterator

import click

from graphpass.messages.wording import printable

_QUIET_SECONDS = 0.7
_FRAME_SECONDS = 0.15


@contextlib.contextmanager
def progress(first: str = "starting") -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a step: on a status line, or in a pipe as a line of its own."""
    with contextlib.ExitStack() as stack:
        line = stack.enter_context(_StatusLine(first)) if sys.stderr.isatty() else None
        log, handler = logging.getLogger("graphpass"), _Messages(line)
        log.setLevel(logging.DEBUG if line else logging.INFO)
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)
        yield line.show if line else lambda step: click.echo(f"{printable(step)} ...", err=True)


class _StatusLine:
    """One line with the step and the time so far. A quick command never draws it.

    A thread draws it, beside one that computes. Importing a library for this there would take
    seconds, since each file that is read hands the interpreter back; and here it slows the start.
    """

    def __init__(self, step: str) -> None:
        self._step, self._drawn = step, 0
        self._lock, self._done = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._spin, daemon=True)

    def __enter__(self) -> "_StatusLine":
        # Graphviz is silenced by redirecting descriptor 2.
        self._terminal = os.dup(sys.stderr.fileno())
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._erase()
        os.close(self._terminal)

    def show(self, step: str) -> None:
        self._step = step

    def print_above(self, text: str) -> None:
        with self._lock:
            self._erase()
            click.echo(text, err=True)

    def _spin(self) -> None:
        start, frames = time.monotonic(), itertools.cycle("|/-\\")
        self._done.wait(_QUIET_SECONDS)
        while not self._done.is_set():
            self._draw(f"{next(frames)} {time.monotonic() - start:.0f} s  {printable(self._step)}")
            self._done.wait(_FRAME_SECONDS)

    def _erase(self) -> None:
        if self._drawn:
            self._draw("")

    def _draw(self, text: str) -> None:
        """With spaces and returns alone, which any terminal takes. It may have gone away."""
        with self._lock, contextlib.suppress(OSError):
            room = (os.get_terminal_size(self._terminal).columns or 80) - 1
            text = text.encode(sys.stderr.encoding, "replace").decode(sys.stderr.encoding)
            wide = (1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
            ends = [end for end in itertools.accumulate(wide) if end <= room]
            width = max(ends, default=0)
            line = text[: len(ends)] + " " * (min(self._drawn, room) - width)
            os.write(self._terminal, f"\r{line}\r".encode(sys.stderr.encoding))
            self._drawn = width


class _Messages(logging.Handler):
    """What the library logs: steps, and notes such as the version of a model that it chose."""

    def __init__(self, line: _StatusLine | None) -> None:
        super().__init__()
        self._line = line

    def emit(self, record: logging.LogRecord) -> None:
        if self._line is None:
            click.echo(f"note: {record.getMessage()}", err=True)
        elif record.levelno > logging.DEBUG:
            self._line.print_above(f"note: {record.getMessage()}")
        else:
            self._line.show(record.getMessage())
