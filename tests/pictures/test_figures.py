"""What a page says, against the JSON of the command that made it."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import graphpass
from graphpass import edit
from tests.corpus import CORPUS, each_model
from tests.pictures.test_files import page_data, run

COUNT = re.compile(r"(?:^|  |: )[-+~>] ([\d,]+) (?:(weight)s? )?(added|removed|changed|moved)")


def counts_in(lines):
    found = Counter()
    for count, noun, kind in (match for line in lines for match in COUNT.findall(line)):
        found[noun, kind] += int(count.replace(",", ""))
    return found


def box_lines(data, view):
    return [[data["table"][line] for line in box[5]] for box in view["boxes"]]


def assert_each_view_adds_up(before, after, page):
    report = json.loads(run("diff", before, after, "-o", page, "--format", "json").stdout)
    wanted = Counter({("", kind): n for kind, n in report["counts"].items() if kind != "same"})
    for weight in report["weights"]:
        kind = "added" if not weight["before"] else "changed" if weight["after"] else "removed"
        wanted["weight", kind] += 1
    data = page_data(page)
    inside = []
    for view in data["views"]:
        inside.append(counts_in(line for lines in box_lines(data, view) for line in lines[1:]))
        assert inside[-1] + counts_in([view["hidden"]]) == +wanted
    for view in data["views"]:
        for box, lines in zip(view["boxes"], box_lines(data, view), strict=True):
            is_group = box[6] < 0 <= box[7]
            if is_group and "shares changes with another box" not in lines:
                assert counts_in(lines[1:]) == inside[box[7]]
    statuses = Counter(data["table"][node[2]] for node in data["nodes"])
    assert (statuses["added"], statuses["removed"]) == (wanted["", "added"], wanted["", "removed"])
    return data


@pytest.mark.parametrize(
    "options", [{"bfloat16": True}, {"replicas": 4, "target": "cpu"}], ids=["tpu", "replicas"]
)
def test_the_boxes_of_a_conversion_add_up(sentiment, tmp_path, options):
    after = graphpass.convert(sentiment, output=tmp_path / "out", verify=False, **options).output
    data = assert_each_view_adds_up(sentiment, after, tmp_path / "diff.html")
    titles = [lines[0] for lines in box_lines(data, data["views"][0])]
    assert sum(title.startswith("replica ") for title in titles) == options.get("replicas", 0)


@each_model(lambda entry: entry["format"] == "savedmodel")
def test_the_boxes_add_up_for_public_models(entry, tmp_path):
    path = CORPUS / entry["path"]
    try:
        graphpass.convert(path, output=tmp_path / "out", verify=False)
    except graphpass.GraphpassError as refusal:
        pytest.skip(str(refusal))
    assert_each_view_adds_up(path, tmp_path / "out", tmp_path / "diff.html")


def test_each_changed_weight_is_at_its_layer(sentiment, tmp_path):
    def doubled(model):
        changed = {k: 2 * np.asarray(v) for k, v in edit.weights(model).items() if v.ndim > 1}
        return edit.with_weights(model, changed)

    graphpass.transform(sentiment, passes=[doubled], output=tmp_path / "out", verify=False)
    data = assert_each_view_adds_up(sentiment, tmp_path / "out", tmp_path / "diff.html")
    step = data["steps"][-1]
    ops = [data["table"][data["nodes"][number][1]] for number in step["nodes"]]
    assert step["title"] == "4 weights changed"
    assert sorted(ops) == ["Conv2D", "GatherV2", "MatMul", "MatMul"]
