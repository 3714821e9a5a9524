"""A device assignment as a map of the mesh."""

from collections.abc import Iterator

from graphpass.devices.result import DeviceAssignment
from graphpass.messages.wording import counted
from graphpass.render.text import joined


def assignment_text(a: DeviceAssignment) -> str:
    """A summary, then one grid of chips for each plane that is in use."""
    *chips, per_chip = a.mesh_shape
    grid = "x".join(map(str, chips if chips[2] > 1 else chips[:2]))
    order = ", in a ring" if a.ring else ", in a line whose ends do not meet"
    each = "replica.core" if a.cores_per_replica > 1 else "replica"
    lines = [
        f"{a.topology}: {grid} chips, {counted(a.devices, 'device')} on {counted(a.hosts, 'host')}",
        f"{counted(a.replicas, 'replica')} of {counted(a.cores_per_replica, 'core')}"
        + (order if a.replicas > 2 else ""),
        *_planes(a),
        "",
        f"each {'[chip] shows its cores as' if per_chip > 1 else '[chip] shows its'} {each}"
        + ("; . is unused" if a.replicas * a.cores_per_replica < a.devices else ""),
    ]
    return joined([*lines, f"wrote {a.output}"] if a.output else lines)


def _planes(a: DeviceAssignment) -> Iterator[str]:
    width, height, depth, per_chip = a.mesh_shape
    labels = {
        at: f"{replica}.{logical}" if a.cores_per_replica > 1 else str(replica)
        for replica, cores in enumerate(a.coordinates)
        for logical, at in enumerate(cores)
    }
    room = max(map(len, labels.values()))

    def chip(x: int, y: int, z: int) -> str:
        cores = (labels.get((x, y, z, core), ".").rjust(room) for core in range(per_chip))
        return f"[{' '.join(cores)}]"

    column = max(len(chip(0, 0, 0)), len(f"x={width - 1}"))
    margin = len(f"y={height - 1}") + 1
    used = sorted({at[2] for at in labels})
    for z in used:
        yield ""
        corner = f"z={z}" if depth > 1 else ""
        yield " ".join([corner.ljust(margin), *(f"x={x}".center(column) for x in range(width))])
        for y in range(height):
            cells = (chip(x, y, z).center(column) for x in range(width))
            yield " ".join([f"y={y}".ljust(margin), *cells])
    if len(used) < depth:
        yield f"({counted(depth - len(used), 'unused plane')} not shown)"
