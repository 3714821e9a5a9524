"""An inspection as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphpass.analysis.inspection import (
    Inspection,
    MetaGraphSummary,
    SignatureSummary,
    TensorSummary,
)
from graphpass.messages.wording import counted, shape_text
from graphpass.render.text import example_counts, first, in_bytes, joined, typed, wrapped
from graphpass.schema.op_packages import how_to_load

_KINDS = {"graphdef": "GraphDef", "metagraph": "MetaGraph", "savedmodel": "SavedModel"}


def inspection_text(inspection: Inspection) -> str:
    if inspection.tensors is not None:
        return joined(_tensor_lines(inspection.tensors))
    head = f"{inspection.model}: {'text ' if inspection.text else ''}{_KINDS[inspection.kind]}"
    if inspection.checkpoint_bytes is not None:
        head += f", checkpoint of {in_bytes(inspection.checkpoint_bytes)}"
    lines = [head]
    for meta in inspection.metagraphs:
        lines += ["", f"tags: {','.join(meta.tags) or 'none'}"] * (inspection.kind == "savedmodel")
        lines += _metagraph_lines(meta)
    return joined(lines)


def _tensor_lines(tensors: Sequence[TensorSummary]) -> list[str]:
    every = {name for one in tensors for name in one.signatures}
    width = min(60, max((len(one.name) for one in tensors), default=0))
    lines = [
        f"{one.name:{width}}  {one.dtype}{shape_text(one.shape)}  {one.op}"
        + f"  in {', '.join(one.signatures)}" * (len(one.signatures) < len(every))
        for one in tensors
    ]
    return lines or ["no tensor has such a name; --tensors '*' lists them all"]


def _metagraph_lines(meta: MetaGraphSummary) -> Iterator[str]:
    versions, weights = meta.versions, meta.weights
    release = f"TensorFlow {versions.tensorflow}, " if versions.tensorflow else ""
    yield f"versions: {release}producer {versions.producer}, min consumer {versions.min_consumer}"
    for signature in meta.signatures:
        yield from _signature_lines(signature)
    ops = f"ops: {counted(meta.nodes, 'node')}: {example_counts(meta.ops, 12)}"
    yield from wrapped([ops]).splitlines()
    if meta.unknown_ops:
        yield f"ops that stock TensorFlow lacks: {', '.join(meta.unknown_ops)}"
        yield f"  to run the model, {how_to_load(meta.unknown_ops)}"
    yield f"functions: {len(meta.functions):,}"
    ranked = sorted(meta.functions, key=lambda function: (not function.alias, -function.nodes))
    names = [
        f"{f.name}{f' (alias {f.alias})' if f.alias else ''}: {counted(f.nodes, 'node')}"
        for f in ranked
    ]
    yield from first(names, 8, "  ")
    yield (
        f"weights: {counted(weights.variables, 'variable')} ({in_bytes(weights.variable_bytes)}), "
        f"{counted(weights.constants, 'constant')} ({in_bytes(weights.constant_bytes)})"
    )
    if meta.assets:
        yield f"assets: {', '.join(meta.assets)}"
    yield f"devices: {example_counts(meta.devices) or 'none pinned'}"
    yield f"TPU clusters: {len(meta.tpu_clusters) or 'none'}"
    for cluster in meta.tpu_clusters:
        where = f"function {cluster.function}" if cluster.function else "the top-level graph"
        yield f"  {cluster.name}: {counted(cluster.nodes, 'node')} in {where}"
        if cluster.metadata is None:
            yield "    it has no TPUReplicateMetadata"
        yield from (f"    {line}" for line in _metadata_lines(cluster.metadata or {}))


def _metadata_lines(metadata: Mapping[str, Any]) -> Iterator[str]:
    for key, value in metadata.items():
        if key == "problems":
            yield from (f"{p['severity']}: {p['attribute']}: {p['message']}" for p in value)
        elif key == "topology" and value:
            hosts, each = counted(value["hosts"], "host"), value["devices_per_host"]
            mesh = "x".join(map(str, value["mesh_shape"]))
            yield f"{key}: mesh {mesh}, {hosts} of {each} devices"
        elif key == "device_assignment" and value:
            yield f"{key}: the replicas {'form a' if value['ring'] else 'form no'} ring"
            replicas = zip(value["coordinates"], value["device_ids"], strict=True)
            lines = [
                f"replica {n}: "
                + ", ".join(f"device {i} at {tuple(c)}" for c, i in zip(*own, strict=True))
                for n, own in enumerate(replicas)
            ]
            yield from first(lines, 8, "  ")
        elif isinstance(value, dict):
            yield f"{key}: {', '.join(f'{name} {item}' for name, item in value.items())}"
        else:
            yield f"{key}: {'empty' if value in (None, [], '') else value}"


def _signature_lines(signature: SignatureSummary) -> Iterator[str]:
    yield f"signature {signature.name}" if signature.name else "no signatures; found in the graph:"
    for word, ports in (("in ", signature.inputs), ("out", signature.outputs)):
        lines = []
        for key, port in ports.items():
            kind = "" if port.encoding == "dense" else f"{port.encoding} "
            tensors = "" if port.tensors == (key,) else f"  ({', '.join(port.tensors)})"
            lines.append(f"{word} {key}: {kind}{typed(port.dtype, port.shape)}{tensors}")
        yield from first(lines, 20, "  ")
