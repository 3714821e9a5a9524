"""Snappy decompression, for the blocks of a checkpoint's index."""


def decompressed(content: bytes, at: int, size: int) -> bytes:
    """The `size` bytes that the elements from `at` on spell. Raises `ValueError`."""
    out = bytearray()
    while at < len(content):
        kind, upper = content[at] & 3, content[at] >> 2
        # How many bytes follow the tag: those of a literal's length, or of a copy's distance.
        width = max(upper - 59, 0) if kind == 0 else 1 << (kind - 1)
        number = int.from_bytes(content[at + 1 : at + 1 + width], "little")
        at += 1 + width
        if kind == 0:
            length = (number if width else upper) + 1
            out += content[at : at + length]
            at += length
            continue
        length, back = (
            (4 + (upper & 7), upper >> 3 << 8 | number) if kind == 1 else (upper + 1, number)
        )
        if not 0 < back <= len(out):
            raise ValueError("a copy starts before the block")
        # A copy may overlap its own output, and then repeats.
        start = len(out) - back
        out += (out[start : start + length] * (length // back + 1))[:length]
    if len(out) != size:
        raise ValueError("the block has another size than it states")
    return bytes(out)
