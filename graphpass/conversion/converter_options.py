"""The Cloud TPU Inference Converter's options (ConverterOptionsV2), as options of `convert`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphpass.analysis.selection import Selection
from graphpass.conversion.forms.batching import Batching
from graphpass.devices.topology import parse_topology
from graphpass.ir import MetaGraph
from graphpass.ir.marks import must_compile
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import printable
from graphpass.planning.sharding import POLICIES, Policy
from graphpass.schema.messages import Message, message_class

_NAMING = ("function_alias", "concrete_function_name", "signature_name")
# BatchFunction's own default.
_QUEUE = 10
# Beside its default, these values ask nothing of a field that is not implemented.
_HARMLESS = (
    "graphpass.State.DISABLED",
    "graphpass.XlaFunction.ExecutionType.DEFAULT_DEVICE_EXECUTION_TYPE",
    "graphpass.XlaFunction.ExecutionType.SINGLE_DEVICE",
)


def converter_choices(
    text: str, source: str, meta: MetaGraph, selection: Selection
) -> dict[str, Any]:
    """The fields of `ConvertOptions` that the text decides. `source` names it in an `OptionError`.

    A field that would change the model and is not implemented is refused, unless it has its
    default value. One that only tunes speed is named in `notes`.
    """
    from google.protobuf import text_format

    try:
        options = text_format.Parse(text, message_class("graphpass.ConverterOptionsV2")())
    except (text_format.ParseError, ValueError) as error:
        raise OptionError(
            f"{source} is not protobuf text of the converter's options, or has a field that is not "
            f"implemented or is misspelt ({printable(str(error)[:300])}); mend that place"
        ) from error
    try:
        return _choices(options, meta, selection)
    except OptionError as error:
        raise OptionError(f"{source}: {error}") from error


def _choices(options: Message, meta: MetaGraph, selection: Selection) -> dict[str, Any]:
    for path in _unimplemented(options):
        raise OptionError(f"{path} is not implemented; leave it out")
    if any(_word(entry, "device_type") != "TPU" for entry in options.xla_functions):
        raise OptionError("xla_functions.device_type is implemented only for TPU; see --target gpu")
    entries = [*options.tpu_functions, *options.xla_functions]
    names = [name for entry in entries for name in _names(entry)]
    for kind, name in (pair for pair in names if names.count(pair) > 1):
        raise OptionError(f"tpu_functions has the {kind} {printable(name)} twice; keep one")
    defaults = not options.disable_default_optimizations
    is_jax = "XlaCallModule" in meta.ops
    if _word(options.bfloat16_optimization_options, "scope") in ("ALL", "GPU"):
        raise OptionError(
            "bfloat16_optimization_options.scope is implemented only for TPU; leave it out"
        )
    return {
        **_placed(entries, names, meta, selection),
        **_sharding(options.xla_sharding_options),
        "bfloat16": _is_on(options, "bfloat16_optimization", defaults and not is_jax),
        "float32_ops": frozenset(options.bfloat16_optimization_options.filterlist),
        "batching": _batching(options.batch_options, names),
        "notes": tuple(_notes(options, defaults)),
    }


def _unimplemented(message: Message) -> Iterator[str]:
    """The path of each field that converter_options.proto marks so, and that asks for something."""
    for field, value in message.ListFields():
        if field.GetOptions().deprecated:
            word = field.enum_type and f"{field.enum_type.full_name}.{_word(message, field.name)}"
            if value and word not in _HARMLESS:
                yield field.name
        elif field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from (f"{field.name}.{path}" for path in _unimplemented(inner))


def _word(message: Message, name: str) -> str:
    """The name of an enum field's value."""
    values = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number
    return str(values[getattr(message, name)].name)


def _is_on(message: Message, name: str, by_default: bool) -> bool:
    return {"ENABLED": True, "DISABLED": False}.get(_word(message, name), by_default)


def _names(entry: Message) -> list[tuple[str, str]]:
    return [(kind, getattr(entry, kind)) for kind in _NAMING if getattr(entry, kind)]


def _placed(
    entries: list[Message], names: list[tuple[str, str]], meta: MetaGraph, selection: Selection
) -> dict[str, Any]:
    functions = [name for kind, name in names if kind != "signature_name"]
    signatures = [name for kind, name in names if kind == "signature_name"]
    if any(entry.jit_compile_functions for entry in entries):
        served = meta.graph.upstream(r.node for s in meta.signatures.values() for r in s.fetched)
        called = meta.functions_under(meta.graph.nodes[name] for name in sorted(served))
        compiled = [name for name in called if must_compile(meta.functions[name])]
        if not compiled:
            raise OptionError("jit_compile_functions finds none that a signature calls")
        functions += compiled
    if functions:
        # Both kinds add to what is placed, whereas --signature would narrow it.
        functions += (meta.signature_functions.get(name, name) for name in signatures)
    elif signatures and not selection.signatures:
        selection = replace(selection, signatures=tuple(signatures))
    soft = [entry.enable_soft_device_placement for entry in entries]
    return {"functions": tuple(functions), "selection": selection, "soft_placement": any(soft)}


def _batching(entries: Sequence[Message], placed: list[tuple[str, str]]) -> Batching | None:
    found = {_one_batching(entry) for entry in entries}
    named = [name for entry in entries for name in _names(entry)]
    if len(found) > 1 or (named and set(named) != set(placed)):
        raise OptionError(
            "batch_options is implemented only with the same values for all of tpu_functions; give "
            "one entry that names no function or signature",
        )
    return found.pop() if found else None


def _one_batching(entry: Message) -> Batching:
    sizes = tuple(entry.allowed_batch_sizes)
    if list(sizes) != sorted({size for size in sizes if size > 0}):
        raise OptionError("batch_options.allowed_batch_sizes must be positive and in rising order")
    limit = entry.max_batch_size or max(sizes, default=0)
    splits = not entry.disable_large_batch_splitting
    if limit < max(sizes, default=1) or (sizes and not splits and limit != sizes[-1]):
        bound = "at least" if splits else "just"
        raise OptionError(
            f"batch_options.max_batch_size must be {bound} the last of allowed_batch_sizes"
        )
    timeout, threads = entry.batch_timeout_micros, entry.num_batch_threads
    queue = entry.max_enqueued_batches or _QUEUE
    return Batching(sizes, timeout, threads or 1, queue, limit, splits)


def _sharding(options: Message) -> Mapping[str, Any]:
    cores, shards = options.num_cores_per_replica, {}
    for spec in options.sharding_specs:
        split = spec.split_spec
        if split.num_devices != cores:
            raise OptionError("split_spec.num_devices is implemented only as num_cores_per_replica")
        shards[f"({spec.var_name_regex})"] = split.dimension
    serialized = options.topology
    try:
        topology = parse_topology(serialized, count_devices=True) if serialized else None
    except OptionError as error:
        raise OptionError(f"xla_sharding_options.topology cannot be used: {error}") from error
    policy, experimental = None, options.experimental
    if experimental.HasField("policy_based_sharding_spec"):
        spec = experimental.policy_based_sharding_spec
        kind = _word(spec, "policy")
        if kind not in POLICIES or (kind == "FIXED_DIM") != spec.HasField("shard_dim"):
            raise OptionError(
                "policy_based_sharding_spec.policy must be set, with shard_dim exactly when it is "
                "FIXED_DIM"
            )
        limits = spec.min_tensor_rank, spec.min_dimension_size
        policy = Policy(kind, spec.shard_dim, *limits)
    shardy = {"use_shardy_partitioner": True} if options.use_shardy_partitioner else {}
    return {
        "cores_per_replica": cores or None,
        "topology": topology,
        "shards": shards,
        "shard_policy": policy,
        "tpu_metadata": shardy,
    }


def _notes(options: Message, defaults: bool) -> Iterator[str]:
    tuning = {
        "io_shape_optimization": (options, "tensors cross to the TPU in their own shapes"),
        "graph_pruning": (
            options.experimental_options,
            "`graphpass transform -p prune` drops unused functions",
        ),
    }
    for name, (holder, instead) in tuning.items():
        if _is_on(holder, name, defaults):
            yield f"the converter's {name} is not implemented; {instead}"
    if options.xla_sharding_options.device_assignment:
        yield (
            "the converter's device_assignment is not written, since TPUPartitionedCall rejects "
            "one on any core but the first"
        )
