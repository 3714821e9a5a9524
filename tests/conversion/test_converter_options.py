"""`--converter-options`: the Cloud TPU Inference Converter's text."""

import pytest

import graphpass
from tests.stock import placed_ops, weights

BATCHING = """
batch_options {  # as in the converter's guide
  num_batch_threads: 2
  max_batch_size: 8
  batch_timeout_micros: 700
  allowed_batch_sizes: [2, 4]
  allowed_batch_sizes: 8
}
"""


@pytest.fixture(scope="module")
def aliased(tf, tmp_path_factory):
    module = tf.Module()
    module.first = tf.Variable(weights(8, 16), name="first")
    module.second = tf.Variable(weights(16, 8), name="second")
    inner = tf.function(lambda x: tf.tanh(x @ module.first), autograph=False)
    compiled = tf.function(
        lambda x: tf.math.erf(x @ module.second), autograph=False, jit_compile=True
    )
    serve = tf.function(lambda x: {"y": tf.exp(compiled(inner(x)))}, autograph=False)
    path = tmp_path_factory.mktemp("aliased")
    options = tf.saved_model.SaveOptions(function_aliases={"tpu_func": inner})
    tf.saved_model.save(
        module, path, serve.get_concrete_function(tf.TensorSpec([None, 8])), options
    )
    return path


@pytest.mark.parametrize(
    ("text", "ops"),
    [
        ('tpu_functions { function_alias: "tpu_func" }', {"Tanh"}),
        ("tpu_functions: < jit_compile_functions: true >", {"Erf"}),
        ("xla_functions { device_type: TPU jit_compile_functions: true }", {"Erf"}),
        ("tpu_functions { signature_name: 'serving_default' }", {"Tanh", "Erf", "Exp"}),
    ],
)
def test_functions_are_selected(aliased, text, ops):
    plan = graphpass.plan(aliased, converter_options=text)
    assert placed_ops(plan) & {"Tanh", "Erf", "Exp"} == ops


@pytest.mark.parametrize(
    ("text", "keywords", "narrow"),
    [
        ("", {}, True),
        ("", {"bfloat16": False}, False),
        ("bfloat16_optimization: DISABLED", {}, False),
        ("disable_default_optimizations: true", {}, False),
        ("disable_default_optimizations: true bfloat16_optimization: 1", {}, True),
        ("bfloat16_optimization_options { filterlist: ['MatMul', 'Conv2D'] }", {}, False),
    ],
)
def test_bfloat16_is_on_by_default(aliased, text, keywords, narrow):
    plan = graphpass.plan(aliased, converter_options=text, **keywords)
    assert bool(plan.clusters[0].bfloat16) == narrow


def test_a_field_at_its_default_changes_nothing(aliased):
    defaults = """
    enable_shared_replicate_cluster_name: false
    xla_io_optimization: DEFAULT
    xla_io_optimization_options { input_packing_threshold: 0 }
    bfloat16_optimization_options {
      preserve_signature: false enable_cast_outside: false
      experimental { convert_checkpoint: false }
    }
    xla_sharding_options { topology: "" function_sharding_specs: [] experimental {} }
    non_xla_device_placement_options { place_variables_on_cpu: DISABLED }
    internal_options { input_model_dir: "" }
    batch_options {
      max_batch_size: 4 low_priority_batch_options { mixed_priority_batching_policy: 0 }
    }
    """
    plain = graphpass.plan(aliased, converter_options="batch_options { max_batch_size: 4 }")
    assert graphpass.plan(aliased, converter_options=defaults) == plain


@pytest.mark.long
def test_batching_from_a_file_as_windows_saves_it(aliased, tmp_path):
    (tmp_path / "options.txt").write_text(BATCHING.replace("\n", "\r\n"), "utf-16")
    result = graphpass.convert(aliased, converter_options=tmp_path / "options.txt", batch_threads=3)
    assert result.verification.verdict == "close"
    bodies = result.model.to_graph_def().library.function
    (attrs,) = (n.attr for body in bodies for n in body.node_def if n.op == "BatchFunction")
    keys = ("num_batch_threads", "max_batch_size", "batch_timeout_micros", "max_enqueued_batches")
    assert [attrs[key].i for key in keys] == [3, 8, 700, 10]
    assert (attrs["allowed_batch_sizes"].list.i, attrs["enable_large_batch_splitting"].b) == (
        [2, 4, 8],
        True,
    )
    assert any("io_shape_optimization is not implemented" in note for note in result.plan.notes)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("sharding_specs { var_name_regex: 'fi.*' split_spec { num_devices: 2 } }", {"first": 0}),
        (
            "experimental { policy_based_sharding_spec { policy: LAST_DIM } }",
            {"first": 1, "second": 1},
        ),
        (
            "experimental { policy_based_sharding_spec {policy: FIRST_DIM min_dimension_size: 9}}",
            {"second": 0},
        ),
    ],
)
@pytest.mark.parametrize("counts", [{}, {"num_tasks": 1, "num_tpu_devices_per_task": 2}])
def test_sharding(aliased, text, wanted, counts):
    from google.protobuf.text_encoding import CEscape
    from tensorflow.core.protobuf.tpu.topology_pb2 import TopologyProto

    topology = TopologyProto(
        mesh_shape=[1, 1, 1, 2], device_coordinates=[0, 0, 0, 0, 0, 0, 0, 1], **counts
    )
    escaped = CEscape(topology.SerializeToString(), False)
    options = f'xla_sharding_options {{ num_cores_per_replica: 2 topology: "{escaped}" {text} }}'
    plan = graphpass.plan(aliased, converter_options=options)
    assert {shard.weight: shard.dimension for shard in plan.clusters[0].shards} == wanted


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("xla_io_optimization: ENABLED", "xla_io_optimization is not implemented"),
        (
            "batch_options { max_batch_size: 4 low_priority_batch_options { max_batch_size: 2 } }",
            "batch_options.low_priority_batch_options.max_batch_size is not implemented",
        ),
        (
            "bfloat16_optimization_options { preserve_signature: true }",
            "preserve_signature is not implemented",
        ),
        ("bfloat16_optimization_options { preserve_signatures: false }", "misspelt"),
        ("tpu_function { function_alias: 'x' }", 'misspelt.*"tpu_function"'),
        ("bfloat16_optimization_options { scope: ALL }", "scope is implemented only for TPU"),
        ("bfloat16_optimization: true", 'State" has no value named true'),
        ("batch_options { max_batch_size: 2 allowed_batch_sizes: 4 }", "must be at least"),
        ("batch_options { max_batch_size: 2 } batch_options { max_batch_size: 4 }", "same values"),
        ("tpu_functions { function_alias: 'a' } tpu_functions { function_alias: 'a' }", "twice"),
        ("tpu_functions { function_alias: 'absent' }", "no function or alias absent"),
        ("tpu_functions { function_alias: ", "not protobuf text"),
        ("a {" * 500, "not protobuf text"),
        ("bfloat16_optimization: 1 bfloat16_optimization: 2", 'multiple "bfloat16_optimization"'),
        (
            "xla_functions { device_type: TPU device_execution_type: MULTIPLE_DEVICE }",
            "device_execution_type is not implemented",
        ),
        ("absent.pbtxt", "cannot be read"),
    ],
)
def test_what_is_not_implemented_is_named(aliased, text, cause):
    with pytest.raises(graphpass.OptionError, match=cause):
        graphpass.plan(aliased, converter_options=text)
