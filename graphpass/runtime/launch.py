"""Starting and ending child processes.

Importing TensorFlow takes seconds, so on Linux one server imports it and forks a fresh child for
each job. Elsewhere forking after that import is unsafe or impossible, and each child starts anew.
"""

import atexit
import contextlib
import os
import platform
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

# The server's protocol: FORK, with three descriptors, is answered by a pid; a pid by its status.
NUMBER = struct.Struct("<q")
FORK = 0

CAN_FORK = sys.platform == "linux"
_START_SECONDS = 600.0
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "CUDA_VISIBLE_DEVICES": "-1",
    "KERAS_BACKEND": "tensorflow",
    # NumPy multiplies no matrices there, and its threads would spin while they wait.
    "OPENBLAS_NUM_THREADS": "1",
}
# TensorFlow turns oneDNN on by the kind of x86 CPU, and most servers have such a one. Its fusions
# change the most answers, so a model is judged with them wherever it is checked.
_DEFAULTS = {"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() in ("x86_64", "AMD64") else {}


@dataclass(frozen=True)
class Process:
    """A running child. `end` kills it if need be and returns its exit status; call it once."""

    requests: IO[bytes]
    replies: IO[bytes]
    end: Callable[[], int]


def launch(log: IO[bytes]) -> Process:
    """Start a child whose stderr goes to `log`. Raises `OSError` if that is not possible."""
    if not CAN_FORK:
        return spawn(log, "jobs")
    with _lock:
        return _running_server().fork(log)


def warm_up() -> None:
    """Start importing TensorFlow in the background, so that the first job waits less."""
    if CAN_FORK:
        with _lock:
            _running_server()


class _Server:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_START_SECONDS)
        with theirs:
            # Nothing is written to stdin. It closes when this process dies, and the server follows.
            self._process = subprocess.Popen(
                [*_command(), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=_environment(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self.close)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def fork(self, log: IO[bytes]) -> Process:
        request_read, request_write = os.pipe()
        reply_read, reply_write = os.pipe()
        with contextlib.ExitStack() as ours:
            requests = ours.enter_context(os.fdopen(request_write, "wb"))
            replies = ours.enter_context(os.fdopen(reply_read, "rb"))
            try:
                pid = self._ask(FORK, [request_read, reply_write, log.fileno()])
            finally:
                os.close(request_read)
                os.close(reply_write)
            ours.pop_all()
        return Process(requests, replies, lambda: self._end(pid))

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._control.close()

    def _end(self, pid: int) -> int:
        with _lock:
            try:
                return self._ask(pid, [])
            except OSError:
                return -signal.SIGKILL

    def _ask(self, number: int, descriptors: list[int]) -> int:
        try:
            socket.send_fds(self._control, [NUMBER.pack(number)], descriptors)
            answer = self._control.recv(NUMBER.size)
            if len(answer) < NUMBER.size:
                raise ConnectionError("the process that imports TensorFlow has ended")
        except BaseException:
            # After an interruption, the next answer would belong to this question.
            self.close()
            raise
        return int(NUMBER.unpack(answer)[0])


_lock = threading.Lock()
_server: _Server | None = None


def _running_server() -> _Server:
    global _server
    if _server is None or not _server.is_usable():
        _server = _Server()
    return _server


def spawn(log: IO[bytes], module: str) -> Process:
    """Start a child from nothing, to do the `Jobs` of one module of `child/`."""
    command = [*_command(), module]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=_environment()
    )

    def end() -> int:
        process.kill()
        return process.wait()

    if process.stdin is None or process.stdout is None:
        raise OSError("the child has no pipes")
    return Process(process.stdin, process.stdout, end)


def _command() -> list[str]:
    # -P keeps the working directory, which may be a downloaded model's, off the import path.
    return [sys.executable, "-P", "-m", "graphpass.runtime.child"]


def _environment() -> dict[str, str]:
    ours = str(Path(__file__).parents[2])
    here = {"", str(Path.cwd())} - {ours}
    paths = [*(path for path in sys.path if path not in here), ours]
    return {**_DEFAULTS, **os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(paths)}
