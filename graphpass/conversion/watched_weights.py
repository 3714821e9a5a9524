"""Refuse a request once Python has assigned to a variable of which a TPU keeps a copy.

`tf.saved_model.load` offers every variable, and nothing tells a graph of an assignment. So under
that loader each request compares a hash of the weights with that of the first request.
"""

from collections.abc import Sequence

from graphpass.conversion.indexing import all_equal, reshaped
from graphpass.conversion.mirrored_weights import add_call
from graphpass.conversion.outline import Call, Caller, CallSite
from graphpass.conversion.routes import add_route, first_seen, loader_index
from graphpass.ir import Graph, Ref
from graphpass.ir.edit import Builder, Names
from graphpass.ir.marks import LOWER_TO_SWITCH, WATCHES_ATTR
from graphpass.schema import dtypes
from graphpass.schema.dtypes import FLOAT32, INT32, UINT8

_CHANGED = (
    "a variable was assigned after the first request, and the TPU keeps its old value; change the "
    "original model, and convert that again"
)
_NO_GRADIENT = "this model computes with copies of its variables; train the original model"


def call_watched(key: str, has_mirrors: bool, caller: Caller, at: CallSite) -> Call:
    """What `caller` builds, behind the comparison. `has_mirrors` says that the model makes the
    copies itself, and not only the runtime. A gradient would then miss the variables."""
    variables, builder = at.placement.site.variables, at.builder.within("weights")
    handles = [ref for ref in at.subgraph.inputs if ref.node in variables]
    functions = _watch(at.name, key, [variables[ref.node] for ref in handles])
    marks = {} if has_mirrors else {WATCHES_ATTR: True}
    given = [at.resolve(ref) for ref in handles]
    watched = add_call(builder, functions[0], given, at.controls, "unchanged", **marks)
    call = caller(at._replace(controls=[watched.node]))
    results = list(call.results)
    for port, dtype in enumerate(map(at.placement.site.graph.dtype, at.subgraph.outputs)):
        if has_mirrors and dtype in dtypes.FLOATS:
            # TensorFlow asks only for the gradients of what it sees to follow from a variable.
            tied = builder.add("IdentityN", results[port], watched, T=[dtype, FLOAT32])
            results[port] = builder.add("PreventGradient", tied, T=dtype, message=_NO_GRADIENT)
    return Call(results, call.done, [*call.functions, *functions], [*call.exits, watched.node])


def _watch(name: str, key: str, held: Sequence[int]) -> list[Graph]:
    """The function to call, and its two ways."""
    ways = []
    for way in ("trust", "compare"):
        builder = Builder(Names())
        handles = [builder.argument("weight", dtypes.RESOURCE) for _ in held]
        checks = [_compare(builder, f"{name}_{key}", handles, held)] if way == "compare" else []
        done = builder.add("Identity", builder.constant(0, FLOAT32), controls=checks, T=FLOAT32)
        ways.append(builder.function(f"{name}_{way}", [(done, FLOAT32)], checks))
    builder = Builder(Names())
    handles = [builder.argument("weight", dtypes.RESOURCE) for _ in held]
    route = add_route(builder, loader_index(builder), ways, handles)
    # Lowered, it would cost a session a Switch and some dead nodes for each weight.
    builder.nodes[-1] = builder.nodes[-1].without_attrs(LOWER_TO_SWITCH)
    return [builder.function(f"{name}_watch", [(Ref(route), FLOAT32)], [route]), *ways]


def _compare(builder: Builder, name: str, handles: Sequence[Ref], held: Sequence[int]) -> str:
    method = builder.constant(b"farmhash64", dtypes.STRING)

    def hashed(tensor: Ref, dtype: int) -> Ref:
        row = builder.add("ExpandDims", tensor, builder.constant(0), T=dtype)
        return builder.add("Fingerprint", row, method, T=dtype)

    each = [
        hashed(builder.add("ReadVariableOp", handle, dtype=dtype), dtype)
        for handle, dtype in zip(handles, held, strict=True)
    ]
    whole = hashed(builder.add("Pack", *each, N=len(each), T=UINT8), UINT8)
    now = builder.add("Bitcast", reshaped(builder, whole, UINT8, 2, 4), T=UINT8, type=INT32)
    holds = all_equal(builder, now, first_seen(builder, f"{name}_weights", now, 2))
    message = builder.constant(_CHANGED.encode(), dtypes.STRING)
    return builder.add("Assert", holds, message, T=[dtypes.STRING]).node
