"""How far apart two models' outputs may be."""

from dataclasses import dataclass, replace

# Some hundreds of roundings in the wide types, a few in the narrow ones. Other types are exact.
RTOL = {
    "float16": 4e-3,
    "bfloat16": 2e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-9,
    "complex128": 1e-9,
}
# The default atol, as a share of the default rtol at the tensor's typical magnitude.
ATOL_SHARE = 0.1
# After bfloat16 sums, an element's error follows the size of its terms and not its own. So the
# default atol is then this share of the tensor's largest magnitude.
BFLOAT16_ATOL_SHARE = 0.05
# Weights of 8 bits may move a near tie far. This only catches a wreck, and the gates judge.
INT8_ATOL_SHARE = 0.5
BFLOAT16_RTOL = RTOL["bfloat16"]
FLOAT16_RTOL = RTOL["float16"]
# Rounding may turn a near tie, so this share of an integer, boolean or string output must agree.
BFLOAT16_AGREEMENT = 0.8
# Noise beyond this share of an output's largest value would hide faults, so it excuses nothing.
MOST_NOISE_SHARE = 1e-3


@dataclass(frozen=True)
class Tolerance:
    """Elements pass when |after - before| <= atol + rtol * |before|. None picks the default.

    `narrow` names the 16-bit type that the models round to differently, if any. The `unrounded`
    outputs, by entry and key, owe nothing to that and keep the ordinary tolerance.
    With `by_column`, the default atol of a column or channel follows that column's own size.
    """

    rtol: float | None = None
    atol: float | None = None
    narrow: str | None = None
    unrounded: frozenset[tuple[str, str]] = frozenset()
    by_column: bool = False

    def of_output(self, entry: str, key: str) -> "Tolerance":
        return replace(self, narrow=None) if (entry, key) in self.unrounded else self

    @property
    def default(self) -> "Tolerance":
        """For asking how BEFORE behaves. With the user's own, a tighter one could excuse more."""
        return replace(self, rtol=None, atol=None)

    def __str__(self) -> str:
        if not self.narrow:
            rtol, atol = (f"{v:g}" if v is not None else "by dtype" for v in (self.rtol, self.atol))
            return f"rtol {rtol}, atol {atol}"
        rtol = f"{BFLOAT16_RTOL if self.rtol is None else self.rtol:g}"
        share = f"{self.atol_share:.2%} of each {'column' if self.by_column else 'output'}'s"
        share += " largest magnitude"
        atol = share if self.atol is None else f"{self.atol:g}"
        return (
            f"for {self.narrow}: rtol {rtol}, atol {atol}; "
            f"{BFLOAT16_AGREEMENT:.0%} of each discrete output must agree"
        )

    @property
    def atol_share(self) -> float:
        """A stricter rtol tightens the default atol in proportion."""
        share = INT8_ATOL_SHARE if self.narrow == "int8 weights" else BFLOAT16_ATOL_SHARE
        return share * min(1 if self.rtol is None else self.rtol / BFLOAT16_RTOL, 1)
