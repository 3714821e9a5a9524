"""Writing the byte formats that models decode: WAV, PNG, tf.Example and tf.SequenceExample."""

import io
import struct
import wave
import zlib
from collections.abc import Iterable, Mapping, Sequence

from graphpass.io.varint import varint
from graphpass.runtime import Array

_SAMPLE_RATE = 16000
_PNG_COLOR_TYPES = {1: 0, 3: 2, 4: 6}


def wav(samples: Array) -> bytes:
    """A 16-bit WAV file of `samples`, shaped [frames, channels] and within [-1, 1]."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(samples.shape[1])
        file.setsampwidth(2)
        file.setframerate(_SAMPLE_RATE)
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def png(pixels: Array) -> bytes:
    """A PNG file of uint8 `pixels`, shaped [height, width, channels]."""
    height, width, channels = pixels.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOR_TYPES[channels], 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


def example(
    features: Mapping[bytes, Array], feature_lists: Mapping[bytes, Sequence[Array]]
) -> bytes:
    """A serialized tf.Example, or with `feature_lists` a tf.SequenceExample, which extends it."""
    context = _field(1, _map((key, _feature(values)) for key, values in features.items()))
    if not feature_lists:
        return context
    lists = (
        (key, b"".join(_field(1, _feature(step)) for step in steps))
        for key, steps in feature_lists.items()
    )
    return context + _field(2, _map(lists))


def _feature(values: Array) -> bytes:
    if values.dtype == object:
        return _field(1, b"".join(_field(1, item) for item in values.flat))
    if values.dtype.kind == "f":
        return _field(2, _field(1, values.astype("<f4").tobytes()))
    return _field(3, _field(1, b"".join(varint(int(item) % 2**64) for item in values.flat)))


def _map(items: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join(_field(1, _field(1, key) + _field(2, value)) for key, value in items)


def _field(number: int, data: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(data)) + data
