"""Give a SavedModel new weights or assets.

Its files move to a temporary folder, where the checkpoint is written anew. So whatever reads a
model finds them on disk, and saving copies them like any others.
"""

import shutil
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphpass.io.access import readers_of
from graphpass.io.checkpoint import read_index
from graphpass.io.checkpoint_subset import copy_entry, index_table, kept_records, pad
from graphpass.io.checksum import masked_crc
from graphpass.io.companions import companions
from graphpass.io.read import checkpoint_files
from graphpass.io.scratch import scratch_folder
from graphpass.io.tensor_data import Array, storage_dtype
from graphpass.io.varint import varint
from graphpass.io.write import tell_of_foreign, write_model
from graphpass.ir import Model
from graphpass.ir.attrs import encode_shape
from graphpass.messages.errors import OutputError
from graphpass.messages.wording import printable
from graphpass.schema import dtypes
from graphpass.schema.messages import Message, message_class

_ENTRY = message_class("tensorflow.BundleEntryProto")


class NewTensor(NamedTuple):
    """`array` has the `storage_dtype` of `dtype`, or `bytes` objects for a string."""

    array: Array
    dtype: int


def with_new_files(
    model: Model, tensors: Mapping[bytes, NewTensor], assets: Mapping[str, Path] | None = None
) -> Model:
    """`tensors` join or replace those that the checkpoint keeps. `assets` are copied by name."""
    files, folder = model.files, scratch_folder() / "model"
    sources = [*companions(model, folder).copies.values(), *(assets or {}).values()]
    prefix = folder / "variables" / "variables"
    try:
        rest = replace(
            files, omitted=files.omitted.union(checkpoint_files(model)), kept_tensors=None
        )
        write_model(replace(model, files=replace(rest, shards={})), folder)
        prefix.parent.mkdir(exist_ok=True)
        if is_stored := bool(tensors or files.checkpoint):
            _write_checkpoint(model, prefix, tensors)
        for name, source in (assets or {}).items():
            (target := folder / "assets" / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
    except OSError as error:
        raise OutputError(
            f"the new weights of {model.label} cannot be written to {printable(folder)}: "
            f"{error.strerror}; make room there, or set TMPDIR"
        ) from error
    tell_of_foreign(model, folder)
    moved = replace(
        files,
        folder=folder,
        checkpoint=str(prefix) if is_stored else None,
        shards={},
        omitted=frozenset(),
        kept_tensors=None,
        written={},
        packed=files.packed or files.folder or files.proto,
        readers=files.readers & readers_of(sources),
    )
    return replace(model, files=moved)


def _write_checkpoint(model: Model, prefix: Path, tensors: Mapping[bytes, NewTensor]) -> None:
    index = read_index(model.files.checkpoint) if model.files.checkpoint else None
    header = message_class("tensorflow.BundleHeaderProto")(num_shards=1, version={"producer": 1})
    entries = {}
    with Path(f"{prefix}.data-00000-of-00001").open("wb") as new:
        kept = kept_records(index, model.files.kept_tensors, tensors.keys()) if index else {}
        for key, value in kept.items():
            entries[key] = entry = _ENTRY.FromString(value)
            if index and not entry.slices:
                with index.shard(entry.shard_id).open("rb") as old:
                    copy_entry(entry, old, new)
                entry.shard_id = 0
        for key, tensor in sorted(tensors.items()):
            pad(new)
            content, entries[key] = _encoded(tensor, new.tell())
            new.write(content)
    rows = {key: entry.SerializeToString(deterministic=True) for key, entry in entries.items()}
    table = index_table([(b"", header.SerializeToString()), *sorted(rows.items())])
    Path(f"{prefix}.index").write_bytes(table)


def _encoded(tensor: NewTensor, offset: int) -> tuple[bytes, Message]:
    """The layout is that of core/util/tensor_bundle/tensor_bundle.cc."""
    array, dtype = tensor
    if dtype == dtypes.STRING:
        lengths = np.array([*map(len, array.flat)], "<u4").tobytes()
        rest = struct.pack("<I", masked_crc([lengths])) + b"".join(array.flat)
        content = b"".join(varint(len(text)) for text in array.flat) + rest
        checksum = masked_crc([lengths, rest])
    else:
        content = np.ascontiguousarray(array, storage_dtype(dtype)).tobytes()
        checksum = masked_crc([content])
    entry = _ENTRY(dtype=dtype, offset=offset, size=len(content), crc32c=checksum)
    encode_shape(array.shape, entry.shape)
    return content, entry
