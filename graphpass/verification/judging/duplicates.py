"""Signatures that only give another name to the same function, as in every Keras 3 export."""

from graphpass.analysis.flow import Frame, FrameTensor, source
from graphpass.ir import Ref
from graphpass.verification.feeds.ports import Entry
from graphpass.verification.running.subject import SelectedModel


def duplicates(before: SelectedModel, after: SelectedModel) -> dict[str, str]:
    """For each entry that computes as an earlier one does in both models, the earlier one."""
    first: dict[object, str] = {}
    found = {}
    for name in before.entries:
        if name in after.entries and not before.writing_outputs[name]:
            key = tuple(_outline(side, side.entries[name]) for side in (before, after))
            if first.setdefault(key, name) != name:
                found[name] = first[key]
    return found


def _outline(subject: SelectedModel, entry: Entry) -> object:
    """What the entry takes, the node that computes each output, and what that node is given."""
    top = Frame(subject.meta, subject.meta.graph)
    sources = {
        key: source(FrameTensor(top, port.ref), exact=True)
        for key, port in sorted(entry.outputs.items())
    }
    takes = tuple((key, port.dtype, port.shape) for key, port in sorted(entry.inputs.items()))
    keys = {port.ref: key for key, port in entry.inputs.items()}
    frames = dict.fromkeys(tensor.frame for tensor in sources.values())
    given = (
        source(FrameTensor(frame, Ref(arg)), exact=True)
        for frame in frames
        for arg in frame.graph.args
    )
    return (
        takes,
        tuple((key, t.frame.graph.name, t.ref) for key, t in sources.items()),
        tuple((t.frame is top and keys.get(t.ref)) or (t.frame.graph.name, t.ref) for t in given),
    )
