"""Google's TPU compiler, in a child process of its own. No TPU is needed, and nothing runs."""

import contextlib
import dataclasses
import importlib.util
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from graphpass.io.scratch import temporary_folder
from graphpass.runtime.failures import ChildLostError
from graphpass.runtime.launch import spawn
from graphpass.runtime.process import Child
from graphpass.runtime.wire import Value


@dataclass(frozen=True)
class Target:
    """A slice as libtpu wants it: `v5e`, its grid of chips, and the chips of one host."""

    generation: str
    chips: tuple[int, ...]
    host_chips: tuple[int, ...]


@dataclass(frozen=True)
class Figures:
    """What the compiler says of a program, for one core. None where it does not say."""

    hbm_bytes: int
    argument_bytes: int
    flops: float | None
    seconds: float | None


def is_installed() -> bool:
    """Whether the packages of the `tpu-compiler` extra are there. None is imported."""
    return all(importlib.util.find_spec(name) for name in ("jax", "jaxlib", "libtpu"))


class TpuCompiler:
    """The compiler for one slice. Use it in a `with`, from one thread.

    Every method raises `ChildError`. After a crash or a missed deadline it starts again.
    """

    def __init__(self, target: Target, timeout: float) -> None:
        self._target, self._timeout = target, timeout
        self._child: Child | None = None
        # libtpu always writes logs, by default to /tmp.
        self._stack = contextlib.ExitStack()
        self._logs = self._stack.enter_context(temporary_folder())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._stack.close()

    def hbm_limit(self) -> int:
        """The bytes of HBM that a program may use on one core."""
        return int(self._ask("hbm_limit")["bytes"])

    def compile(
        self, hlo: bytes, device_ids: tuple[tuple[int, ...], ...], precision: str
    ) -> Figures:
        """Compile an HloModuleProto for devices given as [replica][logical core]."""
        module = {"hlo": Value("string", np.array(hlo, object))}
        return Figures(**self._ask("compile", module, device_ids=device_ids, precision=precision))

    def _ask(self, job: str, values: dict[str, Value] | None = None, **fields: Any) -> Any:
        if self._child is None:
            self._child = Child(self._timeout, lambda log: spawn(log, "tpu"), "the TPU compiler")
        target = dataclasses.asdict(self._target)
        try:
            return self._child.ask(
                job, values, target=target, logs=str(self._logs), **fields
            ).fields
        except ChildLostError:
            self._end()
            raise

    def _end(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None
