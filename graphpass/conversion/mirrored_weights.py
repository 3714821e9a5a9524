"""Keep a copy of each read-only weight on each device, so that it is sent only once.

A variable is known by its device and its shared name. So a VarHandleOp inside a function finds
the copy of whichever device the function is called on, and one function serves all replicas.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from graphpass.devices.hosts import task_of
from graphpass.ir import Graph, MetaGraph, Ref
from graphpass.ir.attrs import encode_attr
from graphpass.ir.edit import Builder, Names
from graphpass.planning.placement import Placement
from graphpass.planning.weights import known_shape
from graphpass.schema import dtypes

_PACK_BYTES = 2**28


def add_call(
    builder: Builder,
    function: Graph,
    inputs: Sequence[Ref] = (),
    controls: Sequence[str] = (),
    name: str = "",
    **marks: int,
) -> Ref:
    return builder.add(
        "StatefulPartitionedCall",
        *inputs,
        name=name,
        controls=controls,
        Tin=[function.nodes[arg].attr("T") for arg in function.args],
        Tout=[result.dtype for result in function.results],
        f=function.name,
        **marks,
    )


@dataclass(frozen=True)
class MirroredWeights:
    """The copies of one cluster's weights. `key` sets them apart from every other model's.

    The `narrowed` weights are held in bfloat16. Each device has a flag that says it holds them,
    except that TPU cores, which live and die with their host, share one flag there.
    """

    placement: Placement
    name: str
    key: str
    weights: Sequence[Ref]
    devices: Sequence[str]
    narrowed: Container[Ref] = ()

    @cached_property
    def index(self) -> dict[Ref, int]:
        return {weight: index for index, weight in enumerate(self.weights)}

    @cached_property
    def flag_devices(self) -> Sequence[str]:
        return [""] if any(":TPU:" in device for device in self.devices) else self.devices

    def read(self, builder: Builder, weight: Ref) -> Ref:
        """What stands for a weight inside the cluster's function: a handle, or a value."""
        handle = self._handle(builder, self.index[weight])
        if self._taken(weight) == dtypes.RESOURCE:
            return handle
        return builder.add("ReadVariableOp", handle, dtype=self._held(weight))

    def ensure(self, builder: Builder, waits: Sequence[str] = ()) -> tuple[str, list[Graph]]:
        """Add nodes that copy the weights unless every device has them; name the last one."""
        check, store = self._check(), self._store()
        tasks: dict[str, list[str]] = {}
        for device in self.devices:
            tasks.setdefault(task_of(device), []).append(device)
        sends = {
            task: self._send(f"send_{index}", store, devices, packed=bool(task))
            for index, (task, devices) in enumerate(tasks.items())
        }
        branches = [self._branch("skip", {}), self._branch("fill", sends)]
        present = [add_call(builder.within("check", d), check) for d in self.flag_devices]
        done = builder.add(
            "If",
            reduce(lambda a, b: builder.add("LogicalAnd", a, b), present),
            *self.weights,
            controls=waits,
            Tcond=dtypes.BOOL,
            Tin=list(map(self._taken, self.weights)),
            Tout=[dtypes.BOOL],
            then_branch=branches[0].name,
            else_branch=branches[1].name,
            _lower_using_switch_merge=True,
        )
        ready = builder.add("Identity", done, name="ready", T=dtypes.BOOL)
        return ready.node, [check, store, *sends.values(), *branches]

    def forget(self) -> Graph:
        """A function that makes the next request copy the weights to its device anew."""
        builder = Builder(Names())
        destroyed = builder.add("DestroyResourceOp", self._flag(builder), ignore_lookup_error=True)
        return builder.function(f"{self.name}_forget", [], [destroyed.node])

    def _check(self) -> Graph:
        builder = Builder(Names())
        present = builder.add("VarIsInitializedOp", self._flag(builder))
        return builder.function(f"{self.name}_check", [(present, dtypes.BOOL)])

    def _store(self) -> Graph:
        builder = Builder(Names())
        values = [builder.argument("value", self._held(weight)) for weight in self.weights]
        writes = [
            builder.add(
                "AssignVariableOp", self._handle(builder, i), value, dtype=self._held(weight)
            ).node
            for i, (weight, value) in enumerate(zip(self.weights, values, strict=True))
        ]
        if self.flag_devices == self.devices:
            writes.append(self._raise_flag(builder, writes))
        return builder.function(f"{self.name}_store", [], writes)

    def _raise_flag(self, builder: Builder, after: Sequence[str]) -> str:
        """The flag goes last, so that a request which sees it finds every weight."""
        one = builder.constant(1, dtypes.FLOAT32)
        flag = self._flag(builder)
        return builder.add("AssignVariableOp", flag, one, controls=after, dtype=dtypes.FLOAT32).node

    def _send(self, name: str, store: Graph, devices: Sequence[str], *, packed: bool) -> Graph:
        """A function that stores the weights on the devices of one process."""
        builder = Builder(Names())
        values: list[Ref] = []
        for pack in self._packs if packed else ():
            types, given = list(map(self._held, pack)), builder.argument("pack", dtypes.VARIANT)
            shapes = [None] * len(pack)
            opened = builder.add(
                "OptionalGetValue", given, output_types=types, output_shapes=shapes
            )
            values += (Ref(opened.node, port) for port in range(len(pack)))
        values = values or self._values(builder, self._arguments(builder))
        calls = [add_call(builder.within("store", d), store, values).node for d in devices]
        if self.flag_devices != self.devices:
            calls.append(self._raise_flag(builder, calls))
        # Inlined, each later request would still tell each device of each weight not sent.
        attrs = {"_noinline": encode_attr(True)}
        return replace(builder.function(f"{self.name}_{name}", [], calls), attrs=attrs)

    def _branch(self, name: str, sends: Mapping[str, Graph]) -> Graph:
        """A function can name only the devices of its own process, so each task gets a call.

        A request that sends nothing still costs a message for each operand, so they go in packs.
        """
        builder = Builder(Names())
        operands = self._arguments(builder)
        if any(sends):
            values = dict(zip(self.weights, self._values(builder, operands), strict=True))
            operands = [
                builder.add(
                    "OptionalFromValue",
                    *(values[weight] for weight in pack),
                    Toutput_types=list(map(self._held, pack)),
                )
                for pack in self._packs
            ]
        calls = [
            add_call(builder.within("send", task and f"{task}/device:CPU:0"), send, operands).node
            for task, send in sends.items()
        ]
        done = builder.add(
            "Identity", builder.constant(True, dtypes.BOOL), controls=calls, T=dtypes.BOOL
        )
        return builder.function(f"{self.name}_{name}", [(done, dtypes.BOOL)], calls)

    @cached_property
    def _packs(self) -> list[list[Ref]]:
        """The weights in order, in groups that each fit a message between workers."""
        packs: list[list[Ref]] = []
        room = 0
        for weight in self.weights:
            size = math.prod(self._shape(weight) or ()) * dtypes.size(self._held(weight))
            if size >= room:
                packs.append([])
                room = _PACK_BYTES
            packs[-1].append(weight)
            room -= size
        return packs

    def _arguments(self, builder: Builder) -> list[Ref]:
        return [builder.argument("weight", self._taken(weight)) for weight in self.weights]

    def _values(self, builder: Builder, arguments: Sequence[Ref]) -> list[Ref]:
        values = []
        for weight, value in zip(self.weights, arguments, strict=True):
            stored = self.placement.site.variables.get(weight.node, self._taken(weight))
            if self._taken(weight) == dtypes.RESOURCE:
                value = builder.add("ReadVariableOp", value, dtype=stored)
            if weight in self.narrowed:
                value = builder.add("Cast", value, SrcT=stored, DstT=dtypes.BFLOAT16)
            values.append(value)
        return values

    def _shape(self, weight: Ref) -> tuple[int, ...] | None:
        return known_shape(self.placement, weight)

    def _taken(self, weight: Ref) -> int:
        return dtypes.base(self.placement.site.graph.dtype(weight))

    def _held(self, weight: Ref) -> int:
        if weight in self.narrowed:
            return dtypes.BFLOAT16
        return self.placement.site.variables.get(weight.node, self._taken(weight))

    def _handle(self, builder: Builder, index: int) -> Ref:
        weight, shared = self.weights[index], f"{self.name}_{self.key}_{index}"
        dtype, shape = self._held(weight), self._shape(weight)
        return builder.add(
            "VarHandleOp", name="mirror", dtype=dtype, shape=shape, shared_name=shared
        )

    def _flag(self, builder: Builder) -> Ref:
        shared = f"{self.name}_{self.key}_present"
        return builder.add(
            "VarHandleOp", name="present", dtype=dtypes.FLOAT32, shape=(), shared_name=shared
        )


def with_copies_loaded_anew(
    meta: MetaGraph, mirrors: Sequence[MirroredWeights], loaders: Iterable[str]
) -> MetaGraph:
    """`meta`, where the top-level nodes that load the weights make the devices drop their copies.

    Nothing else writes them. Workers outlive a session, so another would find the old ones.
    """
    nodes = dict(meta.graph.nodes)
    if not (loaders := set(loaders).intersection(nodes)):
        return meta
    functions = [mirror.forget() for mirror in mirrors]
    builder = Builder(Names(nodes), "graphpass_forget/")
    calls = [
        add_call(builder.within(mirror.name, device), function).node
        for mirror, function in zip(mirrors, functions, strict=True)
        for device in mirror.flag_devices
    ]
    forgotten = builder.add("NoOp", controls=calls).node
    nodes |= {n: replace(nodes[n], controls=(*nodes[n].controls, forgotten)) for n in loaders}
    return meta.with_graphs([meta.graph.with_nodes([*nodes.values(), *builder.nodes]), *functions])
