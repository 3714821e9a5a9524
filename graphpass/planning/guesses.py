"""How much of a plan's work is a guess, since some ops have no cost rule."""

from collections.abc import Sequence
from typing import NamedTuple

from graphpass.analysis.cost import Costs, unknown_ops
from graphpass.ir import MetaGraph
from graphpass.messages.wording import listed
from graphpass.ops import describe
from graphpass.ops.stablehlo.module import CALL_MODULE
from graphpass.planning.placement import Placement


class Guesses(NamedTuple):
    share: float
    ops: tuple[str, ...]

    def notes(self) -> list[str]:
        amount = f"{self.share:.1%}" if self.share >= 0.001 else "under 0.1%"
        note = (
            f"{amount} of the estimated work is a guess from the sizes of tensors, and may be far "
            f"more: there is no cost rule for {listed(self.ops, 4)}"
        )
        return [note] if self.ops else []


def guessed_work(meta: MetaGraph, placements: Sequence[Placement]) -> Guesses:
    costs, ops = Costs(meta, only_guesses=True), dict[str, None]()
    # A loop or a branch with a site of its own is counted there.
    opened, guessed, total = {placement.site.parent for placement in placements}, 0, 0
    for placement in placements:
        site = placement.site
        inner = {parent.node for parent in opened if parent and parent.site is site}
        total += placement.work_of(placement.work.keys() - inner)
        unlisted = site.graph.nodes_of(lambda op: op == CALL_MODULE or not describe(op).names)
        for node in dict.fromkeys((*unlisted, *meta.calls_in(site.graph))):
            if node.name in inner or node.name not in placement.work:
                continue
            if work := placement.runs * costs.work(node, placement.shapes):
                guessed += work
                plain = (one for one in (node, *meta.nodes_under([node])) if not meta.callees(one))
                ops |= dict.fromkeys(op for one in plain for op in unknown_ops(one))
    return Guesses(min(guessed / max(total, 1), 1.0), tuple(ops))
