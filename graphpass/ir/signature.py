"""Signatures: the named ways to call a model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from graphpass.ir.attrs import Shape, decode_shape, encode_shape
from graphpass.ir.node import Ref
from graphpass.schema.messages import Message


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a signature.

    `encoding` is "dense" (one ref), "sparse" (indices, values, dense shape) or "composite"
    (the flat `components`). `source` is the TensorInfo message, where there is one.
    """

    refs: tuple[Ref, ...]
    dtype: int
    shape: Shape
    encoding: str = "dense"
    components: tuple["TensorInfo", ...] = ()
    source: Message | None = None


@dataclass(frozen=True)
class Signature:
    """Inputs and outputs by key, sorted. The name is empty where the model has no signatures."""

    name: str
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    method: str = ""

    @property
    def fed(self) -> tuple[Ref, ...]:
        return tuple(dict.fromkeys(ref for info in self.inputs.values() for ref in info.refs))

    @property
    def fetched(self) -> tuple[Ref, ...]:
        return tuple(dict.fromkeys(ref for info in self.outputs.values() for ref in info.refs))


def short_key(key: str) -> str:
    """The key for a tensor that is known by its name: `x` for `x:0`."""
    return key.removesuffix(":0")


def decode_signature(name: str, proto: Message) -> Signature:
    return Signature(
        name,
        {key: decode_tensor_info(proto.inputs[key]) for key in sorted(proto.inputs)},
        {key: decode_tensor_info(proto.outputs[key]) for key in sorted(proto.outputs)},
        proto.method_name,
    )


def decode_tensor_info(proto: Message) -> TensorInfo:
    shape = decode_shape(proto.tensor_shape) if proto.HasField("tensor_shape") else None
    if proto.HasField("coo_sparse"):
        coo = proto.coo_sparse
        names = (coo.indices_tensor_name, coo.values_tensor_name, coo.dense_shape_tensor_name)
        return TensorInfo(tuple(map(Ref.parse, names)), proto.dtype, shape, "sparse", (), proto)
    if proto.HasField("composite_tensor"):
        parts = tuple(map(decode_tensor_info, proto.composite_tensor.components))
        refs = tuple(ref for part in parts for ref in part.refs)
        return TensorInfo(refs, proto.dtype, shape, "composite", parts, proto)
    return TensorInfo((Ref.parse(proto.name),), proto.dtype, shape, source=proto)


def encode_signature(signature: Signature, proto: Message) -> None:
    """Overwrite the inputs, the outputs and the method of a SignatureDef."""
    proto.method_name = signature.method
    for infos, held in (signature.inputs, proto.inputs), (signature.outputs, proto.outputs):
        held.clear()
        for key, info in infos.items():
            _encode_tensor_info(info, iter(info.refs), held[key])


def _encode_tensor_info(info: TensorInfo, refs: Iterator[Ref], proto: Message) -> None:
    proto.dtype = info.dtype
    encode_shape(info.shape, proto.tensor_shape)
    if info.encoding == "sparse":
        coo, names = proto.coo_sparse, [str(next(refs)) for _ in range(3)]
        coo.indices_tensor_name, coo.values_tensor_name, coo.dense_shape_tensor_name = names
    elif info.encoding == "composite" and info.source is not None:
        proto.ClearField("tensor_shape")
        proto.composite_tensor.type_spec.CopyFrom(info.source.composite_tensor.type_spec)
        for part in info.components:
            _encode_tensor_info(part, refs, proto.composite_tensor.components.add())
    else:
        proto.name = str(next(refs))
