"""The page in real Chromium. Any console message, dialog or request fails a test."""

import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlencode

import pytest
from click.testing import CliRunner

import graphpass
from graphpass.cli import group
from graphpass.schema.messages import GraphDef
from tests.diffing.graphs import add, copied
from tests.pictures.hostile import NAMES, hostile_pair

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on the PATH"),
]


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture(scope="module")
def report(sentiment, tmp_path_factory):
    path = tmp_path_factory.mktemp("browser") / "report.html"
    graphpass.convert(sentiment, replicas=4, topology="v5e-4", prove_only=True, report=path)
    return path


@pytest.fixture
def visit(browser):
    page, trouble, requests, visited = browser.new_page(), [], [], []
    page.set_default_timeout(20_000)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda found: trouble.append(found))
    page.on("request", lambda request: requests.append(request.url))

    def go(path, fragment=""):
        visited.append(path.as_uri())
        page.goto("about:blank")
        page.goto(path.as_uri() + fragment)
        return page

    yield go
    page.close()
    assert (trouble, set(requests)) == ([], set(visited))


def here(page):
    return page.locator("#crumbs button").last.text_content()


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def heading(page):
    return page.locator("#details h2").first.text_content()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_mouse(visit, report):
    page = visit(report)
    assert {"int64[?, 16]", "4 x int64[?, 16], 128 B a row each"} <= set(texts(page, ".shape"))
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
    assert "> 38 moved" in page.text_content(".box.lit")
    page.keyboard.press("Enter")
    assert here(page) == "graphpass_cluster_0"
    page.keyboard.press("u")
    page.keyboard.press("ArrowDown")
    assert " added" in page.text_content(".box.lit")
    page.keyboard.press("n")
    assert (
        page.locator("#details dd.removed span").first.text_content() == "sentiment/scores/Softmax"
    )
    for _ in range(page.locator("#changes li").count()):
        page.keyboard.press("p")

    page.keyboard.press("/")
    page.keyboard.type("HIDDEN matmul")
    assert page.text_content("#found [role=status]") == "1 found"
    page.keyboard.press("Enter")
    assert page.locator("#details h2").first.text_content() == "sentiment/hidden/MatMul"
    assert "MatMul" in page.text_content(".box.lit")


def test_every_view_opens_and_text_fits_its_box(visit, report):
    overflowing = visit(report).evaluate(
        """() => {
          data.nodes.forEach((_, number) => number % 16 || reveal(number));
          return data.views.flatMap((_, number) => {
            openView(number);
            return canvas.boxes.filter((box) => [...box.group.children].some(
              (part) => part.tagName === "text" && part.getBBox().width > box.width));
          }).map((box) => box.lines);
        }"""
    )
    assert overflowing == []


def test_the_address_keeps_the_place(visit, report):
    page = visit(report)
    press(page, "t", "/")
    page.keyboard.type("hidden matmul")
    press(page, "Enter")
    inside, link = here(page), page.url
    assert "node=sentiment/hidden/MatMul" in link
    page.reload()
    assert (here(page), heading(page)) == (inside, "sentiment/hidden/MatMul")
    assert page.get_attribute("html", "data-theme") == "dark"

    page.click(".card[href='#audit']")
    page.reload()
    assert page.evaluate("scrollY") > 0
    page.go_back()
    page.wait_for_url(link)
    assert (page.evaluate("scrollY"), heading(page)) == (0, "sentiment/hidden/MatMul")
    page.go_back()
    page.wait_for_url(lambda url: "node=" not in url)
    assert here(page).startswith("Overview")
    assert page.get_attribute("html", "data-theme") == "dark"

    press(page, "n", "n", "n")
    change = page.text_content("[aria-current]")
    page.reload()
    assert page.text_content("[aria-current]") == change


def test_search_ranks_work_first_and_takes_arrows_and_reasons(visit, report):
    page = visit(report)
    press(page, "/")
    page.keyboard.type("convolution")
    press(page, "ArrowDown")
    assert heading(page) == "sentiment/phrases/convolution"
    assert "Conv2D" in page.text_content(".box.lit")
    assert "ExpandDims, float32[?, 1, 16, 16]" in texts(page, "#details small")
    press(page, "ArrowDown")
    assert heading(page) != "sentiment/phrases/convolution"
    press(page, "ArrowUp", "ArrowUp")
    assert page.locator("#search:focus").count() == 1

    press(page, "Escape", "Escape")
    page.click("[data-query='host:string']")
    assert page.text_content("#found [role=status]") == "5 found"
    press(page, "ArrowDown")
    assert "On the host: it handles strings" in page.text_content("#details")


def test_the_replicas_stay_in_sight_and_are_decoded(visit, report):
    page = visit(report, "#node=graphpass_cluster_0/TPUReplicateMetadata")
    assert page.locator(".mesh").is_visible()
    assert texts(page, ".mesh th") == ["", "x=0", "x=1", "y=0", "y=1"]
    assert texts(page, ".core.used") == ["0", "1", "3", "2"]
    assert "replica 3: (0,1,0,0)" in page.text_content(".attributes")
    assert "2 x 2 chips, 4 cores on 1 host" in page.text_content(".attributes")


def test_each_change_takes_the_focus_and_lists_all_its_places(visit, report):
    page = visit(report)
    for _ in range(page.locator("#changes li").count()):
        press(page, "n")
        assert page.locator(".box.lit:focus, [aria-current]:focus").count() == 1
    assert heading(page) == "control edges changed in 3 places"
    assert page.locator("#details li").count() == 3


def test_views_open_readable_and_home_refits(visit, report):
    page = visit(report)
    page.set_viewport_size({"width": 1440, "height": 860})
    assert (
        page.evaluate(
            """() => data.views.filter((_, number) => {
          openView(number);
          const sizes = [...canvas.world.querySelectorAll("text")].map(
            (text) => parseFloat(getComputedStyle(text).fontSize) * canvas.camera.scale);
          return Math.min(...sizes) < 10;
        }).map((view) => view.title)"""
        )
        == []
    )
    press(page, "h")
    start = page.get_attribute("#world", "transform")
    press(page, "+", "+", "+")
    assert page.locator("#map").is_visible()
    small, picture = (page.locator(part).bounding_box() for part in ("#map", "#canvas"))
    assert small["x"] + small["width"] <= picture["x"]
    press(page, "h")
    assert page.get_attribute("#world", "transform") == start
    press(page, "0")
    assert not page.locator("#map").is_visible()


def test_a_plan_has_one_count_for_a_cluster_and_no_keys_for_changes(visit, sentiment, tmp_path):
    graphpass.draw(sentiment, target="tpu", output=tmp_path / "plan.html")
    page = visit(tmp_path / "plan.html")
    keys = page.locator(".keys dt:visible").all_text_contents()
    assert ("n p" in keys, "Esc" in keys) == (False, True)
    assert "38 nodes" in page.text_content(".box.cluster")
    page.locator(".box.cluster").dblclick()
    assert page.text_content("#hidden").startswith("38 nodes in")


def test_a_report_shows_its_evidence_and_the_work(visit, report):
    page = visit(report)
    assert set(texts(page, ".badge")) == {"proved"}
    assert ">99.9% of the work" in page.text_content(".box.cluster")
    assert "proved for all inputs" in page.text_content(".card[href='#verification']")


def test_each_edge_to_a_cluster_shows_its_bytes_where_three_meet(visit, tf, tmp_path):
    with tf.Graph().as_default() as graph:
        a, b, c = (tf.compat.v1.placeholder("float32", [None, 128], name) for name in "abc")
        tf.matmul(a * b, c, transpose_b=True)
    graphpass.draw(graph.as_graph_def(), target="tpu", output=tmp_path / "plan.html")
    labels = texts(visit(tmp_path / "plan.html"), ".shape:not(.crowded)")
    assert labels.count("float32[?, 128], 512 B a row") == 3


def test_before_and_after_have_the_width_of_the_panel(visit, report):
    page = visit(report)
    press(page, "n", "n")
    sides = page.locator(".differences dd span").evaluate_all("(s) => s.map((e) => e.offsetWidth)")
    assert min(sides) > 0.7 * page.locator("aside").bounding_box()["width"]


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
    for name in NAMES[:3]:
        page = visit(tmp_path / "diff.html", "#" + urlencode({"node": name, "search": name}))
        assert (heading(page), page.input_value("#search")) == (name, name)
    keys = ("node", "view", "box", "change", "theme", "section", "graph")
    for text in (NAMES[0], "constructor", "-1", "99999", "1.5"):
        page = visit(tmp_path / "diff.html", "#" + urlencode(dict.fromkeys(keys, text)) + "&%zz")
        assert page.text_content("#details") == f"This page has no node {text}."
        assert page.locator("img, [data-theme]").count() == 0

    (tmp_path / "cell.html").write_text(diff._repr_html_(), encoding="utf-8")
    frame = visit(tmp_path / "cell.html").frame_locator("iframe")
    frame.locator("#functions summary").click()
    frame.locator("#next").click()
    assert frame.locator("#details h2").first.text_content() == seen[0]


def found(page, text):
    page.fill("#search", text)
    return texts(page, "#found li")


def test_search_takes_keys_clusters_and_tensors_and_puts_what_is_served_first(visit, report):
    page = visit(report)
    assert found(page, "sentiment/hidden/MatMul:0")[0].startswith(">sentiment/hidden/MatMul")
    assert "Identity" in found(page, "key:scores")[0]
    assert "MatMul" in " ".join(found(page, "graphpass_cluster_0 matmul"))
    ranks = page.evaluate(
        "matches('identity').filter(Number.isInteger).map((n) => nodeOf(n).work < 0)"
    )
    assert ranks == sorted(ranks)
    assert set(ranks) == {False, True}
    for text in ("", "nothing has this name"):
        page.fill("#search", text)
        press(page, "Enter")
        assert page.locator("#search:focus").count() == 1


def test_a_precision_finds_what_computes_in_it_and_the_card_has_the_loss(
    visit, sentiment, tmp_path
):
    path = tmp_path / "report.html"
    verification = graphpass.convert(sentiment, bfloat16=True, report=path).verification
    page = visit(path)
    card = page.locator(".card[href='#verification']")
    assert "doubtful" in card.get_attribute("class")
    assert f"worst error {verification.loss.max_abs_error:.2g}" in card.text_content()
    assert "keep their top class" in card.text_content()
    counts = re.findall(r", (\d+) feeds? at", page.text_content("#verification"))
    assert f"tested on {sum(map(int, counts))} feeds" in card.text_content()
    hits = page.evaluate("matches('bfloat16').filter(Number.isInteger).map(nodeOf)")
    assert {"Conv2D", "MatMul"} <= {hit["op"] for hit in hits}
    assert not {"Cast", "Const", "ReadVariableOp"} & {hit["op"] for hit in hits}
    assert all(hit["outputs"][0].startswith("bfloat16") for hit in hits if hit["op"] != "Shape")


def test_the_commands_beside_a_tensor_run(visit, sentiment, tmp_path):
    model = shutil.copytree(sentiment, tmp_path / "it's $(here)")
    graphpass.draw(model, output=tmp_path / "model.html")
    page = visit(tmp_path / "model.html", "#node=sentiment/hidden/Relu")
    assert texts(page, "#details li")[0].startswith("sentiment/hidden/BiasAdd:0")
    page.click(".tensor button")
    name, *commands = texts(page, ".tensor code")
    page.focus("#search")
    press(page, "Control+V")
    assert page.input_value("#search") == name
    assert name.endswith("hidden/Relu:0")
    ends = []
    for number, command in enumerate(commands):
        words = [str(tmp_path / str(number)) if w == "edited" else w for w in shlex.split(command)]
        result = CliRunner().invoke(group, [*words[1:], "--prove-only"])
        assert result.exit_code == 0, result.output
        signature = graphpass.inspect(tmp_path / str(number)).metagraphs[0].signatures[0]
        ends.append((set(signature.inputs), set(signature.outputs)))
    assert ends == [({"text"}, {"scores", "inner"}), ({"text"}, {"inner"}), ({"inner"}, {"scores"})]


def test_waits_are_whole_renames_are_told_and_removed_nodes_have_links(visit, tmp_path):
    before = GraphDef()
    add(before, "x", "Placeholder")
    for name, op in (("a", "Sin"), ("b", "Cos"), ("c", "Tan"), ("gone", "Exp")):
        add(before, name, op, "x")
    add(before, "waits", "Neg", "x", "^a", "^b")
    add(before, "y", "AddV2", "c", "waits")
    after = copied(before)
    after.node[3].name = after.node[-1].input[0] = "tangent"
    del after.node[5].input[1]
    del after.node[4]
    graphpass.diff(before, after, output=tmp_path / "diff.html")
    page = visit(tmp_path / "diff.html", "#node=waits")
    assert texts(page, ".differences dd span") == ["a\nb", "b"]
    assert "It was named c." in visit(tmp_path / "diff.html", "#node=tangent").text_content("aside")
    assert heading(visit(tmp_path / "diff.html", "#node=gone")) == "gone"


def test_zoom_and_position_outlast_resizing_and_reloading(visit, report):
    page = visit(report)
    press(page, "+", "+", "Shift+ArrowDown")
    place = page.evaluate("canvas.place")
    page.set_viewport_size({"width": 1100, "height": 600})
    page.wait_for_function("() => innerWidth === 1100")
    page.reload()
    assert page.evaluate("canvas.place") == pytest.approx(place, abs=0.1)
    assert page.evaluate("canvas.camera.scale") == pytest.approx(place[2], abs=1e-3)
    for _ in range(page.locator("#changes li").count()):
        press(page, "n")
    assert page.locator("#next").bounding_box()["y"] >= page.locator("nav").bounding_box()["y"]


def test_back_keeps_the_theme_of_a_linked_tab_and_the_section_follows_the_reader(visit, report):
    page = visit(report, "#theme=dark")
    page.locator(".box.cluster").dblclick()
    press(page, "t")
    page.go_back()
    page.wait_for_url(lambda url: "view=" not in url)
    assert page.get_attribute("html", "data-theme") == "light"
    page.click(".card[href='#audit']")
    assert "section=audit" in page.url
    page.evaluate("scrollTo(0, 0)")
    page.wait_for_url(lambda url: "section=" not in url)


def test_a_jax_module_opens_for_one_platform(visit, tmp_path):
    graphpass.draw(Path(__file__).parents[2] / "testdata/jax_images", output=tmp_path / "x.html")
    page = visit(tmp_path / "x.html", "#node=XlaCallModule")
    told = page.text_content(".attributes")
    page.locator(".box.call").dblclick()
    assert here(page) == "module of XlaCallModule for CPU"
    ops = page.evaluate(
        "data.nodes.map((_, n) => nodeOf(n)).filter((n) => n.sheet === canvas.view.sheet)"
        ".map((n) => n.op).filter((op) => op !== '_Arg')"
    )
    assert (ops.count("dot_general"), ops.count("case")) == (1, 0)
    assert f"{len(ops)} ops for CPU" in told
    assert all(f"{ops.count(op)} {op}" in told for op in ops)


def test_tf1_loops_nest_and_their_switches_do_no_work(visit, tf, tmp_path):
    def repeated(body, x, name):
        step = lambda i, x: (i + 1, body(x))  # noqa: E731
        return tf.compat.v1.while_loop(lambda i, _: i < 3, step, (0, x), name=name)[1]

    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder("float32", [8, 8], "x")
            y = repeated(lambda h: repeated(lambda g: g @ x, h, "inner") + 1, x, "outer")
            tf.identity(y, "y")
    finally:
        tf.compat.v1.enable_control_flow_v2()
    graphpass.draw(graph.as_graph_def(), outputs=["y"], output=tmp_path / "loop.html")
    page = visit(tmp_path / "loop.html")
    assert page.locator(".box:not(.aside)").count() == 3
    for name in ("outer", "inner"):
        page.locator(".box", has_text="TF1 loop").dblclick()
        assert here(page).endswith(name)
    busy = page.evaluate(
        "data.nodes.map((_, n) => nodeOf(n)).filter((n) => /work/.test(n.notes)).map((n) => n.op)"
    )
    assert "MatMul" in busy
    assert not {"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"} & set(busy)


def test_the_diff_of_a_conversion_has_the_plan_s_share_and_plain_words(visit, sentiment, tmp_path):
    graphpass.convert(sentiment, output=tmp_path / "tpu", verify=False)
    graphpass.diff(sentiment, tmp_path / "tpu", output=tmp_path / "diff.html")
    page = visit(tmp_path / "diff.html")
    assert ">99.9% of the work" in page.text_content(".box.cluster")
    assert any("keeps copies of the weights right" in box for box in texts(page, ".box"))
