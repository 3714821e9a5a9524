"""The commands, the formats, and what the views choose to show."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import graphpass
from graphpass.cli import group
from graphpass.schema.messages import GraphDef
from tests.corpus import corpus_path, each_model
from tests.diffing.graphs import add, copied
from tests.pictures.hostile import NAMES, hostile_pair


def run(*arguments):
    return CliRunner().invoke(group, list(map(str, arguments)))


def texts(svg):
    return [text.text for text in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def page_data(path):
    return json.loads(path.read_text().partition('id="data">')[2].partition("</script>")[0])


def saved(graph, path):
    path.write_bytes(graph.SerializeToString())
    return path


@pytest.fixture(scope="module")
def converted(sentiment, tmp_path_factory):
    path = tmp_path_factory.mktemp("pictures") / "tpu"
    return graphpass.convert(sentiment, output=path, verify=False).output


def test_exit_status_text_and_json(sentiment, converted, tmp_path):
    same = run("diff", sentiment, sentiment, "-o", tmp_path / "same.html")
    assert (same.exit_code, "no differences" in same.stdout) == (0, True)
    text = run("diff", sentiment, converted, "-o", tmp_path / "new" / "diff.html")
    assert text.exit_code == 1
    assert "> 38 nodes moved into cluster graphpass_cluster_0" in text.stdout
    assert len(text.stdout.splitlines()) < 25
    assert (tmp_path / "new" / "diff.html").exists()
    report = json.loads(run("diff", sentiment, converted, "--format", "json").stdout)
    assert list(report) == [
        "before",
        "after",
        "equal",
        "counts",
        "changes",
        "weights",
        "notes",
        "interface",
        "clients_fit",
    ]
    assert sum(change["kind"] == "moved" for change in report["changes"]) == 38


def test_every_format_without_tensorflow_or_dot(sentiment, converted, tmp_path):
    starts = {
        "html": b"<!doctype",
        "svg": b"<?xml",
        "png": b"\x89PNG",
        "pdf": b"%PDF",
        "dot": b"digraph",
    }
    script = (
        "import sys, graphpass\n"
        "for kind in sys.argv[3:]:\n"
        "    graphpass.diff(*sys.argv[1:3], output=f'picture.{kind}')\n"
        "assert 'tensorflow' not in sys.modules"
    )
    command = [sys.executable, "-c", script, sentiment, converted, *starts]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": ""}, capture_output=True, check=True)
    assert done.stderr == b""
    for kind, start in starts.items():
        assert (tmp_path / f"picture.{kind}").read_bytes().startswith(start)
    assert "TPU cluster" in texts(tmp_path / "picture.svg")
    assert any(text.endswith("> 38 moved") for text in texts(tmp_path / "picture.svg"))
    graphpass.diff(sentiment, converted, output=tmp_path / "again.html")
    assert (tmp_path / "again.html").read_bytes() == (tmp_path / "picture.html").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "{tmp}/x.jpg"], "must end in .html or .svg"),
        (["-o", "{model}/x.svg"], "lies inside it"),
        (["-o", "{tmp}/file/x.svg"], "is a file"),
        (["-o", "{tmp}/x.svg", "--focus", "hidd"], "similar are"),
        (["-o", "{tmp}/x.svg", "--depth", "0"], "from 1 up"),
        (["-o", "{tmp}/x.svg", "--replicas", "2"], "only with --target"),
    ],
)
def test_refusals(sentiment, tmp_path, flags, message):
    (tmp_path / "file").touch()
    result = run("draw", sentiment, *(flag.format(tmp=tmp_path, model=sentiment) for flag in flags))
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_plan_shows_clusters_and_reasons(sentiment, tmp_path):
    drawing = graphpass.draw(sentiment, target="tpu", output=tmp_path / "plan.svg")
    shown = texts(tmp_path / "plan.svg")
    assert {"host: string", "host: table", drawing.plan.clusters[0].name} <= set(shown)


def test_focus_and_depth(sentiment, tmp_path):
    model = graphpass.load(sentiment)
    # The top-level graph has a scope of that name too, with only the layer's variables.
    assert graphpass.draw(model, focus="phrases", output=tmp_path / "x.svg").view == "phrases"
    assert any("Conv2D" in text for text in texts(tmp_path / "x.svg"))
    hops = [graphpass.draw(model, focus="hidden/MatMul", depth=n).boxes for n in (1, 2)]
    levels = [graphpass.draw(model, depth=n).boxes for n in (1, 2, 3)]
    assert hops[0] < hops[1]
    assert levels[0] < levels[1] < levels[2]


def test_one_change_in_a_flat_graph_is_in_the_overview_and_every_node_has_a_view(tmp_path):
    before = GraphDef()
    add(before, "n0", "Placeholder")
    for index in range(1, 2000):
        add(before, f"n{index}", "AddV2", f"n{index - 1}", f"n{index // 2}")
    after = copied(before)
    after.node[1234].op = "Sub"
    graphpass.diff(before, after, output=tmp_path / "diff.svg")
    assert "op: AddV2 → Sub" in texts(tmp_path / "diff.svg")
    graphpass.diff(before, after, output=tmp_path / "diff.html")
    data = page_data(tmp_path / "diff.html")
    assert max(len(view["boxes"]) for view in data["views"]) <= 40
    for _, _, _, _, view, host, *_ in data["nodes"]:
        assert host in [box[6] for box in data["views"][view]["boxes"]]


def test_model_text_stays_text(tmp_path):
    paths = [saved(graph, tmp_path / f"{n}.pb") for n, graph in enumerate(hostile_pair())]
    result = run("diff", *paths, "-o", tmp_path / "diff.svg")
    assert result.exit_code == 1
    assert all(line.isprintable() for line in result.stdout.splitlines())
    assert {NAMES[1], NAMES[2], "output: <u>Op</u>", "on <i>\\l"} <= set(
        texts(tmp_path / "diff.svg")
    )
    tags = {
        element.tag.rpartition("}")[2]
        for element in ElementTree.parse(tmp_path / "diff.svg").iter()
    }
    assert tags <= {"svg", "g", "title", "text", "path", "polygon", "polyline"}


@each_model(
    lambda entry: entry["nodes"] < 100 and entry["name"].startswith(("tf_", "litert", "serving"))
)
def test_corpus_models_draw(entry, tmp_path):
    graphpass.draw(
        corpus_path(entry["name"]), output=tmp_path / "model.html", tags=entry.get("tags")
    )
    assert page_data(tmp_path / "model.html")["views"][0]["boxes"]


def test_results_show_themselves_in_notebooks(sentiment):
    model = graphpass.load(sentiment)
    conversion = graphpass.convert(model, verify=False)
    verification = graphpass.Verification("different", reason="<b>")
    for result, expected in (
        (conversion, "graphpass_cluster_0"),
        (conversion.plan, "<td>graphpass_cluster_0</td>"),
        (verification, "verdict: different: &lt;b&gt;"),
        (graphpass.audit(model), "<h2>Audit</h2>"),
        (graphpass.inspect(model), "<h2>Inspection</h2>"),
        (graphpass.diff(model, conversion.model), "<iframe srcdoc="),
        (graphpass.draw(model), "<iframe srcdoc="),
    ):
        assert expected in result._repr_html_()


def test_a_report_is_written_when_verification_fails(sentiment, tmp_path, monkeypatch):
    failure = graphpass.Verification("different", reason="scores differ")
    monkeypatch.setattr("graphpass.verification.verifier.verify_models", lambda *_: failure)
    result = run("convert", sentiment, "-o", tmp_path / "out", "--report", tmp_path / "report.html")
    assert (result.exit_code, [path.name for path in tmp_path.iterdir()]) == (1, ["report.html"])
    page = (tmp_path / "report.html").read_text()
    for text in ("no model was written", "scores differ", 'id="plan"', 'id="audit"', "38 moved"):
        assert text in page


@pytest.mark.parametrize("report", ["report.txt", "out/report.html"])
def test_a_bad_report_path_is_refused_first(sentiment, tmp_path, report):
    result = run("convert", sentiment, "-o", tmp_path / "out", "--report", tmp_path / report)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert result.stderr.startswith("error: ")
