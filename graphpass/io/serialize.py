"""The bytes of a model's graph file; equal models give equal bytes.

Building a message and serialising it would copy a frozen graph's weights four times. So each large
constant is swapped for a marker, and its own bytes are spliced into the result.
"""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace

from google.protobuf.message import EncodeError

from graphpass.io.parse import MAX_PROTO_BYTES
from graphpass.io.varint import read_varints, varint
from graphpass.ir import Graph, Model, Node
from graphpass.ir.encode import encode_model
from graphpass.ir.tensors import constant_tensor, tensor_bytes
from graphpass.messages.errors import OutputError
from graphpass.schema.messages import POOL, AttrValue, Message

LARGE_CONSTANT_BYTES = 2**20
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 3: 0, 4: 0, 5: 4}


def serialized_parts(model: Model) -> list[bytes]:
    """The file's content, in pieces. Raises `OutputError` past 2 GiB."""
    if model.text:
        from google.protobuf import text_format

        text = text_format.MessageToString(encode_model(model), as_utf8=False, descriptor_pool=POOL)
        return [text.encode()]
    with contextlib.suppress(EncodeError, ValueError):
        markers = _Markers()
        metas = (m.with_graphs(map(markers.lightened, m.graphs())) for m in model.metagraphs)
        light = _bytes_of(encode_model(replace(model, metagraphs=tuple(metas))))
        parts = _spliced(light, markers.prefix, markers.values) if markers.values else [light]
        if sum(map(len, parts)) <= MAX_PROTO_BYTES:
            return parts
    raise OutputError(
        f"the graph of {model.label} would pass 2 GiB, the most that TensorFlow can load; "
        "export the model with its weights in variables"
    )


class _Markers:
    """`values` has the AttrValue that each serialised marker stands for."""

    def __init__(self) -> None:
        self.prefix = os.urandom(16)
        self.values: dict[bytes, Message] = {}

    def lightened(self, graph: Graph) -> Graph:
        tensors = (
            (node, constant_tensor(node)) for node in graph.nodes_of(lambda op: "Const" in op)
        )
        large = [n for n, t in tensors if t is not None and tensor_bytes(t) >= LARGE_CONSTANT_BYTES]
        if not large or graph.duplicates:
            return graph
        return replace(graph, nodes={**graph.nodes, **{n.name: self._marked(n) for n in large}})

    def _marked(self, node: Node) -> Node:
        marker = AttrValue(s=b"%b%d" % (self.prefix, len(self.values)))
        self.values[_bytes_of(marker)] = node.attrs["value"]
        source = node.source
        if source is not None:
            copy = type(source)()
            copy.CopyFrom(source)
            copy.attr["value"].CopyFrom(marker)
            # Only a new message lets go of what the copy held.
            source = type(source).FromString(_bytes_of(copy))
        return replace(node.with_attrs(value=marker), source=source)


def _spliced(message: bytes, prefix: bytes, values: Mapping[bytes, Message]) -> list[bytes]:
    """A serialised message with each marker replaced, and the lengths around it mended."""
    if len(message) < 4 * len(prefix) and message in values:
        return [_bytes_of(values[message])]
    parts, copied, at = [], 0, 0
    while at < len(message):
        (tag,), start = read_varints(message, at, 1)
        if tag & 7 != _LENGTH_DELIMITED:
            at = start + _FIXED_SIZES[tag & 7] if tag & 7 else read_varints(message, start, 1)[1]
            continue
        (length,), body = read_varints(message, start, 1)
        at = body + length
        if message.find(prefix, body, at) >= 0:
            inner = _spliced(message[body:at], prefix, values)
            parts += [message[copied:start] + varint(sum(map(len, inner))), *inner]
            copied = at
    return [*parts, message[copied:]]


def _bytes_of(message: Message) -> bytes:
    return bytes(message.SerializeToString(deterministic=True))
