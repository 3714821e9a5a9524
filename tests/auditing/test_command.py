import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

import graphpass
from graphpass.auditing.registry import RULES
from graphpass.cli import group
from tests.auditing.cases import function
from tools.generate.rule_docs import PAGE, page

SCHEMA = Path(__file__).parent / "sarif" / "sarif-2.1.0-rtm.5.json"
PLACEHOLDER = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_STRING } } }'
READ = 'node { name: "%s" op: "ReadFile" input: "x" device: "/CPU:1" }'
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "cp1252")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working directory with a model that has the error SAF002 and the warning TGT003."""
    (tmp_path / "reads.pbtxt").write_text(PLACEHOLDER + READ % "read")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(*arguments):
    return CliRunner().invoke(group, list(map(str, arguments)))


def codes(*flags, model="reads.pbtxt"):
    result = run("audit", model, "--format", "json", *flags)
    assert result.exit_code in (0, 1), result.output
    return [finding["code"] for finding in json.loads(result.stdout)["findings"]]


def test_exit_status_follows_fail_on(sentiment):
    assert run("audit", sentiment, "--fail-on", "note").exit_code == 0
    assert run("audit", "reads.pbtxt").exit_code == 1
    assert run("audit", "reads.pbtxt", "--ignore", "SAF").exit_code == 0
    assert run("audit", "reads.pbtxt", "--ignore", "SAF", "--fail-on", "warning").exit_code == 1


@pytest.mark.parametrize(
    ("settings", "flags", "wanted"),
    [
        ("", "", ["SAF002", "TGT003"]),
        ("", "--select saf,STR", ["SAF002"]),
        ("", "--select reads-files --select target", ["SAF002", "TGT003"]),
        ("", "--select SAF002,TGT --ignore SAF", ["SAF002", "TGT003"]),
        ("", "--select SAF --ignore SAF002", []),
        ("", "--select SAF --ignore SAF", []),
        ("", "--ignore ALL --extend-select TGT00", ["TGT003"]),
        ('select = ["TGT"]', "", ["TGT003"]),
        ('select = ["TGT"]', "--extend-select SAF", ["SAF002", "TGT003"]),
        ('select = ["SAF002"]', "--ignore SAF", []),
        ('ignore = ["SAF002"]', "--select SAF", ["SAF002"]),
        ('ignore = ["SAF002"]', "--ignore TGT", []),
        ('ignore = ["SAF002"]', "--isolated", ["SAF002", "TGT003"]),
        ('target = "tpu"', "--select TPU", ["TPU012"]),
        ('target = "tpu"\ntopology = "v5e-4"', "--select TPU --target cpu", []),
    ],
)
def test_selection(project, settings, flags, wanted):
    (project / "pyproject.toml").write_text(f"[tool.graphpass]\n{settings}")
    assert codes(*flags.split()) == wanted


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_settings_and_baseline_as_people_save_them(project, monkeypatch, encoding):
    assert run("audit", "reads.pbtxt", "--write-baseline", "accepté.json").exit_code == 0
    settings = '# café\n[tool.graphpass]\nbaseline = "accepté.json"\nfail-on = "note"\n'
    for name, text in (("pyproject.toml", settings), ("accepté.json", None)):
        text = text or (project / name).read_text()
        (project / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (project / "below").mkdir()
    (project / "below/pyproject.toml").write_text("[tool.other]\n")
    monkeypatch.chdir(project / "below")
    audit = graphpass.audit("../reads.pbtxt")
    assert (audit.findings, audit.accepted, audit.fail_on) == ((), 2, "note")


def test_a_download_cannot_switch_rules_off(project):
    (project / "download").mkdir()
    (project / "download/pyproject.toml").write_text('[tool.graphpass]\nignore = ["ALL"]')
    (project / "reads.pbtxt").rename(project / "download/model.pbtxt")
    assert "SAF002" in codes(model="download/model.pbtxt")


def test_a_baseline_survives_a_new_export_and_shows_what_is_new(tf, project):
    def export(name, reads):
        with tf.Graph().as_default() as graph:
            path = tf.compat.v1.placeholder(tf.string, [])
            function(tf, lambda p: [tf.io.read_file(p) for _ in range(reads)])(path)
        (project / name).write_bytes(graph.as_graph_def().SerializeToString())
        return graphpass.audit(name).findings[0].function

    first = export("model.pb", 1)
    run("audit", "model.pb", "--write-baseline", "known.json")
    assert export("model.pb", 1) != first
    assert codes("--baseline", "known.json", model="model.pb") == []
    export("elsewhere.pb", 2)
    audit = graphpass.audit("elsewhere.pb", baseline="known.json")
    assert (audit.accepted, [len(f.places) for f in audit.findings]) == (1, [1])


def test_a_baseline_keeps_models_apart(project):
    (project / "twin.pbtxt").write_text((project / "reads.pbtxt").read_text())
    graphpass.audit("reads.pbtxt", write_baseline="known.json")
    both = ["reads.pbtxt", "twin.pbtxt"]
    assert {f.model for f in graphpass.audit(both, baseline="known.json").findings} == {both[1]}
    graphpass.audit("twin.pbtxt", write_baseline="known.json")
    assert graphpass.audit(both, baseline="known.json").findings == ()


def test_a_saved_report_is_a_baseline(project):
    report = run("audit", "reads.pbtxt", "--format", "json").stdout
    (project / "report.json").write_text(report, encoding="utf-16")
    assert codes("--baseline", "report.json") == []


@pytest.mark.parametrize(
    ("file", "text", "flags", "message"),
    [
        ("a", "", "--select SAF020", "names no rule; did you mean"),
        ("a", "", "--runtime 2.7", "from 2.8 to"),
        ("a", "", "--target cpu --topology v5e-4", "describes a TPU"),
        ("a", "", "--baseline absent.json", "make it with --write-baseline"),
        ("a", "[1]", "--baseline a", "is not a baseline"),
        ("a", '{"version": "1"}', "--baseline a", "the key 'models' is missing"),
        ("a", '{"version": 2}', "--baseline a", "format version 2"),
        ("a", "", "--write-baseline reads.pbtxt", "exists and is not a baseline"),
        ("pyproject.toml", "[tool.graphpass]\nruntime = 2.10", "", "put it in quotes"),
        ("pyproject.toml", "[tool.graphpass]\nselcet = []", "", "did you mean select?"),
        ("pyproject.toml", '[tool.graphpass]\nignore = ["X1"]', "", "pyproject.toml names no rule"),
        ("pyproject.toml", "[tool.graphpass", "", "is not valid TOML"),
    ],
)
def test_bad_options_get_one_message(project, file, text, flags, message):
    (project / file).write_text(text)
    result = run("audit", "reads.pbtxt", *flags.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_an_unreadable_model_hides_no_findings():
    result = run("audit", "absent", "reads.pbtxt", "--format", "json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], len(report["findings"])) == (2, False, 2)
    assert "absent does not exist" in report["error"]
    assert "SAF002" in run("audit", "absent", "reads.pbtxt").stdout
    with pytest.raises(graphpass.ModelError):
        graphpass.audit("absent")


def test_sarif_fits_its_schema(project):
    (project / "my model#1.pbtxt").write_text(PLACEHOLDER + READ % "a" + READ % "[b](c){0}")
    result = run("audit", "my model#1.pbtxt", "absent", "--format", "sarif")
    log = json.loads(result.stdout)
    jsonschema.validate(log, json.loads(SCHEMA.read_text()))
    (sarif,) = log["runs"]
    assert not sarif["invocations"][0]["executionSuccessful"]
    (reads,) = (item for item in sarif["results"] if item["ruleId"] == "SAF002")
    assert sarif["tool"]["driver"]["rules"][reads["ruleIndex"]]["id"] == "SAF002"
    location = reads["locations"][0]["physicalLocation"]["artifactLocation"]
    assert (location["uri"], reads["occurrenceCount"]) == ("my%20model%231.pbtxt", 2)


def test_github_can_tell_alerts_apart(project):
    (project / "m.pbtxt").write_text(PLACEHOLDER + READ % "a" + 'node { name: "b" op: "Abort" }')

    def hashes():
        (sarif,) = json.loads(run("audit", "m.pbtxt", "--format", "sarif").stdout)["runs"]
        return [one["partialFingerprints"]["primaryLocationLineHash"] for one in sarif["results"]]

    assert len(set(first := hashes())) == len(first) > 1
    assert hashes() == first


def test_model_text_stays_text(project):
    name = "it's; here.pbtxt"
    (project / name).write_text(PLACEHOLDER + READ % r"\033[2J")
    assert "\033" not in run("audit", name).stdout
    (finding,) = graphpass.audit(name, select="TGT003").findings
    assert shlex.split(finding.fix.split("`")[1])[:3] == ["graphpass", "transform", name]


def test_explain():
    assert "Could not find variable" in " ".join(run("explain", "str017").stdout.split())
    assert len(run("explain").stdout.splitlines()) == len(RULES)
    assert run("explain", "XYZ999").exit_code == 2


def test_rules_are_documented():
    assert len({r.code for r in RULES}) == len({r.name for r in RULES}) == len(RULES)
    for rule in RULES:
        assert re.fullmatch(r"[A-Z]{3}\d{3}", rule.code)
        assert all(text[-1] in '."' for text in (rule.summary, rule.explanation, rule.fix))
        assert rule.family != "Safety" or rule.severity == "error"
    assert PAGE.read_text(encoding="utf-8") == page(), "run python tools/generate/rule_docs.py"


def test_nothing_heavy_is_imported(sentiment):
    command = [sys.executable, "-X", "importtime", "-m", "graphpass", "audit", sentiment]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"tensorflow", "numpy", "networkx", "rich"})
