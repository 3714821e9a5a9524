"""Run the tests under the oldest and the newest TensorFlow that graphpass supports.

    python -m tools.checks.releases [--folder build/releases] [RELEASE ...]

Each release gets an environment of its own in the folder. Tests that need the TPU compiler or a
browser skip there.
"""

import argparse
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

from graphpass.schema.releases import releases

ROOT = Path(__file__).resolve().parents[2]
TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis", "jsonschema")


def supported_ends() -> list[str]:
    """The lower bound in pyproject.toml, and the release that the shipped tables come from."""
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (oldest,) = (need.partition(">=")[2] for need in needs if need.startswith("tensorflow"))
    return [oldest, releases()[-1]]


def passes_under(release: str, folder: Path) -> bool:
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    wanted = [f"tensorflow=={release}.*", *TEST_TOOLS, "--editable", ROOT]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
    tests = [python, "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile"]
    return subprocess.run(tests, cwd=ROOT, check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", default=supported_ends())
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "releases")
    options = parser.parse_args()
    passed = {r: passes_under(r, options.folder.absolute() / r) for r in options.releases}
    for release, is_good in passed.items():
        print(f"TensorFlow {release}: {'passed' if is_good else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
