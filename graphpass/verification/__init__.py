"""Running two models on the same feeds, and saying whether they compute the same.

The work starts in `verifier`, which this module leaves out because it loads NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from graphpass.verification.options import DEFAULT_TIMEOUT, VerifyOptions

if TYPE_CHECKING:
    from graphpass.verification.result import (
        ClusterCheck,
        Comparison,
        FirstDifference,
        OutputComparison,
        Verdict,
        Verification,
    )
else:

    def __getattr__(name: str) -> object:
        """Every command needs the options, and a static audit none of the results."""
        if name not in __all__:
            raise AttributeError(name)
        return getattr(import_module("graphpass.verification.result"), name)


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
