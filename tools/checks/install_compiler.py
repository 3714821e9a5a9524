"""Install the extra `tpu-compiler` if it can be had, and otherwise say in one line why not."""

import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"


def main() -> None:
    wanted = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]["tpu-compiler"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", *wanted]
    pip = subprocess.run(command, capture_output=True, text=True)
    importlib.invalidate_caches()
    if pip.returncode:
        errors = [line for line in pip.stderr.splitlines() if line.startswith("ERROR: ")]
        cause = errors[-1].removeprefix("ERROR: ") if errors else f"exit status {pip.returncode}"
        print(f"skipped: the TPU compiler and its tests, as pip could not install it ({cause})")
    elif not importlib.util.find_spec("libtpu"):
        print("skipped: the TPU compiler and its tests, as it exists only for Linux on x86-64")


if __name__ == "__main__":
    main()
