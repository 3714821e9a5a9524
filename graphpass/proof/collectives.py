"""Collective ops as the plain joins that they stand for, and the flat form of what they carry."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphpass.devices.hosts import parse_device
from graphpass.ir import Graph, Node, Ref
from graphpass.ir.edit import Builder, Names, identity
from graphpass.ir.tensors import constant_tensor, constant_values, tensor_shape
from graphpass.proof.clusters import JOINS, joined
from graphpass.proof.patterns import Pattern, match, op, operands, reshaped
from graphpass.proof.terms import Terms

# On a collective's stand-in: the nodes that it waits for on the other devices.
MEMBERS_ATTR = "_members"
_OPS = ("CollectiveReduceV2", "CollectiveGatherV2")
_ASSIGNS = "CollectiveAssignGroupV2"
_LARGEST_GROUPS = 2**16


def without_collectives(graph: Graph) -> Graph:
    """A group that is incomplete, or whose members disagree, stays as it is."""
    groups: dict[int, list[tuple[Sequence[int], int, Node]]] = {}
    for node in graph.nodes.values():
        if node.op in _OPS and (found := _membership(graph, node)):
            groups.setdefault(found[0], []).append((*found[1:], node))
    if not groups:
        return graph
    nodes, builder = dict(graph.nodes), Builder(Names(graph.nodes))
    for group in groups.values():
        group.sort(key=lambda member: member[1])
        members = [node for _, _, node in group]
        is_whole = all(list(row) == [index for _, index, _ in group] for row, _, _ in group)
        # A function's runtime sets up only for the collectives that it has as control outputs.
        awaited = graph.control_results.values() if graph.name else graph.nodes
        if is_whole and _agree(members) and all(node.name in awaited for node in members):
            result = _joined(builder.within(members[0].name), members)
            for node in members:
                copy = identity(node.name, [result], [node.attr("T")], controls=node.controls)
                marked = copy.with_attrs(**{MEMBERS_ATTR: [one.name for one in members]})
                nodes[node.name] = replace(marked, device=node.device)
    plain = graph.with_nodes([*nodes.values(), *builder.nodes])
    used = {*plain.exits(), *(name for name, users in plain.consumers.items() if users)}
    return plain.with_nodes(n for n in plain.nodes.values() if n.op != _ASSIGNS or n.name in used)


def _membership(graph: Graph, node: Node) -> tuple[int, Sequence[int], int] | None:
    """The key and the members of a collective's group, and its own index."""
    value, size, key, instance, *tokens = node.inputs
    assigning, counting = graph.nodes[size.node], graph.nodes[instance.node]
    if assigning.op != _ASSIGNS or (size.port, key) != (0, Ref(size.node, 1)):
        return None
    if tokens or counting.op != "Size" or counting.inputs != (value,):
        return None
    given = [graph.nodes[ref.node] for ref in assigning.inputs]
    table, index, base = (constant_values(one, _LARGEST_GROUPS) for one in given)
    if not (table and index and base):
        return None
    shape, *scalars = (tensor_shape(constant_tensor(one)) for one in given)
    # The kernel takes a matrix and two scalars, and refuses to count up to the key 0.
    if len(shape) != 2 or any(scalars) or base[0] <= 0 or table.count(index[0]) != 1:
        return None
    row = table.index(index[0]) // shape[1]
    return base[0] + row, table[row * shape[1] :][: shape[1]], index[0]


def _agree(members: Sequence[Node]) -> bool:
    """A gather's order is that of the devices."""
    devices = [device for node in members if (device := parse_device(node.device))]
    keys = ("T", "merge_op", "final_op", "communication_hint", "timeout_seconds", "is_stateless")
    settings = {(node.op, *map(node.attr, keys)) for node in members}
    is_plain = (
        members[0].attr("final_op", "Id") == "Id" and not 0 < members[0].attr("timeout_seconds") < 1
    )
    return (
        is_plain
        and len(settings) == 1
        and len(devices) == len(members)
        and devices == sorted({*devices})
    )


def _joined(builder: Builder, members: Sequence[Node]) -> Ref:
    values, dtype = [node.inputs[0] for node in members], members[0].attr("T")
    if members[0].op == "CollectiveReduceV2":
        return joined(builder, members[0].attr("merge_op"), values, dtype)
    return builder.add("ConcatV2", *values, builder.constant(0), N=len(values), T=dtype)


def unpacked(terms: Terms, term: int, join: Callable[[int, list[int]], int]) -> int | None:
    """What a tensor is that has travelled flat, with a spare element.

    `join` applies the op of a term to other operands. The tensors that are joined must have one
    shape, which holds where they are then shown to be the same result of each replica.
    """
    flat = op("Slice", "flat", [0], op("Pack", op("Size", "like")))
    if not (found := match(terms, term, op("Reshape", flat, op("Shape", "like")))):
        return None
    packed: Pattern = op("ConcatV2", reshaped("x", -1), "spare", 0)
    sent = []

    def opened(one: int) -> int | None:
        if (parts := match(terms, one, packed)) and terms.shapes.get(parts["spare"]) == (1,):
            sent.append(parts["x"])
            return parts["x"]
        if terms[one].op not in JOINS.values():
            return None
        given = [opened(operand) for operand in operands(terms, one)]
        return join(one, [t for t in given if t]) if all(given) else None

    split, port = terms.split(found["flat"])
    if gathered := match(terms, split, op("Split", 0, "all", num_split=...)):
        *parts, axis = (
            operands(terms, gathered["all"]) if terms[gathered["all"]].op == "ConcatV2" else (0,)
        )
        is_even = (
            len(parts) == terms.nodes[split].attr("num_split") and match(terms, axis, 0) is not None
        )
        every = [opened(part) for part in parts] if is_even else []
        result = every[port] if every and every == sent else None
    else:
        result = opened(found["flat"])
    likes = {*sent, *(operands(terms, one)[0] for one in sent if terms[one].op == "Cast")}
    return result if found["like"] in likes else None
