"""The view that `--focus` and `--depth` ask for."""

from collections.abc import Iterator

from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable
from graphpass.pictures.tree import Group, Part
from graphpass.pictures.views import MOST_BOXES, View, Viewer

_HOPS = 2


def first_view(viewer: Viewer, focus: str | None, depth: int | None) -> View:
    """`focus` names a function, a cluster, a scope or a node: in full, or by how it ends."""
    if depth is not None and depth < 1:
        raise OptionError(f"--depth takes a number from 1 up, not {depth}")
    main = viewer.overview()
    if focus is None:
        return viewer.of_group(main, viewer.tree(main).root, depth)
    sheets = viewer.scene.sheets
    order = sorted(range(len(sheets)), key=lambda n: (n != main, not sheets[n].cluster))
    wanted = focus.strip("/")
    for number in order:
        if wanted and wanted in (sheets[number].name, sheets[number].alias):
            return viewer.of_group(number, viewer.tree(number).root, depth)
    for number in order:
        for whole in (True, False):
            for name, part in _named(viewer, number):
                if name == wanted or (not whole and name.endswith(f"/{wanted}")):
                    if isinstance(part, Group):
                        return viewer.of_group(number, part, depth)
                    return _around(viewer, number, part, depth or _HOPS)
    names = (name for number in order for name in (sheets[number].name, *sheets[number].items))
    alike = list(dict.fromkeys(name for name in names if wanted.lower() in name.lower()))
    step = f"similar are {listed(alike, 4)}" if alike else "the HTML page has a search box"
    raise OptionError(
        f"--focus {printable(focus)} names no function, cluster, scope or node; {step}"
    )


def _named(viewer: Viewer, sheet: int) -> Iterator[tuple[str, Part]]:
    """Groups, then nodes, then the scopes that were dissolved because they have one child."""
    groups = [viewer.tree(sheet).root]
    for group in groups:
        groups += (child for child in group.children if isinstance(child, Group))
        if group.kind in ("scope", "frame", "family"):
            yield group.scope if group.kind == "scope" else group.label.rstrip("*"), group
    members = [(viewer.scene.items[i].node.name, i) for i in viewer.scene.sheets[sheet].members()]
    yield from members
    parts: list[tuple[str, Part]] = [(g.scope, g) for g in groups if g.kind == "scope"]
    for name, part in [*parts, *members]:
        while name := name.rpartition("/")[0]:
            yield name, part


def _around(viewer: Viewer, sheet: int, item: int, hops: int) -> View:
    tree, items = viewer.tree(sheet), viewer.scene.items
    shown = dict.fromkeys([item, tree.host.get(item, item)])
    edge = list(shown)
    for _ in range(min(hops, MOST_BOXES)):
        near = (
            n for at in edge for n in (*(link.source for link in items[at].links), *tree.users[at])
        )
        fresh = dict.fromkeys(n for n in near if n not in shown and n not in tree.host)
        edge = list(fresh)[: MOST_BOXES - len(shown)]
        shown.update(dict.fromkeys(edge))
    parts = sorted((at for at in shown if at not in tree.host), key=tree.rank.__getitem__)
    return viewer.of_parts(sheet, f"around {items[item].node.name}", parts)
