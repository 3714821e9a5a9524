"""`graphpass.audit(fix=True)`: run the passes that the findings name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphpass.api.load import ModelSource
from graphpass.api.model import Model
from graphpass.api.transform import transform
from graphpass.auditing.findings import Audit, Finding
from graphpass.auditing.rule import REVIVE
from graphpass.messages.errors import NotApplicableError
from graphpass.transforms.result import PassResult
from graphpass.verification import Verification

# What prune removes needs no other repair, and the other passes may add ops that a release lacks.
_ORDER = {REVIVE: -2, "prune": -1, "downgrade": 1}


@dataclass(frozen=True)
class Repair(Audit):
    """The audit of a repaired model. `passes` were run for the findings in `repaired`."""

    repaired: tuple[Finding, ...] = ()
    passes: tuple[PassResult, ...] = ()
    verification: Verification | None = None
    model: Model | None = None
    output: Path | None = None


def repair(
    model: ModelSource, found: Audit, audit: Callable[[ModelSource, bool], Audit], **keywords: Any
) -> Repair:
    """`keywords` are those of `transform`. Without anything to mend, the model is only copied.

    `audit` is told whether to run the result: a revived one has nothing to be compared with there.
    """
    wanted = [finding for finding in found.findings if finding.repair]
    if revives := any(finding.repair == REVIVE for finding in wanted):
        # Pruning to save some bytes would cost objects that are not in the way.
        wanted = [f for f in wanted if (f.repair, f.severity) != ("prune", "note")]
    if len(tags := {finding.tags for finding in wanted}) > 1:
        raise NotApplicableError(
            f"{wanted[0].model}: several MetaGraphs need repairs; choose one with --tags"
        )
    if tags and len(found.audited) > 1:
        keywords["tags"] = list(tags.pop())
    names = sorted({f.repair for f in wanted}, key=lambda p: (_ORDER.get(p.split("(")[0], 0), p))
    done = transform(model, passes=names or [lambda same: same], **keywords)
    return Repair(
        **vars(audit(done.output or done.model, revives)),
        repaired=tuple(wanted),
        passes=done.passes if names else (),
        verification=done.verification if names else None,
        model=done.model,
        output=done.output,
    )
