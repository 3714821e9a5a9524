"""The `unfuse` pass."""

from graphpass.auditing.fusion import wrong_fusions
from graphpass.edit.context import PassContext
from graphpass.messages.wording import counted
from graphpass.transforms.fusion_guards import fusions, guarded
from graphpass.transforms.outcome import Outcome


def unfuse(context: PassContext) -> Outcome:
    """Keep TensorFlow from the fusions that change a model's answers.

    The model then answers as its ops say, which is how it answers with fusion off, and it is
    verified against that. After any other pass, a fusion that the pass made possible is prevented
    in the same way.
    """
    if not (found := fusions(context, wrong_fusions)):
        return Outcome(context.model, "no fusion changes an answer")
    summary = f"kept {counted(len(found), 'node')} from being fused"
    return Outcome(guarded(context, found), summary, mends_fusion=True)
