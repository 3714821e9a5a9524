"""The padding analysis: what a model needs to give the same answer when its inputs are made longer.

Each tensor of the padded run must equal the original's at the real positions. The added ones may
hold anything, so an op that combines positions, or that could fail, gets a mend: most often its
neutral value there. XLA's dynamic_padder.cc works so. An op without a rule stops the analysis.
"""

from graphpass.analysis.padding.mends import (
    Align,
    Freeze,
    Length,
    Mend,
    Neutral,
    NotPaddable,
    PaddedInput,
    Padding,
    PadOptions,
    Place,
    Rescale,
    Rows,
    TrueCount,
)
from graphpass.analysis.padding.sweep import analyse_padding

__all__ = [
    "Align",
    "Freeze",
    "Length",
    "Mend",
    "Neutral",
    "NotPaddable",
    "PadOptions",
    "PaddedInput",
    "Padding",
    "Place",
    "Rescale",
    "Rows",
    "TrueCount",
    "analyse_padding",
]
