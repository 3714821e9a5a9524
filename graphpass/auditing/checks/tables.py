"""Structure: lookup tables, and the vocabularies that loading fills them from."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphpass.analysis.flow import Frame, constant, origin
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.paths import asset_file
from graphpass.auditing.rule import EXPORT_AGAIN, rule
from graphpass.ir import Node
from graphpass.ops import Trait, has
from graphpass.schema import dtypes

# The columns of tf.lookup.TextFileIndex.
_LINE_NUMBER, _WHOLE_LINE = -1, -2
_MOST_BYTES = 2**26
_MOST_KEYS = 2_000_000
_WHOLE_NUMBER = re.compile(rb"\s*[-+]?\d{1,19}\s*")
_TYPED = {"Tin": "key_dtype", "Tkey": "key_dtype", "Tkeys": "key_dtype"}
_TYPED |= {"Tout": "value_dtype", "Tval": "value_dtype", "Tvalues": "value_dtype"}


@rule("STR027", "error", "Mend the vocabulary, and export the model again.")
def bad_vocabulary(subject: AuditedGraph) -> Iterator[Hit]:
    """Loading cannot fill a table from its asset or its constants.

    TensorFlow refuses a key with two values, an empty line or file, a line without the column or
    the number that is asked for, and a file with fewer lines than `vocab_size`. Of a file, the
    first 64 MiB are read.
    """
    for frame, node in subject.running.runs(lambda op: has(op, Trait.FILLS_TABLE)):
        table = origin(frame, node, 0)
        if table is None or not has(table.node.op, Trait.TABLE):
            continue
        if "TextFile" in node.op:
            types = table.node.attr("key_dtype"), table.node.attr("value_dtype")
            if fault := _columns_fault(node, *types):
                yield at(frame.graph, node, fault, fix=EXPORT_AGAIN)
            elif (path := asset_file(subject, frame, node, 1)) and (
                fault := _file_fault(path, node, *types)
            ):
                yield at(frame.graph, node, f"assets/{path.name} {fault}")
        elif not has(table.node.op, Trait.MUTABLE_TABLE):
            keys, values = (constant(frame, node, slot, _MOST_KEYS) or () for slot in (1, 2))
            if fault := _repeated(zip(keys, values, strict=False), "entries"):
                yield at(frame.graph, node, f"the table {fault}")


@rule("STR028", "error", EXPORT_AGAIN)
def misused_table(subject: AuditedGraph) -> Iterator[Hit]:
    """An op takes a table for one of other dtypes, writes a fixed one, or is given no table.

    Loading or the request fails with "Conflicting key/value dtypes", or with "Insert not
    supported".
    """
    first: dict[tuple[object, ...], Node] = {}
    for frame, node in subject.running.runs(
        lambda op: has(op, Trait.READS_TABLE | Trait.WRITES_TABLE)
    ):
        if table := _table(frame, node):
            name = table.attr("shared_name") or (table.attr("use_node_name_sharing") and table.name)
            table = first.setdefault((table.attr("container"), name or id(table)), table)
            if fault := _use_fault(node, table):
                yield at(frame.graph, node, f"{node.op} {fault}")


def _table(frame: Frame, node: Node) -> Node | None:
    found = origin(frame, node, 0)
    is_known = found and (has(found.node.op, Trait.TABLE) or found.node.op == "VarHandleOp")
    return found.node if found and is_known else None


def _use_fault(node: Node, table: Node) -> str:
    if table.op == "VarHandleOp":
        return "is given a variable for a table"
    for own, theirs in _TYPED.items():
        if own in node.attrs and node.attr(own) != table.attr(theirs):
            taken, held = dtypes.name(node.attr(own)), dtypes.name(table.attr(theirs, 0))
            return f"takes {taken} for the table's {theirs}, which is {held}"
    is_mutable = has(table.op, Trait.MUTABLE_TABLE)
    if has(node.op, Trait.WRITES_TABLE) and not has(node.op, Trait.FILLS_TABLE) and not is_mutable:
        return "changes a table that is fixed"
    return "initialises a mutable table" * (is_mutable and node.op.startswith("Initialize"))


def _columns_fault(node: Node, *types: int) -> str:
    """As InitializeTableFromTextFile in tensorflow/core/kernels/lookup_util.cc."""
    if len(node.attrs["delimiter"].s if "delimiter" in node.attrs else b"\t") != 1:
        return "the delimiter of the columns is not one character"
    for what, dtype in zip(("key", "value"), types, strict=True):
        column = node.attr(f"{what}_index")
        allowed = {_LINE_NUMBER: {dtypes.INT64}, _WHOLE_LINE: {dtypes.STRING, *dtypes.INTEGERS}}
        if dtype not in allowed.get(column, {dtype}):
            source = "a line's number" if column == _LINE_NUMBER else "a whole line"
            return f"{source} cannot be a {what} of {dtypes.name(dtype)}"
    return ""


def _file_fault(path: Path, node: Node, *types: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    *lines, last = content.replace(b"\r", b"").split(b"\n")
    is_whole, wanted = len(content) < _MOST_BYTES, node.attr("vocab_size")
    lines += [last] * bool(last and is_whole)
    if is_whole and len(lines) < max(wanted, 1):
        return f"has {len(lines):,} lines, and the table needs {wanted:,}" if lines else "is empty"
    columns = node.attr("key_index"), node.attr("value_index")
    delimiter = node.attr("delimiter").encode(errors="surrogateescape")
    lines = lines if wanted < 0 else lines[:wanted]
    if b"" in lines:
        return f"has nothing on line {lines.index(b'') + 1:,}"
    try:
        keys, values = (
            _column(lines, c, delimiter, t) for c, t in zip(columns, types, strict=True)
        )
    except ValueError as error:
        return str(error)
    return _repeated(zip(keys, values, strict=True), "lines")


def _column(lines: list[bytes], column: int, delimiter: bytes, dtype: int) -> Iterable[object]:
    """Raises ValueError for a line that lacks it."""
    if column == _LINE_NUMBER:
        return range(len(lines))
    found: list[object] = []
    for number, line in enumerate(lines, 1):
        cells = [line] if column < 0 else line.split(delimiter)[column:]
        if not cells:
            raise ValueError(f"has no column {column} on line {number:,}")
        try:
            if dtype in dtypes.INTEGERS and not _WHOLE_NUMBER.fullmatch(cells[0]):
                raise ValueError
            parse = (
                int if dtype in dtypes.INTEGERS else _number if dtype in dtypes.FLOATS else bytes
            )
            found.append(parse(cells[0]))
        except ValueError:
            wrong = f"{_quoted(cells[0])} on line {number:,}"
            raise ValueError(f"has {wrong}, which is no {dtypes.name(dtype)}") from None
    return found


def _number(text: bytes) -> float:
    return float.fromhex(text.decode()) if b"0x" in text.lower() else float(text)


def _repeated(pairs: Iterable[tuple[object, object]], places: str) -> str:
    seen: dict[object, tuple[int, object]] = {}
    for number, (key, value) in enumerate(pairs, 1):
        first, earlier = seen.setdefault(key, (number, value))
        if first != number and earlier != value:
            return (
                f"has the key {_quoted(key)} on {places} {first:,} and {number:,}, with two values"
            )
    return ""


def _quoted(value: object) -> str:
    return f"'{value[:60].decode(errors='replace')}'" if isinstance(value, bytes) else str(value)
