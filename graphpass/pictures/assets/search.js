// Finding nodes and graphs.

const MINOR_OPS = ["_Arg", "Const", "VarHandleOp", "ReadVariableOp"];

const PRECISIONS = ["bfloat16", "float16", "float32", "float64"];

// Every word must occur in the name, the op or a label. A word such as host:string is a label, and
// a precision stands for the nodes that compute in it. A tensor's name finds its node.
function matches(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean)
    .map((word) => (PRECISIONS.includes(word) ? `precision:${word}` : word.replace(/(?<=.):\d+$/, "")));
  const whole = words.join(" ");
  const shown = new Set(data.views[0].boxes.map((box) => data.views[box[7]]?.sheet)).add(data.views[0].sheet);
  const found = [];
  data.nodes.forEach((_, number) => {
    const node = nodeOf(number);
    const [name, op] = [node.name.toLowerCase(), node.op.toLowerCase()];
    const labels = node.labels.map((label) => label.toLowerCase());
    const values = labels.filter((label) => !label.startsWith("precision:")).map((label) => label.replace(/^\w+:/, ""));
    const text = `${node.prefix ?? ""}${name} ${op} ${node.oldName} ${values.join(" ")}`.toLowerCase();
    const ends = (word) => word.endsWith(`/${name}`) && name.includes("/");
    const fits = (word) => (/^(host|evidence|precision|key|cluster):./.test(word) ? labels.includes(word) : text.includes(word) || ends(word));
    if (!words.every(fits)) return;
    const minor = node.host !== number || MINOR_OPS.includes(node.op);
    const named = words.some((word) => word === op || name.split("/").includes(word));
    const exact = name === whole || ends(whole) || labels.includes(`key:${whole}`);
    const idle = node.work < 0 && node.status !== "removed";
    // The first test that two nodes differ in decides which comes first.
    found.push({ number, exact, named, rank: [idle, minor, !exact, !shown.has(node.sheet), !named, -node.work, node.status === "same"] });
  });
  found.sort((a, b) => a.rank.map((value, at) => value - b.rank[at]).find(Boolean) ?? 0);
  // A folded node leads only when it is asked for by its whole name, which no other node has.
  const exact = found.findIndex((each) => each.exact && !each.rank[0]);
  if (exact > 0 && !found[0].named) found.unshift(...found.splice(exact, 1));
  const sheets = data.sheets.filter((sheet) => words.every((word) => sheet.title.toLowerCase().includes(word)));
  const [served, idle] = [true, false].map((wanted) => sheets.filter((sheet) => sheet.served === wanted));
  return [...served, ...found.map(({ number }) => number), ...idle];
}

function search(text = byId("search").value) {
  byId("search").value = text;
  const query = text.trim();
  byId("found").hidden = !query;
  byId("lists").hidden = Boolean(query);
  if (!query) return;
  const all = matches(query);
  const [, list] = listing("", all, (found) => (found.title === undefined ? nodeEntry(found, reveal, whereIs(found)) : sheetEntry(found)));
  byId("found").querySelector("[role=status]").textContent = `${all.length.toLocaleString("en")} found`;
  byId("found").lastChild.replaceWith(list ?? element("ol", ""));
}

// The arrows go from the search box through its results, and show each node on the way.
function walkResults(down) {
  const buttons = [...byId("found").querySelectorAll("li button")];
  const at = buttons.indexOf(document.activeElement) + down;
  if (at < 0) return byId("search").focus();
  if (buttons[at]?.querySelector("small")) buttons[at].click();
  buttons[at]?.focus();
}
