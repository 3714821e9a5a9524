"""The object graph, from which `tf.saved_model.load` rebuilds a TF2 model.

Objects keep their numbers, which Keras's own metadata refers to.
"""

import keyword
from collections.abc import Mapping, Sequence

from graphpass.analysis.variables import resource_name
from graphpass.edit.saver import restore_steps, stored_variable_keys
from graphpass.io.checkpoint import read_index
from graphpass.io.checkpoint_objects import read_objects, restored_keys
from graphpass.ir import MetaGraph, Model, Ref, TensorInfo
from graphpass.ir.attrs import encode_shape
from graphpass.ir.edit import Names
from graphpass.ir.objects import parameter_name, traces_of
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import listed, printable
from graphpass.schema.messages import Message

_NO_ARGUMENTS = ("varargs", "varkw", "defaults")


def captured_objects(model: Model) -> dict[Ref, int]:
    """The object that each top-level variable, table, asset or captured constant stands for."""
    meta = model.metagraphs[0]
    saved, graph = meta.source.object_graph_def, meta.graph
    found: dict[Ref, int] = {}
    for call in meta.calls_in(graph):
        if (callee := meta.callee(call)) and callee.name in saved.concrete_functions:
            bound = saved.concrete_functions[callee.name].bound_inputs
            found.update(zip(call.inputs[::-1], bound[::-1], strict=False))
    named: dict[tuple[str, str], int] = {}
    for at, node in enumerate(saved.nodes):
        if node.HasField("constant"):
            found[Ref(node.constant.operation)] = at
        elif node.HasField("asset"):
            found[meta.assets[node.asset.asset_file_def_index][0]] = at
        elif node.HasField("resource"):
            made = meta.with_callees(functions_of(saved, _child(node, "_create_resource") or 0))
            nodes = (one for name in made for one in meta.functions[name].nodes.values())
            named |= {resource_name(one): at for one in nodes if one.attr("shared_name")}
    states = [node for node in graph.nodes.values() if node.attr("shared_name") is not None]
    served = set().union(*map(graph.run_by, meta.signatures.values()))
    if any(node.name in served and Ref(node.name) not in found for node in states):
        # The calls have been inlined, so only the checkpoint tells which variable is which.
        named |= _by_checkpoint(model)
    return {
        Ref(n.name): named[resource_name(n)] for n in states if resource_name(n) in named
    } | found


def _by_checkpoint(model: Model) -> dict[tuple[str, str], int]:
    meta, prefix = model.metagraphs[0], model.files.checkpoint
    stored = read_objects(read_index(prefix) if prefix else None) or ()
    objects = {
        key: at for at, key in restored_keys(meta.source.object_graph_def.nodes, stored).items()
    }
    keys = stored_variable_keys(restore_steps(meta)[0])
    return {name: objects[key] for name, key in keys.items() if key in objects}


def functions_of(saved: Message, at: int) -> list[str]:
    """The traces of an object that is a function."""
    return traces_of(saved.nodes[at])


def _child(node: Message, name: str) -> int | None:
    return next((child.node_id for child in node.children if child.local_name == name), None)


def add_object(saved: Message, parent: int | None = None, name: str = "") -> int:
    """A plain object, to be given a kind."""
    make_plain(saved.nodes.add())
    if parent is not None:
        saved.nodes[parent].children.add(node_id=len(saved.nodes) - 1, local_name=name)
    return len(saved.nodes) - 1


def make_plain(node: Message, identifier: str = "_generic_user_object") -> None:
    node.Clear()
    node.user_object.identifier = identifier
    node.user_object.version.producer = node.user_object.version.min_consumer = 1


def _signatures(saved: Message) -> int:
    if (at := _child(saved.nodes[0], "signatures")) is None:
        make_plain(saved.nodes[at := add_object(saved, 0, "signatures")], "signature_map")
    return at


def drop_signature(saved: Message, name: str) -> None:
    """Its function stays if the model also has it as an attribute."""
    holder = saved.nodes[_signatures(saved)]
    if (at := _child(holder, name)) is None:
        return
    del holder.children[[child.local_name for child in holder.children].index(name)]
    if not any(child.node_id == at for node in saved.nodes for child in node.children):
        names = functions_of(saved, at)
        make_plain(saved.nodes[at])
        held = {one for other in range(len(saved.nodes)) for one in functions_of(saved, other)}
        for function in (function for function in names if function not in held):
            saved.concrete_functions.pop(function, None)


def add_signature(saved: Message, name: str) -> int:
    drop_signature(saved, name)
    return add_object(saved, _signatures(saved), name)


def in_call_order(keys: Sequence[str]) -> list[str]:
    """Input keys as their arguments follow each other. Raises `NotApplicableError`.

    Python takes each as a keyword (core/function/polymorphism/function_type.py).
    """
    names = {key: parameter_name(key) for key in keys}
    for key, name in names.items():
        alike = [other for other in names if names[other] == name]
        if len(alike) > 1 or keyword.iskeyword(name) or name == "self":
            cause = f"tell {listed(alike)} apart" if alike[1:] else f"take {printable(key)}"
            raise NotApplicableError(
                f"tf.saved_model.load could not {cause}, as each input is a Python keyword "
                "argument there; choose another key"
            )
    return sorted(keys, key=names.__getitem__)


def set_function(
    saved: Message,
    at: int,
    function: str,
    inputs: Mapping[str, TensorInfo],
    outputs: Mapping[str, TensorInfo] | TensorInfo,
    captures: Sequence[int],
) -> None:
    """Make an object that function, which takes `inputs` in their order, and then `captures`."""
    bare, record = saved.nodes[at].bare_concrete_function, saved.concrete_functions[function]
    bare.concrete_function_name = function
    bare.argument_keywords[:] = inputs
    bare.allowed_positional_arguments = int(len(inputs) == 1)
    bare.function_spec.input_signature.none_value.SetInParent()
    spec = bare.function_spec.fullargspec.named_tuple_value
    spec.name = "FullArgSpec"
    spec.values.add(key="args").value.list_value.SetInParent()
    for key in _NO_ARGUMENTS:
        spec.values.add(key=key).value.none_value.SetInParent()
    keywords = spec.values.add(key="kwonlyargs").value.list_value
    keywords.SetInParent()
    for key in inputs:
        keywords.values.add(string_value=parameter_name(key))
    spec.values.add(key="kwonlydefaults").value.none_value.SetInParent()
    spec.values.add(key="annotations").value.dict_value.SetInParent()

    record.bound_inputs[:] = captures
    arguments = record.canonicalized_input_signature.tuple_value.values
    arguments.add().tuple_value.SetInParent()
    _describe(inputs, arguments.add())
    _describe(outputs, record.output_signature)


def call_alike(saved: Message, at: int, earlier: Message, name: str) -> None:
    """Describe a signature's function as the earlier export did, if it takes and gives the same."""
    holder = _child(earlier.nodes[0], "signatures")
    if holder is None or (own := _child(earlier.nodes[holder], name)) is None:
        return
    new, old = saved.nodes[at].bare_concrete_function, earlier.nodes[own].bare_concrete_function
    function = new.concrete_function_name
    if not old.concrete_function_name or [*old.argument_keywords] != [*new.argument_keywords]:
        return
    record, model = (
        saved.concrete_functions[function],
        earlier.concrete_functions[old.concrete_function_name],
    )
    if set(model.output_signature.dict_value.fields) == set(
        record.output_signature.dict_value.fields
    ):
        new.CopyFrom(old)
        new.concrete_function_name = function
        record.canonicalized_input_signature.CopyFrom(model.canonicalized_input_signature)
        record.output_signature.CopyFrom(model.output_signature)


def _describe(given: Mapping[str, TensorInfo] | TensorInfo, value: Message, key: str = "") -> None:
    if not isinstance(given, TensorInfo):
        value.dict_value.SetInParent()
        for name, info in given.items():
            _describe(info, value.dict_value.fields[name], name)
    elif given.encoding == "composite" and given.source is not None:
        value.type_spec_value.CopyFrom(given.source.composite_tensor.type_spec)
    elif given.encoding == "sparse":
        spec = value.type_spec_value
        spec.type_spec_class, spec.type_spec_class_name = (
            spec.SPARSE_TENSOR_SPEC,
            "SparseTensorSpec",
        )
        encode_shape(given.shape, spec.type_state.tuple_value.values.add().tensor_shape_value)
        spec.type_state.tuple_value.values.add(tensor_dtype_value=given.dtype)
        spec.num_flat_components = len(given.refs)
    else:
        value.tensor_spec_value.name, value.tensor_spec_value.dtype = key, given.dtype
        encode_shape(given.shape, value.tensor_spec_value.shape)


def copy_of(meta: MetaGraph) -> Message:
    saved = type(meta.source.object_graph_def)()
    saved.CopyFrom(meta.source.object_graph_def)
    return saved


def free_name(saved: Message, wanted: str) -> str:
    """For a new attribute of the model."""
    return Names(child.local_name for child in saved.nodes[0].children).fresh(wanted)


def has_objects(meta: MetaGraph) -> bool:
    return bool(meta.source.object_graph_def.nodes)
