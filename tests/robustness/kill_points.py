"""Kill a conversion before each of its file operations in turn, and print what OUT then holds."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import graphpass

EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "ctypes.dlsym")


def files_of(path):
    return {p.relative_to(path): p.read_bytes() for p in path.rglob("*") if p.is_file()}


def survives(model, output, step):
    """Whether a child that dies at its `step`th file operation had finished by then."""
    if (pid := os.fork()) == 0:
        counter = itertools.count()

        def die(event, _):
            if event in EVENTS and next(counter) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die)
        model.save(output, force=True)
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0


def over_a_metagraph(source, folder, earlier):
    model, output = graphpass.load(source), Path(folder, "out.meta")

    def visible():
        return {path: path.read_bytes() for path in Path(folder).glob("out.*")}

    model.save(output)
    new = visible()
    for step in itertools.count():
        shutil.rmtree(folder)
        graphpass.load(earlier).save(output)
        old = visible()
        finished = survives(model, output, step)
        held = visible()
        kept = all(content in files_of(Path(folder)).values() for content in old.values())
        absent = "absent" if kept and output not in held else "broken"
        print("new" if held == new else "old" if held == old else absent)
        if finished:
            return


def over_a_folder(source, folder):
    model, output = graphpass.convert(source, verify=False).model, Path(folder, "out")
    new = files_of(model.save(output))
    for step in itertools.count():
        shutil.rmtree(output)
        output.mkdir()
        (output / "old").write_text("old")
        finished = survives(model, output, step)
        held = files_of(output)
        print("new" if held == new else "old" if held == {Path("old"): b"old"} else "broken")
        if finished:
            return
        # The next run starts by removing what this one left, which would shift its steps.
        model.save(output, force=True)
        if [path.name for path in Path(folder).iterdir() if any(path.glob("new/*"))]:
            print("litter")


if __name__ == "__main__":
    (over_a_folder if len(sys.argv) == 3 else over_a_metagraph)(*sys.argv[1:])
