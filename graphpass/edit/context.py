"""A model to edit, with the nodes that callers and loaders know by name."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from graphpass.analysis.selection import Selection, select_signatures
from graphpass.ir import Graph, MetaGraph, Model, Node, Ref, Signature
from graphpass.ir.edit import without_orphans
from graphpass.messages.wording import printable


@dataclass(frozen=True)
class PassContext:
    """A model of one MetaGraph. `is_narrowed` says that the user picked the `chosen` signatures."""

    model: Model
    chosen: tuple[Signature, ...]
    is_narrowed: bool = False
    timeout: float = 300.0
    ends: Selection = field(default_factory=Selection)
    """--inputs and --outputs, where they are keys or inner tensors, for `prune` to look up."""

    @property
    def meta(self) -> MetaGraph:
        return self.model.metagraphs[0]

    @cached_property
    def signatures(self) -> tuple[Signature, ...]:
        """Every way in which the model is known to be called, chosen or not."""
        return (*self.meta.signatures.values(), *(s for s in self.chosen if not s.name))

    def fed(self, graph: Graph) -> frozenset[Ref]:
        """The tensors whose value a caller or a loader may override."""
        return frozenset() if graph.name else self._fed

    def fetched(self, graph: Graph) -> frozenset[Ref]:
        return frozenset(() if graph.name else (r for s in self.signatures for r in s.fetched))

    def exported(self, graph: Graph) -> frozenset[str]:
        """The nodes that something outside the graph names. They keep name, type and meaning."""
        return frozenset(graph.control_results.values()) if graph.name else self._exported

    def covers(self, graph: Graph, node: Node) -> bool:
        """Whether the selection lets a pass rewrite this node."""
        if not self.is_narrowed:
            return True
        return graph.name in self.served_functions if graph.name else node.name in self.served

    @cached_property
    def served(self) -> frozenset[str]:
        """The top-level nodes that the chosen signatures run."""
        graph = self.meta.graph
        needed = (graph.upstream((r.node for r in s.fetched), set(s.fed)) for s in self.chosen)
        return frozenset().union(*needed)

    @cached_property
    def served_functions(self) -> frozenset[str]:
        """The functions that the chosen signatures run, through either loader."""
        meta = self.meta
        entries = [meta.signature_functions.get(s.name, "") for s in self.chosen]
        called = meta.functions_under(meta.graph.nodes[name] for name in self.served)
        return frozenset(meta.with_callees([*entries, *called]))

    def with_graphs(self, graphs: Iterable[Graph]) -> Model:
        """The model with these graphs in place of their namesakes, less functions now unused."""
        meta = self.meta
        changed = [g for g in graphs if g is not meta.functions.get(g.name, meta.graph)]
        if not changed:
            return self.model
        return self.model.with_metagraph(meta, without_orphans(meta, meta.with_graphs(changed)))

    @cached_property
    def _fed(self) -> frozenset[Ref]:
        meta = self.meta
        fed = {ref for signature in self.signatures for ref in signature.fed}
        filename = Ref.parse(meta.source.saver_def.filename_tensor_name)
        return frozenset({*fed, *(ref for ref, _ in meta.assets), filename})

    @cached_property
    def _exported(self) -> frozenset[str]:
        meta = self.meta
        refs = (*self._fed, *self.fetched(meta.graph))
        loading = (*meta.init_nodes, *meta.restore_nodes, *meta.save_nodes)
        return meta.collected_nodes.union((r.node for r in refs), loading, captured_constants(meta))


def context_of(model: Model | PassContext) -> PassContext:
    if isinstance(model, PassContext):
        return model
    if not isinstance(model, Model):
        raise TypeError(f"expected the model, not {type(model).__name__}")
    if len(model.metagraphs) != 1:
        raise ValueError("the model has several MetaGraphs; graphpass.transform gives a pass one")
    return PassContext(model, select_signatures(model, model.metagraphs[0], Selection()))


def captured_constants(meta: MetaGraph) -> list[str]:
    """The top-level constants whose values `tf.saved_model.load` reads by name."""
    objects = meta.source.object_graph_def.nodes
    return [saved.constant.operation for saved in objects if saved.HasField("constant")]


def location(graph: Graph, node: Node) -> str:
    """How a message names a node."""
    where = f" in function {graph.name}" if graph.name else ""
    return printable(f"node {node.name} ({node.op}){where}")
