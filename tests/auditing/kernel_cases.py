"""Cases of what a kernel, XLA, a table or a server refuses, and the file already shows."""

import numpy as np

from graphpass.io.warmup import PredictionLog
from tests.auditing.cases import case, edited, function, in_graph, named, plain
from tests.auditing.graph_cases import batched
from tests.auditing.saved_cases import exported, metagraph_of, saved
from tests.auditing.serving_cases import in_session, warm_up, xla_module
from tests.stock import save_module, weights


def changed(code, build, name, **values):
    """A case in which a built node gets attributes, or a value, that Python would refuse."""

    def graph_def(tf, bad, folder=None):
        built = in_graph(lambda tf, bad, x: build(tf, x))(tf, bad)
        for key, value in values.items() if bad else ():
            attr = named(built, name).attr[key]
            if key == "value":
                attr.tensor.CopyFrom(tf.make_tensor_proto(value))
            elif isinstance(value, list):
                (attr.list.f or attr.list.i)[:] = value
            else:
                setattr(attr, {bool: "b", int: "i", bytes: "s"}[type(value)], value)
        return built

    graph_def.__name__ = "_".join(map(str, (name, *values, *values.values())))
    case(code, judged=True)(graph_def)


def refused(build, good, bad):
    """An op with an operand that is a constant, `c`."""
    changed("STR023", lambda tf, x: build(tf, x, tf.constant(good, name="c")), "c", value=bad)


def image(x):
    return x[None, :, :, None]


refused(lambda tf, x, c: tf.gather(x, c), [0, 3], [0, 4])
refused(lambda tf, x, c: tf.gather(x, [0], axis=c), 1, 2)
refused(lambda tf, x, c: tf.gather_nd(x, c), [[1, 2]], [[1, 5]])
refused(lambda tf, x, c: tf.slice(x, c, [2, 2]), [2, 2], [2, 3])
refused(lambda tf, x, c: tf.strided_slice(x, [0], [4], c), [2], [0])
refused(lambda tf, x, c: tf.strided_slice(x, c, [4], shrink_axis_mask=1), [3], [7])
refused(lambda tf, x, c: tf.split(x, c)[0], [1, 3], [2, 3])
refused(lambda tf, x, c: tf.pad(x, c, "REFLECT"), [[3, 0], [0, 0]], [[4, 0], [0, 0]])
refused(lambda tf, x, c: tf.math.top_k(x, c)[0], 4, 5)
refused(lambda tf, x, c: tf.tile(x, c), [0, 1], [-1, 1])
refused(lambda tf, x, c: tf.range(0, 4, c), 3, -3)
refused(lambda tf, x, c: tf.cast(x, tf.int32) // c, 2, 0)
refused(lambda tf, x, c: tf.cumsum(x, c), -2, -3)
refused(lambda tf, x, c: tf.broadcast_to(x, c), [2, 4, 4], [2, 4, 5])
refused(lambda tf, x, c: tf.where(x > 0, x, c), weights(4), weights(3))
refused(lambda tf, x, c: tf.einsum("ij,jk->ik", x, c), weights(4, 2), weights(3, 2))
refused(lambda tf, x, c: tf.image.resize(image(x), c), [1, 2], [0, 2])
refused(lambda tf, x, c: tf.space_to_batch(image(x), c, [[0, 0]]), [2], [3])
refused(
    lambda tf, x, c: tf.nn.conv2d(image(x), c, 1, "VALID"), weights(4, 4, 1, 1), weights(6, 6, 1, 1)
)
refused(
    lambda tf, x, c: tf.nn.conv2d_transpose(image(x), weights(2, 2, 1, 1), c, 2),
    [1, 8, 8, 1],
    [1, 9, 8, 1],
)
changed("STR023", lambda tf, x: tf.nn.space_to_depth(image(x), 2), "SpaceToDepth", block_size=3)
changed(
    "STR030",
    lambda tf, x: tf.nn.max_pool2d(image(x), 2, 1, "SAME"),
    "MaxPool",
    strides=[1, 0, 1, 1],
)
changed(
    "STR030",
    lambda tf, x: tf.nn.avg_pool2d(image(x), 2, 1, "SAME"),
    "AvgPool",
    ksize=[1, 2, 2, 1, 1],
)
changed(
    "STR030", lambda tf, x: tf.image.resize(image(x), [2, 2]), "ResizeBilinear", align_corners=True
)
changed("STR030", lambda tf, x: tf.einsum("ij,jk->ik", x, x), "Einsum", equation=b"ij,jk->il")
changed("STR030", lambda tf, x: tf.as_string(x, scientific=True), "AsString", shortest=True)
changed(
    "STR030",
    lambda tf, x: tf.raw_ops.Bucketize(input=x, boundaries=[1.0, 2.0]),
    "Bucketize",
    boundaries=[2.0, 1.0],
)
for _pattern in (rb"a(?=b)", rb"(a)\1", rb"(a", rb"[a"):
    changed(
        "STR030",
        lambda tf, x: tf.strings.regex_replace(tf.as_string(x), r"(?i:[(\]]|\(?=)\p{L}\Q(\E", ""),
        "StaticRegexReplace",
        pattern=_pattern,
    )


@case("STR010", judged=True)
@edited(plain)
def graph_for_a_newer_reader(tf, graph):
    graph.versions.min_consumer = 100_000


@case("STR011", judged=True)
def two_init_ops(tf, bad, folder):
    path = in_session(lambda tf, bad, x: (-x, {"main_op": tf.no_op()}))(tf, bad, folder)
    with metagraph_of(path) as meta:
        meta.collection_def["saved_model_main_op"].node_list.value.extend(["x"] * bad)
    return path


@case("STR017", judged=True)
@saved
def restore_waits_for_no_assignment(path, meta):
    (body,) = (f for f in meta.graph_def.library.function if "restore" in f.signature.name)
    body.control_ret.clear()
    del body.signature.control_output[:]
    for node in body.node_def:
        node.input[:] = [text for text in node.input if not text.startswith("^Assign")]


@case("STR024", judged=True)
def gradient_as_an_old_release_recorded_it(tf, bad, folder):
    def build(tf, bad, x):
        given = dict.fromkeys(("scale", "reserve_space_1", "reserve_space_2"), weights(1))
        tf.raw_ops.FusedBatchNormGradV2(y_backprop=image(x), x=image(x), **given)
        return -x

    with metagraph_of(path := in_session(build)(tf, bad, folder)) as meta:
        recorded = named(meta.graph_def, "FusedBatchNormGradV2").attr["_output_shapes"]
        recorded.list.shape[4].dim[0].size = int(bad)
    return path


def with_vocabulary(name, good, bad, value=-1, dtype="int64", **options):
    def build(tf, is_bad, folder):
        (folder / "words.txt").write_bytes(good)
        key = 0 if value >= 0 else -2
        source = tf.lookup.TextFileInitializer(
            str(folder / "words.txt"), tf.string, key, tf.as_dtype(dtype), value, **options
        )
        table = tf.lookup.StaticHashTable(source, 0)
        serve = lambda x: {"y": x + tf.cast(table.lookup(tf.constant("a")), x.dtype)}  # noqa: E731
        path = save_module(
            tf, folder / "m", [table], serving_default=(serve, tf.TensorSpec([4, 4], name="x"))
        )
        (path / "assets/words.txt").write_bytes(bad if is_bad else good)
        return path

    build.__name__ = name
    case("STR027", judged=True)(build)


with_vocabulary("word_twice", b"a\nb\nA", b"a\nb\na")
with_vocabulary("word_twice_after_the_last", b"a\nb\na\n", b"a\r\na\nb\n", vocab_size=2)
with_vocabulary("word_with_two_values", b"a\t1\na\t01\n", b"a\t1\na\t2\n", 1)
with_vocabulary("two_signs", b"a\t+1\n", b"a\t+-1\n", 1)
with_vocabulary("empty_line", b"a\r\n \r\n", b"a\r\n\r\nb\r\n")
with_vocabulary("empty_file", b"a", b"")
with_vocabulary("too_few_lines", b"a\nb\n", b"a\n", vocab_size=2)
with_vocabulary("column_missing", b"a,1\n", b"a\t1\n", 1, delimiter=",")
with_vocabulary("header_for_a_number", b"a\t1e-3\n", b"word\tweight\na\t1\n", 1, "float32")


def constant_table(tf, keys):
    return tf.compat.v1.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(keys, [1.0, 2.0]), 0.0
    )


@case("STR027", judged=True)
@in_session
def constant_key_twice(tf, bad, x):
    table = constant_table(tf, ["a", "a" if bad else "b"])
    return x + table.lookup(tf.constant("a")), {"main_op": tf.group(table.initializer)}


@case("STR028", judged=True)
@in_session
def insert_into_a_fixed_table(tf, bad, x):
    make = tf.raw_ops.HashTableV2 if bad else tf.raw_ops.MutableHashTableV2
    table = make(key_dtype=tf.string, value_dtype=tf.float32)
    with tf.control_dependencies(
        [tf.raw_ops.LookupTableInsertV2(table_handle=table, keys="a", values=1.0)]
    ):
        return -x


@case("STR028", judged=True)
@in_session
def lookup_by_another_dtype(tf, bad, x):
    table = constant_table(tf, ["a", "b"])
    found = tf.raw_ops.LookupTableFindV2(
        table_handle=table.resource_handle, keys=[1] if bad else ["a"], default_value=0.0
    )
    return x + found, {"main_op": tf.group(table.initializer)}


@case("STR029")
def path_read_before_it_is_assigned(tf, bad, folder):
    def build(tf, bad, x):
        (folder / "words.txt").write_text("a\nb\n")
        asset = tf.constant(str(folder / "words.txt"))
        kept = tf.compat.v1.Variable(asset, trainable=False, collections=[], use_resource=False)
        with tf.control_dependencies([] if bad else [kept.initializer]):
            source = tf.lookup.TextFileInitializer(kept.read_value(), tf.string, -2, tf.int64, -1)
        table = tf.compat.v1.lookup.StaticHashTable(source, 0)
        init = tf.group(kept.initializer, table.initializer)
        y = x + tf.cast(table.lookup(tf.constant("b")), x.dtype)
        return y, {"assets_collection": [asset], "main_op": init}

    folder.mkdir(exist_ok=True)
    return in_session(build)(tf, bad, folder)


@case("STR029")
@in_session
def table_read_by_another_initialiser(tf, bad, x):
    first = constant_table(tf, ["a", "b"])
    with tf.control_dependencies([] if bad else [first.initializer]):
        values = first.lookup(tf.constant(["a"]))
    kept = tf.compat.v1.Variable(values, trainable=False, collections=[])
    return x + kept, {"main_op": tf.group(first.initializer, kept.initializer)}


@case("SAF002")
def vocabulary_on_the_exporting_machine(tf, bad, folder):
    def build(tf, bad, x):
        source = tf.lookup.TextFileInitializer(
            tf.constant("/job/words.txt"), tf.string, -2, tf.int64, -1
        )
        table = tf.compat.v1.lookup.StaticHashTable(source, 0)
        return x + tf.cast(table.lookup(tf.constant("b")), x.dtype), {
            "main_op": tf.group(table.initializer)
        }

    return (
        in_session(build)(tf, bad, folder)
        if bad
        else path_read_before_it_is_assigned(tf, False, folder)
    )


@case("SAF002")
def asset_path_that_a_request_replaces(tf, bad, folder):
    def build(tf, bad, x):
        (folder / "note.txt").write_text("1")
        asset = tf.constant(str(folder / "note.txt"))
        kept = tf.compat.v1.Variable(asset, trainable=False, collections=[], use_resource=False)
        writes = (
            [tf.compat.v1.assign(kept.initializer.outputs[0], tf.as_string(x[0, 0]))] if bad else []
        )
        with tf.control_dependencies(writes):
            return tf.io.read_file(kept), {
                "assets_collection": [asset],
                "main_op": tf.group(kept.initializer),
            }

    return in_session(build)(tf, bad, folder)


@case("SAF008")
@in_graph
def abort_in_a_branch(tf, bad, x):
    def stop():
        with tf.control_dependencies([tf.raw_ops.Abort() if bad else tf.Assert(x[0, 0] < 9, [x])]):
            return -x

    return tf.cond(x[0, 0] > 5, stop, lambda: x)


@case("STR031", "warning")
@in_graph
def counter_that_runs_away(tf, bad, x):
    return tf.while_loop(lambda i, h: i < 3, lambda i, h: (i - 1 if bad else 1 + i, -h), (0, x))[1]


@case("STR031", "warning")
@in_session
def tf1_counter_that_stands_still(tf, bad, x):
    return tf.while_loop(lambda i, h: i > 0, lambda i, h: (i if bad else i - 1, -h), (3, x))[1]


@case("TGT001", judged=True)
@in_graph
def number_cast_to_text(tf, bad, x):
    return tf.raw_ops.Cast(x=x, DstT=tf.string if bad else tf.complex64)


@case("TGT001", "warning", judged=True)
@in_graph
def truncating_cast_under_xla(tf, bad, x):
    cast = lambda t: tf.raw_ops.Cast(x=t, DstT=tf.int32, Truncate=True)  # noqa: E731
    return function(tf, cast, jit_compile=bad)(x)


@case("TGT001", target="gpu")
@in_graph
def pinned_to_a_gpu_without_a_kernel(tf, bad, x):
    with tf.device("/GPU:0" if bad else ""):
        return tf.as_string(x)


@case("TGT008", runtime="2.16")
def bytecode_newer_than_the_runtime(tf, bad, folder):
    graph = xla_module(tf)
    named(graph, "relu").attr["module"].s = b"ML\xefR\x0dStableHLO_v%s\0" % (
        b"1.0.0" if bad else b"0.17.0"
    )
    return graph


@case("TGT010")
def newest_version_still_copying(tf, bad, folder):
    (folder / "base/9/variables").mkdir(parents=True)
    exported(tf, folder).rename(folder / "base" / ("8" if bad else "10"))
    return folder / "base"


@case("TGT011", judged=True)
@in_graph
def size_from_a_product(tf, bad, x):
    def positions(t):
        return tf.range(tf.cast(tf.reduce_sum(t @ t if bad else t * t), tf.int32))

    return function(tf, positions, jit_compile=True)(x)


@case("TGT011", judged=True)
@in_graph
def size_from_a_loop_counter(tf, bad, x):
    def total(t):
        step = lambda i, h: (i + 1, h + tf.reduce_sum(tf.tile(t, [i if bad else 2, 1])))  # noqa: E731
        return tf.while_loop(lambda i, h: i < 3, step, (0, 0.0))[1]

    return function(tf, total, jit_compile=True)(x)


@case("TGT011", "warning", judged=True)
@in_graph
def compiled_loop_that_grows(tf, bad, x):
    def grown(t):
        step = lambda i, h: (i + 1, tf.concat([h, t], 0) if bad else h + t)  # noqa: E731
        shapes = tf.TensorShape([]), tf.TensorShape([None, 4])
        return tf.while_loop(lambda i, h: i < 3, step, (0, t), shapes)[1]

    return function(tf, grown, jit_compile=True)(x)


def served(tf, folder, body):
    rows = tf.TensorSpec([None, 4], name="x")
    return save_module(tf, folder / "m", [], serving_default=(lambda x: {"y": body(x)}, rows))


@case("SRV014", "warning", judged=True)
def ragged_result(tf, bad, folder):
    def positives(x):
        rows = tf.ragged.boolean_mask(x, x > 0)
        return rows if bad else rows.to_tensor()

    return served(tf, folder, positives)


@case("SRV014", "warning")
def sparse_result(tf, bad, folder):
    return served(tf, folder, lambda x: tf.sparse.from_dense(x) if bad else -x)


@case("SRV015", "warning")
def squeeze_of_every_axis(tf, bad, folder):
    return served(tf, folder, lambda x: tf.sigmoid(tf.squeeze(x[:, :1], None if bad else 1)))


@case("SRV015", "warning")
def squeeze_that_a_reshape_undoes(tf, bad, folder):
    return served(
        tf, folder, lambda x: tf.squeeze(x) if bad else tf.reshape(tf.squeeze(x), [-1, 4])
    )


@case("SRV015", "warning")
def branches_of_two_ranks(tf, bad, folder):
    return served(
        tf, folder, lambda x: tf.cond(tf.shape(x)[0] > 1, lambda: x, lambda: x[0] if bad else x[:1])
    )


@case("SRV009")
@in_graph
def one_batching_queue_for_two_functions(tf, bad, x):
    first = batched(tf, tf.sin, x, shared_name="both", batching_queue="a")
    return first + batched(tf, tf.cos, x, shared_name="both", batching_queue="a" if bad else "b")


@case("SRV013")
@warm_up
def warm_up_that_is_streamed(record):
    (log := PredictionLog()).predict_streamed_log.request.append(record().predict_log.request)
    return [log]


@case("SRV013", "warning")
@warm_up
def warm_up_without_a_request(record):
    return [PredictionLog(), record()]


@case("SRV013")
def warm_up_that_leaves_out_an_input(tf, bad, folder):
    def empty(record):
        (log := record()).predict_log.request.inputs.clear()
        return [log]

    with metagraph_of(path := warm_up(empty)(tf, True, folder)) as meta:
        if not bad:
            default = tf.make_tensor_proto(np.ones((1, 4), "f4"))
            meta.signature_def["serving_default"].defaults["x"].CopyFrom(default)
    return path


@case("TGT001", "warning", target="gpu")
@in_graph
def variable_of_a_function_on_a_gpu(tf, bad, x):
    def is_set():
        handle = tf.raw_ops.VarHandleOp(
            dtype=tf.int32 if bad else tf.int64, shape=[], shared_name="v"
        )
        return tf.raw_ops.VarIsInitializedOp(resource=handle)

    call = function(tf, is_set).get_concrete_function()
    with tf.device("/GPU:0"):
        return call()


def stacked(tf, x, shape=-1):
    items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=shape)
    return tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=-1, element_dtype=x.dtype, num_elements=4
    )


refused(stacked, [-1], [3])
refused(stacked, -1, 4)
changed("STR023", stacked, "TensorListStack", num_elements=5)


@case("STR013")
@saved
def table_without_its_initialiser(path, meta):
    (table,) = (node for node in meta.object_graph_def.nodes if node.HasField("resource"))
    table.children.remove(next(c for c in table.children if c.local_name == "_initialize"))


@case("LDR006", "warning", judged=True)
@saved
def init_op_that_is_a_tensor(path, meta):
    (info,) = meta.signature_def["__saved_model_init_op"].outputs.values()
    info.name = "saver_filename:0"
