"""Cases of models that load in Python, or look sound, and fail in a server.

Those that are `served` are judged by `audit --run`: the trigger fails, and the near miss answers.
"""

import functools

import numpy as np

from graphpass.io.read import WARMUP_FILE
from graphpass.io.warmup import PredictionLog, predict_record, warmup_bytes
from tests.auditing.cases import case, edited, function, in_graph, named, plain
from tests.auditing.saved_cases import exported, saved
from tests.stock import save_module, v1_graph, weights

SERVED = []


def served(build):
    SERVED.append(build)
    return build


def in_session(build):
    """A TF1 SavedModel. `build` gives `y`, or that and the keywords of its export."""

    @functools.wraps(build)
    def saved_model(tf, bad, folder):
        v1 = tf.compat.v1
        with v1_graph(tf), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 4], "x")
            built = build(tf, bad, x)
            y, keywords = built if isinstance(built, tuple) else (built, {})
            session.run(v1.global_variables_initializer())
            builder = v1.saved_model.Builder(str(folder / "model"))
            signature = {
                "serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})
            }
            builder.add_meta_graph_and_variables(session, ["serve"], signature, **keywords)
            builder.save()
        return folder / "model"

    return saved_model


def iterator_over(tf, rows):
    return tf.compat.v1.data.make_initializable_iterator(
        tf.data.Dataset.from_tensors(rows).repeat()
    )


@case("STR012")
@served
@in_session
def init_op_needs_a_feed(tf, bad, x):
    iterator = iterator_over(tf, x if bad else weights(1, 4))
    return x + iterator.get_next(), {"main_op": tf.group(iterator.initializer)}


@case("STR021")
@served
@in_session
def iterator_not_initialised(tf, bad, x):
    iterator = iterator_over(tf, x)
    with tf.control_dependencies([] if bad else [iterator.initializer]):
        return tf.identity(iterator.get_next())


@case("STR021")
@served
@in_session
def queue_that_only_a_runner_fills(tf, bad, x):
    queue = tf.queue.FIFOQueue(2, tf.float32)
    filling = queue.enqueue(x)
    with tf.control_dependencies([] if bad else [filling]):
        return queue.dequeue()


@case("STR021", "warning")
@in_session
def queue_that_only_loading_fills(tf, bad, x):
    queue = tf.queue.FIFOQueue(2, tf.float32)
    with tf.control_dependencies([] if bad else [queue.enqueue(x)]):
        y = queue.dequeue()
    return y, {"main_op": tf.group(queue.enqueue(1.0))}


@case("STR021")
@in_session
def staging_area_that_nothing_fills(tf, bad, x):
    staged = tf.raw_ops.Stage(values=[x], shared_name="other" if bad else "area")
    with tf.control_dependencies([staged]):
        return tf.raw_ops.Unstage(dtypes=[tf.float32], shared_name="area")[0]


@case("STR021")
@served
@in_session
def init_op_reads_a_variable_without_a_value(tf, bad, x):
    v1 = tf.compat.v1
    source = v1.Variable(1.0, collections=[] if bad else None)
    copy = v1.Variable(0.0, collections=[])
    return x * copy, {"main_op": tf.group(copy.assign(source.read_value()))}


@case("STR021")
@served
@in_session
def init_op_reads_a_reference_variable_without_a_value(tf, bad, x):
    v1 = tf.compat.v1
    source = v1.Variable(1.0, collections=[] if bad else None, use_resource=False)
    copy = v1.Variable(0.0, collections=[], use_resource=False)
    return x * copy, {"main_op": tf.group(copy.assign(source * 2))}


@case("STR021")
@served
@in_session
def iterator_behind_a_string_handle(tf, bad, x):
    iterator = iterator_over(tf, x)
    with tf.control_dependencies([] if bad else [iterator.initializer]):
        named = tf.compat.v1.data.Iterator.from_string_handle(iterator.string_handle(), tf.float32)
        return tf.identity(named.get_next())


@case("STR018", "warning")
@served
@in_session
def table_that_only_the_collection_initialises(tf, bad, x):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2.0]), 0.0)
    main_op = None if bad else tf.compat.v1.tables_initializer()
    return x + table.lookup(tf.constant(1)), {"main_op": main_op}


@case("STR018", "warning")
@served
@in_session
def table_whose_own_initialiser_is_the_init_op(tf, bad, x):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2.0]), 0.0)
    (initializer,) = tf.compat.v1.get_collection("table_initializer")
    return x + table.lookup(tf.constant(1)), {"main_op": None if bad else initializer}


@case("STR018", "warning")
@served
@in_session
def table_that_a_dataset_looks_up(tf, bad, x):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2.0]), 0.0)
    rows = tf.data.Dataset.from_tensors(x).map(lambda row: table.lookup(tf.cast(row, tf.int32)))
    return rows.get_single_element(), {
        "main_op": None if bad else tf.compat.v1.tables_initializer()
    }


@case("STR021", "warning")
@served
@in_session
def one_shot_iterator(tf, bad, x):
    rows = tf.compat.v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(1.0))
    return x * (rows.get_next() if bad else 2.0)


@case("STR017", "warning")
@in_session
def variable_that_a_request_tests_first(tf, bad, x):
    v1 = tf.compat.v1
    scale = v1.Variable(1.0, collections=[] if bad else None)
    return x * v1.cond(v1.is_variable_initialized(scale), scale.read_value, lambda: 2.0)


@case("STR011")
@served
@in_session
def fed_and_fetched(tf, bad, x):
    return x if bad else tf.identity(x)


def loop(tf, x):
    """A tensor of a TF1 loop's body, and the loop's result."""
    inside = []

    def body(i, h):
        inside.append(tf.multiply(h, 2.0, "doubled"))
        return i + 1, inside[0]

    result = tf.compat.v1.while_loop(lambda i, h: i < 2, body, (0, x))[1]
    return inside[0], result


@case("STR011")
@served
@in_session
def output_inside_a_loop(tf, bad, x):
    return loop(tf, x)[not bad]


@case("STR011", "warning")
@in_session
def output_of_one_branch(tf, bad, x):
    sides = tf.raw_ops.Switch(data=x, pred=tf.reduce_sum(x) > 0)
    return tf.identity(sides[0]) if bad else tf.raw_ops.Merge(inputs=list(sides))[0]


@case("STR022", judged=True)
def edge_out_of_a_loop(tf, bad, folder):
    with v1_graph(tf) as graph:
        tf.identity(loop(tf, tf.compat.v1.placeholder(tf.float32, [4, 4], "x"))[1], "y")
    graph_def = graph.as_graph_def()
    named(graph_def, "y").input.append("^while/doubled" if bad else "^x")
    return graph_def


@case("STR022", "warning")
def edge_from_the_next_iteration(tf, bad, folder):
    graph_def = edge_out_of_a_loop(tf, False, folder)
    awaited = "^while/NextIteration" if bad else "^while/Identity"
    named(graph_def, "while/NextIteration_1").input.append(awaited)
    return graph_def


def reshaped(graph, name, *sizes):
    shape = named(graph, name).attr["value"].tensor.tensor_shape
    for dim, size in zip(shape.dim, sizes, strict=True):
        dim.size = size


@case("STR023", judged=True)
@edited(plain)
def weight_of_another_shape(tf, graph):
    reshaped(graph, "w", 2, 8)


@case("STR023", judged=True)
def sizes_that_clash_inside_a_function(tf, bad, folder):
    @in_graph
    def build(tf, _, x):
        rows = tf.compat.v1.placeholder_with_default(x, None)
        return function(tf, lambda t: tf.reshape(t, [2, 8]))(rows)

    graph = build(tf, bad)
    default = named(graph, "PlaceholderWithDefault")
    default.op = "Identity"
    default.attr["T"].type = default.attr.pop("dtype").type
    del default.attr["shape"]
    size = named(graph, "Reshape/shape").attr["value"].tensor
    size.tensor_content = np.array([3 if bad else 2, 8], "<i4").tobytes()
    return graph


@case("STR024", judged=True)
@saved
def recorded_shape_outdated(path, meta):
    named(meta.graph_def, "serving_default_x").attr["_output_shapes"].list.shape[0].dim[1].size = 5


@case("STR025")
@served
@in_session
def two_variables_of_one_name(tf, bad, x):
    handles = [
        tf.raw_ops.VarHandleOp(dtype=dtype, shape=[], shared_name="v" if bad else dtype.name)
        for dtype in (tf.float32, tf.int32)
    ]
    writes = [
        tf.raw_ops.AssignVariableOp(resource=h, value=v)
        for h, v in zip(handles, (1.0, 1), strict=True)
    ]
    return x * 2, {"main_op": tf.group(writes)}


@case("STR006", judged=True)
@saved
def variable_of_another_dtype(path, meta):
    named(meta.graph_def, "w").attr["dtype"].type = 2


@case("STR015", judged=True)
@saved
def malformed_slice(path, meta):
    named(meta.graph_def, "RestoreV2/shape_and_slices").attr["value"].tensor.string_val[0] = b"x"


def xla_module(tf, **attrs):
    graph = plain(tf, False)
    node = named(graph, "relu")
    node.op = "XlaCallModule"
    node.ClearField("attr")
    node.attr["version"].i = attrs.pop("version", 9)
    node.attr["module"].s = b""
    node.attr["Sout"].list.shape.add(unknown_rank=True)
    for key in ("Tin", "Tout"):
        node.attr[key].list.type.append(tf.float32.as_datatype_enum)
    for key, words in attrs.items():
        node.attr[key].list.s.extend(word.encode() for word in words)
    return graph


@case("TGT008", target="gpu")
def module_for_the_cpu_on_a_gpu(tf, bad, folder):
    return xla_module(tf, platforms=["CPU"] if bad else ["CPU", "CUDA"])


@case("TGT008")
def module_for_the_tpu_on_a_cpu(tf, bad, folder):
    return xla_module(tf, platforms=["TPU"], disabled_checks=[] if bad else ["platform"])


@case("TGT008", runtime="2.15")
def module_newer_than_the_runtime(tf, bad, folder):
    return xla_module(tf, version=9 if bad else 8)


def grouped(tf, x):
    return tf.nn.conv2d(tf.reshape(x, [-1, 1, 1, 4]), weights(1, 1, 2, 8), 1, "SAME")


@case("TGT002", "warning")
@in_session
def grouped_convolution_with_a_batch_norm(tf, bad, x):
    stats = (weights(8), weights(8), weights(8), np.ones(8, "f4")) if bad else (weights(8),) * 2
    return tf.compat.v1.nn.fused_batch_norm(grouped(tf, x), *stats, is_training=not bad)[0] * 2


@case("TGT002", "warning")
@in_session
def grouped_convolution_whose_bias_is_in_a_call(tf, bad, x):
    h = grouped(tf, x)
    y = function(tf, lambda t: tf.nn.bias_add(tf.squeeze(t, [1]), weights(8)))(h)
    return y if bad else y + tf.reduce_sum(h)


@case("SRV011", "warning")
@in_session
def open_batch_joined_to_one_row(tf, bad, x):
    return tf.concat([x, tf.zeros([1 if bad else tf.shape(x)[0], 4])], 1)


@case("SRV011", "warning")
def open_batch_reshaped_to_one(tf, bad, folder):
    serve = lambda x: {"y": tf.reshape(x, [1 if bad else -1, 2, 2])}  # noqa: E731
    return save_module(tf, folder / "m", [], f=(serve, tf.TensorSpec([None, 4], name="x")))


@case("SRV012", "warning")
@served
@in_session
def range_too_narrow_to_divide(tf, bad, x):
    zeros = tf.constant(np.zeros(4, "u1"), tf.quint8)
    return x + tf.quantization.dequantize(zeros, 1.1754944e-38 if bad else 1.0, 0.0, "MIN_FIRST")


@case("SRV012", "warning")
@served
def weights_that_diverged(tf, bad, folder):
    w, unread = (tf.Variable(weights(4, 4) * factor) for factor in (np.nan if bad else 1, np.nan))
    serve = lambda x: {"y": tf.tanh(x @ w) + tf.cast(tf.size(unread + 1), tf.float32)}  # noqa: E731
    return save_module(tf, folder / "m", [w, unread], f=(serve, tf.TensorSpec([None, 4], name="x")))


@case("SRV012", "warning")
@in_graph
def nan_that_is_only_a_filler(tf, bad, x):
    return x * np.nan if bad else tf.where(x > 100, np.nan, x)


@case("SRV004", "note")
def many_small_unused_weights(tf, bad, folder):
    unused = [tf.Variable(weights(50, 50)) for _ in range(7 if bad else 6)]
    serve = lambda x: {"y": x * 2}  # noqa: E731
    return save_module(tf, folder / "m", unused, f=(serve, tf.TensorSpec([None, 4], name="x")))


def warm_up(write):
    """`write` gives the bad file's content from a function that makes a record."""

    @functools.wraps(write)
    def build(tf, bad, folder):
        def record(signature="", key="x", array=weights(2, 4)):  # noqa: B008
            tensor = PredictionLog().predict_log.request.inputs[""]
            tensor.ParseFromString(tf.make_tensor_proto(array).SerializeToString())
            return predict_record(signature, {key: tensor})

        file = (path := exported(tf, folder)) / WARMUP_FILE
        file.parent.mkdir()
        content = write(record) if bad else [record()] * 1000
        file.write_bytes(content if isinstance(content, bytes) else warmup_bytes(content))
        return path

    return build


@case("SRV013")
@warm_up
def warm_up_in_json(record):
    return b'{"instances": [[1, 2, 3, 4]]}\n'


@case("SRV013")
@warm_up
def warm_up_too_long(record):
    return [record()] * 1001


@case("SRV013")
@warm_up
def warm_up_for_another_signature(record):
    return [record(), record("other")]


@case("SRV013")
@warm_up
def warm_up_with_another_key(record):
    return [record(key="input")]


@case("SRV013")
@warm_up
def warm_up_in_another_dtype(record):
    return [record(array=np.ones((2, 4)))]


@case("SRV013")
@warm_up
def warm_up_that_asks_for_an_output_twice(record):
    (log := record()).predict_log.request.output_filter.extend(["y", "y"])
    return [log]


@case("SRV013", "warning")
@warm_up
def warm_up_in_another_shape(record):
    return [record(array=weights(2, 5))]


@case("EXE001", run=True)
def damaged_weight(tf, bad, folder):
    shard = next((path := exported(tf, folder)).glob("variables/*.data-*"))
    shard.write_bytes(b"\1" * bad + shard.read_bytes()[bad:])
    return path


@case("EXE002", run=True)
@in_graph
def index_out_of_range(tf, bad, x):
    return tf.gather(x, tf.size(x) if bad else 0 * tf.size(x))


@case("TGT009")
@in_session
def maximum_taken_for_a_leaky_relu(tf, bad, x):
    return tf.sin(tf.maximum(x, x * (2.0 if bad else 0.2)))
