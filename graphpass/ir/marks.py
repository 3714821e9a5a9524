"""The attributes that say how a function, or a call of one, is to be run."""

from dataclasses import replace

from graphpass.ir.edit import identity
from graphpass.ir.graph import Graph
from graphpass.ir.node import Node, make_node
from graphpass.schema.families import CHECK_OPS

MUST_COMPILE = "_XlaMustCompile"
NOINLINE = "_noinline"
# Grappler optimises neither such a function nor those that it calls. It is tf.data's mark, and the
# only one that it heeds for this (meta_optimizer.cc).
UNOPTIMISED = "_tf_data_function"
# Grappler keeps all results of such a function, but `tf.saved_model.load` refuses the mark.
UNSPECIALISED = "_nospecialize"
# On a node that Grappler must leave where it is.
KEEP = "_grappler_do_not_remove"
# On a loop or a branch that a session is to turn into Switch and Merge.
LOWER_TO_SWITCH = "_lower_using_switch_merge"
# On a node that stood in a function which XLA had to compile: the name of that call.
COMPILED_ATTR = "_graphpass_compiled"
# On the calls that pad a request to a length bucket, and that cut a result back.
PADS_ATTR, CUTS_ATTR = "_graphpass_pads", "_graphpass_cuts"
# On an op whose indices the padding computes, which are in range for any request.
OWN_INDICES_ATTR = "_graphpass_own_indices"
# On a Case whose branches compute the same, each in its own way: through a queue, or for a loader.
ROUTES_ATTR = "_graphpass_routes"
# On the call that refuses a request if the copies that TPUPartitionedCall keeps are out of date.
WATCHES_ATTR = "_graphpass_watches"


def must_compile(holder: Graph | Node) -> bool:
    """Whether a function or a call has the mark of `jit_compile=True`."""
    return has_flag(holder, MUST_COMPILE)


def as_compiled(node: Node, call: str) -> Node:
    """`node`, marked as a part of that compiled call."""
    return without_check(node).with_attrs(**{COMPILED_ATTR: call})


def without_check(node: Node) -> Node:
    """What XLA makes of an assertion or a numeric check: nothing. Any other node stays."""
    if node.op not in CHECK_OPS:
        return node
    if node.op == "Assert":
        new = make_node(node.name, "NoOp", controls=node.controls)
    else:
        new = identity(node.name, node.inputs, node.output_dtypes(), controls=node.controls)
    return replace(new, origin=node.origin)


def is_last_resort(call: Node, function: Graph) -> bool:
    """Whether this is the way of a request that joins no queue, or that no session serves."""
    return ROUTES_ATTR in call.attrs and function.name in call.attr("branches", ())[-1:]


def is_noinline(function: Graph) -> bool:
    return has_flag(function, NOINLINE)


def has_flag(holder: Graph | Node, name: str) -> bool:
    return name in holder.attrs and bool(holder.attrs[name].b)
