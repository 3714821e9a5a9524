import json

import pytest
from click.testing import CliRunner

import graphpass
from graphpass.cli import group
from graphpass.devices.assignment import load_assignment
from graphpass.devices.topology import load_topology


def run(*arguments):
    return CliRunner().invoke(group, ["assign", *map(str, arguments)])


def test_the_map_shows_the_ring():
    assert run("--topology", "v5e-8", "--replicas", 6).stdout.splitlines() == [
        "v5e-8: 2x4 chips, 8 devices on 1 host",
        "6 replicas of 1 core, in a ring",
        "",
        "     x=0 x=1",
        "y=0  [0] [1]",
        "y=1  [5] [2]",
        "y=2  [4] [3]",
        "y=3  [.] [.]",
        "",
        "each [chip] shows its replica; . is unused",
    ]


@pytest.mark.parametrize(("name", "start"), [("a.pb", b"\x08\x04"), ("a.pbtxt", b"replica_count")])
def test_the_file_holds_what_the_report_says(tmp_path, name, start):
    flags = ("--topology", "v3-8", "--replicas", 4, "--cores-per-replica", 2)
    report = json.loads(run(*flags, "-o", tmp_path / name, "--format", "json").stdout)
    assert (tmp_path / name).read_bytes().startswith(start)
    written = load_assignment(tmp_path / name, load_topology("v3-8")).describe()
    assert written == {key: report[key] for key in written}
    assert report["device_ids"] == [[0, 1], [2, 3], [6, 7], [4, 5]]


def test_a_misfit_exits_2_and_writes_nothing(tmp_path):
    result = run("--topology", "v5e-4", "--replicas", 5, "-o", tmp_path / "a.pb")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "5 replicas need 5 devices, but v5e-4 has 4" in result.stderr


def test_only_an_assignment_is_replaced_without_force(tmp_path):
    path = tmp_path / "notes"
    path.write_text("keep me")
    with pytest.raises(graphpass.OutputError, match="pass --force"):
        graphpass.assign(topology="v5e-4", replicas=2, output=path)
    graphpass.assign(topology="v5e-4", replicas=2, output=path, force=True)
    graphpass.assign(topology="v5e-4", replicas=4, output=path)
    assert load_assignment(path, load_topology("v5e-4")).replicas == 4


def test_the_topology_is_never_overwritten(tmp_path):
    path = tmp_path / "dump.pb"
    path.write_bytes(load_topology("v5e-4").serialize())
    with pytest.raises(graphpass.OutputError, match="is the topology"):
        graphpass.assign(topology=path, replicas=2, output=path, force=True)
