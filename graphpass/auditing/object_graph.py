"""What keeps `tf.saved_model.load` from rebuilding a TF2 model's objects.

This follows saved_model/load.py and checkpoint/restore.py, for a TensorFlow with no other package.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from graphpass.auditing import structures
from graphpass.auditing.structures import UnknownTypeError
from graphpass.io.checkpoint import CheckpointIndex
from graphpass.io.checkpoint_objects import matched_objects
from graphpass.ir import MetaGraph, Model, Node, Ref
from graphpass.ir.attrs import admits, decode_shape
from graphpass.ir.objects import object_paths, traces_of
from graphpass.ir.tensors import constant_tensor
from graphpass.ir.walks import reachable, topological_order
from graphpass.messages.wording import counted, shape_text
from graphpass.ops.symbolic.facts import conflict
from graphpass.schema import dtypes
from graphpass.schema.messages import Message

Kind = Literal["malformed", "slots", "type", "function", "checkpoint"]
METHODS = ("_create_resource", "_initialize", "_destroy_resource")

# The only optimiser that TensorFlow itself can give slots.
_OWN_OPTIMISER = "tf_deprecated_optimizer"
_CAPTURED_AS = {"variable": dtypes.RESOURCE, "resource": dtypes.RESOURCE, "asset": dtypes.STRING}


class Obstacle(NamedTuple):
    """The object `at` is in the way, or else the trace `function`, or else an edge or the whole."""

    kind: Kind
    message: str
    at: int | None = None
    function: str = ""


def is_loaded_as_objects(model: Model) -> bool:
    """Any other SavedModel is imported as a TF1 graph."""
    first, *others = model.metagraphs
    return model.kind == "savedmodel" and not others and first.source.HasField("object_graph_def")


@dataclass(frozen=True, eq=False)
class ObjectGraph:
    """`stored` are the objects in the checkpoint of `index`. Without them, that is not judged."""

    meta: MetaGraph
    saved: Message
    index: CheckpointIndex | None = None
    stored: Sequence[Message] | None = None

    def obstacles(self) -> list[Obstacle]:
        if not self.nodes:
            return [Obstacle("malformed", "the object graph is empty", 0)]
        found = [*self._objects(), *self._records(), *self._signatures()]
        if not any(one.kind == "malformed" for one in found):
            found += (*self._cycles(), *self._restoring())
        return found

    def label(self, at: int) -> str:
        return self._paths.get(at) or ("the model" if at == 0 else f"object {at}")

    def is_sound_edge(self, holder: Message, child: Message) -> bool:
        is_list = holder.user_object.identifier == "trackable_list_wrapper"
        return self._exists(child.node_id) and (not is_list or child.local_name.isdecimal())

    @cached_property
    def nodes(self) -> list[Message]:
        return list(self.saved.nodes)

    @cached_property
    def matched(self) -> dict[int, int]:
        return matched_objects(self.nodes, self.stored or ())

    @cached_property
    def captured(self) -> set[int]:
        return {at for one in self.saved.concrete_functions.values() for at in one.bound_inputs}

    @cached_property
    def signatures(self) -> dict[str, int]:
        """The object of each."""
        held = (c.node_id for c in self.nodes[0].children if c.local_name == "signatures")
        children = (c for at in held if self._exists(at) for c in self.nodes[at].children)
        return {c.local_name: c.node_id for c in children if self._exists(c.node_id)}

    @cached_property
    def _initialised(self) -> set[int]:
        """What the initialiser of any resource captures, as one may fill several."""
        children = (child for node in self.nodes for child in node.children)
        fillers = (c.node_id for c in children if c.local_name == METHODS[1])
        traces = (name for at in fillers if self._exists(at) for name in traces_of(self.nodes[at]))
        records = self.saved.concrete_functions
        return {at for name in traces if name in records for at in records[name].bound_inputs}

    @cached_property
    def _kinds(self) -> list[str | None]:
        return [node.WhichOneof("kind") for node in self.nodes]

    @cached_property
    def _paths(self) -> dict[int, str]:
        return object_paths(self.nodes, 200)

    def _exists(self, at: int) -> bool:
        return 0 <= at < len(self.nodes)

    def _objects(self) -> Iterator[Obstacle]:
        slots = {s.slot_variable_node_id for node in self.nodes for s in node.slot_variables}
        for at, node in enumerate(self.nodes):
            for child in node.children:
                if not self.is_sound_edge(node, child):
                    lack = "is no index" if self._exists(child.node_id) else "does not exist"
                    message = f"object {at} has a child {child.local_name} that {lack}"
                    yield Obstacle("malformed", message)
            if node.slot_variables:
                yield from self._slots(at, node)
            if fault := self._fault(at, node) if at not in slots else "":
                kind: Kind = "malformed" if self._kinds[at] else "type"
                yield Obstacle(kind, f"{self.label(at)} {fault}", at)
            elif self._kinds[at] in ("function", "bare_concrete_function"):
                yield from self._function(at, node)

    def _slots(self, at: int, node: Message) -> Iterator[Obstacle]:
        count = counted(len(node.slot_variables), "slot variable")
        pairs = (
            (s.original_variable_node_id, s.slot_variable_node_id) for s in node.slot_variables
        )
        if not all(self._exists(one) for pair in pairs for one in pair):
            yield Obstacle("slots", f"a slot of {self.label(at)} names no object", at)
        elif node.user_object.identifier != _OWN_OPTIMISER:
            message = f"{self.label(at)} is a Keras 2 optimizer with {count}, and has no add_slot"
            yield Obstacle("slots", f"{message} without tf-keras", at)

    def _fault(self, at: int, node: Message) -> str:
        kind = self._kinds[at]
        if kind is None:
            return "is of a kind that is missing, or newer than TensorFlow"
        if node.dependencies and not all(self._exists(d.node_id) for d in node.dependencies):
            return "depends on an object that does not exist"
        for pair in node.saveable_objects.values() if node.saveable_objects else ():
            if not (
                self._is_callable(pair.save_function) and self._is_callable(pair.restore_function)
            ):
                return "is saved or restored by what is no function"
        if kind == "variable":
            return _variable_fault(node.variable)
        if kind == "constant" and self._constant_dtype(node) is None:
            return f"is the constant {node.constant.operation}, which the graph lacks"
        if kind == "asset" and not 0 <= node.asset.asset_file_def_index < self._assets:
            return "is an asset that the model does not list"
        if kind == "captured_tensor":
            holder = self.meta.functions.get(node.captured_tensor.concrete_function)
            if holder is None or Ref.parse(node.captured_tensor.name).node not in holder.nodes:
                return "is a tensor that no function has"
        return self._resource_fault(at, node) if kind == "resource" else ""

    def _resource_fault(self, at: int, node: Message) -> str:
        methods = {c.local_name: c.node_id for c in node.children if c.local_name in METHODS[:2]}
        if METHODS[0] not in methods and at in self.captured:
            return "is a resource that nothing creates"
        is_left = METHODS[1] not in methods and at not in self._initialised
        if is_left and at in self.captured and self._exists(methods[METHODS[0]]):
            makers = self.meta.with_callees(traces_of(self.nodes[methods[METHODS[0]]]))
            if any("HashTableV2" in self.meta.functions[name].ops for name in makers):
                return "is a table that nothing initialises"
        wrong = (n for n, to in methods.items() if self._exists(to) and not self._is_callable(to))
        return next((f"is a resource whose {name} is no function" for name in wrong), "")

    @property
    def _assets(self) -> int:
        return len(self.meta.source.asset_file_def)

    def _is_callable(self, at: int) -> bool:
        return self._exists(at) and bool(traces_of(self.nodes[at]))

    def _constant_dtype(self, node: Message) -> int | None:
        found = self.meta.graph.nodes.get(node.constant.operation)
        tensor = None if found is None else constant_tensor(found)
        return None if tensor is None else int(tensor.dtype)

    def _function(self, at: int, node: Message) -> Iterator[Obstacle]:
        """Each trace must bind to the parameters of the Python function."""
        records, held = self.saved.concrete_functions, getattr(node, self._kinds[at] or "")
        for name in (name for name in traces_of(node) if name not in records):
            lack = "an object uses this function, and the object graph lacks its record"
            yield Obstacle("malformed", lack if name in self.meta.functions else _LOST, None, name)
        if self._kinds[at] != "function" and not held.concrete_function_name:
            yield Obstacle("malformed", f"{self.label(at)} is a function without a name", at)
        if self._kinds[at] != "function" and not held.HasField("function_spec"):
            return
        try:
            signature = structures.python_signature(held.function_spec)
        except ValueError as error:
            yield self._refusal(self.label(at), error, at, "")
            return
        for name in filter(records.__contains__, traces_of(node)):
            try:
                given = structures.arguments_of(records[name])
            except ValueError:
                continue  # The record is at fault.
            try:
                if given is None:
                    raise TypeError("they are not recorded")
                signature.bind(*given[0], **given[1])
            except TypeError as error:
                message = f"the arguments of a trace do not fit {self.label(at)}: {error}"
                yield Obstacle("function", message, None, name)

    def _refusal(self, what: str, error: ValueError, at: int | None, function: str) -> Obstacle:
        if isinstance(error, UnknownTypeError):
            return Obstacle("type", f"{what} takes or returns {error}", at, function)
        return Obstacle("function", f"{what} cannot be rebuilt, as {error}", at, function)

    def _records(self) -> Iterator[Obstacle]:
        for name, record in sorted(self.saved.concrete_functions.items()):
            if fault := self._capture_fault(name, list(record.bound_inputs)):
                yield Obstacle("malformed", fault, None, name)
            try:
                given = structures.arguments_of(record)
                returned = [*structures.specs_in(structures.decoded(record.output_signature))]
            except ValueError as error:
                holders = (at for at, node in enumerate(self.nodes) if name in traces_of(node))
                what = next(map(self.label, holders), "a function")
                yield self._refusal(what, error, None, name)
                continue
            function = self.meta.functions.get(name)
            if (
                function
                and returned
                and all(spec.dtype for spec in returned)
                and len(returned) != len(function.results)
            ):
                yield Obstacle(
                    "function", "a call gets other results than are recorded", None, name
                )
            passed, taken = self._argument_dtypes(name, given)
            # A function takes a tensor once, however often it was passed.
            if all(passed) and len(passed) == len(taken) and passed != taken:
                yield Obstacle(
                    "malformed", "it is recorded with arguments of other dtypes", None, name
                )

    def _argument_dtypes(self, name: str, given: object) -> tuple[list[int], list[int]]:
        """Those that the record states, and those that the function takes, each sorted."""
        function, bound = (
            self.meta.functions.get(name),
            self.saved.concrete_functions[name].bound_inputs,
        )
        args = function.args[: max(0, len(function.args) - len(bound))] if function else ()
        taken = (function.nodes[arg].attrs["T"].type for arg in args if function)
        specs = structures.specs_in([*given] if isinstance(given, tuple) else None)
        return sorted(spec.dtype for spec in specs), sorted(taken)

    def _capture_fault(self, name: str, bound: list[int]) -> str:
        if (function := self.meta.functions.get(name)) is None:
            return _LOST
        if len(bound) > len(function.args):
            return f"the object graph binds {len(bound)} of its {len(function.args)} arguments"
        if not all(map(self._exists, bound)):
            return "it captures an object that does not exist"
        for arg, at in zip(function.args[::-1], bound[::-1], strict=False):
            kind = self._kinds[at]
            if kind in ("user_object", "function", "bare_concrete_function"):
                return f"it captures {self.label(at)}, which is no tensor"
            is_constant = kind == "constant"
            given = (
                self._constant_dtype(self.nodes[at])
                if is_constant
                else _CAPTURED_AS.get(kind or "")
            )
            # A resource may stand for a tensor of any type.
            if kind != "resource" and given not in (
                None,
                taken := function.nodes[arg].attrs["T"].type,
            ):
                return f"it captures {self.label(at)} for an argument of {dtypes.name(taken)}"
        return ""

    def _signatures(self) -> Iterator[Obstacle]:
        """Each must be there, and be called with what its function takes."""
        for key in (key for key in self.meta.signatures if key not in self.signatures):
            yield Obstacle("function", f"the object graph lacks the signature {key}", 0)
        for key, at in self.signatures.items():
            names = traces_of(self.nodes[at])
            if not names and self._kinds[at] in ("user_object", "variable", "constant", "asset"):
                yield Obstacle("malformed", f"the signature {key} is no function", at)
            for name in names[:1]:
                is_whole = name in self.meta.functions and name in self.saved.concrete_functions
                if is_whole and (fault := self._call_fault(name)):
                    yield Obstacle("malformed", f"the signature {key} {fault}", None, name)

    def _call_fault(self, name: str) -> str:
        record = self.saved.concrete_functions[name]
        try:
            given = structures.arguments_of(record)
        except ValueError:
            return ""
        passed, taken = self._argument_dtypes(name, given)
        if given is not None and all(passed) and len(passed) != len(taken):
            return "is recorded with other arguments than its function takes"
        top = self.meta.graph
        for call in (one for one in self.meta.calls_in(top) if name in self.meta.callees(one)):
            for ref, at in zip(call.inputs[::-1], record.bound_inputs[::-1], strict=False):
                node = top.nodes.get(ref.node)
                if (
                    node
                    and node.op == "VarHandleOp"
                    and self._exists(at)
                    and not self._is(at, node)
                ):
                    return f"captures {self.label(at)} in the place of the variable {node.name}"
        return ""

    def _is(self, at: int, handle: Node) -> bool:
        own, stated = self.nodes[at].variable, handle.attrs.get("shape")
        if self._kinds[at] != "variable" or own.dtype != handle.attr("dtype"):
            return False
        is_same = stated is None or own.shape == stated.shape
        return is_same or not conflict(decode_shape(own.shape), handle.attr("shape"))

    def _cycles(self) -> Iterator[Obstacle]:
        """An object is made after those that it depends on."""
        users: dict[int, list[int]] = {}
        for at, node in enumerate(self.nodes):
            if self._kinds[at] == "variable" and not node.dependencies:
                continue
            needs = [one.node_id for one in node.dependencies]
            needs += (c.node_id for c in node.children if c.local_name == METHODS[0])
            for name in traces_of(node):
                needs += self.saved.concrete_functions[name].bound_inputs
            users[at] = needs
        edges = {at: [to for to in needs if to in users] for at, needs in users.items()}
        for at in topological_order(edges)[1]:
            if at in reachable(edges[at], edges.__getitem__):
                yield Obstacle("malformed", f"{self.label(at)} is needed to make itself", at)
                return

    def _restoring(self) -> Iterator[Obstacle]:
        """Each variable that can be reached or is used needs a value that fits."""
        if self.index is None or self.stored is None:
            return
        stored = self.stored
        yield from self._stored_slots(stored)

        def children(at: int) -> list[int]:
            is_holder = self._kinds[at] in ("user_object", "resource")
            return [child.node_id for child in self.nodes[at].children] if is_holder else []

        for at in sorted({*reachable([0], children), *self.captured}):
            is_variable = self._kinds[at] == "variable"
            if at not in self.matched and (is_variable or self.nodes[at].saveable_objects):
                yield Obstacle("checkpoint", f"the checkpoint has nothing for {self.label(at)}", at)
            elif is_variable and (fault := self._value_fault(at, stored[self.matched[at]])):
                yield Obstacle("checkpoint", f"{self.label(at)} {fault}", at)

    def _stored_slots(self, stored: Sequence[Message]) -> Iterator[Obstacle]:
        """An optimiser is asked for the slots of the variables that precede its parent."""
        order = {other: place for place, other in enumerate(self.matched.values())}
        for at, other in self.matched.items():
            node, slots = self.nodes[at], stored[other].slot_variables
            if slots and not node.slot_variables and node.user_object.identifier != _OWN_OPTIMISER:
                parents = (
                    one for one in order if any(c.node_id == other for c in stored[one].children)
                )
                places = (order.get(slot.original_variable_node_id, len(order)) for slot in slots)
                if min(places) < order[next(parents, 0)]:
                    message = f"the checkpoint has optimizer slots for {self.label(at)}"
                    yield Obstacle("slots", f"{message}, which cannot take them", at)

    def _value_fault(self, at: int, stored: Message) -> str:
        variable, entries = self.nodes[at].variable, self.index.entries if self.index else {}
        keys = [one.checkpoint_key for one in stored.attributes if one.name == "VARIABLE_VALUE"]
        if not keys:
            saver = stored.registered_saver.name
            lack = f"is restored by {saver}, which only its own package registers"
            return (lack if saver else "gets no value from the checkpoint") * (at in self.captured)
        if keys[0] not in entries:
            return f"needs the tensor {keys[0]}, which the checkpoint lacks"
        entry = entries[keys[0]]
        if entry.dtype == variable.dtype and entry.shape == variable.shape:
            return ""
        own, held = decode_shape(variable.shape), decode_shape(entry.shape)
        if entry.dtype == variable.dtype and admits(own, held):
            return ""
        declared = f"{dtypes.name(variable.dtype)} {shape_text(own)}"
        return f"is {declared}, and is stored as {dtypes.name(entry.dtype)} {shape_text(held)}"


_LOST = "the object graph names this function, and the library lacks it"


def _variable_fault(variable: Message) -> str:
    try:
        structures.known_dtype(variable.dtype)
    except UnknownTypeError as error:
        return f"has {error}"
    is_known = 0 <= variable.synchronization <= 3 and 0 <= variable.aggregation <= 3
    return "" if is_known else "has a way of being synchronised that TensorFlow does not know"
