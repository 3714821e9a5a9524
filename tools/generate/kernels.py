"""Regenerate the kernel tables that graphpass ships, by asking TensorFlow's own registries.

    python tools/generate/kernels.py [--tpu-venv FOLDER]

Only the tensorflow-tpu wheel registers TPU kernels, and it cannot share an environment with the
stock wheel, so it is installed into one of its own. No TPU is needed. Linux x86-64 only.
"""

import argparse
import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

DATA = Path(__file__).resolve().parents[2] / "graphpass" / "schema" / "data"

TPU_WHEEL = "tensorflow-tpu==2.20.0"
# Without these the wheel looks for a TPU, and asks a cloud metadata server where it is.
OFFLINE = {"TPU_LOAD_LIBRARY": "0", "TPU_SKIP_MDS_QUERY": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
STOCK_DEVICES = {"cpu": "CPU", "gpu": "GPU", "xla_cpu": "XLA_CPU_JIT"}
# XlaOpRegistry::CompileTimeConstantInputArgNames(const std::string&)
CONSTANT_INPUTS_SYMBOL = (
    "_ZN10tensorflow13XlaOpRegistry32CompileTimeConstantInputArgNames"
    "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)

Kernel = dict[str, list[int]]


def registered_kernels() -> list[Any]:
    """Every KernelDef of the imported wheel."""
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    # XLA registers its kernels on the first compilation, even one that fails for want of a TPU.
    with contextlib.suppress(tf.errors.OpError):
        tf.function(lambda x: x + 1, jit_compile=True)(tf.constant(1.0))
    return list(kernels.get_all_registered_kernels().kernel)


def kernel_table(kernels: Iterable[Any], device: str) -> dict[str, list[Kernel]]:
    """For each op, the type constraints of its kernels on a device."""
    # A DEFAULT kernel stands in on any real device without one of its own (op_kernel.cc).
    devices = {device} if device.startswith("XLA_") else {device, "DEFAULT"}
    table: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        # A labelled kernel serves only nodes that ask for it by their `_kernel` attribute.
        if kernel.device_type in devices and not kernel.label:
            table.setdefault(kernel.op, []).append(constraints_of(kernel))
    return {op: fewest_kernels(found) for op, found in table.items()}


def constraints_of(kernel: Any) -> Kernel:
    """A kernel's allowed types by attribute. All constraints on one attribute must hold."""
    allowed: dict[str, set[int]] = {}
    for constraint in kernel.constraint:
        if types := set(constraint.allowed_values.list.type):
            allowed[constraint.name] = allowed.get(constraint.name, types) & types
    return {name: sorted(allowed[name]) for name in sorted(allowed)}


def fewest_kernels(kernels: list[Kernel]) -> list[Kernel]:
    """Join kernels that differ in one attribute only, which admits no new combination."""
    for name in sorted({name for kernel in kernels for name in kernel}):
        joined: dict[tuple[bool, str], Kernel] = {}
        for kernel in kernels:
            rest = json.dumps({key: types for key, types in kernel.items() if key != name})
            same = joined.setdefault((name in kernel, rest), dict(kernel))
            if name in kernel:
                same[name] = sorted({*same[name], *kernel[name]})
        kernels = list(joined.values())
    return sorted(kernels, key=json.dumps)


class CxxString(ctypes.Structure):
    """libstdc++'s std::string."""

    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("local", ctypes.c_char * 16))


class CxxSetNode(ctypes.Structure):
    """An element of libstdc++'s std::unordered_set<std::string>."""

    _fields_ = (("next", ctypes.c_void_p), ("text", CxxString))


class CxxSet(ctypes.Structure):
    """The start of libstdc++'s std::unordered_set."""

    _fields_ = (("buckets", ctypes.c_void_p), ("size", ctypes.c_size_t), ("first", ctypes.c_void_p))


def constant_inputs(ops: Iterable[str]) -> dict[str, list[str]]:
    """The inputs that XLA needs at compile time. Python has no binding, so call the C++."""
    import tensorflow as tf

    libraries = sorted(Path(tf.__file__).parent.glob("libtensorflow_*.so.2"))
    lookup = next(
        getattr(library, CONSTANT_INPUTS_SYMBOL)
        for library in (ctypes.CDLL(str(path)) for path in libraries)
        if hasattr(library, CONSTANT_INPUTS_SYMBOL)
    )
    lookup.restype = ctypes.POINTER(CxxSet)
    table: dict[str, list[str]] = {}
    for op in ops:
        names = lookup(ctypes.byref(CxxString(op.encode(), len(op))))
        address = names.contents.first if names else None
        while address:
            node = CxxSetNode.from_address(address)
            table.setdefault(op, []).append(node.text.data.decode())
            address = node.next
    return {op: sorted(names) for op, names in table.items()}


def write(name: str, table: Mapping[str, object]) -> None:
    """Write one op per line, so that a new TensorFlow gives a readable diff."""
    lines = [f'"{op}":{json.dumps(table[op], separators=(",", ":"))}' for op in sorted(table)]
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{name}: {len(table)} ops")


def dump_tpu_wheel(output: Path) -> None:
    """Runs in the TPU wheel's environment."""
    table = kernel_table(registered_kernels(), "XLA_TPU_JIT")
    if not table:
        raise SystemExit("this TensorFlow registers no TPU kernels")
    output.write_text(json.dumps([table, constant_inputs(table)]))


def ask_tpu_wheel(venv: Path) -> tuple[dict[str, list[Kernel]], dict[str, list[str]]]:
    """The TPU kernel table and its constant inputs. Creates the environment if need be."""
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", TPU_WHEEL], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "tpu.json"
        subprocess.run([python, __file__, "--dump-tpu-wheel", output], check=True)
        table, constants = json.loads(output.read_text())
    return table, constants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--tpu-venv",
        type=Path,
        default=Path.home() / ".cache" / "graphpass" / "tpu-venv",
        help=f"where to keep the environment with {TPU_WHEEL}",
    )
    parser.add_argument("--dump-tpu-wheel", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.update(OFFLINE)
    if arguments.dump_tpu_wheel:
        dump_tpu_wheel(arguments.dump_tpu_wheel)
        return

    from probe_bridge import rejected_ops

    tpu, constants = ask_tpu_wheel(arguments.tpu_venv)
    write("kernels_tpu", tpu)
    kernels = registered_kernels()
    for name, device in STOCK_DEVICES.items():
        write(f"kernels_{name}", kernel_table(kernels, device))
    # A cluster is checked with the stock wheel and served by a TPU build: it must suit both.
    for op, names in constant_inputs(kernel_table(kernels, "XLA_CPU_JIT")).items():
        constants[op] = sorted({*names, *constants.get(op, ())})
    write("constant_inputs", constants)
    write("bridge_rejects", rejected_ops(tpu))


if __name__ == "__main__":
    main()
