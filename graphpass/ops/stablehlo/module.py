"""A module as plain data, read once for each content."""

import importlib.util
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from graphpass.ir import Node
from graphpass.ir.attrs import Shape
from graphpass.messages.errors import GraphpassError

CALL_MODULE = "XlaCallModule"
CONTRACTIONS = frozenset({"dot_general", "convolution", "dynamic_conv", "@tpu_custom_call"})
MAGIC = b"ML\xefR"

_SECONDS = 300
_REMEMBERED = 64
_ENDS = ("func.return", "return")
_OUTWARD = frozenset({"infeed", "outfeed", "send", "recv", "after_all", "create_token"})
_COLLECTIVE = frozenset(
    {
        *("all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute"),
        *("cross-replica-sum", "partition_id", "reduce_scatter", "replica_id"),
    }
)


class ModuleValue(NamedTuple):
    """`sizes` is None for what is no ranked tensor, such as a token."""

    number: int
    dtype: str
    sizes: Shape


class Instruction(NamedTuple):
    """`op` lacks the prefix `stablehlo.`. For a custom call it is `@` and the target."""

    op: str
    operands: tuple[int, ...]
    results: tuple[ModuleValue, ...]
    attrs: Mapping[str, Any]
    regions: tuple["Block", ...]


class Block(NamedTuple):
    arguments: tuple[ModuleValue, ...]
    body: tuple[Instruction, ...]
    returned: tuple[int, ...]

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.body:
            yield instruction
            for region in instruction.regions:
                yield from region.walk()

    def captured(self) -> set[int]:
        """The values that it takes from the blocks around it."""
        used, own = set(self.returned), {value.number for value in self.arguments}
        for instruction in self.body:
            used.update(instruction.operands, *(one.captured() for one in instruction.regions))
            own.update(value.number for value in instruction.results)
        return used - own


@dataclass(frozen=True, eq=False)
class Module:
    """`text` leaves out large constants. `digest` covers those, and no source locations.

    `problem` says why the module could not be read; it then has no functions.
    """

    functions: Mapping[str, Block]
    text: str = ""
    digest: str = ""
    devices: int = 1
    problem: str = ""

    def walk(self) -> Iterator[Instruction]:
        return (one for function in self.functions.values() for one in function.walk())

    @cached_property
    def ops(self) -> Counter[str]:
        return Counter(instruction.op for instruction in self.walk())

    @cached_property
    def effect(self) -> str:
        """What it does besides computing its results, as a predicate; empty for nothing."""
        if self.devices > 1:
            return f"is partitioned over {self.devices} devices"
        for op, _, _, attrs, _ in self.walk():
            if op == "@tf.call_tf_function":
                return "calls a TensorFlow function"
            if op in _COLLECTIVE:
                return f"speaks to other devices, with {op}"
            # A shape assertion is settled while the module is compiled, on any device.
            is_marked = attrs.get("has_side_effect") and op != "@shape_assertion"
            if is_marked or op in _OUTWARD or "callback" in op or op == "rng":
                return f"has an effect, {op}"
        is_ordered = any(value.sizes is None for value in self.functions["main"].arguments)
        return "takes a token, which orders effects" if is_ordered else ""

    @cached_property
    def passed_on(self) -> Mapping[int, int]:
        """For each result that is an argument unchanged, that argument, counted from the end."""
        known: dict[str, dict[int, int]] = {}

        def passed(name: str) -> dict[int, int]:
            if name not in known:
                known[name], function = {}, self.functions[name]
                slots = {value.number: slot for slot, value in enumerate(function.arguments)}
                for call in (one for one in function.body if one.op == "func.call"):
                    for port, slot in passed(call.attrs["callee"]).items():
                        if call.operands[slot] in slots:
                            slots[call.results[port].number] = slots[call.operands[slot]]
                known[name] = {i: slots[n] for i, n in enumerate(function.returned) if n in slots}
            return known[name]

        count = len(self.functions["main"].arguments)
        try:
            return {port: slot - count for port, slot in passed("main").items()}
        except (LookupError, RecursionError):
            return {}


_modules: dict[bytes, Module] = {}


def module_of(node: Node) -> Module:
    """The module of an XlaCallModule."""
    return read_module(node.attrs["module"].s if "module" in node.attrs else b"")


def read_module(content: bytes) -> Module:
    # Every command loads this file, and few models hold a module.
    import hashlib

    key = hashlib.sha256(content).digest()
    if (module := _modules.get(key)) is None:
        if len(_modules) >= _REMEMBERED:
            _modules.clear()
        module = _modules[key] = _read(content)
    return module


def producer(content: bytes) -> str:
    """The version that the bytecode's header names, such as StableHLO_v1.9.3."""
    return content[len(MAGIC) + 1 : 64].partition(b"\0")[0].decode(errors="replace")


def _read(content: bytes) -> Module:
    if not content.startswith(MAGIC):
        return Module({}, problem="it is not StableHLO bytecode; export the model again")
    if importlib.util.find_spec("jaxlib") is None:
        raise GraphpassError(
            "the model holds a JAX module, and reading that needs the extra jax; "
            "run `pip install 'graphpass[jax]'`"
        )
    import subprocess

    command = [sys.executable, "-P", str(Path(__file__).with_name("child.py"))]
    paths = os.pathsep.join(path for path in sys.path if path not in ("", str(Path.cwd())))
    try:
        reply = subprocess.run(
            command,
            input=content,
            capture_output=True,
            timeout=_SECONDS,
            env={**os.environ, "PYTHONPATH": paths},
            check=True,
        )
        found = json.loads(reply.stdout)
        functions = {
            function.attrs["sym_name"]: function.regions[0]
            for function in _block(*found["body"]).body
            if function.op == "func.func" and len(function.regions) == 1
        }
    except (OSError, subprocess.SubprocessError, ValueError, RecursionError):
        step = "if it is not damaged, `pip install --upgrade jaxlib`"
        return Module({}, problem=f"jaxlib does not take this {producer(content)}; {step}")
    if "main" not in functions:
        return Module({}, problem="it has no function main; export the model again")
    counts = (found["attributes"].get(f"mhlo.num_{key}", 1) for key in ("partitions", "replicas"))
    return Module(functions, found["text"], found["digest"], max(counts))


def _block(arguments: list[Any], ops: list[Any]) -> Block:
    body = [_instruction(*op) for op in ops]
    returned = body.pop().operands if body and body[-1].op in _ENDS else ()
    return Block(_values(arguments), tuple(body), returned)


def _instruction(
    name: str, operands: list[int], results: list[Any], attrs: dict[str, Any], regions: list[Any]
) -> Instruction:
    op = name.removeprefix("stablehlo.")
    op = f"@{attrs['call_target_name']}" if op == "custom_call" else op
    blocks = tuple(_block(*region) for region in regions)
    return Instruction(op, tuple(operands), _values(results), attrs, blocks)


def _values(listed: list[Any]) -> tuple[ModuleValue, ...]:
    return tuple(ModuleValue(n, dtype, None if s is None else tuple(s)) for n, dtype, s in listed)
