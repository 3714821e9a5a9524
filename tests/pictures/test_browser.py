"""The page in real Chromium. Any console message, dialog or request fails a test."""

import shutil

import pytest

import graphpass
from tests.pictures.hostile import NAMES, hostile_pair

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on the PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture(scope="module")
def report(sentiment, tmp_path_factory):
    path = tmp_path_factory.mktemp("browser") / "report.html"
    graphpass.convert(sentiment, replicas=4, topology="v5e-4", verify=False, report=path)
    return path


@pytest.fixture
def visit(browser):
    page, trouble, requests, visited = browser.new_page(), [], [], []
    page.set_default_timeout(20_000)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda found: trouble.append(found))
    page.on("request", lambda request: requests.append(request.url))

    def go(path):
        visited.append(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield go
    page.close()
    assert (trouble, requests) == ([], visited)


def here(page):
    return page.locator("#crumbs button").last.text_content()


def test_mouse(visit, report):
    page = visit(report)
    assert page.locator(".chip.used b").all_text_contents() == [
        f"replica {n}" for n in (0, 1, 3, 2)
    ]
    assert "int64[?, 16]" in page.locator(".shape").all_text_contents()
    page.locator(".box.cluster").dblclick()
    assert here(page) == "graphpass_cluster_0"
    page.go_back()
    assert here(page).startswith("Overview")

    start = page.locator(".box.cluster").bounding_box()
    page.mouse.move(start["x"] + 9, start["y"] + 9)
    page.mouse.down()
    page.mouse.move(start["x"] + 49, start["y"] + 9)
    page.mouse.up()
    assert page.locator(".box.cluster").bounding_box()["x"] == pytest.approx(start["x"] + 40, abs=1)
    page.click("#in")
    assert page.locator(".box.cluster").bounding_box()["width"] > 1.2 * start["width"]


def test_keyboard(visit, report):
    page = visit(report)
    page.keyboard.press("n")
    assert "38 nodes moved" in page.text_content("[aria-current]")
    assert "38 nodes moved here" in page.text_content(".box.lit")
    page.keyboard.press("Enter")
    assert here(page) == "graphpass_cluster_0"
    page.keyboard.press("u")
    page.keyboard.press("ArrowDown")
    assert "+ inserted" in page.text_content(".box.lit")
    page.keyboard.press("n")
    assert page.locator("#details td.removed").first.text_content() == "sentiment/scores/Softmax"
    for _ in range(page.locator("#changes li").count()):
        page.keyboard.press("p")

    page.keyboard.press("/")
    page.keyboard.type("HIDDEN matmul")
    assert page.text_content("#found h2") == "1 found"
    page.keyboard.press("Enter")
    assert page.locator("#details h2").first.text_content() == "sentiment/hidden/MatMul"
    assert "MatMul" in page.text_content(".box.lit")


def test_every_view_opens_and_text_fits_its_box(visit, report):
    overflowing = visit(report).evaluate(
        """() => {
          data.nodes.forEach((_, number) => number % 16 || reveal(number));
          return data.views.flatMap((_, number) => {
            openView(number);
            return canvas.boxes.filter((box) => box.group.getBBox().width > box.width + 13);
          }).map((box) => box.lines);
        }"""
    )
    assert overflowing == []


def test_light_and_dark(visit, report):
    page = visit(report)

    def paper():
        return page.evaluate("() => getComputedStyle(document.body).backgroundColor")

    light = paper()
    page.emulate_media(color_scheme="dark")
    assert paper() != light
    page.keyboard.press("t")
    assert paper() == light


def test_markup_in_a_model_stays_text_also_in_a_notebook(visit, tmp_path):
    diff = graphpass.diff(*hostile_pair(), output=tmp_path / "diff.html")
    page = visit(tmp_path / "diff.html")
    seen = []
    for _ in NAMES:
        page.keyboard.press("n")
        seen.append(page.locator("#details h2").first.text_content())
    assert set(seen) > {*NAMES[:3], "__proto__"}
    assert page.locator("img, i, u, svg svg, #details b").count() == 0

    (tmp_path / "cell.html").write_text(diff._repr_html_(), encoding="utf-8")
    frame = visit(tmp_path / "cell.html").frame_locator("iframe")
    frame.locator("#functions summary").click()
    frame.locator("#next").click()
    assert frame.locator("#details h2").first.text_content() == seen[0]
