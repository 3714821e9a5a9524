"""The shipped kernel tables say what TensorFlow says."""

import subprocess
import sys

import pytest

from graphpass.schema.kernels import bridge_rejects, constant_inputs, kernel_constraints
from tools.generate.kernels import fewest_kernels

FLOAT, INT32, STRING, BFLOAT16, COMPLEX128 = 1, 3, 7, 14, 18


def runs(device, op, **types):
    return any(
        all(dtype in kernel.get(attr, {dtype}) for attr, dtype in types.items())
        for kernel in kernel_constraints(device, op)
    )


@pytest.mark.parametrize(
    ("device", "op", "dtype", "expected"),
    [
        ("TPU", "MatMul", FLOAT, True),
        ("TPU", "MatMul", BFLOAT16, True),
        ("TPU", "MatMul", COMPLEX128, False),
        ("XLA_CPU", "MatMul", COMPLEX128, True),
        ("TPU", "CrossReplicaSum", FLOAT, True),
        ("XLA_CPU", "CrossReplicaSum", FLOAT, False),
        ("TPU", "ConcatV2", STRING, False),
        ("CPU", "ConcatV2", STRING, True),
        ("GPU", "Conv2D", FLOAT, True),
        ("GPU", "StringLower", STRING, False),
        ("GPU", "Identity", INT32, True),
    ],
)
def test_kernels_by_device_and_dtype(device, op, dtype, expected):
    assert runs(device, op, T=dtype) is expected


def test_an_unknown_op_has_no_kernel_and_no_demands():
    assert kernel_constraints("TPU", "NoSuchOp") == ()
    assert constant_inputs("NoSuchOp") == frozenset()
    assert not bridge_rejects("NoSuchOp")


def test_constant_inputs_name_arguments():
    assert constant_inputs("Reshape") == {"shape"}
    assert constant_inputs("Range") == {"start", "limit", "delta"}
    assert constant_inputs("MatMul") == frozenset()


def test_the_bridge_refuses_some_ops_that_have_a_kernel():
    assert kernel_constraints("TPU", "CollectiveAssignGroupV2")
    assert bridge_rejects("CollectiveAssignGroupV2")
    for op in ("MatMul", "Conv2D", "ResourceGather", "TensorListStack", "While", "XlaAllReduce"):
        assert not bridge_rejects(op)


def test_joining_kernels_admits_no_new_combination():
    kernels = [{"T": [1], "I": [3]}, {"T": [1], "I": [9]}, {"T": [2], "I": [3]}]
    pairs = {(t, i) for k in fewest_kernels(kernels) for t in k["T"] for i in k["I"]}
    assert pairs == {(1, 3), (1, 9), (2, 3)}
    assert len(fewest_kernels(kernels)) == 2


def test_reading_the_tables_does_not_import_tensorflow():
    script = (
        "import sys; from graphpass.schema.kernels import kernel_constraints;"
        "print(bool(kernel_constraints('TPU', 'Relu')), 'tensorflow' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["True", "False"]
