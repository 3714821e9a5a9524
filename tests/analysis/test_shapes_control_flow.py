"""Facts inside functions and loops, and the nodes whose shapes do not hold still."""

import pytest

from graphpass.analysis.shapes import UNKNOWN, Fact, infer_shapes, symbol
from graphpass.io.read import read_model
from graphpass.ir import Ref
from tests.analysis import shape_oracle as oracle


def only(shapes, *ops):
    (node,) = [
        node for node in shapes.graph.nodes.values() if node.op.removeprefix("Stateless") in ops
    ]
    return node


def build(tf, function):
    with tf.Graph().as_default() as graph:
        results = function(**oracle.placeholders(tf))
    return graph, oracle.analyse(graph.as_graph_def()), results


def test_facts_in_a_loop_body_hold_in_every_iteration(tf):
    seen = []

    def spy(*values):
        seen.append(values)
        return 0

    def body(i, kept, grown):
        with tf.control_dependencies([tf.numpy_function(spy, [i, kept, grown], tf.int64)]):
            return i + 1, tf.tanh(kept), tf.concat([grown, kept], 0)

    graph, shapes, results = build(
        tf, lambda m, **_: tf.while_loop(lambda i, *_: i < 3, body, (0, m, m))
    )
    loop = only(shapes, "While")
    inner = shapes.inside(loop.name, loop.attr("body"))
    facts = [inner[ref] for ref in only(inner, "PyFunc").inputs]
    assert [oracle.describe(fact) for fact in facts] == ["[]", "[B 6]", "[? 6]"]

    feed = oracle.feed_for(oracle.SIZES[0])
    with oracle.open_session(tf, graph) as session:
        session.run(results, feed)
    outer = ("m", shapes[Ref("m")], feed["m:0"])
    assert len(seen) == 3
    for values in seen:
        assert oracle.wrong_claims([outer, *zip("ikg", facts, values, strict=True)]) == []


def test_each_call_has_the_facts_of_its_own_arguments(tf):
    double = tf.function(lambda a: a * 2, input_signature=[tf.TensorSpec(None)])
    _, shapes, results = build(tf, lambda m, x, **_: [double(m), double(x), double(m)])
    inside = [shapes.inside(t.op.name, t.op.get_attr("f").name) for t in results]
    described = [oracle.describe(body[body.graph.results[0].ref]) for body in inside]
    assert described == ["[B 6]", "[B 4 6]", "[B 6]"]
    assert inside[0] is inside[2]


LOOPS = {
    "keeps its shape": (lambda tf, h, u: tf.tanh(h), False),
    "meets another batch size": (lambda tf, h, u: h + u, False),
    "doubles": (lambda tf, h, u: tf.concat([h, h], 0), True),
    "grows by a row": (lambda tf, h, u: tf.concat([h, h[:1]], 0), True),
    "widens": (lambda tf, h, u: tf.concat([h, h], 1), True),
    "is declared to narrow": (lambda tf, h, u: tf.boolean_mask(h, h[0] > 1, axis=1), True),
}


@pytest.mark.parametrize(("step", "expected"), LOOPS.values(), ids=LOOPS)
def test_unstable_loops(tf, step, expected):
    def loop(m, u, n, **_):
        free = tf.TensorShape([]), tf.TensorShape([None, None if expected else 6])
        return tf.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, step(tf, h, u)), (0, m), free)

    _, shapes, _ = build(tf, loop)
    assert shapes.unstable(only(shapes, "While").name) is expected


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (lambda m: -m, False),
        (lambda m: m[:, :2], True),
        (lambda m: m[1:], True),
        (lambda m: m[0], True),
    ],
)
def test_unstable_branches(tf, other, expected):
    def choose(m, n, **_):
        tf.cond(n > 0, lambda: m * 2, lambda: other(m))
        tf.switch_case(n, [lambda: m * 2, lambda: m * 3, lambda: other(m)])

    _, shapes, _ = build(tf, choose)
    assert shapes.unstable(only(shapes, "If").name) is expected
    assert shapes.unstable(only(shapes, "Case").name) is expected
    assert not shapes.unstable("m")


def test_tf1_loops_and_branches(tf):
    from tensorflow.python.ops import control_flow_util

    def program(m, u, n, **_):
        free = [tf.TensorShape([]), tf.TensorShape([None, 6]), tf.TensorShape([None, 6])]

        def inner(i, kept, grown):
            return i + 1, tf.tanh(kept), tf.concat([grown, kept], 0)

        def outer(i, kept, grown):
            _, kept, grown = tf.while_loop(
                lambda j, *_: j < 2, inner, (0, kept, grown), tuple(free)
            )
            return i + 1, kept, grown

        looped = tf.while_loop(lambda i, *_: i < n, outer, (0, m, m), tuple(free))
        return [
            *looped,
            tf.cond(n > 0, lambda: -m, lambda: m),
            tf.cond(n > 0, lambda: -m, lambda: u),
        ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
        graph, shapes, results = build(tf, program)
    assert {tensor.op.type for tensor in results} == {"Exit", "Merge"}
    described = [oracle.describe(shapes[Ref.parse(tensor.name)]) for tensor in results]
    assert described == ["[]", "[B 6]", "[? 6]", "[B 6]", "[? 6]"]
    with oracle.open_session(tf, graph) as session:
        for sizes in oracle.SIZES:
            tensors = [*results, graph.get_tensor_by_name("m:0")]
            observed = oracle.observe(session, shapes, tensors, oracle.feed_for(sizes))
            assert oracle.wrong_claims(observed) == []


def test_a_function_alone_has_its_declared_arguments(tf):
    function = tf.function(lambda a: a @ tf.zeros([6, 2])).get_concrete_function(
        tf.TensorSpec([None, 6])
    )
    with tf.Graph().as_default() as graph:
        function.add_to_graph(graph)
    meta = read_model(graph.as_graph_def()).metagraphs[0]
    (body,) = meta.functions.values()
    shapes = infer_shapes(meta, body, recorded=False)
    assert shapes[body.results[0].ref].shape == (shapes[Ref(body.args[0])].shape[0], 2)
    told = infer_shapes(meta, body, {Ref(body.args[0]): Fact((symbol("N"), 6))})
    assert told[body.results[0].ref].shape == (symbol("N"), 2)


def test_a_recursive_function_gives_unknown(tf):
    graph, _, result = build(tf, lambda m, **_: tf.function(lambda a: tf.concat([a, a], 0))(m))
    graph_def = graph.as_graph_def()
    (function,) = graph_def.library.function
    call = function.node_def.add(
        name="again", op=function.signature.name, input=["concat:output:0"]
    )
    output = function.signature.output_arg[0].name
    function.ret[output] = f"{call.name}:{output}:0"
    assert oracle.analyse(graph_def)[Ref.parse(result.name)] == UNKNOWN
