"""Checkpoints are read as TensorFlow reads them, and differences are measured as numpy does."""

import shutil

import numpy as np
import pytest

import graphpass
from graphpass.io.checkpoint import read_index
from graphpass.io.tensor_data import as_numbers, constant_elements, read_tensor, tensor_keys
from graphpass.ir.tensors import constant_values, make_constant
from graphpass.schema import dtypes
from graphpass.schema.messages import GraphDef, TensorProto
from tests.diffing.graphs import compared, constant

KINDS = (
    "float16", "bfloat16", "float32", "float64", "int8", "uint16", "int64", "uint64", "bool",
    "complex64",
)  # fmt: skip


def samples(tf):
    numbers = np.arange(6).reshape(2, 3) * 1.5
    return {
        **{kind: tf.cast(numbers, kind) for kind in KINDS},
        "text": tf.constant([[b"", b"\xff" * 300], [b"a", b"bc"]]),
        "empty": tf.zeros((0, 3)),
        "scalar": tf.constant(7),
    }


def test_tensors_are_read_as_tensorflow_wrote_them(tf, tmp_path):
    tensors, prefix = samples(tf), str(tmp_path / "ckpt")
    whole = np.arange(20_000 * 2, dtype="float32").reshape(-1, 2)
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=[*tensors, "sliced", "sliced", "sliced"],
        shape_and_slices=[""] * len(tensors)
        + [f"20000 2 {span}:-" for span in ("0,70", "70,9000", "9070,10930")],
        tensors=[*tensors.values(), whole[:70], whole[70:9070], whole[9070:]],
    )
    index = read_index(prefix)
    assert sorted(tensor_keys(index)) == sorted([*tensors, "sliced"])
    np.testing.assert_array_equal(read_tensor(index, "sliced"), whole)
    for key, tensor in tensors.items():
        values = as_numbers(read_tensor(index, key), index.entries[key].dtype)
        assert values.shape == tensor.shape
        assert values.tolist() == np.asarray(tensor).tolist()


def test_constants_are_read_in_every_encoding(tf):
    for tensor in samples(tf).values():
        array = np.asarray(tensor)
        for value in (array, *array.reshape(-1)[-1:]):
            proto = TensorProto.FromString(tf.make_tensor_proto(value).SerializeToString())
            found = as_numbers(constant_elements(proto), proto.dtype)
            assert found.tolist() == np.asarray(value).reshape(-1).tolist()


def test_a_changed_constant_is_measured():
    before, after = GraphDef(), GraphDef()
    constant(before, "w", [3, 4, 0, 0])
    constant(after, "w", [3, 4, 0, 0]).attr["value"].tensor.float_val[:] = [3, 4, 0.5]
    diff = compared(before, after)
    (weight,) = diff.weights
    assert (diff.equal, diff.changes, weight.differing, weight.max_abs) == (False, (), 2, 0.5)
    assert weight.relative == pytest.approx(np.sqrt(0.5) / 5)


def test_nan_equals_itself_and_a_huge_constant_is_not_spelled_out():
    graphs = [GraphDef() for _ in range(3)]
    for graph, value in zip(graphs, (np.nan, np.nan, 1), strict=True):
        constant(graph, "w", [0, value]).attr["value"].tensor.tensor_shape.dim[0].size = 10**15
    assert compared(*graphs[:2]).equal
    assert compared(*graphs[1:]).weights[0].differing == 10**15 - 1


def test_one_changed_variable_is_named_and_measured(sentiment, tmp_path):
    shutil.copytree(sentiment, tmp_path / "copy")
    index = read_index(str(tmp_path / "copy" / "variables" / "variables"))
    key = "variables/3/.ATTRIBUTES/VARIABLE_VALUE"
    # The checksum in the index stays as it was.
    stored = np.memmap(index.shard(0), "float32", "r+", index.entries[key].offset, (2,))
    stored += 0.25
    stored.flush()
    diff = graphpass.diff(sentiment, tmp_path / "copy")
    (weight,) = diff.weights
    assert (diff.changes, weight.name, weight.key, weight.differing) == (
        (),
        "hidden/kernel",
        key,
        2,
    )
    assert weight.max_abs == pytest.approx(0.25)

    del stored
    index.shard(0).write_bytes(b"short")
    with pytest.raises(graphpass.ModelError, match="cut short or damaged"):
        graphpass.diff(sentiment, tmp_path / "copy")


def test_a_new_bfloat16_constant_is_rounded_as_tensorflow_rounds(tf):
    values = [0.1, 1.005, -3.3, 259.0]
    wanted = tf.cast(tf.cast(values, tf.bfloat16), tf.float32).numpy().tolist()
    assert list(constant_values(make_constant("c", dtypes.BFLOAT16, values, (4,)))) == wanted


@pytest.mark.parametrize("passes", [["fold-weights"], ["freeze", "fold-batch-norms"]])
def test_a_fold_changes_the_weight_of_each_layer(tf, tmp_path, passes):
    layers = [tf.keras.Input((4, 4, 16))]
    for _ in range(6):
        layers += [tf.keras.layers.Conv2D(16, 3, padding="same")]
        layers += [tf.keras.layers.BatchNormalization(epsilon=3.0), tf.keras.layers.ReLU()]
    tf.keras.Sequential(layers).export(tmp_path / "plain", verbose=False)
    graphpass.transform(tmp_path / "plain", passes=passes, output=tmp_path / "folded", verify=False)
    diff = graphpass.diff(tmp_path / "plain", tmp_path / "folded")
    changed = [weight for weight in diff.weights if weight.before and weight.after]
    # Each kernel was divided by the root of 1 + epsilon.
    assert [(w.before, w.relative) for w in changed] == [
        ("float32[3, 3, 16, 16]", pytest.approx(0.5))
    ] * 6
    assert not [c for c in diff.changes if c.kind == "added" and "convolution" in c.place.name]
