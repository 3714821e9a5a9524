"""Tensors of zeros that take no memory, to stand for weights of which only the shape matters."""

import contextlib
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_WORTHWHILE_BYTES = 2**20
# Linux's flag, which Python names only from 3.13 on. It allows a mapping larger than the memory.
_MAP_NORESERVE = 0x4000


def unbacked_zeros(shape: Sequence[int], dtype_name: str) -> Any:
    """Zeros whose pages exist only once touched, so a model may be larger than this machine."""
    dtype = tf.as_dtype(dtype_name)
    size = math.prod(shape) * dtype.size if dtype.is_floating or dtype.is_integer else 0
    if sys.platform == "linux" and size >= _WORTHWHILE_BYTES:
        with contextlib.suppress(OSError):
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
            array = np.frombuffer(pages, f"u{dtype.size}").reshape(shape)
            return tf.bitcast(tf.experimental.dlpack.from_dlpack(array.__dlpack__()), dtype)
    return tf.zeros(shape, dtype)
