"""Why `convert` would write nothing."""

from collections.abc import Sequence

from graphpass.analysis.reasons import GIVEN, named
from graphpass.conversion.convert_options import ConvertOptions
from graphpass.messages.wording import Itemised, lines_of, printable
from graphpass.planning.modules import stranded_module
from graphpass.planning.placement import Placement
from graphpass.planning.plan import HostGroup, Plan

_MOST_OBSTACLES = 8
_MOST_REASONS = 4


def batching_refusal(obstacles: Sequence[tuple[str, str]]) -> str | None:
    """Each obstacle is a subject and a predicate. A terminal is spared one that repeats."""
    if not obstacles:
        return None
    lead, step = "requests cannot share a batch, as", "Without --batch-sizes the model converts"
    parts, lines, last = [], [], None
    for subject, predicate in obstacles[:_MOST_OBSTACLES]:
        parts.append(f"{subject} {predicate}")
        lines.append(f"  {subject} {'likewise' if predicate == last else predicate}")
        last = predicate
    if (rest := len(obstacles) - _MOST_OBSTACLES) > 0:
        parts.append(f"and {rest} more, which `graphpass plan` lists")
        lines.append(f"  {parts[-1]}")
    return Itemised(printable(f"{lead} {'; '.join(parts)}. {step}"), [lead, *lines, step])


def placement_refusal(
    options: ConvertOptions, plan: Plan, placements: Sequence[Placement]
) -> str | None:
    if not plan.clusters:
        verb = "split over replicas" if (options.count or 1) > 1 else "placed"
        lacks_batch = any(p.splitting and not p.splitting.sources for p in placements)
        hint = (
            "no input was seen to have a batch axis, which --batch-axis can name for one of "
            "known rank"
        )
        lead = f"nothing can be {verb} on the {options.target.upper()}:"
        return _with_reasons(lead, plan.host, [hint] * lacks_batch)
    if stranded := stranded_module(placements):
        return stranded
    if plan.share < options.min_share - 1e-9:
        lead = (
            f"only {plan.share:.1%} of the estimated work can be placed, and --min-share asks for "
            f"{options.min_share:.1%}:"
        )
        return _with_reasons(lead, plan.host, [])
    return None


def both(first: str | None, second: str | None) -> str | None:
    if not (first and second):
        return first or second
    lead, *rest = lines_of(second)
    return Itemised(f"{first}. Also, {second}", [*lines_of(first), f"Also, {lead}", *rest])


def _with_reasons(lead: str, host: Sequence[HostGroup], hints: Sequence[str]) -> str:
    """The weightiest reasons, each with an example."""
    telling = [group for group in host if group.reason not in GIVEN]
    if not (groups := sorted(telling or host, key=lambda group: -group.share)[:_MOST_REASONS]):
        return "; ".join([f"{lead} its outputs are its inputs", *hints])
    parts, lines = [], []
    for group in groups:
        node = group.nodes[0]
        more = f" (and {len(group.nodes) - 1} more)" if len(group.nodes) > 1 else ""
        full, brief = (f" [{d}]" * bool(d) for d in (node.detail, lines_of(node.detail)[0]))
        parts.append(printable(f"{node.op} {node.name}{more} {group.explanation}{full}"))
        lines.append(f"  {named(node.name, node.op)}{more} {group.explanation}{brief}")
    return Itemised(f"{lead} {'; '.join([*parts, *hints])}", [lead, *lines, *hints])
