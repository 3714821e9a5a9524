"""`audit --run` and `audit --fix`."""

import json

import pytest
from click.testing import CliRunner

import graphpass
from graphpass.cli import group
from tests import stock
from tests.auditing import graph_cases, saved_cases
from tests.auditing import serving_cases as cases
from tests.auditing.cases import findings, plain
from tools.fuzz.judge_audit.__main__ import judge_audit


def command(*words):
    return CliRunner().invoke(group, ["audit", "--isolated", *map(str, words)])


@pytest.mark.long
@pytest.mark.parametrize("build", cases.SERVED, ids=lambda build: build.__name__)
def test_running_agrees_with_the_static_rule(tf, build, tmp_path):
    good, bad = (build(tf, is_bad, tmp_path / str(is_bad)) for is_bad in (False, True))
    assert findings(good, select="EXE", run=True) == []
    if build is cases.queue_that_only_a_runner_fills:
        (hang,) = findings(bad, select="EXE", run=True, timeout=4, test_batches=[1])
        assert (hang.severity, "no answer within 4 s" in hang.message) == ("error", True)
    else:
        assert findings(bad, select="EXE", run=True)


def test_an_untrusted_model_is_judged_and_not_run(tf, tmp_path):
    with stock.v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2])
        with tf.control_dependencies([tf.io.write_file(str(tmp_path / "written"), "text")]):
            tf.identity(x, "y")
    path = graphpass.load(graph.as_graph_def()).save(tmp_path / "g.pb")
    result = command(path, "--run")
    assert (result.exit_code, "SAF001" in result.stdout, "--trust" in result.stderr) == (
        2,
        True,
        True,
    )
    assert not (tmp_path / "written").exists()
    assert command(path, "--run", "--trust", "--ignore", "SAF").exit_code == 0
    assert (tmp_path / "written").exists()


@pytest.mark.parametrize(
    ("flags", "step"),
    [
        (["--fix"], "add -o OUT"),
        (["-o", "out"], "add --fix"),
        (["--timeout", "9"], "without --run"),
        (["--run", "--select", "SAF"], "--extend-select EXE"),
        (["--fix", "-o", "out", "other"], "one model"),
    ],
)
def test_flags_that_do_not_fit(sentiment, flags, step):
    result = command(sentiment, *flags)
    assert (result.exit_code, step in result.stderr) == (2, True)


def test_fix_runs_the_passes_that_findings_name(tf, tmp_path):
    path = cases.fed_and_fetched(tf, True, tmp_path)
    with saved_cases.metagraph_of(path) as meta:
        meta.graph_def.node[0].device = "/device:GPU:0"
    result = command(
        path, "--target=cpu", "--fix", "-o", tmp_path / "out", "--run", "--format=json"
    )
    report = json.loads(result.stdout)
    assert [done["name"] for done in report["passes"]] == ["clear-devices", "copy-fed-outputs"]
    assert {finding["code"] for finding in report["repaired"]} == {"STR011", "TGT003"}
    assert (result.exit_code, report["findings"]) == (0, [])
    assert report["verification"]["verdict"] == "equal"


def test_fix_reports_what_no_pass_mends(tf, tmp_path):
    path = saved_cases.init_op_dropped(tf, True, tmp_path)
    result = command(path, "--fix", "-o", tmp_path / "out")
    assert (result.exit_code, "unchanged" in result.stdout, "STR018" in result.stdout) == (
        1,
        True,
        True,
    )
    assert graphpass.diff(path, tmp_path / "out").equal


def test_fix_leaves_out_the_rules_that_are_ignored(tf):
    pooling = graph_cases.channels_first_pooling(tf, True)
    assert graphpass.audit(pooling, isolated=True, fix=True, ignore="TGT002").passes == ()
    assert graphpass.audit(plain(tf, False), isolated=True, fix=True).passed


def test_unused_weights_give_their_bytes_and_a_baseline_ignores_those(tf, tmp_path):
    path = cases.many_small_unused_weights(tf, True, tmp_path)
    (finding,) = findings(path, "SRV004")
    assert ("70,000 bytes" in finding.message, len(finding.places)) == (True, 7)
    graphpass.audit(path, isolated=True, write_baseline=tmp_path / "known.json")
    assert "bytes" not in (tmp_path / "known.json").read_text()
    assert findings(path, baseline=tmp_path / "known.json") == []


@pytest.mark.long
def test_the_static_rules_catch_the_mutants_that_fail():
    counts = judge_audit(["--only", "text", "--failing", "25"])
    assert counts["fail, found"] >= 22
    assert counts["answer"] > 0
