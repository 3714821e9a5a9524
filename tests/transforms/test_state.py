"""The passes that deal with variables, tables, checkpoints and the order of effects."""

import numpy as np
import pytest

import graphpass
from graphpass.io.checkpoint import read_index
from graphpass.io.tensor_data import read_tensor
from graphpass.transforms import freeze
from tests.corpus import corpus_path
from tests.stock import (
    assert_same,
    run_graph,
    save_module,
    session_of,
    v1_graph,
    v1_loaded,
    v2_loaded,
    weights,
)
from tests.transforms.listing import applied, listing, ops_of, text
from tests.transforms.test_portability import mend


def assert_serves_alike(tf, before, after, name, **feed):
    with v2_loaded(tf, before) as answer:
        wanted = answer(name, **feed)
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, after) as answer:
            assert_same(answer(name, **feed), wanted)


def test_strip_debug_keeps_the_order_that_passed_through_a_check(tf):
    v1 = tf.compat.v1
    with v1_graph(tf) as graph:
        x = v1.placeholder(tf.float32, [], "x")
        count = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="v", name="v")
        write = tf.raw_ops.AssignVariableOp(resource=count, value=x, name="write")
        with tf.control_dependencies([write]):
            seen = tf.raw_ops.ReadVariableOp(resource=count, dtype=tf.float32, name="seen")
        check = tf.raw_ops.Assert(condition=tf.less(seen, 5.0, "less"), data=[seen], name="check")
        with tf.control_dependencies([check]):
            read = tf.raw_ops.ReadVariableOp(resource=count, dtype=tf.float32, name="read")
        shown = tf.raw_ops.Print(input=read, data=[tf.square(x, "square")], name="shown")
        tf.debugging.check_numerics(shown, "bad", "y")
    assert listing(graph.as_graph_def()) == text("""
        x = Placeholder()
        v = VarHandleOp()
        write = AssignVariableOp(v, x)
        seen = ReadVariableOp(v, ^write)
        less/y = Const(float32[])
        less = Less(seen, less/y)
        check = Assert(less, seen)
        read = ReadVariableOp(v, ^check)
        square = Square(x)
        shown = Print(read, square)
        y = CheckNumerics(shown)""")
    result = applied(graph.as_graph_def(), "strip-debug")
    assert listing(result.model) == text("""
        x = Placeholder()
        v = VarHandleOp()
        write = AssignVariableOp(v, x)
        read = ReadVariableOp(v, ^write)
        shown = Identity(read)
        y = Identity(shown)""")
    assert run_graph(tf, result.model.to_graph_def(), ["y:0"], {"x:0": np.inf}) == [np.inf]


def test_strip_debug_keeps_tf1_branches_apart(tf):
    v1 = tf.compat.v1
    with v1_graph(tf) as graph:
        x = v1.placeholder(tf.float32, [], "x")

        def checked():
            with tf.control_dependencies([v1.assert_less(x, 5.0)]):
                return tf.constant(1.0)

        tf.identity(v1.cond(x > 0, checked, lambda: tf.constant(2.0)), "y")
    result = applied(graph.as_graph_def(), "strip-debug", outputs="y")
    assert "Assert" not in ops_of(result.model)
    with session_of(tf, result.model.to_graph_def()) as session:
        assert [session.run("y:0", {"x:0": x}) for x in (9, 1, -1)] == [1, 1, 2]


def test_strip_debug_removes_the_guard_of_a_tf2_assert(tf, tmp_path):
    total = tf.Variable(0.0)

    def serve(x):
        total.assign_add(x)
        tf.debugging.assert_less(total, 1.0)
        tf.print(total)
        total.assign(total * 2)
        return {"y": total + 0}

    path = save_module(tf, tmp_path / "model", total, serve=(serve, tf.TensorSpec([], name="x")))
    out = applied(path, "strip-debug", output=tmp_path / "out").output
    assert not {"Assert", "If", "Less", "PrintV2", "StringFormat"} & {*ops_of(out)}
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, out) as answer:
            assert [answer("serve", x=np.float32(3))["y"] for _ in range(2)] == [6, 18]


def test_prune_cuts_at_inputs_and_keeps_the_initialiser(tf):
    with v1_graph(tf) as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2], "x")
        w, u = (tf.raw_ops.VariableV2(shape=[2], dtype=tf.float32, name=name) for name in "wu")
        one = tf.constant([1.0, 2.0], name="one")
        fills = [tf.raw_ops.Assign(ref=v, value=one, name=f"set_{v.op.name}") for v in (w, u)]
        tf.group(fills, name="init")
        tf.add(tf.multiply(tf.tanh(x, "h"), w, "y"), u, "z")
    assert listing(graph.as_graph_def()) == text("""
        x = Placeholder()
        w = VariableV2()
        u = VariableV2()
        one = Const(float32[2])
        set_w = Assign(w, one)
        set_u = Assign(u, one)
        init = NoOp(^set_u, ^set_w)
        h = Tanh(x)
        y = Mul(h, w)
        z = AddV2(y, u)""")
    result = applied(graph.as_graph_def(), "prune", inputs="h", outputs="y", verify=True)
    assert listing(result.model) == text("""
        w = VariableV2()
        one = Const(float32[2])
        set_w = Assign(w, one)
        init = NoOp(^set_w)
        h = Placeholder()
        y = Mul(h, w)""")
    found = run_graph(tf, result.model.to_graph_def(), ["y:0"], {"h:0": [3, 3]}, ["init"])
    assert_same(found, [np.float32([3, 6])])


@pytest.fixture(scope="module")
def stateful(tf, tmp_path_factory):
    """Variables in a loop and a branch, a table from an asset, a restored table, and a counter."""
    folder = tmp_path_factory.mktemp("stateful")
    (folder / "words.txt").write_text("a\nb\nc\n")
    words = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1), 0
    )
    extra = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    extra.insert(["b"], [5.0])
    table, w = tf.Variable(weights(3, 4)), tf.Variable(weights(4, 4))
    slots, count = tf.Variable(weights(200, 200)), tf.Variable(0)

    def serve(word):
        h = tf.gather(table, words.lookup(word)) + extra.lookup(word)[:, None]
        _, h = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.tanh(h @ w)), [0, h])
        return {"y": tf.cond(tf.size(word) > 1, lambda: h @ w, lambda: h + tf.gather(table, 0))}

    entry = (serve, tf.TensorSpec([None], tf.string, "word"))
    kept = [words, extra, table, w, slots, count]
    return save_module(
        tf, folder / "model", kept, serve=entry, bump=(lambda: {"n": count.assign_add(1)},)
    )


def test_prune_keeps_one_signature_and_only_its_part_of_the_checkpoint(tf, stateful, tmp_path):
    result = applied(stateful, "prune", signature="serve", output=tmp_path / "out", verify=True)
    assert {(c.signature, c.loader) for c in result.verification.comparisons} == {
        ("serve", "v1"),
        ("serve", "v2"),
    }
    assert list(result.model.metagraph().signatures) == ["serve"]
    reader = tf.train.load_checkpoint(str(result.output / "variables" / "variables"))
    shapes = reader.get_variable_to_shape_map()
    del shapes["_CHECKPOINTABLE_OBJECT_GRAPH"]
    assert sorted(shapes.values()) == [[1], [1], [3, 4], [4, 4]]
    assert_serves_alike(tf, stateful, result.output, "serve", word=["b", "c"])


def test_prune_mends_unused_weights(stateful, tmp_path):
    assert len(mend(stateful, "SRV004", tmp_path / "out").metagraph().signatures) == 2


def test_freeze_keeps_the_state_that_requests_carry(tf, tmp_path):
    w, state = tf.Variable(weights(4, 4)), tf.Variable(weights(4), name="state")

    def step(x):
        return {"y": state.assign(tf.tanh(tf.linalg.matvec(w, x + state))) + 0}

    spec = tf.TensorSpec([4], name="x")
    path = save_module(tf, tmp_path / "m", [w, state], step=(step, spec))
    result = graphpass.transform(path, passes="freeze", output=tmp_path / "out", prove_only=True)
    assert [n.name for n in result.model.metagraph().nodes() if n.op == "VarHandleOp"] == ["state"]
    assert "a request may write" in result.passes[0].notes[0]
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, path) as old, loaded(tf, result.output) as new:
            for _ in range(3):
                assert_same(new("step", x=weights(4)), old("step", x=weights(4)))


def test_freeze_refuses_a_model_whose_variables_are_all_written(tf, tmp_path):
    total = tf.Variable(1.0)
    add = (lambda x: {"y": total.assign_add(x) + 0}, tf.TensorSpec([], name="x"))
    path = save_module(tf, tmp_path / "m", [total], add=add)
    with pytest.raises(graphpass.NotApplicableError, match=r"AssignAddVariableOp.*writes.*prune"):
        graphpass.transform(path, passes="freeze")


def test_freeze_drops_a_write_only_if_no_output_shows_it(tf, tmp_path):
    """A Keras LSTM with dropout advances its seed on each request, and never uses the mask."""
    w, seed, relay = tf.Variable(2.0), tf.Variable(0.0, name="seed"), tf.Variable(0.0)

    def serve(x):
        seed.assign(seed + 1)
        return {"y": x * w}

    def telling(x):
        relay.assign(seed)
        return {"y": x + relay}

    spec = tf.TensorSpec([], name="x")
    path = save_module(tf, tmp_path / "m", [w, seed, relay], a=(serve, spec), b=(telling, spec))
    both = graphpass.transform(path, passes="freeze", verify=False)
    assert both.passes[0].notes[0].startswith("left 2 variables")
    result = applied(path, "prune", "freeze", signature="a", output=tmp_path / "out")
    assert "dropped the writes to seed, on which no output depends" in result.passes[1].notes
    assert_serves_alike(tf, path, result.output, "a", x=np.float32(3))


def test_clear_devices_leaves_the_colocation_of_an_argument(stateful, tmp_path):
    assert applied(stateful, "clear-devices", output=tmp_path / "out").output


def test_freeze_reaches_loops_and_branches_and_keeps_tables(tf, stateful, tmp_path):
    result = applied(stateful, "prune", "freeze", signature="serve", output=tmp_path / "out")
    assert result.passes[1].summary.startswith("froze 2 variables and 1 table")
    assert not list(result.output.glob("variables/*"))
    for words in (["b", "c"], ["a"]):
        assert_serves_alike(tf, stateful, result.output, "serve", word=words)


def test_freeze_refuses_by_size_before_it_reads_a_weight(stateful, monkeypatch):
    monkeypatch.setattr(freeze, "_MOST_BYTES", 100)
    monkeypatch.setattr(freeze, "stored_value", None)
    with pytest.raises(graphpass.NotApplicableError, match="too near the 2 GiB"):
        graphpass.transform(stateful, passes=["prune", "freeze"], signature="serve")


@pytest.mark.parametrize("value", [[1.5, 2.5], ["some", "words"]])
def test_freeze_refuses_a_weight_with_one_bit_flipped(tf, tmp_path, value):
    w = tf.Variable(value, name="w")
    path = save_module(
        tf, tmp_path / "m", [w], a=(lambda x: {"y": tf.gather(w, x)}, tf.TensorSpec([], "int32"))
    )
    assert graphpass.transform(path, passes="freeze", verify=False).passes[0].changed
    (shard,) = (tmp_path / "m").glob("variables/*.data-*")
    content, stored = shard.read_bytes(), b"words" if w.dtype == "string" else w.numpy().tobytes()
    shard.write_bytes(content.replace(stored, bytes([stored[0] ^ 1]) + stored[1:]))
    with pytest.raises(tf.errors.DataLossError):
        tf.saved_model.load(str(path))
    with pytest.raises(graphpass.ModelError, match="cut short or damaged at"):
        graphpass.transform(path, passes="freeze", verify=False)


def checkpointed(tf, folder, build):
    with v1_graph(tf), tf.compat.v1.Session() as session:
        y = build(tf.compat.v1.placeholder(tf.float32, [None, 4], "x"))
        session.run(tf.compat.v1.global_variables_initializer())
        prefix = tf.compat.v1.train.Saver().save(session, str(folder / "model"))
        return f"{prefix}.meta", session.run(y, {"x:0": weights(2, 4)})


@pytest.mark.parametrize("resource", [False, True])
def test_freeze_turns_either_kind_of_variable_into_a_constant(tf, tmp_path, resource):
    def build(x):
        w = tf.compat.v1.get_variable("w", [4, 2], use_resource=resource)
        return tf.matmul(x, w, name="y")

    path, wanted = checkpointed(tf, tmp_path, build)
    read = "y/ReadVariableOp" if resource else "w/read"
    before = listing(path).splitlines()
    assert f"w = {'VarHandleOp' if resource else 'VariableV2'}()" in before
    assert f"{read} = {'ReadVariableOp' if resource else 'Identity'}(w)" in before
    result = applied(path, "freeze", outputs="y")
    assert listing(result.model) == text(f"""
        x = Placeholder()
        w = Const(float32[4, 2])
        {read} = Identity(w)
        y = MatMul(x, {read})""")
    assert_same(
        run_graph(tf, result.model.to_graph_def(), ["y:0"], {"x:0": weights(2, 4)}), [wanted]
    )


def test_sliced_variables_in_a_tf1_loop_survive_prune_and_freeze(tf, tmp_path):
    v1 = tf.compat.v1

    def build(x):
        v1.get_variable("unused", [4, 4], partitioner=v1.fixed_size_partitioner(2))
        top, bottom = v1.get_variable("w", [8, 4], partitioner=v1.fixed_size_partitioner(2))

        def body(i, h):
            return i + 1, h @ top + tf.gather(bottom, i)

        return tf.identity(v1.while_loop(lambda i, _: i < 3, body, [0, x])[1], "y")

    path, wanted = checkpointed(tf, tmp_path, build)
    out = applied(path, "prune", outputs="y", output=tmp_path / "out" / "small.meta").output
    assert tf.train.list_variables(str(out.with_suffix(""))) == [("w", [8, 4])]
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.train.import_meta_graph(str(out))
        saver.restore(session, str(out.with_suffix("")))
        assert_same([session.run("y:0", {"x:0": weights(2, 4)})], [wanted])
        again = saver.save(session, str(tmp_path / "again"))
    assert_same(*([tf.train.load_variable(p, "w")] for p in (again, str(tmp_path / "model"))))
    frozen = applied(out, "freeze", outputs="y").model.to_graph_def()
    assert_same(run_graph(tf, frozen, ["y:0"], {"x:0": weights(2, 4)}), [wanted])


@pytest.mark.parametrize(
    ("kind", "marks"), [("MutableHashTable", ()), ("DenseHashTable", ("", "$", 8))]
)
def test_a_frozen_tf1_table_loads_without_a_saver(tf, tmp_path, kind, marks):
    v1 = tf.compat.v1
    with v1_graph(tf), v1.Session() as session:
        word = v1.placeholder(tf.string, [None])
        table = getattr(tf.lookup.experimental, kind)(tf.string, tf.float32, 0.0, *marks)
        session.run(table.insert(["b"], [5.0]))
        v1.saved_model.simple_save(
            session, str(tmp_path / "model"), {"word": word}, {"y": table.lookup(word)}
        )
    out = applied(tmp_path / "model", "freeze", output=tmp_path / "out").output
    for loaded in (v1_loaded, v2_loaded):
        with loaded(tf, out) as answer:
            assert answer("serving_default", word=["a", "b"])["y"].tolist() == [0, 5]


def test_freeze_needs_a_checkpoint(tf):
    with v1_graph(tf) as graph:
        tf.negative(tf.compat.v1.get_variable("w", [2]), "y")
    with pytest.raises(graphpass.NotApplicableError, match="no checkpoint holds the variables w"):
        graphpass.transform(graph.as_graph_def(), passes="freeze")


def test_a_compressed_index_is_read_as_tensorflow_reads_it(tf):
    prefix = graphpass.load(corpus_path("serving_hp2_tf2")).files.checkpoint
    index, reader = read_index(prefix), tf.train.load_checkpoint(prefix)
    assert index.entries.keys() == reader.get_variable_to_shape_map().keys()
    for key in index.entries:
        assert read_tensor(index, key).tolist() == np.array(reader.get_tensor(key), object).tolist()
