"""Timing whole processes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]
_FINDING = frozenset({"diff", "audit", "verify"})


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    ratio: str


def graphpass(*arguments: str | Path) -> Command:
    return [program("graphpass"), *arguments]


def program(name: str) -> Path:
    """A command of this environment."""
    return Path(sys.executable).with_name(name)


def module(name: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-m", name, *arguments]


def run(command: Command) -> Cost:
    """The wall time and the peak resident memory of one process. Status 1 is a finding."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        may_find = _FINDING.intersection(command) and "--prove-only" not in command
        if process.returncode not in ((0, 1) if may_find else (0,)):
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read().decode()[-2000:]}")
    return Cost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def compare(*commands: Command) -> list[Cost]:
    """The median cost of each command. They take turns, so that a busy spell slows them alike."""
    _, *rounds = (list(map(run, commands)) for _ in range(4))
    return [_median(costs) for costs in zip(*rounds, strict=True)]


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))
