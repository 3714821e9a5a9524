"""What a diff found. The field names are public: they are the JSON report's."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass

from graphpass.diffing.align import Alignment
from graphpass.diffing.changes import Change, WeightChange
from graphpass.diffing.interface import InterfaceChange
from graphpass.messages.display import Displayed


@dataclass(frozen=True, repr=False)
class Diff(Displayed):
    """Every difference between two models.

    `counts` has the number of nodes that are the same, added, removed, changed and moved. `notes`
    tell of what differs without being a change, such as the version of TensorFlow. `interface`
    has the changes that a client meets, and `clients_fit` says that BEFORE's clients still work.
    """

    before: str
    after: str
    equal: bool
    counts: Mapping[str, int]
    changes: tuple[Change, ...]
    weights: tuple[WeightChange, ...]
    notes: tuple[str, ...]
    interface: tuple[InterfaceChange, ...] = ()
    clients_fit: bool = True
    aligned: InitVar[tuple[Alignment, ...]] = ()

    def __post_init__(self, aligned: tuple[Alignment, ...]) -> None:
        # Pictures need the paired graphs, which are no part of the report.
        vars(self)["_alignments"] = aligned

    def __repr__(self) -> str:
        found = f"{len(self.changes)} changes, {len(self.weights)} weights"
        verdict = "equal" if self.equal else found
        return f"<graphpass.Diff of {self.before} and {self.after}: {verdict}>"


def alignments_of(diff: Diff) -> tuple[Alignment, ...]:
    """The paired graphs behind a diff, one for each pair of MetaGraphs."""
    found: tuple[Alignment, ...] = vars(diff)["_alignments"]
    return found
