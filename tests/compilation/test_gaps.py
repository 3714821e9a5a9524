"""Ops that the kernel table admits and the compiler refuses stay on the host."""

import graphpass
from tests.compilation.needs import needs_compiler


@needs_compiler
def test_a_model_with_awkward_dtypes_converts_to_one_that_compiles(tf):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [8, 8], "x")
        y = x @ x
        long, double, half = (tf.cast(x, dtype) for dtype in (tf.int64, tf.float64, tf.float16))
        refused = {
            "product": tf.matmul(long, long, name="product"),
            "rounded": tf.raw_ops.Round(x=long, name="rounded"),
            "inverse": tf.math.reciprocal(long, name="inverse"),
            "wide": tf.complex(double, double, name="wide"),
        }
        admitted = [
            y,
            long + tf.cast(y, tf.int64),
            double @ double,
            half @ half,
            tf.signal.fft(tf.complex(x, y)),
        ]
    outputs = [tensor.name for tensor in (*refused.values(), *admitted)]
    converted = graphpass.convert(graph.as_graph_def(), outputs=outputs, verify=False).model
    on_host = converted.metagraphs[0].graph.nodes
    assert [on_host[name].op for name in refused] == ["MatMul", "Round", "Reciprocal", "Complex"]
    assert not {on_host[tensor.op.name].op for tensor in admitted} & {"MatMul", "AddV2", "FFT"}
    assert graphpass.compile(converted, topology="v5e-1", outputs=outputs).verdict == "compiled"
