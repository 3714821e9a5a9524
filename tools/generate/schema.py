"""Regenerate the message descriptors and op definitions that graphpass ships.

They let graphpass read and edit models without importing TensorFlow. Run it with the newest
supported TensorFlow: python tools/generate/schema.py [NAME ...]. `converter_options` needs protoc,
and `serving` the package tensorflow-serving-api.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2

DATA = Path(__file__).resolve().parents[2] / "graphpass" / "schema" / "data"

MODULES = (
    "tensorflow.core.protobuf.saved_model_pb2",
    "tensorflow.core.protobuf.control_flow_pb2",
    "tensorflow.core.protobuf.queue_runner_pb2",
    "tensorflow.core.protobuf.tensor_bundle_pb2",
    "tensorflow.core.protobuf.fingerprint_pb2",
    "tensorflow.core.protobuf.tpu.topology_pb2",
    "tensorflow.core.example.example_pb2",
    "tensorflow.compiler.xla.xla_data_pb2",
    "tensorflow.python.training.checkpoint_state_pb2",
)


def _files(*modules: str) -> dict[str, descriptor_pb2.FileDescriptorProto]:
    """The files of these modules and their imports, each after the files it needs."""
    files: dict[str, descriptor_pb2.FileDescriptorProto] = {}

    def add(file: Any) -> None:
        if file.name in files:
            return
        for dependency in file.dependencies:
            add(dependency)
        files[file.name] = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        files[file.name].ClearField("options")

    for module in modules:
        add(importlib.import_module(module).DESCRIPTOR)
    return files


def descriptors() -> bytes:
    return descriptor_pb2.FileDescriptorSet(file=_files(*MODULES).values()).SerializeToString()


def serving() -> bytes:
    """What TF Serving's warm-up records need beyond `descriptors`."""
    files, known = _files("tensorflow_serving.apis.prediction_log_pb2"), _files(*MODULES)
    own = [file for name, file in files.items() if name not in known]
    return descriptor_pb2.FileDescriptorSet(file=own).SerializeToString()


def op_definitions() -> bytes:
    """Every registered op, internal ones included, without documentation text."""
    from tensorflow.core.framework import op_def_pb2
    from tensorflow.python.client import pywrap_tf_session as c_api
    from tensorflow.python.framework import kernels, op_def_registry

    listed = op_def_pb2.OpList.FromString(c_api.TF_GetBuffer(c_api.TF_GetAllOpList()))
    names = {op.name for op in listed.op}
    names |= {kernel.op for kernel in kernels.get_all_registered_kernels().kernel}
    ops = op_def_pb2.OpList(op=filter(None, map(op_def_registry.get, sorted(names))))
    for op in ops.op:
        op.ClearField("summary")
        for part in (op, *op.input_arg, *op.output_arg, *op.attr):
            part.ClearField("description")
    return bytes(ops.SerializeToString(deterministic=True))


def converter_options() -> bytes:
    with tempfile.NamedTemporaryFile() as out:
        subprocess.run(["protoc", f"-o{out.name}", "converter_options.proto"], cwd=DATA, check=True)
        return out.read()


if __name__ == "__main__":
    makers = {
        "descriptors": descriptors,
        "ops": op_definitions,
        "serving": serving,
        "converter_options": converter_options,
    }
    for name in sys.argv[1:] or makers:
        size = (DATA / f"{name}.binpb").write_bytes(makers[name]())
        print(f"{name}.binpb: {size:,} bytes")
