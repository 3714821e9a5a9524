"""The manual's commands and programs work, and its links lead somewhere."""

import contextlib
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from graphpass.cli import group
from graphpass.runtime.tpu import is_installed

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These exit 1 when they find what an example sets out to show.
FINDERS = ("audit", "diff")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    for block in blocks(page, "sh"):
        for text in re.split(r"^(?=\w)", block.replace("\\\n", ""), flags=re.MULTILINE):
            words = shlex.split(text, comments=True)
            if words[:1] == ["graphpass"] and (is_installed() or words[1] != "compile"):
                yield words[1:]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A folder as after the README's first command, where the demo stands in for other models."""
    folder = tmp_path_factory.mktemp("clone")
    (folder / "testdata").symlink_to(ROOT / "testdata")
    for name in ("my_model", "resnet50"):
        (folder / name).symlink_to(ROOT / "testdata" / "sentiment")
    with contextlib.chdir(folder):
        assert CliRunner().invoke(group, next(commands(PAGES[0]))).exit_code == 0
    return folder


# The page on writing a pass saves a module first, and has a test of its own.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.stem != "write-a-pass"], ids=lambda page: page.stem
)
def test_the_examples_run(page, clone, monkeypatch):
    monkeypatch.chdir(clone)
    for words in commands(page):
        done = CliRunner().invoke(group, words, catch_exceptions=False)
        assert done.exit_code in ((0, 1) if words[0] in FINDERS else (0,)), (words, done.stderr)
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
