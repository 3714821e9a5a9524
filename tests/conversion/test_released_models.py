"""Conversions of testdata/shapes as earlier releases wrote them, by commit. They never change."""

from pathlib import Path

import pytest

import graphpass

TESTDATA = Path(__file__).parents[2] / "testdata"


@pytest.mark.long
@pytest.mark.parametrize("path", sorted(TESTDATA.glob("released/*")), ids=lambda path: path.name)
def test_it_opens_lowers_and_verifies(path):
    verification = graphpass.verify(TESTDATA / "shapes", path)
    assert verification.verdict == "equal", verification.reason
    if verification.emulated:
        assert graphpass.lower(path, verify=True).verification.verdict == "equal"
    if "replicas" in path.name and path.name.startswith("b06e64e"):
        assert any("reconvert" in warning for warning in verification.warnings)
