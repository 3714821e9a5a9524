"""What `reduce` holds on to: the way in which a model fails a check."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from graphpass.api.audit import audit
from graphpass.api.compile import compile as compile_for_tpu
from graphpass.api.convert import convert
from graphpass.api.evidence import RehearsalError, VerificationError
from graphpass.api.load import load
from graphpass.api.rehearse import rehearse
from graphpass.auditing.registry import matching
from graphpass.devices.clusters import uses_tpu
from graphpass.messages.errors import GraphpassError, NotApplicableError, OptionError
from graphpass.messages.wording import printable

_NOT_A_COMMAND = (126, 127)
_RUNNING = ("trust", "timeout", "op_library")


class Failure(NamedTuple):
    """Two failures are the same if their `kind` is. `text` is what --match searches."""

    kind: str
    text: str = ""


Checker: TypeAlias = Callable[[Path], Failure | None]


def checker(check: str | Callable[[Path], object], keywords: Mapping[str, Any]) -> Checker:
    """`keywords` are those that the built-in checks pass on. Raises `OptionError`."""
    if callable(check):
        return lambda path: Failure("the check is true") if check(path) else None
    if not check.strip():
        raise OptionError("--check is empty; give a command, or audit:RULE, convert or compile")
    if found := re.fullmatch(r"audit(?::(\S+))?", check):
        return partial(
            _audited, [rule.code for rule in matching(found[1] or "ALL")], bool(found[1]), keywords
        )
    if check == "compile" and "topology" not in keywords:
        raise OptionError("--check compile needs a TPU slice; add --topology, such as v5e-4")
    built_in = {"convert": _converted, "compile": _compiled, "rehearse": _rehearsed}
    if check in built_in:
        return partial(built_in[check], {k: v for k, v in keywords.items() if k != "runtime"})
    return partial(_command, check, keywords["timeout"])


def _only(keywords: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: keywords[name] for name in names if name in keywords}


def _audited(
    codes: list[str], is_named: bool, keywords: Mapping[str, Any], path: Path
) -> Failure | None:
    """Without a named rule, it is the first error that counts."""
    given = _only(keywords, "target", "runtime", "topology")
    if is_named and any(code.startswith("EXE") for code in codes):
        given |= {"run": True, **_only(keywords, *_RUNNING)}
    for finding in audit(path, isolated=True, select=codes, **given).findings:
        if finding.code in codes and (is_named or finding.severity == "error"):
            at = f" at a {finding.op}" if finding.op else ""
            return Failure(f"{finding.severity} {finding.code}{at}", finding.message)
    return None


def _converted(keywords: Mapping[str, Any], path: Path) -> Failure | None:
    try:
        convert(path, **keywords)
    except (VerificationError, RehearsalError) as error:
        evidence = error.verification if isinstance(error, VerificationError) else error.rehearsal
        return Failure(f"conversion ends with the verdict {evidence.verdict}", str(error))
    except NotApplicableError as error:
        return Failure(f"conversion is refused ({type(error).__name__})", str(error))
    except GraphpassError:
        raise
    except Exception as error:  # A crash of ours is just what a bug report is for.
        return Failure(f"conversion crashes with {type(error).__name__}", str(error))
    return None


def _for_tpu(keywords: Mapping[str, Any], path: Path) -> Any:
    model = load(path)
    if uses_tpu(model.metagraphs[0]):
        return path
    placing = dict(keywords)
    if not placing.keys() & {"replicas", "cores_per_replica", "device_assignment"}:
        placing.pop("topology", None)
    return convert(model, verify=False, **placing).model


def _compiled(keywords: Mapping[str, Any], path: Path) -> Failure | None:
    given = _only(keywords, "topology", *_RUNNING)
    found = compile_for_tpu(_for_tpu(keywords, path), **given)
    problems = "; ".join(program.problem or "" for program in found.programs)
    is_failure = found.verdict in ("failed", "too-large")
    return Failure(f"compilation ends with {found.verdict}", problems) if is_failure else None


def _rehearsed(keywords: Mapping[str, Any], path: Path) -> Failure | None:
    found = rehearse(_for_tpu(keywords, path), **_only(keywords, "topology", *_RUNNING))
    is_failure = found.verdict in ("failed", "different")
    return (
        Failure(f"rehearsal ends with {found.verdict}", found.reason or "") if is_failure else None
    )


def _command(template: str, timeout: float, path: Path) -> Failure | None:
    """The shell runs it, with the model's path for each `{}`, or else after it."""
    quoted = shlex.quote(str(path))
    line = template.replace("{}", quoted) if "{}" in template else f"{template} {quoted}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            line,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            kind = f"the command exits with {process.wait(timeout)}"
        except subprocess.TimeoutExpired:
            kind = f"the command does not end within {timeout:g} s"
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            process.wait()
        log.seek(0)
        text = log.read().decode(errors="replace")
    if process.returncode in _NOT_A_COMMAND:
        raise OptionError(
            f"--check cannot be run ({printable(text.strip()[-200:])}); give a command, or one of "
            "audit:RULE, convert, compile and rehearse"
        )
    return Failure(kind, text) if process.returncode else None
