"""Compare two whole models: every MetaGraph, the checkpoint, and the files beside them."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from graphpass.diffing.align import Alignment, align, interface
from graphpass.diffing.changes import Change, Detail, Place
from graphpass.diffing.compare import Finding, place_of
from graphpass.diffing.interface import InterfaceChange, interface_changes
from graphpass.diffing.result import Diff
from graphpass.diffing.values import attr_text, contrasted, message_text
from graphpass.diffing.weights import (
    changed_constants,
    changed_variables,
    open_checkpoint,
    replaced_constants,
    with_successors,
)
from graphpass.io.paths import same_content
from graphpass.io.read import PROTO_NAMES, checkpoint_files
from graphpass.ir import MetaGraph, Model, Node
from graphpass.messages.errors import ModelError
from graphpass.messages.wording import listed, printable
from graphpass.schema.messages import AttrValue, Message

_DEVICE_TAGS = {"tpu", "gpu"}
# These are derived from the graph file, and say nothing of their own.
_DERIVED = (*PROTO_NAMES, "fingerprint.pb", "debug/saved_model_debug_info.pb")


def diff_models(before: Model, after: Model, tags: Sequence[str] | None = None) -> Diff:
    """Every difference. With `tags`, only that MetaGraph of `before` and its counterpart."""
    checkpoints = open_checkpoint(before), open_checkpoint(after)
    changes: list[Change] = []
    if before.kind != after.kind:
        kinds = (Detail("kind", before.kind, after.kind),)
        changes.append(Change("changed", "model", Place(""), Place(""), kinds))
    pairs = _paired(before.metagraphs, after.metagraphs)
    if tags is not None:
        chosen = before.metagraph(list(tags))
        pairs = [pair for pair in pairs if pair[0] is chosen]
    alignments, interface = [], list[InterfaceChange]()
    for old, new in pairs:
        was, now = (Place(",".join(meta.tags)) if meta else None for meta in (old, new))
        if old is None or new is None:
            changes.append(Change("added" if new else "removed", "metagraph", was, now))
            continue
        if set(old.tags) != set(new.tags):
            detail = Detail("tags", ",".join(old.tags), ",".join(new.tags))
            changes.append(Change("changed", "tags", was, now, (detail,), new.tags))
        interface += interface_changes((before, old), (after, new))
        alignment = align(old, new, (checkpoints[0].objects, checkpoints[1].objects))
        if not alignment.findings:
            alignment = replace(alignment, findings=tuple(_recorded_shapes(alignment)))
        alignments.append(alignment)
        changes += (replace(finding.change, tags=new.tags) for finding in alignment.findings)
    weights = [change for alignment in alignments for _, change in changed_constants(alignment)]
    weights += (c for one in alignments if one.findings for c in replaced_constants(one))
    try:
        weights += changed_variables(*checkpoints)
        for alignment in alignments:
            weights = with_successors(weights, alignment, *checkpoints)
        changes += _changed_files(before, after)
    except OSError as error:
        raise ModelError(
            f"{printable(error.filename)} cannot be read: {error.strerror}; check the model's files"
        ) from error
    notes = tuple(dict.fromkeys(note for alignment in alignments for note in _notes(alignment)))
    return Diff(
        before.label,
        after.label,
        not changes and not weights,
        _counts(alignments),
        tuple(changes),
        tuple(weights),
        notes,
        tuple(interface),
        all(new for old, new in pairs if old) and not any(one.breaks for one in interface),
        tuple(alignments),
    )


def _paired(
    olds: Sequence[MetaGraph], news: Sequence[MetaGraph]
) -> list[tuple[MetaGraph | None, MetaGraph | None]]:
    """By tags, then by tags less the device's, then the only two that are left."""
    partner: dict[MetaGraph, MetaGraph] = {}
    spare = list(news)
    for ignored in (set(), _DEVICE_TAGS):
        for old in (old for old in olds if old not in partner):
            for new in [new for new in spare if set(new.tags) - ignored == set(old.tags) - ignored][
                :1
            ]:
                partner[old] = new
                spare.remove(new)
    if len(left := [old for old in olds if old not in partner]) == 1 == len(spare):
        partner[left[0]] = spare.pop()
    return [*((old, partner.get(old)) for old in olds), *((None, new) for new in spare)]


def _counts(alignments: Sequence[Alignment]) -> dict[str, int]:
    counts = Counter(dict.fromkeys(("same", "added", "removed", "changed", "moved"), 0))
    for alignment in alignments:
        found = [finding for finding in alignment.findings if finding.change.subject == "node"]
        counts.update(finding.change.kind for finding in found)
        nodes = sum(map(len, alignment.after.nodes.values()))
        counts["same"] += nodes - len({finding.new for finding in found} - {-1})
    return dict(counts)


def _recorded_shapes(alignment: Alignment) -> Iterator[Finding]:
    """Recorded shapes follow from the graph, so they count only where nothing else differs."""
    before, after = alignment.before, alignment.after
    for old, new in enumerate(alignment.forward):
        was, now = _recorded(before.vertices[old].node), _recorded(after.vertices[new].node)
        details = tuple(
            Detail(key, *contrasted(_shapes_text(was[key]), _shapes_text(now[key])))
            for key in was
            if key in now and was[key] != now[key]
        )
        if details:
            places = place_of(before, old), place_of(after, new)
            yield Finding(old, new, Change("changed", "node", *places, details))


def _recorded(node: Node | None) -> dict[str, list[Message]]:
    found = {}
    if node is not None and "_output_shapes" in node.attrs:
        found["_output_shapes"] = [node.attrs["_output_shapes"]]
    if node is not None and (handles := getattr(node.source, "handle_data", ())):
        found["handle_data"] = list(handles)
    return found


def _shapes_text(messages: list[Message]) -> str:
    texts = (
        attr_text(m, whole=True) if isinstance(m, AttrValue) else message_text(m) for m in messages
    )
    return "; ".join(texts)


def _notes(alignment: Alignment) -> Iterator[str]:
    before, after = alignment.before, alignment.after
    was, now = (
        labelled.meta.source.meta_info_def.tensorflow_version for labelled in (before, after)
    )
    if was and now and was != now:
        yield f"exported by TensorFlow {was}, then by {now}"
    was, now = (labelled.meta.graph_source.versions for labelled in (before, after))
    for field in ("producer", "min_consumer", "bad_consumers"):
        if (old := getattr(was, field)) != (later := getattr(now, field)):
            yield f"the graph's version has {field} {old}, then {later}"
    for role, names in zip(("inputs", "outputs"), interface(before.meta), strict=True):
        partners = ((name, alignment.forward[before.nodes[""][name]]) for name in names)
        renamed = [
            f"{name} -> {after.vertices[new].name}"
            for name, new in partners
            if new >= 0 and after.vertices[new].name != name
        ]
        if renamed:
            yield f"callers know {role} by name, and these were renamed: {listed(renamed, 4)}"


def _changed_files(before: Model, after: Model) -> Iterator[Change]:
    olds, news = _files(before), _files(after)
    for name in sorted(olds.keys() | news.keys()):
        subject, place = "asset" if name.startswith("assets/") else "file", Place(name)
        if name not in news:
            yield Change("removed", subject, place, None)
        elif name not in olds:
            yield Change("added", subject, None, place)
        elif not same_content(olds[name], news[name]):
            sizes = (f"{files[name].stat().st_size:,} bytes" for files in (olds, news))
            yield Change("changed", subject, place, place, (Detail("content", *sizes),))


def _files(model: Model) -> dict[str, Path]:
    """The files of a SavedModel other than its graph and checkpoint, by relative path."""
    folder, found = model.files.folder, {}
    if folder is None:
        return {}
    known, seen = {model.files.proto, *checkpoint_files(model)}, set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort()
        for path in (Path(parent, name) for name in names):
            name = path.relative_to(folder).as_posix()
            if path not in known and name not in _DERIVED and path.is_file():
                found[name] = path
    return found
