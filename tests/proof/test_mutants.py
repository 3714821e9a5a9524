"""Short runs of `python -m tools.fuzz.sabotage`, and the mutator behind it."""

import pytest

from tests.stock import save_module, weights
from tools.fuzz.mutate import mutate
from tools.fuzz.sabotage import trial
from tools.fuzz.sabotage.__main__ import passes, sabotage


def test_a_mutant_follows_from_its_seed_and_has_valid_checksums(tf, tmp_path):
    w = tf.Variable(weights(4, 4))
    serve = lambda x: {"y": x @ w}, tf.TensorSpec([None, 4], name="x")
    model = save_module(tf, tmp_path / "model", [w], serve=serve)
    seed = next(s for s in range(999) if mutate(model, tmp_path / str(s), s).kind == "weight")
    mutate(model, tmp_path / "again", seed)
    first, again = (tf.saved_model.load(str(tmp_path / n)).kept[0] for n in (str(seed), "again"))
    assert (first.numpy() == again.numpy()).all()
    assert (first.numpy() != w.numpy()).sum() == 1


@pytest.mark.long
def test_no_mutant_that_differs_is_proved(tmp_path):
    outcomes = sabotage(["--only=dense.serving", "--mutants=30", f"--keep={tmp_path}"])
    assert passes(outcomes)
    assert sum(bool(outcome.differs) for outcome in outcomes) >= 10


@pytest.mark.long
def test_a_prover_that_proves_everything_is_caught(tmp_path, monkeypatch):
    honest = trial.prove
    monkeypatch.setattr(trial, "prove", lambda before, after: honest(before, before))
    assert not passes(sabotage(["--only=dense.itself", "--differing=2", f"--keep={tmp_path}"]))
    assert len(list(tmp_path.glob("*/mutation.txt"))) == 2


@pytest.mark.long
def test_no_mutant_of_any_subject_is_proved_or_equal(tmp_path):
    assert passes(sabotage(["--differing=300", "--verify=10", f"--keep={tmp_path}"]))
