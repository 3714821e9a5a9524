"""Running two models on the same feeds, and saying whether they compute the same."""

from graphpass.verify.options import DEFAULT_TIMEOUT, VerifyOptions
from graphpass.verify.result import (
    ClusterCheck,
    Comparison,
    FirstDifference,
    OutputComparison,
    Verdict,
    Verification,
)
from graphpass.verify.single import RunError, run_model
from graphpass.verify.subject import UntrustedModelError
from graphpass.verify.verifier import verify_models

__all__ = [
    "DEFAULT_TIMEOUT",
    "ClusterCheck",
    "Comparison",
    "FirstDifference",
    "OutputComparison",
    "RunError",
    "UntrustedModelError",
    "Verdict",
    "Verification",
    "VerifyOptions",
    "run_model",
    "verify_models",
]
