"""Batching answers what the original does, and a bad request fails alone, under both loaders."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphpass
from tests.stock import assert_same, placed_ops, save_module, v1_loaded, v2_loaded, weights

TABLE, KERNEL = weights(10, 6), weights(6, 6)
FORMS = {"serving": {}, "cpu": {"target": "cpu", "replicas": 2}}
SLOW = {"batch_sizes": "1,8", "batch_timeout_micros": 20_000, "batch_queue": 32}


def outcome(tf, answer, feed):
    try:
        return answer("serve", **feed)
    except (tf.errors.InvalidArgumentError, tf.errors.CancelledError) as error:
        return error


def assert_served_alike(tf, tmp_path, form, function, specs, feeds):
    """Send the requests together, and return the plan and the errors."""
    table, kernel = tf.Variable(TABLE), tf.Variable(KERNEL)
    serve = (lambda *inputs: {"y": function(table, kernel, *inputs)}, *specs)
    source = save_module(tf, tmp_path / "in", [table, kernel], serve=serve)
    result = graphpass.convert(source, prove_only=True, **SLOW, **FORMS[form])
    model = result.model if form == "cpu" else graphpass.lower(result.model, verify=False).model
    path, errors = model.save(tmp_path / "out"), []
    with v2_loaded(tf, source) as original:
        wanted = [outcome(tf, original, feed) for feed in feeds]
    for loaded in (v1_loaded(tf, path, cpus=2), v2_loaded(tf, path)):
        with loaded as answer, ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda feed, answer=answer: outcome(tf, answer, feed), feeds))
        for new, old in zip(found, wanted, strict=True):
            assert isinstance(new, dict) == isinstance(old, dict), f"{new}, not {old}"
            assert_same(new, old) if isinstance(old, dict) else errors.append(new)
    assert "MatMul" in placed_ops(result.plan) or "BatchMatMulV2" in placed_ops(result.plan)
    return result.plan, errors


@pytest.mark.parametrize("form", FORMS)
def test_one_query_many_documents_no_rows_and_very_many(tf, tmp_path, form):
    def score(table, kernel, query, documents):
        return tf.reduce_sum((query @ kernel) * (documents @ kernel), -1)

    specs = [tf.TensorSpec([None, 6], name=name) for name in ("query", "documents")]
    counts = [(1, 5), (2, 2), (5, 1), (0, 0), (1, 0), (3, 2), (11, 11), (300, 300), (1, 1)] * 2
    feeds = [{"query": weights(a, 6), "documents": weights(b, 6, seed=1)} for a, b in counts]
    assert len(assert_served_alike(tf, tmp_path, form, score, specs, feeds)[1]) == 4


@pytest.mark.parametrize("form", FORMS)
def test_requests_of_other_lengths_than_their_neighbours(tf, tmp_path, form):
    def pool(table, kernel, x):
        return tf.reduce_sum(x @ kernel, 1)

    feeds = [{"x": weights(1 + n % 2, n % 4, 6, seed=n)} for n in range(1, 25)]
    specs = [tf.TensorSpec([None, None, 6], name="x")]
    assert not assert_served_alike(tf, tmp_path, form, pool, specs, feeds)[1]


@pytest.mark.parametrize(
    ("form", "expression"),
    [
        ("cpu", "tf.gather(table, ids) @ kernel"),
        ("cpu", "tf.gather(table, ids - 1) @ kernel"),
        ("serving", "tf.gather(table, ids - 1) @ kernel"),
        ("serving", "tf.gather_nd(TABLE, ids[:, None]) @ kernel"),
        ("cpu", "tf.gather(tf.one_hot(ids, 6) @ kernel, ids, batch_dims=1)"),
        ("cpu", "tf.one_hot(7 // ids, 6) @ kernel"),
        ("cpu", "tf.nn.sparse_softmax_cross_entropy_with_logits(ids, tf.one_hot(ids, 6) @ kernel)"),
        ("cpu", "tf.gather(table, ids + tf.argmax(tf.one_hot(ids, 6) @ kernel, 1, tf.int32))"),
    ],
)
@pytest.mark.long
def test_a_bad_value_fails_only_its_own_request(tf, tmp_path, form, expression):
    def serve(table, kernel, ids):
        return eval(expression, {"tf": tf, "TABLE": TABLE, **locals()})

    requests = [[1, 2], [3], [98765], [4, 1], [], [0], [2], [-1, 1]] * 2
    feeds = [{"ids": np.array(ids, np.int32)} for ids in requests]
    specs = [tf.TensorSpec([None], tf.int32, "ids")]
    assert assert_served_alike(tf, tmp_path, form, serve, specs, feeds)[1]


def test_requests_that_fit_still_share_a_batch(tf, tmp_path):
    kernel = tf.Variable(KERNEL)
    serve = (lambda x: {"y": x @ kernel}, tf.TensorSpec([None, None, 6], name="x"))
    source = save_module(tf, tmp_path / "in", [kernel], serve=serve)
    options = {"batch_sizes": "2", "batch_timeout_micros": 600_000_000, "verify": False}
    path = graphpass.lower(
        graphpass.convert(source, **options).model, output=tmp_path / "out"
    ).output
    for loaded in (v1_loaded(tf, path), v2_loaded(tf, path)):
        with loaded as answer, ThreadPoolExecutor(1) as pool:
            first = pool.submit(answer, "serve", x=weights(1, 3, 6))
            with pytest.raises(TimeoutError):
                first.result(0.5)
            answer("serve", x=weights(1, 3, 6, seed=1))
            assert_same(first.result(), {"y": weights(1, 3, 6) @ KERNEL})


def test_batching_is_refused_with_devices_on_other_tasks(sentiment):
    with pytest.raises(graphpass.OptionError, match="a batch runs in one process"):
        graphpass.plan(
            sentiment, target="cpu", batch_sizes=8, devices="/job:w/task:0,/job:w/task:1"
        )
