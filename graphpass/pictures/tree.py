"""Fold a sheet into a tree of groups, none of which has more children than one view can show."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from graphpass.ir.walks import post_order
from graphpass.pictures.scene import NOT_SERVING, UNUSED, Link, Scene

MOST_CHILDREN = 24
_WORD = re.compile(r"[^_.\-]+")
_MOST_WORDS = 4
# So many inputs, or outputs, are drawn outside their scopes.
_MOST_ENDS = 8


@dataclass(eq=False)
class Group:
    """`kind` is "sheet", "frame", "scope", "family" (of names that start alike) or "run".

    `label` is the name within the parent, and `scope` the whole name where there is one.
    """

    kind: str
    label: str
    children: list["Part"] = field(default_factory=list)
    scope: str = ""
    is_loop: bool = False

    @cached_property
    def leaves(self) -> list[int]:
        """The items below that have a box of their own. Ask only once the tree is built."""
        return [leaf for child in self.children for leaf in leaves_of(child)]


Part: TypeAlias = Group | int


def leaves_of(part: Part) -> Sequence[int]:
    return (part,) if isinstance(part, int) else part.leaves


class Tree:
    """`host` gives the item that each folded item is drawn in, and `folded` is the reverse.

    `rank` orders the items, producers first, with each close to its users.
    """

    def __init__(self, scene: Scene, sheet: int) -> None:
        self.scene, self.sheet = scene, sheet
        members = scene.sheets[sheet].members()
        self.rank = {item: rank for rank, item in enumerate(_producers_first(scene, members))}
        self.uses: dict[int, list[tuple[int, Link]]] = {item: [] for item in members}
        for item in self.rank:
            for link in scene.items[item].links:
                self.uses[link.source].append((item, link))
        self.users = {item: [user for user, _ in uses] for item, uses in self.uses.items()}
        self.host: dict[int, int] = {}
        self.folded: dict[int, list[int]] = {}
        for item in reversed(self.rank):
            if (user := self._user_to_fold_into(item)) is not None:
                self.host[item] = host = self.host.get(user, user)
                self.folded.setdefault(host, []).append(item)
        self.root = Group("sheet", scene.sheets[sheet].title)
        self._fill()
        self._tidy(self.root)

    def items_of(self, part: Part) -> Iterator[int]:
        """Every item that a part stands for, folded or not."""
        for leaf in leaves_of(part):
            yield leaf
            yield from self.folded.get(leaf, ())

    def is_guest(self, index: int) -> bool:
        """Whether an item is drawn within a cluster that it is no part of."""
        frame = self.scene.items[self.host.get(index, index)].frame
        return frame in self.scene.frames and self.scene.items[index].frame != frame

    def _user_to_fold_into(self, index: int) -> int | None:
        items = self.scene.items
        item = items[index]
        if not item.fixed and (item.node.op not in ("NoOp", "TPUOrdinalSelector") or item.role):
            return None
        # A change hides only within a change of the same kind.
        quiet = item.status in ("same", "moved") or item.minor or not item.fixed
        # The box of the unused nodes holds as many as the list of changes says.
        unused = item.frame == UNUSED
        fitting = [
            user
            for user in self.users[index]
            if self.rank[user] > self.rank[index]
            and (not unused or items[user].frame == UNUSED)
            and (
                quiet
                or item.status == items[self.host.get(user, user)].status
                or (item.status == "added" and items[self.host.get(user, user)].moved)
            )
        ]

        def distance(user: int) -> tuple[bool, bool]:
            host = items[self.host.get(user, user)]
            return host.frame != item.frame, host.frame == NOT_SERVING or host.status == "removed"

        return min(fitting, key=distance, default=None)

    def _levels(self) -> dict[int, int]:
        """How many clusters lie between each item and the end of the graph."""
        items, levels = self.scene.items, dict[int, int]()
        for index in reversed(self.rank):
            frame = items[index].frame
            levels[index] = max(
                (
                    levels.get(user, 0)
                    + (
                        items[user].role == "cluster"
                        or (items[user].frame != frame and items[user].frame in self.scene.frames)
                    )
                    for user in self.users[index]
                ),
                default=0,
            )
        return levels

    def _paths(self) -> dict[int, tuple[str, ...]]:
        """The frame and scopes of each item that has a box."""
        items, levels = self.scene.items, self._levels()
        calls = {
            self.scene.sheets[cluster].name: levels[index]
            for index in self.rank
            if (cluster := items[index].cluster) is not None
        }
        paths, own = {}, self.scene.sheets[self.sheet]
        # In a cluster's own function, what comes after its body: the nodes that hand results out.
        handing: set[int] = set()
        for index in self.rank if own.cluster else ():
            for source in (
                link.source for link in items[index].links if link.source not in self.host
            ):
                body = items[source].role != "input" and items[source].path[:1] != (own.name,)
                if items[index].path[:1] == (own.name,) and (body or source in handing):
                    handing.add(index)
        for index in (index for index in self.rank if index not in self.host):
            item, scopes = items[index], items[index].path
            # All that a rewrite adds behind a cluster's call serves to join the results.
            behind = scopes and levels[index] <= calls.get(scopes[0], -1) and not item.role
            if item.role == "cluster" and scopes[:1] and scopes[0] in calls:
                scopes = scopes[:1]
            elif behind and scopes[1:2] not in (("join",), ("weights",)):
                scopes = (scopes[0], "join", *scopes[1:])
            # A scope with nodes on both sides of a cluster is two boxes, or it would form a loop.
            side = "" if item.frame or (scopes and scopes[0] in calls) else str(levels[index])
            paths[index] = (item.frame, "out" if index in handing else side, *scopes)
        return paths

    def _fill(self) -> None:
        groups: dict[tuple[str, ...], Group] = {}
        paths = self._paths()
        roles = Counter(self.scene.items[index].role for index in paths)
        scopes = {path[:end] for path in set(paths.values()) for end in range(3, len(path) + 1)}
        for index, path in paths.items():
            item = self.scene.items[index]
            # TensorFlow names the last node of a scope after the scope.
            own = (*path, item.node.name.rpartition("/")[2])
            if own in scopes and own[2:] not in self.scene.sheets[self.sheet].loops:
                path = own
            if item.role in ("input", "output") and roles[item.role] <= _MOST_ENDS:
                path = path[:2]
            group = self.root
            for end in range(2 if item.frame else 3, len(path) + 1):
                if path[:end] not in groups:
                    kind, label = ("scope", path[end - 1]) if end > 2 else ("frame", item.frame)
                    is_loop = path[2:end] in self.scene.sheets[self.sheet].loops
                    groups[path[:end]] = Group(kind, label, [], "/".join(path[2:end]), is_loop)
                    group.children.append(groups[path[:end]])
                group = groups[path[:end]]
            group.children.append(index)

    def _tidy(self, group: Group) -> Part:
        """Dissolve scopes with one child, and split those with too many. Scopes nest 16 deep."""
        group.children = [c if isinstance(c, int) else self._tidy(c) for c in group.children]
        if group.kind == "scope" and len(group.children) == 1 and not group.is_loop:
            if isinstance(only := group.children[0], Group):
                only.label = f"{group.label}/{only.label}"
            return only
        group.children.sort(key=self.last_rank)
        group.children = self.limited(self._families(group.children, group.scope, 1))
        return group

    def last_rank(self, part: Part) -> int:
        return max(self.rank[leaf] for leaf in leaves_of(part))

    def label(self, part: Part, scope: str) -> str:
        """The name of a part, as seen from within `scope`."""
        if isinstance(part, int):
            name = self.scene.items[part].node.name
        else:
            name = part.scope if part.kind == "scope" else part.label
        return name.removeprefix(f"{scope}/") if scope else name

    def _families(self, parts: list[Part], scope: str, words: int) -> list[Part]:
        """Group `conv2_block1_conv` with `conv2_block2_conv`, where such names lie together."""
        if len(parts) <= MOST_CHILDREN or words > _MOST_WORDS:
            return parts
        families: dict[object, list[int]] = {}
        for at, part in enumerate(parts):
            label = self.label(part, scope)
            found = list(_WORD.finditer(label))
            plain = isinstance(part, int) or part.kind == "scope"
            has_role = isinstance(part, int) and self.scene.items[part].role
            stem = (
                label[: found[words - 1].end()]
                if plain and not has_role and len(found) > words
                else at
            )
            families.setdefault(stem, []).append(at)
        if len(families) == 1:
            return self._families(parts, scope, words + 1)
        grouped: list[Part] = []
        done = 0
        for key, places in families.items():
            start, end = places[0], places[-1] + 1
            # A family takes in the strangers among its members, such as residual additions.
            if start >= done and len(places) >= 3 and end - start <= 2 * len(places):
                children = self.limited(self._families(parts[start:end], scope, words + 1))
                grouped += [*parts[done:start], Group("family", f"{key}*", children, scope)]
                done = end
        return grouped + parts[done:]

    def limited(self, parts: list[Part]) -> list[Part]:
        """`parts`, or runs of them where they are too many. Clusters stay in sight."""
        while len(parts) > MOST_CHILDREN:
            salient = {at for at, part in enumerate(parts) if self._is_salient(part)}
            salient = salient if len(salient) <= MOST_CHILDREN // 4 else set()
            size = min(-(-len(parts) // (MOST_CHILDREN // 2)), MOST_CHILDREN)
            runs: list[list[Part]] = []
            for at, part in enumerate(parts):
                if not runs or len(runs[-1]) == size or at in salient or at - 1 in salient:
                    runs.append([])
                runs[-1].append(part)
            parts = [self.run(run) for run in runs]
        return parts

    def _is_salient(self, part: Part) -> bool:
        if isinstance(part, int):
            return bool(self.scene.items[part].role)
        return part.kind == "frame" or part.is_loop

    def run(self, parts: list[Part]) -> Part:
        """One part for several that follow each other."""
        if len(parts) == 1:
            return parts[0]
        names = [self.scene.items[leaf].node.name for part in parts for leaf in leaves_of(part)]
        first, last = min(names).split("/")[:-1], max(names).split("/")[:-1]
        shared = next(
            (n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b),
            min(len(first), len(last)),
        )
        scope = "/".join(first[:shared])
        start, end = (self.label(part, scope).split(" … ") for part in (parts[0], parts[-1]))
        return Group("run", f"{start[0]} … {end[-1]}", self.limited(parts), scope)


def _producers_first(scene: Scene, members: Sequence[int]) -> Iterator[int]:
    """Depth first, so a file that is already in order keeps its order."""
    # It follows only the metadata, and at the end it would tie a cluster's inputs to its outputs.
    members = sorted(members, key=lambda item: scene.items[item].node.op != "TPUCompilationResult")
    return post_order(members, lambda item: (link.source for link in scene.items[item].links))
