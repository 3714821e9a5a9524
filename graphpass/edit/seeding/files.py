"""Seeding the files of a model that we wrote: its checkpoint and its assets."""

from pathlib import Path

import numpy as np

from graphpass.edit.seeding.stand_ins import StandIns, UnseedableError, as_text
from graphpass.io.checkpoint import CheckpointIndex, read_index, records
from graphpass.io.checkpoint_subset import index_table
from graphpass.io.checksum import masked_crc
from graphpass.io.companions import companions
from graphpass.io.read import asset_paths
from graphpass.io.tensor_data import (
    OBJECT_GRAPH_KEY,
    as_numbers,
    read_bytes,
    read_tensor,
    tensor_attr,
)
from graphpass.io.varint import varint
from graphpass.ir import Model
from graphpass.messages.wording import printable
from graphpass.schema import dtypes


def seed_files(model: Model, stand_ins: StandIns) -> None:
    """Overwrite each file beside the graph. Raises `UnseedableError` for one of another kind."""
    prefix, assets = model.files.checkpoint, asset_paths(model)
    index = read_index(prefix, any_byte_order=True) if prefix else None
    if prefix and (index is None or index.big_endian):
        raise UnseedableError("its checkpoint, which is of the V1 format or big-endian,")
    done = _seed_checkpoint(index, stand_ins) if index else set()
    for name, path in companions(model, Path("." if model.files.folder else "m")).copies.items():
        if path.is_dir() or path in done:
            continue
        if (
            assets.isdisjoint((path, *path.parents))
            or as_text(content := path.read_bytes()) is None
        ):
            raise UnseedableError(f"the failure needs the file {printable(name)}, which")
        path.write_bytes(stand_ins.string(content))


def _seed_checkpoint(index: CheckpointIndex, stand_ins: StandIns) -> set[Path]:
    """Each shard is written anew, as the old one may have bytes that no entry points to."""
    path, shards = Path(f"{index.prefix}.index"), [*map(index.shard, range(index.shard_count))]
    rows = dict(records(path.read_bytes()))
    for number, shard in enumerate(shards):
        with (new := shard.with_name(f"{shard.name}.new")).open("wb") as file:
            for key, entry in index.entries.items():
                if entry.shard_id == number and not entry.slices:
                    content, entry.crc32c = _seeded_entry(index, key, stand_ins)
                    entry.offset, entry.size = file.tell(), len(content)
                    file.write(content)
                    rows[key.encode(errors="surrogateescape")] = entry.SerializeToString()
        new.replace(shard)
    path.write_bytes(index_table(sorted(rows.items())))
    return {path, *shards}


def _seeded_entry(index: CheckpointIndex, key: str, stand_ins: StandIns) -> tuple[bytes, int]:
    """Its bytes and their checksum, as tensorflow/core/util/tensor_bundle writes them."""
    entry = index.entries[key]
    if key == OBJECT_GRAPH_KEY:
        return read_bytes(index, key).tobytes(), entry.crc32c
    if (old := read_tensor(index, key)) is None:
        raise UnseedableError(f"the {dtypes.name(entry.dtype)} {printable(key)} of its checkpoint")
    new = stand_ins.like(as_numbers(old, entry.dtype))
    if entry.dtype != dtypes.STRING:
        content = tensor_attr(new, entry.dtype).tensor.tensor_content
        return content, masked_crc([content])
    lengths = np.array([*map(len, new.flat)], "<u4")
    rest = masked_crc([lengths.tobytes()]).to_bytes(4, "little") + b"".join(new.flat)
    return b"".join(map(varint, lengths.tolist())) + rest, masked_crc([lengths.tobytes(), rest])
