"""What a plan has to say of its JAX modules."""

from collections.abc import Sequence

from graphpass.ir import MetaGraph
from graphpass.messages.wording import printable
from graphpass.ops.stablehlo.call import is_tpu_only
from graphpass.ops.stablehlo.module import CALL_MODULE
from graphpass.planning.placement import Placement


def stranded_module(placements: Sequence[Placement]) -> str | None:
    """Why the result could answer no request: a module that only a TPU runs is in no cluster."""
    for placement in placements:
        placed = {name for subgraph in placement.subgraphs for name in subgraph.nodes}
        for name, reason in placement.host.items():
            if is_tpu_only(placement.site.graph.nodes[name]) and name not in placed:
                detail = f" [{reason.detail}]" if reason.detail else ""
                return printable(
                    f"node {name} was built for the TPU alone, yet stays on the host, as it "
                    f"{reason.code.text}{detail}"
                )
    return None


def holds_module(meta: MetaGraph, placements: Sequence[Placement]) -> bool:
    """Whether a cluster runs one."""
    nodes = [p.site.graph.nodes[n] for p in placements for one in p.subgraphs for n in one.nodes]
    return any(node.op == CALL_MODULE for node in (*nodes, *meta.nodes_under(nodes)))
