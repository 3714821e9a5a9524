"""What the user can say about a verification."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from graphpass.analysis.selection import Selection
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.verification.tolerance import Tolerance

DEFAULT_TIMEOUT = 300.0
_MASTER = re.compile(r"grpc://([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", re.ASCII)

FeedSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class VerifyOptions:
    """None picks a default. Raises `OptionError` for a value that no model could accept.

    `feeds` and `shapes` are keyed by signature key or tensor name. `timeout` is the deadline, in
    seconds, for each load and each request. AFTER runs on the cluster at `master`, if that is
    given. `narrow`, `unrounded` and `by_column` are as in `Tolerance`. With `prove_only`
    nothing is executed. `strict` asks the caller to treat "weak" as a failure. Without
    `keeps_checks`, the proof passes over assertions and prints. `is_audited` says that AFTER is
    known to add no error of the audit. With `mends_fusion`, BEFORE is known to be wrong as served,
    so AFTER must answer as BEFORE does with fusion off.
    """

    selection: Selection = field(default_factory=Selection)
    feeds: tuple[FeedSource, ...] = ()
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    test_batches: tuple[int, ...] | None = None
    rtol: float | None = None
    atol: float | None = None
    trust: bool = False
    timeout: float = DEFAULT_TIMEOUT
    master: str | None = None
    narrow: str | None = None
    unrounded: frozenset[tuple[str, str]] = frozenset()
    by_column: bool = False
    prove_only: bool = False
    strict: bool = False
    keeps_checks: bool = True
    is_audited: bool = False
    mends_fusion: bool = False
    min_agreement: float | None = None
    max_error: float | None = None
    pixel_range: tuple[float, float] | None = None
    most_rows: int = 32
    """Of the user's data in one request, unless `test_batches` says otherwise."""

    def __post_init__(self) -> None:
        if not 0 <= (self.min_agreement or 0) <= 1:
            raise OptionError(f"--min-agreement is {self.min_agreement}; give a share such as 0.99")
        limits = ("--rtol", self.rtol), ("--atol", self.atol), ("--max-error", self.max_error)
        for flag, value in limits:
            if value is not None and not 0 <= value < math.inf:
                raise OptionError(f"{flag} is {value}; give a finite number, zero or more")
        if not self.timeout > 0:
            raise OptionError(f"--timeout is {self.timeout}; give a positive number of seconds")
        if self.master is not None and not _MASTER.fullmatch(self.master):
            raise OptionError(f"--master is {printable(self.master)}; write grpc://HOST:PORT")
        if self.test_batches is not None and min(self.test_batches, default=-1) < 0:
            raise OptionError("--test-batches needs one or more sizes, none negative, such as 1,4")
        if any(size < 0 for shape in self.shapes.values() for size in shape):
            raise OptionError("--shape needs the sizes to test with, none negative, such as x=4,8")

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol, self.narrow, self.unrounded, self.by_column)
