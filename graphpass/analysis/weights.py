"""The weights that a cluster holds: the variables that it reads, and its constants."""

from graphpass.analysis.placement import Placement
from graphpass.ir import Ref
from graphpass.schema import dtypes


def weight_shape(placement: Placement, ref: Ref) -> tuple[int, ...] | None:
    """The shape of a tensor, or of the variable behind a handle, if every size is known."""
    fact = placement.shapes[ref]
    is_handle = placement.site.graph.dtype(ref) == dtypes.RESOURCE
    shape = (fact.element and fact.element.shape) if is_handle else fact.shape
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if sizes == shape else None
