"""Which cores run which replica: choosing them, and the two forms that record the choice."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from graphpass.devices.files import read_message
from graphpass.devices.rings import ring, snake
from graphpass.devices.slices import Grid
from graphpass.devices.topology import Core, Topology, cores_from
from graphpass.io.staging import write_whole
from graphpass.messages.errors import OptionError, OutputError
from graphpass.messages.wording import printable
from graphpass.schema.messages import Message, message_class

DeviceAssignmentProto = message_class("xla.DeviceAssignmentProto")

_Layout: TypeAlias = tuple[tuple[Core, ...], ...]


@dataclass(frozen=True)
class Assignment:
    """`cores[replica][logical core]`, each a device of `topology` and used once.

    Raises OptionError otherwise.
    """

    topology: Topology
    cores: tuple[tuple[Core, ...], ...]

    def __post_init__(self) -> None:
        if len({len(cores) for cores in self.cores}) != 1 or not self.cores[0]:
            raise OptionError("an assignment needs replicas, each with the same number of cores")
        owners: dict[Core, int] = {}
        for replica, cores in enumerate(self.cores):
            for core in cores:
                if core not in self.topology:
                    raise OptionError(f"replica {replica} uses {core}, which {self.topology} lacks")
                if core in owners:
                    raise OptionError(
                        f"device {self.topology.device_id(core)} at {core} is used twice, by "
                        f"replica {owners[core]} and by replica {replica}"
                    )
                owners[core] = replica

    @property
    def replicas(self) -> int:
        return len(self.cores)

    @property
    def cores_per_replica(self) -> int:
        return len(self.cores[0])

    @property
    def coordinates(self) -> tuple[int, ...]:
        """The `device_assignment` attribute: flat, as [replica][logical core][x, y, z, core]."""
        return tuple(at for cores in self.cores for core in cores for at in core)

    @property
    def device_ids(self) -> tuple[tuple[int, ...], ...]:
        """XLA's device numbers, as [replica][logical core]."""
        return tuple(tuple(map(self.topology.device_id, cores)) for cores in self.cores)

    @property
    def is_ring(self) -> bool:
        """Whether each replica neighbours the next, and the last the first."""
        return _is_ring(self.cores)

    @classmethod
    def from_coordinates(
        cls, topology: Topology, flat: Sequence[int], replicas: int, cores_per_replica: int = 1
    ) -> "Assignment":
        """The inverse of `coordinates`."""
        _check_counts(topology, replicas, cores_per_replica)
        if len(flat) != replicas * cores_per_replica * 4:
            raise OptionError(
                f"{_demand(replicas, cores_per_replica)} need "
                f"{replicas * cores_per_replica * 4} coordinates, not {len(flat)}"
            )
        return cls(topology, _runs(cores_from(flat), cores_per_replica))

    @classmethod
    def from_proto(cls, topology: Topology, proto: Message) -> "Assignment":
        """The inverse of `to_proto`."""
        _check_counts(topology, proto.replica_count, proto.computation_count)
        columns = [column.replica_device_ids for column in proto.computation_devices]
        if len(columns) != proto.computation_count:
            raise OptionError(
                f"computation_count is {proto.computation_count}, but there are "
                f"{len(columns)} computation_devices"
            )
        for column in columns:
            if len(column) != proto.replica_count:
                raise OptionError(
                    f"replica_count is {proto.replica_count}, but a computation lists "
                    f"{len(column)} devices"
                )
        rows = zip(*columns, strict=True)
        return cls(topology, tuple(tuple(_core(topology, id_) for id_ in row) for row in rows))

    def to_proto(self) -> Message:
        """The xla.DeviceAssignmentProto, which lists devices by logical core, then by replica."""
        proto = DeviceAssignmentProto(
            replica_count=self.replicas, computation_count=self.cores_per_replica
        )
        for column in zip(*self.device_ids, strict=True):
            proto.computation_devices.add(replica_device_ids=column)
        return proto

    def serialize(self) -> bytes:
        return bytes(self.to_proto().SerializeToString(deterministic=True))

    def describe(self) -> dict[str, Any]:
        return {
            "coordinates": [[list(core) for core in cores] for cores in self.cores],
            "device_ids": [list(ids) for ids in self.device_ids],
            "ring": self.is_ring,
        }


def load_assignment(path: str | os.PathLike[str], topology: Topology) -> Assignment:
    """The assignment in a file with an xla.DeviceAssignmentProto, binary or text."""
    proto = read_message(Path(path), DeviceAssignmentProto)
    try:
        return Assignment.from_proto(topology, proto)
    except OptionError as error:
        raise OptionError(
            f"the device assignment in {printable(path)} does not fit: {error}; "
            "`graphpass assign` writes one that does"
        ) from error


def save_assignment(assignment: Assignment, path: Path, *, force: bool = False) -> None:
    """Write the proto, as text for `.pbtxt`. Without `force`, only an assignment is replaced."""
    from google.protobuf import text_format

    content = assignment.serialize()
    if path.suffix == ".pbtxt":
        content = text_format.MessageToString(assignment.to_proto()).encode()
    try:
        if path.is_file() and path.stat().st_size:
            source = Path(assignment.topology.name)
            if (
                assignment.topology.generation is None
                and source.is_file()
                and path.samefile(source)
            ):
                raise OutputError(f"{printable(path)} is the topology; choose another output path")
            if not force and not _holds_assignment(path):
                raise OutputError(
                    f"{printable(path)} exists and is not a device assignment; "
                    "pass --force to replace it"
                )
        write_whole(path, content)
    except OSError as error:
        raise OutputError(
            f"{printable(path)} cannot be written: {error.strerror}; choose another output path"
        ) from error


def assign_devices(topology: Topology, replicas: int, cores_per_replica: int = 1) -> Assignment:
    """Give each replica adjacent cores, and order replicas as a ring where the mesh allows.

    A ring comes first, then the most compact shape for a replica.
    """
    try:
        _check_counts(topology, replicas, cores_per_replica)
    except OptionError as error:
        raise OptionError(f"{error}; change the counts or the topology") from error
    usable = [
        layout
        for layout in _layouts(topology, replicas, cores_per_replica)
        if all(core in topology for cores in layout for core in cores)
        and all(a.hops_to(b) <= 1 for cores in layout for a, b in itertools.pairwise(cores))
    ]
    if not usable:
        raise OptionError(
            f"{topology} has gaps, and no way was found to give "
            f"{_demand(replicas, cores_per_replica)} adjacent devices; write an assignment by hand"
        )
    return Assignment(topology, next(filter(_is_ring, usable), usable[0]))


def _holds_assignment(path: Path) -> bool:
    try:
        proto = read_message(path, DeviceAssignmentProto)
    except OptionError:
        return False
    return bool(proto.replica_count and proto.computation_devices)


def _demand(replicas: int, cores_per_replica: int) -> str:
    return f"{replicas} replicas" + (f" of {cores_per_replica} cores" * (cores_per_replica != 1))


def _check_counts(topology: Topology, replicas: int, cores_per_replica: int) -> None:
    for what, count in (("replicas", replicas), ("cores per replica", cores_per_replica)):
        if not isinstance(count, int) or count < 1:
            raise OptionError(f"the number of {what} is {count!r}, and must be at least 1")
    if replicas * cores_per_replica > len(topology.cores):
        fused = topology.generation in ("v4", "v5p")
        raise OptionError(
            f"{_demand(replicas, cores_per_replica)} need {replicas * cores_per_replica} devices, "
            f"but {topology} has {len(topology.cores)}"
            + (" (each chip's two cores act as one device)" if fused else "")
        )


def _core(topology: Topology, device_id: int) -> Core:
    core = topology.core_with_id(device_id)
    if core is None:
        raise OptionError(f"{topology} has no device with id {device_id}")
    return core


def _is_ring(layout: _Layout) -> bool:
    return all(
        any(a.hops_to(b) <= 1 for a in here for b in there)
        for here, there in itertools.pairwise((*layout, layout[0]))
    )


def _runs(cores: Sequence[Core], length: int) -> _Layout:
    return tuple(tuple(cores[start : start + length]) for start in range(0, len(cores), length))


def _layouts(topology: Topology, replicas: int, size: int) -> Iterator[_Layout]:
    """Candidates, best first: a box of whole chips for each replica, then pieces of one walk."""
    width, height, depth, per_chip = topology.mesh_shape
    grid = (width, height, depth)
    for box in _boxes(grid, size // per_chip) if size % per_chip == 0 else ():
        tiles = (width // box[0], height // box[1], depth // box[2])
        if math.prod(tiles) >= replicas:
            inside = ring(box, math.prod(box))
            yield tuple(
                tuple(
                    Core(i * box[0] + x, j * box[1] + y, k * box[2] + z, core)
                    for x, y, z in inside
                    for core in range(per_chip)
                )
                for i, j, k in ring(tiles, replicas)
            )
    total = replicas * size
    fewest = -(-total // per_chip)
    # An odd number of chips cannot close a ring; spreading over one more can.
    for chips in range(fewest, min(fewest + 1, total, math.prod(grid)) + 1):
        cells = ring(grid, chips)
        walk = [
            Core(*cell, core)
            for index, cell in enumerate(cells)
            for core in range(per_chip)
            if core * chips + index < total
        ]
        yield _runs(walk, size)
    # A dumped topology may lack some of its mesh's devices.
    every = (Core(*cell, core) for cell in snake(grid) for core in range(per_chip))
    yield _runs([core for core in every if core in topology][:total], size)


def _boxes(grid: Grid, chips: int) -> list[Grid]:
    """The boxes of `chips` chips that fit the grid, most compact first."""
    boxes = (
        (x, y, chips // (x * y))
        for x in range(1, min(grid[0], chips) + 1)
        for y in range(1, min(grid[1], chips) + 1)
        if chips % (x * y) == 0 and chips // (x * y) <= grid[2]
    )
    return sorted(boxes, key=lambda box: (sum(box), box[2], box[1]))
