"""What a verification found. The field names are public: they are the JSON report's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from graphpass.ir import Ref, Signature
from graphpass.messages.display import Displayed
from graphpass.proof.result import Difference, Proof

Verdict = Literal["equal", "close", "weak", "different", "not-run"]
Purpose = Literal["plain", "aimed"]
# The tensors that each signature is fed, and those that it returns.
Ends = dict[str, tuple[tuple[Ref, ...], tuple[Ref, ...]]]

# How messages name each loader and each check.
LOADER_NAMES = {"v1": "the v1 loader", "v2": "tf.saved_model.load"}
CHECK_NAMES = {
    "wiring": "the wiring check",
    "bridge": "TensorFlow's TPU bridge",
    "xla": "XLA",
    "placement": "the placement check",
}


def ends_of(signatures: Iterable[Signature]) -> Ends:
    return {one.name: (one.fed, one.fetched) for one in signatures}


@dataclass(frozen=True)
class OutputComparison:
    """One output over all feeds.

    `max_abs_error` and `max_rel_error` are the `atol` and the `rtol` that would each have passed
    alone; None where no tolerance would. `problem` says why a "different" output differs. An
    "unrepeatable" one differs between two runs of BEFORE, so its values prove nothing.
    `top1_agreement` is set where only AFTER computes in bfloat16: the share of rows whose largest
    element keeps its place, or for an output that is not a float, of elements that are equal.
    `typical_magnitude` is the median size of BEFORE's elements, on the feed where that is least.
    """

    name: str
    dtype: str
    status: Literal["equal", "different", "unrepeatable"]
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    problem: str | None = None
    top1_agreement: float | None = None
    typical_magnitude: float | None = None


@dataclass(frozen=True)
class Comparison:
    """One signature through one loader. `signature` is None for a graph that has none.

    `feeds` counts the requests that both models were given, and `batches` their batch sizes.
    `problem` is set when AFTER gave no outputs to compare. With several `threads`, AFTER was sent
    its requests concurrently. The `purpose` is "aimed" for feeds that were made to tell these two
    models apart.
    """

    tags: tuple[str, ...]
    signature: str | None
    loader: Literal["v1", "v2"]
    feeds: int
    batches: tuple[int, ...]
    outputs: tuple[OutputComparison, ...] = ()
    problem: str | None = None
    threads: int = 1
    purpose: Purpose = "plain"


@dataclass(frozen=True)
class Loss:
    """What a change of precision did to the answers: the worst of any output, over all feeds.

    `top1_agreement` is the share of `rows` that keep their top class, if an output has classes.
    `generated` says that the feeds were not the user's.
    """

    max_abs_error: float
    top1_agreement: float | None
    rows: int
    generated: bool


@dataclass(frozen=True)
class RowDifference:
    """A row of the user's `feed`, at a `place` such as "line 7", and its worst `output`."""

    feed: str
    place: str
    output: str
    error: float
    changes_class: bool


@dataclass(frozen=True)
class Relation:
    """What an edited `signature` keeps of the `original` one: its core.

    `takes` and `gives` have the new key for each key or tensor at which the core begins and ends,
    or None where a new part is joined. `new_parts` are the keys of those, which are only run.
    `resized` has the inputs that share no shape with the old ones, so only their ops are the same.
    """

    signature: str | None
    original: str | None
    takes: Mapping[str, str | None]
    gives: Mapping[str, str | None]
    new_parts: tuple[str, ...]
    resized: Mapping[str, tuple[int | None, ...] | None]
    proved: bool


@dataclass(frozen=True)
class FirstDifference:
    """The earliest tensor of BEFORE whose counterpart in AFTER has another value."""

    tensor: str
    op: str
    function: str | None
    problem: str


@dataclass(frozen=True)
class ClusterCheck:
    """One check of one cluster of AFTER. None of them involves a TPU."""

    cluster: str
    check: Literal["wiring", "bridge", "xla", "placement"]
    status: Literal["passed", "failed", "not-checked"]
    detail: str | None = None


@dataclass(frozen=True)
class Verification(Displayed):
    """The verdict on two models, and its evidence.

    `reason` explains every verdict but "equal" and "close", and `loss` a change of precision.
    `emulated` says that a TPU model was lowered and run on the CPU.
    `saved_feed` is an .npz file that reproduces a mismatch. `tolerance` states
    the wider one that applies where only AFTER computes in bfloat16, and is otherwise None.
    `proof` says whether the models are equal for all inputs, and `feeds` on how many they ran.
    `rows` counts those of the user's data that were compared, of which `worst_rows` differ most.
    """

    verdict: Verdict
    reason: str | None = None
    warnings: tuple[str, ...] = ()
    emulated: bool = False
    comparisons: tuple[Comparison, ...] = ()
    cluster_checks: tuple[ClusterCheck, ...] = ()
    first_difference: FirstDifference | None = None
    saved_feed: str | None = None
    tolerance: str | None = None
    proof: Proof | None = None
    feeds: int = 0
    loss: Loss | None = None
    relations: tuple[Relation, ...] = ()
    rows: int = 0
    worst_rows: tuple[RowDifference, ...] = ()
    _is_gated: bool = field(default=False, repr=False, compare=False)
    # Where it is BEFORE that cannot run: `reason` without its subject.
    _before_failure: str | None = field(default=None, repr=False, compare=False)
    _is_damaged: bool = field(default=False, repr=False, compare=False)
    # For pictures: AFTER's tags and chosen signatures, and the place that made the verdict weak.
    # Plain data like the rest, so that `dataclasses.asdict` of a result can be written as JSON.
    _scope: tuple[tuple[str, ...], Ends] | None = field(default=None, repr=False, compare=False)
    _unreached: Difference | None = field(default=None, repr=False, compare=False)
