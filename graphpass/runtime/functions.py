"""Having a child process trace a Python function of tensors into a model."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from graphpass.io.scratch import scratch_folder
from graphpass.ir.attrs import Shape
from graphpass.runtime.process import Child

Spec: TypeAlias = tuple[str, Shape]


@dataclass(frozen=True)
class Tracing:
    """`function` is `module:name`, and `options` are its arguments that are no tensors.

    A parameter has the type in `stated`, else the one that the function declares, else that of its
    name in `known`. A lone parameter may also take `sole`.
    """

    function: str
    stated: Mapping[str, Spec]
    known: Mapping[str, Spec] = field(default_factory=dict)
    sole: Spec | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


def traced(tracing: Tracing, op_libraries: Sequence[str], timeout: float) -> Path:
    """A temporary SavedModel. Raises `ChildError`."""
    output = scratch_folder() / "function"
    is_ours = tracing.function.startswith(f"{__package__}.")
    path = [] if is_ours else [*(one for one in sys.path if one), str(Path.cwd())]
    with Child(timeout) as child:
        request = {**asdict(tracing), "path": path}
        child.ask("function", request=request, output=str(output), op_libraries=list(op_libraries))
    return output
