"""One graph with clusters of every kind, written by TensorFlow's own builder, compiled once."""

import numpy as np
import pytest

import graphpass
from graphpass.devices.assignment import assign_devices
from graphpass.devices.topology import load_topology
from graphpass.render.compilation import compilation_text
from tests.compilation.needs import needs_compiler

pytestmark = needs_compiler

BATCH, WIDTH = 16, 1024
MATRIX_BYTES = 4 * WIDTH * WIDTH
GIB = 2**30


def on(tf, name, replicas, cores=1):
    ours = assign_devices(load_topology(name), replicas, cores)
    return tf.tpu.experimental.DeviceAssignment(
        tf.tpu.experimental.Topology(ours.topology.serialize()),
        np.reshape(ours.coordinates, (replicas, cores, 4)),
    )


def clusters(tf):
    """For each name: the computation, each replica's inputs, and the device assignment."""
    from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_all_reduce
    from tensorflow.python.compiler.xla.experimental import xla_sharding

    x = tf.compat.v1.placeholder(tf.float32, [None, WIDTH], "x")
    size = tf.compat.v1.placeholder(tf.int32, [], "size")
    w = tf.compat.v1.get_variable("w", [WIDTH, WIDTH], use_resource=True)
    huge = tf.compat.v1.get_variable("table", [WIDTH, 2**23], use_resource=True)
    quarters, everyone = [[part] for part in tf.split(x, 4)], [[0, 1, 2, 3]]

    def looped(v):
        return tf.while_loop(lambda *_: True, lambda u: [u @ w], [v], maximum_iterations=100)

    def all_reduce(v):
        return xla_all_reduce(v @ w, everyone, "Add", "CrossReplica")

    def all_to_all(v):
        axes = {"concat_dimension": 0, "split_dimension": 1, "split_count": 4}
        return tf.raw_ops.AllToAll(input=v, group_assignment=everyone, **axes)

    def sharded(v):
        return v @ xla_sharding.split(w.read_value(), 1, 4, use_sharding_op=True)

    return {
        "variable": (lambda v: v @ w, [[x]], None),
        "frozen": (lambda v: v @ tf.constant(1.0, shape=[WIDTH, WIDTH]), [[x]], None),
        "looped": (looped, [[x]], None),
        "all_reduce": (all_reduce, quarters, on(tf, "v5e-4", 4)),
        "summed": (lambda v: tf.compat.v1.tpu.cross_replica_sum(v, everyone), quarters, None),
        "sharded": (sharded, [[x]], on(tf, "v5e-4", 1, 4)),
        "huge": (lambda v: v @ huge, [[x]], None),
        "dynamic": (lambda v, n: tf.reshape(v, [n, -1], name="culprit"), [[x, size]], None),
        "unsupported": (lambda v: tf.linalg.det(v[:4, :4], name="culprit"), [[x]], None),
        "elsewhere": (lambda v: -v, quarters, on(tf, "v3-8", 4)),
        "half": (lambda v: -v, quarters[:2], None),
        "all_to_all": (all_to_all, quarters, None),
    }


@pytest.fixture(scope="module")
def result(tf):
    tf.compat.v1.enable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        outputs = []
        for name, (computation, inputs, assignment) in clusters(tf).items():
            with tf.name_scope(name):
                built = tf.compat.v1.tpu.replicate(computation, inputs, None, assignment)
            outputs.append(tf.nest.flatten(built)[0].name)
    return graphpass.compile(
        graph.as_graph_def(), topology="v5e-4", outputs=outputs, test_batches=BATCH
    )


@pytest.fixture(scope="module")
def programs(result):
    return {program.cluster.removesuffix("/cluster"): program for program in result.programs}


@pytest.mark.parametrize("name", ["variable", "frozen"])
def test_weights_count_as_arguments_and_are_not_folded(programs, name):
    program = programs[name]
    assert (program.status, program.batch, program.device_ids) == ("compiled", BATCH, ((0,),))
    assert program.argument_bytes == MATRIX_BYTES + 4 * BATCH * WIDTH < program.hbm_bytes
    assert program.flops == pytest.approx(2 * BATCH * WIDTH * WIDTH, rel=0.01)
    assert 0 < program.estimated_seconds < 1


def test_a_loop_compiles_and_its_work_is_said_to_be_one_iteration(result, programs):
    assert programs["looped"].status == "compiled"
    assert programs["looped"].flops == pytest.approx(programs["variable"].flops, rel=0.05)
    assert (
        "work and time count only one iteration of each loop in looped/cluster" in result.warnings
    )


def test_replicas_compile_on_their_own_devices_with_their_share_of_the_batch(programs):
    program = programs["all_reduce"]
    assert (program.status, program.device_ids) == ("compiled", ((0,), (1,), (3,), (2,)))
    assert program.flops == pytest.approx(programs["variable"].flops / 4, rel=0.05)
    assert (programs["summed"].status, programs["summed"].replicas) == ("compiled", 4)


def test_a_sharded_weight_takes_a_quarter_of_each_core(programs):
    program = programs["sharded"]
    assert (program.status, program.cores_per_replica) == ("compiled", 4)
    assert program.argument_bytes == pytest.approx(MATRIX_BYTES / 4, rel=0.1)


def test_a_model_too_large_for_the_chip_is_refused_with_both_figures(result, programs):
    program = programs["huge"]
    assert program.status == "too-large"
    assert 15 * GIB < result.hbm_limit_bytes < 16 * GIB < 32 * GIB <= program.hbm_bytes < 34 * GIB
    assert f"needs {program.hbm_bytes / GIB:.2f} GiB of HBM" in program.problem
    assert "a core of v5e-4 has 15.75 GiB" in program.problem


def test_a_shape_that_depends_on_the_request_fails_at_its_node(result, programs):
    assert (programs["dynamic"].status, programs["dynamic"].node) == ("failed", "dynamic/culprit")
    assert "compile-time constant" in programs["dynamic"].problem
    assert compilation_text(result).endswith("verdict: does not compile for v5e-4")


def test_an_op_that_only_the_cpus_xla_takes_fails_at_its_node(programs):
    program = programs["unsupported"]
    assert (program.status, program.node) == ("failed", "unsupported/culprit")
    assert "bridge: 'tf.MatrixDeterminant' op isn't compilable for TPU" in program.problem


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("elsewhere", "failed", "but v5e-4 is a 2x2x1x1 mesh"),
        ("half", "failed", "must be 1 or all 4 devices of v5e-4"),
        ("all_to_all", "not-checked", "no XLA kernel for AllToAll"),
    ],
)
def test_what_never_reaches_the_compiler_says_why(programs, name, status, cause):
    assert programs[name].status == status
    assert cause in programs[name].problem
