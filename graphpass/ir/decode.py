"""From TensorFlow's messages to the IR. Malformed graphs decode too; `validate` judges them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from sys import intern

from graphpass.ir.attrs import BorrowedAttrs, encode_attr
from graphpass.ir.graph import Graph, Result
from graphpass.ir.metagraph import MetaGraph
from graphpass.ir.model import Files, Model
from graphpass.ir.node import ARG, Node, Origin, Ref
from graphpass.schema.messages import Message, MetaGraphDef
from graphpass.schema.ops import OpSpec, op_spec, spec_of

_Specs = Callable[[str], OpSpec | None]


def decode_model(proto: Message, *, text: bool = False, files: Files | None = None) -> Model:
    """The model in a GraphDef, MetaGraphDef or SavedModel message of our own pool."""
    files = files or Files()
    if proto.DESCRIPTOR.name == "SavedModel":
        metas = tuple(decode_metagraph(meta, meta.graph_def) for meta in proto.meta_graphs)
        return Model("savedmodel", metas, text, files, proto)
    if proto.DESCRIPTOR.name == "MetaGraphDef":
        return Model("metagraph", (decode_metagraph(proto, proto.graph_def),), text, files, proto)
    return Model("graphdef", (decode_metagraph(MetaGraphDef(), proto),), text, files, proto)


def decode_metagraph(proto: Message, graph_def: Message) -> MetaGraph:
    library = {function.signature.name: function for function in graph_def.library.function}
    stripped = {op.name: op for op in proto.meta_info_def.stripped_op_list.op}

    @cache
    def specs(op: str) -> OpSpec | None:
        if op in library:
            return spec_of(library[op].signature)
        # The runtime goes by its own definition, which knows defaults added since the export.
        return op_spec(op) or (spec_of(stripped[op]) if op in stripped else None)

    nodes = [_node(node, specs) for node in graph_def.node]
    by_name, duplicates = _by_name(nodes)

    @cache
    def resolve(text: str) -> tuple[Ref, ...]:
        ref = Ref.parse(text)
        return (Ref(intern(ref.node), ref.port),)

    for node in nodes:
        _connect(node, resolve)
    graph = _as_read(Graph("", by_name, duplicates=duplicates, source=graph_def))
    functions = {name: _function(function, specs) for name, function in library.items()}
    return MetaGraph(graph, functions, tuple(proto.meta_info_def.tags), proto, graph_def)


def _function(proto: Message, specs: _Specs) -> Graph:
    signature = proto.signature
    body = [_node(node, specs) for node in proto.node_def]
    nodes, duplicates = _by_name([*_arguments(proto), *body])

    @cache
    def resolve(text: str) -> tuple[Ref, ...]:
        return _function_refs(text, nodes)

    for node in body:
        _connect(node, resolve)
    returned = dict(proto.ret)
    results = tuple(
        Result(arg.name, arg.type, next(iter(resolve(returned.get(arg.name, ""))), Ref("")))
        for arg in signature.output_arg
    )
    controls = dict(sorted(proto.control_ret.items()))
    args = tuple(arg.name for arg in signature.input_arg)
    attrs = BorrowedAttrs(proto.attr)
    return _as_read(Graph(signature.name, nodes, args, results, controls, attrs, duplicates, proto))


def _arguments(proto: Message) -> Iterator[Node]:
    """Each argument as a node, whose `_output_shapes` is the shape that the function declares."""
    count = len(proto.signature.input_arg)
    shapes = proto.attr["_input_shapes"].list.shape if "_input_shapes" in proto.attr else ()
    for index, arg in enumerate(proto.signature.input_arg):
        attrs = dict(proto.arg_attr[index].attr) if index in proto.arg_attr else {}
        if "_output_shapes" not in attrs and len(shapes) == count:
            attrs["_output_shapes"] = declared = encode_attr((), "list(shape)")
            declared.list.shape.append(shapes[index])
        attrs["T"] = _type_attr(arg.type)
        yield Node(arg.name, ARG, (), (), "", attrs, op_spec(ARG), None, arg)


@cache
def _type_attr(dtype: int) -> Message:
    return encode_attr(dtype, "type")


def _function_refs(text: str, nodes: Mapping[str, Node]) -> tuple[Ref, ...]:
    """The tensors behind `argument`, `node:output:index`, or a whole list, `node:output`."""
    name, _, spelling = text.partition(":")
    name = intern(name)
    if not spelling:
        return (Ref(name),)
    output, _, index = spelling.partition(":")
    node = nodes.get(name)
    first = 0
    outputs = node.spec.outputs if node and node.spec else ()
    for arg in outputs:
        count = 1
        if node and (arg.number_attr or arg.type_list_attr):
            count = len(node.output_dtypes() if len(outputs) == 1 else node.types.of(arg))
        if arg.name == output:
            if not index:
                return tuple(Ref(name, first + offset) for offset in range(count))
            if index.isdecimal() and len(index) < 10 and int(index) < count:
                return (Ref(name, first + int(index)),)
        first += count
    return (Ref(name, 0, spelling),)


def _node(proto: Message, specs: _Specs) -> Node:
    origin = None
    if proto.HasField("experimental_debug_info"):
        info = proto.experimental_debug_info
        if info.original_node_names:
            origin = Origin(next(iter(info.original_func_names), ""), info.original_node_names[0])
    # A name is looked up dozens of times, and one string for all its uses spares comparing them.
    name, op, attrs = intern(proto.name), intern(proto.op), BorrowedAttrs(proto.attr)
    return Node(name, op, (), (), proto.device, attrs, specs(op), origin, proto)


def _connect(node: Node, resolve: Callable[[str], tuple[Ref, ...]]) -> None:
    """Finish a node that nobody else has seen yet; its inputs need every other node first."""
    inputs: list[Ref] = []
    controls = []
    for text in node.source.input if node.source else ():
        if text.startswith("^"):
            controls.append(intern(text[1:]))
        else:
            inputs += resolve(text)
    object.__setattr__(node, "inputs", tuple(inputs))
    object.__setattr__(node, "controls", tuple(controls))


def _by_name(nodes: Iterable[Node]) -> tuple[dict[str, Node], tuple[Node, ...]]:
    by_name: dict[str, Node] = {}
    duplicates = tuple(node for node in nodes if by_name.setdefault(node.name, node) is not node)
    return by_name, duplicates


def _as_read(graph: Graph) -> Graph:
    object.__setattr__(graph, "edited", False)
    return graph
