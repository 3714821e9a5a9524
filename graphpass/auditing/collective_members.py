"""The members of host collectives, their keys, and who waits for whom."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphpass.analysis.flow import Frame, constant, origin
from graphpass.auditing.reach import Reach
from graphpass.devices.pins import Pin, parse_pin
from graphpass.ir import ARG, Graph, Node
from graphpass.ir.tensors import constant_tensor, constant_values, tensor_shape
from graphpass.ir.walks import reachable
from graphpass.ops.calls import bound_inputs

_KINDS = ("Reduce", "Gather", "BcastSend", "BcastRecv", "AllToAll", "ReduceScatter")
HOST_COLLECTIVES = frozenset(f"Collective{kind}{v}" for kind in _KINDS for v in ("", "V2"))
_MAX_DEVICES = 2**16

_Run: TypeAlias = tuple[Frame, str]


@dataclass(frozen=True, eq=False)
class Member:
    """One run of a collective op. A size or a key is None where only the run decides it."""

    frame: Frame
    node: Node
    device: tuple[str, Pin]
    size: int | None
    group: int | None
    instance: int | None

    @property
    def run(self) -> _Run:
        return self.frame, self.node.name

    @property
    def is_pinned(self) -> bool:
        """False where the kind of `device` is only the default."""
        return any(pin.kind for pin in _pins(self.frame, self.node))


def members_of(reach: Reach, is_compiled: Callable[[Graph, Node], bool]) -> list[Member]:
    """XLA's collectives are left out: their members are the replicas of one program."""
    keys = ("group_size", "group_key", "instance_key")
    return [
        Member(frame, node, _device(frame, node), *(_key(frame, node, key) for key in keys))
        for frame, node in reach.runs(HOST_COLLECTIVES.__contains__)
        if not is_compiled(frame.graph, node)
    ]


def instances(members: Sequence[Member]) -> list[list[Member]]:
    """The members that meet. A group with just enough members is one, whatever its keys."""
    found: dict[tuple[int, int | None], list[Member]] = {}
    for member in members:
        if member.group is not None:
            found.setdefault((member.group, member.instance), []).append(member)
    open_groups = {group for group, instance in found if instance is None}
    return [
        met
        for (group, instance), met in found.items()
        if (len(met) == met[0].size if group in open_groups else instance is not None)
    ]


def group_table(frame: Frame, node: Node, slot: int) -> tuple[tuple[int, ...], list[int]] | None:
    """The shape and the entries of a constant group assignment."""
    found = origin(frame, node, slot)
    tensor = found and constant_tensor(found.node)
    values = found and constant_values(found.node, _MAX_DEVICES)
    return None if tensor is None or values is None else (tensor_shape(tensor), list(values))


def scalar(frame: Frame, node: Node, slot: int) -> int | None:
    values = constant(frame, node, slot)
    return values[0] if values and len(values) == 1 and isinstance(values[0], int) else None


def _key(frame: Frame, node: Node, name: str) -> int | None:
    if name not in (names := node.types.input_names):
        value = node.attr(name)
        return value if isinstance(value, int) else None
    found = origin(frame, node, names.index(name))
    if found is None or found.node.op != "CollectiveAssignGroupV2":
        return scalar(frame, node, names.index(name))
    table = group_table(found.frame, found.node, 0)
    index, base = (scalar(found.frame, found.node, slot) for slot in (1, 2))
    if table is None or len(table[0]) != 2:
        return None
    (_, width), entries = table
    if found.ref.port == 0:
        return width
    if base is None or index is None or index not in entries:
        return None
    return base + entries.index(index) // width


def _pins(frame: Frame, node: Node) -> list[Pin]:
    return [parse_pin(n.device) or Pin() for n in (node, *(c for _, c in frame.calls_above()))]


def _device(frame: Frame, node: Node) -> tuple[str, Pin]:
    """The task and the device; what a node leaves open, the calls above it decide."""
    names = [node.device, *(call.device for _, call in frame.calls_above())]
    pins = _pins(frame, node)
    task = next(
        (part for n in names for part in n.split("/") if part.startswith("task:")), "task:0"
    )
    pin = next((pin for pin in pins if pin.kind), Pin(kind="CPU"))
    return task, pin._replace(job=next((pin.job for pin in pins if pin.job), ""))


class Waits:
    """What each node needs before it can start, as if every call were inlined."""

    def __init__(self, members: Iterable[Member]) -> None:
        self._entered: dict[_Run, Frame] = {}
        for member in members:
            frame = member.frame
            for parent, call in frame.calls_above():
                if parent.meta.callee(call) is not None:
                    self._entered[parent, call.name] = frame
                frame = parent

    def before(self, run: _Run) -> Iterator[_Run]:
        frame, name = run
        node = frame.graph.nodes.get(name)
        if node is None or node.op.endswith("NextIteration"):
            return
        inputs, controls = [(frame, ref) for ref in node.inputs], list(node.controls)
        if frame.parent is not None and frame.call is not None:
            if node.op == ARG:
                slot = frame.graph.args.index(name)
                bound = (bound_inputs(frame.meta, frame.call) or ())[slot : slot + 1]
                inputs = [(frame.parent, ref) for ref in bound]
            if not node.inputs:
                yield from self._awaited(frame.parent, frame.call.controls)
        yield from self._awaited(frame, controls)
        while inputs:
            holder, ref = inputs.pop()
            if inner := self._entered.get((holder, ref.node)):
                inputs += ((inner, r.ref) for r in inner.graph.results[ref.port : ref.port + 1])
            else:
                yield holder, ref.node

    def _awaited(self, frame: Frame, controls: Iterable[str]) -> Iterator[_Run]:
        pending = [(frame, name) for name in controls]
        for run in pending:
            if inner := self._entered.get(run):
                pending += ((inner, name) for name in inner.graph.control_results.values())
            else:
                yield run

    def follows(self, later: Member, earlier: Member) -> bool:
        return earlier.run in reachable([later.run], self.before)

    def deadlocked(self, meetings: Sequence[Sequence[Member]]) -> Iterator[Member]:
        """A member of each instance that waits for itself, once an instance is a single vertex."""
        joined = {met[0].run: met for met in meetings}
        vertex = {member.run: run for run, met in joined.items() for member in met}

        def needs(run: _Run) -> Iterator[_Run]:
            runs = [member.run for member in joined[run]] if run in joined else [run]
            return (vertex.get(other, other) for each in runs for other in self.before(each))

        done: set[_Run] = set()
        for start in joined:
            path, depth = [(start, needs(start))], {start: 0}
            # The positions on the path that are collectives.
            marks = [0]
            while path and start not in done:
                run, rest = path[-1]
                other = next(rest, None)
                if other is None:
                    done.add(run)
                    del depth[run], path[-1]
                    if run in joined:
                        marks.pop()
                elif other in depth:
                    if marks[-1] >= depth[other]:
                        yield joined[path[marks[-1]][0]][0]
                elif other not in done:
                    depth[other] = len(path)
                    if other in joined:
                        marks.append(len(path))
                    path.append((other, needs(other)))
