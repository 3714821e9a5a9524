"""`--prove-only` and `--strict`."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import graphpass
from graphpass.cli import group
from tests.stock import v1_graph, weights


def run(*words):
    return CliRunner().invoke(group, list(map(str, words)), catch_exceptions=False)


def written(tf, path, function, op=None):
    with v1_graph(tf) as graph:
        tf.identity(function(tf.compat.v1.placeholder(tf.float32, [None, 64], "x")), "y")
    graph_def = graph.as_graph_def()
    for node in graph_def.node:
        node.op = op if op and node.op == "Tanh" else node.op
    path.write_bytes(graph_def.SerializeToString())
    return path


def test_a_proof_starts_no_process_and_imports_no_tensorflow(sentiment, tmp_path):
    program = f"""
import sys, graphpass
started = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
found = graphpass.convert({str(sentiment)!r}, output={str(tmp_path / "out")!r}, prove_only=True)
found = found.verification
print(found.proof.status, found.feeds, started, "tensorflow" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert done.stdout == "proved 0 [] False\n"


def test_what_is_not_proved_is_not_written(sentiment, tmp_path):
    done = run("convert", sentiment, "-o", tmp_path / "out", "--bfloat16", "--prove-only")
    assert (done.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "leave out --prove-only" in done.stderr


def test_a_model_that_cannot_run_here_can_be_proved(tf, tmp_path):
    model = written(tf, tmp_path / "a.pb", lambda x: tf.tanh(x @ weights(64, 64)), "CustomOp")
    done = run("convert", model, "-o", tmp_path / "b.pb", "--prove-only", "--format", "json")
    assert (done.exit_code, json.loads(done.stdout)["verification"]["proof"]["status"]) == (
        0,
        "proved",
    )
    other = written(tf, tmp_path / "c.pb", lambda x: tf.tanh(x @ weights(64, 64)), "OtherOp")
    assert run("verify", model, other, "--prove-only").exit_code == 2


def test_stripped_checks_are_an_assumption_of_the_proof(tf, tmp_path):
    model = written(tf, tmp_path / "a.pb", lambda x: tf.debugging.check_numerics(tf.tanh(x), ""))
    proof = graphpass.transform(model, passes="strip-debug", prove_only=True).verification.proof
    assert "assertions and prints do not count" in proof.assumptions


def test_strict_refuses_a_weak_verdict(tf, tmp_path):
    def dead(x):
        return tf.nn.relu(-tf.abs(x @ tf.constant(weights(64, 64))) - 1)

    model = written(tf, tmp_path / "a.pb", dead)
    words = "convert", model, "--bfloat16", "-o", tmp_path / "b.pb"
    refused = run(*words, "--strict")
    assert (refused.exit_code, "weak" in refused.stderr) == (1, True)
    assert run(*words).exit_code == 0
    statuses = [
        run("verify", model, tmp_path / "b.pb", *flag).exit_code for flag in ([], ["--strict"])
    ]
    assert statuses == [0, 1]


@pytest.mark.parametrize("other", [{"verify": False}, {"rehearse": True}])
def test_options_that_contradict_a_proof_are_refused(sentiment, other):
    with pytest.raises(graphpass.OptionError, match="--prove-only"):
        graphpass.convert(sentiment, prove_only=True, **other)
