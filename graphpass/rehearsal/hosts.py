"""Which host to simulate for a model, and what no simulated host can do."""

import contextlib
from collections.abc import Iterator

from graphpass.devices.clusters import formed_clusters, partitioned_calls
from graphpass.devices.metadata import ReplicateMetadata
from graphpass.devices.topology import Core, Topology, load_topology, parse_topology
from graphpass.ir import MetaGraph
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.schema.families import is_tpu_op
from graphpass.verification.running.subject import SelectedModel

MAX_CORES = 16
# They feed a program, or run one that was compiled earlier, through libtpu itself.
_NEEDS_LIBTPU = ("Infeed", "Outfeed", "Prelinearize", "Embedding", "Sparse", "Compile", "Execute")


def host_for(meta: MetaGraph) -> Topology:
    """The topology that the model names, or else a v5e host with the cores that it needs."""
    replicas, cores = 1, 1
    for cluster in formed_clusters(meta):
        if cluster.metadata is not None:
            metadata = ReplicateMetadata.from_node(cluster.metadata)
            # One that cannot be read is left for the runtime to refuse.
            with contextlib.suppress(OptionError):
                return parse_topology(metadata.topology)
            cores = max(cores, metadata.num_cores_per_replica)
            if not partitioned_calls(meta, cluster):
                replicas = max(replicas, metadata.num_replicas)
    # Several replicas without a topology must be all the cores that there are.
    count = replicas if replicas > 1 else max(cores, 4)
    if count in (4, 8):
        return load_topology(f"v5e-{count}")
    row = range(min(count, MAX_CORES + 1))
    return Topology((len(row), 1, 1, 1), (tuple(Core(x, 0, 0, 0) for x in row),))


def beyond_simulation(subject: SelectedModel, topology: Topology) -> Iterator[str]:
    """Reasons, known beforehand, why no request to the subject can be rehearsed."""
    if len(topology.hosts) > 1:
        yield f"{topology} has {len(topology.hosts)} hosts, and only one can be simulated"
    if len(topology.cores) > MAX_CORES:
        yield f"a simulated host has at most {MAX_CORES} cores"
    for _, node in subject.nodes():
        is_status = node.op == "TPUCompileSucceededAssert"
        if is_tpu_op(node.op) and not is_status and any(w in node.op for w in _NEEDS_LIBTPU):
            yield f"node {printable(node.name)} is a {printable(node.op)}, which needs a real TPU"
