"""A model as a session runs it, in TF Serving or in TF1: restore, initialise, feed and fetch."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial

from graphpass.analysis.selection import signature_shape
from graphpass.ir import MetaGraph, Ref, Signature, TensorInfo
from graphpass.ir.attrs import Shape, admits
from graphpass.messages.wording import printable, shape_text
from graphpass.proof.interpreter import Frame, Interpreter
from graphpass.proof.loaded import Execution, Loaded, ReadModel
from graphpass.proof.trace import FREE, Traced
from graphpass.schema import dtypes

# The shape of each part of each input of a signature, by key and position.
Shapes = Mapping[tuple[str, int], Shape]


def input_shapes(meta: MetaGraph, signature: Signature) -> Shapes:
    """What a request may feed."""
    return {
        (key, part): signature_shape(meta, info, ref)
        for key, info in signature.inputs.items()
        for part, ref in enumerate(info.refs)
    }


def interface_changes(
    before: tuple[MetaGraph, Signature], after: tuple[MetaGraph, Signature]
) -> Iterator[str]:
    """How a caller could tell the two signatures apart without looking at any value."""
    (old_meta, old), (new_meta, new) = before, after
    if old.name and new.name and old.method != new.method:
        yield f"its method is {printable(new.method)}, not {printable(old.method)}"
    for what, ours, theirs in (
        ("input", old.inputs, new.inputs),
        ("output", old.outputs, new.outputs),
    ):
        for key in sorted({*ours, *theirs}):
            if key not in ours or key not in theirs:
                yield f"only {'BEFORE' if key in ours else 'AFTER'} has {what} {printable(key)}"
                return
            if _form(old_meta, ours[key]) != _form(new_meta, theirs[key]):
                yield f"{what} {printable(key)} has another type"
                return
    fed = input_shapes(new_meta, new)
    for part, shape in input_shapes(old_meta, old).items():
        if not admits(fed[part], shape):
            yield f"input {printable(part[0])} takes only {shape_text(fed[part])}"
    protos = old_meta.source.signature_def, new_meta.source.signature_def
    defaults = [one[old.name].defaults for one in protos if old.name in one]
    if defaults[1:] and defaults[0] != defaults[1]:
        yield "an input has another default"


def _form(meta: MetaGraph, info: TensorInfo) -> object:
    spec = (
        info.source.composite_tensor.type_spec
        if info.encoding == "composite" and info.source
        else None
    )
    return (
        info.encoding,
        spec,
        [dtypes.base(meta.graph.dtype(ref) or info.dtype) for ref in info.refs],
    )


def in_session(
    program: ReadModel,
    signatures: Sequence[Signature],
    shapes: Mapping[str, Shapes],
    initializers: Sequence[str],
) -> tuple[Loaded, Execution]:
    """The model, and the run that loaded it. `shapes` are those of the original's inputs."""
    loaded = Loaded(program)
    for signature in signatures:
        loaded.requests[signature.name] = partial(
            _serve, program, signature, shapes[signature.name]
        )
    return loaded, loaded.load(partial(_load, program, initializers))


def input_term(program: ReadModel, keys: Hashable, shape: Shape) -> int:
    term = program.terms.number("input", (keys, shape))
    program.terms.shapes[term] = shape
    return term


def _assets(program: ReadModel) -> dict[Ref, int]:
    return {ref: program.asset(name) for ref, name in program.meta.assets}


def _load(
    program: ReadModel, initializers: Sequence[str], interpreter: Interpreter, frame: Frame
) -> Mapping[Hashable, int]:
    meta, fed, context = program.meta, _assets(program), FREE
    if program.model.files.checkpoint and meta.restore_nodes:
        path = {Ref.parse(meta.source.saver_def.filename_tensor_name): program.checkpoint.path}
        values = {ref: Traced(term) for ref, term in (fed | path).items()}
        context = interpreter.run(frame, values, (), meta.restore_nodes).context
    for step in initializers:
        values = {ref: Traced(term, context) for ref, term in fed.items()}
        context = interpreter.run(frame._replace(context=context), values, (), [step]).context
    return {}


def _serve(
    program: ReadModel, signature: Signature, shapes: Shapes, interpreter: Interpreter, frame: Frame
) -> Mapping[Hashable, int]:
    terms, parts = program.terms, dict[Ref, list[tuple[str, int]]]()
    for key, info in signature.inputs.items():
        for part, ref in enumerate(info.refs):
            parts.setdefault(ref, []).append((key, part))
    inputs = {
        ref: input_term(program, (*keys,), shapes.get(keys[0])) for ref, keys in parts.items()
    }
    # One loader gives a request the path of an asset, and another the name that the graph has.
    assets = {
        ref: terms.number("asset", terms.attrs_of(frame.graph.nodes[ref.node]), term)
        for ref, term in _assets(program).items()
        if ref.node in frame.graph.run_by(signature)
    }
    fed = {ref: Traced(term) for ref, term in (assets | inputs).items()}
    outputs, context = interpreter.run(frame, fed, signature.fetched, ())
    found = {}
    for ref, output in zip(signature.fetched, outputs, strict=True):
        term = output.term
        if interpreter.resources.is_handle(term):
            term = interpreter.resources.read(output, frame.effects).term
        if ref in inputs:
            # The C++ session refuses this.
            term = terms.number("fed and fetched", (), term)
        found[ref] = (
            terms.number("way", (), term, *output.context.guard_terms) if context.guards else term
        )
    return {
        (key, part): found[ref]
        for key, info in signature.outputs.items()
        for part, ref in enumerate(info.refs)
    }
