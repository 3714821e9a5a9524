"""What passes are written with, the built-in ones too. The names in `__all__` are public.

`find` gives read-only nodes, and `op`, `constant` and `Node.copy` make new ones. `replace`,
`insert`, `remove` and `outline` each return a new model. To mix kinds of change, collect them in
the `editors` of a model, and `apply` those. `match` finds a `pattern` of ops, and `rewrite`
replaces it. `interfaces` opens what goes in and comes out, for `apply_interfaces`.
"""

from graphpass.edit.building import constant, op
from graphpass.edit.editor import Editor
from graphpass.edit.interface import Interface, interfaces
from graphpass.edit.joining import apply_interfaces
from graphpass.edit.matching import match, rewrite
from graphpass.edit.models import apply, editors, find, insert, remove, replace
from graphpass.edit.new_weights import with_weights
from graphpass.edit.outlining import outline
from graphpass.edit.views import Node, Tensor
from graphpass.edit.weights import weights
from graphpass.ir.patterns import Pattern, pattern

__all__ = [
    "Editor",
    "Interface",
    "Node",
    "Pattern",
    "Tensor",
    "apply",
    "apply_interfaces",
    "constant",
    "editors",
    "find",
    "insert",
    "interfaces",
    "match",
    "op",
    "outline",
    "pattern",
    "remove",
    "replace",
    "rewrite",
    "weights",
    "with_weights",
]
