"""A whole model: its MetaGraphs, and the files that travel with them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from graphpass.errors import OptionError
from graphpass.ir.encode import encode_graph_def
from graphpass.ir.metagraph import MetaGraph
from graphpass.schema.messages import Message
from graphpass.wording import printable

if TYPE_CHECKING:
    import networkx as nx

Kind: TypeAlias = Literal["graphdef", "metagraph", "savedmodel"]


@dataclass(frozen=True)
class Files:
    """Where a model was read from; all None for one that came from memory.

    `given` is the path as the user named it, and `proto` the file that holds the graph.
    `folder` is a SavedModel's folder. `checkpoint` is the prefix (for the old one-file format,
    the pattern) that a saver restores from, if such files exist. `shards` lists a MetaGraph's
    checkpoint files by what follows that prefix. A rewrite lists in `omitted` the files that it
    made useless, and in `kept_tensors` the keys of the checkpoint that are still restored.
    """

    given: Path | None = None
    proto: Path | None = None
    folder: Path | None = None
    checkpoint: str | None = None
    shards: Mapping[str, Path] = field(default_factory=dict)
    omitted: frozenset[Path] = frozenset()
    kept_tensors: frozenset[bytes] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A GraphDef, MetaGraph or SavedModel. It never changes; a rewrite returns a new one.

    Weights and assets stay in the files they were read from until `save` copies them.
    """

    kind: Kind
    metagraphs: tuple[MetaGraph, ...]
    text: bool = False
    files: Files = field(default_factory=Files)
    source: Message | None = None

    def __repr__(self) -> str:
        return f"<graphpass.Model {self.kind} from {self.label}>"

    @property
    def label(self) -> str:
        """How messages name the model."""
        return printable(self.files.given or "the given GraphDef")

    def with_metagraph(self, old: MetaGraph, new: MetaGraph) -> "Model":
        return replace(self, metagraphs=tuple(new if m is old else m for m in self.metagraphs))

    def metagraph(self, tags: str | tuple[str, ...] | list[str] | None = None) -> MetaGraph:
        """The MetaGraph with exactly these tags.

        Without tags: the only one, else the one tagged `serve`, else the only one that has
        that tag among others.
        """
        if tags is None:
            serving = [m for m in self.metagraphs if "serve" in m.tags]
            plain = [m for m in serving if set(m.tags) == {"serve"}]
            for found in (self.metagraphs, plain, serving):
                if len(found) == 1:
                    return found[0]
            problem = "holds several MetaGraphs"
        else:
            wanted = set(
                filter(None, map(str.strip, tags.split(",") if isinstance(tags, str) else tags))
            )
            for meta in self.metagraphs:
                if set(meta.tags) == wanted:
                    return meta
            problem = f"has no MetaGraph tagged {printable(','.join(sorted(wanted)))}"
        options = " or ".join(f"'{printable(','.join(m.tags))}'" for m in self.metagraphs)
        raise OptionError(f"{self.label} {problem}; pass --tags with {options}")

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
