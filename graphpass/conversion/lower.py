"""Turn a TPU inference model into one that stock TensorFlow runs on a CPU."""

from collections.abc import Callable, Collection
from dataclasses import replace

from graphpass.conversion.fed_tensors import with_feeds_shielded
from graphpass.conversion.unroll_replicas import CROSS_REPLICA_OPS, unroll_replicas
from graphpass.conversion.xla_calls import with_xla_calls
from graphpass.devices.clusters import (
    CLUSTER_ATTR,
    OUTSIDE_ATTR,
    REPLICATION_ATTR,
    cluster_nodes,
    cluster_of,
    clusters_in,
    formed_clusters,
    uses_tpu,
)
from graphpass.ir import Graph, MetaGraph, Model, Node, Ref, make_node
from graphpass.ir.edit import Builder, Names, identity, recolocated, without_orphans
from graphpass.ir.marks import COMPILED_ATTR, UNOPTIMISED, UNSPECIALISED, WATCHES_ATTR
from graphpass.ir.tensors import make_constant
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import printable
from graphpass.ops import Trait, has
from graphpass.ops.stablehlo.call import emulated
from graphpass.schema import dtypes
from graphpass.schema.families import is_tpu_op

_TPU_ATTRS = (
    *(CLUSTER_ATTR, REPLICATION_ATTR, "_pivot_for_cluster", "_tpu_compilation_status"),
    *("_tpu_input_identity", "_tpu_output_identity", OUTSIDE_ATTR),
    *("_xla_compile_device_type", "_XlaSharding", "_XlaShardingV2"),
)
_TRAINING = "is part of a TPU training graph, which takes its data from queues and not from inputs"
_COMPILED = "shows that the TPU runtime has already compiled this graph; lower the exported model"


def lower_model(model: Model, only: Collection[MetaGraph] = ()) -> Model:
    """`model` with every TPU construct emulated by plain ops, and without the `tpu` tag.

    `only` limits it to some MetaGraphs. One whose tags would then equal another's is tagged
    `lowered` instead. Raises NotApplicableError for what cannot be emulated.
    """
    metas = []
    for meta in model.metagraphs:
        if only and meta not in only:
            metas.append(meta)
            continue
        tags = tuple(tag for tag in meta.tags if tag != "tpu")
        if tags != meta.tags and any(set(tags) == set(other.tags) for other in model.metagraphs):
            tags += ("lowered",)
        try:
            metas.append(replace(_lower_metagraph(meta) if uses_tpu(meta) else meta, tags=tags))
        except NotApplicableError as error:
            raise NotApplicableError(f"{model.label} cannot be lowered: {error}") from error
    return replace(model, metagraphs=tuple(metas))


def _lower_metagraph(meta: MetaGraph) -> MetaGraph:
    for graph in meta.graphs():
        for node in graph.nodes.values():
            _require_emulable(meta, graph, node)
    given = meta
    on_tpu = {node for cluster in formed_clusters(meta) for node in cluster_nodes(meta, cluster)}
    meta = meta.with_each_node(lambda node: emulated(node) if node in on_tpu else node)
    meta = meta.with_each_node(lambda n: _nothing_watched(n) if WATCHES_ATTR in n.attrs else n)
    fed = [ref for signature in meta.signatures.values() for ref in signature.fed]
    launches = [name for name, node in meta.graph.nodes.items() if node.op == "TPUPartitionedCall"]
    meta = meta.with_graphs([with_feeds_shielded(meta.graph, fed, launches)])
    unrolled = []
    for graph in meta.graphs():
        # Clusters are found afresh because unrolling one inlines calls and renames nodes.
        for name in [cluster.name for cluster in clusters_in(graph) if cluster.metadata]:
            graph = unroll_replicas(meta, graph, name)
        unrolled.append(graph)
    lowered = without_orphans(given, meta.with_graphs(unrolled))
    names, graphs = Names(lowered.functions), list[Graph]()
    for graph in map(_lower_graph, lowered.graphs()):
        compiled = [name for name, node in graph.nodes.items() if COMPILED_ATTR in node.attrs]
        graphs += with_xla_calls(graph, compiled, names) if compiled else [graph]
    return lowered.with_graphs(graphs)


def _require_emulable(meta: MetaGraph, graph: Graph, node: Node) -> None:
    known = node.op in _REPLACEMENTS or node.op in CROSS_REPLICA_OPS or node.op in meta.functions
    if known or not is_tpu_op(node.op):
        return
    if node.op.startswith(("Infeed", "Outfeed", "Prelinearize")):
        cause = f"{_TRAINING}; export the model for inference"
    elif node.op.lstrip("_").startswith(("TPUCompile", "TPUExecute", "TPUDummyInput")):
        cause = _COMPILED
    else:
        cause = "has no counterpart on a CPU; export the model without it"
    where = f" in function {printable(graph.name)}" if graph.name else ""
    raise NotApplicableError(f"node {printable(node.name)}{where} ({printable(node.op)}) {cause}")


def _lower_graph(graph: Graph) -> Graph:
    builder = Builder(Names(graph.nodes))
    nodes = []
    for node in graph.nodes.values():
        if node.op in _REPLACEMENTS:
            new = _REPLACEMENTS[node.op](node, builder.within(node.name))
            node = replace(new, controls=node.controls, origin=node.origin)
        elif cluster_of(node) is not None or "TPU" in node.device.upper():
            node = replace(node, device="")
        if has(node.op, Trait.CONTRACTION) and node.attr("T") == dtypes.BFLOAT16:
            node = _summed_in_float32(node.without_attrs(*_TPU_ATTRS), builder.within(node.name))
        nodes.append(node.without_attrs(*_TPU_ATTRS))
    if all(new is old for new, old in zip(nodes, graph.nodes.values(), strict=True)):
        return graph
    lowered = graph.with_nodes([*nodes, *builder.nodes])
    if clusters_in(graph):
        lowered = replace(
            lowered,
            attrs={k: v for k, v in graph.attrs.items() if k not in (UNOPTIMISED, UNSPECIALISED)},
        )
    # What only chose a core goes, unless something still names it.
    named = set(lowered.exits())
    gone = {
        name
        for name, node in graph.nodes.items()
        if node.op == "TPUOrdinalSelector" and not lowered.consumers[name] and name not in named
    }
    return lowered.with_nodes(
        recolocated(node, lambda name: None if name in gone else name)
        for name, node in lowered.nodes.items()
        if name not in gone
    )


def _summed_in_float32(node: Node, builder: Builder) -> Node:
    """A TPU multiplies bfloat16 and adds in float32. Some CPU kernels would add in bfloat16."""
    narrow, wide = dtypes.BFLOAT16, dtypes.FLOAT32
    marks = {key: value for key, value in node.attrs.items() if key == COMPILED_ATTR}
    inputs = tuple(
        builder.add("Cast", ref, SrcT=narrow, DstT=wide, **marks) if dtype == narrow else ref
        for ref, dtype in zip(node.inputs, node.input_dtypes(), strict=False)
    )
    name = builder.names.fresh(f"{builder.scope}float32")
    builder.nodes.append(replace(node.with_attrs(T=wide), name=name, inputs=inputs, origin=None))
    rounded = make_node(node.name, "Cast", [Ref(name)], SrcT=wide, DstT=narrow, **marks)
    return replace(rounded, origin=node.origin)


def _plain_call(node: Node, _: Builder) -> Node:
    attrs = {
        key: node.attrs[key] for key in ("Tin", "Tout", "f", "_output_shapes") if key in node.attrs
    }
    return make_node(node.name, "StatefulPartitionedCall", node.inputs[:-1]).with_attrs(**attrs)


def _first_input(node: Node, _: Builder) -> Node:
    return identity(node.name, node.inputs[:1], [node.attr("T")])


def _replicated_output(node: Node, _: Builder) -> Node:
    """Unrolling has given it one input for each replica."""
    if node.attr("num_replicas") != len(node.inputs):
        raise NotApplicableError(
            f"node {printable(node.name)} has {node.attr('num_replicas')} outputs, but its input "
            "comes from no cluster of so many replicas; `graphpass audit` shows the wiring"
        )
    return identity(node.name, node.inputs, [node.attr("T")] * len(node.inputs))


def _partitioned_input(node: Node, builder: Builder) -> Node:
    dims = node.attr("partition_dims") if node.op.endswith("V2") else None
    split = [axis for axis, ways in enumerate(dims or ()) if ways > 1]
    split = (
        [node.attr("partition_dim")] if dims is None and node.attr("partition_dim") >= 0 else split
    )
    if not split or len(node.inputs) == 1:
        return _first_input(node, builder)
    if len(split) > 1 or node.attr("T") == dtypes.RESOURCE:
        raise NotApplicableError(
            f"node {printable(node.name)} joins a sharded variable or several sharded axes; "
            "export the model with whole inputs"
        )
    inputs = [*node.inputs, builder.constant(split[0])]
    return make_node(node.name, "ConcatV2", inputs, N=len(node.inputs), T=node.attr("T"))


def _nothing(node: Node, _: Builder) -> Node:
    return make_node(node.name, "NoOp")


def _nothing_watched(node: Node) -> Node:
    """A plain call reads its variables each time."""
    return replace(make_constant(node.name, dtypes.FLOAT32, [0], ()), controls=node.controls)


def _empty_string(node: Node, _: Builder) -> Node:
    return make_constant(node.name, dtypes.STRING, [b""], ())


_REPLACEMENTS: dict[str, Callable[[Node, Builder], Node]] = {
    "TPUPartitionedCall": _plain_call,
    "TPUOrdinalSelector": lambda node, _: make_constant(node.name, dtypes.INT32, [0], (1,)),
    "TPUReplicateMetadata": _nothing,
    "TPUReplicatedInput": _first_input,
    "TPUReplicatedOutput": _replicated_output,
    "TPUPartitionedInput": _partitioned_input,
    "TPUPartitionedInputV2": _partitioned_input,
    "TPUCompilationResult": _empty_string,
    "ConfigureDistributedTPU": _empty_string,
    "ShutdownDistributedTPU": _nothing,
    "XlaSharding": _first_input,
}
