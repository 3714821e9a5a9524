"""Build and run models with stock TensorFlow, the judge of what graphpass writes."""

import contextlib

import numpy as np
import pytest

import graphpass

CONTRACTIONS = {"MatMul", "BatchMatMulV2", "Einsum", "Conv2D"}


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


@contextlib.contextmanager
def v1_graph(tf, *, functional=False):
    """Build in graph mode; without `functional`, control flow is Switch and Merge."""
    with tf.Graph().as_default() as graph:
        if not functional:
            tf.compat.v1.disable_control_flow_v2()
        try:
            yield graph
        finally:
            tf.compat.v1.enable_control_flow_v2()


@contextlib.contextmanager
def session_of(tf, graph_def, cpus=1):
    config = tf.compat.v1.ConfigProto(device_count={"CPU": cpus})
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def, name="")
        with tf.compat.v1.Session(config=config) as session:
            yield session


def run_graph(tf, graph_def, fetches, feed, first=()):
    with session_of(tf, graph_def) as session:
        session.run(list(first))
        return session.run(fetches, feed)


def on_cpu(model):
    """A converted model's GraphDef, ready for a CPU."""
    return graphpass.lower(model).model.to_graph_def()


@contextlib.contextmanager
def v1_loaded(tf, path, tags=("serve",), cpus=1):
    """Yield a function that answers a request through the loader that TF Serving resembles."""
    config = tf.compat.v1.ConfigProto(device_count={"CPU": cpus})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        meta = tf.compat.v1.saved_model.loader.load(session, tags, str(path))

        def answer(name, **feed):
            signature = meta.signature_def[name]
            fetches = {key: info.name for key, info in signature.outputs.items()}
            return session.run(fetches, {signature.inputs[k].name: v for k, v in feed.items()})

        yield answer


@contextlib.contextmanager
def v2_loaded(tf, path, tags=None):
    model = tf.saved_model.load(str(path), tags)

    def answer(name, **feed):
        found = model.signatures[name](**{k: tf.constant(v) for k, v in feed.items()})
        return {key: value.numpy() for key, value in found.items()}

    yield answer


def save_module(tf, path, variables, options=None, **functions):
    """Export signatures, each given as a function and its TensorSpecs."""
    module = tf.Module()
    module.kept = variables
    signatures = {
        name: tf.function(function, autograph=False).get_concrete_function(*specs)
        for name, (function, *specs) in functions.items()
    }
    tf.saved_model.save(module, str(path), signatures, options)
    return path


def gather_with_policy(tf, x, policy, name=None):
    """A GatherNd with an attribute that TensorFlow 2.8 lacks."""
    if "bad_indices_policy" not in tf.raw_ops.GatherNd.__doc__:
        pytest.skip("this TensorFlow has no bad_indices_policy either")
    return tf.raw_ops.GatherNd(params=x, indices=[[9]], bad_indices_policy=policy, name=name)


def assert_same(found, wanted):
    pairs = (
        [(found[k], wanted[k]) for k in wanted]
        if isinstance(wanted, dict)
        else zip(found, wanted, strict=True)
    )
    for new, old in pairs:
        new, old = np.asarray(new), np.asarray(old)
        assert (new.shape, new.dtype) == (old.shape, old.dtype)
        if old.dtype.kind == "f":
            np.testing.assert_allclose(new, old, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(new, old)


def placed_ops(plan):
    return {op for cluster in plan.clusters for op in cluster.ops}


def host_reasons(plan):
    """For each op on the host, its reasons."""
    found = {}
    for group in plan.host:
        for node in group.nodes:
            found.setdefault(node.op, set()).add(group.reason)
    return found
