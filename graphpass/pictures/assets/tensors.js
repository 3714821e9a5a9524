// A node's tensors, with the commands that take their names. Model text is quoted for a shell.

const inShell = (text) => (/^[\w./:@%+,-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const inPass = (text) => (/^[\w./:>-]+$/.test(text) ? text : JSON.stringify(text));

function copyable(text, what) {
  const code = element("code", "", text);
  const button = element("button", "", "Copy");
  button.setAttribute("aria-label", `Copy ${what}`);
  // A notebook's frame is refused navigator.clipboard.
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(code);
    if (document.execCommand("copy")) button.textContent = "Copied";
  });
  return element("div", "copyable", code, button);
}

function commands(tensor) {
  const model = inShell(data.model.replace(/^-/, "./-"));
  const run = (pass) => `graphpass transform ${model} -o edited -p ${inShell(pass)}`;
  const [expose, feed] = ["expose", "feed"].map((pass) => run(`${pass}(inner=${inPass(tensor)})`));
  const told = [
    ["Add it as an output", expose],
    ["Keep what comes before it", `${expose} -p prune --outputs inner`],
    ["Keep what comes after it", feed],
  ];
  const rows = told.flatMap(([what, command]) => [element("small", "", what), copyable(command, `the command: ${what}`)]);
  return element("details", "commands", element("summary", "", "Expose it or cut here"), ...rows);
}

function tensorEntry(node, type, port) {
  const name = `${node.prefix ?? ""}${node.name}:${port}`;
  const usable = node.prefix !== null && type !== "resource";
  return element("li", "tensor", copyable(name, "the tensor's name"), element("small", "", type), usable ? commands(name) : "");
}
