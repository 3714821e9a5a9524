"""What a model could do to the machine that runs it, found without running it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from pathlib import PureWindowsPath
from typing import Literal

from graphpass.ir import ARG, Graph, MetaGraph, Model, Node, Ref
from graphpass.ir.tensors import constant_values
from graphpass.ops import Trait, describe, has, passed_input
from graphpass.ops.calls import IMPLEMENTS
from graphpass.schema import dtypes
from graphpass.schema.families import VARIABLE_OPS

Kind = Literal["write", "read", "python", "network", "opaque", "abort"]

_EFFECTS: dict[Kind, str] = {
    "write": "can write files outside its saver",
    "read": "can read files outside its assets",
    "python": "can call Python",
    "network": "can use the network",
    "opaque": "can run a graph that is hidden in its data",
    "abort": "can end the process that runs it",
}
_KINDS: dict[Trait, Kind] = {
    Trait.WRITES_FILES: "write",
    Trait.READS_FILES: "read",
    Trait.PYTHON: "python",
    Trait.NETWORK: "network",
    Trait.HIDDEN_GRAPH: "opaque",
}
_HAZARDOUS = reduce(or_, _KINDS)
_SUFFIXERS = frozenset({"StringJoin", "ShardedFilename"})
_VARIABLE_USES = frozenset(
    {"ReadVariableOp", "AssignVariableOp", "VarIsInitializedOp", "Assign", "IsVariableInitialized"}
)

# Where a path comes from: an asset, the saver's file name, or anything else.
_Source = Literal["asset", "saver", "other"]
_Place = tuple[str, str]


@dataclass(frozen=True)
class Hazard:
    """A node that can reach outside the model. `function` is empty for the top-level graph."""

    kind: Kind
    op: str
    node: str
    function: str = ""

    @property
    def effect(self) -> str:
        """What the model can do, as a predicate: "can call Python"."""
        return _EFFECTS[self.kind]


def find_hazards(model: Model, meta: MetaGraph, also_run: Iterable[str] = ()) -> tuple[Hazard, ...]:
    """Every hazard of one MetaGraph, in any function, reachable or not.

    Checkpoint ops are the exception, as every trained graph has them: they count when loading or a
    request can run them on a path of the model's choosing, or when the saver writes anywhere but
    where it is told. `also_run` names top-level nodes that will run beside the signatures.
    """
    scan = _Scan(model, meta, tuple(also_run))
    found = [
        Hazard("read", "asset", filename)
        for _, filename in meta.assets
        if PureWindowsPath(filename).anchor or ".." in PureWindowsPath(filename).parts
    ]
    for graph in meta.graphs():
        others = graph.nodes_of(lambda op: not has(op, Trait.ELEMENTWISE))
        for node in (*others, *graph.duplicates):
            if kind := scan.kind_of(graph, node):
                found.append(Hazard(kind, node.op, node.name, graph.name))
    return tuple(found)


@dataclass(frozen=True)
class _Scan:
    model: Model
    meta: MetaGraph
    also_run: tuple[str, ...]

    def kind_of(self, graph: Graph, node: Node) -> Kind | None:
        op, place = node.op, (graph.name, node.name)
        if paths := describe(op).paths:
            if has(op, Trait.SAVES):
                astray = place in self._saving and self._sources(graph, node, paths) != {"saver"}
                return "write" if astray or self._runs(place) else None
            if has(op, Trait.RESTORES) and not self._runs(place):
                return None
            own = {"asset", "saver"} if has(op, Trait.RESTORES) else {"asset"}
            return None if self._sources(graph, node, paths) <= own else "read"
        if has(op, _HAZARDOUS):
            return next(kind for trait, kind in _KINDS.items() if has(op, trait))
        return _kind_by_arguments(graph, node)

    def _runs(self, place: _Place) -> bool:
        return place in self._serving or place in self._loading or place in self._restoring

    @cached_property
    def _serving(self) -> set[_Place]:
        meta = self.meta
        roots = [ref.node for signature in meta.signatures.values() for ref in signature.fetched]
        # Besides what Python can call, TensorFlow swaps in gradients and other implementations.
        functions = [*meta.source.object_graph_def.concrete_functions]
        functions += [pair.gradient_func for pair in meta.graph_source.library.gradient]
        functions += [name for name, f in meta.functions.items() if IMPLEMENTS in f.attrs]
        return self._reach([*roots, *self.also_run], functions)

    @cached_property
    def _loading(self) -> set[_Place]:
        keys = ("saved_model_main_op", "legacy_init_op", "table_initializer")
        listed = [name for key in keys for name in self.meta.collection_nodes(key)]
        return self._reach([*self.meta.init_nodes, *listed])

    @cached_property
    def _restoring(self) -> set[_Place]:
        return self._reach(self.meta.restore_nodes)

    @cached_property
    def _saving(self) -> set[_Place]:
        return self._reach(self.meta.save_nodes)

    def _reach(self, roots: Iterable[str], functions: Iterable[str] = ()) -> set[_Place]:
        meta = self.meta
        top = meta.graph.upstream(roots)
        entered = meta.with_callees(
            [*functions, *meta.functions_under(meta.graph.nodes[n] for n in top)]
        )
        inner = {(name, node) for name in entered for node in meta.functions[name].nodes}
        return {("", name) for name in top} | inner

    @cached_property
    def _given(self) -> dict[Ref, _Source]:
        """The tensors that a caller feeds. One that also runs unfed holds the model's own text."""
        meta = self.meta
        given: dict[Ref, _Source] = {}
        for ref, _ in meta.assets if self.model.kind == "savedmodel" else ():
            if ("", ref.node) not in self._serving and ("", ref.node) not in self._restoring:
                given[ref] = "asset"
        saver = Ref.parse(meta.source.saver_def.filename_tensor_name)
        if ("", saver.node) not in self._serving and ("", saver.node) not in self._loading:
            given[saver] = "saver"
        for signature in meta.signatures.values():
            given.update(dict.fromkeys(signature.fed, "other"))
        return given

    def _sources(self, graph: Graph, user: Node, slots: tuple[int, ...]) -> set[_Source]:
        """Where the paths at these inputs can come from, over every call of the function."""
        pending: list[tuple[Graph, Ref] | _Source]
        pending = [(graph, ref) for slot, ref in enumerate(user.inputs) if slot in slots]
        seen: set[tuple[Graph, Ref] | _Source] = set()
        while pending:
            if (item := pending.pop()) not in seen:
                seen.add(item)
                if not isinstance(item, str):
                    pending += self._behind(*item, suffixed=has(user.op, Trait.SAVES))
        return {item for item in seen if isinstance(item, str)}

    def _behind(
        self, graph: Graph, ref: Ref, *, suffixed: bool
    ) -> Iterator[tuple[Graph, Ref] | _Source]:
        node = graph.nodes.get(ref.node)
        if not graph.name and ref in self._given:
            yield self._given[ref]
        elif node is None:
            yield "other"
        elif node.op == ARG and node.name in graph.args:
            yield from self._arguments(graph, graph.args.index(node.name))
        elif node.op in VARIABLE_OPS and (values := self._assigned(graph, node)):
            yield from ((graph, value) for value in values)
        elif node.op == "Pack" and node.inputs:
            yield from ((graph, part) for part in node.inputs)
        elif passed := passed_input(node, ref.port, Trait.COPY | Trait.RESHAPES):
            yield graph, passed
        elif node.inputs and (
            node.op in ("Assign", "PlaceholderWithDefault", "ReadVariableOp")
            or (suffixed and node.op in _SUFFIXERS)
        ):
            yield graph, node.inputs[0]
        else:
            yield "other"

    def _arguments(self, function: Graph, index: int) -> Iterator[tuple[Graph, Ref] | _Source]:
        for graph, call in self.meta.callers.get(function.name, ()):
            plain = self.meta.callee(call) is function and index < len(call.inputs)
            yield (graph, call.inputs[index]) if plain else "other"
        objects = self.meta.source.object_graph_def
        if function.name in objects.concrete_functions:
            bound = objects.concrete_functions[function.name].bound_inputs
            position = index - (len(function.args) - len(bound))
            known = position >= 0 and 0 <= bound[position] < len(objects.nodes)
            yield "asset" if known and objects.nodes[bound[position]].HasField("asset") else "other"
        if IMPLEMENTS in function.attrs:
            yield "other"

    def _assigned(self, graph: Graph, handle: Node) -> list[Ref]:
        """Every value of a variable, as TF2 keeps an asset's path; none if it has other writers."""
        name = handle.attr("shared_name") or handle.name
        handles = [
            node
            for node in self.meta.nodes()
            if node.op in VARIABLE_OPS and (node.attr("shared_name") or node.name) == name
        ]
        # An Assign returns the reference again, and any other op that takes one may write it.
        holders, values = [handle.name], list[Ref]()
        for holder in holders:
            for user in map(graph.nodes.__getitem__, dict.fromkeys(graph.consumers[holder])):
                pairs = zip(user.inputs, user.input_dtypes(), strict=False)
                is_held = any(ref.node == holder and dtypes.is_handle(t) for ref, t in pairs)
                if user.spec is None or (is_held and user.op not in _VARIABLE_USES):
                    return []
                if is_held and has(user.op, Trait.ASSIGNS):
                    values += user.inputs[1:]
                    holders += [user.name] * (user.op == "Assign" and user.name not in holders)
        return values if len(handles) == 1 else []


def _kind_by_arguments(graph: Graph, node: Node) -> Kind | None:
    """The hazard of an op that no trait tells, mostly as it is harmless in its usual form."""
    if node.op == "Abort":
        return "abort"
    if node.op == "PrintV2":
        stream = node.attr("output_stream")
        return None if isinstance(stream, str) and not stream.startswith("file:") else "write"
    if node.op.startswith("Debug") and (urls := node.attr("debug_urls", ())) != ():
        return "network" if "grpc:" in str(urls) else "write"
    if node.op in ("Copy", "CopyHost") and node.attr("debug_ops_spec") != ():
        return "network"
    if node.op == "FixedUnigramCandidateSampler" and node.attr("vocab_file") != "":
        return "read"
    if node.op in ("CacheDataset", "CacheDatasetV2"):
        filename = graph.nodes.get(node.inputs[1].node) if len(node.inputs) > 1 else None
        return None if filename and constant_values(filename) == (b"",) else "write"
    return None
