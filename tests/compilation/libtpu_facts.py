"""Print what libtpu and XLA say of slices and assignments. It runs apart from TensorFlow."""

import json
import sys
from pathlib import Path

from graphpass.compilation import target_of
from graphpass.devices.topology import load_topology
from graphpass.runtime.child import tpu

request = json.load(sys.stdin)
if "jax" in sys.modules:
    sys.exit("JAX was imported before its environment was set up")
tpu.prepare(request["logs"])


def listed(devices):
    return [[d.id, *d.coords, d.core_on_chip, d.process_index] for d in devices]


def unfused_v4():
    from jax.experimental import topologies

    return listed(topologies.get_topology_desc("v4:2x2x4", "tpu").devices)


def sockets():
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [path.name for path in paths if path.is_socket()]


facts = {
    "slices": {
        name: listed(tpu.devices_of(target_of(load_topology(name), None)))
        for name in request["slices"]
    },
    "unfused_v4": unfused_v4(),
    "protos": [
        tpu.compile_options(ids, "default").device_assignment.serialize().hex()
        for ids in request["assignments"]
    ],
    "sockets": sockets(),
}
json.dump(facts, sys.stdout)
