"""Running a module on shapes: those of its results, its work, and what it does with a batch.

A tensor with the number of examples in one dimension is the join of what each share of the batch
would give. Any other tensor is the same for every share, or is marked as holding that number.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import NamedTuple

from graphpass.ops.batch_rule import EXAMPLES, MixesRows, Unsplittable, has_examples
from graphpass.ops.cost_rule import NOMINAL_SIZE, nominal
from graphpass.ops.stablehlo.axes import RULES, Axes, Call
from graphpass.ops.stablehlo.module import CONTRACTIONS, Block, Instruction, Module, ModuleValue
from graphpass.ops.stablehlo.sizes import ModuleTensor, folded
from graphpass.ops.symbolic import dims
from graphpass.ops.symbolic.dims import Dims

_MAX_STEPS = 2_000_000
_AS_NUMBER = "uses the batch size as a number"
_FREE = ("constant", "reshape", "dynamic_reshape", "broadcast_in_dim", "dynamic_broadcast_in_dim")
_PICKING = ("gather", "dynamic_gather", "slice", "dynamic_slice", "real_dynamic_slice")


class Followed(NamedTuple):
    """`refusal` is why the module must see the whole batch, if its arguments have one."""

    shapes: tuple[Dims, ...]
    work: int
    refusal: Unsplittable | None


@lru_cache(maxsize=64)
def follow(
    module: Module, shapes: tuple[Dims | None, ...], *, only_products: bool = False
) -> Followed:
    """`shapes` are those of the last arguments. Raises `LookupError` or `ValueError`."""
    main, run = module.functions["main"], _Follower(module, only_products)
    hidden: tuple[Dims | None, ...] = (None,) * (len(main.arguments) - len(shapes))
    pairs = zip(main.arguments, hidden + shapes, strict=True)
    given = [run.argument(value, shape) for value, shape in pairs]
    try:
        results = run.block(main, given)
    except RecursionError as error:
        raise ValueError("its calls nest too deeply") from error
    if any(result.holds_count for result in results):
        run.refuse(_AS_NUMBER)
    return Followed(tuple(result.shape for result in results), run.work, run.refusal)


@dataclass
class _Follower:
    module: Module
    only_products: bool
    known: dict[int, ModuleTensor] = field(default_factory=dict)
    work: int = 0
    steps: int = 0
    refusal: Unsplittable | None = None

    def refuse(self, predicate: str, kind: type[Unsplittable] = Unsplittable) -> None:
        self.refusal = self.refusal or kind(f"its module {predicate}")

    def argument(self, value: ModuleValue, shape: Dims | None) -> ModuleTensor:
        sizes = value.sizes or ()
        pairs = list(zip(sizes, sizes if shape is None else shape, strict=True))
        if any(size is not None and has_examples(dim) for size, dim in pairs):
            self.refuse("was exported for one batch size; export it with polymorphic_shapes")
        return ModuleTensor(tuple(dim if size is None else size for size, dim in pairs))

    def block(self, block: Block, given: Sequence[ModuleTensor]) -> list[ModuleTensor]:
        self._define(block.arguments, given)
        self.steps += len(block.body) + 1
        if self.steps > _MAX_STEPS:
            raise ValueError("it is too long to follow")
        for one in block.body:
            self._define(one.results, self._results(one, [self.known[n] for n in one.operands]))
        return [self.known[number] for number in block.returned]

    def _define(self, values: Sequence[ModuleValue], tensors: Sequence[ModuleTensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            self.known[value.number] = tensor

    def _results(self, one: Instruction, given: list[ModuleTensor]) -> list[ModuleTensor]:
        match one.op:
            case "func.call" | "composite":
                name = one.attrs["callee" if one.op == "func.call" else "decomposition"]
                return self.block(self.module.functions[name], given)
            case "optimization_barrier":
                return given
            case "case" | "if":
                return self._branches(one, given[0])
            case "while":
                return self._loop(one.regions[0], one.regions[1], given)
            case "@shape_assertion":
                if given[0].holds_count:
                    self.refuse("takes only some batch sizes")
                return []
        if (small := folded(one, given)) is not None:
            return [small]
        results = self._computed(one, given)
        if one.op in CONTRACTIONS or not self.only_products:
            self.work += _work(one, given, results)
        return results

    def _computed(self, one: Instruction, given: list[ModuleTensor]) -> list[ModuleTensor]:
        axes, rule = Axes({}), RULES.get(one.op)
        if rule and one.results:
            try:
                axes = rule(Call(given, one.attrs, len(one.results[0].sizes or ())))
            except (LookupError, ValueError):
                rule = None
        captured = set[int]().union(*(region.captured() for region in one.regions))
        given = [*given, *(self.known[number] for number in sorted(captured))]
        is_counted = any(
            tensor.is_counted or (tensor.holds_count and slot not in axes.sizes)
            for slot, tensor in enumerate(given)
        )
        results = [
            ModuleTensor(_shape(value, axes, given), None, is_counted) for value in one.results
        ]
        split = {
            slot: axis for slot, tensor in enumerate(given) if (axis := tensor.axis) is not None
        }
        if split and rule is None:
            self.refuse(f"has {one.op}, for which there is no rule")
        for value, result in zip(one.results, results, strict=True):
            if (split or result.axis is not None) and not _keeps_rows(
                one, axes, split, given, result
            ):
                self.refuse(f"has {one.op} along the batch axis", MixesRows)
            if is_counted and (value.sizes is None or None in value.sizes):
                self.refuse(f"{_AS_NUMBER}, in {one.op}")
        return results

    def _branches(self, one: Instruction, index: ModuleTensor) -> list[ModuleTensor]:
        """Each branch counts, so what is found holds on every platform of the module."""
        if index.holds_count:
            self.refuse("branches on the batch size")
        before, most, results = self.work, 0, []
        for region in one.regions:
            self.work = 0
            results.append(self.block(region, []))
            most = max(most, self.work)
        self.work = before + most
        return [reduce(self._either, tensors) for tensors in zip(*results, strict=True)]

    def _loop(self, cond: Block, body: Block, state: list[ModuleTensor]) -> list[ModuleTensor]:
        before = self.work
        while True:
            self.work = 0
            pairs = zip(state, self.block(body, state), strict=True)
            state, earlier = [self._either(*pair) for pair in pairs], state
            if state == earlier:
                break
        if self.block(cond, state)[0].holds_count:
            self.refuse("loops over the batch", MixesRows)
        self.work = before + self.work * self._iterations(cond)
        return state

    def _iterations(self, cond: Block) -> int:
        """A scan counts up to its length."""
        last = cond.body[-1] if cond.body else None
        if last and last.attrs.get("comparison_direction") == "LT":
            return max(nominal((self.known[last.operands[1]].value or (None,))[0]), 1)
        return NOMINAL_SIZE

    def _either(self, a: ModuleTensor, b: ModuleTensor) -> ModuleTensor:
        if a == b:
            return a
        pairs = list(zip(a.shape, b.shape, strict=True))
        if any(x != y and (has_examples(x) or has_examples(y)) for x, y in pairs):
            self.refuse("moves the batch axis in a loop or a branch")
        shape = tuple(x if x == y else None for x, y in pairs)
        return ModuleTensor(shape, None, a.holds_count or b.holds_count)


def _shape(value: ModuleValue, axes: Axes, given: Sequence[ModuleTensor]) -> Dims:
    def found(axis: int) -> dims.Dim:
        if axes.shape is not None:
            return axes.shape[axis]
        sizes = [given[slot].shape[own] for slot, own in axes.along.get(axis, {}).items()]
        return next(filter(has_examples, sizes), dims.best(*sizes))

    return tuple(found(a) if size is None else size for a, size in enumerate(value.sizes or ()))


def _keeps_rows(
    one: Instruction,
    axes: Axes,
    split: dict[int, int],
    given: Sequence[ModuleTensor],
    result: ModuleTensor,
) -> bool:
    """Whether the split operands, and no others, run along the result's one batch axis."""
    axis, shape = result.axis, result.shape
    if axis is None or axes.along.get(axis) != split:
        return False
    if any(map(has_examples, (dims.divide(shape[axis], EXAMPLES), *shape[axis + 1 :]))):
        return False
    sizes = (given[slot].shape[own] for slot, own in split.items())
    return one.op == "dynamic_reshape" or all(size == shape[axis] for size in sizes)


def _work(one: Instruction, given: Sequence[ModuleTensor], results: Sequence[ModuleTensor]) -> int:
    if one.op in _FREE or not results:
        return 0
    count = _elements(results[0].shape)
    if one.op == "dot_general":
        summed = one.attrs["lhs_contracting_dimensions"]
        return 2 * count * _elements(tuple(given[0].shape[axis] for axis in summed))
    if one.op in ("convolution", "dynamic_conv"):
        channels = nominal(given[1].shape[one.attrs["kernel_output_feature_dimension"]])
        return 2 * count * _elements(given[1].shape) // max(channels, 1)
    return count if one.op in _PICKING or not given else max(count, _elements(given[0].shape))


def _elements(shape: Dims) -> int:
    return math.prod(map(nominal, shape))
