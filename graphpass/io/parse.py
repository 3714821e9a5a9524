"""Tell from a file's bytes which message it holds, and parse it."""

import json
import re
from pathlib import Path

from google.protobuf.message import DecodeError

from graphpass.io.checkpoint import MAGIC
from graphpass.io.text import with_plain_line_ends
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import printable
from graphpass.schema.messages import POOL, GraphDef, Message, MetaGraphDef, SavedModel

MAX_PROTO_BYTES = 2**31 - 1
LFS_POINTER = b"version https://git-lfs"

_OP_NAME = re.compile(r"[^\x00-\x1f]+")
_FIRST_FIELD = re.compile(r"(?:\s|#[^\n]*+)*+(\w+)\s*[:{<]")
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a]")
_UNPACK = "unpack it and pass the model inside"
_NO_TAR = f"that is damaged or holds no tar file; download it again, or {_UNPACK}"
# (offset, magic bytes, what the file is and what to do)
_FOREIGN = (
    (0, LFS_POINTER, "a Git LFS pointer, not the model; run `git lfs pull`"),
    (4, b"TFL3", "a TensorFlow Lite (.tflite) file; pass the SavedModel it was made from"),
    (0, b"\x1f\x8b", f"a gzip archive {_NO_TAR}"),
    (0, b"\xfd7zXZ", f"an xz archive {_NO_TAR}"),
    (0, b"\x28\xb5\x2f\xfd", f"a Zstandard archive; {_UNPACK}"),
    (0, b"BZh", f"a bzip2 archive {_NO_TAR}"),
    (257, b"ustar", "a tar archive that is damaged; download it again"),
)
BARE_CHECKPOINT = (
    "a checkpoint, which holds weights but no graph; pass its .meta file or export a SavedModel"
)
CHUNKED = (
    "a chunked SavedModel (saved_model.cpb), which graphpass cannot read; "
    "export it without experimental_image_format"
)


def parse_file(path: Path) -> tuple[Message, bool]:
    """The GraphDef, MetaGraphDef or SavedModel in a file, and whether it was text."""
    label = printable(path)
    if path.stat().st_size > MAX_PROTO_BYTES:
        raise ModelError(f"{label} is larger than 2 GiB, the most that a TensorFlow graph can be")
    content = path.read_bytes()
    if not content.strip():
        raise ModelError(f"{label} is empty; export or download the model again")
    for offset, magic, what in _FOREIGN:
        if content.startswith(magic, offset):
            raise ModelError(f"{label} is {what}")
    encoding = _text_encoding(content)
    proto = _parse_text(content, encoding, label) if encoding else _parse_binary(content)
    if proto is None:
        raise ModelError(f"{label} is {_describe(path, content)}")
    return proto, encoding is not None


def _text_encoding(content: bytes) -> str | None:
    """The codec of a text file, or None for a binary one."""
    encoding = json.detect_encoding(content)
    start = content[:4096].decode(encoding, errors="replace")
    # A binary file may open with an empty field, whose zero looks like UTF-16 without a mark.
    is_guess = encoding.endswith(("-le", "-be")) and not start[:2].isascii()
    return None if is_guess or _CONTROLS.search(start) else encoding


def _parse_binary(content: bytes) -> Message | None:
    # The three messages reuse field numbers, so one often parses as another, but without nodes.
    for message_class in (GraphDef, SavedModel, MetaGraphDef):
        if message_class is GraphDef and content.startswith(b"\x08"):
            continue
        try:
            proto = message_class.FromString(content)
        except (DecodeError, UnicodeDecodeError):
            continue
        if _holds_graph(proto):
            return proto
    return None


def _parse_text(content: bytes, encoding: str, label: str) -> Message | None:
    from google.protobuf import text_format

    try:
        text = with_plain_line_ends(content.decode(encoding))
    except UnicodeDecodeError as error:
        if not _FIRST_FIELD.match(content.decode("latin-1")):
            return None
        raise ModelError(f"{label} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
    first = _FIRST_FIELD.match(text)
    for message_class in (GraphDef, SavedModel, MetaGraphDef):
        if first and first[1] in message_class.DESCRIPTOR.fields_by_name:
            name = message_class.DESCRIPTOR.name
            try:
                proto = text_format.Parse(text, message_class(), descriptor_pool=POOL)
            except RecursionError as error:
                raise ModelError(
                    f"{label} nests its messages past the limit of 100, where TensorFlow stops "
                    "too; export the model again"
                ) from error
            except (text_format.ParseError, ValueError) as error:
                cause = printable(str(error)[:300])
                raise ModelError(
                    f"{label} is a text {name} that is cut short or malformed ({cause}); "
                    "mend that line or export the model again"
                ) from error
            return proto if _holds_graph(proto) else None
    return None


def _holds_graph(proto: Message) -> bool:
    if isinstance(proto, SavedModel):
        return any(_holds_graph(meta) for meta in proto.meta_graphs)
    graph = proto.graph_def if isinstance(proto, MetaGraphDef) else proto
    nodes = graph.node or [n for f in graph.library.function[:1] for n in f.node_def]
    return any(node.name and _OP_NAME.fullmatch(node.op) for node in nodes)


def _describe(path: Path, content: bytes) -> str:
    """What a file that holds no graph seems to be, and the next step."""
    if content.startswith(b"PK\x03\x04"):
        return "a zip archive that is cut short or damaged; download it again"
    if re.match(rb"\s*<(!doctype html|html)", content, re.IGNORECASE):
        return "a web page, not the model; download the raw file"
    if path.suffix == ".cpb":
        return CHUNKED
    if content.endswith(MAGIC) or ".data-0" in path.name:
        return BARE_CHECKPOINT
    # An ONNX model opens with its IR version, then a producer's name or its graph.
    if re.match(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x3a]", content):
        return "an ONNX model; pass the TensorFlow model it was made from"
    return (
        "not a GraphDef, MetaGraph or SavedModel, or is cut short or corrupt; "
        "export or download the model again"
    )
