"""Ten times the model costs about ten times the work, counted in calls."""

import cProfile

import pytest

import graphpass
from tests.stock import v1_graph, weights


def checked_chain(tf, x, kernel, count):
    for _ in range(count):
        x = tf.debugging.check_numerics(x @ kernel, "not finite")


def many_outputs(tf, x, kernel, count):
    for index in range(count):
        tf.tanh(x @ kernel + float(index))


@pytest.mark.parametrize(
    ("build", "options"),
    [(checked_chain, {"batch_sizes": "1,8"}), (many_outputs, {"replicas": 2})],
    ids=["checks", "outputs"],
)
@pytest.mark.long
def test_a_conversion_and_its_proof_grow_with_the_model(tf, build, options):
    calls = []
    for count in (2, 30, 300):
        with v1_graph(tf) as graph:
            x = tf.compat.v1.placeholder(tf.float32, [None, 4], "x")
            build(tf, x, tf.constant(weights(4, 4)), count)
        model = graph.as_graph_def()
        with cProfile.Profile() as profile:
            result = graphpass.convert(model, prove_only=True, **options)
        assert result.verification.proof.status == "proved"
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    # The first run pays for imports.
    assert calls[2] < 12 * calls[1]
