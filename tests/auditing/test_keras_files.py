"""Keras files as models to compare, and those that a plain export would refuse."""

import pytest

import graphpass
from graphpass.runtime.keras_keys import Port, paired
from tests import stock
from tests.auditing.loader_cases import keras_2_optimizer
from tests.auditing.saved_cases import metagraph_of


def two_towers(tf, *, invert=True):
    """Its inputs and its outputs are alike in shape, and are not in their order of birth."""
    keras, layers = tf.keras, tf.keras.layers
    keras.utils.set_random_seed(0)
    first, second = keras.Input((2,)), keras.Input((2,))
    hidden = layers.Dense(1)(layers.Normalization(mean=[1.0, 2.0], variance=[4.0, 9.0])(first))
    price = layers.Normalization(mean=5.0, variance=16.0, invert=invert, name="price")(hidden)
    return keras.Model([second, first], [price, layers.Dense(1, name="grade")(second)])


@pytest.mark.parametrize(
    ("own", "theirs", "wanted"),
    [
        ("a b", "b a", "a b"),
        ("input_layer input_layer_1", "input_layer_1 input_layer_2", "input_layer_1 input_layer_2"),
        ("input_layer mask", "mask args_0", "args_0 mask"),
        ("wide_1 narrow_1", "narrow_2 wide_2", "wide_2 narrow_2"),
    ],
)
def test_ports_pair_by_name_then_by_shape_then_by_place(own, theirs, wanted):
    ours, others = (
        [Port(k, "float32", [None, 1 + ("wide" in k)]) for k in keys.split()]
        for keys in (own, theirs)
    )
    assert [port.key for port in paired(ours, others)] == wanted.split()


@pytest.mark.long
def test_a_file_equals_its_own_export(tf, tmp_path):
    tf.keras.Input((1,))
    (model := two_towers(tf)).save(file := tmp_path / "m.keras")
    model.export(tmp_path / "saved", verbose=False)
    assert graphpass.verify(file, tmp_path / "saved").verdict == "equal"
    assert graphpass.diff(tmp_path / "saved", file).equal


@pytest.mark.long
def test_a_file_takes_the_keys_of_keras_2(tf, tmp_path):
    (model := two_towers(tf)).save(file := tmp_path / "m.keras")

    def serve(input_1, input_2):
        return dict(zip(("price", "grade"), model([input_1, input_2]), strict=True))

    specs = (tf.TensorSpec([None, 2], name=f"input_{n}") for n in (1, 2))
    kept = [variable.value for variable in model.variables]
    path = stock.save_module(tf, tmp_path / "saved", kept, predict=(serve, *specs))
    assert graphpass.verify(file, path).verdict == "equal"


@pytest.mark.long
def test_the_first_difference_is_a_real_one(tf, tmp_path):
    for name, invert in (("before", True), ("after", False)):
        tf.keras.backend.clear_session()
        two_towers(tf, invert=invert).export(tmp_path / name, verbose=False)
    found = graphpass.verify(tmp_path / "before", tmp_path / "after")
    assert found.verdict == "different"
    assert found.first_difference.op not in ("Const", "ReadVariableOp", "MatMul")


@pytest.mark.long
def test_state_quantised_weights_and_a_compiled_part_are_read(tf, tmp_path):
    keras, layers = tf.keras, tf.keras.layers
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
    inner.layers[0].quantize("int8")
    inner.compile("sgd", lambda truth, guess: guess - truth)
    given = keras.Input(batch_shape=(1, 3, 2), name="x")
    model = keras.Model(given, inner(layers.LSTM(4, stateful=True)(given)))
    with pytest.warns(UserWarning, match="lambda"):
        model.save(tmp_path / "m.keras")
    path, x = graphpass.load(tmp_path / "m.keras").save(tmp_path / "out"), stock.weights(1, 3, 2)
    with stock.v2_loaded(tf, path) as answer:
        for _ in range(2):
            stock.assert_same(answer("serving_default", x=x), {"output_0": model(x)})


@pytest.mark.long
def test_a_file_equals_an_export_of_keras_2_that_python_refuses(tf, tmp_path):
    keras = tf.keras
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.set_weights([stock.weights(4, 4), stock.weights(4)])
    model.save(file := tmp_path / "m.keras")
    with metagraph_of(path := keras_2_optimizer(tf, True, tmp_path)) as meta:
        meta.object_graph_def.nodes[0].user_object.identifier = "_tf_keras_sequential"
    assert graphpass.verify(file, path).verdict == "equal"
