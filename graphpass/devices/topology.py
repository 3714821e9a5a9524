"""The cores of a TPU slice: where each sits in the mesh, and which host drives it."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from graphpass.devices.files import read_message
from graphpass.devices.slices import Slice, parse_slice
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.schema.messages import Message, message_class

TopologyProto = message_class("tensorflow.tpu.TopologyProto")

# Several times the largest pod; it bounds the work that a corrupt mesh can cause.
MAX_CORES = 2**16


class Core(NamedTuple):
    """One TPU device: a chip's place in the mesh, and the core on that chip."""

    x: int
    y: int
    z: int
    core: int

    def __str__(self) -> str:
        return f"({self.x},{self.y},{self.z},{self.core})"

    def hops_to(self, other: "Core") -> int:
        """Links between the two chips, not counting on any that wrap around the mesh."""
        return abs(self.x - other.x) + abs(self.y - other.y) + abs(self.z - other.z)


def cores_from(flat: Sequence[int]) -> tuple[Core, ...]:
    """Cores from x, y, z, core, x, y, ...; the length must be a multiple of four."""
    return tuple(Core(*flat[start : start + 4]) for start in range(0, len(flat), 4))


@dataclass(frozen=True)
class Topology:
    """A valid TopologyProto. `hosts[task][n]` is the core behind `/task:task/device:TPU:n`.

    `name` and `generation` say where it came from and take no part in equality; a dump does
    not record its generation. Raises OptionError for a mesh or a core that cannot be.
    """

    mesh_shape: tuple[int, ...]
    hosts: tuple[tuple[Core, ...], ...]
    hardware_feature: bytes | None = None
    name: str = field(default="", compare=False)
    generation: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        _check_mesh(self.mesh_shape)
        if len({len(host) for host in self.hosts}) != 1 or not self.hosts[0]:
            raise OptionError("the topology needs hosts, each with the same number of devices")
        for core, count in Counter(self.cores).items():
            if not all(0 <= at < size for at, size in zip(core, self.mesh_shape, strict=True)):
                raise OptionError(f"device {core} lies outside the mesh {list(self.mesh_shape)}")
            if count > 1:
                raise OptionError(f"device {core} is listed {count} times")

    def __str__(self) -> str:
        return printable(self.name) or f"the {'x'.join(map(str, self.mesh_shape))} mesh"

    def __contains__(self, core: object) -> bool:
        return core in self._host_of

    @cached_property
    def cores(self) -> tuple[Core, ...]:
        """Every device, host by host."""
        return tuple(core for host in self.hosts for core in host)

    @cached_property
    def _host_of(self) -> dict[Core, int]:
        return {core: task for task, host in enumerate(self.hosts) for core in host}

    def host_of(self, core: Core) -> int:
        return self._host_of[core]

    def device_id(self, core: Core) -> int:
        """XLA's number for a core, which is not its index in `cores`."""
        # The formula of TensorFlow's tpu_rewrite_device_util.cc.
        width, height, _, per_chip = self.mesh_shape
        return (core.x + width * (core.y + height * core.z)) * per_chip + core.core

    def core_with_id(self, device_id: int) -> Core | None:
        """The inverse of `device_id`; None where the topology has no such device."""
        width, height, _, per_chip = self.mesh_shape
        chip, on_chip = divmod(device_id, per_chip)
        core = Core(chip % width, chip // width % height, chip // (width * height), on_chip)
        return core if core in self else None

    def serialize(self) -> bytes:
        """The TopologyProto, as the `topology` attribute holds it."""
        proto = TopologyProto(
            mesh_shape=self.mesh_shape,
            num_tasks=len(self.hosts),
            num_tpu_devices_per_task=len(self.hosts[0]),
            device_coordinates=[at for core in self.cores for at in core],
        )
        if self.hardware_feature is not None:
            proto.tpu_hardware_feature.SetInParent()
            proto.tpu_hardware_feature.MergeFromString(self.hardware_feature)
        return bytes(proto.SerializeToString(deterministic=True))

    def describe(self) -> dict[str, Any]:
        return {
            "mesh_shape": list(self.mesh_shape),
            "hosts": len(self.hosts),
            "devices_per_host": len(self.hosts[0]),
        }


def load_topology(source: str | os.PathLike[str] | Topology) -> Topology:
    """The topology of a slice name such as `v5e-8`, or of a file with a TopologyProto.

    A string shaped like a slice name is one, even if such a file exists: write `./v5e-8`.
    """
    if isinstance(source, Topology):
        return source
    if isinstance(source, str) and (named := parse_slice(source)):
        return _of_slice(named)
    path = Path(source)
    if not os.path.lexists(path):
        raise OptionError(
            f"the topology {printable(source)!r} is neither a slice name nor a file; pass a name "
            "such as v5e-8, v4-16 or v3-8, or a file with a dumped TopologyProto"
        )
    proto = read_message(path, TopologyProto)
    try:
        return _of_proto(proto, str(path))
    except OptionError as error:
        raise OptionError(
            f"{printable(path)} is not a valid topology: {error}; dump it again"
        ) from error


def parse_topology(serialized: bytes, *, count_devices: bool = False) -> Topology:
    """The topology in a `topology` attribute. Raises OptionError with the cause.

    With `count_devices`, counts that are left out follow from the coordinates, on one host.
    """
    try:
        proto = TopologyProto.FromString(serialized)
    except DecodeError as error:
        raise OptionError("it is not a serialized TopologyProto") from error
    if count_devices:
        devices = len(proto.device_coordinates) // 4
        per_task = proto.num_tpu_devices_per_task or devices // (proto.num_tasks or 1)
        proto.num_tasks = proto.num_tasks or devices // (per_task or 1)
        proto.num_tpu_devices_per_task = per_task
    return _of_proto(proto, "")


def _check_mesh(mesh: Sequence[int]) -> None:
    if len(mesh) != 4 or min(mesh) < 1:
        raise OptionError(
            f"mesh_shape is {list(mesh[:8])}, not four positive sizes (x, y, z, cores per chip)"
        )
    if math.prod(mesh) > MAX_CORES:
        raise OptionError(f"mesh_shape {list(mesh)} has more cores than any TPU pod")


def _of_proto(proto: Message, name: str) -> Topology:
    _check_mesh(proto.mesh_shape)
    tasks, per_task = proto.num_tasks, proto.num_tpu_devices_per_task
    if tasks < 1 or per_task < 1:
        raise OptionError(f"it has {tasks} tasks of {per_task} devices, and needs at least one")
    if len(proto.device_coordinates) != tasks * per_task * 4:
        raise OptionError(
            f"{tasks} tasks of {per_task} devices need {tasks * per_task * 4} numbers in "
            f"device_coordinates, not {len(proto.device_coordinates)}"
        )
    cores = cores_from(proto.device_coordinates)
    has_feature = proto.HasField("tpu_hardware_feature")
    return Topology(
        tuple(proto.mesh_shape),
        tuple(cores[start : start + per_task] for start in range(0, len(cores), per_task)),
        proto.tpu_hardware_feature.SerializeToString() if has_feature else None,
        name,
    )


def _of_slice(named: Slice) -> Topology:
    mesh = (*named.chips, named.generation.devices_per_chip)
    width, height, depth = named.host_chips
    hosts: dict[tuple[int, int, int], list[Core]] = {}
    for z, y, x, core in itertools.product(*(range(mesh[axis]) for axis in (2, 1, 0, 3))):
        hosts.setdefault((x // width, y // height, z // depth), []).append(Core(x, y, z, core))
    return Topology(
        mesh, tuple(map(tuple, hosts.values())), None, named.name, named.generation.name
    )
