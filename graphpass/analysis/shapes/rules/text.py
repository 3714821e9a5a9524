"""Strings, lookup tables, parsing, decoding and ragged tensors."""

from graphpass.analysis.shapes.dims import Dim, Dims, as_size
from graphpass.analysis.shapes.facts import SCALAR, Fact, elements_of, shaped, valued
from graphpass.analysis.shapes.recorded import listed_shapes
from graphpass.analysis.shapes.step import Rule, Step, Unknowable, each, like


def hash_table(step: Step) -> Fact:
    """A table is described by the shape of the value that one scalar key maps to."""
    tensors = "OfTensors" in step.op
    value = step.declared("value_shape") if tensors else ()
    return Fact(() if step.op.endswith("V2") else (2,), element=Fact(value))


def find(step: Step) -> Fact:
    value = step.held(0).shape
    if value is None:
        raise Unknowable
    return Fact(step.shape(1) + value)


def string_split(step: Step) -> list[Fact]:
    count = step.fresh()
    return [shaped(count, 2), shaped(count), valued((2,), (*step.ranked(0, 1), None))]


def string_join(step: Step) -> Fact:
    shapes = [step.shape(index) for index in range(len(step.inputs))]
    return Fact(max(shapes, key=len))


def parse_examples(step: Step) -> list[Fact]:
    if step.op == "ParseExample":
        batch: Dims = step.ranked(0, 1)
    else:
        batch = () if step.op == "ParseSingleExample" else step.shape(0)
    # The count is an attribute too, but a malformed one could be any number.
    sparse = len(step.node.attr("sparse_types") or ())
    counts = [step.fresh(index) for index in range(sparse)]
    dense = listed_shapes(step.node, "dense_shapes")
    return [
        *(shaped(count, len(batch) + 1) for count in counts),
        *(shaped(count) for count in counts),
        *[valued((len(batch) + 1,), (*batch, None))] * sparse,
        *(Fact(None if shape is None else batch + shape) for shape in dense),
    ]


def decode_image(step: Step) -> Fact:
    # These ops also decode GIFs, but give a single frame and refuse an animation.
    return shaped(None, None, step.number("channels") or None)


def ragged_to_dense(step: Step) -> Fact:
    values = step.shape(1)
    partitions = step.node.attr("row_partition_types")
    kinds = [kind for kind in partitions if kind != "FIRST_DIM_SIZE"]
    rank = len(kinds) + len(values)
    wanted = (-1,) * rank if step.shape(0) == () else elements_of(step.inputs[0]) or (None,) * rank
    natural: Dims = (None,) * (len(kinds) + 1) + values[1:]
    if partitions[0] == "FIRST_DIM_SIZE":
        natural = (step.size(3), *natural[1:])
    return Fact(tuple(_asked_or(a, b) for a, b in zip(wanted, natural, strict=True)))


def _asked_or(asked: Dim, natural: Dim) -> Dim:
    return natural if asked == -1 else as_size(asked)


RULES: dict[str, Rule] = {
    **each(
        """AsString DecodeBase64 EncodeBase64 RegexFullMatch RegexReplace StaticRegexFullMatch
        StaticRegexReplace StringLength StringLower StringStrip StringToHashBucket
        StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper
        UnicodeTranscode""",
        like(0),
    ),
    **each(
        """HashTable HashTableV2 MutableHashTable MutableHashTableOfTensors
        MutableHashTableOfTensorsV2 MutableHashTableV2""",
        hash_table,
    ),
    **each("LookupTableFind LookupTableFindV2", find),
    **each("LookupTableSize LookupTableSizeV2 StringFormat", lambda step: SCALAR),
    **each("StringSplit StringSplitV2", string_split),
    "StringJoin": string_join,
    **each("ParseExample ParseExampleV2 ParseSingleExample", parse_examples),
    "DecodeCSV": lambda step: [Fact(step.inputs[0].shape)] * step.outputs,
    "DecodeRaw": lambda step: shaped(*step.shape(0), None),
    **each("DecodeJpeg DecodePng", decode_image),
    "RaggedTensorToTensor": ragged_to_dense,
}
