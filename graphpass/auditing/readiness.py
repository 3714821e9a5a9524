"""Which resources a model uses before anything has prepared them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple, TypeAlias

from graphpass.analysis.flow import Frame, FrameTensor, origin
from graphpass.analysis.variables import resource_name
from graphpass.auditing.reach import Reach
from graphpass.ir import Graph, Node, Ref
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.families import CALL_OPS

_Test: TypeAlias = Callable[[str], bool]
_Key: TypeAlias = tuple[str, ...]
Preparer: TypeAlias = Literal["loading", "request", "caller", "nothing"]


class Kind(NamedTuple):
    """The ops that make a kind of resource, that prepare one, and that fail or wait until then."""

    noun: str
    makes: _Test
    prepares: _Test
    needs: _Test
    waits: bool = False

    @property
    def drains(self) -> bool:
        return self.waits or self.noun == "iterator"


def _ops(pattern: str) -> _Test:
    return lambda op: re.fullmatch(pattern, op) is not None


VARIABLE = Kind(
    "variable",
    _ops("VarHandleOp|Variable(V2)?"),
    partial(has, traits=Trait.ASSIGNS),
    lambda op: has(op, Trait.READS_VARIABLE | Trait.WRITES_VARIABLE) and not has(op, Trait.ASSIGNS),
)
TABLE = Kind(
    "table",
    _ops("HashTable(V2)?|AnonymousHashTable"),
    partial(has, traits=Trait.FILLS_TABLE),
    _ops("LookupTable(Find|Export)(V2)?"),
)
_UNSTAGES = _ops(r"(OrderedMap|Map)?Unstage(NoKey)?|(OrderedMap|Map|Stage)Peek")
OTHER_KINDS = (
    Kind(
        "iterator",
        _ops(r"(Anonymous|OneShot)?(MultiDevice)?Iterator(V\d)?"),
        _ops("MakeIterator|DeserializeIterator|MultiDeviceIteratorInit"),
        _ops(r"(MultiDevice)?IteratorGetNext\w*"),
    ),
    Kind(
        "queue",
        _ops(r"\w*(FIFO|Shuffle|Priority)Queue(V2)?"),
        _ops(r"Queue(Enqueue|Close)\w*"),
        _ops(r"QueueDequeue\w*|ReaderRead\w*"),
        waits=True,
    ),
    Kind("staging area", _UNSTAGES, _ops("(OrderedMap|Map)?Stage"), _UNSTAGES, waits=True),
    Kind("barrier", _ops("Barrier"), _ops("BarrierInsertMany"), _ops("BarrierTakeMany"), True),
    Kind(
        "accumulator",
        _ops(r"\w*ConditionalAccumulator"),
        _ops(r"\w*AccumulatorApplyGradient"),
        _ops(r"\w*AccumulatorTakeGradient"),
        waits=True,
    ),
    # These handles only name a resource, which another op must create.
    Kind(
        "resource",
        _ops(r"\w+ResourceHandleOp|SummaryWriter"),
        _ops(r"\w*(Create|Deserialize)\w*"),
        _ops(r"BoostedTrees(?!Create|\w*Deserialize|\w*HandleOp)\w+|(Write\w*|Flush)Summary\w*"),
    ),
)


class Use(NamedTuple):
    """The node that makes a resource which is needed, and the first that can prepare it."""

    graph: Graph
    node: Node
    preparer: Preparer


@dataclass(frozen=True)
class Readiness:
    """One kind of resource in one model. `anything` is all that a caller could run by name."""

    kind: Kind
    loading: Reach
    serving: Reach
    anything: Reach

    def uses(self, *, by_loading: bool = False) -> Iterator[Use]:
        """What requests need, or else what loading itself does."""
        for frame, user in (self.loading if by_loading else self.serving).runs(self.kind.needs):
            found = _resource(frame, user)
            if found and self.kind.makes(found[1].op):
                yield Use(*found, self.preparer(found[1]))

    def preparer(self, node: Node) -> Preparer:
        if node.op == "OneShotIterator":
            return "loading"
        # An anonymous resource does not outlive the run that made it.
        if not node.op.startswith("Anonymous") and _is_among(node, self._by_loading):
            return "loading"
        if self.is_refilled(node):
            return "request"
        return "caller" if _is_among(node, self._by_anything) else "nothing"

    def is_dropped(self, node: Node) -> bool:
        """Whether loading has an op that prepares it, if that were only run."""
        return resource_name(node) in self._named_by_loading

    @cached_property
    def _named_by_loading(self) -> set[_Key]:
        found = (_resource(*place) for place in self.loading.runs(self.kind.prepares))
        return {resource_name(node) for _, node in filter(None, found)}

    def is_refilled(self, node: Node) -> bool:
        return _is_among(node, self._by_requests)

    @cached_property
    def _by_loading(self) -> set[_Key]:
        return self._prepared(self.loading)

    @cached_property
    def _by_requests(self) -> set[_Key]:
        return self._prepared(self.serving)

    @cached_property
    def _by_anything(self) -> set[_Key]:
        return self._prepared(self.anything)

    def _prepared(self, reach: Reach) -> set[_Key]:
        """The empty key stands for a handle that is computed, and so may be any resource's."""
        # A session inlines calls, and then drops what no result of theirs waits for.
        awaited = cache(lambda graph: graph.upstream(graph.exits()))
        found = (
            _resource(frame, node)
            for frame, node in reach.runs(self.kind.prepares)
            if not (frame.call and frame.call.op in CALL_OPS) or node.name in awaited(frame.graph)
        )
        return {
            () if _is_computed(node) and self.kind is not VARIABLE else resource_name(node)
            for _, node in filter(None, found)
        }


def _resource(frame: Frame, user: Node) -> tuple[Graph, Node] | None:
    """A staging area has no handle: each op that uses one names it."""
    if "shared_name" in (user.spec.attr_kinds if user.spec else ()):
        return frame.graph, user
    handle = origin(frame, user, int(user.op.startswith("ReaderRead")))
    while handle and (outer := _captured(handle) or _behind_its_name(handle)):
        handle = outer
    return handle and (handle.frame.graph, handle.node)


def _captured(handle: FrameTensor) -> FrameTensor | None:
    """A dataset gives its function elements, and then what that captured, which has all handles."""
    frame, call = handle.frame, handle.frame.call
    if frame.parent is None or call is None or "Targuments" not in call.attrs:
        return None
    args = [arg for arg in frame.graph.args if frame.graph.dtype(Ref(arg)) == dtypes.RESOURCE]
    slots = [slot for slot, dtype in enumerate(call.input_dtypes()) if dtype == dtypes.RESOURCE]
    if handle.ref.node not in args or len(args) != len(slots):
        return None
    return origin(frame.parent, call, slots[args.index(handle.ref.node)])


def _behind_its_name(handle: FrameTensor) -> FrameTensor | None:
    """An iterator may reach its user as a string."""
    if not handle.node.op.startswith("IteratorFromStringHandle"):
        return None
    name = origin(handle.frame, handle.node, 0)
    if name is None or name.node.op != "IteratorToStringHandle":
        return None
    found = origin(name.frame, name.node, 0)
    return found if found and not found.node.inputs else None


def _is_computed(node: Node) -> bool:
    return bool(node.inputs) and "shared_name" not in node.attrs


def _is_among(node: Node, keys: set[_Key]) -> bool:
    return resource_name(node) in keys or () in keys
