"""Where two runs of one request part, and whether they do."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from graphpass.ir.attrs import Shape, admits
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has
from graphpass.proof.loaded import Run
from graphpass.proof.result import Difference, DifferenceKind, Place
from graphpass.proof.trace import Step, Trace, UndecidedError
from graphpass.proof.weight_copies import lowered_flags
from graphpass.schema import dtypes
from graphpass.wording import listed

_DATA = ("data", "file", "asset", "restored", "after", "unprepared")
_HAPPENINGS = ("effect", "at load")
_SETS = ("effects", "writes")
_NARROW = (dtypes.BFLOAT16, dtypes.FLOAT16)
_LOOKAHEAD = 24
_MOST_DIFFERENCES = 200


def differences(before: Run, after: Run, name: str) -> list[Difference]:
    """Empty only if `after` does what `before` does."""
    entries = (name,)
    try:
        ignored = [lowered_flags(run.resources, run.effects) for run in (before, after)]
    except UndecidedError as error:
        return [Difference("state", str(error), entries)]
    if failed := undecided(before, after, entries):
        return failed
    if before.outputs.keys() != after.outputs.keys():
        return [Difference("interface", "it has other outputs", entries)]
    terms = before.trace.terms
    effects = (
        terms.number("effects", (), *run.effects.lasting(skipped))
        for run, skipped in zip((before, after), ignored, strict=True)
    )
    roots = [(term, after.outputs[key]) for key, term in before.outputs.items()]
    roots.append((next(effects), next(effects)))
    if unequal := [pair for pair in roots if pair[0] != pair[1]]:
        found = _Alignment(before.trace, after.trace, entries).walk(unequal)
        return found or [Difference("computation", "it computes something else", entries)]
    after.trace.accounted.update(ignored[1])
    found = [*new_races(before, after, entries), *extra_work(before, after, entries)]
    found += other_marks(before, after, entries)
    return found or list(islice(new_claims(before, after, entries), 1))


def undecided(before: Run, after: Run, entries: tuple[str, ...]) -> list[Difference]:
    if before.failure:
        return [
            Difference("undecided", f"in BEFORE, {before.failure}", entries, before.failure.place)
        ]
    if after.failure:
        return [
            Difference(
                "undecided", f"in AFTER, {after.failure}", entries, None, after.failure.place
            )
        ]
    return []


def new_races(before: Run, after: Run, entries: tuple[str, ...]) -> Iterator[Difference]:
    races = after.effects.races()
    races = {pair for pair in races if after.trace.accounted.isdisjoint(pair)}
    for _, write in sorted(races - before.effects.races() if races else ())[:1]:
        detail = "a write is no longer ordered against a read, a check or another write"
        yield Difference(
            "state", detail, entries, before.trace.place(write), after.trace.place(write)
        )


def extra_work(before: Run, after: Run, entries: tuple[str, ...]) -> Iterator[Difference]:
    """An op that only AFTER runs could fail, even if nothing uses its result."""
    terms, steps = after.trace.terms, after.trace.steps

    def needs(term: int) -> Sequence[int]:
        return (*terms[term].inputs, *(steps[term].operands if term in steps else ()))

    extra = steps.keys() - before.trace.steps.keys()
    extra -= after.resources.destroyed.keys()
    accounted = set(reachable(after.trace.accounted, needs)) if extra else set()
    # Where one replica's result serves for all, the others run the same nodes in vain.
    replicated = {id(steps[term].node.source) for term in accounted & extra} - {id(None)}
    for term in sorted(extra - accounted):
        node, op = steps[term].node, terms[term].op
        is_stored = not steps[term].operands and op != "unfed" and op not in _HAPPENINGS
        # A slice that the checkpoint lacks fails the load.
        is_stored &= not (op == "restored" and isinstance(terms[term].attrs, bytes))
        if not (is_stored or has(node.op, Trait.ASSIGNS) or id(node.source) in replicated):
            yield Difference(
                "computation", "only AFTER runs this op", entries, None, steps[term].place
            )
            return


def other_marks(before: Run, after: Run, entries: tuple[str, ...]) -> Iterator[Difference]:
    old, new = before.trace.marks, after.trace.marks
    for mark in (old[key] for key in old if key not in new and not old[key].may_go):
        yield Difference("computation", f"AFTER lacks its {mark.what}", entries, mark.place)
    for mark in (new[key] for key in new if key not in old):
        yield Difference("computation", f"it has a new {mark.what}", entries, None, mark.place)


def new_claims(before: Run, after: Run, entries: tuple[str, ...]) -> Iterator[Difference]:
    """TensorFlow believes the shapes that a file records, and folds what follows from them."""
    fresh = [step for key, step in after.trace.claims.items() if key not in before.trace.claims]
    recorded: dict[int, list[tuple[int | None, ...] | None]] = {}
    claimed = {term for step in fresh for term in step.operands}
    for step in (s for s in before.trace.claims.values() if not claimed.isdisjoint(s.operands)):
        for term, shape in zip(step.operands, step.node.attr("_output_shapes"), strict=False):
            recorded.setdefault(term, []).append(shape)
    for step in fresh:
        for term, shape in zip(step.operands, step.node.attr("_output_shapes"), strict=False):
            is_known = (
                term in recorded or before.trace.place(term) or term in before.trace.terms.shapes
            )
            # A replica runs the original's loops on terms of its own.
            is_inferred = not is_known and (
                _has_stated(before, step, shape) or admits(shape, after.facts.of(term).sizes)
            )
            if after.resources.is_handle(term):
                is_inferred = admits(shape, after.resources.shape_of(term))
            if is_inferred:
                continue
            is_implied = any(admits(shape, theirs) for theirs in recorded.get(term, ()))
            is_value = not after.resources.is_handle(term)
            if not is_implied and not (is_value and before.facts.vouch_for(term, shape)):
                detail = "AFTER records a shape that BEFORE does not vouch for"
                yield Difference(
                    "computation", detail, entries, before.trace.place(term), step.place
                )


def _has_stated(before: Run, step: Step, shape: Shape) -> bool:
    """Whether the node of this name in the original's function of this name states the shape."""
    function = before.trace.meta.functions.get(step.graph.name)
    node = function.nodes.get(step.node.name) if function else None
    stated = (node.attr(key) or () for key in ("_output_shapes", "output_shapes") if node)
    return any(shape in shapes for shapes in stated)


def _place(trace: Trace, term: int, user: Place | None) -> Place | None:
    """Equal constants share a term, so the one that is meant is found from its user."""
    graph = user and trace.meta.functions.get(user.function, trace.meta.graph)
    if user and graph and trace.terms[term].op == "data" and user.node in graph.nodes:
        for ref in graph.nodes[user.node].inputs:
            node = graph.nodes[graph.copied_from(ref).node]
            if trace.constants.get(node) == term:
                return Place(graph.name, node.name, node.op)
    return trace.place(term) or user


class _Pair(NamedTuple):
    """Two terms that should be one, and the nearest nodes that use them."""

    old: int
    new: int
    before: Place | None = None
    after: Place | None = None


@dataclass
class _Alignment:
    """Walks back from two terms in step. It only names places: the terms are known to differ."""

    before: Trace
    after: Trace
    entries: tuple[str, ...]
    found: dict[object, tuple[int, Difference]] = field(default_factory=dict)

    def walk(self, roots: Iterable[tuple[int, int]]) -> list[Difference]:
        pending, seen = [_Pair(*pair) for pair in roots], set[tuple[int, int]]()
        for pair in pending:
            if pair[:2] not in seen and pair.old != pair.new and len(seen) < 200_000:
                seen.add(pair[:2])
                old, new, before, after = pair
                here = _Pair(
                    old, new, _place(self.before, old, before), _place(self.after, new, after)
                )
                pending += (_Pair(*one, *here[2:]) for one in self._step(here))
        earliest = sorted(self.found.values(), key=lambda found: found[0])
        return [difference for _, difference in earliest[:_MOST_DIFFERENCES]]

    def _step(self, pair: _Pair) -> Iterable[tuple[int, int]]:
        """Note how the two terms' own ops differ, and return the pairs that they are made from."""
        terms = self.before.terms
        old, new = terms[pair.old], terms[pair.new]
        is_cast = self._is_rounding(pair.old), self._is_rounding(pair.new)
        if is_cast[0] != is_cast[1]:
            self._note("computation", "it is rounded to another precision", pair, once=True)
            return [(old.inputs[0], pair.new) if is_cast[0] else (pair.old, new.inputs[0])]
        if old.op in _DATA and new.op in _DATA:
            is_narrowed = terms.dtypes.get(pair.old) != terms.dtypes.get(pair.new)
            self._note("data", "the stored values differ", pair, once=is_narrowed)
            return ()
        if old.op == new.op and old.op in _SETS:
            ours, theirs = (
                [t for t in a.inputs if t not in b.inputs] for a, b in ((old, new), (new, old))
            )
            if len(ours) == len(theirs):
                return zip(ours, theirs, strict=True)
            places = (
                trace.place(own[0]) if own else None
                for trace, own in ((self.before, ours), (self.after, theirs))
            )
            self._note(
                "state", "a write or a check is added, lost or moved", _Pair(*pair[:2], *places)
            )
            return ()
        if old.op != new.op or len(old.inputs) != len(new.inputs):
            is_state = "read" in (old.op, new.op) or "read again" in (old.op, new.op)
            self._note("state" if is_state else "computation", "another op stands here", pair)
            return self._resumed(pair)
        if old.attrs != new.attrs:
            self._note_attrs(pair)
        return zip(old.inputs, new.inputs, strict=True)

    def _note_attrs(self, pair: _Pair) -> None:
        terms = self.before.terms
        if pair.old not in terms.nodes or pair.new not in terms.nodes:
            op = terms[pair.old].op
            if op != "occurrence":
                is_state = op in ("resource", "read", "reading")
                self._note("state" if is_state else "computation", "it takes another operand", pair)
            return
        old, new = terms.nodes[pair.old], terms.nodes[pair.new]
        keys = sorted({key for key, _ in {*terms.attrs_of(old)} ^ {*terms.attrs_of(new)}})
        kinds = old.spec.attr_kinds if old.spec else {}
        if all(
            kinds.get(k) == "type" and {old.attr(k), new.attr(k)} <= {*dtypes.FLOATS} for k in keys
        ):
            self._note("computation", "it is rounded to another precision", pair, once=True)
        else:
            self._note("computation", f"it has another {listed(keys)}", pair)

    def _is_rounding(self, term: int) -> bool:
        node = self.before.terms.nodes.get(term)
        ends = {node.attr("SrcT"), node.attr("DstT")} if node and node.op == "Cast" else set()
        return ends <= {*dtypes.FLOATS} and not ends.isdisjoint(_NARROW)

    def _resumed(self, pair: _Pair) -> Iterator[tuple[int, int]]:
        """The nearest terms behind the pair that come from nodes of one name."""
        terms = self.before.terms

        def near(trace: Trace, start: int) -> dict[object, int]:
            found: dict[object, int] = {}
            for term in islice(reachable([start], lambda t: terms[t].inputs), _LOOKAHEAD):
                if (step := trace.steps.get(term)) and step.operands:
                    found.setdefault((step.node.op, *step.node.name.split("/")[-2:]), term)
            return found

        ours, theirs = near(self.before, pair.old), near(self.after, pair.new)
        common = ((term, theirs[key]) for key, term in ours.items() if key in theirs)
        return islice((one for one in common if one != pair[:2]), 2)

    def _note(self, kind: DifferenceKind, detail: str, pair: _Pair, *, once: bool = False) -> None:
        """What is noted `once` is kept only at its earliest place."""
        key = (kind, detail) if once else (kind, detail, pair.before, pair.after)
        if key not in self.found or pair.old < self.found[key][0]:
            self.found[key] = (
                pair.old,
                Difference(kind, detail, self.entries, pair.before, pair.after),
            )
