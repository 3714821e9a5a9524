"""Where a model's replicas run: the TPU mesh, or a row of host devices."""

from collections.abc import Iterator

from graphpass.devices.assignment import Assignment
from graphpass.devices.clusters import tpu_clusters
from graphpass.devices.hosts import replica_calls
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.devices.topology import Core, Topology
from graphpass.ir import MetaGraph, Node
from graphpass.messages.wording import counted
from graphpass.pictures.markup import Markup, tag, together
from graphpass.pictures.scene import replica_of

_MOST_CHIPS = 1024


def replicas_html(meta: MetaGraph) -> Markup:
    """Nothing for a model without replicas. Clusters with one placement share one picture."""
    pictures = dict.fromkeys(_pictures(meta))
    panel = tag("details", tag("summary", "Replicas"), *pictures, class_="replicas", open="")
    return panel if pictures else Markup()


def _pictures(meta: MetaGraph) -> Iterator[Markup]:
    for cluster in tpu_clusters(meta):
        if cluster.metadata is not None:
            if assignment := ReplicateMetadata.from_node(cluster.metadata).decoded_assignment():
                yield _mesh(assignment)
            elif cluster.replicas > 1:
                yield tag("p", f"{cluster.replicas} TPU replicas, placed by the runtime.")
    devices = {(replica_of(call) or 0, call.device): None for call in replica_calls(meta)}
    if devices:
        cells = (
            tag("div", tag("b", f"replica {number}"), tag("small", device), class_="core used")
            for number, device in sorted(devices)
        )
        yield tag("div", *cells, class_="hosts")


def placement_attrs(node: Node) -> dict[str, str]:
    """A TPUReplicateMetadata's topology and device assignment in words, where they are valid."""
    if node.op != "TPUReplicateMetadata":
        return {}
    metadata, found = ReplicateMetadata.from_node(node), {}
    if topology := metadata.decoded_topology():
        hosts = f"{counted(len(topology.cores), 'core')} on {counted(len(topology.hosts), 'host')}"
        found["topology"] = f"{_chips(topology)}, {hosts}"
    if assignment := metadata.decoded_assignment():
        rows = (f"replica {n}: {' '.join(map(str, own))}" for n, own in enumerate(assignment.cores))
        found["device_assignment"] = "\n".join(["cores as (x,y,z,core)", *rows])
    return found


def _chips(topology: Topology) -> str:
    width, height, layers = topology.mesh_shape[:3]
    return f"{width} x {height}{f' x {layers}' if layers > 1 else ''} chips"


def _mesh(assignment: Assignment) -> Markup:
    """A table for each plane in use, with a cell for each chip and in it one for each core."""
    width, height, layers, per_chip = assignment.topology.mesh_shape
    split = assignment.cores_per_replica > 1
    held = {
        core: f"{replica}.{logical}" if split else str(replica)
        for replica, cores in enumerate(assignment.cores)
        for logical, core in enumerate(cores)
    }

    def core(at: Core) -> Markup:
        state = "core used" if at in held else "core"
        return tag("span", held.get(at, "idle" if width <= 2 else "·"), class_=state, title=str(at))

    def row(y: int, z: int) -> Markup:
        chips = (
            tag("td", tag("div", *(core(Core(x, y, z, n)) for n in range(per_chip))))
            for x in range(width)
        )
        return tag("tr", tag("th", f"y={y}", scope="row"), *chips)

    parts = [
        tag(
            "p",
            f"{counted(assignment.replicas, 'replica')} on {_chips(assignment.topology)} of "
            f"{counted(per_chip, 'core')}. Each core shows its replica",
            ", and which of that one's cores it is." if split else ".",
        )
    ]
    planes = sorted({at.z for at in held})
    for z in planes if width * height * len(planes) <= _MOST_CHIPS else ():
        columns = (tag("th", f"x={x}", scope="col") for x in range(width))
        head = tag("tr", tag("th", f"z={z}" if layers > 1 else ""), *columns)
        parts.append(tag("table", head, *(row(y, z) for y in range(height)), class_="mesh"))
    return together(parts)
