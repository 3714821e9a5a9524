"""What a pass of your own is written with. The names in `__all__` are public.

A pass is a function from a model to a model. `find` gives read-only nodes, `op` and `constant`
make new ones, and `replace`, `insert` and `outline` each return a new model.
"""

from graphpass.edit.building import constant, op
from graphpass.edit.changing import insert, replace
from graphpass.edit.outlining import outline
from graphpass.edit.views import Node, Tensor, find

__all__ = ["Node", "Tensor", "constant", "find", "insert", "op", "outline", "replace"]
