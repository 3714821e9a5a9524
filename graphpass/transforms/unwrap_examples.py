"""The `unwrap-examples` pass."""

from collections.abc import Iterator, Sequence

from graphpass import edit
from graphpass.edit import Interface, Node, Tensor
from graphpass.edit.context import PassContext
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import counted, listed, printable
from graphpass.transforms.choosing import chosen, scope_text
from graphpass.transforms.outcome import Outcome

_PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")
_COPIES = ("Identity", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")


def unwrap_examples(context: PassContext, *, signature: str = "") -> Outcome:
    """Take one input for each feature, by its name, in place of serialized `tf.Example` records.

    Only the features that the model reads become inputs, and each is required. One of a fixed
    length has the shape [rows, ...]. One of any length has [rows, values], and as many values in
    each row of a request; with none, it is missing. A Classify signature becomes a Predict one.
    """
    faces, lists, features = [], set[str](), set[str]()
    for face in chosen(context, signature):
        nodes = face.nodes
        read = {tensor for node in nodes for tensor in node.inputs}
        named = {(one.node.name, one.index) for one in face.outputs.values()}
        parsers = {node: _records(face, node) for node in nodes if node.op in _PARSERS}
        for key in filter(None, set(parsers.values())):
            del face.inputs[key]
        for parser in (node for node, key in parsers.items() if key):
            for key, kind, parts in _features(parser):
                if any(one in read or (parser.name, one.index) in named for one in parts):
                    _unwrap(face, parser, key, kind, parts)
                    features.add(key)
                    lists.update([key] * (kind != "dense"))
        if any(parsers.values()):
            _count_rows(face, nodes, [node for node, key in parsers.items() if key])
            faces.append(face)
    if not faces:
        raise NotApplicableError(
            "no signature hands an input straight to a parser of tf.Example; if one is parsed in "
            "a loop, or after other steps, cut behind that with `-p feed`"
        )
    notes = [f"{listed(sorted(lists))} take a list of values for each row"] * bool(lists)
    summary = f"it takes {counted(len(features), 'feature')} as tensors{scope_text(faces)}"
    return Outcome(edit.apply_interfaces(context, faces), summary, tuple(notes))


def _source(tensor: Tensor) -> Tensor:
    while tensor.node.op in _COPIES and not tensor.is_fed:
        tensor = tensor.node.inputs[0]
    return tensor


def _records(face: Interface, parser: Node) -> str | None:
    """The key of the input that it parses."""
    source = _source(parser.inputs[0])
    return next(
        (key for key, one in face.inputs.items() if one.node.name == source.node.name), None
    )


def _features(parser: Node) -> Iterator[tuple[str, str, Sequence[Tensor]]]:
    """Each feature's name and kind, and the outputs that it is parsed into."""
    sparse, dense = len(parser.attr("sparse_types")), len(parser.attr("Tdense"))
    if parser.op == "ParseSingleExample":
        keys = [*parser.attr("sparse_keys"), *parser.attr("dense_keys")]
    else:
        count = 3 if parser.op == "ParseExampleV2" else sparse + dense
        values = [tensor.value for tensor in parser.inputs[2 : 2 + count]]
        if any(value is None for value in values):
            raise NotApplicableError(
                f"{parser.location} computes its features' names; use `-p feed`"
            )
        keys = [k.decode(errors="replace") for v in values if v is not None for k in v.flat]
    outputs, ragged = parser.outputs, len(keys) - sparse - dense
    for at, key in enumerate(keys):
        if at < sparse:
            yield key, "sparse", outputs[at : 3 * sparse : sparse]
        elif at < sparse + dense:
            yield key, "dense", [outputs[2 * sparse + at]]
        else:
            yield key, "ragged", outputs[2 * sparse + at :: ragged]


def _unwrap(face: Interface, parser: Node, key: str, kind: str, parts: Sequence[Tensor]) -> None:
    records = parser.inputs[0].shape
    rows = () if parser.op == "ParseSingleExample" else (None,) if records is None else records
    values = parts[kind == "sparse"]
    place = parts[0].index - 3 * len(parser.attr("sparse_types"))
    shape = (*rows, *(parser.attr("dense_shapes")[place] if kind == "dense" else (None,)))
    given = face.inputs.get(key) or face.add_input(key, values.dtype, shape)
    if (given.dtype, given.shape) != (values.dtype, shape) or given.node.name:
        raise NotApplicableError(
            f"{printable(key)} is an input already, or is parsed in two ways; put "
            "`-p rename-inputs` first, or use `-p feed`"
        )
    if kind == "dense":
        face.replace(values, given)
        return
    sizes = edit.op("Shape", given, out_type="int64")
    face.replace(values, edit.op("Reshape", given, [-1]))
    if kind == "sparse":
        face.replace(parts[0], edit.op("Where", edit.op("Fill", sizes, True)))
        face.replace(parts[2], sizes)
    else:
        count, length = (
            edit.op("Unpack", sizes, num=2).outputs
            if rows
            else (1, edit.op("Size", given, out_type="int64"))
        )
        steps = edit.op(
            "Range",
            edit.constant(0, "int64"),
            edit.op("AddV2", edit.constant(1, "int64"), count),
            1,
        )
        face.replace(parts[1], edit.op("Cast", edit.op("Mul", steps, length), DstT=parts[1].dtype))


def _count_rows(face: Interface, nodes: Sequence[Node], parsers: Sequence[Node]) -> None:
    """What only asks how many records there are asks a feature instead."""
    records = {_source(parser.inputs[0]) for parser in parsers}
    feature = next((one for one in face.inputs.values() if not one.node.name), None)
    for node in nodes:
        if node.op in ("Shape", "Size") and _source(node.inputs[0]) in records and feature:
            sizes = edit.op("Shape", feature, out_type=node.outputs[0].dtype)
            rows = edit.op("GatherV2", sizes, [0] if node.op == "Shape" else 0, 0)
            if node.op == "Size" or len(node.inputs[0].shape or (0,)) == 1:
                face.replace(node.outputs[0], rows)
