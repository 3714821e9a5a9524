"""What `assign` returns. The field names are public: they are the JSON report's."""

from dataclasses import dataclass
from pathlib import Path

from graphpass.messages.display import Displayed


@dataclass(frozen=True)
class DeviceAssignment(Displayed):
    """Where each replica runs. `coordinates` and `device_ids` are by replica, then logical core.

    A coordinate is (x, y, z, core), within `mesh_shape`. `ring` says whether each replica
    neighbours the next, and the last the first.
    """

    topology: str
    mesh_shape: tuple[int, ...]
    hosts: int
    devices: int
    replicas: int
    cores_per_replica: int
    ring: bool
    coordinates: tuple[tuple[tuple[int, ...], ...], ...]
    device_ids: tuple[tuple[int, ...], ...]
    output: Path | None
