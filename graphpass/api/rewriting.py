"""What every rewrite does last: write the result, check it, and only then let it appear."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from graphpass.errors import GraphpassError, printable
from graphpass.io.read import read_model
from graphpass.io.write import staged
from graphpass.ir import Model
from graphpass.verification import Verification


class VerificationError(GraphpassError):
    """A rewrite was not shown to compute the same, so nothing was written.

    `verification` holds the evidence; its verdict is "different" or "not-run".
    """

    def __init__(self, label: str, verification: Verification) -> None:
        self.verification = verification
        reason = printable(verification.reason)
        if verification.verdict == "different":
            self.exit_code = 1
            message = (
                f"{label}: the rewritten model failed verification, so nothing was written: "
                f"{reason}; --keep-on-host leaves a node out of the clusters"
            )
        else:
            message = (
                f"{label} could not be verified, so nothing was written: {reason}; "
                "pass --no-verify to convert it without this check"
            )
        super().__init__(message)


@contextlib.contextmanager
def pending(model: Model, output: Path | None, *, force: bool) -> Iterator[Model]:
    """Yield the model as read back from its new files, which appear if the block succeeds.

    Without `output` nothing is written, and the model itself is yielded.
    """
    if output is None:
        yield model
        return
    with staged(model, output, force=force) as path:
        yield read_model(path)
