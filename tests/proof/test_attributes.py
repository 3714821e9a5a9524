"""What the proof has no rule for is compared exactly: attributes, and functions that it cannot
look into."""

import numpy as np
import pytest

from tests.proof.proving import kinds, proof_of
from tests.stock import run_graph, v1_graph

ROWS = np.array([[1, -2, 3, -4], [0.5, 0.5, -0.5, 2]], np.float32)


def rows(tf):
    return tf.compat.v1.placeholder(tf.float32, [None, 4], "x")


def changed(proto, change):
    copy = type(proto)()
    copy.CopyFrom(proto)
    change(copy)
    return copy


def nodes(proto, op):
    bodies = (proto.node, *(function.node_def for function in proto.library.function))
    return [node for body in bodies for node in body if node.op == op]


def is_proved(before, after):
    return not kinds(proof_of(before, after, outputs=("y",)))


def answer(tf, proto):
    return run_graph(tf, proto, "y:0", {"x:0": ROWS})


@pytest.fixture(scope="module")
def calling(tf):
    """A call, a loop, a constant and copies."""

    @tf.function(autograph=False)
    def looped(x):
        return tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, tf.tanh(h) + 1), (0, x))[1]

    with v1_graph(tf, functional=True) as graph:
        tf.identity(looped(tf.identity(rows(tf)) * 2), "y")
        tf.identity(1.0, "idle")
    return graph.as_graph_def()


@pytest.mark.parametrize(
    "op", ["Identity", "Const", "Placeholder", "PartitionedCall", "StatelessWhile", "Tanh"]
)
def test_an_unknown_attribute_counts_on_every_kind_of_node(calling, op):
    def label(proto):
        nodes(proto, op)[0].attr["_kernel"].s = b"other"

    labelled = changed(calling, label)
    assert is_proved(labelled, labelled)
    assert not is_proved(calling, labelled)
    assert not is_proved(labelled, calling)


def test_a_kernel_that_does_not_exist_fails_a_session_even_where_nothing_runs_it(tf, calling):
    def label(proto):
        next(node for node in proto.node if node.name == "idle").attr["_kernel"].s = b"other"

    with pytest.raises(tf.errors.InvalidArgumentError, match="No OpKernel"):
        answer(tf, changed(calling, label))
    assert not is_proved(calling, changed(calling, label))


def test_an_attribute_that_moves_to_another_value_counts(calling):
    def label(name):
        def change(proto):
            next(node for node in proto.node if node.name == name).attr["_unheard_of"].b = True

        return changed(calling, change)

    assert not is_proved(label("Identity"), label("y"))


def _outer(proto):
    name = nodes(proto, "PartitionedCall")[0].attr["f"].func.name
    return next(f for f in proto.library.function if f.signature.name == name)


def _mixed_precision(proto):
    from tensorflow.core.protobuf import config_pb2

    config = config_pb2.ConfigProto()
    config.graph_options.rewrite_options.auto_mixed_precision_onednn_bfloat16 = 1
    nodes(proto, "PartitionedCall")[0].attr["config_proto"].s = config.SerializeToString()


CHANGES = {
    "a call's optimisations": _mixed_precision,
    "a call's executor": lambda p: setattr(
        nodes(p, "PartitionedCall")[0].attr["executor_type"], "s", b"OTHER"
    ),
    "a parameter of a loop's body": lambda p: setattr(
        nodes(p, "StatelessWhile")[0].attr["body"].func.attr["T"], "type", 1
    ),
    "a loop's parallelism": lambda p: setattr(
        nodes(p, "StatelessWhile")[0].attr["parallel_iterations"], "i", 1
    ),
    "a hint of the wrong kind": lambda p: setattr(
        nodes(p, "StatelessWhile")[0].attr["_lower_using_switch_merge"], "s", b"yes"
    ),
    "a function's attribute": lambda p: setattr(_outer(p).attr["ints_on_device"], "b", True),
    "an argument's attribute": lambda p: setattr(_outer(p).arg_attr[0].attr["_other"], "i", 1),
    "a second stated shape": lambda p: (
        _outer(p).attr["_input_shapes"].list.Clear(),
        _outer(p).attr["_input_shapes"].list.shape.add().dim.add(size=7),
    ),
    "a control output without a node": lambda p: _outer(p).signature.control_output.append("no"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_calls_loops_and_functions_say_counts(calling, name):
    assert is_proved(calling, calling)
    assert not is_proved(calling, changed(calling, CHANGES[name]))


def test_the_arguments_of_a_datasets_function_count_by_position(tf):
    with v1_graph(tf, functional=True) as graph:
        each = tf.data.Dataset.from_tensor_slices(rows(tf))
        tf.identity(each.reduce(tf.zeros([4]), lambda state, row: state * 2 - row), "y")

    def swap(proto):
        (function,) = proto.library.function
        first, second = function.signature.input_arg
        first.name, second.name = second.name, first.name

    before = graph.as_graph_def()
    assert not np.allclose(answer(tf, before), answer(tf, changed(before, swap)))
    assert is_proved(before, before)
    assert not is_proved(before, changed(before, swap))


def with_variants(tf, called):
    def variant(device):
        marks = {"api_implements": "squash", "api_preferred_device": device}
        function = tf.function(lambda a: tf.tanh(a), autograph=False, experimental_attributes=marks)
        return function.get_concrete_function(tf.TensorSpec([None, 4]))

    with v1_graph(tf, functional=True) as graph:
        made = {device: variant(device) for device in ("CPU", "GPU")}
        for function in made.values():
            function.add_to_graph(graph)
        tf.identity(made[called](rows(tf) * 2), "y")
    return graph.as_graph_def()


def on(proto, device):
    return next(f for f in proto.library.function if f.attr["api_preferred_device"].s == device)


def test_a_function_that_grappler_swaps_in_counts(tf):
    def to_sine(proto):
        next(node for node in on(proto, b"CPU").node_def if node.op == "Tanh").op = "Sin"

    before = with_variants(tf, "GPU")
    sine = changed(before, to_sine)
    alone = changed(sine, lambda proto: proto.library.function.remove(on(proto, b"CPU")))
    assert not np.allclose(answer(tf, before), answer(tf, sine))
    assert is_proved(before, before)
    assert not is_proved(before, sine)
    assert not is_proved(sine, alone)
    assert not is_proved(alone, sine)


def test_a_variant_that_no_cpu_runs_may_go(tf):
    before = with_variants(tf, "CPU")
    assert is_proved(before, changed(before, lambda p: p.library.function.remove(on(p, b"GPU"))))


def test_the_gradient_of_a_differentiated_function_counts(tf):
    from tensorflow.python.framework import function as old_functions

    def graph_with(factor):
        @old_functions.Defun(tf.float32, tf.float32, func_name="slope")
        def slope(x, upstream):
            return upstream * factor

        @old_functions.Defun(tf.float32, grad_func=slope, func_name="square")
        def square(x):
            return x * x

        with v1_graph(tf, functional=True) as graph:
            x = rows(tf)
            square.add_to_graph(graph)
            named = tf.compat.v1.NameAttrList(name="square")
            (found,) = tf.raw_ops.SymbolicGradient(input=[x, x], Tout=[tf.float32], f=named)
            tf.identity(found, "y")
        return graph.as_graph_def()

    before, after = graph_with(2.0), graph_with(3.0)
    assert not np.allclose(answer(tf, before), answer(tf, after))
    assert is_proved(before, before)
    assert not is_proved(before, after)


@pytest.mark.parametrize(
    ("holder", "key", "field", "value", "counts"),
    [
        ("function", "_noinline", "b", True, False),
        ("function", "_noinline", "s", b"yes", True),
        ("function", "_grappler_do_not_remove", "b", True, True),
        ("function", "shared_name", "s", b"one", True),
        ("PartitionedCall", "_noinline", "b", True, False),
        ("PartitionedCall", "_noinline", "i", 1, True),
        ("Identity", "_grappler_do_not_remove", "b", True, False),
        ("Identity", "_XlaMustCompile", "b", True, True),
        ("Const", "api_implements", "s", b"squash", True),
    ],
)
def test_a_hint_is_excused_only_where_tensorflow_takes_it(
    calling, holder, key, field, value, counts
):
    def hint(proto):
        target = _outer(proto) if holder == "function" else nodes(proto, holder)[0]
        setattr(target.attr[key], field, value)

    assert is_proved(calling, changed(calling, hint)) != counts
