import errno
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from google.protobuf import text_format

import graphpass
from graphpass.io.serialize import serialized_parts
from graphpass.io.staging import write_whole
from graphpass.io.write import staged
from graphpass.ir.encode import encode_model
from tests.corpus import CORPUS, corpus_path, each_model


def files_of(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def parsed_by_tensorflow(model):
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    proto = {"graphdef": GraphDef, "metagraph": MetaGraphDef, "savedmodel": SavedModel}[
        model.kind
    ]()
    if model.text:
        text_format.Parse(model.files.proto.read_text(), proto)
    else:
        proto.ParseFromString(model.files.proto.read_bytes())
    return proto.SerializeToString(deterministic=True)


@each_model()
def test_every_corpus_model_is_written_back_equal(entry, tmp_path):
    model = graphpass.load(CORPUS / entry["path"])
    back = graphpass.load(model.save(tmp_path / "copy"))
    assert (back.kind, back.text) == (model.kind, model.text)
    assert parsed_by_tensorflow(back) == parsed_by_tensorflow(model)
    assert [p.read_bytes() for p in back.files.shards.values()] == [
        p.read_bytes() for p in model.files.shards.values()
    ]


@each_model(lambda entry: entry["functions"])
def test_encoding_every_node_anew_changes_nothing(entry):
    model = graphpass.load(CORPUS / entry["path"])
    (meta,) = model.metagraphs
    touched = model.with_metagraph(meta, meta.with_graphs(map(replace, meta.graphs())))
    old, new = (m.to_graph_def().SerializeToString(deterministic=True) for m in (model, touched))
    assert new == old


def test_unknown_ops_and_fields_survive_a_conversion(tf, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], "x")
        tf.matmul(x, tf.ones([2, 2]), name="product")
    proto = graph.as_graph_def()
    proto.node.add(name="odd", op="MadeUp", input=["product"])
    unknown = b"\xfa\x3e\x06future"
    for message in (proto, proto.node[0], proto.node[-2]):
        message.MergeFromString(unknown)
    graphpass.convert(proto, output=tmp_path / "out.pb", verify=False)
    content = (tmp_path / "out.pb").read_bytes()
    assert content.count(unknown) == 3
    assert "MadeUp" in {node.op for node in type(proto).FromString(content).node}


def test_every_other_file_is_kept_and_the_fingerprint_is_not(sentiment, tmp_path):
    source = shutil.copytree(sentiment, tmp_path / "source")
    (source / "assets.extra").mkdir()
    (source / "assets.extra" / "tf_serving_warmup_requests").write_bytes(b"warm")
    (source / "blob").write_bytes(b"notes")
    (source / "NOTES").symlink_to("blob")
    (source / "fingerprint.pb").write_bytes(b"stale")
    graphpass.convert(source, output=tmp_path / "a" / "b", verify=False)
    old, new = files_of(source), files_of(tmp_path / "a" / "b")
    assert {str(p) for p in old if old[p] != new.get(p)} == {"saved_model.pb", "fingerprint.pb"}
    assert not (tmp_path / "a" / "b" / "fingerprint.pb").exists()
    assert not (tmp_path / "a" / "b" / "NOTES").is_symlink()


@pytest.mark.parametrize("output", ["models/1", "models/1/tpu", "models/v2", "models", ".", "link"])
def test_the_input_is_never_overwritten(sentiment, tmp_path, output):
    shutil.copytree(sentiment, tmp_path / "models" / "1")
    (tmp_path / "link").symlink_to(tmp_path / "models" / "1")
    before = files_of(tmp_path)
    with pytest.raises(graphpass.OutputError, match="is the input"):
        graphpass.convert(tmp_path / "models", output=tmp_path / output, force=True, verify=False)
    assert files_of(tmp_path) == before


def test_a_folder_that_the_input_links_into_is_never_overwritten(sentiment, tmp_path):
    source = shutil.copytree(sentiment, tmp_path / "source")
    (tmp_path / "store").mkdir()
    (source / "variables").rename(tmp_path / "store" / "variables")
    (source / "variables").symlink_to(tmp_path / "store" / "variables")
    with pytest.raises(graphpass.OutputError, match="is the input"):
        graphpass.load(source).save(tmp_path / "store", force=True)


def test_a_checkpoint_is_never_overwritten_through_its_prefix(tmp_path):
    folder = shutil.copytree(corpus_path("mlnet_cifar_ckpt").parent, tmp_path / "model")
    with pytest.raises(graphpass.OutputError, match="is the input"):
        graphpass.load(folder / "model.ckpt.meta").save(folder / "model.ckpt", force=True)


def test_an_existing_output_needs_force_and_is_replaced_whole(sentiment, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old").write_text("old")
    model = graphpass.load(sentiment)
    with pytest.raises(graphpass.OutputError, match="--force"):
        model.save(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt), staged(model, tmp_path / "out", force=True):
        raise KeyboardInterrupt
    assert [p.name for p in tmp_path.rglob("*")] == ["out", "old"]
    (tmp_path / "out" / "saved_model.pb").touch()
    model.save(tmp_path / "out", force=True)
    assert [p.name for p in tmp_path.iterdir()] == ["out"]
    assert not (tmp_path / "out" / "old").exists()
    assert graphpass.load(tmp_path / "out").kind == "savedmodel"


@each_model(lambda entry: entry["runs_in_tf"])
def test_splicing_large_constants_changes_no_byte(entry, monkeypatch):
    model = replace(graphpass.load(CORPUS / entry["path"]), text=False)
    monkeypatch.setattr("graphpass.io.serialize.LARGE_CONSTANT_BYTES", 200)
    wanted = encode_model(model).SerializeToString(deterministic=True)
    assert b"".join(serialized_parts(model)) == wanted


def test_a_small_file_keeps_its_mode_and_its_link(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    write_whole(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "file").stat().st_mode & 0o777, files_of(tmp_path)) == (
        0o600,
        {Path("file"): b"new", Path("link"): b"new"},
    )


def test_a_file_that_is_mounted_by_itself_is_written_into(tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    (tmp_path / "file").touch()
    monkeypatch.setattr(Path, "replace", busy)
    write_whole(tmp_path / "file", b"new")
    assert files_of(tmp_path) == {Path("file"): b"new"}
