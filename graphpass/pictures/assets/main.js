// Where the reader is, and the clicks and keys that change it.

const canvas = new Canvas();
const state = { view: -1, box: -1, step: -1 };
const stepList = byId("changes").querySelector("ol");

function openView(number, remember = true) {
  if (number === state.view) return;
  const inPicture = canvas.element.contains(document.activeElement);
  if (remember) history.pushState(number, "");
  const view = data.views[number];
  Object.assign(state, { view: number, box: -1 });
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
  state.box = number;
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
  const { title, lines, view, boxes, nodes } = data.steps[state.step];
  stepList.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const button = stepList.children[state.step].firstChild;
  button.setAttribute("aria-current", "true");
  button.scrollIntoView({ block: "nearest" });
  if (nodes.length === 1) return reveal(nodes[0]);
  if (view >= 0) openView(view);
  canvas.light(boxes);
  state.box = boxes[0] ?? -1;
  showDetails([
    element("h2", "", title),
    ...lines.map((line) => element("p", "", line)),
    ...listing("Nodes", nodes, (node) => nodeEntry(node, reveal)),
  ]);
}

function search() {
  const query = byId("search").value.trim();
  byId("found").hidden = !query;
  byId("changes").hidden = Boolean(query) || !data.steps.length;
  if (!query) return;
  const { sheets, nodes } = matches(query, data.views[0].sheet);
  const all = [...sheets, ...nodes];
  const [, list] = listing("", all, (found) =>
    found.title === undefined ? nodeEntry(found, reveal, ` in ${data.sheets[nodeOf(found).sheet].title}`) : sheetEntry(found));
  byId("found").firstChild.textContent = `${all.length.toLocaleString("en")} found`;
  byId("found").lastChild.replaceWith(list ?? element("ol", ""));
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
  state.box = -1;
  canvas.light([]);
  showDetails([]);
}

const KEYS = new Map(Object.entries({
  "/": () => byId("search").select(),
  n: () => step(state.step + 1),
  p: () => step(Math.max(state.step, 0) - 1),
  u: up,
  Backspace: up,
  h: () => openView(0),
  t: switchTheme,
  "+": () => canvas.zoom(1.25),
  "=": () => canvas.zoom(1.25),
  "-": () => canvas.zoom(0.8),
  0: () => canvas.fit(),
  Escape: deselect,
  Enter: () => state.box >= 0 && enter(state.box),
  ArrowUp: (event) => walk(0, -1, event),
  ArrowDown: (event) => walk(0, 1, event),
  ArrowLeft: (event) => walk(-1, 0, event),
  ArrowRight: (event) => walk(1, 0, event),
}));

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === byId("search")) {
    if (event.key === "Escape") byId("search").value = "";
    else if (event.key === "Enter" && !byId("found").hidden) byId("found").querySelector("button")?.click();
    else return;
    if (event.key === "Escape") search();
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
byId("search").addEventListener("input", search);
canvas.element.addEventListener("click", (event) => event.target === canvas.element && !canvas.dragged && deselect());
addEventListener("popstate", (event) => (event.state !== null || !location.hash) && openView(event.state ?? 0, false));
addEventListener("resize", () => canvas.fit(0.62));

data.steps.forEach((each, at) => stepList.append(entry(each.title, each.lines, () => step(at), each.kind, each.mark)));
byId("changes").hidden = byId("legend").hidden = !data.steps.length;
byId("functions").open = !data.steps.length;
byId("functions").firstChild.textContent = `Graphs (${data.sheets.length.toLocaleString("en")})`;
byId("functions").lastChild.replaceWith(listing("", data.sheets, sheetEntry)[1]);
openView(0, false);
