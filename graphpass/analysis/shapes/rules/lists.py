"""TensorLists, and the TensorArrays that came before them.

A list is usually declared with an open batch dimension, which only the elements written to it
settle. So a new list is `blank`, and takes on the shape of what it is given.
"""

from graphpass.analysis.shapes.dims import Dim, Dims, add, as_size, best, multiply, subtract
from graphpass.analysis.shapes.facts import SCALAR, Fact, best_shape, common_dims, shaped, valued
from graphpass.analysis.shapes.step import Rule, Step, Unknowable, each


def new_list(declared: Fact, length: Dim) -> Fact:
    """A list with nothing written, from its `element_shape` operand."""
    if declared.shape == ():
        return Fact((), element=Fact(), length=length, blank=True)
    if declared.value is None:
        return _list(None, length)
    blank = -1 in declared.value and None not in declared.value
    return Fact((), element=Fact(tuple(map(as_size, declared.value))), length=length, blank=blank)


def written(before: Fact, item: Dims | None, length: Dim) -> Fact:
    """A list after elements of shape `item` were put into it."""
    held = (before.element or Fact()).shape
    return _list(best_shape(item, held) if before.blank else common_dims(held, item), length)


def read(source: Fact, wanted: Fact) -> Dims | None:
    """The shape of an element, as read with an `element_shape` operand.

    An element that was never written reads as zeros, whose shape the operand completes. So only
    where the operand is seen to be open does the list have the last word.
    """
    held = (source.element or Fact()).shape
    if wanted.shape == ():
        return held
    if wanted.value is None:
        return None if held is None else (None,) * len(held)
    held = held or (None,) * len(wanted.value)
    return tuple(
        dim if asked == -1 else asked for dim, asked in zip(held, wanted.value, strict=True)
    )


def from_tensor(step: Step) -> Fact:
    shape = step.shape(0)
    return _list(shape[1:], shape[0])


def set_item(step: Step) -> Fact:
    before = step.inputs[0]
    grows = step.flag("resize_if_index_out_of_bounds")
    return written(before, step.inputs[2].shape, None if grows else before.length)


def push_back(step: Step) -> Fact:
    before = step.inputs[0]
    return written(before, step.inputs[1].shape, add(before.length, 1))


def pop_back(step: Step) -> list[Fact]:
    before = step.inputs[0]
    after = Fact((), None, before.element, subtract(before.length, 1), before.blank)
    return [after, Fact(read(before, step.inputs[1]))]


def scatter_into(step: Step) -> Fact:
    shape = step.inputs[1].shape
    return written(step.inputs[0], shape and shape[1:], None)


def stack(step: Step) -> Fact:
    length = best(step.inputs[0].length, as_size(step.number("num_elements")))
    return _stacked(length, read(step.inputs[0], step.inputs[1]))


def gather(step: Step) -> Fact:
    return _stacked(step.ranked(1, 1)[0], read(step.inputs[0], step.inputs[2]))


def concat(step: Step) -> list[Fact]:
    source = step.inputs[0]
    shape = read(source, step.inputs[1])
    # Elements that were never written take their leading size from a further operand.
    if not shape or step.inputs[2].shape != (0,):
        raise Unknowable
    return [shaped(multiply(source.length, shape[0]), *shape[1:]), shaped(source.length)]


def new_array(step: Step) -> list[Fact]:
    return [Fact((2,), element=Fact(step.declared("element_shape"))), SCALAR]


def gather_array(step: Step) -> Fact:
    shape = best_shape(step.held(0).shape, step.declared("element_shape"))
    return _stacked(step.ranked(1, 1)[0], shape)


def _list(element: Dims | None, length: Dim) -> Fact:
    return Fact((), element=Fact(element), length=length)


def _stacked(length: Dim, element: Dims | None) -> Fact:
    return Fact(None if element is None else (length, *element))


RULES: dict[str, Rule] = {
    "TensorListReserve": lambda step: new_list(step.inputs[0], step.size(1)),
    "EmptyTensorList": lambda step: new_list(step.inputs[0], 0),
    "TensorListFromTensor": from_tensor,
    "TensorListSetItem": set_item,
    "TensorListPushBack": push_back,
    "TensorListPopBack": pop_back,
    "TensorListScatterIntoExistingList": scatter_into,
    "TensorListGetItem": lambda step: Fact(read(step.inputs[0], step.inputs[2])),
    "TensorListStack": stack,
    "TensorListGather": gather,
    "TensorListConcatV2": concat,
    "TensorListLength": lambda step: valued((), [step.inputs[0].length]),
    "TensorArrayV3": new_array,
    "TensorArrayReadV3": lambda step: step.held(0),
    "TensorArrayGatherV3": gather_array,
    **each(
        "TensorArrayScatterV3 TensorArraySizeV3 TensorArraySplitV3 TensorArrayWriteV3",
        lambda step: SCALAR,
    ),
}
