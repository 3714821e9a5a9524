"""Length buckets are proved only as they are due: no change to what was written for them is."""

import itertools

import pytest

import graphpass
from graphpass.analysis.padding import analyse_padding
from graphpass.conversion import pad_sites
from tests.conversion.sequences import text_model
from tests.proof.proving import proof_of

EVERY_MEND = (
    "recur(tf, attend(tf, h[:, ::-1]))[1] * tf.reduce_mean(h, 1, True) / tf.cast(n, tf.float32)"
)
SOME_MENDS = "tf.reduce_mean(tf.nn.softmax(h, 1), 1, True) + h[:, ::-1]"
OTHER_OPS = {
    "AddV2": "Sub",
    "FloorDiv": "FloorMod",
    "Greater": "GreaterEqual",
    "GreaterEqual": "Greater",
    "Less": "LessEqual",
    "LessEqual": "Less",
    "LogicalAnd": "LogicalOr",
    "Mul": "AddV2",
    "RealDiv": "Mul",
    "Sub": "AddV2",
}


def written(before, **options):
    return graphpass.convert(before, length_buckets="4,8", verify=False, **options).model


def is_proved(before, after):
    return proof_of(before, after, outputs=("y0:0",)).status == "proved"


def our_nodes(graph_def):
    bodies = [("", graph_def.node)]
    bodies += ((one.signature.name, one.node_def) for one in graph_def.library.function)
    for function, nodes in bodies:
        yield from (n for n in nodes if "length_buckets/" in n.name or "graphpass_pad" in function)


def changes(node):
    """Each changes the node in one way."""

    def other_value(node):
        tensor = node.attr["value"].tensor
        values = tensor.int_val or tensor.float_val or tensor.bool_val
        values[-1] = not values[-1] if tensor.bool_val else 1 if values[-1] != 1 else 2

    def swapped(node):
        node.input[-2:] = node.input[-2:][::-1]

    def dropped(node):
        node.input[2] = node.input[1]

    if node.op == "Const":
        yield other_value
    if node.op in OTHER_OPS:
        yield lambda node: setattr(node, "op", OTHER_OPS[node.op])
    if node.op in ("SelectV2", "Sub", "Less") and len(set(node.input)) == len(node.input):
        yield swapped
    if node.op == "SelectV2":
        yield dropped
    if node.op == "ReverseSequence":
        yield lambda node: setattr(node.attr["seq_dim"], "i", 2)


@pytest.mark.parametrize(
    ("expression", "options", "every"),
    [
        (SOME_MENDS, {}, 7),
        pytest.param(EVERY_MEND, {}, 3, marks=pytest.mark.long),
        pytest.param(SOME_MENDS, {"batch_sizes": 4}, 3, marks=pytest.mark.long),
    ],
)
def test_no_changed_node_is_proved(tf, expression, options, every):
    before = text_model(tf, expression)
    whole = written(before, **options).to_graph_def()
    assert is_proved(before, whole)
    cases = [(at, change) for at, n in enumerate(our_nodes(whole)) for change in changes(n)]
    proved = []
    for at, change in cases[::every]:
        after = type(whole).FromString(whole.SerializeToString())
        change(node := next(itertools.islice(our_nodes(after), at, None)))
        proved += [(node.name, change.__name__)] * is_proved(before, after)
    assert len(cases) > 100 and not proved


def without(index):
    return lambda p: p._replace(mends=[m for at, m in enumerate(p.mends) if at != index])


def test_a_writer_that_strays_from_the_analysis_is_not_proved(tf, monkeypatch):
    before, found = text_model(tf, EVERY_MEND), []

    def is_proved_with(fault):
        monkeypatch.setattr(pad_sites, "analyse_padding", lambda *a: fault(analyse_padding(*a)))
        return is_proved(before, written(before).to_graph_def())

    assert is_proved_with(lambda padding: found.append(padding) or padding)
    assert len({type(mend) for mend in found[0].mends}) == 5
    faults = [
        lambda padding: padding._replace(cuts={}),
        lambda padding: padding._replace(buckets=(4, 9)),
        lambda padding: padding._replace(shortest={0: 0}),
        *map(without, range(len(found[0].mends))),
    ]
    assert not any(map(is_proved_with, faults))


def test_a_reader_of_the_unpadded_input_is_not_proved(tf):
    before = text_model(tf, SOME_MENDS)
    after = written(before).to_graph_def()
    next(n for n in after.node if "length_buckets/pad" in n.input[:1]).input[0] = "ids"
    assert not is_proved(before, after)
