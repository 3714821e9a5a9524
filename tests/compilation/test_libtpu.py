"""Our slices and assignments against libtpu's and XLA's own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from graphpass.devices.assignment import assign_devices
from graphpass.devices.slices import GENERATIONS, slice_names
from graphpass.devices.topology import load_topology
from tests.compilation.needs import needs_compiler

pytestmark = needs_compiler

SLICES = [name for generation in GENERATIONS.values() for name in slice_names(generation)]
DEMANDS = [("v5e-1", 1, 1), ("v5e-8", 6, 1), ("v3-32", 8, 4), ("v4-32", 4, 2), ("v6e-256", 128, 2)]
ASSIGNMENTS = [assign_devices(load_topology(name), *counts) for name, *counts in DEMANDS]


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    request = {
        "logs": str(tmp_path_factory.mktemp("logs")),
        "slices": SLICES,
        "assignments": [assignment.device_ids for assignment in ASSIGNMENTS],
    }
    done = subprocess.run(
        [sys.executable, "-m", "tests.compilation.libtpu_facts"],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", SLICES)
def test_a_preset_has_libtpus_ids_coordinates_hosts_and_order(facts, name):
    topology = load_topology(name)
    ours = [[topology.device_id(core), *core, topology.host_of(core)] for core in topology.cores]
    assert ours == facts["slices"][name]


def test_v4_agrees_by_chip_where_libtpu_lists_both_cores(facts):
    topology = load_topology("v4-32")
    ours = [[topology.device_id(core), *core[:3]] for core in topology.cores]
    assert ours == [
        [id_ // 2, x, y, z] for id_, x, y, z, core, _ in facts["unfused_v4"] if not core
    ]


def test_assignments_serialize_as_xla_does(facts):
    assert [assignment.serialize().hex() for assignment in ASSIGNMENTS] == facts["protos"]


def test_the_compiler_holds_no_socket(facts):
    assert facts["sockets"] == []
