// The lists and the details beside the picture.

const MARKS = { added: "+", removed: "-", changed: "~", moved: ">" };
const MOST_LISTED = 100;

function element(name, className, ...children) {
  const made = document.createElement(name);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function nodeOf(number) {
  const [name, op, status, sheet, view, host, inputs, attrs, changes, notes, runs] = data.nodes[number];
  return {
    name, sheet, view, host, inputs,
    op: shared(op), status: shared(status), attrs: shared(attrs),
    changes: shared(changes), notes: shared(notes), runs: shared(runs),
  };
}

function entry(title, lines, action, kind, mark) {
  const button = element("button", mark ? `marked ${kind}` : "", title, ...lines.map((line) => element("small", "", line)));
  if (mark) button.prepend(element("span", "mark", mark));
  button.addEventListener("click", action);
  return element("li", "", button);
}

function nodeEntry(number, reveal, more = "") {
  const node = nodeOf(number);
  return entry(node.name, [node.op + more], () => reveal(number), node.status, MARKS[node.status]);
}

function listing(title, values, make) {
  if (!values.length) return [];
  const list = element("ol", "");
  const more = (start) => {
    list.append(...values.slice(start, start + MOST_LISTED).map(make));
    const left = values.length - start - MOST_LISTED;
    if (left <= 0) return;
    const last = entry(`and ${left.toLocaleString("en")} more`, [], () => {
      last.remove();
      more(start + MOST_LISTED);
      list.children[start + MOST_LISTED].firstChild.focus();
    });
    list.append(last);
  };
  more(0);
  return [element("h2", "", title), list];
}

function grid(title, head, rows, classes = []) {
  if (!rows.length) return [];
  const cells = (row) => row.map((text, at) => element("td", classes[at], text ?? "(none)"));
  const header = head.length ? [element("tr", "", ...head.map((text) => element("th", "", text)))] : [];
  return [element("h2", "", title), element("table", "", ...header, ...rows.map((row) => element("tr", "", ...cells(row))))];
}

const users = new Map();
data.nodes.forEach((node, number) => {
  for (const input of new Set(node[6].map((source) => (source < 0 ? ~source : source)))) {
    if (!users.has(input)) users.set(input, []);
    users.get(input).push(number);
  }
});

function nodeDetails(number, reveal, open) {
  const node = nodeOf(number);
  const mark = MARKS[node.status];
  const sheetEntry = (sheet) => entry(data.sheets[sheet].title, [], () => open(data.sheets[sheet].view));
  const folded = node.host === number ? [] : [`It is drawn as part of ${nodeOf(node.host).name}.`];
  return [
    element("h2", "", node.name),
    element("p", "", `${node.op} `, mark ? element("span", `key ${node.status}`, `${mark} ${node.status}`) : ""),
    ...[`In ${data.sheets[node.sheet].title}.`, ...node.notes, ...folded].map((note) => element("p", "", note)),
    ...grid("What changed", ["", "before", "after"], node.changes, ["", "removed", "added"]),
    ...listing("Runs", node.runs, sheetEntry),
    ...grid("Attributes", [], node.attrs),
    ...listing("Inputs", node.inputs, (input) =>
      input < 0 ? nodeEntry(~input, reveal, ", control edge") : nodeEntry(input, reveal)),
    ...listing("Used by", users.get(number) ?? [], (user) => nodeEntry(user, reveal)),
  ];
}

function showDetails(parts) {
  byId("details").replaceChildren(...parts);
  byId("details").hidden = !parts.length;
  byId("about").hidden = parts.length > 0;
  byId("details").parentElement.scrollTop = 0;
}

// Every word must occur in the name or the op. Whole names and changed nodes come first.
function matches(query, mainSheet) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const found = [];
  data.nodes.forEach(([name, op, status, sheet], number) => {
    const text = `${name} ${shared(op)}`.toLowerCase();
    if (!words.every((word) => text.includes(word))) return;
    const whole = name.toLowerCase() === query.toLowerCase();
    found.push([4 * !whole + 2 * (shared(status) === "same") + (sheet !== mainSheet), number]);
  });
  const sheets = data.sheets.filter((sheet) => words.every((word) => sheet.title.toLowerCase().includes(word)));
  return { sheets, nodes: found.sort((a, b) => a[0] - b[0]).map(([, number]) => number) };
}
