"""A module as one list of ops, as one platform runs it: calls are opened, and the others' go."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphpass.ir import Ref
from graphpass.ir.walks import reachable
from graphpass.ops.stablehlo.module import Block, Instruction, Module

MOST_OPS = 50_000
ARGUMENT = "argument"
_CONTROL_FLOW = ("while", "case", "if")


class UnfoldedOp(NamedTuple):
    """`name` has the scopes of the calls and loops around it."""

    name: str
    instruction: Instruction
    inputs: tuple[Ref, ...]


def unfolded(module: Module, platform: int | None) -> tuple[list[UnfoldedOp], list[Ref]]:
    """The ops and the results. `platform` counts among several, whose index is the first argument.

    Raises `ValueError` for a module that is too long or malformed.
    """
    run, main = _Unfolding(module), module.functions["main"]
    given = [
        run.add(f"arg{slot}", Instruction(ARGUMENT, (), (value,), {}, ()), ())[0]
        for slot, value in enumerate(main.arguments)
    ]
    try:
        if platform is not None:
            run.decided[given[0]] = platform
        results = run.block(main, given, "", {})
    except (LookupError, RecursionError) as error:
        raise ValueError("it cannot be followed") from error
    checks = (name for name, step in run.steps.items() if not step.instruction.results)
    roots = [*(ref.node for ref in results), *checks]
    live = set(reachable(roots, lambda name: (ref.node for ref in run.steps[name].inputs)))
    return [step for name, step in run.steps.items() if name in live], results


@dataclass
class _Unfolding:
    """`decided` has the integers that follow from the platform alone."""

    module: Module
    steps: dict[str, UnfoldedOp] = field(default_factory=dict)
    decided: dict[Ref, int] = field(default_factory=dict)
    taken: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, one: Instruction, inputs: Sequence[Ref]) -> list[Ref]:
        self.steps[name] = UnfoldedOp(name, one, tuple(inputs))
        return [Ref(name, port) for port in range(len(one.results))]

    def block(
        self, block: Block, given: Sequence[Ref], scope: str, around: dict[int, Ref]
    ) -> list[Ref]:
        around.update(zip((value.number for value in block.arguments), given, strict=False))
        for one in block.body:
            results = self._results(one, [around[n] for n in one.operands], scope, around)
            around.update(zip((value.number for value in one.results), results, strict=True))
        return [around[number] for number in block.returned]

    def _results(
        self, one: Instruction, inputs: list[Ref], scope: str, around: dict[int, Ref]
    ) -> list[Ref]:
        if len(self.steps) + len(self.taken) > 2 * MOST_OPS:
            raise ValueError(f"it has more than {MOST_OPS:,} ops")
        if one.op == "func.call":
            callee = one.attrs["callee"]
            inner = scope if callee.startswith("_wrapped") else f"{self._name(scope, callee)}/"
            return self.block(self.module.functions[callee], inputs, inner, {})
        if one.op == "case" and inputs[0] in self.decided:
            results = self.block(one.regions[self.decided[inputs[0]]], (), scope, around)
            for ref in results:
                value = self.steps[ref.node].instruction.attrs.get("value", ())
                if len(value) == 1:
                    self.decided[ref] = value[0]
            return results
        name = self._name(scope, one.op)
        if one.op == "convert" and inputs[0] in self.decided:
            self.decided[Ref(name)] = self.decided[inputs[0]]
        if one.op in _CONTROL_FLOW:
            labels = ("condition", "body") if one.op == "while" else ()
            inner_results: list[Ref] = []
            for at, region in enumerate(one.regions):
                inner = f"{name}/{labels[at] if labels else f'branch_{at}'}/"
                inner_results += self.block(region, inputs, inner, around)
            inputs = [*inputs, *inner_results]
        return self.add(name, one, inputs)

    def _name(self, scope: str, word: str) -> str:
        stem = scope + word.replace("/", "_")
        self.taken[stem] += 1
        return stem if self.taken[stem] == 1 else f"{stem}.{self.taken[stem] - 1}"
