"""A TF2 model as `tf.saved_model.load` rebuilds it: objects, and functions that capture them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from graphpass.io.checkpoint_objects import read_objects, restored_keys
from graphpass.ir import Ref
from graphpass.ir.attrs import Shape, decode_shape
from graphpass.ir.objects import OF_RESOURCES, object_paths
from graphpass.ops.calls import functions_needed
from graphpass.proof.interpreter import Frame, Interpreter
from graphpass.proof.loaded import Execution, Loaded, ReadModel
from graphpass.proof.session_loader import input_term
from graphpass.proof.state import Effects
from graphpass.proof.trace import FREE, Context, UndecidedError
from graphpass.schema.messages import Message

SIGNATURES = "signatures."


class Exported(NamedTuple):
    """One trace of a function. `interface` is all that decides how it is called."""

    function: str
    interface: tuple[Message, ...]
    keywords: tuple[str, ...]


@dataclass
class Objects:
    """`captured` has the term that each object gives to the functions that capture it."""

    program: ReadModel
    captured: dict[int, int] = field(default_factory=dict)

    @property
    def saved(self) -> Message:
        return self.program.meta.source.object_graph_def

    @cached_property
    def loaded(self) -> Loaded:
        return Loaded(self.program)

    @cached_property
    def paths(self) -> dict[int, str]:
        return object_paths(self.saved.nodes)

    def traces(self, at: int) -> list[Exported]:
        """Those of an object; none unless it is a function."""
        node, concrete = self.saved.nodes[at], self.saved.concrete_functions
        if node.HasField("bare_concrete_function"):
            bare = node.bare_concrete_function
            names, spec = [bare.concrete_function_name], bare.function_spec
            keywords = (*bare.argument_keywords, str(bare.allowed_positional_arguments))
        else:
            names, spec, keywords = (
                node.function.concrete_functions,
                node.function.function_spec,
                (),
            )
        if any(name not in concrete or name not in self.program.meta.functions for name in names):
            raise UndecidedError("it exports a function that it does not define")
        return [
            Exported(
                n,
                (spec, concrete[n].canonicalized_input_signature, concrete[n].output_signature),
                keywords,
            )
            for n in names
        ]

    def children(self, at: int) -> dict[str, int]:
        found = {child.local_name: child.node_id for child in self.saved.nodes[at].children}
        return {name: child for name, child in found.items() if name not in OF_RESOURCES}

    def captures(self, function: str) -> list[int]:
        return [self.captured[at] for at in self.saved.concrete_functions[function].bound_inputs]

    def argument_shapes(self, function: str) -> list[Shape]:
        """Those of the arguments that a caller gives."""
        graph, bound = (
            self.program.meta.functions[function],
            self.saved.concrete_functions[function],
        )
        args = graph.args[: len(graph.args) - len(bound.bound_inputs)]
        return [(graph.nodes[arg].attr("_output_shapes") or [None])[0] for arg in args]

    def arguments(self, function: str) -> list[int]:
        """Terms for what a caller gives. They are the session's too, where the names agree."""
        graph, shapes = self.program.meta.functions[function], self.argument_shapes(function)
        names = [graph.nodes[arg].attr("_user_specified_name") for arg in graph.args[: len(shapes)]]
        keys = (((name, names[:slot].count(name)),) for slot, name in enumerate(names))
        return list(map(partial(input_term, self.program), keys, shapes))

    def offer(self, name: str, function: str, inputs: Sequence[int]) -> None:
        self.loaded.requests[name] = partial(self._serve, function, inputs)

    def load(self) -> Execution:
        return self.loaded.load(self._load)

    def _serve(
        self, function: str, inputs: Sequence[int], interpreter: Interpreter, frame: Frame
    ) -> Mapping[Hashable, int]:
        outputs = self._call(function, inputs, interpreter, frame)[0]
        return dict(enumerate(map(interpreter.settled, outputs)))

    def _call(
        self, function: str, inputs: Sequence[int], interpreter: Interpreter, frame: Frame
    ) -> tuple[list[int], Context]:
        graph = self.program.meta.functions[function]
        outputs, context = interpreter.call(frame, graph, [*inputs, *self.captures(function)])
        return [output.term for output in outputs], context

    def _load(self, interpreter: Interpreter, frame: Frame) -> Mapping[Hashable, int]:
        nodes, checkpoint = self.saved.nodes, self.program.checkpoint
        keys = restored_keys(nodes, read_objects(checkpoint.index) or ())
        for at, node in enumerate(nodes):
            if node.HasField("variable"):
                self.captured[at] = self._variable(at, node.variable, keys.get(at))
            elif node.HasField("constant"):
                ref = Ref(node.constant.operation)
                self.captured[at] = interpreter.run(frame, {}, [ref], ()).outputs[0].term
            elif node.HasField("asset"):
                asset = self.program.meta.source.asset_file_def[node.asset.asset_file_def_index]
                self.captured[at] = self.program.asset(asset.filename)
        resources = [at for at, node in enumerate(nodes) if node.HasField("resource")]
        context = FREE
        for at in resources:
            for function in self._methods(at, "_create_resource"):
                self.captured[at] = self._call(function, (), interpreter, frame)[0][0]
        for function, inputs in (
            *self._restores(keys, interpreter, frame),
            *self._initializers(resources),
        ):
            context = self._call(function, inputs, interpreter, frame._replace(context=context))[1]
        return {}

    def _variable(self, at: int, variable: Message, key: str | None) -> int:
        resources, shape = self.loaded.resources, decode_shape(variable.shape)
        name = ("object", key if key and ".OPTIMIZER_SLOT/" in key else self.paths.get(at, at))
        handle = resources.handle(name, (variable.dtype, shape), shape=shape)
        resources.types[handle] = variable.dtype
        if key:
            resources.fill(handle, self.program.checkpoint.stored(key))
        return handle

    def _methods(self, at: int, name: str) -> list[str]:
        children = (c.node_id for c in self.saved.nodes[at].children if c.local_name == name)
        return [trace.function for child in children for trace in self.traces(child)[:1]]

    def _initializers(self, resources: Sequence[int]) -> Iterator[tuple[str, list[int]]]:
        return ((function, []) for at in resources for function in self._methods(at, "_initialize"))

    def _restores(
        self, keys: Mapping[int, str], interpreter: Interpreter, frame: Frame
    ) -> Iterator[tuple[str, list[int]]]:
        """Each function by which an object restores itself, with all that is stored for it."""
        checkpoint, terms = self.program.checkpoint, self.program.terms
        for at, node in enumerate(self.saved.nodes):
            if node.registered_saver:
                raise UndecidedError("a part of it is restored by Python code")
            if node.HasField("variable") or not node.saveable_objects or not keys.get(at):
                continue
            starts = tuple(keys[at].split(", "))
            own = (
                sorted(k for k in checkpoint.index.entries if k.startswith(starts))
                if checkpoint.index
                else []
            )
            stored = [checkpoint.stored(key) for key in own]
            for name in sorted(node.saveable_objects):
                # The loader asks the save function for the keys and the slices to restore.
                aside = frame._replace(effects=Effects(terms))
                for trace in self.traces(node.saveable_objects[name].save_function)[:1]:
                    prefix = [checkpoint.path] * len(self.argument_shapes(trace.function))
                    stored += self._call(trace.function, prefix, interpreter, aside)[0]
                for trace in self.traces(node.saveable_objects[name].restore_function)[:1]:
                    slots = range(len(self.argument_shapes(trace.function)))
                    labels = (name, *own)
                    yield (
                        trace.function,
                        [terms.number("restored", (labels, s), *stored) for s in slots],
                    )


def paired_functions(
    before: Objects, after: Objects
) -> Iterator[tuple[str, list[Exported], list[Exported] | None]]:
    """Each path of attributes to a function of `before`, with its traces there and in `after`."""
    seen: dict[tuple[int, int | None], str] = {(0, 0): ""}
    pending = list(seen)
    for old, new in pending:
        if traces := before.traces(old):
            yield seen[old, new], traces, None if new is None else after.traces(new)
        theirs = {} if new is None else after.children(new)
        for name, child in sorted(before.children(old).items(), key=lambda c: c[0] != "signatures"):
            if (pair := (child, theirs.get(name))) not in seen:
                seen[pair] = f"{seen[old, new]}.{name}".removeprefix(".")
                pending.append(pair)


def is_unchanged(before: Objects, old: str, after: Objects, new: str) -> bool:
    """Whether a function that writes nothing has the same text, and captures the same, in both."""
    ours, theirs = before.program, after.program
    if old != new or not ours.functions.only_checks(old):
        return False

    def text(program: ReadModel) -> Hashable:
        return program.functions.text(functions_needed(program.meta, (), [old]))

    def held(objects: Objects) -> list[object]:
        resources = objects.loaded.resources
        return [
            (resources.is_written(term), term, resources.start(term))
            if resources.is_handle(term)
            else term
            for term in objects.captures(old)
        ]

    return held(before) == held(after) and text(ours) == text(theirs)
