"""Pass values where the handles of frozen variables went, through calls, branches and loops."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from graphpass import edit
from graphpass.edit.attributes import retyped, with_op
from graphpass.edit.context import PassContext, location
from graphpass.edit.editor import edited_graph
from graphpass.edit.views import GraphView, frame_anchors
from graphpass.ir import Graph, Node, Ref, make_node
from graphpass.ir.edit import Names, with_functions_renamed
from graphpass.ir.limits import MAX_CALL_DEPTH
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import printable
from graphpass.ops import Trait, has
from graphpass.schema import dtypes
from graphpass.schema.families import BRANCH_OPS, CALL_OPS, ENTER_OPS, WHILE_OPS

_GATES = ENTER_OPS | {"Switch", "RefSwitch"}


class Frozen(NamedTuple):
    """The variable that a tensor is now the value of."""

    name: str
    dtype: int
    shape: tuple[int, ...]


class HandleRemover:
    """Rewrites graphs whose given tensors hold values. `functions` collects the copies it makes."""

    def __init__(self, context: PassContext) -> None:
        self.context, self.meta = context, context.meta
        self.functions: dict[str, Graph] = {}
        self._names = Names(self.meta.functions)
        self._made: dict[object, tuple[str, dict[int, Frozen]]] = {}

    def run(self, graph: Graph, frozen: dict[Ref, Frozen], depth: int = 0) -> Graph:
        """`frozen` gains each tensor that now carries a value. `graph` has the old types."""
        view = GraphView(self.context, graph)
        editor = edit.Editor(view)
        for node in map(graph.nodes.__getitem__, graph.order):
            takes = node.input_dtypes() or (dtypes.RESOURCE,) * len(node.inputs)
            given = {
                slot: frozen[ref]
                for slot, (ref, dtype) in enumerate(zip(node.inputs, takes, strict=True))
                if ref in frozen and dtypes.is_handle(dtype)
            }
            if not given:
                continue
            old = view.node(node.name)
            if read := _read(editor, old, next(iter(given.values()))):
                editor.replace(old, read)
            else:
                new, passed = self._by_value(graph, node, given, depth)
                editor.replace(old, view.copy_of(new))
                frozen |= {Ref(node.name, port): item for port, item in passed.items()}
        return edited_graph(editor, keep_unused=True)

    def _by_value(
        self, graph: Graph, node: Node, given: Mapping[int, Frozen], depth: int
    ) -> tuple[Node, Mapping[int, Frozen]]:
        first = next(iter(given.values()))
        if node.op == "IdentityN":
            return retyped(node, T=_with(node.attr("T"), given)), given
        if has(node.op, Trait.COPY) or node.op in _GATES:
            op = node.op.removeprefix("Ref")
            new = replace(retyped(node, T=first.dtype), op=op, spec=make_node("", op).spec)
            return new, dict.fromkeys(range(len(node.output_dtypes())), first)
        if passing := self._passing(node, given, depth):
            return passing
        where, name = location(graph, node), printable(first.name)
        if has(node.op, Trait.WRITES_VARIABLE):
            raise NotApplicableError(
                f"{where} writes the variable {name} while the model serves or starts, so it "
                "cannot be a constant; if only some signatures write, keep the others with "
                "`-p prune --signature NAME` first; if only training does, put "
                "`-p 'bind(FLAG=false)' -p fold-constants` first"
            )
        step = "freeze the model before converting it" if "TPU" in node.op else "leave it unfrozen"
        raise NotApplicableError(f"{where} needs {name} to be a variable; {step}")

    def _passing(
        self, node: Node, given: Mapping[int, Frozen], depth: int
    ) -> tuple[Node, Mapping[int, Frozen]] | None:
        """A node that hands its inputs to functions, running copies that take values."""
        meta, skipped = self.meta, int(node.op in BRANCH_OPS)
        callees = list(dict.fromkeys(meta.callees(node)))
        is_known = node.op in (*CALL_OPS, *BRANCH_OPS, *WHILE_OPS, "BatchFunction", *callees)
        if not is_known or depth > MAX_CALL_DEPTH // 2 or not meta.functions.keys() >= {*callees}:
            return None
        bound = {slot - skipped: item for slot, item in given.items()}
        copies = {name: self._copy(name, bound, depth) for name in callees}
        returned = [copies[name][1] for name in callees]
        new = with_functions_renamed(node, {name: copy[0] for name, copy in copies.items()})
        if node.op in WHILE_OPS:
            if copies[node.attr("body")][1] != bound:
                return None
            shapes = list(node.attr("output_shapes"))
            shapes = [bound[i].shape if i in bound else shape for i, shape in enumerate(shapes)]
            return retyped(new, T=_with(node.attr("T"), bound), output_shapes=shapes), bound
        if any(other != returned[0] for other in returned):
            return None
        inputs, outputs = (
            _with(node.input_dtypes()[skipped:], bound),
            _with(node.output_dtypes(), returned[0]),
        )
        if node.op in callees:
            call = with_op(node, "StatefulPartitionedCall", node.inputs, f=new.op)
            return call.with_attrs(Tin=inputs, Tout=outputs), returned[0]
        if node.op == "BatchFunction":
            batched = len(node.attr("Tin"))
            return retyped(
                new, Tin=inputs[:batched], Tcaptured=inputs[batched:], Tout=outputs
            ), returned[0]
        new = retyped(new, Tin=inputs, Tout=outputs)
        return (new.without_attrs("output_shapes") if returned[0] else new), returned[0]

    def _copy(
        self, name: str, bound: Mapping[int, Frozen], depth: int
    ) -> tuple[str, dict[int, Frozen]]:
        """The name of a copy that takes values at these arguments, and the results that are one."""
        key = name, tuple(bound.items())
        if key not in self._made:
            function = self.meta.functions[name]
            frozen = {Ref(function.args[slot]): item for slot, item in bound.items()}
            body = self.run(function, frozen, depth + 1)
            args = {
                function.args[slot]: retyped(
                    body.nodes[function.args[slot]], T=item.dtype, _output_shapes=[item.shape]
                )
                for slot, item in bound.items()
            }
            returned = {i: frozen[r.ref] for i, r in enumerate(body.results) if r.ref in frozen}
            results = tuple(
                result._replace(dtype=returned[index].dtype) if index in returned else result
                for index, result in enumerate(body.results)
            )
            # These would let TensorFlow swap the copy for a function that still takes handles.
            attrs = {
                k: v
                for k, v in body.attrs.items()
                if not k.startswith("api_") and not k.endswith("function_name")
            }
            copy = self._names.fresh(f"{name}_frozen")
            nodes = {**body.nodes, **args}
            self.functions[copy] = replace(
                body, name=copy, nodes=nodes, results=results, attrs=attrs
            )
            self._made[key] = copy, returned
        return self._made[key]


def _with(types: tuple[int, ...], frozen: Mapping[int, Frozen]) -> list[int]:
    return [frozen[slot].dtype if slot in frozen else dtype for slot, dtype in enumerate(types)]


def _read(editor: edit.Editor, node: edit.Node, variable: Frozen) -> edit.Node | None:
    """The op that does with a value what `node` does with a variable, if it only reads."""
    dtype = dtypes.name(variable.dtype)
    match node.op:
        case "ReadVariableOp":
            return node.copy("Identity", T=dtype)
        case "ResourceGather" if node.attr("batch_dims") >= 0:
            # Indices give the frame; a handle that enters a TF1 loop is there in every iteration.
            dims, anchors = node.attr("batch_dims"), frame_anchors(node) and [node.inputs[1].node]
            axis = editor.add(node, "axis", edit.constant(dims).copy(controls=anchors))
            types = {"Tparams": dtype, "Tindices": node.attr("Tindices"), "Taxis": "int32"}
            return node.copy("GatherV2", inputs=(*node.inputs, axis), batch_dims=dims, **types)
        case "ResourceGatherNd":
            return node.copy("GatherNd", Tparams=dtype, Tindices=node.attr("Tindices"))
        case "VariableShape":
            return node.copy("Shape", T=dtype, out_type=node.attr("out_type"))
        case "VarIsInitializedOp" | "IsVariableInitialized":
            return edit.constant(True)
        case "DisableCopyOnRead":
            return edit.op("NoOp")
    return None
