"""What a compilation found. These fields are its JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphpass.messages.display import Displayed

# "not-checked" means that the question could not be put to the compiler, or got no answer.
Status: TypeAlias = Literal["compiled", "too-large", "failed", "not-checked"]


@dataclass(frozen=True)
class Program:
    """One cluster, compiled for the shapes that one request brings to it.

    `batch` is None for a signature that leaves no batch size open, and `inputs` are the
    request's shapes. Figures are for one core, and None where the compiler gave none.
    `argument_bytes` is the part of `hbm_bytes` that holds weights and inputs.
    `estimated_seconds` is the compiler's own estimate, not a measurement.
    """

    cluster: str
    signature: str | None
    batch: int | None
    inputs: Mapping[str, tuple[int, ...]]
    replicas: int
    cores_per_replica: int
    device_ids: tuple[tuple[int, ...], ...]
    status: Status
    hbm_bytes: int | None = None
    argument_bytes: int | None = None
    flops: float | None = None
    estimated_seconds: float | None = None
    node: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class MaxBatch:
    """The largest batch at which all of a signature's clusters compile and fit.

    `batch` is None when there is none to name. `limit` says what stands in the way of a larger one.
    """

    signature: str | None
    batch: int | None
    limit: str


@dataclass(frozen=True)
class Compilation(Displayed):
    """`verdict` is the worst status among `programs`. `hbm_limit_bytes` is what one core offers."""

    verdict: Status
    topology: str
    generation: str
    hbm_limit_bytes: int
    programs: tuple[Program, ...]
    max_batches: tuple[MaxBatch, ...]
    warnings: tuple[str, ...]
