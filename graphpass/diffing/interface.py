"""How the signatures of two models differ, as a client meets that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from graphpass.analysis.selection import Selection, select_signatures, signature_shape
from graphpass.ir import MetaGraph, Model, Signature, TensorInfo
from graphpass.ir.attrs import Shape, admits, common_shape
from graphpass.ir.signature import short_key
from graphpass.messages.wording import shape_text
from graphpass.schema import dtypes

_Type = tuple[str, Shape]


@dataclass(frozen=True)
class InterfaceChange:
    """`signature` is None for a graph without any. It `breaks` a client written for BEFORE."""

    signature: str | None
    change: str
    breaks: bool


def interface_changes(
    before: tuple[Model, MetaGraph], after: tuple[Model, MetaGraph]
) -> Iterator[InterfaceChange]:
    old, new = ({s.name: s for s in _signatures(*side)} for side in (before, after))
    if "" in old.keys() ^ new.keys():
        # A caller of a plain graph goes by the names of its tensors.
        lost = [
            r
            for s in old.values()
            for r in (*s.fed, *s.fetched)
            if r.node not in after[1].graph.nodes
        ]
        change = "it has signatures now" if "" in old else "it has no signatures any more"
        yield InterfaceChange(None, change, "" in new or bool(lost))
        return
    for name in dict.fromkeys((*old, *new)):
        if name not in old or name not in new:
            yield InterfaceChange(name, "removed" if name in old else "added", name in old)
            continue
        found = _signature_changes((before[1], old[name]), (after[1], new[name]))
        yield from (InterfaceChange(name or None, *one) for one in found)


def _signatures(model: Model, meta: MetaGraph) -> tuple[Signature, ...]:
    return (*meta.signatures.values(),) or select_signatures(model, meta, Selection())


def _signature_changes(
    before: tuple[MetaGraph, Signature], after: tuple[MetaGraph, Signature]
) -> Iterator[tuple[str, bool]]:
    (old_meta, old), (new_meta, new) = before, after
    if old.method != new.method and old.method.endswith(("/classify", "/regress")):
        yield f"its method is {new.method}, not {old.method}", True
    defaults = new_meta.source.signature_def[new.name].defaults if new.name else {}
    for kind, ours, theirs in (
        ("input", _types(old_meta, old, old.inputs), _types(new_meta, new, new.inputs)),
        ("output", _types(old_meta, old, old.outputs), _types(new_meta, new, new.outputs)),
    ):
        gone, added = ([k for k in a if k not in b] for a, b in ((ours, theirs), (theirs, ours)))
        if not new.name and kind == "output":
            # It can still be fetched, although something now reads it.
            gone = [key for key in gone if key.partition(":")[0] not in new_meta.graph.nodes]
        if len(gone) == len(added) == 1 and ours[gone[0]] == theirs[added[0]]:
            yield f"{kind} {gone.pop()} is now {added.pop()}", True
        yield from ((f"{kind} {key} is gone", True) for key in gone)
        for key in added:
            is_needed = kind == "input" and key not in defaults
            yield f"{kind} {key} is new: {_text(theirs[key])}", is_needed
        if kind == "output" and new.name and len(ours) == 1 and added and not gone:
            yield "TF Serving's REST API now names each output in its answer", False
        for key in (key for key in ours if theirs.get(key, ours[key]) != ours[key]):
            (was, takes), (now, sizes) = ours[key], theirs[key]
            fits = admits(sizes, takes) if kind == "input" else common_shape(takes, sizes)[0]
            change = f"{kind} {key} is {_text(theirs[key])}, not {_text(ours[key])}"
            yield change, was != now or not fits


def _types(meta: MetaGraph, owner: Signature, infos: Mapping[str, TensorInfo]) -> dict[str, _Type]:
    def of(info: TensorInfo) -> _Type:
        name = dtypes.name(dtypes.base(info.dtype))
        if info.encoding != "dense" or info.refs[0].node not in meta.graph.nodes:
            return f"{info.encoding} {name}".removeprefix("dense "), info.shape
        return name, signature_shape(meta, info, info.refs[0])

    return {key if owner.name else short_key(key): of(info) for key, info in infos.items()}


def _text(kind: _Type) -> str:
    return kind[0] + shape_text(kind[1])
