import contextlib
import itertools

import numpy as np
import pytest

import graphpass
from graphpass.auditing.registry import CHECKS
from graphpass.schema.kernels import casts
from tests import stock
from tests.auditing import (  # noqa: F401
    collective_cases,
    graph_cases,
    kernel_cases,
    loader_cases,
    saved_cases,
    serving_cases,
    tpu_cases,
)
from tests.auditing.cases import CASES, findings

X = np.ones((4, 4), np.float32)
REFUSALS = (AssertionError, AttributeError, KeyError, OSError, RuntimeError, TypeError, ValueError)


def run_in_tensorflow(tf, model):
    if not hasattr(model, "is_dir"):
        return stock.run_graph(tf, model, "y:0", {"x:0": X})
    with stock.v1_loaded(tf, model) as answer:
        answer("serving_default", x=X)
    with stock.v2_loaded(tf, model) as answer:
        return answer("serving_default", x=X)


def test_every_rule_has_a_case():
    assert {case.code for case in CASES} == {check.rule.code for check in CHECKS}


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.code}-{case.build.__name__}")
def test_trigger_and_near_miss(tf, case, tmp_path):
    (tmp_path / "bad").mkdir(), (tmp_path / "good").mkdir()
    bad, good = case.build(tf, True, tmp_path / "bad"), case.build(tf, False, tmp_path / "good")
    found = graphpass.audit(bad, isolated=True, **case.keywords).findings
    assert case.severity in [f.severity for f in found if f.code == case.code], found
    missed = findings(good, case.code, **case.keywords)
    assert [f for f in missed if f.severity != "note" or case.severity == "note"] == []
    if case.judged:
        run_in_tensorflow(tf, good)
        assert [f for f in findings(good, **case.keywords) if f.severity == "error"] == []
        with pytest.raises((tf.errors.OpError, *REFUSALS)):
            run_in_tensorflow(tf, bad)


@pytest.mark.parametrize(
    "build",
    [
        tpu_cases.more_replicas_than_inputs,
        tpu_cases.body_node_unmarked,
        tpu_cases.two_clusters_joined,
        tpu_cases.hard_placement,
        tpu_cases.host_collective_in_a_cluster,
    ],
    ids=lambda build: build.__name__,
)
def test_the_tpu_bridge_agrees(tf, build):
    from graphpass.runtime.child.compilers import bridge

    bridge(build(tf, False, None).SerializeToString(), 8)
    with pytest.raises(tf.errors.OpError):
        bridge(build(tf, True, None).SerializeToString(), 8)


def test_every_offender_in_a_loop_has_its_call_path(tf):
    found = findings(tpu_cases.unsupported_ops_in_a_loop(tf, True), "TPU013")
    assert {f.op for f in found} == {"AsString", "StringToNumber", "MatrixDeterminant"}
    for finding in found:
        assert finding.call_path[0] == "PartitionedCall"
        assert finding.call_path[-1] == finding.function
        assert "while_body" in finding.function


def test_a_training_graph_is_named_as_one(tf):
    (finding,) = findings(tpu_cases.infeed_and_outfeed(tf, True), "TGT004", target="cpu")
    assert "TPU training graph" in finding.message
    assert "lower" not in finding.fix


def test_fixes_name_the_remedy(tf):
    (cudnn,) = findings(graph_cases.cudnn_rnn_that_a_request_reaches(tf, True), "TGT001")
    assert "use_cudnn=False" in cudnn.fix
    pooling = graph_cases.channels_first_pooling(tf, True)
    assert "nchw-to-nhwc" in findings(pooling, "TGT002")[0].fix
    assert findings(pooling, target="gpu") == []


def test_wrong_tags_are_listed(tf, tmp_path):
    path = saved_cases.tagged_for_training(tf, True, tmp_path)
    assert "found train" in findings(path, "TGT005")[0].message


def test_a_default_attribute_is_only_a_note(tf):
    graph = graph_cases.attribute_from_a_later_release(tf, False)
    (finding,) = findings(graph, "RUN002", runtime="2.8")
    assert (finding.severity, "downgrade(runtime=2.8)" in finding.fix) == ("note", True)
    assert findings(graph, runtime="2.22.0", select="RUN") == []


def test_run_time_keys_are_unknown_and_no_error(tf):
    with stock.v1_graph(tf) as graph:
        key = tf.compat.v1.placeholder(tf.int32, [])
        collective_cases.member(tf, tf.ones([2]), 0, group=key)
    found = findings(graph.as_graph_def())
    assert [(f.code, f.severity) for f in found] == [("COL009", "note")]


def test_mixed_rows_really_change_the_answer(tf):
    graph = graph_cases.centred_over_the_batch(tf, True)
    assert np.abs(stock.run_graph(tf, graph, "y:0", {"x:0": X + np.eye(4)}).sum(0)).max() > 0.1
    (finding,) = findings(graph, "SRV008")
    assert finding.op == "Mean"


def test_a_sound_sharded_launch_has_no_finding(tf):
    assert findings(tpu_cases.several_cores_on_several_hosts(tf, False, None)) == []


def test_each_metagraph_is_judged_for_the_server_that_loads_it(tf, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    path = saved_cases.exported(tf, tmp_path)
    graphpass.convert(path, output=tmp_path / "tpu", verify=False)
    both = b"".join((p / "saved_model.pb").read_bytes() for p in (path, tmp_path / "tpu"))
    (path / "saved_model.pb").write_bytes(SavedModel.FromString(both).SerializeToString())
    for target in ("cpu", "tpu", None):
        audit = graphpass.audit(path, target=target, isolated=True)
        assert (audit.passed, [seen.target for seen in audit.audited]) == (True, ["cpu", "tpu"])
    assert findings(path, "TGT004", target="cpu", tags="serve,tpu")
    (path / "link").symlink_to(tmp_path)
    assert len(findings(path, "SAF007")) == len(findings(path, "SAF007", tags="serve,tpu")) == 1


def test_a_forgotten_vocabulary_is_no_reason_for_distrust(tf, tmp_path):
    (finding,) = findings(kernel_cases.vocabulary_on_the_exporting_machine(tf, True, tmp_path))
    assert "/job/words.txt" in finding.message
    assert ("asset" in finding.fix, "trust" in finding.fix) == (True, False)
    ordered = kernel_cases.path_read_before_it_is_assigned(tf, False, tmp_path / "ordered")
    assert findings(ordered) == []


def test_a_warm_up_record_without_a_request_is_no_error(tf, tmp_path):
    path = kernel_cases.warm_up_without_a_request(tf, True, tmp_path)
    assert graphpass.audit(path, isolated=True).passed


def test_cast_takes_the_pairs_that_its_kernel_does(tf):
    names = "bool uint8 int32 uint64 qint8 float16 float64 complex64 string int4 float8_e5m2"
    for source, result in itertools.product(map(tf.as_dtype, names.split()), repeat=2):
        x = tf.constant([""] if source == tf.string else np.zeros(1, source.as_numpy_dtype), source)
        is_taken = casts(source.as_datatype_enum, result.as_datatype_enum, compiled=False)
        with contextlib.nullcontext() if is_taken else pytest.raises(tf.errors.UnimplementedError):
            tf.raw_ops.Cast(x=x, DstT=result)
