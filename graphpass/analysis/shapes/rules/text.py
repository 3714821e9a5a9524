"""Strings, lookup tables, parsing, decoding and ragged tensors."""

from graphpass.analysis.shapes.dims import Dim, Dims, as_size
from graphpass.analysis.shapes.facts import SCALAR, Fact, elements_of, shaped, valued
from graphpass.analysis.shapes.recorded import listed_shapes
from graphpass.analysis.shapes.site import Rule, Site, Unknowable, each, like


def hash_table(site: Site) -> Fact:
    """A table is described by the shape of the value that one scalar key maps to."""
    tensors = "OfTensors" in site.op
    value = site.declared("value_shape") if tensors else ()
    return Fact(() if site.op.endswith("V2") else (2,), element=Fact(value))


def find(site: Site) -> Fact:
    value = site.held(0).shape
    if value is None:
        raise Unknowable
    return Fact(site.shape(1) + value)


def string_split(site: Site) -> list[Fact]:
    count = site.fresh()
    return [shaped(count, 2), shaped(count), valued((2,), (*site.ranked(0, 1), None))]


def string_join(site: Site) -> Fact:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    return Fact(max(shapes, key=len))


def parse_examples(site: Site) -> list[Fact]:
    if site.op == "ParseExample":
        batch: Dims = site.ranked(0, 1)
    else:
        batch = () if site.op == "ParseSingleExample" else site.shape(0)
    # The count is an attribute too, but a malformed one could be any number.
    sparse = len(site.node.attr("sparse_types") or ())
    counts = [site.fresh(index) for index in range(sparse)]
    dense = listed_shapes(site.node, "dense_shapes")
    return [
        *(shaped(count, len(batch) + 1) for count in counts),
        *(shaped(count) for count in counts),
        *[valued((len(batch) + 1,), (*batch, None))] * sparse,
        *(Fact(None if shape is None else batch + shape) for shape in dense),
    ]


def decode_image(site: Site) -> Fact:
    # These ops also decode GIFs, but give a single frame and refuse an animation.
    return shaped(None, None, site.number("channels") or None)


def ragged_to_dense(site: Site) -> Fact:
    values = site.shape(1)
    partitions = site.node.attr("row_partition_types")
    kinds = [kind for kind in partitions if kind != "FIRST_DIM_SIZE"]
    rank = len(kinds) + len(values)
    wanted = (-1,) * rank if site.shape(0) == () else elements_of(site.inputs[0]) or (None,) * rank
    natural: Dims = (None,) * (len(kinds) + 1) + values[1:]
    if partitions[0] == "FIRST_DIM_SIZE":
        natural = (site.size(3), *natural[1:])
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
    **each("LookupTableSize LookupTableSizeV2 StringFormat", lambda site: SCALAR),
    **each("StringSplit StringSplitV2", string_split),
    "StringJoin": string_join,
    **each("ParseExample ParseExampleV2 ParseSingleExample", parse_examples),
    "DecodeCSV": lambda site: [Fact(site.inputs[0].shape)] * site.outputs,
    "DecodeRaw": lambda site: shaped(*site.shape(0), None),
    **each("DecodeJpeg DecodePng", decode_image),
    "RaggedTensorToTensor": ragged_to_dense,
}
