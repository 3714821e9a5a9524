import numpy as np
import pytest

from graphpass.runtime import Value
from graphpass.verification.compare import compare
from graphpass.verification.tolerance import Tolerance

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("dtype", "before", "after", "passes"),
    [
        ("float32", [1.0], [1.00001], True),
        ("float32", [1.0], [1.001], False),
        ("float32", [1e-20], [2e-20], False),
        ("float32", [0.0, 0.0], [0.0, 1e-30], False),
        ("float32", [1.0, 0.0], [1.0, 1e-7], True),
        ("float32", [1e9, 1e-3, 1e-3], [1e9, 1e-3, 2e-3], False),
        ("float32", [NAN, INF, -INF], [NAN, INF, -INF], True),
        ("float32", [1.0], [NAN], False),
        ("float32", [NAN], [1.0], False),
        ("float32", [INF], [-INF], False),
        ("float32", [], [], True),
        ("float64", [1.0], [1.000001], False),
        ("float64", [1e308], [-1e308], False),
        ("complex64", [1j], [-1j], False),
        ("int64", [2**62], [2**62 + 1], False),
        ("bool", True, False, False),
        ("object", [b"a"], [b"a\0"], False),
    ],
)
def test_default_tolerance(dtype, before, after, passes):
    old, new = (Value(dtype, np.array(values, dtype)) for values in (before, after))
    assert (compare(old, new, Tolerance()).problem is None) == passes


def test_a_zero_rtol_asks_for_identical_values():
    old, new = (Value("float32", np.array([x], "float32")) for x in (1, 1.000001))
    gap = compare(old, new, Tolerance(rtol=0))
    assert gap.problem == "differs in 1 of 1 elements: at [0], 1.0 became 1.000001"
    assert compare(old, new, Tolerance(rtol=0, atol=gap.absolute)).problem is None


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("narrow", [None, "bfloat16"])
def test_masked_logits_do_not_widen_the_tolerance_of_the_others(mask, narrow):
    def logits(*values):
        return Value("float32", np.array([[mask, mask, mask, *values]], "float32"))

    tolerance, wrong = Tolerance(narrow=narrow), 1.5 if narrow else 1.01
    assert compare(logits(1, 2), logits(wrong, 2), tolerance).problem
    assert not compare(logits(1, 2), logits(1.00001, 2), tolerance).problem
