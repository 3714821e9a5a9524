"""The `copy-fed-outputs` pass."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphpass.edit.context import PassContext
from graphpass.edit.metagraph_def import with_metagraph_def
from graphpass.ir import Model, Ref
from graphpass.ir.edit import Builder, Names
from graphpass.messages.wording import listed
from graphpass.schema import dtypes
from graphpass.schema.messages import Message
from graphpass.transforms.outcome import Outcome

_SPARSE_NAMES = ("indices_tensor_name", "values_tensor_name", "dense_shape_tensor_name")


def copy_fed_outputs(context: PassContext) -> Outcome:
    """Put an Identity on each output that is also an input, which the C++ session refuses.

    The signature keeps its keys, and names the new tensor.
    """
    both = {s.name: [ref for ref in s.fetched if ref in s.fed] for s in context.chosen if s.name}
    if not (refs := dict.fromkeys(ref for refs in both.values() for ref in refs)):
        return Outcome(context.model, "no signature fetches a tensor that it feeds")
    return Outcome(with_outputs_copied(context.model, both), f"copied {listed(map(str, refs))}")


def with_outputs_copied(model: Model, outputs: Mapping[str, Sequence[Ref]]) -> Model:
    """Each named signature fetches an Identity of these tensors in their place."""
    meta, graph = model.metagraphs[0], model.metagraphs[0].graph
    builder = Builder(Names(graph.nodes))
    copies = {
        ref: builder.add("Identity", ref, name=f"{ref.node}/copy", T=dtypes.base(graph.dtype(ref)))
        for ref in dict.fromkeys(ref for refs in outputs.values() for ref in refs)
    }

    def rename(proto: Message) -> None:
        for name, refs in outputs.items():
            infos = list(proto.signature_def[name].outputs.values())
            for info in infos:
                infos += info.composite_tensor.components
                for holder, field in [
                    (info, "name"),
                    *((info.coo_sparse, f) for f in _SPARSE_NAMES),
                ]:
                    if (ref := Ref.parse(getattr(holder, field))) in refs:
                        setattr(holder, field, str(copies[ref]))

    new = meta.with_graphs([graph.with_nodes([*graph.nodes.values(), *builder.nodes])])
    return with_metagraph_def(replace(model, metagraphs=(new,)), rename)
