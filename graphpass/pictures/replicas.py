"""Where a model's replicas run: the TPU mesh, or a row of host devices."""

from collections.abc import Iterator

from graphpass.devices.assignment import Assignment
from graphpass.devices.clusters import tpu_clusters
from graphpass.devices.hosts import replica_calls
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.ir import MetaGraph
from graphpass.pictures.markup import Markup, tag, together
from graphpass.pictures.scene import replica_of
from graphpass.wording import counted

_MOST_CHIPS = 1024


def replicas_html(meta: MetaGraph) -> Markup:
    """Nothing for a model without replicas. Clusters with one placement share one picture."""
    pictures = dict.fromkeys(_pictures(meta))
    return together([tag("h2", "Replicas"), *pictures]) if pictures else Markup()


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
            tag("div", tag("b", f"replica {number}"), tag("small", device), class_="chip used")
            for number, device in sorted(devices)
        )
        yield tag("div", *cells, class_="mesh", style="grid-template-columns:1fr 1fr")


def _mesh(assignment: Assignment) -> Markup:
    width, height, layers = assignment.topology.mesh_shape[:3]
    held: dict[tuple[int, int, int], list[int]] = {}
    for replica, cores in enumerate(assignment.cores):
        for core in cores:
            held.setdefault((core.x, core.y, core.z), []).append(replica)
    size = f"{width} x {height}" + (f" x {layers}" if layers > 1 else "")
    parts = [tag("p", f"{counted(assignment.replicas, 'replica')} on a TPU mesh of {size} chips.")]
    for z in range(layers if width * height * layers <= _MOST_CHIPS else 0):
        cells = []
        for x, y in ((x, y) for y in range(height) for x in range(width)):
            numbers = ", ".join(map(str, dict.fromkeys(held.get((x, y, z), ()))))
            text = (f"replica {numbers}" if width <= 2 else numbers) if numbers else "idle"
            place = tag("small", f"{x},{y},{z}")
            cells.append(
                tag("div", tag("b", text), place, class_="chip used" if numbers else "chip")
            )
        parts.append(
            tag("div", *cells, class_="mesh", style=f"grid-template-columns:repeat({width},1fr)")
        )
    return together(parts)
