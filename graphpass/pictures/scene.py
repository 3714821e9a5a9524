"""Every node that a picture can show, with what is to be said of it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphpass.analysis.cost import Costs
from graphpass.analysis.selection import default_outputs
from graphpass.analysis.shapes import infer_shapes
from graphpass.devices.clusters import cluster_of, clusters_in
from graphpass.devices.hosts import REPLICA_ATTR
from graphpass.diffing import Detail
from graphpass.diffing.labelling import cluster_functions
from graphpass.ir import Graph, MetaGraph, Node, Ref, Signature
from graphpass.ir.limits import MAX_CALL_DEPTH
from graphpass.ir.walks import reachable
from graphpass.messages import steps
from graphpass.ops import Trait, has
from graphpass.pictures.edge_shapes import EdgeShapes, Size
from graphpass.pictures.loops import Scopes, looped_scopes, scopes_of
from graphpass.schema import dtypes
from graphpass.schema.families import PLACEHOLDER_OPS, VARIABLE_OPS

NOT_SERVING = "savers, initialisers and other nodes that no request runs"
UNUSED = "unused nodes"

_SOURCES = VARIABLE_OPS | {"Const", "HostConst", "HashTable"}
_CARRYING = Trait.COPY | Trait.GATE | Trait.TPU_COPY | Trait.CONVERTS | Trait.RESHAPES


class Link(NamedTuple):
    """An edge into an item. `tensor` is its dtype and shape, and None for a control edge."""

    source: int
    tensor: str | None
    status: str = "same"
    port: int = 0


@dataclass(slots=True, eq=False)
class Item:
    """One node. It stands in the scopes of `path`, within `frame` if it has one.

    `fixed` marks a constant, a variable or a read of one, which is folded into its user. `role` is
    "input", "output" or "cluster", for the call of the sheet `cluster`. `opens` lists the sheets
    that it runs. `key` is an output's name in its signature. `work` is its own, without that of
    the sheets that it runs. `evidence` is one of `evidence.LEVELS`, or empty. The first
    `moving_details` of its details are only what moving entails. `kinds` has each change that a
    diff counts here. `outputs` are types, and `texts` stand in for those of attributes.
    """

    node: Node
    sheet: int
    path: tuple[str, ...]
    links: list[Link] = field(default_factory=list)
    frame: str = ""
    fixed: bool = False
    role: str = ""
    opens: tuple[int, ...] = ()
    cluster: int | None = None
    key: str = ""
    hue: int | None = None
    outputs: tuple[str, ...] = ()
    texts: Mapping[str, str] = field(default_factory=dict)
    is_served: bool = False
    old_name: str = ""
    kinds: tuple[str, ...] = ()
    status: str = "same"
    moved: bool = False
    moving_details: int = 0
    minor: bool = False
    reason: str = ""
    work: int = 0
    evidence: str = ""
    notes: tuple[str, ...] = ()
    details: tuple[Detail, ...] = ()

    @property
    def doors(self) -> tuple[int, ...]:
        """The sheets behind its box. A cluster leads, past any batching around it."""
        return self.opens if self.cluster is None else (self.cluster, *self.opens)


@dataclass(eq=False)
class Sheet:
    """One graph. `cluster` is set for a function that is one cluster, and says which kind."""

    name: str
    title: str
    items: dict[str, int] = field(default_factory=dict)
    removed: list[int] = field(default_factory=list)
    cluster: str = ""
    status: str = "same"
    alias: str = ""
    loops: set[Scopes] = field(default_factory=set)

    def members(self) -> list[int]:
        return [*self.items.values(), *self.removed]


@dataclass(eq=False)
class Scene:
    """`frames` has a line about each frame that is a cluster. `tops` are the top-level sheets.

    `metas` and `named` give each of those its MetaGraph, and its sheets by name. `was` finds a node
    of BEFORE by AFTER's tags, its function and its name. `planned` has each planned cluster's
    items, of which a copied one is drawn only once.
    """

    items: list[Item] = field(default_factory=list)
    sheets: list[Sheet] = field(default_factory=list)
    frames: dict[str, str] = field(default_factory=dict)
    tops: list[int] = field(default_factory=list)
    metas: dict[int, MetaGraph] = field(default_factory=dict)
    named: dict[int, dict[str, Sheet]] = field(default_factory=dict)
    was: dict[tuple[tuple[str, ...], str, str], int] = field(default_factory=dict)
    planned: dict[str, list[int]] = field(default_factory=dict)
    sizes: dict[str, Size] = field(default_factory=dict)
    changes: Counter[str] = field(default_factory=Counter)
    """The counts of the diff's headline, by kind."""
    total_work: int = 0
    is_timed: bool = False
    """Whether `work` is time that was measured, and no estimate."""

    def find(self, top: int, function: str, name: str) -> int | None:
        sheet = self.named[top].get(function)
        return sheet.items.get(name) if sheet else None

    def add(self, item: Item) -> int:
        self.items.append(item)
        return len(self.items) - 1


def add_metagraph(
    scene: Scene, meta: MetaGraph, suffix: str = "", chosen: Sequence[Signature] = ()
) -> dict[str, Sheet]:
    """Add a sheet for each graph, and return them by name.

    `suffix` tells MetaGraphs apart. What the `chosen` signatures, or all, do not run is set aside.
    """
    steps.begin("drawing")
    numbers, whole, aliases = {}, cluster_functions(meta), meta.aliases
    scene.tops.append(top := len(scene.sheets))
    for graph in meta.graphs():
        numbers[graph.name] = len(scene.sheets)
        title = (graph.name or "top-level graph") + suffix
        scene.sheets.append(sheet := Sheet(graph.name, title, alias=aliases.get(graph.name, "")))
        for cluster in clusters_in(graph):
            copies = f", {cluster.replicas} replicas" if cluster.replicas > 1 else ""
            cores = cluster.metadata.attr("num_cores_per_replica") if cluster.metadata else 1
            if isinstance(cores, int) and cores > 1:
                copies += f" of {cores} cores"
            if graph.name in whole:
                sheet.cluster = f"TPU cluster{copies}"
            elif cluster.metadata:
                scene.frames[cluster.name] = f"TPU cluster{copies}"
        if graph.name in whole and not sheet.cluster:
            sheet.cluster = "replica"
    shapes = EdgeShapes(meta)
    fixed_args: dict[str, set[str]] = {}
    for name in dict.fromkeys(
        ["", *meta.functions_under(meta.graph.nodes.values()), *meta.functions]
    ):
        graph, sheet = meta.functions[name] if name else meta.graph, scene.sheets[numbers[name]]
        tensors, fixed = shapes.of(graph), fixed_nodes(graph, fixed_args.get(name, ()))
        paths, sheet.loops = looped_scopes(graph)
        for node in graph.nodes.values():
            item = new_item(node, numbers[name], node.name in fixed)
            item.path = paths.get(node.name, item.path)
            item.outputs = tuple(tensors.get(ref, "") for ref in node.outputs())
            item.opens = tuple(numbers[c] for c in meta.callees(node) if c in meta.functions)
            if name not in whole and (frame := cluster_of(node)) and frame in scene.frames:
                item.frame = frame
            runs = meta.callees(node)
            # With length buckets, a Case chooses among several batchers of one cluster.
            if node.op == "BatchFunction" or (node.op == "Case" and _batches(meta, runs)):
                runs += tuple(meta.functions_under([node]))
            item.cluster = next((numbers[c] for c in runs if c in whole), None)
            item.role = "" if item.cluster is None else "cluster"
            for callee in (meta.functions[scene.sheets[number].name] for number in item.opens):
                if len(node.inputs) - (node.op == "TPUPartitionedCall") == len(callee.args):
                    given = zip(callee.args, node.inputs, strict=False)
                    fixed_args.setdefault(callee.name, {a for a, r in given if r.node in fixed})
            sheet.items[node.name] = scene.add(item)
        for node in graph.nodes.values():
            scene.items[sheet.items[node.name]].links = links_of(node, sheet.items, tensors)
        _mark_ends(scene, sheet, meta, graph, chosen or list(meta.signatures.values()))
    _mark_served(scene, top)
    for function, name, key in _output_keys(meta):
        item = scene.items[scene.sheets[numbers[function]].items[name]]
        item.key = item.key or key
    scene.metas[top] = meta
    scene.named[top] = {name: scene.sheets[number] for name, number in numbers.items()}
    scene.sizes |= shapes.sizes
    _weigh(scene, top)
    return scene.named[top]


def _mark_served(scene: Scene, top: int) -> None:
    def served(sheet: int) -> Iterator[Item]:
        items = (scene.items[index] for index in scene.sheets[sheet].items.values())
        return (item for item in items if item.frame != NOT_SERVING)

    for sheet in reachable([top], lambda at: (n for item in served(at) for n in item.opens)):
        for item in served(sheet):
            item.is_served = True


def _batches(meta: MetaGraph, branches: Sequence[str]) -> bool:
    graphs = [meta.functions[name] for name in branches if name in meta.functions]
    batchers = {n.attr("f") for g in graphs for n in g.nodes.values() if n.op == "BatchFunction"}
    return len(batchers) == 1


def _weigh(scene: Scene, top: int) -> None:
    """Count the work of what requests run, as a plan does."""
    meta, items = scene.metas[top], scene.sheets[top].items.values()
    served = (scene.items[index] for index in items)
    nodes = [item.node for item in served if item.frame != NOT_SERVING]
    # Shares of different MetaGraphs cannot be compared, so only the first has them.
    if top == scene.tops[0] and not meta.graph.cyclic:
        mark_work(scene, Costs(meta).spread(nodes, infer_shapes(meta, meta.graph)))


def mark_work(scene: Scene, amounts: Mapping[tuple[str, str], int]) -> None:
    """Give the nodes of the first MetaGraph these shares, by function and name, and others none."""
    for item in scene.items:
        item.work = 0
    for place, amount in amounts.items():
        if (index := scene.find(scene.tops[0], *place)) is not None:
            scene.items[index].work = amount
    scene.total_work = sum(amounts.values())


def _output_keys(meta: MetaGraph) -> Iterator[tuple[str, str, str]]:
    """Each function and node through which a signature's output is handed out, with its key."""
    for signature in meta.signatures.values():
        for key, info in signature.outputs.items():
            graph, ref = meta.graph, info.refs[0] if info.refs else Ref("")
            for _ in range(MAX_CALL_DEPTH):
                if (node := graph.nodes.get(ref.node)) is None:
                    break
                yield graph.name, node.name, key
                if (callee := meta.callee(node)) and ref.port < len(callee.results):
                    graph, ref = callee, callee.results[ref.port].ref
                else:
                    ref = node.inputs[0] if node.op == "Identity" and node.inputs else Ref("")


def new_item(node: Node, sheet: int, fixed: bool) -> Item:
    return Item(node, sheet, scopes_of(node.name), fixed=fixed)


def carries(node: Node) -> bool:
    """Whether it hands on its operand, perhaps in another type or shape."""
    return has(node.op, _CARRYING) or node.op == "ReadVariableOp"


def links_of(node: Node, items: Mapping[str, int], tensors: Mapping[Ref, str]) -> list[Link]:
    refs = (ref for ref in node.inputs if ref.node in items)
    data = (Link(items[ref.node], tensors.get(ref, ""), port=ref.port) for ref in refs)
    return [*data, *(Link(items[name], None) for name in node.controls if name in items)]


def fixed_nodes(graph: Graph, arguments: Iterable[str] = ()) -> set[str]:
    fixed = set(arguments)
    for name in graph.order:
        node = graph.nodes[name]
        if (
            node.op in _SOURCES
            or (not node.inputs and node.output_dtypes() == (dtypes.RESOURCE,))
            or (carries(node) and all(ref.node in fixed for ref in node.inputs))
        ):
            fixed.add(name)
    return fixed


def replica_of(node: Node) -> int | None:
    number = node.attr(REPLICA_ATTR)
    return number if isinstance(number, int) else None


def _mark_ends(
    scene: Scene, sheet: Sheet, meta: MetaGraph, graph: Graph, chosen: Sequence[Signature]
) -> None:
    """Mark inputs and outputs, and set aside what no request runs."""
    inputs: Sequence[str] = graph.args
    outputs = [result.ref.node for result in graph.results]
    if not graph.name:
        fed = [ref for signature in chosen for ref in signature.fed]
        fetched = [ref for signature in chosen for ref in signature.fetched]
        outputs = [ref.node for ref in fetched or default_outputs(meta)]
        needed = graph.upstream(outputs, set(fed))
        inputs = [ref.node for ref in fed] or [
            n for n in needed if graph.nodes[n].op in PLACEHOLDER_OPS
        ]
        needed.update(inputs)
        for name in graph.nodes.keys() - needed if outputs else ():
            item = scene.items[sheet.items[name]]
            item.frame = item.frame or NOT_SERVING
    for role, names in (("output", outputs), ("input", inputs)):
        for item in (scene.items[sheet.items[name]] for name in names if name in sheet.items):
            if not item.fixed and not item.opens:
                item.role = role
