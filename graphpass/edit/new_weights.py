"""Other values for a model's variables."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from graphpass.edit.building import constant
from graphpass.edit.context import context_of
from graphpass.edit.inlining import ModelT
from graphpass.edit.saver import restored
from graphpass.edit.views import Node, ir_node
from graphpass.edit.weights import checkpoint_of, stored_value, stored_variables
from graphpass.io.new_files import NewTensor, with_new_files
from graphpass.io.tensor_data import constant_elements
from graphpass.messages.errors import NotApplicableError
from graphpass.messages.wording import shape_text
from graphpass.schema import dtypes


def with_weights(model: ModelT, values: Mapping[Node, Any]) -> ModelT:
    """The SavedModel with these values in its checkpoint, for variables that `weights` lists.

    Each keeps its dtype and its shape.
    """
    if not values:
        return model
    meta = context_of(model).meta
    if model.kind != "savedmodel":
        raise NotApplicableError(
            "only a SavedModel's weights can be written; put `-p to-saved-model` first"
        )
    stored, tensors = stored_variables(meta.graph, restored(meta)), {}
    for node, value in values.items():
        if node.function or (tensor := stored.get(node.name)) is None:
            raise ValueError(f"{node!r} is no variable that the checkpoint fills")
        if tensor.part:
            raise NotApplicableError(f"{node.location} is a slice of a partitioned variable")
        shape = stored_value(checkpoint_of(model), tensor, checked=False).shape
        if np.shape(value) != shape:
            raise ValueError(
                f"{node!r} has shape {shape_text(shape)}, not {shape_text(np.shape(value))}"
            )
        proto = ir_node(constant(value, dtypes.name(tensor.dtype))).attrs["value"].tensor
        tensors[tensor.key] = NewTensor(
            np.reshape(cast(Any, constant_elements(proto)), shape), tensor.dtype
        )
    return cast(ModelT, with_new_files(model, tensors))
