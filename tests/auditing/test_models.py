"""No false errors on real models and their conversions, and no crash on damaged ones."""

import random

import pytest

import graphpass
from graphpass.auditing import introduced_errors
from graphpass.io.read import read_model
from tests.auditing import collective_cases, graph_cases, tpu_cases
from tests.auditing.cases import findings, named, plain
from tests.corpus import corpus_path, each_model
from tests.ops.cases import HERE
from tests.ops.cases import build as build_op

FORMS = {
    "serving": {},
    "replicated": {"replicas": 4, "topology": "v5e-4"},
    "batched": {"batch_sizes": "1,8", "bfloat16": True},
    "sharded": {"cores_per_replica": 2, "topology": "v5e-4", "shard": "kernel:-1"},
    "soft": {"soft_placement": True},
    "hosts": {"target": "cpu", "replicas": 2},
    "collectives": {"target": "cpu", "replicas": 2, "collectives": True},
}


def errors(model, **keywords):
    return [finding for finding in findings(model, **keywords) if finding.severity == "error"]


@each_model(lambda entry: entry["runs_in_tf"])
def test_a_public_model_that_runs_has_no_error(entry):
    assert errors(corpus_path(entry["name"])) == []


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("litert_custom_op", "SAF006"),
        ("tfdf_adult_rf", "SAF006"),
        ("tf_bert_no_variables", "STR014"),
        ("tf_functional_while", "STR006"),
        ("tf_tpu_partitioned_call_hp2", "TGT004"),
        ("serving_hp2_gpu", "TGT003"),
    ],
)
def test_a_public_model_that_fails_on_a_cpu_says_why(name, code):
    assert code in [finding.code for finding in errors(corpus_path(name), target="cpu")]


@pytest.mark.parametrize("form", FORMS)
def test_conversions_have_no_error(sentiment, form):
    before = graphpass.load(sentiment)
    after = graphpass.convert(before, verify=False, **FORMS[form]).model
    found = findings(after, topology=FORMS[form].get("topology"))
    assert {finding.code for finding in found} <= {"TPU016", "TGT003", "COL009"}
    assert errors(after) == []
    assert introduced_errors(before, after) == ()


def test_only_new_errors_are_laid_to_a_rewrite(tf):
    before = plain(tf, False)
    before.node.add(name="custom", op="HouseOp")
    after = graphpass.convert(before, verify=False, outputs="y").model.to_graph_def()
    assert errors(after)
    assert introduced_errors(read_model(before), read_model(after)) == ()
    named(after, "TPUReplicateMetadata").attr["step_marker_location"].s = b"nowhere"
    assert [f.code for f in introduced_errors(read_model(before), read_model(after))] == ["TPU007"]


def damage(graph, rng):
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    body = rng.choice([body for body in bodies if body])
    node, other = rng.choice(body), rng.choice(body)
    match rng.randrange(7):
        case 0:
            body.remove(node)
        case 1:
            node.op = other.op
        case 2:
            del node.input[:1]
        case 3:
            node.input.insert(0, other.name)
        case 4:
            node.input.append(f"^{other.name}")
        case 5 if node.attr:
            del node.attr[rng.choice(sorted(node.attr))]
        case _ if node.attr:
            node.attr[rng.choice(sorted(node.attr))].s = b"\xff"


@pytest.mark.parametrize(
    "build",
    [
        tpu_cases.launched,
        tpu_cases.range_of_the_loop_counter,
        tpu_cases.variable_that_a_request_writes,
        collective_cases.assigned_group_half_filled,
        graph_cases.centred_over_the_batch,
    ],
    ids=lambda build: build.__name__,
)
def test_damage_gives_findings_and_no_crash(tf, build):
    sound, rng = build(tf, False), random.Random(0)
    for _ in range(60):
        graph = type(sound).FromString(sound.SerializeToString())
        damage(graph, rng)
        found = graphpass.audit(graph, isolated=True, runtime="2.15").findings
        # A rule may give up, but only on a model whose fault another rule names.
        causes = [
            f.message.partition("applied")[2] + f.severity for f in found if f.code == "STR000"
        ]
        assert len(causes) == len(set(causes))
        if causes:
            assert any(f.code != "STR000" and f.severity == "error" for f in found), found


def test_drawing_from_a_generator_writes_its_state(tf):
    with tf.Graph().as_default() as graph:
        state = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name="state")
        delta = tf.compat.v1.placeholder(tf.uint64, [])
        tf.raw_ops.RngReadAndSkip(resource=state, alg=1, delta=delta)
    assert graphpass.audit(graph.as_graph_def(), isolated=True, select="SRV003").findings


@pytest.mark.parametrize(("calls", "depth"), [(1, 190), (2, 18)])
def test_deep_and_recursive_calls_hide_nothing(tf, calls, depth):
    graph = tf.compat.v1.GraphDef()
    graph.node.add(name="start", op="f0")
    for level in range(depth):
        function = graph.library.function.add(signature={"name": f"f{level}", "is_stateful": True})
        for index in range(calls):
            function.node_def.add(name=f"call{index}", op=f"f{(level + 1) % depth}")
    callback = function.node_def.add(name="callback", op="PyFunc")
    callback.attr["token"].s = b"token"
    for key in ("Tin", "Tout"):
        callback.attr[key].list.SetInParent()
    (finding,) = errors(graph)
    assert (finding.code, finding.call_path[0]) == ("SAF003", "start")
    assert finding.function == f"f{depth - 1}"


@pytest.mark.long
def test_no_sound_use_of_an_op_is_refused(tf):
    """The graphs are those on which TensorFlow judges the table of ops."""
    shapes = lines_of(HERE / "../analysis/shape_cases.txt")
    texts = [("", line.rsplit(" -> ", 1)[0]) for line in shapes]
    pairs = (line.split(": ", 1) for line in lines_of(HERE / "op_cases.txt"))
    texts += ((op, text) for ops, text in pairs for op in ops.split())
    refused = {}
    for op, text in texts:
        graph = build_op(tf, op, text)[0].as_graph_def(add_shapes=True)
        if found := errors(graph, select="STR023,STR024,STR027,STR028,STR030"):
            refused[op, text] = found[0].message
    assert refused == {}


def lines_of(path):
    return [line for line in path.read_text().splitlines() if line and line[0] != "#"]
