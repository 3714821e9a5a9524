"""Install graphpass outside the checkout, as users do, and convert the demo model with it.

One new environment takes a built wheel, and then the committed state by its git URL.
"""

import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command: object) -> None:
            subprocess.run(list(map(str, command)), cwd=folder, check=True)

        run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
        shutil.copytree(ROOT / "testdata" / "sentiment", folder / "sentiment")
        venv.create(folder / "env", with_pip=True)
        scripts = folder / "env" / "bin"
        for source in (*folder.glob("*.whl"), f"git+{ROOT.as_uri()}"):
            run(scripts / "pip", "install", "--quiet", source)
            run(scripts / "graphpass", "convert", "sentiment", "-o", "out", "--force")
            said = subprocess.run(
                [scripts / "graphpass", "plan", ROOT / "testdata" / "jax_images"],
                capture_output=True,
                text=True,
            )
            if "graphpass[jax]" not in said.stderr:
                sys.exit(f"a JAX model should have asked for the extra, and gave: {said.stderr}")
            run(scripts / "pip", "uninstall", "--quiet", "--yes", "graphpass")
            print(f"installed from {source}: converted and verified")


if __name__ == "__main__":
    main()
