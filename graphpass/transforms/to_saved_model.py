"""The `to-saved-model` pass."""

from dataclasses import replace

from graphpass import edit
from graphpass.analysis import startup
from graphpass.edit.context import PassContext, location
from graphpass.edit.trimming import require_entry
from graphpass.edit.weights import checkpoint_of
from graphpass.io.new_files import with_new_files
from graphpass.ir import Model
from graphpass.ir.decode import decode_model
from graphpass.ir.edit import Names
from graphpass.ir.encode import encode_model
from graphpass.messages.errors import NotApplicableError, OptionError
from graphpass.messages.wording import listed
from graphpass.ops import Trait, has
from graphpass.schema.families import VARIABLE_OPS
from graphpass.schema.messages import message_class
from graphpass.transforms.outcome import Outcome


def to_saved_model(
    context: PassContext, *, signature: str = "serving_default", tags: str = "serve"
) -> Outcome:
    """Wrap a frozen graph or a MetaGraph as a SavedModel, for TF Serving and `tf.saved_model.load`.

    `--inputs` and `--outputs` give its `signature`; by default they are the placeholders and the
    ends of the graph. `x:0` gets the key `x`. A MetaGraph's checkpoint comes along, and loading
    fills the tables.
    """
    source, (chosen, *_) = context.model, context.chosen
    if source.kind == "savedmodel" and context.meta.signatures:
        return Outcome(source, "it is a SavedModel already")
    require_entry(context)
    if not (names := [tag.strip() for tag in tags.strip("[]()").split(",") if tag.strip()]):
        raise OptionError("tags is empty; give one, such as serve")
    wrapped = source if source.kind == "savedmodel" else _wrapped(context, names)
    faces = edit.interfaces(inner := replace(context, model=wrapped))
    for face in faces:
        face.name = face.name or signature
        for ports in (face.inputs, face.outputs) if not chosen.name else ():
            renamed = {key.replace(":", "_"): ports.pop(key) for key in [*ports]}
            ports.update(renamed)
    model = edit.apply_interfaces(inner, faces)
    # The wrapping is checked with the signature, as one change.
    *earlier, last = model.edits
    model = replace(
        model, edits=(*earlier, last._replace(source=source, flat=source, before=source))
    )
    face = faces[0]
    return Outcome(
        model, f"signature {face.name} takes {listed(face.inputs)} and gives {listed(face.outputs)}"
    )


def _wrapped(context: PassContext, tags: list[str]) -> Model:
    source, graph = context.model, context.meta.graph
    steps = startup.initializers(source, context.meta, context.chosen)
    _require_values(context, steps)
    proto = message_class("tensorflow.SavedModel")(saved_model_schema_version=1)
    meta = proto.meta_graphs.add()
    (meta if source.kind == "metagraph" else meta.graph_def).CopyFrom(encode_model(source))
    meta.meta_info_def.tags[:] = tags
    if not source.files.checkpoint:
        meta.ClearField("saver_def")
    if steps:
        name = Names(graph.nodes).fresh("init_all")
        meta.graph_def.node.add(name=name, op="NoOp", input=[f"^{step}" for step in steps])
        meta.collection_def["saved_model_main_op"].node_list.value[:] = [name]
    read = decode_model(proto)
    model = replace(source, kind=read.kind, metagraphs=read.metagraphs, source=proto, text=False)
    if not source.files.checkpoint:
        return model
    checkpoint_of(source)
    return with_new_files(model, {})


def _require_values(context: PassContext, steps: list[str]) -> None:
    """An initial value that is drawn at random is no trained weight."""
    meta, graph = context.meta, context.meta.graph
    filled = graph.upstream([*steps, *meta.restore_nodes * bool(context.model.files.checkpoint)])
    drawn = graph.downstream(meta.nodes_running(lambda node: has(node.op, Trait.RANDOM)))
    unfit = [graph.nodes[step].inputs[0].node for step in steps if step in drawn]
    unfit += (
        n for n in graph.in_order(context.served - filled) if graph.nodes[n].op in VARIABLE_OPS
    )
    for name in unfit:
        raise NotApplicableError(
            f"no checkpoint holds {location(graph, graph.nodes[name])}; give the frozen graph, or "
            "the .meta file with its checkpoint beside it"
        )
