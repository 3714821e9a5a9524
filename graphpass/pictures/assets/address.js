// The reader's place, kept in the fragment of the page's address. What is read from there is only
// compared with the page's own names and numbers, or put in the search box.

// A notebook's frame has no address, and shares its history with the notebook.
const hasAddress = location.protocol !== "about:";
let remembered = {};

function fragment() {
  const node = state.node >= 0 ? nodeOf(state.node) : null;
  const fields = {
    graph: node && data.sheets[node.sheet].title,
    node: node?.name,
    removed: node?.status === "removed" && 1,
    view: state.view,
    box: !node && !state.showsStep && state.box + 1,
    change: state.showsStep && state.step + 1,
    search: byId("search").value.trim(),
    section: state.section,
    at: canvas.place?.map((value, at) => Number(value.toFixed(at < 2 ? 1 : 4))).join("_"),
    theme: document.documentElement.dataset.theme,
  };
  return new URLSearchParams(Object.entries(fields).filter(([, value]) => value)).toString().replaceAll("%2F", "/");
}

// Back returns to the view or the section before, and not to each box that was selected.
function remember(scrolled = false) {
  const address = new URL(location);
  address.hash = fragment();
  const moved = remembered.view !== state.view || (!scrolled && state.section && remembered.section !== state.section);
  remembered = { view: state.view, section: state.section };
  if (hasAddress && address.href !== location.href) history[moved ? "pushState" : "replaceState"]("visited", "", address);
}

function restore(keepsTheme) {
  const fields = new URLSearchParams(location.hash.slice(1));
  const below = (key, end, first) => {
    const number = /^\d+$/.test(fields.get(key)) ? fields.get(key) - first : -1;
    return number < end ? number : -1;
  };
  if (!keepsTheme && ["light", "dark"].includes(fields.get("theme"))) document.documentElement.dataset.theme = fields.get("theme");
  search(fields.get("search") ?? "");
  openView(Math.max(below("view", data.views.length, 0), 0));
  deselect();
  const [change, box] = [below("change", data.steps.length, 1), below("box", canvas.boxes.length, 1)];
  const named = [...data.nodes.keys()].filter((number) =>
    data.nodes[number][0] === fields.get("node") && [null, data.sheets[data.nodes[number][3]].title].includes(fields.get("graph")));
  const fitting = named.filter((number) => (nodeOf(number).status === "removed") === fields.has("removed"));
  const node = fitting.find((number) => nodeOf(number).work >= 0) ?? fitting[0] ?? named[0] ?? -1;
  if (change >= 0) step(change);
  else if (node >= 0) reveal(node);
  else if (box >= 0) select(box);
  else if (fields.has("node")) showDetails([element("p", "", `This page has no node ${fields.get("node")}.`)]);
  const place = (fields.get("at") ?? "").split("_").map(Number);
  if (place.length === 3 && place.every(Number.isFinite) && place[2] >= 0.02 && place[2] <= 4) canvas.goTo(place);
  showSection(fields.get("section") ?? location.hash.slice(1));
  remembered = { view: state.view, section: state.section };
}

history.scrollRestoration = "manual";
// Browsers limit how often the address may change, so a held key changes it once it is let go.
for (const kind of ["click", "dblclick", "keydown", "keyup", "input"]) addEventListener(kind, (event) => event.repeat || remember());
let resting;
for (const kind of ["scroll", "wheel", "pointerup"]) {
  addEventListener(kind, () => {
    clearTimeout(resting);
    resting = setTimeout(() => {
      state.section = sectionInSight();
      remember(true);
    }, 150);
  });
}

// Only an address that is new to this tab sets the theme.
function arrive(isKnown) {
  restore(isKnown);
  if (isKnown) remember();
  else if (hasAddress) history.replaceState("visited", "");
}
addEventListener("popstate", (event) => arrive(event.state === "visited"));
arrive(false);
