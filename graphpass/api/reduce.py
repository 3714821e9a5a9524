"""`graphpass.reduce`."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias, Unpack

from graphpass import ir
from graphpass.api import options
from graphpass.api.failures import Checker, Failure, checker
from graphpass.api.keywords import takes_keywords
from graphpass.api.load import ModelSource, blames_malformed, load, opening
from graphpass.api.values import Names, Progress, comma_separated
from graphpass.auditing.engine import examine
from graphpass.auditing.registry import CHECKS
from graphpass.edit import leftovers
from graphpass.edit.context import PassContext, context_of
from graphpass.edit.seeding import seeded_copy
from graphpass.edit.shrinking import Cutter, fewest, inlined, opened, without_loading, work_nodes
from graphpass.io.companions import companions
from graphpass.io.read import checkpoint_files
from graphpass.io.scratch import dropping_feeds, temporary_folder
from graphpass.io.write import check_output, save_model
from graphpass.ir.edit import alone
from graphpass.messages.errors import GraphpassError, NotApplicableError, OptionError, OutputError
from graphpass.messages.wording import counted, listed
from graphpass.transforms.freeze import freeze
from graphpass.transforms.prune import prune
from graphpass.verification.options import DEFAULT_TIMEOUT

_Step: TypeAlias = Callable[[ir.Model], ir.Model]
_STRUCTURE = [check for check in CHECKS if check.rule.code.startswith("STR")]


@dataclass(frozen=True)
class Reduction:
    """`failure` says how both models fail. Nodes are counted in every function too."""

    output: Path
    failure: str
    nodes_before: int
    nodes: int
    checks: int
    seeded: bool
    notes: tuple[str, ...]


class ReduceKeywords(
    options.Placing,
    options.Replicating,
    options.Batching,
    options.Narrowing,
    options.Opening,
    total=False,
):
    pass


@takes_keywords
@blames_malformed
def reduce(
    model: ModelSource,
    *,
    output: str | os.PathLike[str],
    check: str | Callable[[Path], object],
    match: str | None = None,
    seed_weights: bool = False,
    force: bool = False,
    tags: Names = None,
    runtime: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = None,
    **given: Unpack[ReduceKeywords],
) -> Reduction:
    """Shrink a model to a small one that fails a check in the same way.

    `check` is "audit:RULE", "convert", "compile", "rehearse", a shell command that fails, or a
    function that is true of the path of a failing model. The built-in checks take the other
    keywords. `match` is a regular expression that the failure's text must hold. Raises
    `NotApplicableError` if the model does not fail, or no longer does with `seed_weights`.
    """
    if not timeout > 0:
        raise OptionError(f"--timeout is {timeout}; give a positive number of seconds")
    try:
        pattern = re.compile(match or "")
    except re.error as error:
        raise OptionError(f"--match is no regular expression ({error}); escape it") from error
    passed_on = {**given, "runtime": runtime, "timeout": timeout}
    failure_of = checker(check, {k: v for k, v in passed_on.items() if v is not None})
    source = load(model, **opening(given))
    check_output(source, target := Path(output), force=force)
    start = alone(source, source.metagraph(None if tags is None else comma_separated(tags)))
    with temporary_folder() as folder, dropping_feeds():
        search = _Search(start, folder, target.name, failure_of, pattern, progress)
        search.shrink()
        small = search.seeded(start) if seed_weights else search.best
        check_output(source, target, force=force)
        save_model(small, target, force=force)
    notes = []
    if names := _left_out(source, search.best):
        notes.append(f"left out {listed(names)}, which the failure does not need")
    if seed_weights:
        notes.append("names, shapes, short strings and round scalars are the model's own")
    if _size(small) >= _size(start):
        notes.append("no part of the graph fails alone; the cause may lie in loading or saving")
    sizes = _size(source), _size(small)
    return Reduction(target, search.wanted.kind, *sizes, search.count, seed_weights, tuple(notes))


@dataclass
class _Search:
    """`best` is the last model that was seen to fail as the first did."""

    best: ir.Model
    folder: Path
    name: str
    failure_of: Checker
    pattern: re.Pattern[str]
    progress: Progress
    count: int = 1
    wanted: Failure = field(init=False)
    _cleanings: Sequence[_Step] = ()

    def __post_init__(self) -> None:
        with self._written(self.best) as path:
            found = self.failure_of(path)
        if found is None or not self.pattern.search(found.text):
            how = "passes the check" if found is None else "fails with a text that --match lacks"
            raise NotApplicableError(
                f"{self.best.label} {how}, so there is nothing to reduce it to; "
                "give a --check that fails on it"
            )
        self.wanted, self._faults = found, _structural_errors(self.best)
        self._smallest = self.best

    def shrink(self) -> None:
        self._drop_files()
        # A check that searches the file must not find an op in a record of it, once it is cut.
        self._cleanings = self._takes(
            leftovers.without_unused_op_defs,
            leftovers.without_unread_collections,
            leftovers.without_debug_info,
        )
        while True:
            self._keeps(partial(inlined, self.best, every_call=False))
            self._cut()
            if not any(map(self._keeps, self._openings())):
                break
        self._keeps(lambda: freeze(context_of(self.best)).model)
        self._cut()
        self._keeps(partial(without_loading, self.best))
        # Inlining may have added more than was then cut.
        self.best = self._smallest
        self._takes(
            leftovers.without_objects,
            lambda model: _pruned(context_of(leftovers.without_idle_setup(model))),
            leftovers.without_unread_tensors,
        )
        self._drop_files()

    def _takes(self, *steps: _Step) -> Sequence[_Step]:
        """Take those steps after which the model still fails."""
        if self._keeps(partial(_after, steps, self.best)):
            return steps
        return [step for step in steps if self._keeps(partial(step, self.best))]

    def _drop_files(self) -> None:
        keeping = partial(leftovers.with_extra_files, self.best)
        if not self._keeps(keeping):
            extras = {str(path): path for path in leftovers.extra_files(self.best)}
            fewest([*extras], lambda few: self._keeps(lambda: keeping([extras[n] for n in few])))

    def seeded(self, original: ir.Model) -> ir.Model:
        """The best model with other weights, in files of its own."""
        path = self.folder / "seeded" / self.name
        path.parent.mkdir()
        small = seeded_copy(self.best, original, path)
        with self._written(small) as copy:
            fails = self._fails(copy)
        if not fails:
            raise NotApplicableError(
                f"{self.best.label} no longer fails with seeded weights, so nothing was written; "
                "leave out --seed-weights if the real ones may be shared"
            )
        return small

    def _openings(self) -> Iterator[Callable[[], ir.Model]]:
        yield partial(inlined, self.best, every_call=True)
        for model in opened(self.best):
            yield partial(inlined, model, every_call=False)

    def _cut(self) -> None:
        cutter, nodes = Cutter(self.best), work_nodes(self.best.metagraphs[0])

        def suffices(chosen: Sequence[str]) -> bool:
            return self._keeps(lambda: _pruned(cutter.part(chosen)))

        if nodes and suffices(nodes):
            fewest(nodes, suffices)
        else:
            # The failure may rest on the signatures as they are.
            self._keeps(lambda: _pruned(context_of(self.best)))

    def _keeps(self, make: Callable[[], ir.Model]) -> bool:
        """Take the model that `make` gives, if it is another one, sound, and still fails."""
        try:
            model = make()
            if model is self.best:
                return False
            model = _after(self._cleanings, model)
            if not _structural_errors(model) <= self._faults:
                return False
            with self._written(model) as path:
                if not self._fails(path):
                    return False
        except OutputError:
            raise
        except GraphpassError:
            return False
        self.best, self._smallest = model, min(model, self._smallest, key=_size)
        if self.progress:
            self.progress(f"{counted(_size(model), 'node')} after {counted(self.count, 'check')}")
        return True

    def _fails(self, path: Path) -> bool:
        self.count += 1
        found = self.failure_of(path)
        return bool(found and found.kind == self.wanted.kind and self.pattern.search(found.text))

    @contextlib.contextmanager
    def _written(self, model: ir.Model) -> Iterator[Path]:
        """A copy, and no link: the user's command may write to it."""
        path = self.folder / "candidate" / self.name
        try:
            yield save_model(model, path)
        finally:
            shutil.rmtree(path.parent, ignore_errors=True)


def _left_out(source: ir.Model, small: ir.Model) -> list[str]:
    """The files of a SavedModel that are gone. The checkpoint's weights may be constants now."""
    if (home := source.files.folder) is None:
        return []
    (copies, foreign), kept = companions(source, home), companions(small, home).copies
    lost = (path for path in copies.keys() - kept - {*checkpoint_files(source)} if path.is_file())
    paths = sorted((*lost, *foreign), key=lambda path: (len(path.parts), path))
    return [str(path.relative_to(home)) for path in paths]


def _after(steps: Sequence[_Step], model: ir.Model) -> ir.Model:
    for step in steps:
        model = step(model)
    return model


def _pruned(context: PassContext) -> ir.Model:
    return prune(context).model


def _structural_errors(model: ir.Model) -> set[str]:
    """A model that we have merely broken would fail most commands too."""
    return {f.code for f in examine(model, _STRUCTURE)[0] if f.severity == "error"}


def _size(model: ir.Model) -> int:
    return sum(len(graph.nodes) for meta in model.metagraphs for graph in meta.graphs())
