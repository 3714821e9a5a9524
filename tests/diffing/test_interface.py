"""A diff leads with what a client meets."""

import pytest

import graphpass
from graphpass.render.diff import diff_text
from tests.transforms.forms import TESTDATA

MODEL = TESTDATA / "shapes"


@pytest.mark.parametrize(
    ("step", "change", "fits"),
    [
        ("rename-inputs(x=features)", "input x is now features", False),
        ("rename-signatures(serving_default=a)", "removed", False),
        ("copy-signatures(serving_default=a)", "added", True),
        ("expose(e=pool)", "output e is new: float32[?, 6]", True),
        ("top-k", "output y is gone", False),
        ("wrap-examples", "input x is gone", False),
        ("set-shape(x=(None, None, 8, 3))", "input x is float32[?, ?, 8, 3], not", True),
        ("set-shape(x=(1, 8, 8, 3))", "input x is float32[1, 8, 8, 3], not", False),
    ],
)
def test_it_says_whether_old_clients_fit(step, change, fits):
    found = graphpass.transform(MODEL, passes=step, verify=False).diff
    assert found.interface[0].change.startswith(change)
    assert found.clients_fit is fits
    lead = diff_text(found).splitlines()[1]
    assert lead == f"interface: old clients {'still fit' if fits else 'no longer fit (!)'}"


def test_a_change_inside_leaves_the_interface_unmentioned():
    found = graphpass.transform(MODEL, passes="freeze", verify=False).diff
    assert (found.interface, found.clients_fit) == ((), True)
    assert "interface" not in diff_text(found)
