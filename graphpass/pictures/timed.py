"""The picture of a profile: the graph with each part's share of the measured time."""

from collections.abc import Mapping

from graphpass.ir import MetaGraph, Signature
from graphpass.measuring.result import Profile
from graphpass.pictures.focus import first_view
from graphpass.pictures.markup import section, table, tag
from graphpass.pictures.picture import Picture
from graphpass.pictures.scene import Scene, add_metagraph, mark_work
from graphpass.pictures.views import Viewer
from graphpass.render.measuring import LAYER_HEADINGS, layer_cells, profile_lead
from graphpass.render.text import in_seconds


def profile_picture(
    profile: Profile, meta: MetaGraph, signature: Signature, times: Mapping[tuple[str, str], int]
) -> Picture:
    """`times` are in nanoseconds, by function and node."""
    add_metagraph(scene := Scene(is_timed=True), meta, chosen=[signature])
    mark_work(scene, times)
    for item in (item for item in scene.items if item.work):
        item.notes += (f"It takes {in_seconds(item.work / 1e9)} of a request.",)
    viewer, (headline, *rest) = Viewer(scene), profile_lead(profile)
    rows = [*map(layer_cells, profile.layers)]
    layers = section(
        "Layers", *(tag("p", line) for line in rest), table(LAYER_HEADINGS, rows, 2000)
    )
    return Picture(profile.model, headline, viewer, first_view(viewer, None, None), below=[layers])
