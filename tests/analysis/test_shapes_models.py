"""Shape propagation on whole models, judged by running them."""

import numpy as np
import pytest

from graphpass.analysis.shapes import Fact, Symbolic, infer_shapes, symbol
from graphpass.io.read import read_model
from graphpass.ir import Ref
from tests.analysis import shape_oracle as oracle
from tests.corpus import each_model
from tools.corpus import CORPUS


def has_visible_tensors(entry):
    """A TF2 model shows nothing but one call; training graphs need their own set-up."""
    plain = entry["format"] != "metagraph" and not entry.get("needs_initializers")
    return entry["runs_in_tf"] and plain and "tf2-object-graph" not in entry["features"]


def ancestors(graph, meta, outputs, feed):
    """The operations behind the outputs, producers first."""
    fed = {Ref.parse(name) for name in feed}
    needed = meta.graph.upstream([Ref.parse(name).node for name in outputs], fed)
    return [graph.get_operation_by_name(name) for name in meta.graph.order if name in needed]


@each_model(has_visible_tensors)
def test_public_models(tf, entry):
    path = CORPUS / entry["path"]
    tags = set(entry.get("tags") or ())
    meta = next(meta for meta in read_model(path).metagraphs if set(meta.tags) == tags)
    feed = dict(np.load(CORPUS / entry["feed"])) if entry.get("feed") else {}
    outputs = list((entry.get("output_tensors") or {}).values()) or entry["outputs"]
    # A fed tensor keeps its declared shape only if it is a placeholder.
    given = {
        ref: Fact((None,) * value.ndim)
        for ref, value in ((Ref.parse(name), value) for name, value in feed.items())
        if not meta.graph.nodes[ref.node].op.startswith("Placeholder")
    }
    with tf.Graph().as_default() as graph, oracle.open_session(tf, graph) as session:
        if entry["format"] == "savedmodel":
            tf.compat.v1.saved_model.load(session, tags, str(path))
            if not {"saved_model_main_op", "legacy_init_op"} & set(meta.source.collection_def):
                assets = {str(ref): str(path / "assets" / name) for ref, name in meta.assets}
                session.run(tf.compat.v1.tables_initializer(), assets)
        else:
            content = meta.graph_source.SerializeToString()
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(content), name="")
        tensors = [*oracle.observable(ancestors(graph, meta, outputs, feed))]
        tensors += map(graph.get_tensor_by_name, outputs)
        observed = oracle.observe(session, infer_shapes(meta, meta.graph), tensors, feed)
    for recorded in (False, True):
        shapes = infer_shapes(meta, meta.graph, given, recorded=recorded)
        claims = [(name, shapes[Ref.parse(name)], value) for name, _, value in observed]
        assert oracle.wrong_claims(claims) == []


def every_fact(meta, shapes):
    for node in shapes.graph.nodes.values():
        yield from ((node, shapes[ref]) for ref in node.outputs())
        assert not shapes.unstable(node.name)
        for function in meta.callees(node):
            yield from every_fact(meta, shapes.inside(node.name, function))


@pytest.mark.parametrize("name", ["bert_small", "rnn"])
@pytest.mark.long
def test_keras_models_are_known_in_terms_of_the_batch(tf, tmp_path, name):
    from tools.fixtures.large_models import EXPORTS

    EXPORTS[name](tmp_path)
    meta = read_model(tmp_path).metagraphs[0]
    function = meta.functions[meta.signature_functions["serving_default"]]
    served = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    specs = served.structured_input_signature[1]
    given = {Ref(key): Fact((symbol("B"), *spec.shape[1:])) for key, spec in specs.items()}
    shapes = infer_shapes(meta, function, given, recorded=False)

    vague = [
        node.name
        for node, fact in every_fact(meta, shapes)
        if fact.shape is None
        or any(isinstance(dim, Symbolic) and set(dim.symbols) != {"B"} for dim in fact.shape)
    ]
    assert vague == []
    real = served(**{key: tf.ones([3, *spec.shape[1:]], spec.dtype) for key, spec in specs.items()})
    claims = [("batch", Fact((), (symbol("B"),)), 3)]
    claims += [
        (key, shapes[result.ref], real[key])
        for key, result in zip(sorted(real), function.results, strict=True)
    ]
    assert oracle.wrong_claims(claims) == []
