import pytest

import graphpass
from tests.corpus import corpus_entry, each_model
from tools.corpus.convert import pinned_row


@each_model()
def test_a_corpus_model_converts_and_verifies_or_is_refused_for_a_true_reason(entry):
    row = pinned_row(entry)
    assert row.sound, row.note


@pytest.mark.parametrize("error", [graphpass.ModelError, graphpass.NotApplicableError])
def test_another_error_does_not_pass_for_the_expected_refusal(error, monkeypatch):
    def convert(*args, **keywords):
        raise error("something else")

    entry = corpus_entry("litert_custom_op")
    assert pinned_row(entry).sound
    monkeypatch.setattr(graphpass, "convert", convert)
    assert not pinned_row(entry).sound
