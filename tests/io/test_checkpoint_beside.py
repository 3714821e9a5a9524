"""A MetaGraph is written as several files, and must never be read with another's weights."""

import itertools
import os
import shutil

import pytest

import graphpass


@pytest.fixture(scope="module")
def saved(tf, tmp_path_factory):
    """MetaGraphs by name, each with other weights."""
    folder, found = tmp_path_factory.mktemp("saved"), {}
    for value, (name, version) in enumerate({"v2": 2, "other": 2, "v1": 1, "bare": 2}.items()):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.Variable(float(value)).initializer)
            saver = tf.compat.v1.train.Saver(write_version=version)
            found[name] = saver.save(session, str(folder / name), write_state=False) + ".meta"
    for path in (*folder.glob("bare.index"), *folder.glob("bare.data-*")):
        path.unlink()
    return {name: graphpass.load(path) for name, path in found.items()}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("new", ["v1", "other"])
def test_nothing_is_left_of_the_checkpoint_that_is_replaced(saved, tmp_path, new):
    output = saved["v2"].save(tmp_path / "used" / "out.meta")
    output.unlink()
    with pytest.raises(graphpass.OutputError, match="already exists"):
        saved[new].save(output)
    saved[new].save(output, force=True)
    assert files_in(output.parent) == files_in(saved[new].save(tmp_path / "new/out.meta").parent)


def test_records_named_like_an_old_checkpoint_are_left_alone(saved, tmp_path):
    (tmp_path / "train-00000-of-00001").write_text("records")
    output = saved["v2"].save(tmp_path / "train.meta", force=True)
    assert (tmp_path / "train-00000-of-00001").read_text() == "records"
    assert ".index" in graphpass.load(output).files.shards


def test_a_graph_without_weights_neither_adopts_nor_removes_a_checkpoint(saved, tmp_path):
    output = saved["v2"].save(tmp_path / "out.meta")
    before = files_in(tmp_path)
    with pytest.raises(graphpass.OutputError, match="would be read with the checkpoint"):
        saved["bare"].save(output, force=True)
    assert files_in(tmp_path) == before


def test_ctrl_c_after_any_move_restores_the_old_files(saved, tmp_path, monkeypatch):
    output = saved["v2"].save(tmp_path / "out.meta")
    before, moves = files_in(tmp_path), 6

    def interrupted(move, counter, at):
        def moved(*paths):
            move(*paths)
            if next(counter) == at:
                raise KeyboardInterrupt

        return moved

    for at in range(moves):
        with monkeypatch.context() as patch:
            counter = itertools.count()
            for name in ("rename", "link"):
                patch.setattr(os, name, interrupted(getattr(os, name), counter, at))
            with pytest.raises(KeyboardInterrupt):
                saved["other"].save(output, force=True)
        assert files_in(tmp_path) == before


def test_data_files_without_their_index_are_refused(saved, tmp_path):
    model = saved["v2"].save(tmp_path / "model.meta")
    shutil.move(tmp_path / "model.index", tmp_path / "elsewhere")
    with pytest.raises(graphpass.ModelError, match=r"model\.index is missing"):
        graphpass.convert(model, verify=False)
