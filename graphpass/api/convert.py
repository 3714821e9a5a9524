"""`graphpass.convert`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphpass.analysis.plan import Plan
from graphpass.api.keywords import (
    Feed,
    Names,
    OptionalPath,
    OutputPath,
    Progress,
    Shapes,
    Sizes,
)
from graphpass.api.load import ModelSource, blames_malformed, load
from graphpass.api.placing import convert_options
from graphpass.api.rewriting import VerificationError, audited, pending
from graphpass.api.verify import verify_options
from graphpass.conversion.apply import apply_conversion
from graphpass.conversion.convert import draft_conversion
from graphpass.display import Displayed
from graphpass.errors import NotApplicableError
from graphpass.io.shards import require_shards
from graphpass.io.write import check_output, copying_early, save_model
from graphpass.ir import Model
from graphpass.rules.findings import Audit
from graphpass.verification import DEFAULT_TIMEOUT, Verification


@dataclass(frozen=True)
class Conversion(Displayed):
    """The converted model, what was done to it, and the evidence. `verification` may be None."""

    model: Model
    output: Path | None
    plan: Plan
    verification: Verification | None
    audit: Audit


class NothingToPlaceError(NotApplicableError):
    """The plan has no clusters, or too little work in them."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(f"{plan.model}: {plan.refusal}")
        self.plan = plan


@blames_malformed
def convert(
    model: ModelSource,
    *,
    target: str = "tpu",
    output: OutputPath = None,
    force: bool = False,
    report: OutputPath = None,
    tags: Names = None,
    signature: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    function: Names = None,
    keep_on_host: Names = None,
    min_share: float = 0.0,
    replicas: int | None = None,
    batch_axis: Mapping[str, int | str | None] | Names = None,
    topology: OptionalPath = None,
    device_assignment: OptionalPath = None,
    cores_per_replica: int | None = None,
    tpu_metadata: Mapping[str, Any] | Names = None,
    devices: Names = None,
    collectives: bool = False,
    batch_sizes: Sizes | None = None,
    batch_timeout_micros: int | None = None,
    batch_threads: int | None = None,
    batch_queue: int | None = None,
    bfloat16: bool | None = None,
    keep_float32: Names = None,
    shard: Mapping[str, int] | Names = None,
    soft_placement: bool = False,
    converter_options: OptionalPath = None,
    verify: bool = True,
    feed: Feed = None,
    shape: Shapes = None,
    test_batches: Sizes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    trust: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    master: str | None = None,
    progress: Progress = None,
) -> Conversion:
    """Move the clusters worth moving to the target, and show that the model computes the same.

    Without `output` nothing is written. Raises `NotApplicableError` when there is nothing to
    place, and `VerificationError` when the result is not shown to be right. Neither leaves output.
    `report` is an HTML page to write, which a failed verification gets too.
    """
    keywords = locals()
    if verify:
        # TensorFlow takes seconds to load, and NumPy a tenth, which --no-verify should not pay.
        from graphpass.runtime import warm_up

        warm_up()
        from graphpass.verification.verifier import verify_models
    source = load(model)
    require_shards(source)
    options = convert_options(source, keywords)
    selection = options.selection
    checks = verify_options(
        selection, feed, shape, test_batches, rtol, atol, trust, timeout, master
    )
    path = None if output is None else Path(output)
    if path is not None:
        check_output(source, path, force=force)
    if report is not None:
        from graphpass.api.report import check_report, write_report

        check_report(Path(report), source, path)

    def reported(verification: Verification | None) -> Conversion:
        result = Conversion(converted, path, draft.plan, verification, audit)
        if report is not None:
            if progress is not None:
                progress(f"writing the report {report}")
            write_report(Path(report), draft, result)
        return result

    with copying_early(source, path) as early:
        draft = draft_conversion(source, options)
        if draft.plan.refusal is not None:
            raise NothingToPlaceError(draft.plan)
        converted = apply_conversion(draft)
        audit = audited(source, converted, path)
        if not verify:
            result = reported(None)
            if path is not None:
                save_model(converted, path, force=force, early=early)
            return result
        if selection.signatures:
            checks = replace(checks, selection=replace(selection, signatures=draft.plan.signatures))
        with pending(converted, path, force=force, early=early) as candidate:
            verification = verify_models(source, candidate, checks, progress)
            result = reported(verification)
            if verification.verdict not in ("equal", "weak"):
                raise VerificationError(source.label, verification)
    return result
