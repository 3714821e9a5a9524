"""Each format of real data gives the batches that a model takes, or one message."""

import base64
import gzip
import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from graphpass import OptionError
from graphpass.datasets.arrays import write_request
from graphpass.datasets.formats import batches_of
from graphpass.datasets.rows import Example
from graphpass.datasets.wanted import Input, Wanted
from graphpass.io.tensor_data import tensor_attr
from graphpass.io.warmup import predict_record, warmup_bytes
from graphpass.schema import dtypes

TABLE = Wanted("serve", {"age": Input("float32", (None, 1)), "city": Input("string", (None,))}, 2)
ROWS = {"age": [[1.5], [-2.0], [30.0]], "city": ["Köln", "a, b", "Oslo"]}
VECTORS = Wanted("serve", {"x": Input("float32", (None, 2))}, 2)


def read(source, wanted):
    """The real rows of all batches, with text as text."""
    found = {}
    for arrays, places, _ in batches_of(source, wanted):
        assert len(places) <= wanted.rows
        for key, array in arrays.items():
            rows = array[: len(places)].tolist()
            found.setdefault(key, []).extend(r.decode() if type(r) is bytes else r for r in rows)
    return found


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def examples(**columns):
    for values in zip(*columns.values(), strict=True):
        yield (example := Example())
        for key, value in zip(columns, values, strict=True):
            feature = example.features.feature[key]
            if isinstance(value, str):
                feature.bytes_list.value.append(value.encode())
            else:
                feature.float_list.value.extend(value)


PLAIN = 'id,age,city\n1,1.5,Köln\n2,-2,"a, b"\n3,30,Oslo\n'
OBJECTS = [{"age": age, "city": city, "y": 0} for (age,), city in zip(*ROWS.values(), strict=True)]
FILES = {
    "plain.csv": PLAIN,
    "marked.csv": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.csv": PLAIN.encode("utf-16"),
    "windows.csv": PLAIN.encode("cp1252"),
    "packed.csv.gz": gzip.compress(PLAIN.encode()),
    "german.csv": "Report\n\nCity; Age \nKöln;1,5\n;\na, b;-2\nOslo;30",
    "tabs.tsv": "age\tcity\n1.5\tKöln\n-2\ta, b\n3e1\tOslo\n",
    "rows.jsonl": "\n\n".join(map(json.dumps, OBJECTS)),
    "rows.json": json.dumps(OBJECTS, indent=2),
    "instances.json": json.dumps({"signature_name": "serve", "instances": OBJECTS}),
    "inputs.json": json.dumps({"inputs": ROWS}, indent=1),
    "examples": warmup_bytes(list(examples(**ROWS))),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_a_table_gives_the_same_rows(name, tmp_path):
    assert read(saved(tmp_path, name, FILES[name]), TABLE) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "age,town\n1,x\n", "has nothing for city, only age, town"),
        ("a.csv", "age,city\n1,x\n,y\n", "no value for age at line 3"),
        ("a.csv", "age;city\n1,234;x\n", "'1,234' for age in line 2, which is no plain number"),
        ("a.csv", "age,city\n1,x,y\n", "3 cells in line 2"),
        ("a.csv", "age,city,age\n1,x,2\n", "two columns named age"),
        ("a.csv", 'age,city\n1,"x\n2,y\n', "stray quote"),
        ("a.csv", "age,city\n", "holds no rows"),
        ("a.jsonl", '{"age": 1, "city": "x"}\n{"age": 1,\n', "not JSON in line 2"),
        ("a.jsonl", '{"age": [1, 2], "city": "x"}', r"age the shape \[2\] at line 1"),
        ("a.json", '{"signature_name": "other", "instances": [1]}', "calls signature other"),
        ("a.txt", "one\n", "lines of text for one input, and the model takes age, city"),
        ("a.dat", "1 2", "no known format"),
        ("a.tfrecord", FILES["examples"][:-3], "record 3 is cut short"),
    ],
)
def test_an_ambiguous_file_gets_its_cause(name, content, message, tmp_path):
    with pytest.raises(OptionError, match=f"--feed .*{name} .*{message}"):
        read(saved(tmp_path, name, content), TABLE)


@pytest.mark.parametrize(
    "text", ["1,2\n3,4\n", "a,b\n1,2\n3,4\n", 'x,y\n"[1, 2]",0\n3 4,1\n', 'x\n"1,2"\n"3,4"\n']
)
def test_a_vector_is_one_cell_or_all_columns(text, tmp_path):
    assert read(saved(tmp_path, "a.csv", text), VECTORS) == {"x": [[1, 2], [3, 4]]}


@pytest.mark.long
def test_arrays_are_read_in_memory_that_does_not_grow(tmp_path):
    x = np.arange(2**19, dtype=np.float32).reshape(-1, 2)
    np.save(tmp_path / "x.npy", x)
    np.savez_compressed(tmp_path / "x.npz", x=x, labels=np.zeros(len(x), np.int8))
    np.save(tmp_path / "columns.npy", np.asfortranarray(x[:5]))
    assert read(tmp_path / "columns.npy", VECTORS) == {"x": x[:5].tolist()}
    for name in ("x.npy", "x.npz"):
        tracemalloc.start()
        wanted = Wanted("serve", VECTORS.inputs, 256)
        total = sum(
            float(b.arrays["x"].sum(dtype=float)) for b in batches_of(tmp_path / name, wanted)
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert total == x.sum(dtype=float) and peak < x.nbytes / 4


def test_a_fixed_batch_is_filled_up_and_a_flag_goes_with_each():
    wanted = Wanted("", {"x": Input("int32", (2,)), "flag": Input("bool", ())}, 32)
    first, last = batches_of({"x": [1, 2, 3], "flag": False}, wanted)
    assert (first.arrays["x"].tolist(), last.arrays["x"].tolist()) == ([1, 2], [3, 3])
    assert (last.places, last.filled, last.arrays["flag"].tolist()) == (["row 2"], 2, False)


def test_rows_of_other_lengths_are_never_padded(tmp_path):
    wanted = Wanted("", {"ids": Input("int32", (None, None))}, 8)
    path = saved(tmp_path, "a.jsonl", "[1, 2]\n[3, 4]\n[5]\n")
    assert [b.arrays["ids"].tolist() for b in batches_of(path, wanted)] == [[[1, 2], [3, 4]], [[5]]]


def test_a_saved_request_stays_whole_and_keeps_trailing_zero_bytes(tmp_path):
    strings = np.array([b"a\0\0", b"", b"bc"], object)
    with (tmp_path / "a.npz").open("wb") as file:
        write_request(file, {"file": strings})
    (batch,) = batches_of(tmp_path / "a.npz", Wanted("", {"file": Input("string", (None,))}, 1))
    assert batch.arrays["file"].tolist() == strings.tolist()


def test_a_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(OptionError, match="of plain arrays"):
        read(tmp_path / "a.npz", VECTORS)


def test_a_model_that_parses_examples_gets_them_from_records_and_from_columns(tf, tmp_path):
    features = {"age": "float32", "city": "string"}
    wanted = Wanted("", {"examples": Input("string", (None,), features=features)}, 8)
    with tf.io.TFRecordWriter(str(tmp_path / "data.gz"), "GZIP") as writer:
        for example in (expected := list(examples(**ROWS))):
            writer.write(example.SerializeToString())
    for path in (tmp_path / "data.gz", saved(tmp_path, "a.csv", PLAIN)):
        (batch,) = batches_of(path, wanted)
        assert [*map(Example.FromString, batch.arrays["examples"])] == expected


def test_a_warmup_file_gives_the_requests_of_its_signature(tmp_path):
    x = {"x": tensor_attr(np.ones((2, 2)), dtypes.FLOAT32).tensor}
    records = warmup_bytes([predict_record("other", x), predict_record("serve", x)])
    (batch,) = batches_of(saved(tmp_path, "requests", records), VECTORS)
    assert batch.places == ["record 2, row 0", "record 2, row 1"]


def test_lines_of_text_and_base64(tmp_path):
    wanted = Wanted("", {"text": Input("string", (None,))}, 8)
    assert read(saved(tmp_path, "a.txt", "a b\r\n\r\nc"), wanted) == {"text": ["a b", "c"]}
    body = json.dumps({"instances": [{"b64": base64.b64encode(b"a?>").decode()}]})
    assert read(saved(tmp_path, "a.json", body), wanted) == {"text": ["a?>"]}


def test_pictures_come_as_pixels_or_as_files(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (9, 5), (255, 0, 51)).save(tmp_path / "cats" / "a.PNG")
    saved(tmp_path, "._a.png", "not a picture")
    first = Wanted("", {"x": Input("float32", (None, 3, 2, 2))}, 8, pixel_range=(-1, 1))
    (batch,) = batches_of(tmp_path, first)
    assert batch.places == ["cats/a.PNG"] and batch.arrays["x"].shape == (1, 3, 2, 2)
    assert batch.arrays["x"][0, :, 0, 0] == pytest.approx([1, -1, -0.6])
    (batch,) = batches_of(tmp_path, Wanted("", {"x": Input("string", (None,), decodes=True)}, 8))
    assert batch.arrays["x"].tolist() == [(tmp_path / "cats" / "a.PNG").read_bytes()]
