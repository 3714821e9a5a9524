"""The checksum that a checkpoint keeps for each tensor, and for each block of its index."""

from collections.abc import Iterable

import google_crc32c


def masked_crc(parts: Iterable[bytes]) -> int:
    """CRC-32C of the joined parts, masked as in tensorflow/core/lib/hash/crc32c.h."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
