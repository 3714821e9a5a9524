"""The manual's commands and programs work and print what it shows, and its links lead somewhere."""

import contextlib
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from graphpass.cli import group
from graphpass.runtime.tpu import is_installed
from graphpass.runtime.tpu_host.install import library

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]
# These exit 1 when they find what an example sets out to show.
FINDERS = ("audit", "diff")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def can_run(words):
    """Nothing is downloaded here, and the optional tools may be absent."""
    if "rehearse" in words or "--rehearse" in words:
        return "--install" not in words and library().exists()
    return words[1] != "compile" or is_installed()


def commands(page):
    """Each command, and the text block that shows its output, if one follows it."""
    pattern = r"^```sh\n(.*?)^```\n(?:\s*^```text\n(.*?)^```)?"
    found = re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)
    assert [shown for _, shown in found if shown] == blocks(page, "text"), (
        "put it after its command"
    )
    for block, shown in found:
        texts = re.split(r"^(?=[\w#])", block.replace("\\\n", ""), flags=re.MULTILINE)
        for text in texts:
            words = shlex.split(text, comments=True)
            if words[:1] == ["graphpass"] and can_run(words):
                yield words[1:], shown if text is texts[-1] else ""


def shows(shown, printed):
    """A line of three dots stands for any lines, and three dots within a line for any words."""
    lines = (
        r"(?:.*\n)*?"
        if line.strip() == "..."
        else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in shown.splitlines()
    )
    return re.fullmatch("".join(lines), printed) is not None


def test_shown_output_must_match_line_by_line():
    assert shows("a\n...\nd ...\n", "a\nb\nc\nd e\n")
    assert not shows("a\nc\n", "a\nb\nc\n")
    assert not shows("1 error\n...\n", "11 errors\n")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A folder as after the README's conversion, where the demo stands in for other models."""
    folder = tmp_path_factory.mktemp("clone")
    (folder / "testdata").symlink_to(ROOT / "testdata")
    for name in ("my_model", "resnet50"):
        (folder / name).symlink_to(ROOT / "testdata" / "sentiment")
    with contextlib.chdir(folder):
        first = next(words for words, _ in commands(PAGES[0]) if words[0] == "convert")
        assert CliRunner().invoke(group, first).exit_code == 0
    return folder


# The page on writing a pass saves a module first, and has a test of its own.
@pytest.mark.long
@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.stem) for page in PAGES if page.stem != "write-a-pass"]
)
def test_the_examples_run(page, clone, monkeypatch):
    monkeypatch.chdir(clone)
    for words, shown in commands(page):
        done = CliRunner().invoke(group, words, catch_exceptions=False)
        assert done.exit_code in ((0, 1) if words[0] in FINDERS else (0,)), (words, done.stderr)
        if shown and words[1].startswith("resnet50"):
            # The figures are those of the real model.
            shown = f"...\n{shown.splitlines()[-1]}\n..."
        assert not shown or shows(shown, done.stdout), f"{words} prints:\n{done.stdout}"
    for program in blocks(page, "python"):
        if program.startswith("import graphpass"):
            exec(program, {})


def test_every_link_leads_to_a_page_and_a_heading():
    links = [(p, t) for p in PAGES for t in re.findall(r"\]\((?!https?:)([^)]+)\)", p.read_text())]
    assert len(links) > len(PAGES)
    for page, target in links:
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.is_file(), (page.name, target)
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
            assert anchor in anchors, (page.name, target)
