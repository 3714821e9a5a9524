"""One small classifier of pictures in each form that people keep, and stock TensorFlow's answers.

Each takes `x`, of 8 by 8 pixels, pools six channels in a layer `pool`, and gives four chances `y`.
"""

import contextlib
import shutil
from pathlib import Path

import numpy as np

import graphpass
from tests.stock import assert_same, session_of, v1_graph, v1_loaded, v2_loaded, weights

FORMS = ("keras3", "keras2", "tf1", "frozen")
SAVED = FORMS[:3]
TESTDATA = Path(__file__).parents[2] / "testdata"
X = weights(3, 8, 8, 3)


def build_forms(tf, folder):
    import keras

    keras.utils.set_random_seed(1)
    x = keras.Input((8, 8, 3), name="x")
    hidden = keras.layers.Conv2D(6, 3, activation="tanh", name="conv")(x)
    pooled = keras.layers.GlobalAveragePooling2D(name="pool")(hidden)
    y = keras.layers.Dense(4, activation="softmax")(pooled)
    keras.Model(x, {"y": y}).export(folder / "keras3", verbose=False)
    shutil.copytree(TESTDATA / "shapes", folder / "keras2")
    v1 = tf.compat.v1
    with v1_graph(tf) as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 8, 8, 3], "x")
        kernel, dense = (
            v1.Variable(weights(*s), use_resource=False) for s in ((3, 3, 3, 6), (6, 4))
        )
        hidden = tf.tanh(tf.nn.conv2d(x, kernel, 1, "VALID"))
        with tf.name_scope("pool"):
            pooled = tf.reduce_mean(hidden, [1, 2])
        y = tf.nn.softmax(pooled @ dense, name="y")
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder / "tf1"), {"x": x}, {"y": y})
        v1.train.Saver().save(session, str(folder / "checkpoint" / "model"))
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    (folder / "frozen").write_bytes(frozen.SerializeToString())
    return folder


@contextlib.contextmanager
def graph_loaded(tf, path):
    graph_def = tf.compat.v1.GraphDef.FromString(Path(path).read_bytes())
    (ends,) = graphpass.inspect(path).metagraphs[0].signatures
    with session_of(tf, graph_def) as session:
        fetches = {name.removesuffix(":0"): name for name in ends.outputs}
        yield lambda _, **feed: session.run(fetches, {f"{k}:0": v for k, v in feed.items()})


def answer(tf, path, signature="serving_default", /, **feed):
    """What every loader gives. They must agree."""
    found = []
    for loader in (v1_loaded, v2_loaded) if Path(path).is_dir() else (graph_loaded,):
        with loader(tf, path) as ask:
            found.append(ask(signature, **feed))
    assert found[0].keys() == found[-1].keys()
    assert_same(found[-1], found[0])
    return {key: np.asarray(value) for key, value in found[0].items()}


def edited(source, output, *passes, **keywords):
    """The result of passes that must be proved, which runs nothing."""
    result = graphpass.transform(
        source, passes=passes, output=output, **{"prove_only": True, **keywords}
    )
    assert (result.verification.verdict, result.verification.proof.status) == ("equal", "proved")
    assert result.audit.passed
    return output
