"""Find a pattern of ops, and replace it until none is left."""

from collections.abc import Callable, Mapping, Sequence

from graphpass import ir
from graphpass.edit.editor import Replacement
from graphpass.edit.inlining import ModelT
from graphpass.edit.models import find, replace
from graphpass.edit.views import Node, Tensor, ir_node
from graphpass.ir.patterns import Pattern, bindings

_MOST_ROUNDS = 100


def match(model: ir.Model, wanted: Pattern) -> dict[Node, Mapping[str, Tensor]]:
    """Each node whose first output fits the pattern, with the tensor of each name in that."""
    roots = (node for node in find(model, wanted._ops or None) if node.outputs)
    found = {node: next(bindings(wanted, node.outputs[0], _look), None) for node in roots}
    return {node: named for node, named in found.items() if named is not None}


def rewrite(model: ModelT, wanted: Pattern, new: Callable[..., Replacement | None]) -> ModelT:
    """The model with each match replaced, again and again until none is left.

    `new` gets the pattern's names as keywords. It gives what `replace` takes, or None to leave that
    match. Raises `ValueError` if the replacements go on making new matches.
    """
    for _ in range(_MOST_ROUNDS):
        changes = {node: new(**named) for node, named in match(model, wanted).items()}
        wanted_changes = {node: one for node, one in changes.items() if one is not None}
        if (changed := replace(model, wanted_changes)) is model:
            return model
        model = changed
    raise ValueError(f"the pattern still matches after {_MOST_ROUNDS:,} rounds; narrow it")


def _look(tensor: Tensor) -> tuple[ir.Node, Sequence[Tensor]]:
    """A copy is looked through, unless a caller can feed it or it waits for something."""

    def source(one: Tensor) -> Tensor:
        while one.node.op == "Identity" and not (one.is_fed or one.node.controls):
            one = one.node.inputs[0]
        return one

    return ir_node(tensor.node), () if tensor.is_fed else [*map(source, tensor.node.inputs)]
