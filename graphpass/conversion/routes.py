"""Several ways to compute one cluster, of which each request takes one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from graphpass.conversion.outline import Call, Caller, CallSite, result_shapes
from graphpass.ir import Graph, Ref
from graphpass.ir.edit import Builder, identity, rewired
from graphpass.ir.marks import LOWER_TO_SWITCH, ROUTES_ATTR
from graphpass.schema import dtypes
from graphpass.schema.dtypes import INT32


class Way(NamedTuple):
    """What a caller built, apart from the site. It `takes` these tensors of that, with dtypes."""

    builder: Builder
    call: Call
    takes: Mapping[Ref, int]
    gives: Sequence[int]

    def function(self, name: str, takes: Mapping[Ref, int]) -> Graph:
        builder = Builder(self.builder.names)
        args = {ref: builder.argument(ref.node, dtype) for ref, dtype in takes.items()}
        builder.nodes += (rewired(n, lambda ref: args.get(ref, ref)) for n in self.builder.nodes)
        results = zip(self.call.results, self.gives, strict=True)
        return builder.function(name, results, self.call.exits)


def way_of(caller: Caller, at: CallSite) -> Way:
    inner = Builder(at.builder.names, at.builder.scope)
    call = caller(at._replace(builder=inner, controls=()))
    own = {node.name for node in inner.nodes}
    takes = {
        ref: dtypes.base(dtype)
        for node in inner.nodes
        for ref, dtype in zip(node.inputs, node.input_dtypes(), strict=True)
        if ref.node not in own
    }
    return Way(inner, call, takes, [at.placement.site.graph.dtype(r) for r in at.subgraph.outputs])


def add_route(
    builder: Builder,
    index: Ref,
    ways: Sequence[Graph],
    inputs: Sequence[Ref],
    waits: Sequence[str] = (),
) -> str:
    """Add the node that runs one of `ways`. It is lowered, so that they may span devices."""
    marks: dict[str, Any] = {ROUTES_ATTR: True, LOWER_TO_SWITCH: True}
    return builder.add(
        "Case",
        index,
        *inputs,
        controls=waits,
        Tin=[ways[0].dtype(Ref(arg)) for arg in ways[0].args],
        Tout=[result.dtype for result in ways[0].results],
        branches=[way.name for way in ways],
        **marks,
    ).node


def call_routed(
    builder: Builder, index: Ref, ways: Sequence[Graph], inputs: Sequence[Ref], at: CallSite
) -> Call:
    done, results = add_route(builder, index, ways, inputs, at.controls), []
    for port, shape in enumerate(result_shapes(at.placement, at.subgraph.outputs)):
        name, dtype = builder.names.fresh(f"{builder.scope}result"), ways[0].results[port].dtype
        builder.nodes.append(identity(name, [Ref(done, port)], [dtype], _output_shapes=[shape]))
        results.append(Ref(name))
    return Call(results, done, ways, [done])


def call_by_loader(in_session: Caller, in_python: Caller, at: CallSite) -> Call:
    """What the first caller builds for a session, and the second for `tf.saved_model.load`."""
    ways = way_of(in_session, at), way_of(in_python, at._replace(builder=at.builder.within("load")))
    takes, builder = {**ways[0].takes, **ways[1].takes}, at.builder.within("loader")
    functions = [
        way.function(f"{at.name}_in_{loader}", takes)
        for way, loader in zip(ways, ("session", "python"), strict=True)
    ]
    call = call_routed(builder, loader_index(builder), functions, list(takes), at)
    # Only the session's nodes record where they were moved from, so that each has moved once.
    called = {
        function.name: function.with_nodes(replace(n, origin=None) for n in function.nodes.values())
        for function in ways[1].call.functions
    }
    called |= {function.name: function for function in ways[0].call.functions}
    return call._replace(functions=[*called.values(), *functions])


def loader_index(builder: Builder) -> Ref:
    """0 in a session, and 1 under `tf.saved_model.load`, which renames every shared resource
    (function_deserialization.py). The second way must be right under any loader."""
    handle = builder.add("MutexV2", shared_name="graphpass_session")
    text = builder.add("StringFormat", handle, T=[dtypes.RESOURCE])
    kept = builder.add("StaticRegexFullMatch", text, pattern='.*"graphpass_session".*')
    return builder.add("SelectV2", kept, builder.constant(0), builder.constant(1), T=INT32)


def first_seen(builder: Builder, name: str, values: Ref, count: int) -> Ref:
    """The int32 vector that the first request brought here. A table is filled only once."""
    types: dict[str, Any] = {"Tin": INT32, "Tout": INT32}
    table = builder.add(
        "HashTableV2",
        shared_name=name,
        use_node_name_sharing=True,
        key_dtype=INT32,
        value_dtype=INT32,
    )
    keys = builder.constant(list(range(count)))
    filled = builder.add("LookupTableImportV2", table, keys, values, **types).node
    missing = builder.constant(-1)
    return builder.add("LookupTableFindV2", table, keys, missing, controls=[filled], **types)
