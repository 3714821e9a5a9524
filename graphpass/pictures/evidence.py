"""What a verification says of each node: proved, only tested, or reached by no feed.

A verification judges whole signatures. A node takes the weakest result of those that run it.
"""

from collections.abc import Iterator

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.ir.walks import reachable
from graphpass.pictures.scene import Scene
from graphpass.proof.result import Place
from graphpass.schema.families import BRANCH_OPS, WHILE_OPS
from graphpass.verification import Verification
from graphpass.verification.result import Ends, ends_of

# The weakest comes last, and a box shows the weakest of what it holds.
LEVELS = {
    "proved": "Each signature that runs it is proved equal for all inputs.",
    "in-branch": "It is in a branch or a loop of a tested signature. No record says if it ran.",
    "tested": "A signature that runs it was compared on feeds, and is not proved.",
    "weak": "A signature that runs it agreed on feeds, but the verdict is weak.",
    "proof-stops": "The models first part here, so the proof goes no further.",
    "not-run": "A signature that runs it is not proved, and was given no feed.",
    "unreached": "The models differ here, and no feed showed that this is harmless.",
    "differs": "This is the first tensor that has another value.",
}
_RANKS = {level: rank for rank, level in enumerate(("", *LEVELS))}


def weakest(*levels: str) -> str:
    return max(levels, key=_RANKS.__getitem__, default="")


def mark_evidence(scene: Scene, verification: Verification) -> None:
    if verification._scope is None:
        return
    tags, chosen = verification._scope
    top = next((top for top, meta in scene.metas.items() if meta.tags == tags), None)
    if top is None:
        return
    for index, level in _by_signature(scene, top, chosen, verification):
        scene.items[index].evidence = weakest(scene.items[index].evidence, level)
    differences = verification.proof.differences if verification.proof else ()
    places = [("proof-stops", d.before, d.after, d.detail) for d in differences]
    if doubt := verification._unreached:
        places.append(("unreached", doubt.before, doubt.after, doubt.detail))
    if first := verification.first_difference:
        place = Place(first.function or "", first.tensor.partition(":")[0], first.op)
        places.append(("differs", place, None, f"{first.tensor} {first.problem}"))
    for level, before, after, detail in places:
        old = scene.was.get((tags, before.function, before.node)) if before else None
        new = scene.find(top, after.function, after.node) if after else None
        for item in (scene.items[index] for index in {old, new} if index is not None):
            item.evidence = weakest(item.evidence, level)
            item.notes = (*dict.fromkeys((*item.notes, f"Verification: {detail}.")),)


def _by_signature(
    scene: Scene, top: int, chosen: Ends, verification: Verification
) -> Iterator[tuple[int, str]]:
    if verification.verdict == "different":
        return
    meta, members = scene.metas[top], scene.sheets[top].items
    proved = verification.proof.proved if verification.proof else ()
    fed = {c.signature or "" for c in verification.comparisons if c.feeds and not c.problem}
    tested = "tested" if verification.verdict in ("equal", "close") else "weak"

    def inside(index: int) -> Iterator[int]:
        for sheet in scene.items[index].opens:
            yield from scene.sheets[sheet].items.values()

    def surely_inside(index: int) -> Iterator[int]:
        op = scene.items[index].node.op
        return iter(()) if op in BRANCH_OPS or op in WHILE_OPS else inside(index)

    for name, (inputs, fetched) in (ends_of(meta.signatures.values()) | chosen).items():
        outputs = [ref.node for ref in fetched if ref.node in members]
        needed = {*meta.graph.upstream(outputs, set(inputs))}
        needed.update(ref.node for ref in inputs)
        roots = [members[node] for node in needed if node in members]
        level = "proved" if name in proved else tested if name in fed else "not-run"
        if inputs or name in proved or name in fed:
            sure = set(reachable(roots, surely_inside))
            sure -= {members[node] for node in inside_control_flow(meta.graph)}
            for index in reachable(roots, inside):
                yield index, "in-branch" if level == tested and index not in sure else level
