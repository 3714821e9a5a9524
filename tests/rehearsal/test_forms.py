"""Every form, and every pair of options, answers on the simulated host as the original does."""

import math
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import graphpass
from graphpass.analysis.selection import Selection
from graphpass.compilation import compiler
from graphpass.rehearsal.hosts import host_for
from graphpass.runtime import Value
from graphpass.runtime.tpu import Figures
from graphpass.runtime.tpu_host.process import TpuHost
from graphpass.verification.running import sides
from graphpass.verification.running.subject import loaded
from tests.conftest import ROOT
from tests.conversion.sequences import TABLE, attend, recur
from tests.rehearsal import models
from tests.rehearsal.models import needs_host
from tests.stock import save_module, weights

pytestmark = needs_host

OPTIONS = {
    "batched": {"batch_sizes": "2,4"},
    "bfloat16": {"bfloat16": True},
    "sharded": {"cores_per_replica": 2},
    "replicas": {"replicas": 2, "topology": "v5e-4"},
}
FORMS = [form for count in (0, 1, 2, 4) for form in combinations(OPTIONS, count)]


def rehearsed(model, folder, batches="1,3", **options):
    graphpass.convert(model, output=folder / "out", verify=False, **options)
    return graphpass.rehearse(folder / "out", against=model, test_batches=batches)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: "+".join(form) or "serving")
@pytest.mark.parametrize("builder", models.BUILDERS, ids=lambda builder: builder.__name__)
def test_it_answers_as_the_original(builder, form, built, tmp_path):
    options = {key: value for name in form for key, value in OPTIONS[name].items()}
    result = rehearsed(built(builder), tmp_path, **options)
    assert (result.verdict, result.reason) == ("close" if "bfloat16" in form else "equal", None)
    assert any(comparison.threads > 1 for comparison in result.comparisons)
    cores = 4 if "replicas" not in form or "sharded" in form else 2
    assert {len(cluster.devices) for cluster in result.clusters} == {cores}


@pytest.mark.parametrize("form", [(), ("batched",), tuple(OPTIONS)], ids="+".join)
def test_an_encoder_with_length_buckets_answers_as_the_original(form, tmp_path):
    options = {key: value for name in form for key, value in OPTIONS[name].items()}
    result = rehearsed(ROOT / "testdata" / "encoder", tmp_path, length_buckets="8,32", **options)
    assert (result.verdict, result.reason) == ("close" if "bfloat16" in form else "equal", None)


@pytest.mark.parametrize("form", [(), ("batched", "replicas")], ids="+".join)
def test_a_loop_and_a_mean_over_padded_positions_answer_as_the_original(tf, form, tmp_path):
    def serve(ids):
        states = attend(tf, tf.gather(TABLE, ids))[:, ::-1]
        return {"y": tf.reduce_mean(recur(tf, states)[1], 1)}

    traced = tf.function(serve, input_signature=[tf.TensorSpec([None, None], tf.int32, "ids")])
    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), traced)
    options = {key: value for name in form for key, value in OPTIONS[name].items()}
    result = rehearsed(tmp_path / "model", tmp_path, length_buckets="8,32", **options)
    assert (result.verdict, result.reason, len(result.clusters)) == ("equal", None, 1)


def test_all_lengths_of_a_bucket_run_one_program(tmp_path):
    out = tmp_path / "out"
    graphpass.convert(
        ROOT / "testdata" / "encoder", output=out, length_buckets="8,32", verify=False
    )
    served = sides.selected(graphpass.load(out), Selection())
    with (
        TpuHost(host_for(served.meta).serialize(), 300) as host,
        loaded(replace(served, host=host, folder=out), "v1", 300) as model,
    ):
        for length in range(1, 35):
            ones = Value("int32", np.ones((1, length), np.int32))
            model.answer("serving_default", {"input_ids": ones, "attention_mask": ones})
    assert list(Counter(launch.program for launch in host.launches).values()) == [8, 24, 1, 1]


def test_a_decode_loop_answers_as_the_original(tmp_path):
    result = rehearsed(ROOT / "testdata" / "generator", tmp_path)
    assert (result.verdict, len(result.clusters)) == ("equal", 1)


@pytest.mark.parametrize(
    ("options", "cores"),
    [
        ({"replicas": 4, "topology": "v5e-4"}, 4),
        ({"replicas": 4}, 4),
        ({"replicas": 1}, 1),
        ({"replicas": 8}, 8),
        ({"replicas": 8, "topology": "v3-8"}, 8),
        ({"replicas": 2, "topology": "v5e-8", "cores_per_replica": 4}, 8),
        ({"cores_per_replica": 8}, 8),
    ],
    ids=str,
)
def test_the_host_is_the_models_own(options, cores, sentiment, tmp_path):
    result = rehearsed(sentiment, tmp_path, None, **options)
    assert (result.verdict, result.reason) == ("equal", None)
    assert result.clusters[0].devices == tuple(range(cores))


@pytest.fixture(scope="module")
def heavy(tf, tmp_path_factory):
    """One MiB of weights."""
    w, spec = tf.Variable(weights(512, 512) / 16), tf.TensorSpec([None, 512], name="x")
    path = tmp_path_factory.mktemp("heavy")
    return save_module(tf, path, [w], serving_default=(lambda x: {"y": tf.tanh(x @ w)}, spec))


@pytest.mark.parametrize(
    "options", [{}, {"replicas": 4}, {"replicas": 2, "topology": "v3-8"}], ids=str
)
def test_weights_stay_on_the_cores(options, heavy, tmp_path):
    result = rehearsed(heavy, tmp_path, "1,2,3", **options)
    assert result.verdict == "equal"
    assert result.sent_bytes < 2**14 < 2**20 < result.clusters[0].argument_bytes
    assert not any("each request sends" in note for note in graphpass.plan(heavy, **options).notes)


def test_the_plan_gives_the_bytes_where_they_do_not(heavy, tmp_path):
    options = {"replicas": 2, "topology": "v5e-4", "cores_per_replica": 2}
    result = rehearsed(heavy, tmp_path, **options)
    assert result.verdict == "equal"
    assert 2 * 2**20 < result.sent_bytes < 2 * 2**20 + 2**14
    assert 2**19 < result.clusters[0].argument_bytes < 2**19 + 2**14
    notes = graphpass.plan(heavy, **options).notes
    assert any("each request sends 1 MiB of variables to each replica" in note for note in notes)


@pytest.mark.parametrize("options", [{}, {"bfloat16": True}, {"shard": "*:1"}], ids=str)
def test_compile_splits_the_parameters_that_the_runtime_does(options, heavy, monkeypatch):
    from tensorflow.compiler.xla.service.hlo_pb2 import HloModuleProto
    from tensorflow.compiler.xla.xla_data_pb2 import BF16

    class Measuring(compiler.TpuCompiler):
        """In libtpu's place, it adds up one core's share of the parameters."""

        def hbm_limit(self):
            return 2**34

        def compile(self, hlo, *_):
            module = HloModuleProto.FromString(hlo)
            (entry,) = (c for c in module.computations if c.id == module.entry_computation_id)
            size = sum(
                math.prod(i.shape.dimensions)
                * (2 if i.shape.element_type == BF16 else 4)
                // math.prod(i.sharding.tile_assignment_dimensions)
                for i in entry.instructions
                if i.opcode == "parameter"
            )
            return Figures(size, size, None, None)

    monkeypatch.setattr(compiler, "TpuCompiler", Measuring)
    monkeypatch.setattr(compiler, "is_installed", lambda: True)
    model = graphpass.convert(heavy, cores_per_replica=4, verify=False, **options).model
    (program,) = graphpass.compile(model, topology="v5e-4", test_batches=3).programs
    (cluster,) = graphpass.rehearse(model, test_batches=3).clusters
    assert program.argument_bytes == cluster.argument_bytes < 2**20 / 3


@pytest.mark.parametrize("method", ["resize_bilinear", "resize_nearest_neighbor"])
def test_images_are_resized_as_on_a_cpu(method, tf, tmp_path):
    resize, w = getattr(tf.compat.v1.image, method), tf.Variable(weights(3, 3))
    ways = [{}, {"align_corners": True}, {"half_pixel_centers": True}]

    def model(x):
        return {f"y{i}": resize(x @ w, [3, 11], **way) @ w for i, way in enumerate(ways)}

    spec = tf.TensorSpec([None, 7, 4, 3], name="x")
    original = save_module(tf, tmp_path / "in", [w], serving_default=(model, spec))
    assert rehearsed(original, tmp_path).verdict == "equal"
    assert not graphpass.plan(original).clusters[1:]


def test_a_variable_of_unknown_shape_reaches_the_replicas(tf, tmp_path):
    w = tf.Variable(weights(8, 8), shape=tf.TensorShape(None))
    function = (lambda x: {"y": x @ tf.reshape(w, [8, 8])}, tf.TensorSpec([None, 8], name="x"))
    original = save_module(tf, tmp_path / "in", [w], serving_default=function)
    assert rehearsed(original, tmp_path, replicas=4).verdict == "equal"
