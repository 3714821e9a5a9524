"""Refuse, on the host, a request with an index that its cluster would take out of range."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphpass.analysis.checks import assert_in_range
from graphpass.conversion.indexing import dimension, vector
from graphpass.conversion.outline import Call, Caller, CallSite
from graphpass.ir import Ref
from graphpass.ir.edit import Builder, identity
from graphpass.ir.walks import reachable
from graphpass.planning.indices import IndexCheck
from graphpass.schema import dtypes


def call_checked(checks: Sequence[IndexCheck], caller: Caller, at: CallSite) -> Call:
    """What `caller` builds, which waits for the early checks. Its results wait for the others."""
    builder, subgraph = at.builder.within("indices"), at.subgraph
    early = [check for check in checks if check.is_early]
    late = [check for check in checks if not check.is_early]
    known = _on_the_host(builder, at, [ref for check in early for ref in check.tensors])
    passed = _assertions(builder, at, early, known)
    wanted = [ref for check in late for ref in check.tensors]
    known = {ref: at.resolve(ref) for ref in set(subgraph.inputs).intersection(wanted)}
    outputs = tuple(dict.fromkeys([*subgraph.outputs, *(r for r in wanted if r not in known)]))
    call = caller(
        at._replace(subgraph=replace(subgraph, outputs=outputs), controls=[*at.controls, *passed])
    )
    if not late:
        return call._replace(exits=[*call.exits, *passed])
    known |= zip(outputs, call.results, strict=True)
    passed += _assertions(builder, at, late, known)
    done, results = builder.add("NoOp", controls=[call.done, *passed]).node, []
    for ref in subgraph.outputs:
        name, dtype = builder.names.fresh(f"{builder.scope}result"), _dtype(at, ref)
        builder.nodes.append(identity(name, [known[ref]], [dtype], controls=[done]))
        results.append(Ref(name))
    return Call(results, done, call.functions, [*call.exits, *passed])


def _on_the_host(builder: Builder, at: CallSite, wanted: Sequence[Ref]) -> dict[Ref, Ref]:
    """Compute these tensors of the cluster once more, from its inputs."""
    graph, members = at.placement.site.graph, set(at.subgraph.nodes)

    def inside(refs: Sequence[Ref]) -> list[str]:
        return [ref.node for ref in refs if ref.node in members]

    needed = set(reachable(inside(wanted), lambda name: inside(graph.nodes[name].inputs)))
    names = {n: builder.names.fresh(f"{builder.scope}{n}") for n in graph.in_order(needed)}

    def copied(ref: Ref) -> Ref:
        return Ref(names[ref.node], ref.port) if ref.node in names else at.resolve(ref)

    for node in map(graph.nodes.__getitem__, names):
        inputs, waits = tuple(map(copied, node.inputs)), tuple(at.controls)
        copy = node.moved(inputs, waits, name=names[node.name], device="")
        builder.nodes.append(copy.without_attrs("_class"))
    return {ref: copied(ref) for ref in wanted}


def _assertions(
    builder: Builder, at: CallSite, checks: Sequence[IndexCheck], known: Mapping[Ref, Ref]
) -> list[str]:
    assertions = []
    for check in {(c.indices, *c.limits, c.tests): c for c in reversed(checks)}.values():
        limits = (
            one
            if isinstance(one, int)
            else dimension(builder, known[one[0]], _dtype(at, one[0]), one[1])
            for one in check.limits
        )
        indices = known[check.indices], _dtype(at, check.indices)
        assertions.append(
            assert_in_range(builder, check.node, *indices, vector(builder, *limits), check.tests)
        )
    return assertions


def _dtype(at: CallSite, ref: Ref) -> int:
    return dtypes.base(at.placement.site.graph.dtype(ref))
