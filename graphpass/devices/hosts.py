"""CPUs, GPUs and the workers that they belong to."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from graphpass.ir import MetaGraph, Node
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable

# Marks the call that runs one replica on a host device, with that replica's number.
REPLICA_ATTR = "_graphpass_replica"

_DEVICE = re.compile(
    r"(?:/job:(?P<job>[a-z]\w*))?(?:/replica:(?P<replica>\d{1,9}))?(?:/task:(?P<task>\d{1,9}))?"
    r"(?:/(?:device:)?(?P<kind>[a-z_]+):(?P<index>\d{1,9}))?",
    re.IGNORECASE | re.ASCII,
)


class HostDevice(NamedTuple):
    """A parsed device name. Tuples sort in the order that collectives rank devices in."""

    job: str
    replica: int
    task: int
    kind: str
    number: int

    def __str__(self) -> str:
        worker = f"/job:{self.job}/replica:{self.replica}/task:{self.task}" if self.job else ""
        return f"{worker}/device:{self.kind}:{self.number}"


def parse_device(text: str, kind: str = "CPU") -> HostDevice | None:
    """The device in any of TensorFlow's spellings; a task alone means its first of `kind`."""
    match = _DEVICE.fullmatch("/" + text.strip().lstrip("/"))
    if match is None or (match["task"] and not match["job"]):
        return None
    numbers = {key: int(match[key] or 0) for key in ("replica", "task", "index")}
    found = (match["kind"] or kind).upper()
    return HostDevice(
        match["job"] or "", numbers["replica"], numbers["task"], found, numbers["index"]
    )


def task_of(device: str) -> str:
    return device.rpartition("/")[0]


def replica_devices(kind: str, replicas: int | None, given: Sequence[str]) -> tuple[str, ...]:
    """A full name for each replica's device, sorted. Raises `OptionError`."""
    if not given:
        if replicas is None:
            raise OptionError(f"--target {kind.lower()} needs --replicas N or --devices")
        return tuple(f"/device:{kind}:{index}" for index in range(replicas))
    devices = []
    for text in given:
        device = parse_device(text, kind)
        if device is None or device.kind != kind:
            raise OptionError(
                f"--devices names {printable(text)}, which is no {kind}; write it like "
                f"{kind}:1 or /job:worker/task:1/device:{kind}:0"
            )
        if device in devices:
            raise OptionError(f"--devices names {device} twice; each replica needs its own")
        devices.append(device)
    if replicas not in (None, len(devices)):
        raise OptionError(f"--devices names {len(devices)} devices for {replicas} replicas")
    if len({bool(device.job) for device in devices}) > 1:
        raise OptionError("--devices names a job for only some devices; name it for all or none")
    return tuple(map(str, sorted(devices)))


def replica_calls(meta: MetaGraph) -> list[Node]:
    """The calls that run a replica on a host device."""
    return [n for n in meta.nodes() if REPLICA_ATTR in n.attrs]
