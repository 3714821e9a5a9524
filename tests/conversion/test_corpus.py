from tests.corpus import each_model
from tools.corpus_table import convert_row


@each_model()
def test_a_corpus_model_converts_and_verifies_or_is_refused_for_a_true_reason(entry):
    row = convert_row(entry)
    assert row.sound, row.note
