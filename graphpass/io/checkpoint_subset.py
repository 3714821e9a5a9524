"""Write a checkpoint that holds only some tensors of another. Their bytes are only copied."""

import struct
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

from graphpass.io.checkpoint import FOOTER_BYTES, MAGIC, CheckpointIndex, read_index, records
from graphpass.io.checksum import masked_crc
from graphpass.io.varint import varint
from graphpass.ir import Model
from graphpass.schema.messages import Message, message_class

_CHUNK_BYTES = 2**24
_ALIGNMENT = 64


def write_kept_tensors(model: Model, copies: Mapping[Path, Path]) -> set[Path]:
    """Write the checkpoint among `copies` if the model keeps only part; give the sources done.

    Each shard keeps its file name, even if no tensor is left in it.
    """
    kept, prefix = model.files.kept_tensors, model.files.checkpoint
    if kept is None or prefix is None or not (index := read_index(prefix, any_byte_order=True)):
        return set()
    targets = {source: target for target, source in copies.items()}
    shards, index_file = [*map(index.shard, range(index.shard_count))], Path(f"{prefix}.index")
    if not targets.keys() >= {index_file, *shards}:
        return set()
    values = kept_records(index, kept)
    parse = message_class("tensorflow.BundleEntryProto").FromString
    entries = {key: parse(value) for key, value in values.items()}
    for number, shard in enumerate(shards):
        with shard.open("rb") as old, targets[shard].open("wb") as new:
            for entry in (e for e in entries.values() if e.shard_id == number and not e.slices):
                copy_entry(entry, old, new)
    values = {key: entry.SerializeToString(deterministic=True) for key, entry in entries.items()}
    header = next(records(index_file.read_bytes()))
    targets[index_file].write_bytes(index_table([header, *sorted(values.items())]))
    return {index_file, *shards}


def kept_records(
    index: CheckpointIndex, kept: Container[bytes] | None, replaced: Container[bytes] = ()
) -> dict[bytes, bytes]:
    """The entries of these tensors, or of all, with those of their slices."""
    rows = records(Path(f"{index.prefix}.index").read_bytes())
    return {
        key: value
        for key, value in rows
        if key and (kept is None or _whole(key) in kept) and _whole(key) not in replaced
    }


def copy_entry(entry: Message, old: BinaryIO, new: BinaryIO) -> None:
    """Copy a tensor's bytes, and have its entry say where they now are."""
    pad(new)
    old.seek(entry.offset)
    entry.offset = new.tell()
    for done in range(0, entry.size, _CHUNK_BYTES):
        new.write(old.read(min(_CHUNK_BYTES, entry.size - done)))


def pad(shard: BinaryIO) -> None:
    shard.write(bytes(-shard.tell() % _ALIGNMENT))


def _whole(key: bytes) -> bytes:
    """The key of the tensor that an entry is, or is a slice of."""
    if not key.startswith(b"\0"):
        return key
    return key[1:].partition(b"\0\1")[0].replace(b"\0\xff", b"\0").replace(b"\xff\0", b"\xff")


def index_table(rows: list[tuple[bytes, bytes]]) -> bytes:
    """A LevelDB table of one data block (tensorflow/core/lib/io/table_format.txt)."""
    data, meta = _block(rows), _block([])
    index = _block([(rows[-1][0], varint(0) + varint(len(data)))])
    content, handles = b"", []
    for block in (data, meta, index):
        handles.append(varint(len(content)) + varint(len(block)))
        content += block + b"\0" + struct.pack("<I", masked_crc([block, b"\0"]))
    return content + b"".join(handles[1:]).ljust(FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def _block(rows: Iterable[tuple[bytes, bytes]]) -> bytes:
    """No key shares a prefix with the one before it, so a search can start at each."""
    content, starts = bytearray(), []
    for key, value in rows:
        starts.append(len(content))
        content += b"\0" + varint(len(key)) + varint(len(value)) + key + value
    starts = starts or [0]
    return bytes(content) + struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
