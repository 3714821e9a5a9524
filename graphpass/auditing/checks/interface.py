"""Structure: signatures and the object graph, which tell loaders what to run."""

from collections import Counter
from collections.abc import Iterator

from graphpass.analysis.flow import Frame
from graphpass.analysis.startup import has_init_op
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.hit import Hit, at
from graphpass.auditing.rule import EXPORT_AGAIN, rule, transform
from graphpass.ir import Graph, Ref, Signature, TensorInfo
from graphpass.ir.marks import is_noinline, must_compile
from graphpass.ir.metagraph import INIT_SIGNATURE
from graphpass.schema import dtypes
from graphpass.schema.families import PLACEHOLDER_OPS


@rule("STR011", "error", EXPORT_AGAIN)
def broken_signature(subject: AuditedGraph) -> Iterator[Hit]:
    """A signature, the saver, an init op or an asset names a tensor that cannot serve as one.

    Loading fails, or every request to that signature does. The tensor may not exist, or stand
    inside a loop's frame. The C++ session also refuses a tensor that is both fed and fetched, which
    Python's hides. One tensor under two input keys is a warning, as a request may give only one of
    them. A signature that declares another dtype than its tensor has is a warning: clients that
    believe it are refused. So is an output that only one branch of a Switch computes.
    """
    meta, top = subject.meta, subject.meta.graph
    for name, signature in subject.signatures.items():
        for side, infos in (("input", signature.inputs), ("output", signature.outputs)):
            for key, info in infos.items():
                yield from _port_faults(top, f"{side} {key} of signature {name}", info)
        yield from _session_faults(subject, signature) if name else ()
    saver = meta.source.saver_def
    named = [("the init op", name) for name in meta.init_nodes]
    named += [(f"the asset {file}", ref.node) for ref, file in meta.assets]
    if subject.model.files.checkpoint is not None and saver.restore_op_name:
        named += [("the saver", Ref.parse(saver.restore_op_name).node)]
        named += [("the saver", Ref.parse(saver.filename_tensor_name).node)]
    for key in (
        ("saved_model_main_op", "legacy_init_op")
        if INIT_SIGNATURE not in meta.source.signature_def
        else ()
    ):
        if key in meta.source.collection_def and subject.model.kind == "savedmodel":
            if (count := len(meta.collection_nodes(key))) != 1:
                yield Hit(f"the collection {key} lists {count} init ops, and a loader takes one")
            break
    for what, name in named:
        if name not in top.nodes:
            yield Hit(f"{what} names the node {name}, which does not exist", "", name)


@rule(
    "STR012",
    "error",
    "Add the placeholder to the signature's inputs, or fix its value with "
    f"{transform('bind(NAME=VALUE)')}.",
)
def unfed_placeholder(subject: AuditedGraph) -> Iterator[Hit]:
    """A signature needs a placeholder that is not among its inputs, or loading needs one.

    Every request fails with "You must feed a value for placeholder tensor". A Keras learning phase
    or a dropout rate is the usual cause. A loader feeds only the checkpoint's path and the assets,
    and nothing feeds a placeholder inside a function.
    """
    top = subject.meta.graph
    assets = {ref.node for ref, _ in subject.meta.assets}
    for name, signature in subject.signatures.items():
        fed = assets | {ref.node for ref in signature.fed}
        if not fed <= top.nodes.keys():
            continue
        for node in subject.requests[name].own:
            if node.op in ("Placeholder", "PlaceholderV2") and node.name not in fed:
                yield at(top, node, f"signature {name} needs this placeholder and does not feed it")
    for graph, node in subject.nodes_of("Placeholder", "PlaceholderV2"):
        if graph.name in subject.serving.paths and node in subject.library.live(graph):
            fix = "Make that tensor an input of the signature, as the pass `feed` does."
            yield at(graph, node, "nothing can feed a placeholder inside a function", fix=fix)
    meta, paths = subject.meta, {ref for ref, _ in subject.meta.assets}
    filename = Ref.parse(meta.source.saver_def.filename_tensor_name)
    steps = [("the init op", meta.init_nodes * has_init_op(meta), paths)]
    if subject.model.files.checkpoint is not None:
        steps.append(("the restore op", meta.restore_nodes, {filename, *paths}))
    for what, roots, given in steps:
        needed = top.upstream(roots, given) - {ref.node for ref in given}
        for graph, node in subject.nodes_of("Placeholder", "PlaceholderV2"):
            if graph is top and node.name in needed:
                fix = "Export the model so that loading does not depend on a request's inputs."
                message = f"{what} needs this placeholder, and a loader does not feed it"
                yield at(top, node, message, None if subject.is_servable else "warning", fix)


@rule("STR026", "error", "Make the change with `graphpass transform`, which keeps both in step.")
def loaders_disagree(subject: AuditedGraph) -> Iterator[Hit]:
    """TF Serving computes something around a signature's function, which Python does not.

    A session runs the top-level graph. `tf.saved_model.load` calls the function alone, so after an
    edit of the top-level graph the two give different answers, and nothing fails.
    """
    meta, top = subject.meta, subject.meta.graph
    for name, signature in subject.signatures.items():
        function = meta.functions.get(meta.signature_functions.get(name, ""))
        own = subject.requests[name].own
        calls = [node for node in own if function and meta.callee(node) is function]
        if not function or len(calls) != 1:
            continue
        bound = meta.source.object_graph_def.concrete_functions.get(function.name)
        given = calls[0].inputs[: len(function.args) - len(bound.bound_inputs if bound else ())]
        strays = [ref for ref in map(top.copied_from, given) if ref not in signature.fed]
        strays += (r for r in map(top.copied_from, signature.fetched) if r.node != calls[0].name)
        for ref in (ref for ref in strays if ref.node in top.nodes):
            if top.nodes[ref.node].op not in PLACEHOLDER_OPS:
                message = f"tf.saved_model.load does not run this node for signature {name}"
                yield at(top, top.nodes[ref.node], message)


def _session_faults(subject: AuditedGraph, signature: Signature) -> Iterator[Hit]:
    top, name = subject.meta.graph, signature.name
    frames, fed = subject.frames.get(top, {}), Counter[Ref]()
    fed.update(ref for info in signature.inputs.values() for ref in info.refs)
    for ref in (ref for ref, count in fed.items() if count > 1):
        yield Hit(f"signature {name} feeds {ref} under several keys", "", ref.node, "warning")
    for ref in (*signature.fed, *signature.fetched):
        if frames.get(ref.node):
            message = f"signature {name} names {ref}, which stands inside a loop's frame"
            yield Hit(message, "", ref.node, fix="Name a tensor before or after the loop.")
    for ref in (ref for ref in signature.fetched if ref.node in top.nodes):
        node = top.nodes[ref.node]
        if ref in fed:
            message = f"signature {name} both feeds and fetches {ref}"
            yield at(top, node, message, repair="copy-fed-outputs")
        elif not frames.get(ref.node) and subject.is_guarded(Frame(subject.meta, top), node):
            message = f"signature {name} fetches {ref}, which only one branch computes"
            yield at(top, node, message, "warning", "Fetch the result of the conditional.")


def _port_faults(top: Graph, what: str, info: TensorInfo) -> Iterator[Hit]:
    for ref in info.refs:
        node = top.nodes.get(ref.node)
        # Training and evaluation signatures name ops that have no outputs.
        if node is None or (node.spec and ref.port >= max(1, len(node.output_dtypes()))):
            yield Hit(f"{what} names {ref}, which does not exist", "", ref.node)
        elif info.encoding == "dense":
            declared, actual = dtypes.base(info.dtype), dtypes.base(top.dtype(ref))
            if declared and actual and declared != actual:
                message = f"{what} is declared {dtypes.name(declared)}, and is "
                yield at(top, node, message + dtypes.name(actual), "warning")


@rule(
    "STR019",
    "error",
    "Convert or lower the original again. In another model, pass the tensor to the call through "
    "an Identity with the attribute `_grappler_do_not_remove`.",
)
def fed_tensor_still_computed(subject: AuditedGraph) -> Iterator[Hit]:
    """A signature feeds a computed tensor to a call, which then runs what the feed should replace.

    When a session inlines a top-level call that takes a variable, the call waits for the nodes of
    all its inputs, fed or not. The request then fails with "You must feed a value for placeholder
    tensor", for an input of another signature.
    """
    meta, top = subject.meta, subject.meta.graph
    assets = {ref.node for ref, _ in meta.assets}
    # A session does not inline the top-level calls of a TPU model.
    for name, signature in () if subject.clusters else subject.signatures.items():
        fed = set(signature.fed)
        given = assets | {ref.node for ref in fed}
        computed = {r for r in fed if r.node in top.nodes and top.nodes[r.node].inputs}
        for call in subject.requests[name].own if computed else ():
            callee = meta.callee(call)
            if callee is None or call.controls or dtypes.RESOURCE not in call.input_dtypes():
                continue
            if must_compile(call) or is_noinline(callee):
                continue
            for ref in (ref for ref in call.inputs if ref in computed):
                behind = (top.nodes[n] for n in top.upstream([ref.node], fed) - given)
                if unfed := sorted(n.name for n in behind if n.op in PLACEHOLDER_OPS):
                    message = f"signature {name} feeds {ref}, and this call still needs {unfed[0]}"
                    yield at(top, call, message)
