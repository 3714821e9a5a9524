"""Cases that need a SavedModel: each edits a copy of one small export."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

from tests.auditing.cases import case, function, named
from tests.io.test_byte_order import as_big_endian
from tests.stock import weights

_EXPORTS = tempfile.TemporaryDirectory()


@functools.cache
def _export(tf):
    """A variable, and a table that is filled from an asset."""
    folder = Path(_EXPORTS.name)
    (folder / "words.txt").write_text("a\nb\n")
    module = tf.Module()
    module.w = tf.Variable(weights(4, 4), name="w")
    words = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(words, -1)

    def serve(x):
        return {"y": x @ module.w + tf.cast(module.table.lookup(tf.constant("b")), tf.float32)}

    concrete = function(tf, serve).get_concrete_function(tf.TensorSpec([None, 4], name="x"))
    tf.saved_model.save(module, str(folder / "model"), concrete)
    return folder / "model"


def exported(tf, folder):
    return shutil.copytree(_export(tf), folder / "model")


@contextlib.contextmanager
def metagraph_of(path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    proto = SavedModel.FromString((path / "saved_model.pb").read_bytes())
    yield proto.meta_graphs[0]
    (path / "saved_model.pb").write_bytes(proto.SerializeToString())


def saved(edit):
    @functools.wraps(edit)
    def build(tf, bad, folder):
        path = exported(tf, folder)
        if bad:
            with metagraph_of(path) as meta:
                edit(path, meta)
        return path

    return build


@case("STR011", judged=True)
@saved
def output_that_does_not_exist(path, meta):
    meta.signature_def["serving_default"].outputs["y"].name = "gone:0"


@case("STR012", judged=True)
@saved
def input_left_out(path, meta):
    other = meta.graph_def.node.add()
    other.CopyFrom(named(meta.graph_def, "serving_default_x"))
    other.name = "other"
    meta.signature_def["serving_default"].inputs["x"].name = "other:0"


@case("STR013", judged=True)
@saved
def object_graph_names_another_function(path, meta):
    bare = next(n for n in meta.object_graph_def.nodes if n.HasField("bare_concrete_function"))
    bare.bare_concrete_function.concrete_function_name = "renamed"


@case("STR014", judged=True)
@saved
def shard_missing(path, meta):
    next(path.glob("variables/*.data-*")).unlink()


@case("STR014", judged=True)
@saved
def shard_cut_short(path, meta):
    next(path.glob("variables/*.data-*")).write_bytes(b"short")


@case("STR014", judged=True)
@saved
def index_is_a_pointer(path, meta):
    (path / "variables/variables.index").write_text("version 1 of a large-file pointer")


@case("STR015", judged=True)
def checkpoint_of_another_model(tf, bad, folder):
    path = exported(tf, folder)
    tf.train.Checkpoint(**{"v" if bad else "w": tf.Variable(weights(4, 4))}).write(f"{folder}/new")
    if bad:
        for file in folder.glob("new.*"):
            file.replace(path / "variables" / file.name.replace("new", "variables"))
    return path


@case("STR016", judged=True)
@saved
def asset_missing(path, meta):
    (path / "assets/words.txt").unlink()


@case("STR017", judged=True)
def keras_model_inside_a_module(tf, bad, folder):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    module = tf.Module()
    module.model = model
    module.kept = [] if bad else [variable.value for variable in model.variables]
    serve = function(tf, lambda x: {"y": model(x)})
    concrete = serve.get_concrete_function(tf.TensorSpec([None, 4], name="x"))
    tf.saved_model.save(module, str(folder / "model"), concrete)
    return folder / "model"


@case("STR018", judged=True)
@saved
def init_op_dropped(path, meta):
    del meta.signature_def["__saved_model_init_op"]
    meta.collection_def.pop("saved_model_main_op", None)


@case("STR018", judged=True)
def anonymous_table(tf, bad, folder):
    module, pairs = tf.Module(), tf.lookup.KeyValueTensorInitializer([1], [2.0])
    module.table = tf.lookup.StaticHashTable(pairs, 0.0, experimental_is_anonymous=bad)
    serve = function(tf, lambda x: {"y": x + module.table.lookup(tf.constant(1))})
    concrete = serve.get_concrete_function(tf.TensorSpec([None, 4], name="x"))
    tf.saved_model.save(module, str(folder / "model"), concrete)
    return folder / "model"


@case("STR017", judged=True)
def reference_variable_in_a_function(tf, bad, folder):
    def body(x):
        if not bad:
            return {"y": x + 1}
        return {"y": x + tf.raw_ops.VariableV2(shape=[4], dtype=tf.float32, shared_name="w")}

    concrete = function(tf, body).get_concrete_function(tf.TensorSpec([None, 4], name="x"))
    tf.saved_model.save(tf.Module(), str(folder / "model"), concrete)
    return folder / "model"


@case("SAF007")
@saved
def asset_path_climbs_out(path, meta):
    meta.asset_file_def[0].filename = "../../words.txt"


@case("SAF007")
def asset_is_a_link(tf, bad, folder):
    path = exported(tf, folder)
    moved = (path / "assets/words.txt").rename((folder if bad else path) / "moved.txt")
    (path / "assets/words.txt").symlink_to(moved)
    return path


@case("TGT005", judged=True, target="cpu")
@saved
def tagged_for_training(path, meta):
    meta.meta_info_def.tags[:] = ["train"]


@case("RUN001", runtime="2.8")
def current_export_on_an_old_runtime(tf, bad, folder):
    path = exported(tf, folder)
    with metagraph_of(path) as meta:
        if not bad:
            for body in meta.graph_def.library.function:
                for node in body.node_def:
                    if node.op == "DisableCopyOnRead":
                        node.op = "NoOp"
                        del node.input[:]
    return path


@case("SRV006", "warning")
def frozen_near_the_limit(tf, bad, folder):
    """Only the file's size counts, so a sparse file stands in once the model is read."""
    import graphpass

    path = exported(tf, folder)
    model = graphpass.load(path)
    with (path / "saved_model.pb").open("r+b") as file:
        file.truncate(int(2**31 * (0.8 if bad else 0.7)))
    return model


@case("SRV007", "warning")
@saved
def saved_without_signatures(path, meta):
    del meta.signature_def["serving_default"]


@case("STR019", judged=True)
def call_on_a_tensor_that_is_fed_and_computed(tf, bad, folder):
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        x, w = tf.exp(v1.placeholder(tf.float32, [4, 4])), tf.Variable(weights(4, 4))
        shielded = x if bad else tf.identity(x)
        if not bad:
            shielded.op._set_attr("_grappler_do_not_remove", v1.AttrValue(b=True))
        y = function(tf, lambda t: t @ w)(shielded)
        session.run(w.initializer)
        v1.saved_model.simple_save(session, str(folder / "model"), {"x": x}, {"y": y})
    return folder / "model"


@case("STR020", "note")
def checkpoint_from_a_big_endian_machine(tf, bad, folder):
    path = exported(tf, folder)
    return as_big_endian(path) if bad else path


@case("STR026")
@saved
def input_doubled_at_the_top_level(path, meta):
    fed = "serving_default_x"
    call = next(node for node in meta.graph_def.node if fed in node.input)
    call.input[0] = "doubled"
    meta.graph_def.node.add(name="doubled", op="AddV2", input=[fed, fed]).attr["T"].type = 1


@case("STR012", judged=True)
@saved
def placeholder_inside_a_function(path, meta):
    library = meta.graph_def.library.function
    function = next(f for f in library if any(node.op == "MatMul" for node in f.node_def))
    function.node_def.add(name="unfed", op="Placeholder").attr["dtype"].type = 1
    next(node for node in function.node_def if node.op == "MatMul").input[0] = "unfed:output:0"
