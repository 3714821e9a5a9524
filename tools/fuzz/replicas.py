"""Replicate seeded random graphs, row-mixing ops included, and compare with stock TensorFlow.

python -m tools.fuzz.replicas [COUNT] [FIRST_SEED]
"""

import contextlib
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import graphpass

FORMS: tuple[dict[str, Any], ...] = (
    {"target": "tpu"},
    {"target": "cpu"},
    {"target": "cpu", "collectives": True},
)
INPUTS = {"x": (4, 6), "y": (6,), "z": (4, 1)}


def _steps(rng: random.Random) -> list[Callable[[Any, Any], Any]]:
    """Ways to make a float64 tensor from two others. Many do not fit; those are tried again."""

    def axis(a: Any, more: int = 0) -> int:
        return rng.randrange(-len(a.shape) - more, len(a.shape) + more)

    def axes(a: Any) -> list[int]:
        return rng.sample(range(len(a.shape)), rng.randint(0, len(a.shape)))

    def fixed(*shape: int) -> Any:
        return np.random.default_rng(rng.randrange(99)).normal(size=shape)

    def size(a: Any) -> Any:
        return tf.shape(a)[axis(a)]

    def flag() -> bool:
        return rng.random() < 0.5

    def reshape(a: Any, b: Any) -> Any:
        dims = [d if flag() and d is not None else tf.shape(a)[i] for i, d in enumerate(a.shape)]
        at = rng.randrange(len(dims))
        dims[at : at + 2] = rng.choice(
            [[-1], [-1, 2], [2, -1], dims[at : at + 2][::-1], [size(b), -1]]
        )
        return tf.reshape(a, dims)

    def einsum(a: Any, b: Any) -> Any:
        left, right = ("".join(rng.sample("abcd", len(t.shape))) for t in (a, b))
        labels = sorted({*left, *right})
        result = "".join(rng.sample(labels, rng.randint(0, min(len(labels), 3))))
        return tf.einsum(f"{left},{right}->{result}", a, b)

    def index(a: Any, b: Any) -> Any:
        choices = [slice(None)] * 4 + [slice(None, None, -1), slice(1, None), slice(0, 2), 0, None]
        choices += [slice(None, size(b)), slice(None, None, 2), Ellipsis]
        return a[tuple(rng.choice(choices) for _ in a.shape)]

    def scan(a: Any, b: Any) -> Any:
        along = tf.transpose(a, rng.sample(range(len(a.shape)), len(a.shape)))
        mix = rng.choice([tf.tanh, tf.cumsum, lambda v: v - tf.reduce_mean(v), tf.nn.softmax])
        return tf.scan(lambda state, item: mix(state * 0.5 + item), along, tf.zeros_like(along[0]))

    reductions = [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod]
    return [
        lambda a, b: tf.tanh(a),
        lambda a, b: a + b,
        lambda a, b: tf.maximum(a, b) * 0.5,
        lambda a, b: tf.add_n([a, b]),
        lambda a, b: tf.where(a > 0.1, a, b),
        lambda a, b: tf.compat.v1.where(b > 0.1, a, -a),
        lambda a, b: a * fixed(*(rng.choice([1, d or 1]) for d in a.shape)),
        lambda a, b: tf.tensordot(a, fixed(a.shape[-1], 4), 1),
        lambda a, b: tf.matmul(a, b, transpose_a=flag(), transpose_b=flag()),
        lambda a, b: rng.choice(reductions)(tf.tanh(a), axes(a), keepdims=flag()),
        lambda a, b: a - rng.choice(reductions[:4])(a, axis(a), keepdims=True),
        lambda a, b: tf.cast(rng.choice([tf.reduce_any, tf.reduce_all])(a > 0.3, axes(a)), a.dtype),
        lambda a, b: tf.cast(tf.reduce_sum(tf.cast(a * 3.3, tf.int32), axes(a)), a.dtype),
        lambda a, b: tf.nn.softmax(a, axis(a)),
        lambda a, b: tf.cumsum(a, axis(a)),
        lambda a, b: tf.reverse(a, axes(a)),
        lambda a, b: tf.transpose(a, rng.sample(range(len(a.shape)), len(a.shape))),
        lambda a, b: tf.expand_dims(a, axis(a, 1)),
        lambda a, b: tf.squeeze(a, rng.choice([None, [axis(a)]])),
        lambda a, b: tf.concat([a, rng.choice([a * 2, b])], axis(a)),
        lambda a, b: tf.stack([a, b], axis(a, 1)),
        lambda a, b: rng.choice(tf.split(a, 2, axis(a))),
        lambda a, b: rng.choice(tf.unstack(a, axis=axis(a))),
        lambda a, b: tf.tile(a, [rng.choice([1, 1, 2, size(b)]) for _ in a.shape]),
        lambda a, b: tf.pad(a, [[0, rng.randrange(2)] for _ in a.shape]),
        lambda a, b: tf.slice(a, [rng.choice([0, 0, 1]) for _ in a.shape], [-1] * len(a.shape)),
        lambda a, b: tf.gather(a, [0, 0], axis=axis(a)),
        lambda a, b: tf.gather(a, tf.cast(b > 0.1, tf.int32), axis=axis(a), batch_dims=int(flag())),
        lambda a, b: tf.broadcast_to(a, tf.shape(b)),
        lambda a, b: tf.fill([size(a), size(b)], np.float64(0.5)),
        lambda a, b: a / tf.cast(rng.choice([size(b), tf.size(b)]) + 1, a.dtype),
        lambda a, b: a + tf.cast(tf.range(size(a)), a.dtype),
        lambda a, b: tf.debugging.check_numerics(a, "a host op"),
        lambda a, b: tf.cond(tf.reduce_sum(b) > 0.1, lambda: a * 2, lambda: tf.nn.softmax(a)),
        reshape,
        reshape,
        einsum,
        index,
        scan,
    ]


def random_graph(rng: random.Random, batch: int | None) -> tuple[Any, list[str]]:
    """A GraphDef and its outputs. It computes in float64, so that no comparison tips over."""
    steps = _steps(rng)
    with tf.Graph().as_default() as graph:
        tensors = [tf.compat.v1.placeholder(tf.float64, (batch, *s), n) for n, s in INPUTS.items()]
        tensors.append(tf.matmul(tensors[1], np.linspace(-1, 1, 36).reshape(6, 6)))
    # Each step is first tried on values, since building it does not show that it can run.
    values = [tf.ones((batch or 5, *t.shape[1:]), tf.float64) for t in tensors]
    while len(tensors) < 13:
        step, count = rng.choice(steps), len(tensors)
        a, b = rng.randrange(count - 4, count), rng.randrange(count)
        state = rng.getstate()
        with contextlib.suppress(ValueError, TypeError, IndexError, tf.errors.OpError):
            value = step(values[a], values[b])
            rng.setstate(state)
            with graph.as_default():
                made = step(tensors[a], tensors[b])
            if made.shape.is_compatible_with(value.shape) and made.shape.rank <= 4:
                tensors.append(made)
                values.append(value)
    with graph.as_default():
        outputs = [
            tf.identity(t).name for t in (tensors[3], *rng.sample(tensors[4:], 2), tensors[-1])
        ]
    return graph.as_graph_def(), outputs


@contextlib.contextmanager
def _session(graph_def: Any) -> Iterator[Any]:
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def, name="")
        config = tf.compat.v1.ConfigProto(device_count={"CPU": 4})
        # It turns min(tanh(x)) into tanh(min(x)), which is another number when x is empty.
        rewrites = config.graph_options.rewrite_options
        rewrites.arithmetic_optimization = rewrites.OFF
        with tf.compat.v1.Session(config=config) as session:
            yield session


def check(seed: int) -> Counter[str]:
    """Raise AssertionError for a wrong answer; else count what was tried."""
    rng = random.Random(seed)
    replicas, fixed = rng.choice([2, 3, 4]), rng.choice([None, None, None, 1, 4, 6])
    original, outputs = random_graph(rng, fixed)
    form = FORMS[seed % len(FORMS)]
    try:
        # These graphs are too small for any cluster but the largest to be worth its transfer.
        with mock.patch("graphpass.planning.placement.WORK_PER_BYTE", 0):
            result = graphpass.convert(
                original, outputs=outputs, replicas=replicas, verify=False, **form
            )
    except graphpass.NotApplicableError:
        return Counter(refused=1)
    model = graphpass.lower(result.model).model if form["target"] == "tpu" else result.model
    counts = Counter(
        graphs=1,
        split_nodes=sum(len(cluster.nodes) for cluster in result.plan.clusters),
        reductions=sum(len(cluster.reductions) for cluster in result.plan.clusters),
    )
    # The last two give the inputs different batch sizes, which broadcasting may allow.
    batches = [(n,) * 3 for n in (1, replicas - 1, replicas, 5, 2 * replicas + 1, 0)]
    batches = [(fixed,) * 3] if fixed else [*batches, (5, 1, 5), (1, 4, 6)]
    values = np.random.default_rng(seed)
    with _session(original) as before, _session(model.to_graph_def()) as after:
        for sizes in batches:
            feed = {
                f"{name}:0": values.normal(size=(size, *shape))
                for size, (name, shape) in zip(sizes, INPUTS.items(), strict=True)
            }
            try:
                wanted = before.run(outputs, feed)
            except tf.errors.OpError:
                continue
            counts["requests"] += 1
            for name, new, old in zip(outputs, after.run(outputs, feed), wanted, strict=True):
                where = f"seed {seed}, {form}, {replicas} replicas, batches {sizes}, output {name}"
                assert (new.shape, new.dtype) == (old.shape, old.dtype), where
                np.testing.assert_allclose(new, old, 1e-9, 1e-9, err_msg=where)
    return counts


def main() -> None:
    count, first = (*map(int, sys.argv[1:]), 0)[:2] if sys.argv[1:] else (1000, 0)
    totals: Counter[str] = Counter()
    for seed in range(first, first + count):
        try:
            totals += check(seed)
        except Exception as error:
            totals["failures"] += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[-600:]}", flush=True)
    print(", ".join(f"{number:,} {what}" for what, number in totals.items()))
    sys.exit(bool(totals["failures"]))


if __name__ == "__main__":
    main()
