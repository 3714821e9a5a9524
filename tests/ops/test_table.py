"""The table agrees with TensorFlow's definitions, and what it does not list fails safe."""

from collections import Counter

import numpy as np
import pytest

import graphpass
from graphpass.io.read import read_model
from graphpass.ops import Trait, describe, has
from graphpass.ops.effects import is_pure
from graphpass.ops.families import ENTRIES
from graphpass.schema import families
from graphpass.schema.ops import op_defs, op_spec
from tests.corpus import each_model
from tests.stock import assert_same, placed_ops, session_of, v1_graph, weights
from tools.corpus import CORPUS

NAMES = [name for entry in ENTRIES for name in entry.names.split()]
OUTSIDE = Trait.READS_FILES | Trait.WRITES_FILES | Trait.NETWORK | Trait.CHECKPOINT
# The ops of the corpus that have no entry. The analyses follow ops that run functions themselves.
UNLISTED = """BroadcastGradientArgs ConcatOffset ConfigureDistributedTPU DenseToDenseSetOperation
    FusedBatchNormGrad HistogramSummary MergeSummary OptionalFromValue OptionalNone
    QueueDequeueManyV2 RandomShuffleQueueV2 ScalarSummary StringNGrams TPUCompilationResult
    TPUDummyInput TPUExecute TPUOrdinalSelector TPUReplicateMetadata _Retval _Send
    _TPUCompileMlir"""


def writes_state(op):
    return has(op, Trait.CHANGES_STATE)


def test_no_op_has_two_entries():
    assert [name for name, count in Counter(NAMES).items() if count > 1] == []


def test_each_name_stands_for_a_stock_op():
    """Ops that reach outside the model are listed even if only other builds have them."""
    used = {name for op in op_defs() for name in describe(op).names.split() if op_matches(op, name)}
    assert [name for name in NAMES if name not in used and not has(name, OUTSIDE)] == []


def op_matches(op, name):
    return op.startswith(name[:-1]) if name.endswith("*") else op == name


@each_model()
def test_the_ops_of_the_corpus_are_listed(entry):
    metas = read_model(CORPUS / entry["path"]).metagraphs
    specs = filter(None, (op_spec(node.op) for meta in metas for node in meta.nodes()))
    missing = {s.name for s in specs if not s.takes_functions and not describe(s.name).names}
    assert missing <= set(UNLISTED.split())


@pytest.mark.parametrize("op", ["NoSuchOp", "AssignedByAVendor", "QueueEnqueueV2", "MutexLock"])
def test_an_unlisted_op_fails_safe(op):
    entry = describe(op)
    assert (entry.names, entry.shape, entry.batch) == ("", None, None)
    assert entry.traits == Trait.STATEFUL
    assert not is_pure(op)


def test_the_ops_that_use_state_take_it():
    users = Trait.CHANGES_STATE | Trait.READS_VARIABLE | Trait.READS_TABLE
    assert [op for op in op_defs() if has(op, users) and not has(op, Trait.STATEFUL)] == []


def test_every_table_op_reads_or_writes():
    ops = [op for op in op_defs() if op.startswith(("LookupTable", "InitializeTable"))]
    assert "LookupTableRemoveV2" in filter(writes_state, ops)
    assert [op for op in ops if has(op, Trait.READS_TABLE) == writes_state(op)] == []


def test_the_families_that_the_ir_needs_agree_with_the_table():
    assert {op for op in op_defs() if has(op, Trait.READS_VARIABLE)} == families.READ_OPS
    assert {op for op in op_defs() if has(op, Trait.CHECKS)} == families.CHECK_OPS


def test_conv_replicates(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 16, 16, 8], "x")
        kernel = weights(3, 3, 8, 16)
        tf.raw_ops.Conv(input=x, filter=kernel, strides=[1] * 4, padding="SAME", name="y")
    original = graph.as_graph_def()
    result = graphpass.convert(original, target="cpu", replicas=2, verify=False)
    assert "Conv" in placed_ops(result.plan)
    feed = {"x:0": np.abs(weights(3, 16, 16, 8))}
    with session_of(tf, original) as old, session_of(tf, result.model.to_graph_def(), 2) as new:
        assert_same(new.run(["y:0"], feed), old.run(["y:0"], feed))
