"""Tiny models for the tests, and short ways to compare them."""

from graphpass.analysis.selection import Selection
from graphpass.api.values import feeds
from graphpass.io.read import read_model
from graphpass.verification import VerifyOptions
from graphpass.verification.verifier import verify_models


def graph(tf, build, **inputs):
    """The GraphDef of `build(**placeholders)`, whose results are named y0, y1, ..."""
    with tf.Graph().as_default() as built:
        fed = {name: tf.compat.v1.placeholder(*spec, name=name) for name, spec in inputs.items()}
        for index, result in enumerate(tf.nest.flatten(build(**fed))):
            tf.identity(result, name=f"y{index}")
    return built.as_graph_def()


def rows(tf, build):
    """`graph` for a function of one float input of shape [batch, 3]."""
    return graph(tf, build, x=("float32", [None, 3]))


def export(tf, path, function, *specs, **tracked):
    """Save `function` as a TF2 SavedModel that tracks the given objects."""
    module = tf.Module()
    for name, value in tracked.items():
        setattr(module, name, value)
    module.serve = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    return path


def edit_saved_model(path, edit):
    """Change the first MetaGraphDef of a SavedModel in place."""
    proto = read_model(path).source
    edit(proto.meta_graphs[0])
    (path / "saved_model.pb").write_bytes(proto.SerializeToString())


def verify(before, after=None, *, outputs=(), signatures=(), tags=None, **options):
    """Compare two paths or GraphDefs; with one, compare it with itself."""
    selection = Selection(tags=tags, signatures=signatures, outputs=outputs)
    models = read_model(before), read_model(before if after is None else after)
    given = feeds(options.pop("feed", None))
    return verify_models(*models, VerifyOptions(selection, given, **options))
