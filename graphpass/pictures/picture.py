"""A drawing of a model or of a diff, in each format that it can be written in."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from graphpass.analysis.selection import Selection, select
from graphpass.diffing import Change, Diff
from graphpass.diffing.result import alignments_of
from graphpass.io.paths import resolved
from graphpass.io.read import checkpoint_files
from graphpass.io.staging import write_whole
from graphpass.ir import Model
from graphpass.ir.model import Readers
from graphpass.messages.errors import OptionError, OutputError
from graphpass.messages.wording import counted, listed, printable
from graphpass.pictures.atlas import Atlas
from graphpass.pictures.dot import dot_source
from graphpass.pictures.focus import first_view
from graphpass.pictures.layout import Layouts, rendered
from graphpass.pictures.marking import change_key, diff_scene
from graphpass.pictures.markup import Markup, section, table, tag
from graphpass.pictures.page import page_html
from graphpass.pictures.replicas import replicas_html
from graphpass.pictures.scene import Scene, Sheet, add_metagraph
from graphpass.pictures.views import View, Viewer
from graphpass.pictures.weights import MOST_WEIGHTS
from graphpass.render.changes import (
    MARKS,
    detail_line,
    entries,
    headline,
    largest_first,
    weight_counts,
    weight_line,
)

FORMATS = (".html", ".svg", ".png", ".pdf", ".dot")
_MOST_STEPS = 2000


@dataclass(frozen=True)
class Picture:
    """`about` and `below` are the page's side panel and sections. `steps` lists its changes.

    `model` is how the page's commands name the model that it shows.
    """

    title: str
    headline: str
    viewer: Viewer
    view: View
    about: Sequence[str] = ()
    below: Sequence[str] = ()
    steps: Callable[[Atlas], list[dict[str, Any]]] = lambda atlas: []
    summary: Sequence[str] = ()
    lists: Sequence[str] = ()
    model: str = ""

    @cached_property
    def html(self) -> str:
        atlas = Atlas(self.viewer, self.view)
        data = atlas.data() | {"steps": self.steps(atlas), "model": self.model or self.title}
        summary = self.summary or [tag("p", self.headline)]
        return page_html(self.title, summary, data, self.about, self.below, self.lists)

    def content(self, suffix: str) -> bytes:
        if suffix == ".html":
            return self.html.encode()
        direction = Layouts().of(self.view).direction
        source = dot_source(self.view, (self.title, self.headline), direction)
        return source.encode() if suffix == ".dot" else rendered(source, suffix[1:])

    def write(self, path: Path, readers: Readers) -> None:
        """The file appears whole or not at all, and replaces what was there."""
        content = self.content(path.suffix.lower())
        try:
            write_whole(path, content, readers)
        except OSError as error:
            raise _unwritable(path, error.strerror) from error


def check_picture_path(
    path: Path, models: Sequence[Model], formats: Sequence[str] = FORMATS
) -> None:
    """Raise, before the slow work, if `path` cannot or must not be written."""
    if path.suffix.lower() not in formats:
        raise OptionError(
            f"{printable(path)} must end in {' or '.join(formats)}, which sets its format"
        )
    try:
        real = resolved(path)
        for model in models:
            files = (model.files.proto, model.files.folder, *checkpoint_files(model))
            if any(real.is_relative_to(resolved(file)) for file in files if file):
                raise OutputError(
                    f"{printable(path)} is the input {model.label}, or lies inside it; choose a "
                    "path somewhere else"
                )
        folder = next(parent for parent in real.parents if parent.exists())
        if real.is_dir() or not folder.is_dir():
            raise _unwritable(
                path, "it is a folder" if real.is_dir() else f"{printable(folder)} is a file"
            )
        if not os.access(folder, os.W_OK):
            raise _unwritable(path, "its folder is read-only")
    except OSError as error:
        raise _unwritable(path, error.strerror) from error


def _unwritable(path: Path, cause: str | None) -> OutputError:
    return OutputError(f"{printable(path)} cannot be written: {cause}; choose another path")


def model_picture(
    model: Model, selection: Selection, focus: str | None, depth: int | None
) -> Picture:
    meta = model.metagraph(selection.tags)
    add_metagraph(
        scene := Scene(), meta, chosen=select(model, selection)[1] if selection.narrows else ()
    )
    line = f"{counted(len(scene.items), 'node')}, {counted(len(meta.functions), 'function')}"
    viewer = Viewer(scene)
    line += f"; signatures {listed(meta.signatures, 4)}" if meta.signatures else ""
    return Picture(
        model.label, line, viewer, first_view(viewer, focus, depth), [replicas_html(meta)]
    )


def diff_picture(
    diff: Diff,
    focus: str | None = None,
    depth: int | None = None,
    mark: Callable[[Scene], None] | None = None,
) -> Picture:
    """`mark` adds what else is known to the scene, before it is drawn."""
    scene, items = diff_scene(diff)
    if mark and scene.sheets:
        mark(scene)
    if not scene.sheets:
        # No MetaGraph has a counterpart, so there is only the list of changes.
        scene = Scene(sheets=[Sheet("", "nothing in common")], tops=[0])
    viewer = Viewer(scene)
    about = [replicas_html(alignment.after.meta) for alignment in alignments_of(diff)]
    about += [tag("p", f"Note: {note}.") for note in diff.notes]
    return Picture(
        f"{diff.before} → {diff.after}",
        headline(diff),
        viewer,
        first_view(viewer, focus, depth),
        about,
        [_weights(diff)],
        lambda atlas: _steps(diff, items, atlas),
        model=diff.after,
    )


def _weights(diff: Diff) -> Markup:
    rows = [(w.name, w.key or "a constant", weight_line(w)) for w in largest_first(diff.weights)]
    return (
        section("Weights", table(("Weight", "Stored as", "Change"), rows, MOST_WEIGHTS))
        if rows
        else Markup()
    )


def _other(change: Change) -> list[str]:
    """A change to what is not a node, as its subject, its name, and what became of it."""
    told = map(detail_line, change.details) if change.details else [change.kind]
    return [printable(text) for text in (change.subject, change.place.name, *told)]


def _steps(
    diff: Diff, items: Mapping[tuple[object, ...], int], atlas: Atlas
) -> list[dict[str, Any]]:
    steps, found = [], entries(diff)
    for entry in found[:_MOST_STEPS]:
        nodes = [items[change_key(change)] for change in entry.changes if change.subject == "node"]
        view, boxes = atlas.locate(nodes) if nodes else (-1, [])
        steps.append(
            {
                "kind": entry.kind,
                "mark": MARKS[entry.kind],
                "title": printable(entry.title),
                "lines": [printable(line) for line in entry.lines],
                "view": view,
                "boxes": boxes,
                "nodes": nodes,
                "others": [_other(c) for c in entry.changes if c.subject != "node"][:_MOST_STEPS]
                if len(entry.changes) > 1
                else [],
            }
        )
    rest = []
    if len(found) > _MOST_STEPS:
        rest.append(
            (
                f"and {len(found) - _MOST_STEPS:,} more",
                "Search finds their nodes, and --format json lists them.",
            )
        )
    blank = {"kind": "changed", "mark": "~", "view": -1, "boxes": [], "nodes": [], "others": []}
    steps += [{**blank, "title": title, "lines": [line]} for title, line in rest]
    if diff.weights:
        weighted = enumerate(atlas.scene.items)
        nodes = [at for at, item in weighted if any(k.startswith("weight") for k in item.kinds)]
        view, boxes = atlas.locate(nodes) if nodes else (-1, [])
        told = {
            "title": weight_counts(diff.weights),
            "lines": ["All are listed below the picture."],
        }
        steps.append(blank | told | {"view": view, "boxes": boxes, "nodes": nodes})
    return steps
