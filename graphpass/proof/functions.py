"""What a proof knows of a function without running it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from graphpass.ir import ARG, Graph, MetaGraph, Node
from graphpass.ir.attrs import Shape, admits, decode_shape
from graphpass.ir.encode import encode_function
from graphpass.ops import Trait, has
from graphpass.ops.calls import (
    IMPLEMENTS,
    PREFERRED_DEVICE,
    functions_needed,
    variant_for,
    variants,
)
from graphpass.ops.effects import READS_STATE, has_effect
from graphpass.proof import attributes
from graphpass.proof.resources import names_a_resource
from graphpass.proof.result import Place
from graphpass.proof.trace import Mark, Trace


@dataclass
class Functions:
    meta: MetaGraph
    _lasting: dict[str, list[str]] = field(default_factory=dict)
    _texts: dict[str, bytes] = field(default_factory=dict)

    def lasting(self, function: str) -> list[str]:
        """The nodes that write or check, or that call something which may."""
        if function not in self._lasting and function in self.meta.functions:
            nodes = self.meta.functions[function].nodes
            # A function that calls itself finds this.
            self._lasting[function] = list(nodes)
            self._lasting[function] = [name for name, node in nodes.items() if self._lasts(node)]
        return self._lasting.get(function, [])

    def only_checks(self, function: str) -> bool:
        """Whether it does no more than compute, check and print, and so leaves nothing behind."""
        names, graphs = self.meta.with_callees([function]), self.meta.functions
        lasting = (graphs[name].nodes[node] for name in names for node in self.lasting(name))
        return all(
            has(node.op, Trait.CHECKS | Trait.PRINTS)
            or (node.spec is not None and graphs.keys() >= {*(self.meta.callees(node) or [""])})
            for node in lasting
        )

    def text(self, names: Iterable[str]) -> Hashable:
        """These functions exactly as they are written, and what names their gradients."""
        for name in (names := sorted(names)):
            if name not in self._texts:
                proto = encode_function(self.meta.functions[name])
                self._texts[name] = proto.SerializeToString(deterministic=True)
        library = self.meta.graph_source.library
        links = (*library.gradient, *library.registered_gradients)
        linked = sorted(p.SerializeToString() for p in links if p.gradient_func in names)
        return *map(self._texts.__getitem__, names), *linked

    def note_marks(self, trace: Trace, function: Graph, inputs: Sequence[int]) -> None:
        """Note what a function that is run says beyond its nodes."""
        place = Place(function.name, "", "")
        for key, value in attributes.of_function(function):
            trace.marks[(key, value), (*inputs,)] = Mark(key, place)
        if others := variants(self.meta, function):
            needed = functions_needed(self.meta, (), [other.name for other in others])
            own = function.attrs.get(PREFERRED_DEVICE)
            swap = IMPLEMENTS, str(own), self.text(needed - {function.name})
            # Without its variants, a function still does what a CPU does with them.
            is_kept = variant_for(self.meta, function, "CPU") is function
            trace.marks[swap, ()] = Mark("other implementation", place, may_go=is_kept)
        for name, stated in _unchecked_shapes(trace, function, inputs):
            trace.marks[(name, stated), ()] = Mark("stated shape", place, may_go=True)

    def _lasts(self, node: Node) -> bool:
        if callees := self.meta.callees(node):
            return any(n not in self.meta.functions or self.lasting(n) for n in callees) or (
                node.spec is None and node.op not in self.meta.functions
            )
        if not has_effect(node) or has(node.op, READS_STATE | Trait.RANDOM | Trait.COPY):
            return False
        return not (node.op.startswith("TPU") or node.op == ARG or names_a_resource(node))


def _unchecked_shapes(
    trace: Trace, function: Graph, inputs: Sequence[int]
) -> Iterator[tuple[str, Hashable]]:
    """What it states of its arguments and results, unless that is known to be true."""
    terms = trace.terms
    listed = function.attrs["_input_shapes"].list.shape if "_input_shapes" in function.attrs else ()
    if listed and len(listed) != len(inputs):
        yield function.name, len(listed)
    for name, shape in zip(function.args, map(decode_shape, listed), strict=False):
        if not admits(shape, (function.nodes[name].attr("_output_shapes") or [None])[0]):
            yield name, shape
    for arg, term in zip(map(function.nodes.__getitem__, function.args), inputs, strict=True):
        held: list[Shape] = [decode_shape(h.shape) for h in getattr(arg.source, "handle_data", ())]
        actual = terms[term].inputs[0] if terms[term].op == "held" else term
        for shape in (*held, *(arg.attr("_handle_shapes") or ())):
            if not admits(shape, terms.shapes.get(actual)):
                yield arg.name, shape
    for result in function.source.signature.output_arg if function.source else ():
        yield from ((result.name, decode_shape(held.shape)) for held in result.handle_data)
