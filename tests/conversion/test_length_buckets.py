"""`convert --length-buckets`, judged by what stock TensorFlow answers with the original."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphpass
from tests.conftest import ROOT
from tests.conversion.sequences import (
    BY_REQUEST,
    BY_ROW,
    LAYERS,
    POOLS,
    REFUSED,
    TABLE,
    W,
    text_model,
)
from tests.stock import (
    assert_same,
    on_cpu,
    session_of,
    v1_graph,
    v1_loaded,
    v2_loaded,
)
from tests.verification.builders import graph

ENCODER = ROOT / "testdata" / "encoder"
FORMS = {
    "serving": {},
    "batching": {"batch_sizes": 8},
    "tpu": {"batch_sizes": "2,8", "replicas": 2, "topology": "v5e-4"},
    "cpu": {"target": "cpu", "replicas": 2},
}


def requests(lengths=range(11)):
    """Each length, in rows with and without the id 0, and with nothing else."""
    rng = np.random.default_rng(0)
    for length in lengths:
        ids = rng.integers(1, 10, (3, length), "int32")
        yield ids * np.int32([np.ones(length), rng.integers(0, 2, length), np.zeros(length)])
        yield ids[:1]


def outcome(tf, run, *args, **feed):
    try:
        return run(*args, **feed)
    except tf.errors.InvalidArgumentError:
        return None


def assert_alike(tf, old, new, feeds):
    """All at once, so that requests of different lengths meet in a batch."""
    wanted = [outcome(tf, old, feed) for feed in feeds]
    assert any(one is not None for one in wanted)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda feed: outcome(tf, new, feed), feeds)
        for feed, found, due in zip(feeds, answers, wanted, strict=True):
            assert (found is None) == (due is None), feed
            if due is not None:
                assert_same(found, due)


def assert_graphs_alike(tf, before, after, feeds=None):
    feeds = feeds or [{"ids:0": ids} for ids in requests()]
    with session_of(tf, before) as old, session_of(tf, after, cpus=2) as new:
        assert_alike(tf, *(lambda f, s=s: s.run(["y0:0"], f) for s in (old, new)), feeds)


def converted(model, buckets="4,8", **options):
    """Proved, and ready for a CPU."""
    result = graphpass.convert(model, length_buckets=buckets, prove_only=True, **options)
    assert not result.verification.proof.differences
    return (
        result.model if "target" in options else graphpass.lower(result.model, verify=False).model
    )


def assert_served_alike(tf, path, feeds, **options):
    out = converted(path, **options).save(path.parent / "out")
    for loaded in v1_loaded, v2_loaded:
        with loaded(tf, path) as old, loaded(tf, out) as new:
            runs = (lambda f, run=run: run("serving_default", **f) for run in (old, new))
            assert_alike(tf, *runs, feeds)


def mostly_long(cases):
    return [pytest.param(c, marks=[pytest.mark.long] * bool(i % 4)) for i, c in enumerate(cases)]


@pytest.mark.parametrize("expression", mostly_long(BY_ROW))
def test_requests_of_any_length_share_a_batch(tf, expression):
    before = text_model(tf, expression)
    plan = graphpass.plan(before, length_buckets="4,8", batch_sizes=8)
    assert not {"outside-batch", "mixes-rows", "unknown-batch-axis"} & {g.reason for g in plan.host}
    # Where a convolution has no position to give, oneDNN answers with stale memory.
    empty = (0 if "tf.pad" in expression else 2) if "K3, 1, 'VALID'" in expression else None
    feeds = [{"ids:0": ids} for ids in requests(n for n in range(11) if n != empty)]
    assert_graphs_alike(tf, before, converted(before, batch_sizes=8).to_graph_def(), feeds)


@pytest.mark.parametrize("expression", mostly_long(BY_REQUEST))
def test_a_padded_request_gets_the_same_answer(tf, expression):
    before = text_model(tf, expression)
    assert_graphs_alike(tf, before, converted(before, pad="ids=77").to_graph_def())


@pytest.mark.parametrize(("expression", "op"), REFUSED)
def test_what_cannot_be_mended_is_refused_with_its_node(tf, expression, op):
    assert f"({op}): " in graphpass.plan(text_model(tf, expression), length_buckets="4,8").refusal


@pytest.mark.parametrize("seed", mostly_long(range(4)))
def test_random_models_answer_alike_in_every_form(tf, seed):
    rng = random.Random(seed)
    for form in FORMS.values():
        expression = rng.choice(POOLS)
        for layer in rng.sample(LAYERS, 3):
            expression = f"(lambda h: {expression})(tf.tanh({layer}))"
        before, pad = text_model(tf, expression), {"ids": rng.choice([0, 5, -1, 99])}
        after = converted(before, "4,12", pad=pad, **form).to_graph_def()
        feeds = [{"ids:0": ids} for ids in requests([1, 2, 3, 4, 5, 7, 11, 12, 13])]
        assert_graphs_alike(tf, before, after, feeds)


def unit_vectors(tf, ids):
    """The row of the id 0 has no norm."""
    states = tf.gather(TABLE * (np.arange(10) > 0)[:, None], ids) @ W
    unit = states / tf.norm(states, axis=-1, keepdims=True)
    return tf.reduce_sum(unit * tf.cast(ids != 0, tf.float32)[..., None], 1)


def attention_above_padding(tf, ids):
    states = tf.gather(TABLE, ids) @ W
    scores = tf.where(ids > 1, states[..., 0], -1e9)
    return tf.einsum("bt,btd->bd", tf.nn.softmax(scores), states)


def maximum_below_its_mask(tf, ids):
    states = tf.gather(TABLE, ids) @ W - 25_000
    return tf.reduce_max(states - 1e4 * tf.cast(ids == 0, tf.float32)[..., None], 1)


def power_under_a_mask(tf, ids):
    x = tf.cast(ids, tf.float32)
    return tf.reduce_sum(tf.pow(x, -0.5) * tf.sign(x), 1, True) @ W[:1]


def checked(tf, ids):
    """Its checks would refuse the padding, and must still refuse a bad request."""
    tf.debugging.assert_positive(ids)
    inverse = tf.debugging.check_numerics(1 / tf.cast(ids, tf.float32), "inverse")
    return (tf.gather(TABLE, 9 // ids) @ W) * inverse[..., None]


@pytest.mark.parametrize(
    ("build", "pad"),
    [
        (unit_vectors, 0),
        (attention_above_padding, 1),
        (maximum_below_its_mask, 0),
        (power_under_a_mask, 0),
        (checked, 0),
    ],
)
@pytest.mark.long
def test_nothing_leaks_from_an_added_position(tf, tmp_path, build, pad):
    spec = tf.TensorSpec([None, None], tf.int32, "ids")
    serve = tf.function(lambda ids: {"y": build(tf, ids)}, input_signature=[spec])
    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), serve)
    rows = [*requests([1, 3, 4, 9]), np.int32([[0, 1, 0]]), np.int32([[3, 1, 4]])]
    assert_served_alike(tf, tmp_path / "model", [{"ids": ids} for ids in rows], pad={"ids": pad})


RECURRENT = {
    "masked": lambda k: [k.Embedding(10, 4, mask_zero=True), k.LSTM(3)],
    "unmasked": lambda k: [k.Embedding(10, 4), k.GRU(3)],
    "both-ways": lambda k: [
        k.Embedding(10, 4, mask_zero=True),
        k.Bidirectional(k.LSTM(3, return_sequences=True)),
        k.GlobalAveragePooling1D(),
    ],
    "pooled": lambda k: [
        k.Embedding(10, 4),
        k.Conv1D(3, 3, padding="causal"),
        k.MaxPooling1D(2, padding="same"),
        k.SimpleRNN(3),
    ],
}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("masked", "batching"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("unmasked", "tpu"), ("both-ways", "batching"), ("pooled", "serving")]
        ),
    ],
)
def test_a_keras_loop_keeps_its_state_at_the_added_steps(tf, tmp_path, name, form):
    keras = pytest.importorskip("keras", "3")
    keras.utils.set_random_seed(0)
    given = keras.Input((None,), dtype="int32", name="ids")
    model = keras.Sequential([given, *RECURRENT[name](keras.layers)])
    model.export(str(tmp_path / "model"), verbose=False)
    plan = graphpass.plan(tmp_path / "model", length_buckets="4,8", **FORMS[form])
    assert len(plan.clusters) == 1 and not plan.host_loops
    feeds = [{"ids": ids} for ids in requests(range(1, 11))]
    assert_served_alike(tf, tmp_path / "model", feeds, **FORMS[form])


def test_a_tf1_branch_gets_the_true_length(tf):
    with v1_graph(tf) as built:
        ids = tf.compat.v1.placeholder(tf.int32, [None, None], "ids")
        scale = tf.compat.v1.cond(tf.shape(ids)[1] > 3, lambda: 1.0, lambda: 2.0)
        tf.multiply(tf.gather(TABLE, ids) @ W, scale, name="y0")
    before = built.as_graph_def()
    assert_graphs_alike(tf, before, converted(before, outputs="y0").to_graph_def())


def test_a_fixed_batch_size_needs_no_length_for_each_row(tf):
    def build(ids):
        h = tf.gather(TABLE, ids) @ W
        return tf.reduce_mean(h, 1) + h[:, -1]

    before = graph(tf, build, ids=("int32", [1, None]))
    feeds = [{"ids:0": ids[:1]} for ids in requests()]
    assert_graphs_alike(tf, before, converted(before).to_graph_def(), feeds)


def seen_lengths(tf, model, lengths):
    (call,) = (n for n in model.to_graph_def().node if n.op == "TPUPartitionedCall")
    fetch = next(name for name in call.input if name.removesuffix(":0") == "length_buckets/pad")
    with session_of(tf, on_cpu(model)) as session:
        return [session.run(f"{fetch}:0", {"ids:0": np.ones((1, n))}).shape[1] for n in lengths]


def test_the_cluster_sees_only_the_buckets(tf):
    before = text_model(tf, "tf.reduce_mean(h, 1)")
    model = graphpass.convert(before, length_buckets="4,8", verify=False).model
    assert seen_lengths(tf, model, range(11)) == [0, 4, 4, 4, 4, 8, 8, 8, 8, 9, 10]


@pytest.mark.parametrize("positions", ["tf.constant(P)[:n]", "tf.gather(P, tf.range(n))"])
def test_no_bucket_is_longer_than_a_table_of_positions(tf, positions):
    before = text_model(tf, f"h + {positions}")
    result = graphpass.convert(before, length_buckets="4,16,32", verify=False)
    assert result.plan.length_buckets == (4, 12)
    assert seen_lengths(tf, result.model, [4, 5, 12, 13]) == [4, 12, 12, 13]
    feeds = [{"ids:0": ids} for ids in requests([3, 11, 12, 13])]
    assert_graphs_alike(tf, before, converted(before, "4,16,32").to_graph_def(), feeds)


def test_each_input_has_its_own_length_and_may_have_its_own_rows(tf):
    def build(query, passage):
        one, other = (tf.reduce_mean(tf.gather(TABLE, ids) @ W, 1) for ids in (query, passage))
        return one * other

    before = graph(tf, build, query=("int32", [None, None]), passage=("int64", [None, None]))
    after = converted(before, 8, pad={"query": 9}).to_graph_def()
    passages = [[3, 0, 9, 4, 5]], [[1, 2], [3, 4], [5, 6]], np.zeros((0, 3))
    feeds = [{"query:0": [[1, 2]], "passage:0": passage} for passage in passages]
    assert_graphs_alike(tf, before, after, feeds)
    with session_of(tf, after) as session:
        query, passage = session.run(["length_buckets/pad:1", "length_buckets/pad:0"], feeds[0])
    assert query.tolist() == [[1, 2, 9, 9, 9, 9, 9, 9]] and passage.shape == (1, 8)


def test_bfloat16_loses_no_more_with_buckets(tf):
    before = text_model(tf, "tf.reduce_mean(tf.nn.softmax(s / 9) @ h, 1)")
    plain, padded = (
        on_cpu(graphpass.convert(before, bfloat16=True, verify=False, **options).model)
        for options in ({}, {"length_buckets": "4,8"})
    )
    with session_of(tf, plain) as old, session_of(tf, padded) as new:
        for ids in requests(range(1, 10)):
            found, wanted = (session.run("y0:0", {"ids:0": ids}) for session in (new, old))
            np.testing.assert_allclose(found, wanted, atol=2**-7 * np.abs(wanted).max())


@pytest.mark.parametrize(
    "form",
    [{}, {"replicas": 2, "topology": "v5e-4"}, {"target": "cpu", "replicas": 2}],
    ids=["serving", "tpu", "cpu"],
)
@pytest.mark.long
def test_an_encoder_answers_concurrent_requests_of_any_length(tf, tmp_path, form):
    options = {"length_buckets": "8,32", "batch_sizes": "2,8", "prove_only": True, **form}
    result = graphpass.convert(ENCODER, **options)
    assert result.verification.verdict == "equal"
    assert "TPU016" not in {finding.code for finding in result.audit.findings}
    out = (
        graphpass.lower(result.model, verify=False).model if "target" not in form else result.model
    )
    rng = np.random.default_rng(0)
    shapes = [(rng.integers(0, 4), length) for length in rng.integers(1, 40, 64)]
    feeds = [
        {
            "input_ids": rng.integers(0, 100, s, "int32"),
            "attention_mask": rng.integers(0, 2, s, "int32"),
        }
        for s in shapes
    ]
    with (
        v1_loaded(tf, ENCODER) as old,
        v1_loaded(tf, out.save(tmp_path / "out"), cpus=2) as new,
        ThreadPoolExecutor(8) as pool,
    ):
        feeds = [feed for feed in feeds if feed["input_ids"].size]
        for feed, found in zip(
            feeds, pool.map(lambda f: new("serving_default", **f), feeds), strict=True
        ):
            assert_same(found, old("serving_default", **feed))


def test_the_objects_of_a_padded_model_answer_too(tf, tmp_path):
    model = graphpass.convert(ENCODER, length_buckets=8, batch_sizes=2, verify=False).model
    out = graphpass.lower(model, verify=False).model.save(tmp_path / "out")
    feed = {"input_ids": [[5, 6, 7]], "attention_mask": [[1, 1, 0]]}
    with v2_loaded(tf, ENCODER) as old, v2_loaded(tf, out) as new:
        assert_same(new("serving_default", **feed), old("serving_default", **feed))


@pytest.mark.long
def test_batching_an_open_length_needs_no_buckets():
    found = graphpass.convert(ENCODER, batch_sizes=4).verification
    assert (found.verdict, found.proof.status) == ("equal", "proved")


def test_a_batch_axis_must_be_one_of_the_input(tf):
    with pytest.raises(graphpass.OptionError, match="=2 does not fit"):
        graphpass.plan(text_model(tf, "h"), length_buckets=8, batch_axis="ids=2")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"length_buckets": "0,8"}, "lengths from 1"),
        ({"length_buckets": ""}, "takes lengths"),
        ({"pad": "input_ids=1"}, "belongs to --length-buckets"),
        ({"length_buckets": 8, "pad": "ids=1"}, "which is no input"),
        ({"length_buckets": 8, "pad": "input_ids=0.5"}, "does not fit the input's type, int32"),
        ({"length_buckets": 8, "pad": "input_ids=9999999999"}, "does not fit"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, cause):
    with pytest.raises(graphpass.OptionError, match=cause):
        graphpass.plan(ENCODER, **options)


def test_a_model_without_an_open_length_is_told_so(tf):
    before = graph(tf, lambda x: x @ W, x=("float32", [None, 4]))
    assert "no input has an open length" in graphpass.plan(before, length_buckets=8).refusal
