import json
import os

import numpy as np
import pytest
from click.testing import CliRunner

import graphpass
from graphpass.cli import group
from graphpass.compilation import compiler
from graphpass.devices.topology import load_topology
from graphpass.runtime.child import tpu
from tests.compilation.needs import needs_compiler


def run(*arguments):
    return CliRunner().invoke(group, ["compile", *map(str, arguments)])


@pytest.fixture(scope="module")
def converted(sentiment, tmp_path_factory):
    output = tmp_path_factory.mktemp("converted") / "model"
    return graphpass.convert(sentiment, output=output, verify=False).output


def words_model(tf, *, reads_a_file=False):
    """The longest sentence decides the shape that reaches the cluster."""
    with tf.Graph().as_default() as graph:
        text = tf.compat.v1.placeholder(tf.string, [None], "text")
        text = text + tf.io.read_file("suffix.txt") if reads_a_file else text
        words = tf.sparse.to_dense(tf.compat.v1.string_split(text))
        lengths = tf.cast(tf.strings.length(words), tf.float32)
        wide = tf.compat.v1.tpu.rewrite(lambda v: v[..., None] * tf.ones(2**22), [lengths])
        tf.identity(wide[0][:, 0, 0], "y")
    return graph.as_graph_def()


@needs_compiler
def test_a_converted_text_model_compiles_at_each_batch_for_a_dumped_topology(converted, tmp_path):
    (tmp_path / "dump").write_bytes(load_topology("v5e-4").serialize())
    target = ("--topology", tmp_path / "dump", "--generation", "v5e")
    done = run(
        converted, *target, "--signature", "serve", "--test-batches", "8,64", "--format=json"
    )
    report = json.loads(done.stdout)
    assert (done.exit_code, report["verdict"], report["warnings"]) == (0, "compiled", [])
    small, large = report["programs"]
    assert (small["inputs"], large["inputs"]) == ({"text": [8]}, {"text": [64]})
    assert large["flops"] == pytest.approx(8 * small["flops"], rel=0.1)


@needs_compiler
def test_a_batched_model_is_compiled_at_its_allowed_sizes(tf):
    with tf.Graph().as_default() as graph:
        tf.matmul(tf.compat.v1.placeholder(tf.float32, [None, 4], "x"), tf.ones((4, 4)))
    model = graphpass.convert(graph.as_graph_def(), batch_sizes="2,16", verify=False).model
    result = graphpass.compile(model, topology="v5e-1")
    assert ([program.batch for program in result.programs], result.warnings) == ([2, 16], ())


@needs_compiler
def test_the_largest_batch_behind_text_whose_length_only_a_run_shows(tf):
    feed = {"text": np.array(["one two three four"])}
    result = graphpass.compile(
        words_model(tf), topology="v5e-1", outputs="y", feed=feed, find_max_batch=True
    )
    (largest,), (program,) = result.max_batches, result.programs
    row_bytes = 4 * 2**22 * 4
    assert (result.verdict, program.inputs) == ("compiled", {"text:0": (largest.batch,)})
    assert 0.95 < largest.batch * row_bytes / result.hbm_limit_bytes <= 1
    assert f"at batch {largest.batch + 1}: it needs" in largest.limit


@needs_compiler
def test_a_run_needs_trust_in_a_model_that_reads_files(tf):
    with pytest.raises(graphpass.GraphpassError, match=r"ReadFile.*pass --trust"):
        graphpass.compile(words_model(tf, reads_a_file=True), topology="v5e-1", outputs="y")


@needs_compiler
def test_a_request_that_the_model_itself_refuses_is_not_blamed_on_the_tpu(tf):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 3], "x")
        tf.identity(tf.compat.v1.tpu.rewrite(lambda v: tf.reshape(v, [6]), [x])[0], "y")
    result = graphpass.compile(
        graph.as_graph_def(), topology="v5e-1", outputs="y", test_batches="2,3"
    )
    assert [program.status for program in result.programs] == ["compiled", "not-checked"]
    assert "refuses this request on a CPU too" in result.programs[1].problem


@needs_compiler
def test_a_missed_deadline_exits_2(converted):
    done = run(converted, "--topology", "v5e-4", "--timeout", "0.001")
    assert done.exit_code == 2
    assert "the TPU compiler gave no answer within 0.001 s" in done.stderr


def test_without_the_extra_it_says_how_to_install_it(converted, monkeypatch):
    monkeypatch.setattr(compiler, "is_installed", lambda: False)
    done = run(converted, "--topology", "v5e-4")
    assert done.exit_code == 2
    assert "pip install '.[tpu-compiler]'" in done.stderr


def test_the_metadata_server_is_always_skipped(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TPU_SKIP_MDS_QUERY": "0"})
    tpu.prepare("logs")
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"


@pytest.mark.parametrize(
    ("total", "custom_calls", "seconds"),
    [(2.5, 0, 2.5), (-8.998, 9, 0.002), (-1.9999996, 2, None), (-0.998, 2, None), (-1.0, 0, None)],
)
def test_the_estimate_leaves_out_what_the_compiler_cannot_count(total, custom_calls, seconds):
    assert tpu.estimated_seconds(total, custom_calls) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--topology", "v5e-3"), "not the size of a v5e slice"),
        (("--topology", "DUMP"), "add --generation"),
        (("--topology", "DUMP", "--generation", "v3"), "compiles for v3 with 2"),
        (("--topology", "v4-8", "--generation", "v5e"), "not made of v5e chips"),
        (("--topology", "v5e-4", "--shape", "image=1,2"), "image, which is not an input"),
        (("--topology", "v5e-4", "--test-batches", "0"), "nothing to compile"),
    ],
)
def test_options_that_do_not_fit(converted, tmp_path, flags, cause):
    (tmp_path / "dump").write_bytes(load_topology("v5e-4").serialize())
    done = run(converted, *(tmp_path / "dump" if flag == "DUMP" else flag for flag in flags))
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_plain_model_is_sent_to_convert(sentiment):
    with pytest.raises(graphpass.OptionError, match="graphpass convert --target tpu"):
        graphpass.compile(sentiment, topology="v5e-4")
