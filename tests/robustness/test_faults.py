"""Whatever happens to a run, the input is untouched, OUT is whole, and no child lives on."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest

import graphpass
from tests.robustness.kill_points import files_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are found in /proc")
# Under a limit on file sizes, Python would cache bytecode that is cut short.
GRAPHPASS = (sys.executable, "-B", "-m", "graphpass")
KILL_POINTS = Path(__file__).with_name("kill_points.py")


@pytest.fixture
def source(sentiment, tmp_path):
    """A copy of the model, which must be as it was when the test ends."""
    copy = shutil.copytree(sentiment, tmp_path / "source")
    yield copy
    assert files_of(copy) == files_of(sentiment)


@pytest.fixture
def output(tmp_path):
    (tmp_path / "outputs" / "out").mkdir(parents=True)
    (tmp_path / "outputs" / "out" / "old").write_text("old")
    return tmp_path / "outputs" / "out"


def converting(source, output, *flags, **options):
    command = [*GRAPHPASS, "convert", source, "-o", output, *flags]
    mark = uuid.uuid4().hex
    environment = {**os.environ, "TEST_MARK": mark, "TMPDIR": str(source.parent)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes, **options), mark


def processes_with(mark):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (entry / "environ").read_bytes():
                found.append(int(entry.name))
    return sorted(found)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def workers_of(process, mark):
    """The children that run a model, forked by the child that imported TensorFlow."""
    parents, threaded = {}, []
    for pid in processes_with(mark):
        with contextlib.suppress(OSError):
            parents[pid] = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            # TensorFlow's own import starts programs too, but those have one thread.
            threaded += [pid] * (len(list(Path(f"/proc/{pid}/task").iterdir())) > 1)
    return [pid for pid in threaded if parents.get(parents[pid]) == process.pid]


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129), (signal.SIGKILL, -9)],
)
@pytest.mark.long
def test_a_signal_during_verification(source, output, number, status):
    # A shell starts its background jobs, perhaps these tests, with SIGINT ignored.
    def attentive():
        for one in (signal.SIGINT, signal.SIGHUP):
            signal.signal(one, signal.SIG_DFL)

    process, mark = converting(source, output, "--force", preexec_fn=attentive)
    wait_until(lambda: workers_of(process, mark))
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    wait_until(lambda: not processes_with(mark))
    assert files_of(output) == {Path("old"): b"old"}
    assert (list(output.parent.iterdir()) == [output]) == (number != signal.SIGKILL)
    if number == signal.SIGKILL:
        converting(source, output, "--prove-only")[0].communicate()
    assert not list(source.parent.glob("graphpass-*"))


@pytest.mark.parametrize(("number", "cause"), [("SIGSEGV", "crashed"), ("SIGSTOP", "no answer")])
@pytest.mark.long
def test_a_child_that_crashes_or_hangs(source, output, number, cause):
    graph = Path(__file__).parents[2] / "testdata" / "control_flow.pbtxt"
    shutil.copy(graph, source.with_name("graph"))
    process, mark = converting(
        source.with_name("graph"), output / "old", "--force", "--timeout", "2"
    )
    while process.poll() is None:
        for pid in workers_of(process, mark):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, number))
        time.sleep(0.002)
    message = process.communicate()[1].splitlines()[-1]
    assert (process.returncode, message.startswith("error: ")) == (2, True)
    assert cause in message
    wait_until(lambda: not processes_with(mark))
    assert files_of(output) == {Path("old"): b"old"}


def test_a_kill_at_any_point_leaves_the_old_output_or_the_whole_new_one(source, tmp_path):
    command = [sys.executable, KILL_POINTS, source, tmp_path / "outputs"]
    states = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert set(states) == {"old", "new"}
    assert len(states) > 10


def test_a_kill_never_leaves_a_graph_file_beside_other_weights(tf, tmp_path):
    for number in (1, 2):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.Variable(np.full(number, number)).initializer)
            tf.compat.v1.train.Saver().save(session, str(tmp_path / str(number)))
    command = [
        sys.executable,
        KILL_POINTS,
        *(tmp_path / n for n in ("1.meta", "outputs", "2.meta")),
    ]
    states = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert set(states) == {"old", "absent", "new"}


def little_room(size=4096):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    "words",
    [
        ("audit", "MODEL", "--target", "tpu", "--write-baseline"),
        ("assign", "--topology", "v5e-8", "--replicas", "8", "-o"),
        ("draw", "MODEL", "-o"),
    ],
    ids=lambda words: words[0],
)
def test_a_full_disk_keeps_an_earlier_file(sentiment, tmp_path, words):
    path = tmp_path / "kept.dot"
    words = [sentiment if word == "MODEL" else word for word in words]
    command = [*GRAPHPASS, *words, path]
    subprocess.run(command, capture_output=True, check=False)
    earlier = path.read_bytes()
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, preexec_fn=lambda: little_room(8)
    )
    assert (done.returncode, "cannot be written: File too large" in done.stderr) == (2, True)
    assert files_of(tmp_path) == {Path(path.name): earlier}


def test_a_full_disk(source, output):
    process, _ = converting(source, output, "--force", "--no-verify", preexec_fn=little_room)
    message = process.communicate()[1]
    assert process.returncode == 2
    assert message == f"error: {output} cannot be written: File too large; nothing was changed\n"
    assert files_of(output.parent) == {Path("out/old"): b"old"}


@pytest.mark.parametrize("force", [[], ["--force"]], ids=["first wins", "forced"])
def test_two_runs_on_one_output(source, tmp_path, force):
    forms = [["--no-verify", *force], ["--no-verify", "--bfloat16", *force]]
    runs = [converting(source, tmp_path / "outputs" / "out", *flags)[0] for flags in forms]
    for process in runs:
        process.communicate()
    assert sorted(process.returncode for process in runs) == ([0, 0] if force else [0, 2])
    whole = [
        files_of(graphpass.convert(source, verify=False, bfloat16=b).model.save(tmp_path / str(b)))
        for b, process in zip((False, True), runs, strict=True)
        if process.returncode == 0
    ]
    assert files_of(tmp_path / "outputs" / "out") in whole
    assert [path.name for path in (tmp_path / "outputs").iterdir()] == ["out"]
