"""The steps of a verification: the wiring, the proof, and then running both models."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from graphpass.ir import Model
from graphpass.messages import steps
from graphpass.messages.wording import listed
from graphpass.ops import Trait, has
from graphpass.proof.result import Difference, Proof
from graphpass.runtime import warm_up
from graphpass.verification import scope
from graphpass.verification.clusters.wiring import check_wiring, failed_check
from graphpass.verification.feeds.batches import unjoinable_sizes
from graphpass.verification.options import VerifyOptions
from graphpass.verification.result import (
    Verification,
    ends_of,
)
from graphpass.verification.running import sides
from graphpass.verification.running.subject import (
    SelectedModel,
    require_harmless,
)


def verify_models(
    before: Model,
    after: Model,
    options: VerifyOptions | None = None,
    progress: Callable[[str], None] | None = None,
) -> Verification:
    """Prove both models equal if that can be done, and run them on the same feeds.

    Raises `GraphpassError` for a malformed model, for options or a feed that do not fit, and for
    a model that could affect this machine, unless `options.trust` or `options.prove_only` is set.
    """
    options = options or VerifyOptions()
    old = sides.selected(before, options.selection)
    new = sides.counterpart(old, after)
    if new is None:
        reason = f"AFTER has no MetaGraph tagged '{','.join(old.meta.tags)}'"
        proof = Proof("not-proved", differences=(Difference("interface", reason, ()),))
        return Verification("different", reason, proof=proof)
    if not options.prove_only:
        if not options.trust:
            require_harmless(old)
            require_harmless(new)
        warm_up()
    steps.begin("proving the models equal")
    checks = check_wiring(new)
    failure = failed_check(checks)
    proof = scope.proof_of(old, new, options, wired=not failure)
    if failure:
        return Verification("different", failure, cluster_checks=tuple(checks), proof=proof)
    if not options.prove_only:
        # A proof alone is over before these modules would have loaded.
        from graphpass.verification.execution import executed

        result = executed(old, new, proof, checks, options, progress or (lambda _: None))
    elif proof.status == "proved":
        result = Verification("equal", cluster_checks=tuple(checks))
    else:
        first = "".join(f": {scope.described(one)}" for one in proof.differences[:1])
        result = Verification("not-run", f"not proved{first}", cluster_checks=tuple(checks))
    if result.verdict in ("equal", "weak") and not unjoinable_sizes(old.meta):
        reasons = "; ".join(filter(None, [unjoinable_sizes(new.meta), result.reason]))
        result = replace(result, verdict="weak", reason=reasons) if reasons else result
    warnings = (*_coverage_warnings(before, old, options), *result.warnings)
    chosen = ends_of(entry.signature for entry in new.entries.values())
    return replace(result, warnings=warnings, proof=proof, _scope=(new.meta.tags, chosen))


def _coverage_warnings(
    model: Model, before: SelectedModel, options: VerifyOptions
) -> Iterator[str]:
    """Say what a reader might wrongly take to have been compared."""
    others = [",".join(meta.tags) for meta in model.metagraphs if meta is not before.meta]
    if others and options.selection.tags is None:
        yield f"other MetaGraphs were not compared ({listed(others)}); choose one with --tags"
    if model.kind != "savedmodel" and any(
        has(before.meta.graph.nodes[name].op, Trait.ASSIGNS) for name in before.initializers
    ):
        yield "variables that no checkpoint restores have their initial values, seeded alike"
