"""One rule per op, from what is known of its inputs to what is known of its outputs.

A rule may assume that the op succeeds. It may leave out trailing outputs, and gives up by raising
`Unknowable`. An op without a rule has unknown outputs.
"""

from graphpass.analysis.shapes.rules import (
    elementwise,
    gathering,
    joining,
    layout,
    lists,
    products,
    recurrent,
    reductions,
    slicing,
    sources,
    text,
    windows,
)
from graphpass.analysis.shapes.step import Rule

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **gathering.RULES,
    **joining.RULES,
    **layout.RULES,
    **lists.RULES,
    **products.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **slicing.RULES,
    **sources.RULES,
    **text.RULES,
    **windows.RULES,
}
