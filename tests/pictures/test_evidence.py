"""What a picture claims of each node, and of each edge that crosses to a device."""

import re
from dataclasses import replace

import pytest

import graphpass
from graphpass.pictures.edge_shapes import Size, crossing_text
from graphpass.pictures.evidence import mark_evidence
from graphpass.pictures.picture import diff_picture
from graphpass.proof.result import Difference, Place
from graphpass.verification import Comparison, FirstDifference

FED = tuple(Comparison(("serve",), name, "v1", 3, (1,)) for name in ("serve", "serving_default"))
SITE = "__inference___call___4291"
MATMUL = "sentiment/hidden/MatMul"


@pytest.fixture(scope="module")
def narrowed(sentiment):
    converted = graphpass.convert(sentiment, bfloat16=True, verify=False).model
    unproved = graphpass.verify(sentiment, converted, prove_only=True)
    return graphpass.diff(sentiment, converted), unproved


def levels(diff, verification):
    scene = diff_picture(diff, mark=lambda s: mark_evidence(s, verification)).viewer.scene
    return {item.node.name: item.evidence for item in scene.items if item.evidence}


def test_nothing_is_called_tested_unless_each_signature_that_runs_it_was(narrowed):
    diff, unproved = narrowed
    assert set(levels(diff, unproved).values()) == {"not-run"}
    half = replace(unproved, verdict="equal", comparisons=FED[:1])
    assert levels(diff, half)[MATMUL] == "not-run"
    found = levels(diff, replace(half, comparisons=FED))
    assert found[MATMUL] == "tested"
    assert found["sentiment/embedding/GatherV2/ReadVariableOp"] == "proof-stops"
    assert set(found.values()) == {"tested", "in-branch", "proof-stops"}
    assert "SaveV2" not in found


def test_a_doubt_or_a_mismatch_is_shown_at_its_node(narrowed):
    diff, unproved = narrowed
    doubt = Difference("computation", "unseen", (), Place(SITE, MATMUL, "MatMul"))
    found = levels(diff, replace(unproved, verdict="weak", comparisons=FED, _unreached=doubt))
    assert (found[MATMUL], found["sentiment/scores/Softmax"]) == ("unreached", "weak")
    first = FirstDifference(f"{MATMUL}:0", "MatMul", SITE, "differs")
    failed = replace(unproved, verdict="different", comparisons=FED, first_difference=first)
    found = levels(diff, failed)
    assert (found[MATMUL], set(found.values())) == ("differs", {"differs", "proof-stops"})


def test_a_box_names_its_new_precision(narrowed):
    view = diff_picture(narrowed[0], focus=MATMUL).view
    assert "float32 to bfloat16" in next(
        box.lines for box in view.boxes if "MatMul" in box.lines[0]
    )


def test_a_cluster_behind_length_buckets_is_in_the_overview(sentiment):
    encoder = sentiment.parent / "encoder"
    done = graphpass.convert(encoder, length_buckets="16,64", batch_sizes="1,8", verify=False)
    view = diff_picture(graphpass.diff(encoder, done.model)).view
    (lines,) = (box.lines for box in view.boxes if box.kind == "cluster")
    assert lines[0] == "TPU cluster, batched"
    moved = [name for name in done.plan.clusters[0].nodes if "length_buckets/" not in name]
    assert any(line.endswith(f"> {len(moved)} moved") for line in lines)


@pytest.mark.parametrize("buckets", [None, "16,64"])
def test_each_edge_of_a_batched_cluster_has_its_bytes(sentiment, buckets):
    encoder = sentiment.parent / "encoder"
    done = graphpass.convert(encoder, length_buckets=buckets, batch_sizes="1,8", verify=False)
    view = diff_picture(graphpass.diff(encoder, done.model)).view
    leaving = [a.label for a in view.arrows if view.boxes[a.source].kind == "cluster"]
    assert leaving == ["2 tensors, 64 B x ? x ? + 64 B a row"]


def test_the_boxes_add_up_to_the_headline(narrowed):
    diff = narrowed[0]
    boxes = diff_picture(diff, focus="graphpass_cluster_0", depth=1).view.boxes
    sizes = [re.search(r"> (\d+) moved", box.lines[2]) for box in boxes if box.status == "mixed"]
    assert sum(int(size[1]) for size in sizes) == diff.counts["moved"]
    # An argument is folded into the read that takes it, also where that has changed.
    assert [box.status for box in boxes] == ["added", "added", "mixed", "added", "added"]


def test_the_box_of_unused_nodes_holds_them_all(tf, tmp_path):
    """The NoOp that waited for the weight is among them, though a node that stays took it."""
    module = tf.Module()
    module.weight = tf.Variable(tf.ones([4, 4]))
    module.serve = tf.function(
        lambda x: (tf.shape(x)[0], x @ module.weight)[1], input_signature=[tf.TensorSpec([None, 4])]
    )
    tf.saved_model.save(module, tmp_path, signatures=module.serve)
    diff = graphpass.diff(tmp_path, graphpass.convert(tmp_path, verify=False).model)
    assert "NoOp" in {change.place.op for change in diff.changes if change.kind == "removed"}
    (lines,) = (box.lines for box in diff_picture(diff).view.boxes if box.kind == "aside")
    assert lines[1].startswith(f"{diff.counts['removed']} nodes")


@pytest.mark.parametrize(
    ("sizes", "text"),
    [
        ([Size(128, 1, True)], "128 B a row"),
        ([Size(4, 0, False), Size(8, 1, True), Size(8, 1, True)], "4 B + 8 B a row each"),
        ([Size(8, 1, True), Size(4, 1, True)], "12 B for a row of each"),
        ([Size(4000, 0, False), Size(4, 2, False)], "4 kB + 4 B x ? x ?"),
    ],
)
def test_bytes_on_an_edge(sizes, text):
    assert crossing_text(sizes) == text
