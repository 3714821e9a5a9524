"""The `unfuse-grouped-convs` pass."""

from graphpass.auditing.fusion import grouped_fusions
from graphpass.edit.context import PassContext
from graphpass.messages.wording import counted
from graphpass.transforms.fusion_guards import fusions, guarded
from graphpass.transforms.outcome import Outcome


def unfuse_grouped_convs(context: PassContext) -> Outcome:
    """Keep TensorFlow from fusing a grouped Conv2D with its bias or batch norm.

    The fused CPU kernel refuses groups unless oneDNN is on. An Identity that Grappler may not
    remove goes between the two.
    """
    if not (found := fusions(context, grouped_fusions)):
        return Outcome(context.model, "no request runs a grouped Conv2D that would be fused")
    summary = f"kept {counted(len(found), 'grouped convolution')} from being fused"
    return Outcome(guarded(context, found), summary)
