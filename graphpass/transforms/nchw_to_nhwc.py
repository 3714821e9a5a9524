"""The `nchw-to-nhwc` pass."""

from typing import Any, NamedTuple

import numpy as np

from graphpass import edit
from graphpass.edit import Node, Tensor
from graphpass.edit.context import PassContext
from graphpass.edit.views import frame_anchors, ir_node, is_reference, is_selected
from graphpass.ir.tensors import constant_values
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import counted
from graphpass.schema import dtypes
from graphpass.transforms.outcome import Outcome, left_alone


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
_VALUES_PER_AXIS = {"strides": 1, "ksize": 1, "dilations": 1, "explicit_paddings": 2}
# These work in any layout, so transposes need not surround them.
_ELEMENTWISE = frozenset(
    {"Identity", "Cast", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh"}
    | {"Softplus", "Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "Maximum", "Minimum"}
)


def nchw_to_nhwc(context: PassContext) -> Outcome:
    """Compute channels-first ops channels-last, as a CPU needs. Signatures keep their layout.

    That covers convolutions, pooling, batch norms, biases and their gradients, with transposes only
    around each run of them. `NCHW_VECT_C` is refused.
    """
    editors = edit.editors(context)
    turned = sum(sum(map(_LayoutChanger(editor).change, editor.order)) for editor in editors)
    if not turned:
        notes = left_alone(
            (node.location, "its rank is unknown" if is_selected(node) else "it is not selected")
            for editor in editors
            for node in editor.order
            if node.attr("data_format") in _FORMATS
        )
        return Outcome(context.model, "no op needs a channels-first kernel", notes)
    summary = f"turned {counted(turned, 'op')} to channels-last"
    return Outcome(edit.apply(context, editors), summary, makes_runnable=True)


class _LayoutChanger:
    """A changed node gets a new name. Its old one gives the old layout, as long as that is used."""

    def __init__(self, editor: edit.Editor) -> None:
        self.editor = editor
        self.last: dict[Tensor, tuple[Tensor, int]] = {}
        self.transposed: dict[object, Tensor] = {}

    def change(self, node: Node) -> bool:
        """Rewrite one node if it needs or allows that; say whether it was channels-first."""
        layout = node.attr("data_format")
        if not is_selected(node):
            return False
        if node.op in _ELEMENTWISE:
            self._follow(node)
        if not isinstance(layout, str) or not (layout in _FORMATS or layout.startswith("NC")):
            return False
        if node.op not in _LAYOUTS or layout not in _FORMATS:
            raise NotApplicableError(
                f"{node.location} has the format {layout!a}, for which no channels-last form is "
                "known; export the model channels-last"
            )
        if (rank := self._rank(node)) is None:
            return False
        rule, order = _LAYOUTS[node.op], _to_last(rank)
        inputs = [*map(self.editor.redirected, node.inputs)]
        for slot in rule.images:
            inputs[slot] = self._image(node, node.inputs[slot], rank)
        for slot in rule.sizes:
            inputs[slot] = self._sizes(node, node.inputs[slot], rank)
        lists: dict[str, Any] = {
            key: [value[width * axis + side] for axis in order for side in range(width)]
            for key, width in _VALUES_PER_AXIS.items()
            if len(value := node.attr(key, ())) == rank * width
        }
        new = node.copy(inputs=inputs, keep_shapes=False, data_format=_FORMATS[layout], **lists)
        if rule.gives_image:
            self._give(node, new, rank)
        else:
            self.editor.replace(node, new)
        return True

    def _rank(self, node: Node) -> int | None:
        """None for a bias whose input has no known rank; a CPU adds that in either layout."""
        if node.op == "Conv":
            if node.attr("batch_dims") != 1:
                cause = "has several batch dimensions; export the model channels-last"
                raise NotApplicableError(f"{node.location} {cause}")
            return len(node.attr("strides"))
        if not node.op.startswith("BiasAdd"):
            return len(node.attr("data_format"))
        if node.inputs[0] in self.last:
            return self.last[node.inputs[0]][1]
        shape = node.inputs[0].inferred_shape
        return len(shape) if shape is not None and len(shape) >= 2 else None

    def _follow(self, node: Node) -> None:
        ranks = {self.last[tensor][1] for tensor in node.inputs if tensor in self.last}
        if len(ranks) != 1:
            return
        (rank,) = ranks
        shapes = {t: t.inferred_shape for t in node.inputs if t not in self.last}
        if any(shape is None or len(shape) not in (0, rank) for shape in shapes.values()):
            return
        inputs = [
            self.editor.redirected(t) if shapes.get(t) == () else self._image(node, t, rank)
            for t in node.inputs
        ]
        self._give(node, node.copy(inputs=inputs, keep_shapes=False), rank)

    def _give(self, node: Node, new: Node, rank: int) -> None:
        editor, first = self.editor, node.outputs[0]
        image, *others = editor.add(node, "nhwc", new).outputs
        editor.redirect_controls(node, [image.node])
        if not first.is_fed:
            self.last[first] = image, rank
        order = editor.add(node, "order", edit.constant(np.argsort(_to_last(rank)), "int32"))
        back = node.copy("Transpose", inputs=(image, order), T=first.dtype)
        if others and (node.is_exported or not node.dependents):
            whole, types = editor.add(node, "nchw", back), [t.dtype for t in node.outputs]
            back = node.copy("IdentityN", inputs=(whole, *others), T=types)
        else:
            for other in others:
                editor.redirect(node.outputs[other.index], other)
        editor.replace(node, back.copy(controls=()))

    def _image(self, node: Node, tensor: Tensor, rank: int) -> Tensor:
        if tensor in self.last:
            return self.last[tensor][0]
        # Nodes share a transpose unless they stand in different clusters or TF1 branches.
        key = tensor, node if is_reference(tensor) else (node.cluster, frame_anchors(node))
        if key not in self.transposed:
            editor = self.editor
            order = editor.add(node, "order", edit.constant(_to_last(rank)))
            dtype = dtypes.name(
                dtypes.base(ir_node(node).input_dtypes()[node.inputs.index(tensor)])
            )
            new = edit.op("Transpose", editor.redirected(tensor), order, T=dtype)
            (self.transposed[key],) = editor.add(
                node, "to_nhwc", new.copy(without=["Tperm"])
            ).outputs
        return self.transposed[key]

    def _sizes(self, node: Node, tensor: Tensor, rank: int) -> Tensor:
        values = None if tensor.is_fed else constant_values(ir_node(tensor.node))
        if values is not None and len(values) == rank and not tensor.node.controls:
            new = edit.constant(np.array(values)[_to_last(rank)], tensor.dtype)
        else:
            old = node.attr("data_format")
            new = edit.op("DataFormatVecPermute", tensor, src_format=old, dst_format=_FORMATS[old])
        return self.editor.add(node, "sizes", new).outputs[0]


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]
