"""Structure: graphs that are not wired as TensorFlow requires."""

import re
from collections.abc import Iterator

from graphpass.analysis.flow import origin
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import EXPORT_AGAIN, rule
from graphpass.ir import ARG, Graph, MetaGraph, Node
from graphpass.ops import Trait, has
from graphpass.ops.calls import bound_inputs
from graphpass.schema import dtypes
from graphpass.schema.families import MERGE_OPS, NEXT_ITERATION_OPS, WHILE_OPS

# tensorflow/core/common_runtime/graph_constructor.cc, IsValidNodeName
_NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*")
_HOLDS_DTYPE = frozenset(
    {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}
    | {"ReadVariableOp", "ResourceGather"}
)


@rule("STR001", "error", EXPORT_AGAIN)
def dangling_input(subject: AuditedGraph) -> Iterator[Hit]:
    """An input, a result or a colocation names a node or an output that does not exist.

    TensorFlow refuses to import the graph. This usually follows from deleting or renaming nodes.
    """
    yield from _faults(subject, "dangling")
    top = subject.meta.graph
    for node in top.nodes.values():
        if "_class" in node.attrs:
            for group in node.attrs["_class"].list.s:
                name = group.decode(errors="replace").removeprefix("loc:@")
                if group.startswith(b"loc:@") and name not in top.nodes:
                    # Only import_graph_def checks this; a C++ session does not.
                    yield at(top, node, f"is colocated with {name}, which does not exist")


@rule("STR002", "error", EXPORT_AGAIN)
def duplicate_name(subject: AuditedGraph) -> Iterator[Hit]:
    """Two nodes of one graph, or two different functions, have the same name.

    TensorFlow refuses to import the graph.
    """
    yield from _faults(subject, "duplicate")
    first: dict[str, object] = {}
    for function in subject.meta.graph_source.library.function:
        name = function.signature.name
        if name in first and first[name] != function:
            yield Hit("two different functions have this name", name)
        first.setdefault(name, function)


@rule("STR003", "error", EXPORT_AGAIN)
def cycle(subject: AuditedGraph) -> Iterator[Hit]:
    """Nodes depend on each other in a cycle that is not a while loop.

    Only an edge from NextIteration to Merge may close a cycle. TensorFlow refuses any other.
    """
    yield from _faults(subject, "cycle")


@rule("STR004", "error", EXPORT_AGAIN)
def missing_function(subject: AuditedGraph) -> Iterator[Hit]:
    """A node runs a function that the model's library does not define.

    The call fails when it is first instantiated. Tools that copy a GraphDef's nodes often leave
    its library behind.
    """
    yield from _faults(subject, "missing-function")


@rule("STR005", "error", EXPORT_AGAIN)
def wrong_arity(subject: AuditedGraph) -> Iterator[Hit]:
    """A node has more or fewer inputs than its op or its function takes.

    TensorFlow refuses to import the graph, or to instantiate the function.
    """
    yield from _faults(subject, "arity")
    for graph, node, function, given in _bindings(subject):
        if subject.meta.callee(node) is None and len(given) != len(function.args):
            message = f"passes {len(given)} inputs to {function.name}, which takes "
            yield at(graph, node, f"{message}{len(function.args)}", subject.gravity(graph.name))


@rule("STR006", "error", EXPORT_AGAIN)
def wrong_dtype(subject: AuditedGraph) -> Iterator[Hit]:
    """A tensor has another dtype than the op, the function or the result that takes it.

    TensorFlow never casts by itself; it refuses the graph, or fails when the function is called.
    """
    for graph in subject.meta.graphs():
        for name, message in _dtype_faults(graph):
            is_unused = not graph.name and name not in subject.served
            repair = "prune" if is_unused and _is_write(graph, name) else ""
            yield Hit(message, graph.name, name, subject.gravity(graph.name), repair=repair)
    # Where all variables and all that use one agree on a dtype, none needs to be followed.
    kinds = {node.kind: node for _, node in subject.nodes_of("VarHandleOp", *_HOLDS_DTYPE)}
    is_mixed = len({str(node.attr("dtype")) for node in kinds.values()}) > 1
    for frame, node in subject.running.runs(_HOLDS_DTYPE.__contains__) if is_mixed else ():
        handle, dtype = origin(frame, node, 0), node.attr("dtype")
        if handle and handle.node.op == "VarHandleOp" and handle.node.attr("dtype") != dtype:
            held = dtypes.name(handle.node.attr("dtype"))
            yield at(frame.graph, node, f"takes a {held} variable for one of {dtypes.name(dtype)}")
    for graph, node, function, given in _bindings(subject):
        takes = [function.nodes[arg].output_dtypes()[0] for arg in function.args]
        pairs = [("passes", "takes", given, takes)]
        if node.op != "BatchFunction" and not (
            node.op in WHILE_OPS and function.name == node.attr("cond")
        ):
            returned = [result.dtype for result in function.results]
            pairs.append(("expects", "returns", list(node.output_dtypes()), returned))
        for ours, theirs, left, right in pairs:
            for a, b in zip(left, right, strict=False):
                if a and b and dtypes.base(a) != dtypes.base(b):
                    message = f"{ours} {dtypes.name(a)} where {function.name} {theirs} "
                    yield at(graph, node, message + dtypes.name(b), subject.gravity(graph.name))


@rule("STR007", "error", "Rename the node, or export the graph before a session has run it.")
def invalid_name(subject: AuditedGraph) -> Iterator[Hit]:
    """A top-level node has a name that TensorFlow refuses to import.

    A name starts with a letter, a digit or a dot. Names with a leading underscore belong to graphs
    that a running session dumped, which can be read but not loaded.
    """
    for name in subject.meta.graph.nodes:
        if not _NODE_NAME.fullmatch(name):
            yield Hit("has a name that TensorFlow does not allow", "", name)


@rule("STR022", "error", EXPORT_AGAIN)
def mixed_frames(subject: AuditedGraph) -> Iterator[Hit]:
    """A node's inputs stand in different TF1 loops.

    A tensor enters a loop only through an Enter, and leaves it only through an Exit. TensorFlow
    refuses any other edge with "has inputs from different frames". It is a warning at a node that
    nothing runs, and at one other than a Merge that waits for a NextIteration: that never starts in
    the first iteration.
    """
    runs = {node for _, node in subject.running.nodes} if subject.frames else ()
    for graph, frames in subject.frames.items():
        for node in graph.nodes.values():
            found = sorted({frames[name] for name in node.predecessors() if name in frames})
            if len(found) > 1:
                first, second = (frame[-1] if frame else "no loop" for frame in found[:2])
                message = f"has inputs from {first} and from {second}"
                yield at(graph, node, message, None if node in runs else "warning")
            awaited = node.controls if node.op in MERGE_OPS else node.predecessors()
            for name in awaited:
                if name in graph.nodes and graph.nodes[name].op in NEXT_ITERATION_OPS:
                    yield at(graph, node, f"waits for {name}, an iteration behind", "warning")


def _is_write(graph: Graph, name: str) -> bool:
    """Freezing leaves the assignments to what were variables."""
    return name in graph.nodes and has(graph.nodes[name].op, Trait.WRITES_VARIABLE)


def _faults(subject: AuditedGraph, kind: str) -> Iterator[Hit]:
    for fault in subject.faults:
        if fault.kind == kind and not _is_template(subject.meta, fault.function):
            yield Hit(fault.cause, fault.function, fault.node, subject.gravity(fault.function))


def _is_template(meta: MetaGraph, name: str) -> bool:
    """Whether a function has attributes, so that each call decides its types and counts."""
    source = meta.functions[name].source if name in meta.functions else None
    return source is not None and bool(source.signature.attr)


def _bindings(subject: AuditedGraph) -> Iterator[tuple[Graph, Node, Graph, list[int]]]:
    """Each node that runs a function, the function, and the dtypes that it passes."""
    meta = subject.meta
    for op, places in subject.by_op.items():
        spec = places[0][1].spec
        for graph, node in places if spec and spec.takes_functions and op != ARG else ():
            bound = bound_inputs(meta, node)
            for name in meta.callees(node) if bound is not None else ():
                if name in meta.functions and not _is_template(meta, name):
                    yield graph, node, meta.functions[name], [*map(graph.dtype, bound or ())]


def _dtype_faults(graph: Graph) -> Iterator[tuple[str, str]]:
    for node in graph.nodes.values():
        wanted = node.input_dtypes() if node.inputs else ()
        if len(wanted) == len(node.inputs) and wanted != tuple(map(graph.dtype, node.inputs)):
            for slot, (ref, dtype) in enumerate(zip(node.inputs, wanted, strict=True)):
                given = graph.dtype(ref)
                if given != dtype and _clash(given, dtype):
                    takes = f"{node.op} takes {dtypes.name(dtype)} at input {slot}"
                    yield node.name, f"{takes}, and is given {dtypes.name(given)}"
    for name, dtype, ref in graph.results:
        if _clash(given := graph.dtype(ref), dtype):
            yield name, f"is a result of {dtypes.name(dtype)}, and is given {dtypes.name(given)}"


def _clash(given: int, wanted: int) -> bool:
    """A reference may stand for a value, but no value for a reference."""
    known = dtypes.base(given) and dtypes.base(wanted)
    return bool(known) and wanted not in (given, dtypes.base(given))
