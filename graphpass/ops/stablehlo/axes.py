"""For each StableHLO op, the axes along which it works on each position by itself.

An op that is not listed has none, so no batch may reach it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphpass.ops.stablehlo.sizes import ModuleTensor
from graphpass.ops.symbolic import dims
from graphpass.ops.symbolic.dims import Dims

# For an axis of the results, the axis of each operand, by slot, that runs along with it. Entry i
# of the results takes entry i of those operands, and any entries of the other operands.
Along: TypeAlias = dict[int, dict[int, int]]


class Axes(NamedTuple):
    """`shape` is that of the results, where operands give it as numbers. The operands in `sizes`
    may hold the batch size, since the rule has accounted for it."""

    along: Along
    shape: Dims | None = None
    sizes: tuple[int, ...] = ()


class Call(NamedTuple):
    """One op's operands, its attributes, and the rank of its first result."""

    given: Sequence[ModuleTensor]
    attrs: Mapping[str, Any]
    rank: int

    def alike(self, axes: Iterable[int]) -> Along:
        """These axes, in each operand that has the result's rank."""
        slots = [slot for slot, one in enumerate(self.given) if len(one.shape) == self.rank]
        return {axis: dict.fromkeys(slots, axis) for axis in axes}

    def others(self, taken: Iterable[int], slot: int | None = None) -> list[int]:
        """The axes of the result, or of an operand, but for those `taken`."""
        rank = self.rank if slot is None else len(self.given[slot].shape)
        return sorted(set(range(rank)).difference(taken))


def _first(axes: Iterable[int]) -> Along:
    return {axis: {0: axis} for axis in axes}


def _elementwise(call: Call) -> Axes:
    return Axes(call.alike(range(call.rank)))


def _broadcast(call: Call) -> Axes:
    along: Along = {axis: {} for axis in range(call.rank)}
    for own, axis in enumerate(call.attrs["broadcast_dimensions"]):
        if call.given[0].shape[own] != 1:
            along[axis] = {0: own}
    return Axes(along, call.given[1].elements(), (1,)) if call.given[1:] else Axes(along)


def _iota(call: Call) -> Axes:
    along: Along = {axis: {} for axis in call.others([call.attrs["iota_dimension"]])}
    return Axes(along, call.given[0].elements(), (0,))


def _reshape(call: Call) -> Axes:
    """Examples stay whole and in order if as many entries lead up to them as before."""
    old, new = call.given[0], ModuleTensor(call.given[1].elements())
    if old.axis is None or new.axis is None:
        return Axes({}, new.shape, (1,))
    before = dims.product(old.shape[: old.axis]), dims.product(new.shape[: new.axis])
    return Axes({new.axis: {0: old.axis}} if dims.equal(*before) else {}, new.shape, (1,))


def _reduce(call: Call) -> Axes:
    slots, kept = range(len(call.given) // 2), call.others(call.attrs["dimensions"], 0)
    return Axes({axis: dict.fromkeys(slots, own) for axis, own in enumerate(kept)})


def _window(call: Call) -> Axes:
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    steps = [call.attrs.get(name, [1] * call.rank) for name in names]
    padding = call.attrs.get("padding", [0, 0] * call.rank)
    return Axes(call.alike(_untouched(steps, [padding[::2], padding[1::2]])))


def _dynamic_window(call: Call) -> Axes:
    """JAX's form for a window of an open size."""
    *operands, window, strides, base, dilations, padding = call.given
    ends = padding.elements()
    steps = [one.elements() for one in (window, strides, base, dilations)]
    return Axes(call._replace(given=operands).alike(_untouched(steps, [ends[::2], ends[1::2]])))


def _untouched(ones: Sequence[Dims], zeros: Sequence[Dims]) -> list[int]:
    """The axes at which these lists have 1, and those have 0."""
    columns = enumerate(zip(*ones, *zeros, strict=True))
    return [axis for axis, column in columns if column == (1,) * len(ones) + (0,) * len(zeros)]


def _pad(call: Call) -> Axes:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    amounts = [one.elements() for one in call.given[2:]] or [call.attrs[name] for name in names]
    return Axes(_first(_untouched([], amounts)))


def _slice(call: Call) -> Axes:
    start, limit, strides = (one.elements() for one in call.given[1:])
    whole = [
        a for a in _untouched([strides], [start]) if dims.equal(limit[a], call.given[0].shape[a])
    ]
    bounds = (start, strides, [limit[axis] for axis in call.others(whole)])
    is_plain = not any(ModuleTensor((), tuple(one)).holds_count for one in bounds)
    return Axes(_first(whole), None, (2,) if is_plain else ())


def _update(call: Call) -> Axes:
    """An update as long as the operand can only start at 0."""
    pairs = enumerate(zip(call.given[0].shape, call.given[1].shape, strict=True))
    along = {axis: {0: axis, 1: axis} for axis, pair in pairs if dims.equal(*pair)}
    return Axes(along, call.given[0].shape)


def _dot(call: Call) -> Axes:
    shared = [call.attrs[f"{side}_batching_dimensions"] for side in ("lhs", "rhs")]
    found = [dict(enumerate(pair)) for pair in zip(*shared, strict=True)]
    for slot, side in enumerate(("lhs", "rhs")):
        taken = (*shared[slot], *call.attrs[f"{side}_contracting_dimensions"])
        found += ({slot: axis} for axis in call.others(taken, slot))
    return Axes(dict(enumerate(found)))


def _convolution(call: Call) -> Axes:
    if call.attrs["batch_group_count"] != 1:
        return Axes({})
    return Axes({call.attrs["output_batch_dimension"]: {0: call.attrs["input_batch_dimension"]}})


def _gather(call: Call) -> Axes:
    attrs, table = call.attrs, call.given[0]
    sizes = call.given[2].elements() if call.given[2:] else attrs["slice_sizes"]
    paired = dict(
        zip(attrs["start_indices_batching_dims"], attrs["operand_batching_dims"], strict=True)
    )
    picking = call.others([attrs["index_vector_dim"]], 1)
    along = {
        axis: {1: own, 0: paired[own]} if own in paired else {1: own}
        for axis, own in zip(call.others(attrs["offset_dims"]), picking, strict=True)
    }
    sliced = call.others((*attrs["collapsed_slice_dims"], *paired.values()), 0)
    # A slice of a whole axis can only start at 0.
    whole = [own for own in sliced if dims.equal(sizes[own], table.shape[own])]
    pairs = zip(attrs["offset_dims"], sliced, strict=True)
    along |= {axis: {0: own} for axis, own in pairs if own in whole}
    rest = ModuleTensor((), tuple(sizes[own] for own in call.others(whole, 0)))
    return Axes(along, None, () if rest.holds_count else (2,))


def _scatter(call: Call) -> Axes:
    attrs, (operand, _, updates) = call.attrs, call.given
    paired = dict(
        zip(attrs["scatter_indices_batching_dims"], attrs["input_batching_dims"], strict=True)
    )
    picking = call.others([attrs["index_vector_dim"]], 1)
    pairs = zip(picking, call.others(attrs["update_window_dims"], 2), strict=True)
    along = {paired[i]: {0: paired[i], 1: i, 2: own} for i, own in pairs if i in paired}
    windows = call.others((*attrs["inserted_window_dims"], *paired.values()))
    for axis, own in zip(windows, attrs["update_window_dims"], strict=True):
        is_whole = dims.equal(operand.shape[axis], updates.shape[own])
        if is_whole and axis not in attrs["scattered_dims_to_operand_dims"]:
            along[axis] = {0: axis, 2: own}
    return Axes(along, operand.shape)


def _apart_from(name: str) -> Callable[[Call], Axes]:
    def rule(call: Call) -> Axes:
        named = call.attrs.get(name, -1)
        taken = named if isinstance(named, list) else [named % call.rank]
        return Axes(call.alike(call.others(taken)))

    return rule


def _leading(inner: int) -> Callable[[Call], Axes]:
    return lambda call: Axes(call.alike(range(call.rank - inner)))


_ELEMENTWISE = """abs add and atan2 cbrt ceil clamp compare complex convert cosine
    count_leading_zeros divide exponential exponential_minus_one floor imag is_finite log
    log_plus_one logistic maximum minimum multiply negate not or popcnt power real reduce_precision
    remainder round_nearest_afz round_nearest_even rsqrt select shift_left shift_right_arithmetic
    shift_right_logical sign sine sqrt subtract tan tanh xor bitcast_convert
    @mhlo.erf @mhlo.tan @mhlo.acos @mhlo.acosh @mhlo.asin @mhlo.asinh @mhlo.atanh @mhlo.cosh
    @mhlo.sinh @Sharding sdy.sharding_constraint"""

RULES: dict[str, Callable[[Call], Axes]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    "broadcast_in_dim": _broadcast,
    "dynamic_broadcast_in_dim": _broadcast,
    "dynamic_iota": _iota,
    "dynamic_reshape": _reshape,
    "transpose": lambda c: Axes({a: {0: own} for a, own in enumerate(c.attrs["permutation"])}),
    "reverse": _apart_from("dimensions"),
    "concatenate": _apart_from("dimension"),
    "sort": _apart_from("dimension"),
    "pad": _pad,
    "dynamic_pad": _pad,
    "real_dynamic_slice": _slice,
    "dynamic_update_slice": _update,
    "reduce": _reduce,
    "reduce_window": _window,
    "@stablehlo.dynamic_reduce_window": _dynamic_window,
    "dot_general": _dot,
    "convolution": _convolution,
    "dynamic_conv": _convolution,
    "gather": _gather,
    "dynamic_gather": _gather,
    "scatter": _scatter,
    "fft": lambda call: _leading(len(call.attrs["fft_length"]))(call),
    "@mhlo.topk": _leading(1),
    "@stablehlo.dynamic_top_k": _leading(1),
    "cholesky": _leading(2),
    "triangular_solve": _leading(2),
}
