"""Faults in attributes, type pairs, assets, init ops, signatures and the object graph.

Each says what it did, and raises IndexError where it finds nothing to choose from.
"""

from collections.abc import Callable
from typing import Any

from graphpass.ir.metagraph import INIT_SIGNATURE
from graphpass.schema import dtypes
from graphpass.schema.ops import op_spec
from tools.fuzz.mutate import Copy, Mutation, change_of

_TYPES = "float32 float64 float16 bfloat16 int32 int64 uint8 uint16 uint32 bool string complex64"
_IDLE = ("Const", "Placeholder", "Identity", "NoOp", "VarHandleOp", "ReadVariableOp")


def _attribute(copy: Copy) -> str:
    rng, node = copy.rng, copy.rng.choice([s.node for s in copy.sites if s.node.op not in _IDLE])
    defaults = spec.defaults if (spec := op_spec(node.op)) else {}
    values = {**defaults, **node.attr}
    plain = [
        k
        for k, v in values.items()
        if v.WhichOneof("value") in ("i", "s", "b", "f") or v.list.i or v.list.f
    ]
    key = rng.choice(sorted(k for k in plain if k[0] != "_"))
    if key not in node.attr:
        node.attr[key].CopyFrom(defaults[key])
    value = node.attr[key]
    held, numbers = value.WhichOneof("value"), value.list.i or value.list.f
    if held in ("i", "f"):
        setattr(value, held, rng.choice([-3, -1, 0, 2, 7]))
    elif held == "b":
        value.b = not value.b
    elif held == "s":
        at = rng.randrange(len(value.s) + 1)
        value.s = value.s[:at] + rng.choice([b"", b"(", b"z", b","]) + value.s[at + 1 :]
    elif rng.random() < 0.3:
        numbers.pop()
    else:
        numbers[rng.randrange(len(numbers))] = rng.choice([-1, 0, 3, 20])
    return f"{node.name} ({node.op}): {key} became {' '.join(str(value).split())}"


def _operand(copy: Copy) -> str:
    """Axes, sizes and bounds are attributes in all but name."""
    constants = [s.node for s in copy.sites if s.node.op == "Const"]
    node = copy.rng.choice([n for n in constants if n.attr["dtype"].type == dtypes.INT32])
    tensor, number = node.attr["value"].tensor, copy.rng.choice([-9, -2, 0, 3, 11])
    if content := tensor.tensor_content:
        at = 4 * copy.rng.randrange(len(content) // 4)
        new = number.to_bytes(4, "little", signed=True)
        tensor.tensor_content = content[:at] + new + content[at + 4 :]
    else:
        tensor.int_val[0] = number
    return f"{node.name}: an element became {number}"


def _type_pair(copy: Copy) -> str:
    """An op computes in another dtype between two casts, or its operand takes such a detour."""
    rng = copy.rng
    typed = (s for s in copy.sites if "T" in s.node.attr and s.node.attr["T"].type and s.node.input)
    node, nodes, function = rng.choice([s for s in typed if s.node.op not in _IDLE])
    old, new, spec = node.attr["T"].type, dtypes.named(rng.choice(_TYPES.split())), op_spec(node.op)

    def cast(text: str, source: int, result: int, name: str) -> str:
        added = nodes.add(name=name, op="Cast", input=[text])
        added.attr["SrcT"].type, added.attr["DstT"].type = source, result
        return f"{name}:y:0" if function else name

    args, outputs = spec.source.input_arg, spec.source.output_arg
    slots = [at for at, arg in enumerate(args) if arg.type_attr == "T" and not arg.is_ref]
    if any(arg.number_attr for arg in args) or not slots:
        raise IndexError
    is_whole = len(outputs) == 1 and not outputs[0].number_attr and rng.random() < 0.7
    for slot in slots if is_whole else slots[:1]:
        node.input[slot] = cast(node.input[slot], old, new, f"{node.name}_in{slot}")
        if not is_whole:
            node.input[slot] = cast(node.input[slot], new, old, f"{node.name}_back")
    if is_whole:
        node.attr["T"].type = new
    if is_whole and outputs[0].type_attr == "T":
        name, node.name = node.name, f"{node.name}_typed"
        port = f":{outputs[0].name}:0" if function else ""
        result = cast(node.name + port, new, old, name)
        for other in nodes if function else ():
            other.input[:] = [result if text == name + port else text for text in other.input]
        for key in (
            [k for k, text in function.ret.items() if text == name + port] if function else ()
        ):
            function.ret[key] = result
    return f"{node.name} ({node.op}): {'computes' if is_whole else 'is fed'} in {dtypes.name(new)}"


def _asset(copy: Copy) -> str:
    rng = copy.rng
    path = rng.choice(sorted(p for p in copy.folder.glob("assets/*") if p.is_file()))
    lines = path.read_bytes().splitlines(keepends=True)
    at = rng.choice(range(len(lines)))
    how, new = rng.choice(
        [
            (
                "repeats a key",
                [*lines[:at], lines[at - 1].replace(b"\t", b"\t1"), *lines[at + 1 :]],
            ),
            ("has an empty line", [*lines[:at], b"\n", *lines[at:]]),
            ("is cut short", lines[:at]),
            ("has a header", [b"word\tid\n", *lines]),
            ("has commas", [line.replace(b"\t", b",") for line in lines]),
            ("has Windows's line ends", [line.replace(b"\n", b"\r\n") for line in lines]),
            ("is missing", None),
        ]
    )
    path.unlink()
    if new is not None:
        path.write_bytes(b"".join(new))
    return f"{path.name} {how}"


def _init_op(copy: Copy) -> str:
    rng, meta, top = copy.rng, copy.meta, {node.name: node for node in copy.graph.node}
    listed = [
        meta.collection_def[k].node_list.value
        for k in sorted(meta.collection_def)
        if k.endswith("_op")
    ]
    named = [meta.signature_def[k].outputs[k] for k in [INIT_SIGNATURE] if k in meta.signature_def]
    init = top[rng.choice([*(names[0] for names in listed), *(info.name for info in named)])]
    behind = [init]
    for node in behind:
        behind += (top[text.lstrip("^").partition(":")[0]] for text in node.input)
    match rng.randrange(5):
        case 0:
            node, text = rng.choice([(n, t) for n in behind for t in n.input if t[0] == "^"])
            node.input.remove(text)
            return f"{node.name} no longer waits for {text}"
        case 1:
            init.input.append(f"^{rng.choice(sorted(top.keys() - {init.name}))}")
            return f"the init op also runs {init.input[-1]}"
        case 2:
            other = rng.choice([*sorted(top), "gone"])
            for names in listed:
                names[:] = [other]
            for info in named:
                info.name = other
            return f"the init op became {other}"
        case 3:
            rng.choice(listed).append(rng.choice(sorted(top)))
            return "there are two init ops"
    if not meta.asset_file_def:
        raise IndexError
    meta.ClearField("asset_file_def")
    meta.collection_def.pop("saved_model_assets", None)
    return "no asset is listed"


def _signature(copy: Copy) -> str:
    rng, signatures = copy.rng, copy.meta.signature_def
    name = rng.choice(sorted(key for key in signatures if not key.startswith("__")))
    side = rng.choice(["inputs", "outputs"])
    infos = getattr(signatures[name], side)
    info = infos[key := rng.choice(sorted(infos))]
    match rng.randrange(6):
        case 0:
            info.name = f"{rng.choice(copy.graph.node).name}:{rng.choice([0, 0, 0, 1])}"
            how = f"names {info.name}"
        case 1:
            info.dtype = dtypes.named(rng.choice(_TYPES.split()))
            how = f"is declared {dtypes.name(info.dtype)}"
        case 2:
            info.tensor_shape.dim.add(size=3)
            how = "is declared with another rank"
        case 3:
            del infos[key]
            how = "is gone"
        case 4:
            infos[new := rng.choice(["class", "in", f"{key}/0", "1"])].CopyFrom(info)
            how = f"is also {new}" if rng.random() < 0.5 else infos.pop(key) and f"is now {new}"
        case _:
            part = info.name
            info.composite_tensor.components.add(name=part)
            how = "is composite"
    return f"of the {side} of {name}, {key} {how}"


def _leaves(value: Any) -> list[Any]:
    items = [*value.tuple_value.values, *value.list_value.values]
    items += (value.dict_value.fields[key] for key in sorted(value.dict_value.fields))
    items += (pair.value for pair in value.named_tuple_value.values)
    return [value, *(leaf for item in items for leaf in _leaves(item))]


def _structure(copy: Copy) -> str:
    rng, saved = copy.rng, copy.meta.object_graph_def
    records = [saved.concrete_functions[name] for name in sorted(saved.concrete_functions)]
    roots = [one for r in records for one in (r.canonicalized_input_signature, r.output_signature)]
    roots += (n.function.function_spec.fullargspec for n in saved.nodes if n.HasField("function"))
    value = rng.choice(_leaves(rng.choice(roots)))
    was, spec = value.WhichOneof("kind"), type(value)().type_spec_value
    match rng.randrange(5):
        case 0:
            spec.type_spec_class = rng.choice([spec.REGISTERED_TYPE_SPEC, 40])
            spec.type_spec_class_name = "tfp.distributions.Normal_ACTTypeSpec"
            value.type_spec_value.CopyFrom(spec)
            return f"a {was} became a type of the class {spec.type_spec_class}"
        case 1:
            value.Clear()
            return f"a {was} became a newer kind of value"
        case 2:
            pair = rng.choice(value.named_tuple_value.values)
            pair.key = rng.choice(["class", "_hidden", "a-b", "other"])
            return f"a field of a named tuple became {pair.key}"
        case 3:
            del (value.tuple_value.values or value.list_value.values)[-1]
            return f"a {was} lost an item"
    if was != "tensor_spec_value":
        raise IndexError
    value.tensor_spec_value.dtype = rng.choice([dtypes.INT32, 77])
    return f"a tensor is recorded as {dtypes.name(value.tensor_spec_value.dtype)}"


def _object(copy: Copy) -> str:
    rng, saved = copy.rng, copy.meta.object_graph_def
    at = rng.choice(range(len(saved.nodes)))
    node, other = saved.nodes[at], rng.randrange(len(saved.nodes) + 1)
    variables = [n for n, one in enumerate(saved.nodes) if one.HasField("variable")]
    kind = node.WhichOneof("kind")
    match rng.randrange(7):
        case 0:
            child = rng.choice(node.children)
            node.children.remove(child)
            return f"object {at} lost {child.local_name}"
        case 1:
            child = rng.choice(node.children)
            child.local_name = f"{child.local_name}x"
            return f"object {at} has a child renamed to {child.local_name}"
        case 2:
            child = rng.choice(node.children)
            child.node_id = other
            return f"{child.local_name} of object {at} became object {other}"
        case 3:
            name = rng.choice(sorted(saved.concrete_functions))
            bound = saved.concrete_functions[name].bound_inputs
            bound[rng.choice(range(len(bound)))] = other
            return f"{name} captures object {other}"
        case 4 if kind == "user_object" and at:
            pair = rng.choice(variables), rng.choice(variables)
            node.user_object.identifier = "optimizer"
            node.slot_variables.add(
                original_variable_node_id=pair[0], slot_name="m", slot_variable_node_id=pair[1]
            )
            return f"object {at} became a Keras 2 optimiser"
        case 5 if kind == "variable":
            if rng.random() < 0.5:
                node.variable.shape.dim.add(size=2)
            else:
                node.variable.dtype = dtypes.FLOAT64
            return f"the variable {at} has another shape or dtype"
        case 6:
            node.ClearField(kind)
            return f"object {at}, a {kind}, became a newer kind"
    raise IndexError


# How often each is chosen. The other changes of `tools.fuzz.mutate` come in as `graph`.
_KINDS: dict[str, tuple[int, Callable[[Copy], str] | None]] = {
    "graph": (6, None),
    "attribute": (3, _attribute),
    "operand": (2, _operand),
    "type pair": (2, _type_pair),
    "asset": (3, _asset),
    "init op": (2, _init_op),
    "signature": (2, _signature),
    "structure": (1, _structure),
    "object": (2, _object),
}


def fault_in(copy: Copy) -> Mutation:
    for kind in copy.rng.choices([*_KINDS], [odds for odds, _ in _KINDS.values()], k=100):
        if (change := _KINDS[kind][1]) is None:
            return change_of(copy)._replace(kind=kind)
        for _ in range(10 if copy.meta or kind in ("attribute", "operand", "type pair") else 0):
            try:
                return Mutation(kind, "", change(copy))
            except IndexError:
                continue
    raise ValueError("the model has nothing to change")
