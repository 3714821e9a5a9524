"""What was measured. The field names are public: they are the JSON report's."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphpass.messages.display import Displayed


@dataclass(frozen=True)
class Measurement:
    """Medians over several fresh processes, through TF Serving's loader.

    Times are CPU time on one thread. `memory_bytes` is what the model adds to the process's peak.
    """

    size_bytes: int
    load_seconds: float
    first_request_seconds: float
    latency_seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class Candidate:
    """One way to optimise a model, and why it was kept or not."""

    name: str
    outcome: str
    measurement: Measurement | None = None


@dataclass(frozen=True)
class Layer:
    """The ops of one name scope. `seconds` and `output_bytes` are those of one request, and
    `multiply_adds` those of one example. An op that is fused into a product counts there."""

    name: str
    ops: tuple[str, ...]
    seconds: float
    share: float
    output_bytes: int
    parameters: int
    multiply_adds: int


@dataclass(frozen=True)
class Profile(Displayed):
    """Where one request's time goes, slowest layer first.

    `shapes` are those of the request, which has `examples`. `multiply_adds` are those of the
    products and convolutions for one example.
    """

    model: str
    signature: str | None
    cpu: str
    shapes: Mapping[str, tuple[int, ...]]
    examples: int
    measurement: Measurement
    parameters: int
    multiply_adds: int
    layers: tuple[Layer, ...]
    notes: tuple[str, ...] = ()
