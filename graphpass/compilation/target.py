"""The slice to compile for, and the devices of it that a cluster takes."""

from dataclasses import replace

from graphpass.devices.assignment import Assignment, assign_devices
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.devices.slices import GENERATIONS, parse_slice
from graphpass.devices.topology import Topology
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.runtime.tpu import Target


def target_of(topology: Topology, generation: str | None) -> Target:
    """The slice in libtpu's terms. A dump needs `generation`, since it does not record its own."""
    name = generation or topology.generation
    if name is None:
        raise OptionError(
            f"{topology} does not say which chips it is made of; add --generation, "
            f"one of {', '.join(GENERATIONS)}"
        )
    if name not in GENERATIONS:
        raise OptionError(f"--generation {printable(name)} is none of {', '.join(GENERATIONS)}")
    if topology.generation not in (None, name):
        raise OptionError(f"{topology} is not made of {name} chips; leave out --generation")
    *chips, per_chip = topology.mesh_shape
    named = parse_slice(f"{name}:{'x'.join(map(str, chips))}")
    if named is None or named.generation.devices_per_chip != per_chip:
        raise OptionError(
            f"{topology} has {per_chip} devices on each chip, and graphpass compiles for {name} "
            f"with {GENERATIONS[name].devices_per_chip}; check --generation"
        )
    return Target(name, named.chips, named.host_chips)


def placement(metadata: ReplicateMetadata, topology: Topology, *, serving: bool) -> Assignment:
    """The devices that the runtime would give a cluster. Raises `OptionError` for a misfit."""
    if serving and metadata.num_replicas != 1:
        raise OptionError(
            f"it has {metadata.num_replicas} replicas, and a TPUPartitionedCall runs only one"
        )
    if serving and metadata.num_cores_per_replica > 1:
        # The call replaces the topology with the real one, and picks the cores.
        metadata = replace(metadata, topology=b"", device_assignment=())
    for problem in metadata.problems(topology):
        if problem.severity == "error":
            raise OptionError(f"its {problem.attribute} does not fit: {problem.message}")
    if recorded := metadata.decoded_assignment():
        return Assignment(topology, recorded.cores)
    if metadata.num_cores_per_replica == 1:
        cores = topology.cores[: metadata.num_replicas]
        return Assignment(topology, tuple((core,) for core in cores))
    if not serving:
        raise OptionError("it has several cores for a replica, and no topology")
    return assign_devices(topology, 1, metadata.num_cores_per_replica)
