"""`audit --fix` on models that `tf.saved_model.load` refuses."""

import numpy as np
import pytest

import graphpass
from graphpass.auditing import structures
from tests import stock
from tests.auditing import loader_cases as cases
from tests.auditing.cases import findings
from tests.corpus import corpus_path

X = stock.weights(3, 4)
# What the original's objects hold after loading cannot be told, so this is only tested.
UNPROVED = (cases.variable_of_another_shape,)


@pytest.mark.parametrize("build", cases.REVIVED, ids=lambda build: build.__name__)
def test_it_loads_again_and_loses_only_what_was_in_the_way(tf, build, tmp_path):
    good, bad = (build(tf, is_bad, tmp_path / str(is_bad)) for is_bad in (False, True))
    assert "revive" in {finding.repair for finding in findings(bad)}
    checks = {"verify": False} if build in UNPROVED else {"prove_only": True}
    done = graphpass.transform(bad, passes="revive", output=tmp_path / "out", **checks)
    assert build in UNPROVED or done.verification.proof.status == "proved"
    assert [f for f in findings(done.output) if f.repair == "revive"] == []
    old, new = (tf.saved_model.load(str(path)) for path in (good, done.output))
    stock.assert_same(*(one.signatures["serving_default"](x=tf.constant(X)) for one in (new, old)))
    names = {"w", "optimizer", "extra", "momentum", "either"} & vars(old).keys()
    lost = names if "*" in cases.REVIVED[build] else set(cases.REVIVED[build])
    assert names - vars(new).keys() == lost
    if "momentum" in names - lost:
        np.testing.assert_array_equal(new.momentum(X), old.momentum(X))
    assert not graphpass.transform(good, passes="revive", verify=False).passes[0].changed


@pytest.mark.long
def test_running_names_the_loader_that_fails(tf, tmp_path):
    path = cases.keras_2_optimizer(tf, True, tmp_path)
    (failure,) = findings(path, select="EXE", run=True)
    assert (failure.code, failure.severity) == ("EXE001", "warning")
    assert "tf.saved_model.load" in failure.message
    assert "add_slot" in failure.message


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["basic_pitch_nmp", "mlperf_tiny_kws", "tfx_keras", "serving_counter"]
)
def test_fix_revives_a_public_model(tf, name, tmp_path):
    path = corpus_path(name)
    done = graphpass.audit(path, isolated=True, fix=True, output=tmp_path / "out")
    assert [one.name for one in done.passes] == ["revive"]
    assert (done.verification.verdict, done.verification.proof.status) == ("equal", "proved")
    assert [f for f in done.findings if f.code.startswith(("LDR", "EXE"))] == []
    loaded = tf.saved_model.load(str(done.output))
    assert sorted(loaded.signatures) == [*graphpass.load(path).metagraphs[0].signatures]


def test_the_registered_types_are_those_of_tensorflow(tf):
    from tensorflow.python.framework.type_spec_registry import _NAME_TO_TYPE_SPEC

    assert {
        name for name in _NAME_TO_TYPE_SPEC if name.startswith("tf.")
    } <= structures.REGISTERED_TYPES


@pytest.mark.long
def test_what_cannot_be_proved_is_tested(tf, tmp_path):
    path = cases.variable_of_another_shape(tf, True, tmp_path)
    done = graphpass.audit(path, isolated=True, fix=True)
    assert (done.verification.verdict in ("equal", "weak"), done.findings) == (True, ())
