"""Rewrite TensorFlow models for TPUs and several devices, and show that they compute the same.

Each command of `graphpass` is a function here, with its flags as keywords. The names in
`__all__` are the public API, with those of `graphpass.edit` and `graphpass.results`. Every other
module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from graphpass.messages.display import Displayed as _Displayed
from graphpass.support.version import VERSION

if TYPE_CHECKING:
    from graphpass.analysis.inspection import Inspection as Inspection
    from graphpass.api.assign import assign as assign
    from graphpass.api.audit import audit as audit
    from graphpass.api.compile import compile as compile
    from graphpass.api.convert import Conversion as Conversion
    from graphpass.api.convert import convert as convert
    from graphpass.api.diff import diff as diff
    from graphpass.api.draw import Drawing as Drawing
    from graphpass.api.draw import draw as draw
    from graphpass.api.evidence import NothingToPlaceError as NothingToPlaceError
    from graphpass.api.evidence import RehearsalError as RehearsalError
    from graphpass.api.evidence import VerificationError as VerificationError
    from graphpass.api.explain import explain as explain
    from graphpass.api.inspect import inspect as inspect
    from graphpass.api.load import load as load
    from graphpass.api.lower import Lowering as Lowering
    from graphpass.api.lower import lower as lower
    from graphpass.api.model import Model as Model
    from graphpass.api.optimize import Optimization as Optimization
    from graphpass.api.optimize import optimize as optimize
    from graphpass.api.passes import passes as passes
    from graphpass.api.plan import plan as plan
    from graphpass.api.profile import profile as profile
    from graphpass.api.reduce import Reduction as Reduction
    from graphpass.api.reduce import reduce as reduce
    from graphpass.api.rehearse import install_tpu_host as install_tpu_host
    from graphpass.api.rehearse import rehearse as rehearse
    from graphpass.api.transform import Transformation as Transformation
    from graphpass.api.transform import transform as transform
    from graphpass.api.verify import verify as verify
    from graphpass.auditing import Audit as Audit
    from graphpass.auditing import Finding as Finding
    from graphpass.auditing.rule import Explanation as Explanation
    from graphpass.compilation import Compilation as Compilation
    from graphpass.devices.result import DeviceAssignment as DeviceAssignment
    from graphpass.diffing import Diff as Diff
    from graphpass.measuring.result import Profile as Profile
    from graphpass.messages.errors import GraphpassError as GraphpassError
    from graphpass.messages.errors import ModelError as ModelError
    from graphpass.messages.errors import NotApplicableError as NotApplicableError
    from graphpass.messages.errors import OptionError as OptionError
    from graphpass.messages.errors import OutputError as OutputError
    from graphpass.planning.plan import Plan as Plan
    from graphpass.rehearsal.result import Rehearsal as Rehearsal
    from graphpass.verification import Verification as Verification


__version__ = VERSION

# Names load on first use, so that a quick command does not pay for networkx and numpy.
_HOMES = {
    "Audit": "auditing",
    "Compilation": "compilation",
    "Conversion": "api.convert",
    "DeviceAssignment": "devices.result",
    "Explanation": "auditing.rule",
    "Finding": "auditing",
    "Diff": "diffing",
    "Drawing": "api.draw",
    "GraphpassError": "messages.errors",
    "Inspection": "analysis.inspection",
    "Lowering": "api.lower",
    "Model": "api.model",
    "ModelError": "messages.errors",
    "NotApplicableError": "messages.errors",
    "NothingToPlaceError": "api.evidence",
    "Optimization": "api.optimize",
    "OptionError": "messages.errors",
    "OutputError": "messages.errors",
    "Plan": "planning.plan",
    "Profile": "measuring.result",
    "Reduction": "api.reduce",
    "Rehearsal": "rehearsal.result",
    "RehearsalError": "api.evidence",
    "Transformation": "api.transform",
    "Verification": "verification",
    "VerificationError": "api.evidence",
    "assign": "api.assign",
    "audit": "api.audit",
    "compile": "api.compile",
    "convert": "api.convert",
    "explain": "api.explain",
    "diff": "api.diff",
    "draw": "api.draw",
    "inspect": "api.inspect",
    "install_tpu_host": "api.rehearse",
    "load": "api.load",
    "lower": "api.lower",
    "optimize": "api.optimize",
    "passes": "api.passes",
    "plan": "api.plan",
    "profile": "api.profile",
    "reduce": "api.reduce",
    "rehearse": "api.rehearse",
    "transform": "api.transform",
    "verify": "api.verify",
}
__all__ = list(_HOMES)


def _notebook_html(result: object) -> str:
    from graphpass.pictures.notebook import notebook_html

    return notebook_html(result)


_Displayed.draw_with(_notebook_html)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("edit", "results"):
            return importlib.import_module(f"graphpass.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'graphpass' has no attribute {name!r}")
        return getattr(importlib.import_module(f"graphpass.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
