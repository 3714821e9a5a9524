"""One pass over a site with padded inputs, repeated while it learns which share a length."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from graphpass.analysis.batch.splitting import stated_axis
from graphpass.analysis.checks import is_check
from graphpass.analysis.padding.mends import (
    Align,
    Length,
    Mend,
    Neutral,
    NotPaddable,
    PaddedInput,
    Padding,
    PadOptions,
    Rescale,
    TrueCount,
)
from graphpass.analysis.padding.rules import apply_rule, is_size
from graphpass.analysis.padding.step import (
    BATCH,
    LIST,
    NUMBERS,
    Axes,
    Axis,
    Known,
    LengthsMeet,
    Step,
    is_length,
    lengths_in,
    plain_length,
    size_of,
)
from graphpass.analysis.shapes import Dim, Fact, infer_shapes, symbol
from graphpass.analysis.shapes.sweep import GIVING_UP
from graphpass.analysis.sites import Site
from graphpass.ir import MetaGraph, Node, Ref
from graphpass.ops import Trait, has
from graphpass.ops.effects import is_pure
from graphpass.ops.symbolic.facts import substitute
from graphpass.schema import dtypes
from graphpass.schema.families import WHILE_OPS

_SUMS = ("Add", "AddV2")


def analyse_padding(meta: MetaGraph, site: Site, pad_options: PadOptions) -> Padding | None:
    """None if no input has an open length. Raises `NotPaddable`, with the node."""
    inputs = _open_inputs(meta, site, pad_options)
    while inputs:
        try:
            padding = _Sweep(
                Known(meta, site.graph, pad_options.buckets), site, pad_options, inputs
            ).run()
        except LengthsMeet as meeting:
            inputs = _renumbered(inputs, {max(meeting.args): min(meeting.args)})
        except NotPaddable:
            numbers = {number for one in inputs for number in one.lengths.values()}
            if len(numbers) == 1:
                raise
            inputs = _renumbered(inputs, dict.fromkeys(numbers, 0))
        else:
            _require_own_inputs(meta, site, padding)
            return padding
    return None


def _renumbered(inputs: Sequence[PaddedInput], numbers: Mapping[int, int]) -> list[PaddedInput]:
    return [
        one._replace(lengths={at: numbers.get(n, n) for at, n in one.lengths.items()})
        for one in inputs
    ]


def _open_inputs(meta: MetaGraph, site: Site, pad_options: PadOptions) -> list[PaddedInput]:
    """The inputs with an open length, and those that only share their batch."""
    shapes, inputs, count = infer_shapes(meta, site.graph, site.given), [], 0
    values = {
        site.keys[key]: value for key, value in pad_options.values.items() if key in site.keys
    }
    stated = {site.keys[key]: key for key in pad_options.batch_axes if key in site.keys}
    for ref in sorted(ref for ref in site.fed if ref.node in site.demands):
        shape, dtype = shapes[ref].sizes or (), dtypes.base(site.graph.dtype(ref))
        batch = (
            stated_axis(pad_options.batch_axes, stated[ref], shape)
            if shape and ref in stated
            else 0
        )
        axes = [at for at, size in enumerate(shape) if size is None and at != batch]
        lengths = {at: count + index for index, at in enumerate(axes)}
        batch = batch if shape and batch is not None and shape[batch] is None else None
        if axes and dtype not in (*NUMBERS, dtypes.STRING):
            raise _fault(site.graph.nodes[ref.node], f"{dtypes.name(dtype)} cannot be padded")
        value = values.get(ref, "" if dtype == dtypes.STRING else 0)
        inputs.append(PaddedInput(ref, dtype, shape, batch, lengths, value))
        count += len(axes)
    demands = {site.demands[one.ref.node] for one in inputs if one.lengths}
    dense = {ref for ref in site.keys.values() if site.demands.get(ref.node) in demands}
    return [i for i in inputs if i.lengths or (i.batch_axis is not None and i.ref in dense)]


def _require_own_inputs(meta: MetaGraph, site: Site, padding: Padding) -> None:
    """At the top level one call pads all inputs, for every signature that runs a changed node."""
    refs = {one.ref for one in padding.inputs}
    changed = {mend.node for mend in padding.mends} | {ref.node for ref in padding.cuts}
    changed.update(n for ref in refs for n in site.graph.consumers[ref.node] if n in site.demands)
    for name, signature in () if site.graph.name else meta.signatures.items():
        if changed.isdisjoint(site.graph.run_by(signature)):
            continue
        if name not in site.signatures:
            raise NotPaddable(f"signature {name} would be padded too; add --signature {name}")
        if not refs.issubset(signature.fed):
            raise NotPaddable(
                f"signature {name} feeds only some of the padded inputs; export it on its own"
            )


@dataclass
class _Sweep:
    """A count is a small tensor that holds a padded length, and whose every element is known."""

    known: Known
    site: Site
    pad_options: PadOptions
    inputs: Sequence[PaddedInput]
    counts: set[Ref] = field(default_factory=set)
    spoilt: set[Ref] = field(default_factory=set)
    steps: dict[str, Step] = field(default_factory=dict)

    def run(self) -> Padding:
        known, given = self.known, dict(self.site.given)
        for one in self.inputs:
            dims: list[Dim] = [BATCH if size is None else size for size in one.shape]
            for at, number in one.lengths.items():
                dims[at] = size_of(Length(number))
            known.axes[one.ref] = {at: Axis(Length(n)) for at, n in one.lengths.items()}
            given[one.ref] = Fact(tuple(dims))
        shapes = infer_shapes(known.meta, known.graph, given, recorded=False, revise=self._revise)
        cuts = {
            ref: (shapes[ref].sizes, axes)
            for ref in self.site.fetched
            if (axes := self._cut(ref, shapes[ref]))
        }
        mends = self._mends()
        named = [m.place if isinstance(m, Neutral | Align | Rescale) else m for m in mends]
        lengths = {one.length for one in named}.union(*(own.values() for _, own in cuts.values()))
        buckets, shortest = self._range()
        return Padding(
            self.pad_options, buckets, shortest, self.inputs, sorted(lengths), mends, cuts
        )

    def _cut(self, ref: Ref, fact: Fact) -> dict[int, Length]:
        node, axes = self.known.graph.nodes[ref.node], self.known.axes.get(ref, {})
        if ref in self.counts or ref in self.spoilt or LIST in axes:
            raise _fault(node, "it returns the length, or a list of positions")
        if not all(plain_length((fact.shape or ())[at]) for at in axes):
            raise _fault(node, "it returns the positions merged with another axis")
        return {at: axis.length for at, axis in sorted(axes.items())}

    def _mends(self) -> list[Mend]:
        mends, values = list[Mend](), dict[tuple[str, int], float]()
        for step in self.steps.values():
            for mend in step.mends:
                if isinstance(mend, Neutral) and repr(mend.value) != repr(
                    values.setdefault((mend.node, mend.slot), mend.value)
                ):
                    raise _fault(step.node, "another op needs other values in the same Reshape")
                mends.append(mend)
        position = self.known.graph.position
        return sorted(mends, key=lambda mend: (position[mend.node], isinstance(mend, Rescale)))

    def _range(self) -> tuple[tuple[int, ...], dict[int, int]]:
        """No bucket is longer than a table of positions, and no padded request lacks a position."""
        longest, steps = self.pad_options.buckets[-1], self.steps.values()
        for length, size in (bound for step in steps for bound in step.at_most):
            longest = min(longest, length.reaches(size + 1) - 1)
        shortest = {number: 1 for one in self.inputs for number in one.lengths.values()}
        for step in steps:
            for length, size in step.at_least:
                shortest[length.base] = max(shortest[length.base], length.reaches(size))
            if max(shortest.values()) > longest:
                needed = max(shortest.values())
                raise _fault(step.node, f"it needs {needed:,} positions, which no bucket can have")
        return tuple(sorted({min(size, longest) for size in self.pad_options.buckets})), shortest

    def _revise(self, node: Node, inputs: Sequence[Fact], found: Sequence[Fact]) -> Sequence[Fact]:
        if node.name not in self.site.demands:
            return found
        step = Step(self.known, node, inputs, list(found))
        try:
            step = self._judged(step)
        except NotPaddable as fault:
            fault.node = node
            raise
        self.steps[node.name] = step
        self.known.mended.update(mend.node for mend in step.mends)
        self.known.facts.update(zip(node.outputs(), step.outputs, strict=False))
        self.spoilt.update(Ref(node.name, port) for port in step.spoilt)
        return step.outputs

    def _judged(self, step: Step) -> Step:
        node = step.node
        if not self.spoilt.isdisjoint(node.inputs):
            raise NotPaddable("it reads how far a loop over the positions has counted")
        counts = [slot for slot, ref in enumerate(node.inputs) if ref in self.counts]
        if not (step.padded or counts) or self._only_quotes(step):
            return step
        if not self.site.fed.isdisjoint(node.outputs()):
            raise NotPaddable("one request feeds it, and another computes it from padded inputs")
        if has(node.op, Trait.SHAPE_ONLY) or (not step.padded and self._is_arithmetic(step)):
            if not all(map(_is_known, step.outputs)):
                raise NotPaddable("the shape of its operand is unknown")
            pairs = zip(node.outputs(), step.outputs, strict=True)
            self.counts.update(ref for ref, fact in pairs if any(map(lengths_in, fact.value or ())))
            return step
        if self._cancels(step, counts):
            return self._ruled(step, [])
        numbers = [slot for slot in counts if not is_size(node, slot)]
        if step.padded:
            return self._ruled(step, numbers)
        try:
            if numbers != counts and node.op not in WHILE_OPS:
                return self._ruled(step, numbers)
        except NotPaddable:
            pass
        # With the true length, and no padded operand, it computes just what the original does.
        outputs = [_without_lengths(fact) for fact in step.outputs]
        return Step(self.known, node, step.inputs, outputs, [*_true_counts(step, counts)])

    def _only_quotes(self, step: Step) -> bool:
        """What an assertion quotes does not decide whether it fires."""
        node = step.node
        if not is_check(self.known.meta, node) or has(node.op, Trait.TAP) or step.axes():
            return False
        is_plain = all(fact.shape == () for fact in step.outputs)
        is_plain &= node.inputs[0] not in self.counts
        return is_plain and set(node.output_dtypes()) <= {dtypes.BOOL}

    def _is_arithmetic(self, step: Step) -> bool:
        """Whether the node only makes counts of counts. A length plus a number is another."""
        node = step.node
        if not is_pure(node.op) or not set(node.outputs()).isdisjoint(self.site.fetched):
            return False
        if node.op in (*_SUMS, "Sub") and all(f.shape == () and f.value for f in step.inputs):
            one, other = ((fact.value or ())[0] for fact in step.inputs)
            one, other = (other, one) if isinstance(one, int) and node.op in _SUMS else (one, other)
            if (length := plain_length(one)) and isinstance(other, int):
                amount = -other if node.op == "Sub" else other
                # A length is never below 1, so taking off more would leave requests unpadded.
                if amount >= -1:
                    step.outputs[0] = Fact((), (size_of(length.moved(amount)),))
                    step.at_least.append((length.moved(amount), 1))
        is_sized = any(lengths_in(dim) for fact in step.outputs for dim in fact.shape or ())
        return bool(step.outputs) and all(map(_is_known, step.outputs)) and not is_sized

    def _cancels(self, step: Step, counts: Sequence[int]) -> bool:
        """In `range(n) - n + n`, as GPT-2 builds its mask, either length will do."""
        node, graph = step.node, self.known.graph
        if node.op not in _SUMS or counts != [1] or step.padded != [0]:
            return False
        taken = self.steps[node.inputs[0].node]
        if taken.node.op != "Sub" or taken.padded != [0] or node.inputs[0] in self.site.fetched:
            return False
        is_same = self.known.facts[taken.node.inputs[1]] == step.inputs[1]
        if is_same and graph.consumers[taken.node.name] == [node.name]:
            taken.mends.clear()
            return True
        return False

    def _ruled(self, old: Step, numbers: Sequence[int]) -> Step:
        node = old.node
        inputs = [_without_lengths(f) if s in numbers else f for s, f in enumerate(old.inputs)]
        step = Step(self.known, node, inputs, list(old.outputs), [*_true_counts(old, numbers)])
        is_harmless = has(node.op, Trait.READS_VARIABLE | Trait.READS_TABLE | Trait.CHECKS)
        if has(node.op, Trait.STATEFUL) and not is_harmless and node.op not in WHILE_OPS:
            raise NotPaddable("it would see the added positions, and has an effect")
        try:
            if numbers:
                step.outputs = step.inferred(inputs)
            found = apply_rule(step)
        except (*GIVING_UP, StopIteration) as error:
            raise NotPaddable("its operands are not as its rule expects") from error
        if not all(map(_agree, found, step.outputs)) or len(found) != len(step.outputs):
            raise NotPaddable("the length is not seen to keep its place in the result")
        if not (step.padded or any(found)):
            raise NotPaddable("it uses the length as a number")
        self.known.axes.update(zip(node.outputs(), found, strict=True))
        return step


def _is_known(fact: Fact) -> bool:
    return fact.value is not None and None not in fact.value


def _without_lengths(fact: Fact) -> Fact:
    return substitute(fact, lambda name: None if is_length(name) else symbol(name))


def _true_counts(step: Step, slots: Iterable[int]) -> Iterator[TrueCount]:
    """One for each time that a length is a factor of an element."""
    for slot in slots:
        factors = [Counter(lengths_in(dim)) for dim in step.inputs[slot].value or ()]
        for length in sorted(set[Length]().union(*factors)):
            for power in range(max(own[length] for own in factors)):
                where = tuple(int(own[length] > power) for own in factors)
                yield TrueCount(step.node.name, slot, length, where)


def _agree(axes: Axes, fact: Fact) -> bool:
    """Whether the rule and the shapes find the same lengths on the same axes."""
    dims = {**dict(enumerate(fact.shape or ())), LIST: fact.length}
    sized = {at: found for at, dim in dims.items() if (found := lengths_in(dim))}
    inside = (fact.element.shape or ()) if fact.element else ()
    return sized == {at: [a.length] for at, a in axes.items()} and not any(map(lengths_in, inside))


def _fault(node: Node, cause: str) -> NotPaddable:
    fault = NotPaddable(cause)
    fault.node = node
    return fault
