"""The `nchw-to-nhwc` pass."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from graphpass.analysis.shapes import Shapes, infer_shapes
from graphpass.errors import NotApplicableError
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.tensors import constant_values
from graphpass.schema import dtypes
from graphpass.transforms.job import Job, Outcome, place
from graphpass.transforms.rewrite import Rewrite, marks, retyped, standing_for
from graphpass.wording import counted


class _Layout(NamedTuple):
    """The inputs that are images, those that list sizes, and whether output 0 is an image."""

    images: tuple[int, ...] = (0,)
    sizes: tuple[int, ...] = ()
    gives_image: bool = True


def _each(ops: str, layout: _Layout) -> dict[str, _Layout]:
    return dict.fromkeys(ops.split(), layout)


_LAYOUTS = {
    **_each("Conv Conv2D Conv3D DepthwiseConv2dNative BiasAdd DepthToSpace", _Layout()),
    **_each("AvgPool AvgPool3D MaxPool MaxPool3D SpaceToDepth", _Layout()),
    **_each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", _Layout()),
    **_each("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", _Layout((0, 1))),
    **_each("Conv2DBackpropInput Conv3DBackpropInputV2", _Layout((2,), (0,))),
    **_each("DepthwiseConv2dNativeBackpropInput", _Layout((2,), (0,))),
    **_each("Conv2DBackpropFilter Conv3DBackpropFilterV2", _Layout((0, 2), (), False)),
    **_each("DepthwiseConv2dNativeBackpropFilter", _Layout((0, 2), (), False)),
    **_each("MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad MaxPool3DGradGrad", _Layout((0, 1, 2))),
    **_each("AvgPoolGrad AvgPool3DGrad", _Layout((1,), (0,))),
    **_each("MaxPoolV2", _Layout((0,), (1, 2))),
    **_each("MaxPoolGradV2 MaxPoolGradGradV2", _Layout((0, 1, 2), (3, 4))),
    **_each("BiasAddGrad", _Layout((0,), (), False)),
}
_FORMATS = {"NCHW": "NHWC", "NCDHW": "NDHWC", "CHANNELS_FIRST": "CHANNELS_LAST"}
# These work in any layout, so transposes need not surround them.
_ELEMENTWISE = frozenset(
    {"Identity", "Cast", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh"}
    | {"Softplus", "Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"}
)


def nchw_to_nhwc(job: Job) -> Outcome:
    """Compute channels-first ops channels-last, as a CPU needs. Signatures keep their layout."""
    turned = 0

    def channels_last(graph: Graph) -> Graph:
        nonlocal turned
        turner = _Turner(job, graph)
        turned += sum(turner.turn(graph.nodes[name]) for name in graph.order)
        return turner.rewrite.finish()

    model = job.rewritten(channels_last)
    if not turned:
        return Outcome(job.model, "no op needs a channels-first kernel")
    return Outcome(model, f"turned {counted(turned, 'op')} to channels-last")


class _Turner:
    """A turned node gets a new name. Its old one gives the old layout, as long as that is used."""

    def __init__(self, job: Job, graph: Graph) -> None:
        self.job, self.graph = job, graph
        self.rewrite = Rewrite(graph, job.pinned(graph))
        self.last: dict[Ref, tuple[Ref, int]] = {}
        self.transposed: dict[tuple[Ref, str], Ref] = {}

    def turn(self, node: Node) -> bool:
        """Rewrite one node if it needs or allows that; say whether it was channels-first."""
        layout = node.attr("data_format")
        if not self.job.covers(self.graph, node):
            return False
        if node.op in _ELEMENTWISE:
            self._follow(node)
        if not isinstance(layout, str) or not (layout in _FORMATS or layout.startswith("NC")):
            return False
        if node.op not in _LAYOUTS or layout not in _FORMATS:
            raise NotApplicableError(
                f"{place(self.graph, node)} has the format {layout!a}, for which no channels-last "
                "form is known; export the model channels-last"
            )
        if (rank := self._rank(node)) is None:
            return False
        rule, order = _LAYOUTS[node.op], _to_last(rank)
        inputs = [self._read(ref) for ref in node.inputs]
        for slot in rule.images:
            inputs[slot] = self._image(node, node.inputs[slot], rank)
        for slot in rule.sizes:
            inputs[slot] = self._sizes(node, node.inputs[slot], rank)
        lists = {
            key: [value[width * axis + side] for axis in order for side in range(width)]
            for key, width in (
                ("strides", 1),
                ("ksize", 1),
                ("dilations", 1),
                ("explicit_paddings", 2),
            )
            if len(value := node.attr(key, ())) == rank * width
        }
        new = replace(retyped(node, data_format=_FORMATS[layout], **lists), inputs=tuple(inputs))
        if rule.gives_image:
            self._give(node, new, rank)
        else:
            self.rewrite.put(new)
        return True

    def _rank(self, node: Node) -> int | None:
        """None for a bias whose input has no known rank; a CPU adds that in either layout."""
        if node.op == "Conv":
            if node.attr("batch_dims") != 1:
                cause = "has several batch dimensions; export the model channels-last"
                raise NotApplicableError(f"{place(self.graph, node)} {cause}")
            return len(node.attr("strides"))
        if not node.op.startswith("BiasAdd"):
            return len(node.attr("data_format"))
        if node.inputs[0] in self.last:
            return self.last[node.inputs[0]][1]
        shape = self._shapes[node.inputs[0]].shape
        return len(shape) if shape is not None and len(shape) >= 2 else None

    def _follow(self, node: Node) -> None:
        ranks = {self.last[ref][1] for ref in node.inputs if ref in self.last}
        if len(ranks) != 1:
            return
        (rank,) = ranks
        shapes = {ref: self._shapes[ref].shape for ref in node.inputs if ref not in self.last}
        if any(shape is None or len(shape) not in (0, rank) for shape in shapes.values()):
            return
        inputs = tuple(
            self._read(ref) if shapes.get(ref) == () else self._image(node, ref, rank)
            for ref in node.inputs
        )
        self._give(node, replace(retyped(node), inputs=inputs), rank)

    def _give(self, node: Node, new: Node, rank: int) -> None:
        rewrite, first = self.rewrite, Ref(node.name)
        image = rewrite.beside(node, "nhwc", new)
        rewrite.waits[node.name] = (image.node,)
        fed = self.job.fed(self.graph)
        if first not in fed:
            self.last[first] = image, rank
        order = rewrite.constant(node, "order", np.argsort(_to_last(rank)), dtypes.INT32)
        types = node.output_dtypes()
        back = standing_for(node, "Transpose", (image, order), T=types[0])
        others = [Ref(image.node, port) for port in range(1, len(types))]
        if others and (node.name in rewrite.pinned or not self.graph.consumers[node.name]):
            whole = rewrite.beside(node, "nchw", back)
            back = standing_for(node, "IdentityN", (whole, *others), T=types)
        else:
            rewrite.forward |= {Ref(node.name, ref.port): ref for ref in others}
        rewrite.put(replace(back, controls=()))

    def _read(self, ref: Ref) -> Ref:
        return self.rewrite.forward.get(ref, ref)

    def _image(self, node: Node, ref: Ref, rank: int) -> Ref:
        if ref in self.last:
            return self.last[ref][0]
        # Nodes share a transpose unless they stand in different clusters or TF1 branches.
        where = repr((marks(node), self.rewrite.anchor(node, ())))
        key = ref, node.name if self.rewrite.is_variable(ref) else where
        if key not in self.transposed:
            order = self.rewrite.constant(node, "order", np.array(_to_last(rank)), dtypes.INT32)
            dtype = dtypes.base(node.input_dtypes()[node.inputs.index(ref)])
            self.transposed[key] = self.rewrite.add(
                node, "to_nhwc", "Transpose", self._read(ref), order, T=dtype
            )
        return self.transposed[key]

    def _sizes(self, node: Node, ref: Ref, rank: int) -> Ref:
        source, dtype = self.graph.nodes[ref.node], self.graph.dtype(ref)
        values = None if ref in self.job.fed(self.graph) else constant_values(source)
        if values is not None and len(values) == rank and not source.controls:
            return self.rewrite.constant(node, "sizes", np.array(values)[_to_last(rank)], dtype)
        old = node.attr("data_format")
        formats = {"src_format": old, "dst_format": _FORMATS[old]}
        return self.rewrite.add(node, "sizes", "DataFormatVecPermute", ref, T=dtype, **formats)

    @cached_property
    def _shapes(self) -> Shapes:
        return infer_shapes(self.job.meta, self.graph, recorded=False)


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]
