"""The CPU on which things are measured."""

import contextlib
import platform
from pathlib import Path


def cpu_name() -> str:
    return _field("model name") or platform.processor() or platform.machine()


def has_bfloat16() -> bool:
    """Whether it multiplies bfloat16 natively. Elsewhere TensorFlow emulates that, slowly."""
    flags = f"{_field('flags')} {_field('Features')}".split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def _field(name: str) -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for key, _, value in (line.partition(":") for line in lines):
            if key.strip() == name:
                return value.strip()
    return ""
