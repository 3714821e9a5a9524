"""Regenerate the table of what each TensorFlow release lacks, from the published wheels.

    python tools/generate/releases.py [--wheels FOLDER]

Nothing is installed or imported: each wheel's generated op wrappers name every public op and its
attributes. The last patch of each minor release is read; the wheels take about 4 GB.
"""

import argparse
import ast
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

TABLE = Path(__file__).resolve().parents[2] / "graphpass" / "schema" / "data" / "releases.json"
RELEASES = tuple(f"2.{minor}" for minor in range(8, 23))
PLATFORMS = ("manylinux2010", "manylinux2014", "manylinux_2_27", "manylinux_2_28")

_WRAPPERS = re.compile(r"tensorflow/.*/(gen_\w+|\w+_ops?_\w*wrapper)\.py")
_STABLEHLO = re.compile(r"get(?:Current|Minimum)Version\(\) \{ return Version\((.*?)\)")
_DOCSTRING = re.compile(r'r""".*?"""', re.DOTALL)
_OP = re.compile(r'_apply_op_helper\(\s*"([\w>]+)"')
_ATTRS = re.compile(r"^ +_attrs = (\(.*?\))\n +(?:_inputs_flat|_result) = ", re.DOTALL | re.M)


def wheel_of(release: str, folder: Path) -> Path:
    """The release's wheel, downloaded unless it is there."""
    pattern = f"tensorflow_cpu-{release}.*.whl"
    if not any(folder.glob(pattern)):
        python = "3.10" if int(release.split(".")[1]) < 16 else "3.12"
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
        command += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
        subprocess.run([*command, f"tensorflow-cpu=={release}.*"], check=True)
    return max(folder.glob(pattern))


def ops_in(source: str) -> dict[str, set[str]]:
    """The attributes of each op in one module of wrappers."""
    ops: dict[str, set[str]] = {}
    attrs: set[str] = set()
    # An op's eager fallback follows its wrapper, and is alone in listing the attributes of an op
    # that has no outputs.
    for function in _DOCSTRING.sub("", source).split("\ndef "):
        if op := _OP.search(function):
            attrs = ops.setdefault(op[1], set())
        for listing in _ATTRS.findall(function):
            names = ast.parse(listing, mode="eval").body.elts[::2]
            attrs.update(name.value for name in names)
    return ops


def ops_of(wheel: Path) -> dict[str, set[str]]:
    ops: dict[str, set[str]] = {}
    with zipfile.ZipFile(wheel) as archive:
        for name in filter(_WRAPPERS.fullmatch, archive.namelist()):
            ops.update(ops_in(archive.read(name).decode()))
    if "MatMul" not in ops:
        raise SystemExit(f"{wheel} holds no op wrappers where they are expected")
    return ops


def stablehlo_range(wheel: Path) -> list[list[int]]:
    """The oldest and the newest version that the wheel's headers name, if they do."""
    with zipfile.ZipFile(wheel) as archive:
        names = (n for n in archive.namelist() if n.endswith("stablehlo/dialect/Version.h"))
        found = {v for name in names for v in _STABLEHLO.findall(archive.read(name).decode())}
    return sorted([*map(int, version.split(","))] for version in found)


def gaps(releases: dict[str, dict[str, set[str]]]) -> dict[str, list[str]]:
    """For each `Op` and `Op.attribute` that only some releases have, the releases without it."""
    table = {}
    for op in sorted(set().union(*releases.values())):
        having = {release: ops[op] for release, ops in releases.items() if op in ops}
        table[op] = [release for release in releases if release not in having]
        for attr in sorted(set().union(*having.values())):
            table[f"{op}.{attr}"] = [release for release in having if attr not in having[release]]
    return {key: lacking for key, lacking in table.items() if lacking}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = Path.home() / ".cache" / "graphpass" / "wheels"
    parser.add_argument("--wheels", type=Path, default=default, help="where to keep the wheels")
    folder = parser.parse_args().wheels
    folder.mkdir(parents=True, exist_ok=True)
    table = gaps({release: ops_of(wheel_of(release, folder)) for release in RELEASES})
    lines = ",\n".join(f'"{key}":"{" ".join(lacking)}"' for key, lacking in table.items())
    ranges = {r: found for r in RELEASES if (found := stablehlo_range(wheel_of(r, folder)))}
    start = f'{{"releases":{json.dumps(RELEASES)},\n"stablehlo":{json.dumps(ranges)},\n'
    TABLE.write_text(f'{start}"lacking":{{\n{lines}\n}}}}\n')
    print(f"{TABLE.name}: {len(RELEASES)} releases, {len(table)} gaps")


if __name__ == "__main__":
    main()
