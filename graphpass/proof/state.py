"""State as a value: what a read gives, what a write makes, and in which order they happen."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from graphpass.ir import Node
from graphpass.proof.terms import Terms
from graphpass.proof.trace import Context

# What an op without a handle may touch: files, Python, or any resource.
WORLD = "the world"
UNLIKE_READS = "one read of a variable races with a write, and another does not"
# A resource's name, or the term of one that a request makes for itself.
Key = Hashable


class Kind(Enum):
    READ = auto()
    WRITE = auto()
    CHECK = auto()
    """It may fail the request."""
    DRAW = auto()
    """It gives something new each time, and touches nothing else."""
    FILL = auto()
    """It makes sure of the copies of weights."""
    LOOP = auto()
    """It says what a variable of a TF1 loop becomes, or what a result does not wait for."""


class Effect(NamedTuple):
    """One happening in a request. `term` is the same in both models if it is the same."""

    kind: Kind
    term: int
    keys: frozenset[Key]
    past: int


@dataclass
class Store:
    """The resources that one loader leaves, across all requests.

    `initial` is the content of each that loading prepares. `written` are those that any request
    writes; it grows while the model is run, which is repeated until it does not. `copies` has, for
    each resource that the first request fills, what that must be.
    """

    initial: dict[Key, int] = field(default_factory=dict)
    written: set[Key] = field(default_factory=set)
    copies: dict[Key, int] = field(default_factory=dict)
    flags: dict[int, frozenset[int]] = field(default_factory=dict)
    """For each flag's handle, the copies that it vouches for."""


@dataclass
class Effects:
    """The effects of one request, or of one run of a loop's or a branch's function."""

    terms: Terms
    depth: int = 0
    noted: list[Effect] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    filled: dict[int, frozenset[int]] = field(default_factory=dict)
    """For each FILL, the handles that then hold their copy."""
    racing: Mapping[int, int] = field(default_factory=dict)
    """The `unlike_reads` of an earlier run of the same request."""
    _labels: Counter[Hashable] = field(default_factory=Counter)

    def label(self, node: Node, term: int) -> int:
        """Sets apart two happenings that look alike. Any way to do so is sound; a name is only the
        likeliest to be the same in both models."""
        name = (node.origin.node if node.origin else node.name).rpartition("/")[2]
        self._labels[term, name] += 1
        return self.terms.number("occurrence", (self.depth, name, self._labels[term, name]))

    def earlier_writes(self, keys: frozenset[Key], context: Context) -> int:
        """A term for the writes that decide what these resources hold by now."""
        past = (self.noted[at] for at in self.writes if context.past >> at & 1)
        writes = {e.term for e in past if overlap(e.keys, keys)}
        return self.terms.number("writes", (), *sorted(writes))

    def add(self, kind: Kind, term: int, keys: frozenset[Key], context: Context) -> Context:
        """Note an effect, and return the context of what follows it."""
        self.writes += [len(self.noted)] * (kind is Kind.WRITE)
        self.noted.append(Effect(kind, term, keys, context.past))
        return context._replace(past=context.past | 1 << len(self.noted) - 1)

    def lasting(self) -> list[int]:
        """The terms of the effects that matter even if nothing uses their result."""
        kept = (e for e in self.noted if e.kind in (Kind.WRITE, Kind.CHECK, Kind.LOOP))
        return sorted({effect.term for effect in kept})

    def races(self) -> set[tuple[int, int]]:
        """Each read, check or write, with a write that might come before it or after it."""
        return {(self.noted[position].term, write) for position, write in self._races()}

    def unlike_reads(self) -> dict[int, int]:
        """Two reads of one term may give two values if they race with different writes.

        For each such read that races, by position, this gives a term for those writes.
        """
        raced = defaultdict[int, set[int]](set)
        for position, write in self._races():
            raced[position].add(write)
        alike = defaultdict[int, list[int]](list)
        for position, effect in enumerate(self.noted):
            if effect.kind is Kind.READ:
                alike[effect.term].append(position)
        return {
            position: self.terms.number("writes", (), *sorted(raced[position]))
            for positions in alike.values()
            if len({frozenset(raced[one]) for one in positions}) > 1
            for position in positions
            if raced[position]
        }

    def _races(self) -> list[tuple[int, int]]:
        writes = [(at, self.noted[at]) for at in self.writes]
        draws = [(at, e) for at, e in enumerate(self.noted) if e.kind is Kind.DRAW]
        by_key = defaultdict[Key, list[tuple[int, Effect]]](list)
        for at, write in writes:
            for key in write.keys:
                by_key[key].append((at, write))

        def rivals(effect: Effect) -> list[tuple[int, Effect]]:
            if effect.kind is Kind.CHECK:
                # A refused request must leave behind what it did: no write, and no draw.
                return [*(pair for pair in writes if _lasts(pair[1])), *draws]
            if WORLD in effect.keys:
                return writes
            return [pair for key in (*effect.keys, WORLD) for pair in by_key[key]]

        return [
            (position, write.term)
            for position, effect in enumerate(self.noted)
            if effect.kind in (Kind.READ, Kind.CHECK, Kind.WRITE)
            for at, write in rivals(effect)
            if at != position and not (write.past >> position & 1 or effect.past >> at & 1)
        ]


def overlap(one: frozenset[Key], other: frozenset[Key]) -> bool:
    return bool(one and other) and (WORLD in one or WORLD in other or not one.isdisjoint(other))


def _lasts(write: Effect) -> bool:
    return not all(isinstance(key, int) for key in write.keys)


def keys_of(terms: Terms, handles: Iterable[int], keys: Mapping[int, Key]) -> frozenset[Key]:
    """A handle whose origin is not known could be any."""
    return frozenset(keys.get(terms.split(handle)[0], WORLD) for handle in handles)
