"""Running two models on the same feeds, and saying whether they compute the same.

The work starts in `verifier`, which this module leaves out because it loads NumPy.
"""

from graphpass.verification.options import DEFAULT_TIMEOUT, VerifyOptions
from graphpass.verification.result import (
    ClusterCheck,
    Comparison,
    FirstDifference,
    OutputComparison,
    Verdict,
    Verification,
)

__all__ = [
    "DEFAULT_TIMEOUT",
    "ClusterCheck",
    "Comparison",
    "FirstDifference",
    "OutputComparison",
    "Verdict",
    "Verification",
    "VerifyOptions",
]
