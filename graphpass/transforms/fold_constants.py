"""The `fold-constants` pass."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from google.protobuf import text_format

from graphpass import edit
from graphpass.edit import Node, Tensor
from graphpass.edit.context import PassContext
from graphpass.edit.views import ir_node, is_selected
from graphpass.io.tensor_data import Array
from graphpass.messages.wording import counted
from graphpass.ops import Trait, has
from graphpass.transforms.constant_values import Constants, evaluate, find_constants
from graphpass.transforms.dead_branches import choosers, with_flags_passed_in, without_dead_branches
from graphpass.transforms.outcome import Outcome, left_alone

# What earlier folds saved may pay for a fold that costs up to this many bytes.
_AFFORDABLE_BYTES = 512
# The spelling of an input in a function changes with the op that it reads.
_BYTES_PER_READER = 8


def fold_constants(context: PassContext) -> Outcome:
    """Replace what follows from constants by its value, wherever the file does not grow.

    TensorFlow computes the values, in a child process. Anything stateful, random, fed or made of
    strings stays. Where a constant steers a Switch, an If or a Case, also through calls and into
    loops, the side that is never taken goes.
    """
    given, total, branches = context, 0, 0
    # A folded value can reveal a shape, or leave a constant with one user, so that more folds.
    while True:
        constants = {editor: find_constants(editor) for editor in edit.editors(context)}
        nodes = (node for found in constants.values() for node in found if node.inputs)
        wanted = [tensor for node in nodes if is_selected(node) for tensor in node.outputs]
        values, is_text = evaluate(context, wanted), context.model.text
        model, count = without_dead_branches(context, list(constants), values)
        if not count:
            model = with_flags_passed_in(context, list(constants), values)
        if model is context.model:
            folders = (_Folder(e, found, values, is_text) for e, found in constants.items())
            if not (folded := sum(folder.run() for folder in folders)):
                break
            total, model = total + folded, edit.apply(context, constants)
        branches, context = branches + count, replace(context, model=model)
    grows, fails = "its value would grow the file", "TensorFlow cannot compute it"
    left = {tensor.node.location: grows if tensor in values else fails for tensor in wanted}
    for node, tensor in (pair for editor in constants for pair in choosers(editor)):
        if has(tensor.node.op, Trait.INPUT):
            left[node.location] = f"it goes by the input {tensor.node.name} (`-p bind` fixes that)"
        elif tensor in values or tensor.value is not None:
            left[node.location] = "a caller names it, or needs what is behind its dead side"
    summary = f"folded {counted(total, 'node')}" if total or branches else "no node can be folded"
    if branches:
        summary += f", and removed the dead side of {counted(branches, 'conditional node')}"
    model = context.model if total or branches else given.model
    return Outcome(model, summary, left_alone(left.items()), makes_runnable=bool(branches))


class _Folder:
    def __init__(
        self, editor: edit.Editor, constants: Constants, values: Mapping[Tensor, Array], text: bool
    ) -> None:
        self.editor, self.constants, self.values, self.text = editor, constants, values, text
        self.readers = Counter(tensor for node in editor.order for tensor in node.inputs)
        self.readers.update(editor.results if editor.function else ())
        self.literal = {Tensor(node, 0): node for node in constants if not node.inputs}
        self.saved = self.folded = 0

    def run(self) -> int:
        for node in self.constants:
            ready = all(tensor in self.literal for tensor in node.inputs)
            if node.inputs and ready and all(tensor in self.values for tensor in node.outputs):
                self._fold(node)
        return self.folded

    def _fold(self, node: Node) -> None:
        editor, outputs, readers = self.editor, node.outputs, self.readers
        is_named = node.is_exported or not any(readers[tensor] for tensor in outputs)
        if len(outputs) != 1 and is_named:
            return
        new = {t: self._constant(t) for t in outputs if is_named or readers[t]}
        freed = [
            tensor
            for tensor, count in Counter(node.inputs).items()
            if readers[tensor] == count and not tensor.node.is_exported
        ]
        spelling = _BYTES_PER_READER * bool(editor.function) + 4 * (len(outputs) > 1)
        cost = sum(self._bytes(node.name, n) + spelling * readers[t] for t, n in new.items())
        cost -= self._bytes(node.name, node)
        cost -= sum(self._bytes(tensor.node.name, self.literal[tensor]) for tensor in freed)
        if cost > min(self.saved, _AFFORDABLE_BYTES):
            if node.op == "Identity" and not is_named and not node.controls:
                self._bypass(node)
            return
        self.saved -= cost
        self.folded += 1
        readers.subtract(node.inputs)
        self.literal |= new
        # A control edge from a constant orders nothing but what that constant waits for.
        for constant in (node, *(tensor.node for tensor in freed)):
            editor.redirect_controls(constant, self.constants[constant])
        for tensor, constant in new.items():
            if len(outputs) == 1:
                editor.replace(node, constant)
            else:
                editor.redirect(tensor, editor.add(node, str(tensor.index), constant))

    def _bypass(self, node: Node) -> None:
        """A copy of a shared constant goes without a second constant."""
        source, readers = node.inputs[0], self.readers[node.outputs[0]]
        longer = (len(source.node.name) - len(node.name)) * readers
        if self.editor.redirected(source) is source and longer <= self._bytes(node.name, node):
            self.editor.redirect(node, source)
            self.editor.redirect_controls(node, self.constants[node])
            self.readers[source] += readers
            self.folded += 1

    def _constant(self, tensor: Tensor) -> Node:
        waits, value = self.constants[tensor.node], self.values[tensor]
        return tensor.node.copy("Const", inputs=(), controls=waits, dtype=tensor.dtype, value=value)

    def _bytes(self, name: str, node: Node) -> int:
        """About what the node takes in the file."""
        sources, attrs = (*(t.node for t in node.inputs), *node.controls), ir_node(node).attrs
        words = (name, node.op, node.device, *(source.name for source in sources), *attrs)
        frame = 12 if self.text else 3
        return sum(len(word) + frame for word in words if word) + sum(
            frame + (len(text_format.MessageToString(value)) if self.text else value.ByteSize())
            for value in attrs.values()
        )
