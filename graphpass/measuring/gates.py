"""How much a rewrite may change the answers: --min-agreement and --max-error."""

from graphpass.verification import VerifyOptions
from graphpass.verification.result import Loss

DEFAULT_AGREEMENT = 0.99


def least_agreement(options: VerifyOptions) -> float:
    """Made-up inputs are mostly near ties, so by default only the user's own count."""
    return (
        DEFAULT_AGREEMENT * bool(options.feeds)
        if options.min_agreement is None
        else options.min_agreement
    )


def failed_gate(loss: Loss, options: VerifyOptions) -> str | None:
    least, share = least_agreement(options), loss.top1_agreement
    if share is not None and share < least - 1e-12:
        return (
            f"only {share:.2%} of the rows keep their top class, and --min-agreement is {least:g}"
        )
    if options.max_error is not None and loss.max_abs_error > options.max_error:
        return (
            f"the worst error is {loss.max_abs_error:.3g}, and --max-error is {options.max_error:g}"
        )
    return None
