"""From --tags, --signature, --inputs and --outputs to the signatures that a command works on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from graphpass.analysis.control_flow import inside_control_flow
from graphpass.ir import Graph, MetaGraph, Model, Ref, Signature, TensorInfo
from graphpass.ir.attrs import Shape
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.families import (
    EXIT_OPS,
    PLACEHOLDER_OPS,
    VARIABLE_OPS,
    WHILE_OPS,
)

NO_SIGNATURE = (
    "has no signature, so TF Serving could not call it; export it again with "
    "tf.saved_model.save(model, FOLDER, signatures=FUNCTION), or in Keras with model.export(FOLDER)"
)


@dataclass(frozen=True)
class Selection:
    """What the user chose; empty fields take the defaults."""

    tags: tuple[str, ...] | None = None
    signatures: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    @property
    def narrows(self) -> bool:
        """Whether the user chose among what one MetaGraph computes."""
        return bool(self.signatures or self.inputs or self.outputs)


def lacks_signatures(model: Model) -> bool:
    return model.kind == "savedmodel" and not any(meta.signatures for meta in model.metagraphs)


def select(model: Model, selection: Selection) -> tuple[MetaGraph, tuple[Signature, ...]]:
    """The chosen MetaGraph and its chosen signatures."""
    meta = model.metagraph(selection.tags)
    return meta, select_signatures(model, meta, selection)


def select_signatures(model: Model, meta: MetaGraph, selection: Selection) -> tuple[Signature, ...]:
    """The chosen signatures of `meta`, or an unnamed one whose keys are tensor names."""
    by_tensors = bool(selection.inputs or selection.outputs)
    if selection.signatures and by_tensors:
        raise OptionError("--signature cannot be combined with --inputs or --outputs; use one")
    for name in selection.signatures:
        if name not in meta.signatures:
            step = "choose from " + listed(meta.signatures, 20) if meta.signatures else ""
            raise OptionError(
                f"{model.label} has no signature {printable(name)}; "
                f"{step or 'it has none, so use --inputs and --outputs'}"
            )
    if by_tensors or not meta.signatures:
        return (_tensor_signature(model, meta, selection),)
    chosen = tuple(
        meta.signatures[n] for n in dict.fromkeys(selection.signatures or meta.signatures)
    )
    for signature in chosen:
        for ref in (*signature.fed, *signature.fetched):
            if ref.node not in meta.graph.nodes:
                raise OptionError(
                    f"{model.label}: signature {printable(signature.name)} names {printable(ref)}, "
                    "which does not exist; export the model again, or choose with --signature"
                )
    return chosen


def _tensor_signature(model: Model, meta: MetaGraph, selection: Selection) -> Signature:
    graph = meta.graph
    inputs = [_named_tensor(model, meta, text, "--inputs") for text in selection.inputs]
    outputs = [_named_tensor(model, meta, text, "--outputs") for text in selection.outputs]
    outputs = outputs or default_outputs(meta)
    needed = graph.upstream((ref.node for ref in outputs if ref not in inputs), set(inputs))
    supplied = {ref for ref, _ in meta.assets}
    unfed = [
        Ref(name)
        for name, node in graph.nodes.items()
        if name in needed and node.op in PLACEHOLDER_OPS and Ref(name) not in {*inputs, *supplied}
    ]
    if inputs and unfed:
        if selection.outputs:
            raise OptionError(
                f"{model.label}: the outputs also need {listed(map(str, unfed))}; "
                "add that to --inputs"
            )
        # The default outputs are then those that the given inputs suffice for.
        blocked = graph.downstream(ref.node for ref in unfed)
        outputs, unfed = [ref for ref in outputs if ref.node not in blocked], []
        if not outputs:
            raise OptionError(f"{model.label}: no sink follows from --inputs alone; pass --outputs")
    return Signature("", _infos(meta, [*inputs, *unfed]), _infos(meta, outputs))


def housekeeping(meta: MetaGraph) -> set[str]:
    """The top-level nodes that save, restore or initialise, and what only follows from them."""
    graph = meta.graph
    roots = [*meta.init_nodes, *meta.restore_nodes, *meta.save_nodes]
    if any(has(op, Trait.CHECKPOINT) for op in meta.ops):
        roots += meta.nodes_running(lambda node: has(node.op, Trait.CHECKPOINT))
    inspections = graph.nodes_of(lambda op: has(op, Trait.INSPECTS_VARIABLE))
    roots += (node.name for node in inspections if node.output_dtypes())
    if writes := graph.nodes_of(lambda op: has(op, Trait.ASSIGNS | Trait.FILLS_TABLE)):
        inputs = graph.nodes_of(PLACEHOLDER_OPS.__contains__)
        from_requests = graph.downstream(node.name for node in inputs)
        for name in (node.name for node in writes):
            # An assignment whose result something reads is part of the computation.
            read = any(graph.nodes[c].op != "NoOp" for c in graph.consumers[name])
            if not read and name not in from_requests:
                roots.append(name)
    return graph.downstream(roots)


def default_outputs(meta: MetaGraph) -> list[Ref]:
    """The tensors of sinks, other than savers, initialisers and nodes that nothing uses."""
    graph = meta.graph
    skipped = housekeeping(meta)
    sinks = [
        node
        for name, node in graph.nodes.items()
        if name not in skipped and not graph.consumers[name]
    ]

    def is_idle(name: str) -> bool:
        """An unused input, constant or variable, or a plain read of one."""
        node = graph.nodes[name]
        while node.op in ("Identity", "ReadVariableOp") and node.inputs and not node.controls:
            node = graph.nodes[node.inputs[0].node]
            if node.op in PLACEHOLDER_OPS:
                return False
        return node.op in VARIABLE_OPS or (not node.inputs and node.op != "NoOp")

    sinks = [node for node in sinks if not is_idle(node.name)] or sinks
    # An unused Switch is left over from a conditional, and one of its outputs is always dead.
    refs = [
        ref
        for node in sinks
        if node.op not in ("Switch", "RefSwitch")
        for ref in (node.outputs() if node.spec else (Ref(node.name),))
        if graph.dtype(ref) not in (dtypes.RESOURCE, dtypes.VARIANT)
    ]
    # A graph dumped from a running session marks its fetches.
    refs += [ref for node in sinks if node.op == "_Retval" for ref in node.inputs]
    maybe_dead = inside_control_flow(graph)
    return [ref for ref in refs if ref.node not in maybe_dead]


def plain_ends(graph: Graph) -> set[str]:
    """The nodes that nothing reads, less the unused ends of loops and branches."""
    guarded = inside_control_flow(graph)
    sources = {
        name: graph.nodes[graph.copied_from(Ref(name)).node]
        for name, node in graph.nodes.items()
        if not graph.consumers[name] and name not in guarded
    }
    return {name for name, source in sources.items() if source.op not in EXIT_OPS | WHILE_OPS}


def names_later_tensors(meta: MetaGraph, selection: Selection) -> bool:
    """Whether --inputs or --outputs has a key, or another name than that of a top-level node."""
    keys = {key for signature in meta.signatures.values() for key in signature.outputs}
    names = (Ref.parse(text).node for text in (*selection.inputs, *selection.outputs))
    return not keys.isdisjoint(selection.outputs) or not all(
        map(meta.graph.nodes.__contains__, names)
    )


def _named_tensor(model: Model, meta: MetaGraph, text: str, flag: str) -> Ref:
    """By its name, its key, or a unique ending. An inner one has been inlined by now."""
    ref, graph = Ref.parse(text.strip()), meta.graph
    node = graph.nodes.get(ref.node)
    if node is not None and (node.spec is None or ref.port < len(node.output_dtypes())):
        return ref
    sides = (s.inputs if flag == "--inputs" else s.outputs for s in by_preference(meta))
    if info := next((side[text] for side in sides if text in side), None):
        return info.refs[0]
    from graphpass.analysis.tensor_paths import TensorPaths

    try:
        found, port = TensorPaths(replace(meta, functions={}), graph.nodes).find(text)
    except OptionError as error:
        raise OptionError(f"{model.label}: {flag} names {printable(text)}, {error}") from None
    return Ref(found.path, port)


def by_preference(meta: MetaGraph) -> list[Signature]:
    """The signatures, with the one that TF Serving takes by default first."""
    return sorted(meta.signatures.values(), key=lambda one: one.name != "serving_default")


def _infos(meta: MetaGraph, refs: Iterable[Ref]) -> dict[str, TensorInfo]:
    graph = meta.graph
    return {
        str(ref): TensorInfo((ref,), dtypes.base(graph.dtype(ref)), declared_shape(meta, ref))
        for ref in refs
    }


def declared_shape(meta: MetaGraph, ref: Ref) -> Shape:
    """The shape that a top-level placeholder declares, or that the export recorded."""
    node = meta.graph.nodes[ref.node]
    if node.op in PLACEHOLDER_OPS or node.op == "PlaceholderWithDefault":
        shape: Shape = node.attr("shape")
        # Up to producer version 21, an empty shape meant an unknown one.
        legacy = (
            shape == () and node.op == "Placeholder" and meta.graph_source.versions.producer <= 21
        )
        if shape is not None and not legacy:
            return shape
    recorded = node.attr("_output_shapes") or ()
    found: Shape = recorded[ref.port] if ref.port < len(recorded) else None
    return found


def signature_shape(meta: MetaGraph, info: TensorInfo, ref: Ref) -> Shape:
    """What a signature and the graph together say of one tensor of an input or an output."""
    stated, actual = info.shape if info.encoding == "dense" else None, declared_shape(meta, ref)
    # Old signatures write an empty shape for an unknown one, so the graph has the last word.
    if actual is None:
        return stated or None
    if stated is None or len(stated) != len(actual):
        return actual
    return tuple(one if other is None else other for one, other in zip(stated, actual, strict=True))
