"""Plan a conversion, and apply the plan."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from graphpass.analysis.clusters import Cut
from graphpass.analysis.placement import Placement, Target, place
from graphpass.analysis.plan import HostGroup, Plan, describe_placements
from graphpass.analysis.selection import select
from graphpass.analysis.sites import serving_nodes
from graphpass.analysis.steering import Steering
from graphpass.analysis.variables import variable_writers
from graphpass.devices.clusters import uses_tpu
from graphpass.devices.hosts import replica_calls
from graphpass.errors import ModelError, NotApplicableError, OptionError, listed, printable
from graphpass.io.read import checkpoint_files
from graphpass.io.write import serialize
from graphpass.ir import MetaGraph, Model, Signature
from graphpass.ir.edit import Names
from graphpass.ir.validate import call_faults
from graphpass.passes.collectives import TIMEOUT_SECONDS, Collectives
from graphpass.passes.convert_options import ConvertOptions
from graphpass.passes.host_replicas import HostCaller, with_inlinable_callers
from graphpass.passes.mirrors import with_forgetting
from graphpass.passes.outline import outline_clusters
from graphpass.passes.tpu_replicas import ALL_REDUCE_DTYPES, call_on_tpu_replicas
from graphpass.passes.tpu_serving import call_on_tpu
from graphpass.schema.kernels import Device

# These reasons say what a node is, not what went against it.
_GIVEN = ("input", "captured", "no-input", "variable")


@dataclass(frozen=True)
class Draft:
    """A plan with all that is needed to apply it."""

    plan: Plan
    options: ConvertOptions
    model: Model
    meta: MetaGraph
    signatures: tuple[Signature, ...]
    placements: tuple[Placement, ...]
    names: Mapping[Cut, str]
    tags: tuple[str, ...]


def draft_conversion(model: Model, options: ConvertOptions) -> Draft:
    """Decide what goes where. Raises `NotApplicableError` for a model that is already converted."""
    meta, chosen = select(model, options.selection)
    tags = _new_tags(model, meta) if options.target == "tpu" else meta.tags
    _require_convertible(model, meta, tags)
    steering = Steering(model.label, meta, options.keep_on_host, options.functions)
    placements, bystanders = place(meta, chosen, steering, _target(model, chosen, options))
    taken = Names(meta.functions)
    cuts = [cut for placement in placements for cut in placement.cuts]
    names = {cut: taken.fresh(f"graphpass_cluster_{index}") for index, cut in enumerate(cuts)}
    clusters, host, share = describe_placements(placements, names)
    notes = [
        f"signature {signature.name} shares rewritten tensors, so it is converted too"
        for signature in bystanders
    ]
    notes += _notes(options, host) if clusters else ()
    refusal = None
    if not any(signature.outputs for signature in chosen):
        refusal = "no outputs were found; name them with --outputs"
    elif not clusters:
        verb = "split over replicas" if (options.count or 1) > 1 else "placed"
        refusal = f"nothing can be {verb} on the {options.target.upper()}: {_why(host)}"
        if any(p.splitting and not p.splitting.sources for p in placements):
            refusal += "; no input was seen to have a batch axis, which --batch-axis can name"
    elif share < options.min_share - 1e-9:
        refusal = (
            f"only {share:.1%} of the estimated work can be placed, and --min-share asks for "
            f"{options.min_share:.1%}: {_why(host)}"
        )
    signatures = (*chosen, *bystanders)
    named = tuple(signature.name for signature in signatures if signature.name)
    plan = Plan(
        model.label,
        options.target,
        options.count,
        _devices(options),
        named,
        clusters,
        host,
        share,
        tuple(notes),
        refusal,
    )
    return Draft(plan, options, model, meta, signatures, tuple(placements), names, tags)


def apply_conversion(draft: Draft) -> Model:
    options, meta = draft.options, draft.meta
    outline = partial(outline_clusters, meta, draft.signatures, draft.placements, draft.names)
    if options.target == "tpu":
        caller = call_on_tpu if options.count is None else call_on_tpu_replicas
        meta = outline(partial(caller, options.metadata))
    else:
        devices = options.host_devices
        key = _digest(draft.model, f"{options.selection} {devices} {draft.plan.clusters}")
        calls = HostCaller(devices, key, Collectives(devices, key) if options.collectives else None)
        writers = variable_writers(meta, serving_nodes(meta, draft.signatures))
        meta = with_forgetting(outline(calls), calls.mirrors, writers)
        meta = with_inlinable_callers(meta, draft.names.values())
    return draft.model.with_metagraph(draft.meta, replace(meta, tags=draft.tags))


def _target(model: Model, chosen: Sequence[Signature], options: ConvertOptions) -> Target:
    known = {
        name: None for s in chosen for k, i in s.inputs.items() for name in (k, str(i.refs[0]))
    }
    axes = {n if n in known else f"{n}:0": axis for n, axis in options.batch_axes.items()}
    for name in axes.keys() - known.keys():
        raise OptionError(
            f"{model.label}: --batch-axis names {printable(name.removesuffix(':0'))}, which is no "
            f"input; choose from {listed(known)}"
        )
    device = cast(Device, options.target.upper())
    return Target(
        device, options.count, axes, ALL_REDUCE_DTYPES if device == "TPU" else frozenset()
    )


def _devices(options: ConvertOptions) -> tuple[str, ...]:
    assignment = options.metadata.decoded_assignment() if options.target == "tpu" else None
    cores = assignment.cores if assignment else ()
    return options.host_devices or tuple("+".join(map(str, replica)) for replica in cores)


def _notes(options: ConvertOptions, host: Sequence[HostGroup]) -> Iterator[str]:
    count, kind = options.count, options.target.upper()
    if kind == "TPU":
        if any(group.reason == "reference-variable" for group in host):
            yield (
                "TF1 reference variables are sent to the device on each request; a frozen graph "
                "or resource variables avoid that"
            )
        if count and count > 1 and options.topology is None:
            yield f"with no --topology, the slice must have exactly {count} devices"
        yield from (f"{p.attribute}: {p.message}" for p in options.metadata.problems())
    elif options.collectives and count and count > 1:
        yield (
            f"the runtime must have all {count} devices; with fewer, the collectives time out "
            f"after {TIMEOUT_SECONDS:.0f} s"
        )
        yield (
            "collectives take concurrent requests only in one local session, as TF Serving has; "
            "under tf.saved_model.load or across workers, send one request at a time. After a "
            "collective fails, the process must be restarted"
        )
    else:
        yield f"the runtime needs {count} {kind} devices; with soft placement it makes do with fewer"


def _digest(model: Model, choices: str) -> str:
    """Sets a conversion apart from any other in the same process or on the same workers."""
    digest = hashlib.sha256(choices.encode(errors="replace"))
    digest.update(serialize(replace(model, text=False)))
    # A checkpoint's index has a checksum of every weight.
    files = checkpoint_files(model)
    for path in [path for path in files if path.suffix == ".index"] or files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _new_tags(model: Model, meta: MetaGraph) -> tuple[str, ...]:
    """TF Serving matches tags as a set, and its TPU build asks for exactly `serve,tpu`."""
    if model.kind != "savedmodel":
        return meta.tags
    return (*(tag for tag in meta.tags if tag not in ("gpu", "tpu")), "tpu")


def _require_convertible(model: Model, meta: MetaGraph, tags: tuple[str, ...]) -> None:
    if node := uses_tpu(meta):
        raise NotApplicableError(
            f"{model.label} is already converted for a TPU (see node {printable(node.name)}, a "
            f"{printable(node.op)}); convert the original, or `graphpass lower` this one first"
        )
    for node in replica_calls(meta):
        raise NotApplicableError(
            f"{model.label} is already converted (see node {printable(node.name)}, which calls a "
            "replica); convert the original"
        )
    if any(other is not meta and set(other.tags) == set(tags) for other in model.metagraphs):
        raise NotApplicableError(
            f"{model.label} is already converted: it has a MetaGraph tagged "
            f"{printable(','.join(tags))}; convert an export without that one"
        )
    for graph in meta.graphs():
        for fault in call_faults(meta, graph):
            raise ModelError(f"{model.label}: {fault}; export the model again")


def _why(host: tuple[HostGroup, ...]) -> str:
    """The weightiest reasons, each with an example."""
    telling = [group for group in host if group.reason not in _GIVEN]
    groups = sorted(telling or host, key=lambda group: -group.share)[:4]
    parts = []
    for group in groups:
        node = group.nodes[0]
        more = f" (and {len(group.nodes) - 1} more)" if len(group.nodes) > 1 else ""
        detail = f" [{node.detail}]" if node.detail else ""
        parts.append(printable(f"{node.op} {node.name}{more} {group.explanation}{detail}"))
    return "; ".join(parts) or "its outputs are its inputs"
