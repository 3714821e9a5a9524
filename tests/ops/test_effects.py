"""One statement of what a node does besides computing."""

import pytest

from graphpass.ir import make_node
from graphpass.ops import effects


@pytest.mark.parametrize("op", ["NobodysOp", "Abort", "Unbatch", "RandomUniform"])
def test_what_is_unknown_or_unmarked_is_never_taken_for_pure(op):
    node = make_node("n", op)
    assert effects.has_effect(node) and effects.acts(node) and effects.may_vary(node)
    assert not effects.is_pure(op) and not effects.is_removable(node)


def test_a_read_has_an_effect_and_may_still_go():
    read = make_node("n", "ReadVariableOp", dtype=1)
    assert effects.has_effect(read) and effects.is_removable(read)
    assert not (effects.acts(read) or effects.writes(read) or effects.may_vary(read))
    assert effects.writes(make_node("n", "AssignVariableOp", dtype=1))
