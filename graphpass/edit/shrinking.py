"""Smaller models of the same kind: a part of the graph, or a loop or branch as a plain call."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.analysis.selection import housekeeping
from graphpass.analysis.shapes import infer_shapes
from graphpass.edit.attributes import with_op
from graphpass.edit.context import PassContext
from graphpass.edit.inlining import flattened, inlinable
from graphpass.edit.metagraph_def import with_metagraph_def
from graphpass.edit.trimming import trimmed, with_collections_filtered
from graphpass.ir import Graph, MetaGraph, Model, Node, Ref, Signature, TensorInfo
from graphpass.ir.attrs import encode_shape
from graphpass.ir.edit import Builder, Names, only, rewired
from graphpass.ir.walks import reachable
from graphpass.ops import Trait, has
from graphpass.ops.calls import bound_inputs
from graphpass.schema import dtypes
from graphpass.schema.families import BRANCH_OPS, CALL_OPS, WHILE_OPS
from graphpass.schema.messages import Message
from graphpass.schema.ops import op_spec

_OPAQUE = (dtypes.UNKNOWN, dtypes.RESOURCE, dtypes.VARIANT)
_STAND_IN = copy.copy(op_spec("NoOp"))


def work_nodes(meta: MetaGraph) -> list[str]:
    """The top-level nodes that compute, producers first. Those of loading and saving are not."""
    graph = meta.graph
    served = set().union(*map(graph.run_by, meta.signatures.values()))
    chores = graph.upstream(housekeeping(meta) - served)
    others = graph.upstream(
        n for n, users in graph.consumers.items() if not users and n not in chores
    )
    return [
        node.name
        for node in map(graph.nodes.__getitem__, graph.order)
        if (node.name in served or node.name in others) and (node.inputs or node.spec is None)
    ]


def fewest(items: Sequence[str], suffices: Callable[[Sequence[str]], bool]) -> Sequence[str]:
    """A part of `items` that suffices and can lose no single item (delta debugging)."""
    size = len(items)
    while len(items) > 1:
        size, count, start = -(-min(size, len(items)) // 2), len(items), 0
        while start < len(items) > size:
            rest = [*items[:start], *items[start + size :]]
            items, start = (rest, start) if suffices(rest) else (items, start + size)
        if size == 1 and len(items) == count:
            break
    return items


class Cutter:
    """Makes parts of one model, each with a signature of its own inputs and ends."""

    def __init__(self, model: Model) -> None:
        self.model, self.meta = model, model.metagraphs[0]
        self.shapes = infer_shapes(self.meta, self.meta.graph)
        self.work = set(work_nodes(self.meta))
        roots = (*self.meta.init_nodes, *self.meta.restore_nodes, *self.meta.save_nodes)
        chores = housekeeping(self.meta) - self.work
        assets = (ref.node for ref, _ in self.meta.assets)
        self.loading = self.meta.graph.upstream([*roots, *chores, *assets])
        self.guarded = inside_control_flow(self.meta.graph)

    def part(self, chosen: Collection[str]) -> PassContext:
        """Other results become placeholders. Constants, handles and TF1 loops come along."""
        graph = self.meta.graph
        kept = set(reachable(chosen, self._needs))
        builder, cuts = Builder(Names(graph.nodes)), dict[Ref, Ref]()
        ordered = [graph.nodes[name] for name in graph.nodes if name in kept]
        for ref in dict.fromkeys(r for node in ordered for r in node.inputs if r.node not in kept):
            dtype, shape = dtypes.base(graph.dtype(ref)), self.shapes[ref].sizes
            cuts[ref] = builder.add(
                "Placeholder", name=f"input_{len(cuts)}", dtype=dtype, shape=shape
            )
        nodes = [rewired(n, lambda r: cuts.get(r, r), lambda c: [c] * (c in kept)) for n in ordered]
        part = Graph("", {node.name: node for node in (*builder.nodes, *nodes)})
        ends = [n for n in nodes if not part.consumers[n.name] and n.name not in self.guarded]
        fetched = [ref for node in ends for ref in self._results(node, builder)]
        fed = [Ref(n.name) for n in part.nodes.values() if n.op == "Placeholder"]
        fed = [ref for ref in fed if ref not in dict(self.meta.assets)]
        # What loading needs stays as it is, until `prune` has seen what is in use.
        whole = {name: node for name, node in graph.nodes.items() if name in self.loading}
        whole |= {node.name: node for node in (*builder.nodes, *nodes)}
        meta = self.meta.with_graphs([only(replace(graph, nodes=whole), whole)])
        model = with_collections_filtered(replace(self.model, metagraphs=(meta,)), graph)
        return self._with_signature(model, fed, fetched)

    def _needs(self, name: str) -> Iterator[str]:
        graph = self.meta.graph
        for ref in graph.nodes[name].inputs:
            is_cut = ref.node in self.work and graph.dtype(ref) not in _OPAQUE
            if (
                not is_cut
                or name in self.loading
                or dtypes.is_reference(graph.dtype(ref))
                or ref.node in self.guarded
            ) or (has(graph.nodes[ref.node].op, Trait.TF1_FLOW) and name in self.guarded):
                yield ref.node
        yield from filter(self.guarded.__contains__, graph.nodes[name].controls)

    def _results(self, node: Node, builder: Builder) -> list[Ref]:
        """A node that gives no data is run by waiting for it."""
        refs = [ref for ref in node.outputs() if self.meta.graph.dtype(ref) not in _OPAQUE]
        if refs:
            return refs[:1] if has(node.op, Trait.TF1_FLOW) else refs
        return [
            builder.add(
                "Identity", builder.constant(0), name="done", controls=[node.name], T=dtypes.INT32
            )
        ]

    def _with_signature(self, model: Model, fed: list[Ref], fetched: list[Ref]) -> PassContext:
        """Tensors keep the keys that they had, and the signature the name of the first."""
        graph = model.metagraphs[0].graph
        old = next(iter(self.meta.signatures.values()), Signature("", {}, {}))

        def infos(
            refs: list[Ref], known: Collection[tuple[str, TensorInfo]], stem: str
        ) -> dict[str, TensorInfo]:
            keys = {info.refs: key for key, info in known}
            names = Names(keys.values())
            return {
                keys.get((ref,)) or names.fresh(stem): TensorInfo(
                    (ref,),
                    dtypes.base(graph.dtype(ref)),
                    graph.nodes[ref.node].attr("shape") if ref in fed else self.shapes[ref].sizes,
                )
                for ref in refs
            }

        new = replace(
            old,
            inputs=infos(fed, old.inputs.items(), "input"),
            outputs=infos(fetched, old.outputs.items(), "output"),
        )

        def declare(proto: Message) -> None:
            for name in self.meta.signatures:
                del proto.signature_def[name]
            own = proto.signature_def[new.name]
            own.method_name = "tensorflow/serving/predict"
            for side, held in ((new.inputs, own.inputs), (new.outputs, own.outputs)):
                for key, info in side.items():
                    held[key].name, held[key].dtype = str(info.refs[0]), info.dtype
                    encode_shape(info.shape, held[key].tensor_shape)

        return PassContext(with_metagraph_def(model, declare) if new.name else model, (new,), True)


def without_loading(model: Model) -> Model:
    """The model with only what its signatures run: no saver, init op, asset or checkpoint."""
    meta = model.metagraphs[0]
    if not (meta.signatures and (meta.restore_nodes or meta.init_nodes)):
        return model
    named = (ref.node for s in meta.signatures.values() for ref in (*s.fed, *s.fetched))
    graph = only(meta.graph, meta.graph.upstream(named))

    def drop(proto: Message) -> None:
        proto.ClearField("asset_file_def")
        proto.ClearField("collection_def")

    bare = trimmed(model, meta.with_graphs([graph]), meta.signatures, None)
    assets = {bare.files.folder / "assets"} if bare.files.folder else set()
    files = replace(bare.files, omitted=bare.files.omitted | assets)
    return with_metagraph_def(replace(bare, files=files), drop)


def inlined(model: Model, *, every_call: bool) -> Model:
    """The model with its top-level calls inlined; without `every_call`, not the compiled ones."""
    meta = model.metagraphs[0]
    named = [ref.node for s in meta.signatures.values() for ref in (*s.fed, *s.fetched)]
    library = meta.with_graphs(map(_with_ports, meta.functions.values()))
    flat = flattened(
        library if every_call else inlinable(library), meta.graph, work_nodes(meta), named
    )
    if flat is meta.graph:
        return model
    nodes = (replace(n, spec=None) if n.spec is _STAND_IN else n for n in flat.nodes.values())
    return replace(model, metagraphs=(meta.with_graphs([flat.with_nodes(nodes)]),))


def _with_ports(function: Graph) -> Graph:
    """A custom op's outputs have only names. If just one is in use, take it for the first."""
    refs = [ref for node in function.nodes.values() for ref in node.inputs]
    names: dict[str, set[str]] = {}
    for ref in (ref for ref in (*refs, *(r.ref for r in function.results)) if ref.spelling):
        names.setdefault(ref.node, set()).add(ref.spelling.partition(":")[0])

    def ported(ref: Ref) -> Ref:
        is_plain = ref.spelling and len(names[ref.node]) == 1
        return Ref(ref.node, Ref.parse(ref.spelling).port) if is_plain else ref

    if all(node.spec for node in function.nodes.values()):
        return function
    results = tuple(result._replace(ref=ported(result.ref)) for result in function.results)
    # Inlining leaves a function alone if a node of it has no definition.
    nodes = (
        rewired(
            replace(n, spec=_STAND_IN) if not n.spec and len(names.get(n.name, ())) < 2 else n,
            ported,
        )
        for n in function.nodes.values()
    )
    return replace(function.with_nodes(nodes), results=results)


def opened(model: Model) -> Iterator[Model]:
    """For each function of a top-level loop or branch, the model that just calls it once."""
    meta = model.metagraphs[0]
    for node in (node for node in meta.graph.nodes.values() if node.op in BRANCH_OPS | WHILE_OPS):
        inputs = bound_inputs(meta, node) or ()
        for function in filter(None, map(meta.functions.get, meta.callees(node))):
            types = [result.dtype for result in function.results]
            if types == list(node.output_dtypes()):
                call = with_op(node, max(CALL_OPS), inputs, f=function.name, Tout=types)
                call = call.with_attrs(Tin=[dtypes.base(meta.graph.dtype(ref)) for ref in inputs])
                graph = replace(meta.graph, nodes={**meta.graph.nodes, node.name: call})
                yield replace(model, metagraphs=(meta.with_graphs([graph]),))
