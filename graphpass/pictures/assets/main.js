// Where the reader is, and the clicks and keys that change it.

const canvas = new Canvas();
const state = { view: -1, box: -1, node: -1, step: -1, showsStep: false, section: "" };
const stepList = byId("changes").querySelector("ol");

function openView(number) {
  if (number === state.view) return;
  const inPicture = canvas.element.contains(document.activeElement);
  const view = data.views[number];
  Object.assign(state, { view: number, box: -1, node: -1, showsStep: false, section: "" });
  const path = [];
  for (let at = number; at >= 0; at = data.views[at].parent) path.unshift(at);
  if (path[0] !== 0) path.unshift(0);
  byId("crumbs").replaceChildren(...path.map((at) => {
    const button = element("button", "", at === 0 ? `Overview: ${data.views[0].title}` : data.views[at].title);
    button.addEventListener("click", () => {
      openView(at);
      canvas.element.focus({ preventScroll: true });
    });
    return button;
  }));
  byId("hidden").textContent = view.hidden;
  canvas.show(view);
  canvas.boxes.forEach((box, at) => {
    box.group.addEventListener("click", () => canvas.dragged || select(at));
    box.group.addEventListener("dblclick", () => enter(at));
  });
  showDetails([]);
  if (inPicture) canvas.element.focus({ preventScroll: true });
}

function select(number, node = canvas.boxes[number].node) {
  const box = canvas.boxes[number];
  Object.assign(state, { box: number, node, showsStep: false, section: "" });
  canvas.light([number]);
  if (node >= 0) return showDetails(nodeDetails(node, reveal, openView));
  const parts = [element("h2", "", box.lines[0]), ...box.lines.slice(1).map((line) => element("p", "", line))];
  if (box.opens >= 0) parts.push(element("ol", "", entry(`Open ${data.views[box.opens].title}`, [], () => enter(number))));
  showDetails(parts);
}

function enter(number) {
  const box = canvas.boxes[number];
  if (box.opens >= 0) openView(box.opens);
  else if (box.classes.startsWith("outside") && box.node >= 0) reveal(box.node);
}

function reveal(number) {
  const node = nodeOf(number);
  const place = () => canvas.boxes.findIndex((box) => box.node === node.host && !box.classes.startsWith("outside"));
  const inDetails = byId("details").contains(document.activeElement);
  if (place() < 0) openView(node.view);
  select(place(), number);
  if (inDetails) canvas.element.focus({ preventScroll: true });
}

function up() {
  const left = state.view;
  openView(Math.max(data.views[left].parent, 0));
  const door = canvas.boxes.findIndex((box) => box.opens === left);
  if (door >= 0) select(door);
}

function step(number) {
  if (!data.steps.length) return;
  state.step = (number + data.steps.length) % data.steps.length;
  const { title, lines, view, boxes, nodes, others } = data.steps[state.step];
  stepList.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const button = stepList.children[state.step].firstChild;
  button.setAttribute("aria-current", "true");
  button.scrollIntoView({ block: "nearest" });
  if (nodes.length === 1 && !others.length) reveal(nodes[0]);
  else {
    if (view >= 0) openView(view);
    canvas.light(boxes);
    Object.assign(state, { box: boxes[0] ?? -1, node: -1, section: "" });
    const scattered = new Set(nodes.map(whereIs)).size > 1;
    showDetails([
      element("h2", "", title),
      ...lines.map((line) => element("p", "", line)),
      ...listing(nodes.length ? "Other places" : "Places", others, otherEntry),
      ...listing("Nodes", nodes, (node) => nodeEntry(node, reveal, scattered ? whereIs(node) : "")),
    ]);
  }
  state.showsStep = true;
}

// The focus goes to the change's box, so that Enter and the arrows go on from there.
function stepAndFocus(number) {
  if (!data.steps.length) return;
  search("");
  step(number);
  (canvas.boxes[state.box]?.group ?? stepList.querySelector("[aria-current]")).focus({ preventScroll: true });
}

function otherEntry([subject, name, ...lines]) {
  const sheet = subject === "function" && data.sheets.find((each) => each.title === name);
  return entry(`${subject} ${name}`, lines, () => sheet && openView(sheet.view));
}

function showSection(name) {
  const section = [...document.querySelectorAll(".sections > section")].find((each) => each.id === name);
  state.section = section?.id ?? "";
  if (section) section.scrollIntoView();
  else scrollTo(0, 0);
}

// The section that is being read: the one asked for while it is in sight, or else the uppermost.
function sectionInSight() {
  if (canvas.element.getBoundingClientRect().bottom > innerHeight / 2 && scrollY + innerHeight < document.body.scrollHeight - 1) return "";
  const seen = [...document.querySelectorAll(".sections > section")].filter((each) => {
    const { top, bottom } = each.getBoundingClientRect();
    return bottom > 40 && top < innerHeight && scrollY > 0;
  });
  return (seen.find((each) => each.id === state.section) ?? seen[0])?.id ?? "";
}

function sheetEntry(sheet) {
  const kind = { "+": "added", "-": "removed", "~": "changed" }[sheet.mark];
  return entry(sheet.title, [`${sheet.nodes.toLocaleString("en")} nodes`], () => openView(sheet.view), kind, sheet.mark);
}

function walk(across, down, event) {
  if (event.shiftKey) return canvas.pan(-80 * across, -80 * down);
  if (!canvas.boxes.length) return;
  const top = canvas.boxes.reduce((best, box, at) => (box.y < canvas.boxes[best].y ? at : best), 0);
  const next = state.box < 0 ? top : canvas.neighbour(state.box, across, down);
  if (next < 0) return;
  select(next);
  canvas.boxes[next].group.focus({ preventScroll: true });
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
}

function deselect() {
  Object.assign(state, { box: -1, node: -1, showsStep: false });
  if (canvas.world.contains(document.activeElement)) canvas.element.focus({ preventScroll: true });
  canvas.light([]);
  showDetails([]);
}

const KEYS = new Map(Object.entries({
  "/": () => byId("search").select(),
  n: () => stepAndFocus(state.step + 1),
  p: () => stepAndFocus(Math.max(state.step, 0) - 1),
  u: up,
  Backspace: up,
  h: () => {
    openView(0);
    canvas.frame();
    showSection("");
  },
  t: switchTheme,
  "+": () => canvas.zoom(1.25),
  "=": () => canvas.zoom(1.25),
  "-": () => canvas.zoom(0.8),
  0: () => canvas.fit(),
  Escape: () => (byId("details").hidden ? search("") : deselect()),
  Enter: () => state.box >= 0 && enter(state.box),
  ArrowUp: (event) => walk(0, -1, event),
  ArrowDown: (event) => walk(0, 1, event),
  ArrowLeft: (event) => walk(-1, 0, event),
  ArrowRight: (event) => walk(1, 0, event),
}));

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const searching = !byId("found").hidden && event.target.closest("#search, #found");
  if (searching && ["ArrowDown", "ArrowUp"].includes(event.key)) {
    walkResults(event.key === "ArrowDown" ? 1 : -1);
  } else if (event.target === byId("search")) {
    if (event.key === "Escape") search("");
    else if (event.key === "Enter" && searching && byId("found").querySelector("li")) byId("found").querySelector("li button").click();
    else return;
    canvas.element.focus({ preventScroll: true });
  } else {
    // Buttons keep Enter, and the arrows scroll the page once the picture has gone by.
    const theirs = event.key === "Enter" && event.target.closest("button, a, summary");
    const gone = event.key.startsWith("Arrow") && canvas.element.getBoundingClientRect().top < 0;
    if (theirs || gone || !KEYS.has(event.key)) return;
    KEYS.get(event.key)(event);
  }
  event.preventDefault();
});

const BUTTONS = { next: "n", previous: "p", theme: "t", in: "+", out: "-", fit: "0" };
for (const [id, key] of Object.entries(BUTTONS)) byId(id).addEventListener("click", KEYS.get(key));
byId("search").addEventListener("input", () => search());
byId("clear").addEventListener("click", () => search(""));
for (const button of document.querySelectorAll("[data-query]")) {
  button.addEventListener("click", () => {
    search(button.dataset.query);
    byId("search").focus();
  });
}
for (const card of document.querySelectorAll(".card")) {
  card.addEventListener("click", (event) => {
    event.preventDefault();
    showSection(card.hash.slice(1));
  });
}
canvas.element.addEventListener("click", (event) => event.target === canvas.element && !canvas.dragged && deselect());

data.steps.forEach((each, at) => stepList.append(entry(each.title, each.lines, () => step(at), each.kind, each.mark)));
for (const part of document.querySelectorAll("#changes, #legend, .stepping")) part.hidden = !data.steps.length;
byId("functions").open = !data.steps.length;
byId("functions").firstChild.textContent = `Graphs (${data.sheets.length.toLocaleString("en")})`;
byId("functions").lastChild.replaceWith(listing("", data.sheets, sheetEntry)[1]);
