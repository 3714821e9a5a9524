"""Give mutated files and options to every command that reads them without running a model.

    python -m tools.fuzz.inputs [COUNT] [FIRST_SEED]

A case fails on any exception but a GraphpassError, on a hang, and on runaway memory.
"""

import contextlib
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

import graphpass
from graphpass.datasets.formats import batches_of
from graphpass.datasets.wanted import Input, Wanted
from graphpass.devices.topology import load_topology
from graphpass.io.parse import parse_file

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
CASE_SECONDS = 20
MEMORY_BYTES = 2**31

_NUMBERS = (0, 1, -1, 2, 3, 7, 20, 101, 2**31 - 1, -(2**31))
_WORDS = ("", ":", "^", ",", "=", "-1", "1e999", "9" * 30, "(", "\0", "é", "\x1b[2J", "*", "/")
_FORMS: tuple[dict[str, Any], ...] = (
    {},
    {"bfloat16": True, "batch_sizes": "2,4"},
    {"replicas": 2, "topology": "v5e-4", "cores_per_replica": 2, "soft_placement": True},
    {"target": "cpu", "replicas": 2, "collectives": True},
)
_PASSES = ("prune", "inline", "strip-debug", "clear-devices", "nchw-to-nhwc", "to-float32")
_CONVERTER_OPTIONS = """tpu_functions { signature_name: "serve" }
batch_options { max_batch_size: 8 allowed_batch_sizes: [2, 8] }
xla_sharding_options { num_cores_per_replica: 2
  sharding_specs { var_name_regex: "emb.*" split_spec { dimension: 1 num_devices: 2 } } }"""
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "tags": ("serve", {}),
    "signature": ("serving_default", {}),
    "outputs": ("StatefulPartitionedCall:0", {}),
    "keep_on_host": ("^sentiment/(hidden|scores)/.*", {}),
    "shape": ("text=4", {}),
    "test_batches": ("1,4", {}),
    "master": ("grpc://localhost:2222", {}),
    "batch_sizes": ("1,8,32", {}),
    "shard": ("embedding/*:1", {"cores_per_replica": 2}),
    "topology": ("v5e-8", {"replicas": 2}),
    "batch_axis": ("text=0", {"replicas": 2}),
    "tpu_metadata": ("host_compute_core=a:0", {}),
    "devices": ("/job:w/task:0/device:CPU:1,/job:w/task:1", {"target": "cpu"}),
    "converter_options": (_CONVERTER_OPTIONS, {}),
}


def mutated_bytes(rng: random.Random, content: bytes) -> bytes:
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, source = (rng.randrange(len(data) + 1) for _ in range(2))
        match rng.randrange(5):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1:
                del data[at : at + rng.choice((1, 1, 8, len(data)))]
            case 2:
                data[at:at] = data[source : source + rng.randint(1, 40)]
            case _:
                data[at : at + rng.randrange(2)] = rng.choice(_WORDS).encode()
    return bytes(data)


def mutate_fields(rng: random.Random, proto: Any) -> None:
    """Clear or change a few fields. The file still parses, so this reaches past the parser."""
    slots = []
    pending = [proto]
    for message in pending:
        for field, value in message.ListFields():
            if field.name not in ("stripped_op_list", "concrete_functions", "nodes"):
                slots.append((message, field))
                if field.message_type:
                    is_map = field.message_type.GetOptions().map_entry
                    items = [value[k] for k in sorted(value)] if is_map else _items(value)
                    pending += (item for item in items if hasattr(item, "ListFields"))
    texts = [v for m, f in slots for v in _items(getattr(m, f.name)) if isinstance(v, str)]
    for message, field in rng.sample(slots, rng.randint(1, 4)):
        value = getattr(message, field.name)
        new = rng.choice(texts if field.type == FieldDescriptor.TYPE_STRING else _NUMBERS)
        with contextlib.suppress(TypeError, ValueError):
            if hasattr(value, "keys") and value:
                del value[rng.choice(sorted(value))]
            elif hasattr(value, "pop") and value:
                index = rng.randrange(len(value))
                if field.message_type or rng.random() < 0.3:
                    del value[index]
                else:
                    value[index] = new
            elif field.message_type or rng.random() < 0.2:
                message.ClearField(field.name)
            else:
                setattr(message, field.name, new)


def _items(value: Any) -> list[Any]:
    return list(value) if hasattr(value, "extend") else [value]


class Fuzzer:
    """Holds the sound files that each case starts from."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.plain = folder, TESTDATA / "sentiment"
        self.models = [self.plain, TESTDATA / "control_flow.pbtxt"]
        for index, form in enumerate(_FORMS[1:]):
            output = folder / f"form{index}"
            graphpass.convert(self.plain, output=output, verify=False, **form)
            self.models.append(output)
        (folder / "topology").write_bytes(load_topology("v3-8").serialize())
        graphpass.assign(topology="v3-8", replicas=2, output=folder / "assignment.pbtxt")
        graphpass.audit(self.models[3], isolated=True, write_baseline=folder / "baseline")
        (folder / "settings").write_text('[tool.graphpass]\nselect = ["TPU"]\nruntime = "2.15"\n')
        from numpy import savez

        savez(folder / "feed.npz", text=["good"], other=[1.0])

    def failures(self, seed: int) -> Iterator[str]:
        rng = random.Random(seed)
        cases = rng.choice([self._model, self._model, self._model, self._side_file, self._option])
        for name, call in cases(rng).items():
            signal.alarm(CASE_SECONDS)
            try:
                call()
            except graphpass.GraphpassError:
                pass
            except Exception:
                yield f"seed {seed}, {name!a}:\n{traceback.format_exc(-4)}"
            finally:
                signal.alarm(0)

    def _model(self, rng: random.Random) -> dict[str, Callable[[], object]]:
        source, path = rng.choice([*self.models, self.models[1]]), self.folder / "case"
        shutil.rmtree(path, ignore_errors=True)
        if source.is_dir():
            file = shutil.copytree(source, path) / "saved_model.pb"
        else:
            path.mkdir()
            file = path = Path(shutil.copy(source, path))
        if rng.random() < 0.75:
            proto, is_text = parse_file(file)
            mutate_fields(rng, proto)
            text = text_format.MessageToString(proto) if is_text else ""
            file.write_bytes(text.encode() or proto.SerializeToString())
        else:
            file = rng.choice([file, *path.glob("variables/*.index")])
            file.write_bytes(mutated_bytes(rng, file.read_bytes()))
        writing = {"output": self.folder / f"out{source.suffix}", "force": True}
        form, name = rng.choice(_FORMS), rng.choice(_PASSES)
        return {
            "inspect": lambda: graphpass.inspect(path),
            "audit": lambda: graphpass.audit(path, isolated=True, runtime="2.8"),
            "convert": lambda: graphpass.convert(path, verify=False, **writing, **form),
            "lower": lambda: graphpass.lower(path, **writing),
            "transform": lambda: graphpass.transform(path, passes=[name], verify=False, **writing),
            "diff": lambda: graphpass.diff(source, path, output=self.folder / "picture.dot"),
        }

    def _side_file(self, rng: random.Random) -> dict[str, Callable[[], object]]:
        path = self.folder / "side"
        on_pod = {"topology": "v3-8", "device_assignment": path}
        readers: dict[str, Callable[[], object]] = {
            "topology": lambda: graphpass.assign(topology=path, replicas=2),
            "assignment.pbtxt": lambda: graphpass.plan(self.plain, **on_pod),
            "baseline": lambda: graphpass.audit(self.models[3], isolated=True, baseline=path),
            "settings": lambda: graphpass.audit(self.plain, config=path),
            "feed.npz": lambda: [*batches_of(path, Wanted("", {"text": Input("string", None)}, 8))],
        }
        name = rng.choice(list(readers))
        path.write_bytes(mutated_bytes(rng, (self.folder / name).read_bytes()))
        return {name: readers[name]}

    def _option(self, rng: random.Random) -> dict[str, Callable[[], object]]:
        def garbled(text: str) -> str:
            return mutated_bytes(rng, text.encode()).decode(errors="surrogateescape")

        key = rng.choice(list(_OPTIONS))
        options = {key: garbled(_OPTIONS[key][0]), **_OPTIONS[key][1]}
        name = f"downgrade({garbled('runtime=2.8')})"
        return {
            str(options): lambda: graphpass.convert(self.plain, verify=False, **options),
            name: lambda: graphpass.transform(self.plain, passes=[name], verify=False),
        }


def _time_is_up(*_: object) -> None:
    raise TimeoutError(f"no answer within {CASE_SECONDS} s")


def main(count: int = 5000, first: int = 0) -> None:
    signal.signal(signal.SIGALRM, _time_is_up)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    failed = 0
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(Path(folder))
        for seed in range(first, first + count):
            for failure in fuzzer.failures(seed):
                failed += 1
                print(failure, flush=True)
    print(f"{count} cases, {failed} failures")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
