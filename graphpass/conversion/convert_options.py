"""The options of a conversion, checked against each other."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from graphpass.analysis.batch import BatchAxes
from graphpass.analysis.selection import Selection
from graphpass.conversion.forms.batching import Batching
from graphpass.conversion.forms.tpu_replicas import resident_devices
from graphpass.devices.assignment import assign_devices, load_assignment
from graphpass.devices.hosts import replica_devices, task_of
from graphpass.devices.metadata import DEPRECATED, ReplicateMetadata
from graphpass.devices.topology import Topology, load_topology
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable
from graphpass.planning.sharding import Policy

TARGETS = ("tpu", "cpu", "gpu")
MAX_REPLICAS = 16_384
MAX_BUCKETS, MAX_LENGTH = 64, 2**24

_FLAGS = {
    "num_replicas": "--replicas",
    "num_cores_per_replica": "--cores-per-replica",
    "topology": "--topology",
    "device_assignment": "--device-assignment",
}
_SWITCHES = (
    "use_tpu",
    "allow_soft_placement",
    "use_spmd_for_xla_partitioning",
    "use_shardy_partitioner",
)
_SETTABLE = (*_SWITCHES, "step_marker_location", "host_compute_core", "matrix_precision")


@dataclass(frozen=True)
class ConvertOptions:
    """What decides the plan. Raises `OptionError` for values that no model could accept."""

    target: str
    selection: Selection
    functions: tuple[str, ...] = ()
    keep_on_host: tuple[str, ...] = ()
    min_share: float = 0.0
    replicas: int | None = None
    batch_axes: BatchAxes = field(default_factory=dict)
    topology: str | os.PathLike[str] | Topology | None = None
    device_assignment: str | os.PathLike[str] | None = None
    cores_per_replica: int | None = None
    tpu_metadata: Mapping[str, Any] = field(default_factory=dict)
    devices: tuple[str, ...] = ()
    collectives: bool = False
    batching: Batching | None = None
    length_buckets: tuple[int, ...] = ()
    pad: Mapping[str, Any] = field(default_factory=dict)
    bfloat16: bool = False
    keep_float32: tuple[str, ...] = ()
    float32_ops: frozenset[str] = frozenset()
    shards: Mapping[str, int] = field(default_factory=dict)
    shard_policy: Policy | None = None
    soft_placement: bool = False
    notes: tuple[str, ...] = ()
    warmup: bool = False

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise OptionError(
                f"--target is {printable(self.target)}; choose from {listed(TARGETS)}"
            )
        if not 0 <= self.min_share <= 1:
            raise OptionError(f"--min-share is {self.min_share}; give a fraction such as 0.8")
        if self.replicas is not None and not 1 <= self.replicas <= MAX_REPLICAS:
            raise OptionError(f"--replicas is {self.replicas}; give 1 to {MAX_REPLICAS:,}")
        for_tpu = {
            "--topology": self.topology,
            "--device-assignment": self.device_assignment,
            "--cores-per-replica": self.cores_per_replica is not None,
            "--tpu-metadata": self.tpu_metadata,
            "--shard": self.shards,
            "--soft-placement": self.soft_placement,
        }
        for_hosts = {"--devices": self.devices, "--collectives": self.collectives}
        for flag, value in (for_hosts if self.target == "tpu" else for_tpu).items():
            if value:
                raise OptionError(f"{flag} does not apply to --target {self.target}; leave it out")
        if self.cores_per_replica is not None and self.cores_per_replica < 1:
            raise OptionError(f"--cores-per-replica is {self.cores_per_replica}; give 1 or more")
        replicated = {
            "--topology": self.topology and self.cores_per_replica is None,
            "--batch-axis": self.batch_axes and not (self.batching or self.length_buckets),
        }
        for flag, value in replicated.items():
            if value and self.count is None:
                raise OptionError(f"{flag} belongs to the replicated form; add --replicas N")
        if self.pad and not self.length_buckets:
            raise OptionError("--pad belongs to --length-buckets; add that, such as 32,128,512")
        if len(self.length_buckets) > MAX_BUCKETS or not all(
            0 < length <= MAX_LENGTH for length in self.length_buckets
        ):
            raise OptionError(
                f"--length-buckets takes up to {MAX_BUCKETS} lengths from 1 to {MAX_LENGTH:,}"
            )
        if self.keep_float32 and not self.bfloat16:
            raise OptionError("--keep-float32 makes exceptions to --bfloat16; add that flag")
        if self.shards and self.cores == 1:
            raise OptionError("--shard splits weights over cores; add --cores-per-replica K")
        if self.batching and self.collectives:
            raise OptionError(
                "--batch-sizes is for concurrent requests, under which --collectives are not "
                "safe; leave one out"
            )
        if self.batching and self.devices and any(map(task_of, self.host_devices)):
            raise OptionError(
                "--batch-sizes cannot reach the tasks in --devices, as a batch runs in one "
                "process; name that process's own devices, such as GPU:0, or leave it out"
            )

    @property
    def cores(self) -> int:
        """How many cores each replica has."""
        return self.metadata.num_cores_per_replica if self.target == "tpu" else 1

    @property
    def count(self) -> int | None:
        """How many replicas there are; None for the TPU serving form."""
        if self.target != "tpu":
            return len(self.host_devices)
        return self.metadata.num_replicas if self.replicas or self.device_assignment else None

    @property
    def keeps_weights_on_devices(self) -> bool:
        """Whether the model itself puts a copy of each variable on each replica's device."""
        is_replicated = self.count is not None
        return self.target != "tpu" or (is_replicated and bool(resident_devices(self.metadata)))

    @property
    def is_plain(self) -> bool:
        """Whether a CPU or GPU model gets no replicas, and runs wherever TensorFlow puts it."""
        has_replicas = self.target == "tpu" or self.replicas or self.devices or self.collectives
        return not has_replicas and bool(self.changes_graph or self.warmup)

    @property
    def changes_graph(self) -> bool:
        return bool(self.batching or self.length_buckets or self.bfloat16)

    @cached_property
    def host_devices(self) -> tuple[str, ...]:
        if self.is_plain:
            return (f"/device:{self.target.upper()}:0" if self.bfloat16 else "",)
        kind = self.target.upper()
        return () if kind == "TPU" else replica_devices(kind, self.replicas, self.devices)

    @cached_property
    def metadata(self) -> ReplicateMetadata:
        """The attributes of each TPU cluster."""
        metadata = ReplicateMetadata(
            num_replicas=self.replicas or 1, allow_soft_placement=self.soft_placement
        )
        cores = self.cores_per_replica or 1
        if not self.replicas and not self.device_assignment:
            metadata = _serving_on(metadata, self.topology, cores) if cores > 1 else metadata
        elif self.topology is None and (self.device_assignment or cores != 1):
            flag = "--device-assignment" if self.device_assignment else "--cores-per-replica"
            raise OptionError(f"{flag} needs --topology, such as v5e-8, to find its cores in")
        elif self.topology is not None and self.device_assignment:
            assignment = load_assignment(self.device_assignment, load_topology(self.topology))
            for noun, asked, has in (
                ("replicas", self.replicas, assignment.replicas),
                ("cores-per-replica", self.cores_per_replica, assignment.cores_per_replica),
            ):
                if asked not in (None, has):
                    raise OptionError(
                        f"--{noun} is {asked}, but {printable(self.device_assignment)} assigns "
                        f"{has}; make one that fits with `graphpass assign`"
                    )
            metadata = metadata.with_assignment(assignment)
        elif self.topology is not None and self.replicas:
            topology = load_topology(self.topology)
            metadata = metadata.with_assignment(assign_devices(topology, self.replicas, cores))
        metadata = replace(
            metadata, use_spmd_for_xla_partitioning=metadata.num_cores_per_replica > 1
        )
        for key, value in self.tpu_metadata.items():
            metadata = _with_attribute(metadata, key, value)
        metadata.attrs(serving=not self.replicas and not self.device_assignment)
        return metadata


def _serving_on(
    metadata: ReplicateMetadata, given: str | os.PathLike[str] | Topology | None, cores: int
) -> ReplicateMetadata:
    """TPUPartitionedCall picks the cores itself, on one host, and swaps in the real topology."""
    topology = load_topology(given or ("v5e-4" if cores <= 4 else "v5e-8"))
    hosts = {topology.host_of(core) for core in topology.cores}
    if len(hosts) > 1 or cores > len(topology.cores):
        has = f"{len(hosts)} hosts" if len(hosts) > 1 else f"{len(topology.cores)} cores"
        raise OptionError(
            f"the serving form needs its {cores} cores on one host, and {topology} has {has}; "
            "choose another --topology, or add --replicas 1"
        )
    return replace(metadata, num_cores_per_replica=cores, topology=topology.serialize())


def _with_attribute(metadata: ReplicateMetadata, key: str, value: Any) -> ReplicateMetadata:
    if key not in _SETTABLE:
        cause = DEPRECATED.get(key) or (key in _FLAGS and f"set by {_FLAGS[key]}")
        step = f"it is {cause}" if cause else f"choose from {listed(_SETTABLE)}"
        raise OptionError(f"--tpu-metadata cannot set {printable(key)}; {step}")
    if key == "matrix_precision":
        return metadata.with_precision(str(value).lower())
    if key in _SWITCHES and isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    elif key == "host_compute_core":
        value = tuple(value.split(",") if isinstance(value, str) else value)
    return replace(metadata, **{key: value})
