"""Pair nodes that stand in another function than before."""

from collections.abc import Hashable, Iterator
from itertools import chain

from graphpass.diffing.keys import Keys
from graphpass.diffing.labelled_graph import LabelledGraph, carries_data
from graphpass.diffing.pairing import Pairing
from graphpass.diffing.pass_through import PassThrough
from graphpass.ir import Origin


def recorded_moves(into: Keys, out_of: LabelledGraph) -> dict[int, int]:
    """For nodes of a cluster that only `into` has, the node of `out_of` that each says it was."""
    labelled, pass_through = into.labelled, PassThrough(into, lambda _: False)
    found = {}
    by_origin: dict[str, dict[Origin, int]] = {}
    for function, index in labelled.functions.items():
        if index not in labelled.clusters or function in out_of.functions:
            continue
        for call in pass_through.callers(index)[:1]:
            site = labelled.function_of(call)
            # A loader's way, a batch and a queue each put a function around the cluster.
            for _ in range(3):
                if site.startswith((f"{function}_batch", f"{function}_in_")):
                    users = into.users[labelled.functions[site]]
                    outer = (labelled.function_of(edge.target) for edge in users)
                    site = next((name for name in outer if name != site), site)
            if site not in out_of.nodes:
                # A loop's or a branch's function is rewritten in a copy.
                site = site.rpartition("_host")[0] if "_host" in site else site
            members = out_of.nodes.get(site, {})
            if site not in by_origin:
                by_origin[site] = {_identity(out_of, v): v for v in members.values()}
            for name, new in labelled.nodes[function].items():
                if origin := labelled.node(new).origin:
                    old = members.get(name)
                    if old is None or _identity(out_of, old) != origin:
                        old = by_origin[site].get(origin)
                    if old is not None:
                        found[new] = old
    return found


def seed_by_names(pairing: Pairing, moves: dict[int, int], *, backwards: bool) -> None:
    """Origins that fit show that one model was made from the other, so names can be trusted."""
    old_keys, new_keys = (
        (pairing.after, pairing.before) if backwards else (pairing.before, pairing.after)
    )
    taken = pairing.backward if backwards else pairing.forward
    used = pairing.forward if backwards else pairing.backward
    old_labelled, new_labelled, moved = old_keys.labelled, new_keys.labelled, set(moves.values())

    def same_names() -> Iterator[tuple[int, int]]:
        for function, members in old_labelled.nodes.items():
            if function not in new_labelled.nodes:
                continue
            yield new_labelled.functions[function], old_labelled.functions[function]
            for name, old in members.items():
                new = new_labelled.nodes[function].get(name)
                if new is None or old_keys.op[old] != new_keys.op[new]:
                    continue
                # A fetched node that moved leaves an Identity of its name.
                if (
                    old not in moved
                    or old_labelled.node(old).inputs == new_labelled.node(new).inputs
                ):
                    yield new, old

    for new, old in chain(same_names(), moves.items()):
        if taken[old] < 0 and used[new] < 0:
            pairing.pair(*((new, old) if backwards else (old, new)))
    # What a rewrite adds around a cluster is not to be taken for a node that it dropped.
    scopes = {new_labelled.clusters[new] for new in moves} | {"length_buckets"}
    for index, vertex in enumerate(new_labelled.vertices):
        spare = used[index] < 0 and new_keys.family[index] == "node" and index not in moves
        if spare and (index in new_labelled.clusters or vertex.name.partition("/")[0] in scopes):
            new_keys.family[index] = "inserted"


def pair_across_functions(pairing: Pairing) -> None:
    """Pair leftovers by origin, and then whatever feeds a pair through calls that are new."""
    before, after = pairing.before, pairing.after
    forward, backward = pairing.forward, pairing.backward
    spare: dict[Hashable, tuple[list[int], list[int]]] = {}
    for side, (keys, partners) in enumerate(((before, forward), (after, backward))):
        for index, vertex in enumerate(keys.labelled.vertices):
            if partners[index] < 0 and keys.family[index] == "node":
                key = (_identity(keys.labelled, index), vertex.fields["op"])
                spare.setdefault(key, ([], []))[side].append(index)
    for olds, news in spare.values():
        if len(olds) == 1 == len(news):
            pairing.pair(olds[0], news[0])

    old_pipes = PassThrough(before, lambda v: forward[v] < 0)
    new_pipes = PassThrough(after, lambda v: backward[v] < 0)
    pending = [old for old, new in enumerate(forward) if new >= 0] if spare else []
    for at in pending:
        edges = [
            e
            for e in before.labelled.vertices[at].edges
            if forward[e.target] < 0 and carries_data(e.slot)
        ]
        others = {e.slot: e for e in after.labelled.vertices[forward[at]].edges} if edges else {}
        for edge in (edge for edge in edges if edge.slot in others):
            (old, _), (new, _) = old_pipes.source(edge), new_pipes.source(others[edge.slot])
            if forward[old] == -1 == backward[new] and before.op[old] == after.op[new]:
                apart = (
                    forward[before.labelled.vertices[old].owner]
                    != after.labelled.vertices[new].owner
                )
                if apart and before.family[old] == "node":
                    pairing.pair(old, new)
                    pending.append(old)


def _identity(labelled: LabelledGraph, index: int) -> Origin:
    node = labelled.node(index)
    return node.origin or Origin(labelled.function_of(index), node.name)
