// The lists and the details beside the picture.

const MARKS = { added: "+", removed: "-", changed: "~", moved: ">" };
const MOST_LISTED = 100;

function element(name, className, ...children) {
  const made = document.createElement(name);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// A long name breaks after a scope, if it can.
const breakable = (name) => name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr", "")]);

function nodeOf(number) {
  const [name, op, status, sheet, view, host, inputs, attrs, changes, notes, runs, types, labels, work, outputs, prefix, oldName] = data.nodes[number];
  return {
    name, sheet, view, host, inputs, work, outputs: shared(outputs), prefix: shared(prefix), oldName: shared(oldName),
    op: shared(op), status: shared(status), attrs: shared(attrs),
    changes: shared(changes), notes: shared(notes), runs: shared(runs), types: shared(types), labels: shared(labels),
  };
}

function entry(title, lines, action, kind, mark) {
  const button = element("button", mark ? `marked ${kind}` : "", ...breakable(title), ...lines.map((line) => element("small", "", line)));
  if (mark) button.prepend(element("span", "mark", mark));
  button.addEventListener("click", action);
  return element("li", "", button);
}

function nodeEntry(number, reveal, more = "", port = "") {
  const node = nodeOf(number);
  return entry(node.name + port, [node.op + more], () => reveal(number), node.status, MARKS[node.status]);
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
      list.children[start + MOST_LISTED].querySelector("button").focus();
    });
    list.append(last);
  };
  more(0);
  return [element("h2", "", title), list];
}

// A long value goes below its name, where it has the panel's whole width.
function attributes(rows) {
  if (!rows.length) return [];
  const row = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  return [element("h2", "", "Attributes"), element("dl", "attributes", ...rows.map(row))];
}

function differences(rows) {
  if (!rows.length) return [];
  const side = (kind, word, text) => element("dd", kind, element("small", "", word), element("span", "", text ?? "(none)"));
  const row = ([name, before, after]) => [element("dt", "", name), side("removed", "before", before), side("added", "after", after)];
  return [element("h2", "", "What changed"), element("dl", "differences", ...rows.flatMap(row))];
}

const users = new Map();
data.nodes.forEach((node, number) => {
  for (const input of new Set(node[6].map((source) => (source < 0 ? ~source : source)))) {
    if (!users.has(input)) users.set(input, []);
    users.get(input).push(number);
  }
});

const whereIs = (number) => ` in ${data.sheets[data.nodes[number][3]].title}`;

function nodeDetails(number, reveal, open) {
  const node = nodeOf(number);
  const mark = MARKS[node.status];
  const sheetEntry = (sheet) => entry(data.sheets[sheet].title, [], () => open(data.sheets[sheet].view));
  const folded = node.host === number ? [] : [`It is drawn as part of ${nodeOf(node.host).name}.`];
  const renamed = node.oldName ? [`It was named ${node.oldName}. Nodes are paired by what they compute, so a new name alone is no change.`] : [];
  const inputEntry = ([at, input]) => {
    const [type, port] = node.types[at];
    return input < 0 ? nodeEntry(~input, reveal, ", control edge") : nodeEntry(input, reveal, type && `, ${type}`, `:${port}`);
  };
  return [
    element("h2", "", ...breakable(node.name)),
    element("p", "", `${node.op} `, mark ? element("span", `key ${node.status}`, `${mark} ${node.status}`) : ""),
    ...[`In ${data.sheets[node.sheet].title}.`, ...node.notes, ...renamed, ...folded].map((note) => element("p", "", note)),
    ...differences(node.changes),
    ...listing("Runs", node.runs, sheetEntry),
    ...listing("Inputs", [...node.inputs.entries()], inputEntry),
    ...listing("Outputs", [...node.outputs.entries()], ([port, type]) => tensorEntry(node, type, port)),
    ...attributes(node.attrs),
    ...listing("Used by", users.get(number) ?? [], (user) => nodeEntry(user, reveal)),
  ];
}

function showDetails(parts) {
  byId("details").replaceChildren(...parts);
  byId("details").hidden = !parts.length;
  byId("about").hidden = parts.length > 0;
  byId("details").parentElement.scrollTop = 0;
}
