"""A whole model: its MetaGraphs, and the files that travel with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from graphpass.ir.metagraph import MetaGraph
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.schema.messages import Message

Kind: TypeAlias = Literal["graphdef", "metagraph", "savedmodel"]


@dataclass(frozen=True)
class Readers:
    """Who may read something besides its owner: everyone, else one group, else nobody."""

    everyone: bool = True
    group: int | None = None

    def __and__(self, other: "Readers") -> "Readers":
        if self.everyone or other.everyone:
            return other if self.everyone else self
        return self if self == other else Readers(everyone=False)


@dataclass(frozen=True)
class Files:
    """Where a model was read from; all None for one that came from memory.

    `given` is the path as the user named it, and `proto` the file that holds the graph.
    `folder` is a SavedModel's folder. `checkpoint` is the prefix (for the old one-file format,
    the pattern) that a saver restores from, if such files exist. `shards` lists a MetaGraph's
    checkpoint files by what follows that prefix. A rewrite lists in `omitted` the files that it
    made useless, and in `kept_tensors` the keys of the checkpoint that are still restored.
    `op_libraries` are the packages and shared libraries that define the model's custom ops.
    `packed` is the archive or the Keras model from which the other files were made.
    `readers` could read all of the model, and only they may read what is made from it.
    """

    given: Path | None = None
    proto: Path | None = None
    folder: Path | None = None
    checkpoint: str | None = None
    shards: Mapping[str, Path] = field(default_factory=dict)
    omitted: frozenset[Path] = frozenset()
    kept_tensors: frozenset[bytes] | None = None
    written: Mapping[Path, bytes] = field(default_factory=dict)
    """The files that a rewrite made, by their path inside a SavedModel's folder."""
    op_libraries: tuple[str, ...] = ()
    packed: Path | None = None
    readers: Readers = Readers()


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A GraphDef, MetaGraph or SavedModel. Its weights and assets stay in their files."""

    kind: Kind
    metagraphs: tuple[MetaGraph, ...]
    text: bool = False
    files: Files = field(default_factory=Files)
    source: Message | None = None
    edits: tuple[Any, ...] = ()
    """How its interface was changed since it was read, as `edit.relation` records that."""

    def __repr__(self) -> str:
        return f"<graphpass.Model {self.kind} from {self.label}>"

    @property
    def label(self) -> str:
        """How messages name the model."""
        return printable(self.files.given or "the given GraphDef")

    def with_op_libraries(self, libraries: tuple[str, ...]) -> Self:
        every = tuple(dict.fromkeys((*self.files.op_libraries, *libraries)))
        is_same = every == self.files.op_libraries
        return self if is_same else replace(self, files=replace(self.files, op_libraries=every))

    def with_metagraph(self, old: MetaGraph, new: MetaGraph) -> Self:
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
