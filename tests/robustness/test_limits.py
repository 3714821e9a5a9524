"""Input past the limits is refused, and mutated input breaks nothing, in capped processes."""

import json
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's"),
]


def run_module(config, *arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def outcomes(pytestconfig, tmp_path_factory):
    done = run_module(pytestconfig, "tests.robustness.oversized", tmp_path_factory.mktemp("large"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("deep", "limit of 200"),
        ("doubling", "limit of 2,000,000 nodes"),
        ("constant", "limit of 16 GiB"),
        ("list", "limit of 1,000,000"),
        ("nested", "limit of 100"),
    ],
)
def test_every_command_refuses_what_is_past_a_limit(outcomes, name, limit):
    for command, (status, message) in outcomes[f"past {name}"].items():
        assert (command, status) == (command, 2)
        assert message.startswith("error: model")
        assert limit in message


@pytest.mark.parametrize("name", ["deep", "constant"])
def test_what_is_just_within_a_limit_works(outcomes, name):
    failed = {
        command: text for command, (status, text) in outcomes[f"within {name}"].items() if status
    }
    assert not failed


def test_mutated_files_and_options_give_no_traceback(pytestconfig):
    done = run_module(pytestconfig, "tools.fuzz.inputs", 120)
    assert done.stdout == "120 cases, 0 failures\n", done.stderr
