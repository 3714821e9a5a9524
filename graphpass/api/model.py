"""`graphpass.Model`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphpass import ir
from graphpass.ir.encode import encode_graph_def
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable

if TYPE_CHECKING:
    import networkx as nx


class Model(ir.Model):
    """A GraphDef, MetaGraph or SavedModel. It never changes; a rewrite returns a new one.

    Weights and assets stay in the files they were read from until `save` copies them.
    """

    def to_graph_def(self, *, tags: str | list[str] | None = None) -> Any:
        """TensorFlow's own `GraphDef` for one MetaGraph. This imports TensorFlow."""
        from tensorflow.core.framework.graph_pb2 import GraphDef

        content = encode_graph_def(self.metagraph(tags)).SerializeToString(deterministic=True)
        return GraphDef.FromString(content)

    def to_networkx(
        self, *, tags: str | list[str] | None = None, function: str | None = None
    ) -> "nx.DiGraph[str]":
        """The top-level graph, or one function, with a vertex for each node name.

        Vertices carry `op`, `device` and `attrs`. Edges carry `ports`, the (output, input)
        pairs that they stand for, and `control`.
        """
        from graphpass.ir.view import digraph

        meta = self.metagraph(tags)
        if function is not None and function not in meta.functions:
            raise OptionError(
                f"{self.label} has no function {printable(function)}; `inspect` lists them"
            )
        return digraph(meta.functions[function] if function else meta.graph)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Write the model in the kind it was read in, whole or not at all."""
        from graphpass.io.write import save_model

        return save_model(self, Path(path), force=force)


def public(model: ir.Model) -> Model:
    """`model` with the methods above. What a rewrite makes of it has them too."""
    if isinstance(model, Model):
        return model
    return Model(model.kind, model.metagraphs, model.text, model.files, model.source, model.edits)
