"""Running two models on the same feeds, and saying whether they compute the same."""

from graphpass.verification.options import DEFAULT_TIMEOUT, VerifyOptions
from graphpass.verification.result import (
    ClusterCheck,
    Comparison,
    FirstDifference,
    OutputComparison,
    Verdict,
    Verification,
)
from graphpass.verification.single import RunError, run_model
from graphpass.verification.subject import UntrustedModelError
from graphpass.verification.verifier import verify_models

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
