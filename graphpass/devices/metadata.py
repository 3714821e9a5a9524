"""The 13 attributes of TPUReplicateMetadata as one checked object."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message import DecodeError

from graphpass.devices.assignment import Assignment
from graphpass.devices.topology import Topology, parse_topology
from graphpass.ir import Node
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable

STEP_MARKERS = (
    "STEP_MARK_AT_ENTRY",
    "STEP_MARK_AT_TOP_LEVEL_WHILE_LOOP",
    "STEP_MARK_AT_SECOND_LEVEL_WHILE_LOOP",
    "STEP_MARK_NONE",
)
# TPUCompileOptions.Precision, in the order of its numbers.
PRECISIONS = ("default", "bfloat16", "float32", "tensor_float32")
DEPRECATED = {
    "computation_shape": "deprecated in favour of num_cores_per_replica; the legacy pass still "
    "takes its product as the cores per replica",
    "padding_map": "deprecated and ignored; XlaSetDynamicDimensionSize marks dynamic sizes",
}
_LIST_ITEMS = {
    "device_assignment": int,
    "computation_shape": int,
    "host_compute_core": str,
    "padding_map": str,
}
_KIND_NAMES = {int: "an integer", bool: "a boolean", str: "a string", bytes: "a string"}


class Problem(NamedTuple):
    """What is wrong with one attribute. An error stops the cluster from running."""

    attribute: str
    severity: Literal["error", "warning"]
    message: str


@dataclass(frozen=True, kw_only=True)
class ReplicateMetadata:
    """One field for each attribute, with its name and default. `problems` judges the values.

    `unreadable` holds what `from_node` could not take in; those fields have their defaults.
    """

    num_replicas: int = 1
    num_cores_per_replica: int = 1
    topology: bytes = b""
    use_tpu: bool = True
    device_assignment: tuple[int, ...] = ()
    computation_shape: tuple[int, ...] = ()
    host_compute_core: tuple[str, ...] = ()
    padding_map: tuple[str, ...] = ()
    step_marker_location: str = STEP_MARKERS[0]
    allow_soft_placement: bool = False
    use_spmd_for_xla_partitioning: bool = False
    tpu_compile_options_proto: bytes = b""
    use_shardy_partitioner: bool = False
    unreadable: tuple[Problem, ...] = ()

    @classmethod
    def from_node(cls, node: Node) -> "ReplicateMetadata":
        """Read a TPUReplicateMetadata node. Never raises, whatever the attributes hold."""
        values: dict[str, Any] = {}
        unreadable = []
        if "num_replicas" not in node.attrs:
            unreadable.append(Problem("num_replicas", "error", "it is required, and is missing"))
        for name, default in _DEFAULTS.items():
            if name not in node.attrs:
                continue
            value = node.attr(name)
            if isinstance(default, bytes) and node.attrs[name].HasField("s"):
                value = node.attrs[name].s
            if expected := _wrong_kind(name, value):
                unreadable.append(Problem(name, "error", f"it must be {expected}"))
            else:
                values[name] = value
        return cls(**values, unreadable=tuple(unreadable))

    def with_assignment(self, assignment: Assignment) -> "ReplicateMetadata":
        """A copy with the counts, the topology and the coordinates of `assignment`."""
        return replace(
            self,
            num_replicas=assignment.replicas,
            num_cores_per_replica=assignment.cores_per_replica,
            topology=assignment.topology.serialize(),
            device_assignment=assignment.coordinates,
        )

    def with_precision(self, precision: str) -> "ReplicateMetadata":
        """A copy whose compile options ask the matrix unit for one of PRECISIONS."""
        if precision not in PRECISIONS:
            raise OptionError(
                f"{printable(precision)} is not a matrix precision; use {', '.join(PRECISIONS)}"
            )
        number = PRECISIONS.index(precision)
        return replace(self, tpu_compile_options_proto=bytes((8, number)) if number else b"")

    @property
    def matrix_precision(self) -> str | None:
        """One of PRECISIONS; None when the compile options cannot be read."""
        try:
            options = empty_pb2.Empty.FromString(self.tpu_compile_options_proto)
        except DecodeError:
            return None
        found: Any = unknown_fields.UnknownFieldSet(options)
        given = [field.data for field in found if field.field_number == 1]
        number = given[-1] if given else 0
        return PRECISIONS[number] if number in range(len(PRECISIONS)) else None

    def decoded_topology(self) -> Topology | None:
        """None when the attribute is empty or invalid; `problems` tells which."""
        try:
            return parse_topology(self.topology)
        except OptionError:
            return None

    def decoded_assignment(self) -> Assignment | None:
        """None when the attribute is empty or invalid; `problems` tells which."""
        topology = self.decoded_topology()
        try:
            return self._assignment(topology) if topology else None
        except OptionError:
            return None

    def problems(self, on: Topology | None = None, *, serving: bool = False) -> tuple[Problem, ...]:
        """Every fault, errors first. With `on`, also those of running on that slice.

        `serving` says that TPUPartitionedCall runs the cluster, and picks a replica's cores.
        """
        mistyped = tuple(
            Problem(name, "error", f"it must be {expected}")
            for name in _DEFAULTS
            if (expected := _wrong_kind(name, getattr(self, name)))
        )
        if mistyped:
            return self.unreadable + mistyped
        found = (*self.unreadable, *self._placement_problems(on), *self._option_problems())
        if serving and self.num_cores_per_replica > 1 and not self.device_assignment:
            found = tuple(problem for problem in found if problem.attribute != "device_assignment")
        return tuple(sorted(found, key=lambda problem: problem.severity))

    def attrs(self, *, serving: bool = False) -> dict[str, Any]:
        """Python values for `make_node`. Raises OptionError where `problems` has an error.

        Defaults are left out, so that a runtime older than an attribute never meets it.
        """
        for problem in self.problems(serving=serving):
            if problem.severity == "error":
                raise OptionError(f"TPUReplicateMetadata's {problem.attribute}: {problem.message}")
        return {
            name: getattr(self, name)
            for name, default in _DEFAULTS.items()
            if name == "num_replicas" or getattr(self, name) != default
        }

    def describe(self, *, serving: bool = False) -> dict[str, Any]:
        """All 13 attributes as JSON data, with the serialized ones decoded, and `problems`."""
        data = {name: getattr(self, name) for name in _DEFAULTS}
        data |= {name: list(data[name]) for name in _LIST_ITEMS}
        topology, assignment = self.decoded_topology(), self.decoded_assignment()
        return data | {
            "topology": topology.describe() if topology else None,
            "device_assignment": assignment.describe() if assignment else None,
            "tpu_compile_options_proto": {"matrix_unit_operand_precision": self.matrix_precision},
            "problems": [problem._asdict() for problem in self.problems(serving=serving)],
        }

    def _assignment(self, topology: Topology) -> Assignment:
        return Assignment.from_coordinates(
            topology, self.device_assignment, self.num_replicas, self.num_cores_per_replica
        )

    def _placement_problems(self, on: Topology | None) -> Iterator[Problem]:
        counts = [n for n in ("num_replicas", "num_cores_per_replica") if getattr(self, n) < 1]
        for name in counts:
            yield Problem(name, "error", f"it is {getattr(self, name)}, and must be at least 1")
        if not self.topology:
            yield from self._problems_without_topology(on)
            return
        try:
            topology = parse_topology(self.topology)
        except OptionError as error:
            yield Problem("topology", "error", str(error))
            return
        if on is not None and _outline(on) != _outline(topology):
            message = f"it describes {_outline(topology)}, but {on} is {_outline(on)}"
            yield Problem("topology", "error", message)
        if not counts:
            try:
                self._assignment(topology)
            except OptionError as error:
                yield Problem("device_assignment", "error", str(error))

    def _problems_without_topology(self, on: Topology | None) -> Iterator[Problem]:
        if self.device_assignment:
            yield Problem("device_assignment", "error", "it is set, but topology is empty")
        if self.num_cores_per_replica > 1:
            # TPUPartitionedCall fills both in, and it takes only one replica.
            if self.num_replicas == 1:
                message = "above 1 it needs a topology, unless TPUPartitionedCall supplies one"
                yield Problem("num_cores_per_replica", "warning", message)
            else:
                yield Problem("num_cores_per_replica", "error", "above 1 it needs a topology")
        if on is not None and self.num_replicas > 1 and self.num_replicas != len(on.cores):
            yield Problem(
                "num_replicas",
                "error",
                f"without a topology it must be 1 or all {len(on.cores)} devices of {on}, "
                f"not {self.num_replicas}",
            )

    def _option_problems(self) -> Iterator[Problem]:
        if not self.use_tpu:
            yield Problem("use_tpu", "warning", "false is ignored; it is not a fallback to the CPU")
        for name, explanation in DEPRECATED.items():
            if getattr(self, name):
                yield Problem(name, "warning", f"it is {explanation}")
        if (
            self.computation_shape
            and math.prod(self.computation_shape) != self.num_cores_per_replica
        ):
            message = "its product is not num_cores_per_replica, so the two TPU passes disagree"
            yield Problem("computation_shape", "warning", message)
        if self.step_marker_location not in ("", *STEP_MARKERS):
            message = f"{printable(self.step_marker_location)} is none of {', '.join(STEP_MARKERS)}"
            yield Problem("step_marker_location", "error", message)
        if self.matrix_precision is None:
            message = "it is not a serialized TPUCompileOptions with a known precision"
            yield Problem("tpu_compile_options_proto", "error", message)
        if self.use_shardy_partitioner and not self.use_spmd_for_xla_partitioning:
            message = "it has no effect without use_spmd_for_xla_partitioning"
            yield Problem("use_shardy_partitioner", "warning", message)
        for message in self._host_compute_faults():
            yield Problem("host_compute_core", "error", message)

    def _host_compute_faults(self) -> Iterator[str]:
        seen = set()
        for entry in self.host_compute_core:
            match = re.fullmatch(r"([^:]+):([0-9]{1,9})", entry)
            if match is None:
                yield f"{printable(entry)} is not of the form <outside cluster>:<core>"
                continue
            if match[1] in seen:
                yield f"{printable(match[1])} is listed twice"
            elif int(match[2]) >= self.num_cores_per_replica:
                yield f"{printable(entry)} names a core that a replica does not have"
            seen.add(match[1])


_DEFAULTS = {f.name: f.default for f in fields(ReplicateMetadata) if f.name != "unreadable"}


def _wrong_kind(name: str, value: object) -> str | None:
    """What the attribute should be, if `value` is something else."""
    if item := _LIST_ITEMS.get(name):
        fits = isinstance(value, tuple | list) and all(type(each) is item for each in value)
        return None if fits else f"a list of {'integers' if item is int else 'strings'}"
    kind = type(_DEFAULTS[name])
    return None if type(value) is kind else _KIND_NAMES[kind]


def _outline(topology: Topology) -> str:
    mesh = "x".join(map(str, topology.mesh_shape))
    return f"a {mesh} mesh with {len(topology.hosts)} x {len(topology.hosts[0])} devices"
