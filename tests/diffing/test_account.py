"""The text of a diff leads with the edit, and sums up what follows from it."""

import pytest

import graphpass
from graphpass.render.changes import entries
from graphpass.render.diff import diff_text
from graphpass.schema.messages import GraphDef
from tests.diffing.graphs import add, compared, copied


@pytest.fixture(scope="module")
def exports(tf, tmp_path_factory):
    """A module with one layer, with two, and with two of other weights."""

    def export(*scales):
        module, path = tf.Module(), tmp_path_factory.mktemp("layers")
        module.weights = [tf.Variable(scale * tf.eye(2)) for scale in scales]
        module.table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.float32, 0.0)

        def serve(x):
            for weight in module.weights:
                x = x @ weight
            return x + module.table.lookup(0)

        traced = tf.function(serve, input_signature=[tf.TensorSpec((None, 2))], autograph=False)
        tf.saved_model.save(module, str(path), signatures=traced)
        return path

    return export(1), export(1, 2), export(3, 4)


def titles(diff):
    found = entries(diff)
    assert sum(len(entry.changes) for entry in found) == len(diff.changes)
    return [entry.title for entry in found]


def test_a_new_layer_is_not_buried_under_the_saver(exports):
    found = titles(graphpass.diff(*exports[:2]))
    assert len(found) < 10
    assert any("(MatMul) added" in title for title in found)
    assert found[-2].endswith("changes to the arguments of calls")
    assert found[-1].endswith("changes to what no request runs")


def test_weights_of_one_name_are_told_apart(exports):
    text = diff_text(graphpass.diff(*exports[1:]))
    assert ("weights/0/" in text, "weights/1/" in text) == (True, True)


def test_a_model_with_a_table_is_drawn_where_it_works(exports, tmp_path):
    graphpass.draw(exports[0], output=tmp_path / "model.dot")
    assert "MatMul" in (tmp_path / "model.dot").read_text()


def test_calls_are_not_inlined_where_that_lengthens_the_diff(sentiment):
    graph = GraphDef()
    add(graph, "y", "Relu", add(graph, "x", "Placeholder").name)
    nodes = graphpass.diff(sentiment, sentiment).counts["same"]
    assert graphpass.diff(graph, sentiment).counts["added"] <= nodes


def test_a_new_precision_is_one_entry_that_hides_no_other_edit():
    before = GraphDef()
    add(before, "n0", "Placeholder")
    for index in range(6):
        add(before, f"n{index + 1}", "LeakyRelu", f"n{index}")
    after = copied(before)
    for node in after.node:
        node.attr["T" if node.input else "dtype"].type = 14
    after.node[3].attr["alpha"].f = 0.5
    assert titles(compared(before, after)) == [
        "6 nodes changed from float32 to bfloat16",
        "node n3 (LeakyRelu) changed",
    ]


def test_the_picture_of_a_conversion_names_its_options(sentiment, tmp_path):
    options = {"bfloat16": True, "batch_sizes": "2,8", "cores_per_replica": 2, "topology": "v5e-4"}
    converted = graphpass.convert(sentiment, verify=False, shard=["*kernel:1"], **options).model
    diff = graphpass.diff(sentiment, converted, output=tmp_path / "diff.dot")
    assert len(titles(diff)) < 14
    source = (tmp_path / "diff.dot").read_text()
    for words in ("TPU cluster of 2 cores, batched", "now in bfloat16", "for batching"):
        assert words in source
