"""What a rehearsal found. The field names are public: they are the JSON report's."""

from dataclasses import dataclass
from typing import Literal

from graphpass.messages.display import Displayed
from graphpass.verification.result import Comparison, Loss

Verdict = Literal["equal", "close", "weak", "different", "failed", "not-checked"]


@dataclass(frozen=True)
class ClusterRuns:
    """How often a cluster ran, on which TPU devices, and the most that one core took in."""

    cluster: str
    runs: int
    devices: tuple[int, ...]
    argument_bytes: int


@dataclass(frozen=True)
class Rehearsal(Displayed):
    """The verdict on a model that was served on a simulated TPU host, and its evidence.

    `reason` explains every verdict but "equal" and "close", and `node` is where the runtime
    failed. `against` names the model that gave the expected answers. `sent_bytes` is the least
    that a request sent to the cores: it counts weights only if they do not stay there. The rest
    is as in `Verification`.
    """

    verdict: Verdict
    reason: str | None = None
    node: str | None = None
    topology: str = ""
    against: str = ""
    comparisons: tuple[Comparison, ...] = ()
    clusters: tuple[ClusterRuns, ...] = ()
    sent_bytes: int | None = None
    warnings: tuple[str, ...] = ()
    saved_feed: str | None = None
    tolerance: str | None = None
    loss: Loss | None = None
