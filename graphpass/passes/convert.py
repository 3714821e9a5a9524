"""Plan a conversion, and apply the plan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from graphpass.analysis.clusters import Cut
from graphpass.analysis.placement import Placement, place
from graphpass.analysis.plan import HostGroup, Plan, describe_placements
from graphpass.analysis.selection import Selection, select
from graphpass.analysis.steering import Steering
from graphpass.devices.clusters import uses_tpu
from graphpass.errors import ModelError, NotApplicableError, OptionError, listed, printable
from graphpass.ir import MetaGraph, Model, Signature
from graphpass.ir.edit import Names
from graphpass.ir.validate import call_faults
from graphpass.passes.outline import outline_clusters
from graphpass.passes.tpu_serving import call_on_tpu

TARGETS = ("tpu",)
# These reasons say what a node is, not what went against it.
_GIVEN = ("input", "captured", "no-input", "variable")


@dataclass(frozen=True)
class ConvertOptions:
    """What decides the plan. Raises `OptionError` for values that no model could accept."""

    target: str
    selection: Selection
    functions: tuple[str, ...] = ()
    keep_on_host: tuple[str, ...] = ()
    min_share: float = 0.0

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise OptionError(
                f"--target is {printable(self.target)}; choose from {listed(TARGETS)}"
            )
        if not 0 <= self.min_share <= 1:
            raise OptionError(f"--min-share is {self.min_share}; give a fraction such as 0.8")


@dataclass(frozen=True)
class Draft:
    """A plan with all that is needed to apply it."""

    plan: Plan
    model: Model
    meta: MetaGraph
    signatures: tuple[Signature, ...]
    placements: tuple[Placement, ...]
    names: Mapping[Cut, str]
    tags: tuple[str, ...]


def draft_conversion(model: Model, options: ConvertOptions) -> Draft:
    """Decide what goes where. Raises `NotApplicableError` for a model that is already converted."""
    meta, chosen = select(model, options.selection)
    tags = _new_tags(model, meta)
    _require_convertible(model, meta, tags)
    steering = Steering(model.label, meta, options.keep_on_host, options.functions)
    placements, bystanders = place(meta, chosen, steering, "TPU")
    taken = Names(meta.functions)
    cuts = [cut for placement in placements for cut in placement.cuts]
    names = {cut: taken.fresh(f"graphpass_cluster_{index}") for index, cut in enumerate(cuts)}
    clusters, host, share = describe_placements(placements, names)
    notes = [
        f"signature {signature.name} shares rewritten tensors, so it is converted too"
        for signature in bystanders
    ]
    if any(group.reason == "reference-variable" for group in host) and clusters:
        notes.append(
            "TF1 reference variables are sent to the device on each request; a frozen graph or "
            "resource variables avoid that"
        )
    refusal = None
    if not any(signature.outputs for signature in chosen):
        refusal = "no outputs were found; name them with --outputs"
    elif not clusters:
        refusal = f"nothing can be placed on the {options.target.upper()}: {_why(host)}"
    elif share < options.min_share - 1e-9:
        refusal = (
            f"only {share:.1%} of the estimated work can be placed, and --min-share asks for "
            f"{options.min_share:.1%}: {_why(host)}"
        )
    signatures = (*chosen, *bystanders)
    named = tuple(signature.name for signature in signatures if signature.name)
    plan = Plan(model.label, options.target, named, clusters, host, share, tuple(notes), refusal)
    return Draft(plan, model, meta, signatures, tuple(placements), names, tags)


def apply_conversion(draft: Draft) -> Model:
    meta = outline_clusters(
        draft.meta, draft.signatures, draft.placements, draft.names, call_on_tpu
    )
    return draft.model.with_metagraph(draft.meta, replace(meta, tags=draft.tags))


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
