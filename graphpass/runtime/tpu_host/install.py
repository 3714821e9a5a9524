"""Building the simulated TPU host in the user's cache folder. Nothing else downloads anything."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from graphpass.messages.errors import GraphpassError
from graphpass.messages.wording import printable

# The C++ is written against the headers of this very release.
RELEASE = "2.20.0"
_WHEEL = f"tensorflow-tpu=={RELEASE}"
# Only its C++ libraries are used, so one wheel serves every version of Python.
_WHEEL_TAGS = ("--python-version=3.11", "--platform=manylinux2014_x86_64", "--only-binary=:all:")
_LIBRARIES = ("libtensorflow_cc.so.2", "libtensorflow_framework.so.2")
_INCLUDES = ("com_googlesource_code_re2", "farmhash_archive/src", "highwayhash")
_INCLUDES_MLIR = "llvm-project/mlir/include"
_FLAGS = (
    *("-std=c++17", "-w", "-fPIC", "-DNDEBUG", "-DLIBTPU_ON_GCE"),
    *("-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64"),
)
_SOURCES = Path(__file__).parent
_FREE_BYTES = 1_500_000_000


def library() -> Path:
    """Where the host built from these sources lies, once it is installed."""
    sources = sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return _runtime_folder() / f"host-{digest[:16]}.so"


def require_installed() -> None:
    """Raise `GraphpassError` unless the host can be started here."""
    _require_platform()
    if not library().exists():
        state = "must be rebuilt for this release" if _runtime_folder().exists() else "is missing"
        raise GraphpassError(
            f"the simulated TPU host {state}; run `graphpass rehearse --install` once"
        )


def install(progress: Callable[[str], None]) -> Path:
    """Download and build what is missing, and return the folder. Raises `GraphpassError`.

    Each part appears whole or not at all, so an interrupted or concurrent run does no harm.
    """
    _require_platform()
    folder = _runtime_folder()
    if library().exists():
        return folder
    compiler = _compiler()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder.parent) as scratch:
            if not folder.exists():
                _fetch_runtime(Path(scratch), folder, progress)
            _build(compiler, Path(scratch), folder, progress).replace(library())
    except OSError as error:
        raise GraphpassError(
            f"the simulated TPU host cannot be written to {printable(folder.parent)} "
            f"({printable(error.strerror or error)}); set XDG_CACHE_HOME to another folder"
        ) from error
    return folder


def intention() -> str | None:
    """What `install` would download, to be said beforehand; None if nothing."""
    _require_platform()
    if _runtime_folder().exists():
        return None
    return (
        f"this downloads the wheel {_WHEEL} (about 250 MB, Apache 2.0) from pip's package index, "
        f"and keeps 1 GB of it in {printable(_runtime_folder())}"
    )


def _runtime_folder() -> Path:
    return platformdirs.user_cache_path("graphpass") / f"tpu-host-{RELEASE}"


def _require_platform() -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise GraphpassError(
            "TensorFlow's TPU runtime exists only for Linux on x86-64, so a model cannot be "
            f"rehearsed on {platform.system()} {platform.machine()}; use a machine of that kind"
        )


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise GraphpassError(
            f"building the simulated TPU host needs a C++ compiler, and {printable(command[0])} "
            "was not found; install g++, or name another compiler in CXX"
        )
    return command


def _fetch_runtime(scratch: Path, folder: Path, progress: Callable[[str], None]) -> None:
    if shutil.disk_usage(scratch).free < _FREE_BYTES:
        raise OSError(f"it needs {_FREE_BYTES / 1e9:g} GB of free space")
    if importlib.util.find_spec("pip") is None:
        raise GraphpassError(
            "downloading the simulated TPU host needs the extra rehearse; install "
            "'graphpass[rehearse]' as you installed graphpass"
        )
    progress(f"downloading {_WHEEL}")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-cache-dir"]
    _run([*pip, *_WHEEL_TAGS, "--dest", scratch, _WHEEL], f"pip could not download {_WHEEL}")
    progress("unpacking its libraries and headers")
    wanted = tuple(f"tensorflow/{name}" for name in (*_LIBRARIES, "include/"))
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(wanted)])
    try:
        (scratch / "tensorflow").rename(folder)
    except OSError:
        if not folder.exists():
            raise


def _build(
    compiler: Sequence[str], scratch: Path, folder: Path, progress: Callable[[str], None]
) -> Path:
    external = [folder / "include" / "external" / name for name in (*_INCLUDES, _INCLUDES_MLIR)]
    includes = [f"-I{path}" for path in (folder / "include", *external)]
    failure = f"{printable(compiler[0])} could not build the simulated TPU host"

    def compiled(source: Path) -> Path:
        target = scratch / f"{source.stem}.o"
        _run([*compiler, *_FLAGS, *includes, "-c", source, "-o", target], failure)
        return target

    progress("compiling the simulated TPU host, which takes a minute or two")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sorted(_SOURCES.glob("*.cc"))))
    libraries = [f"-L{folder}", *(f"-l:{name}" for name in _LIBRARIES), "-Wl,-rpath,$ORIGIN"]
    built = scratch / "host.so"
    _run([*compiler, "-shared", *objects, *libraries, "-Wl,--no-undefined", "-o", built], failure)
    return built


def _run(command: Sequence[str | Path], failure: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise GraphpassError(
            f"{failure} ({printable(cause[:300])}); mend that, and run "
            "`graphpass rehearse --install` again"
        )
