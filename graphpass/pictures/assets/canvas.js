// The picture of one view, with pan and zoom. Model text only ever becomes a text node.

const data = JSON.parse(document.getElementById("data").textContent);
const shared = (number) => data.table[number];
const byId = (id) => document.getElementById(id);

function shape(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

function boxOf([x, y, width, height, classes, lines, node, opens, hue, evidence]) {
  return { x, y, width, height, classes: shared(classes), lines: lines.map(shared), node, opens, hue, evidence: shared(evidence) };
}

function drawBox(box) {
  const { x, y, width, height, lines } = box;
  const rx = /^(input|output)/.test(box.classes) ? Math.min(height / 2, 20) : 5;
  const label = [...lines, box.evidence].filter(Boolean).join(", ") + (box.opens >= 0 ? ", opens with Enter" : "");
  const group = shape("g", { class: `box ${box.classes}`, tabindex: -1, role: "button", "aria-label": label });
  if (box.hue >= 0) {
    group.classList.add("hued");
    group.style.setProperty("--hue", box.hue);
  }
  if (box.opens >= 0) group.append(shape("rect", { x: x + 4, y: y + 4, width, height, rx }));
  group.append(shape("rect", { x, y, width, height, rx }));
  group.append(shape("rect", { class: "ring", x: x - 5, y: y - 5, width: width + 12, height: height + 12, rx: rx + 4 }));
  const top = y + height / 2 - lines.length * 8 + 12;
  lines.forEach((line, at) => {
    const kind = at === 0 ? "title" : /^([-+~>] |host: )/.test(line) ? "said" : "";
    group.append(shape("text", { class: kind, x: x + width / 2, y: top + 16 * at }, line));
  });
  if (box.evidence) {
    const across = box.evidence.length * 6.7 + 10;
    const left = Math.max(x + width - across - rx, x + width / 2 + 8); // Clear of the arrow that arrives.
    box.badge = { x: left, y: y - 8, width: across, height: 13 };
    group.append(shape("g", { class: `badge ${box.evidence}` },
      shape("rect", { ...box.badge, rx: 6 }),
      shape("text", { x: left + across / 2, y: y + 2 }, box.evidence)));
  }
  return group;
}

function drawArrow([source, target, label, status, route]) {
  const points = shared(route);
  const control = shared(label) === null ? " control" : "";
  const group = shape("g", { class: `arrow ${shared(status)}${control}` });
  if (points.length < 8) return { source, target, group };
  const line = shape("path", { class: "line", d: `M${points.slice(0, 2)}C${points.slice(2)}` });
  const [x, y] = points.slice(-2);
  const turn = (Math.atan2(y - points.at(-3), x - points.at(-4)) * 180) / Math.PI;
  const head = shape("path", { class: "head", d: "M-1,-4L8,0L-1,4Z", transform: `translate(${x},${y}) rotate(${turn})` });
  group.append(line, head);
  return { source, target, group, line, label: shared(label) };
}

const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

// Small squares along an arrow, which the labels of others should leave in sight.
function trail(arrow) {
  const length = arrow.line?.getTotalLength() ?? 0;
  const count = Math.min(Math.ceil(length / 9), 12);
  return Array.from({ length: count }, (_, at) => {
    const { x, y } = arrow.line.getPointAtLength((length * (at + 0.5)) / count);
    return { x: x - 3, y: y - 3, width: 6, height: 6, arrow };
  });
}

// A shape goes where its arrow has room, with its bytes on a second line if that helps. Without any
// room, it shows when its box is selected.
function labelArrow(arrow, taken, trails, across) {
  const length = arrow.line.getTotalLength();
  const leftward = arrow.line.getPointAtLength(length).x < arrow.line.getPointAtLength(0).x - 2 !== arrow.joins;
  const points = [0.55, 0.7, 0.35, 0.85, 0.2, 0.45].map((part) => arrow.line.getPointAtLength(length * part));
  const spots = [[arrow.label], arrow.label.split(/(?<=, )(?![^[]*\])/)].flatMap((lines) => {
    const [width, height] = [Math.max(...lines.map((line) => line.trim().length)) * 6.7, lines.length * 12];
    return points.flatMap(({ x, y }) => {
      const sides = leftward ? [x - width - 8, x + 8] : [x + 8, x - width - 8];
      return [...sides, x - width / 2].map((left) => ({ x: left, y: y - height / 2, width, height, lines }));
    });
  });
  const within = ({ x, width }) => x > Math.min(-16, across / 2 - 300) && x + width < Math.max(across + 16, across / 2 + 300);
  const clear = (spot) => !trails.some((dot) => dot.arrow !== arrow && overlap(spot, dot));
  const open = spots.filter((spot) => !taken.some((other) => overlap(spot, other)));
  const free = open.find((spot) => within(spot) && clear(spot)) ?? open.find(within) ?? open[0];
  if (free) taken.push(free);
  const { x, y, width, lines } = free ?? spots[0];
  const rows = lines.map((line, at) => shape("tspan", { x: x + width / 2, y: y + 10 + 12 * at }, line));
  arrow.text = shape("text", { class: free ? "shape" : "shape crowded" }, ...rows);
  return arrow.text;
}

// At this scale the smallest text, that on the arrows, has 10 px.
const READABLE = 0.92;

class Canvas {
  constructor() {
    this.element = byId("canvas");
    this.world = byId("world");
    this.camera = { x: 0, y: 0, scale: 1 };
    this.element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.element.addEventListener("pointerdown", (event) => this.drag(event));
    this.map = byId("map");
    new ResizeObserver(() => this.view && (this.place ? this.goTo(this.place) : this.frame())).observe(this.element);
    for (const kind of ["pointerdown", "pointermove"]) this.map.addEventListener(kind, (event) => event.buttons && this.jump(event));
  }

  show(view) {
    this.view = view;
    this.boxes = view.boxes.map(boxOf);
    this.arrows = view.arrows.map(drawArrow);
    for (const box of this.boxes) box.group = drawBox(box);
    this.world.replaceChildren(...this.arrows.map((arrow) => arrow.group), ...this.boxes.map((box) => box.group));
    const taken = this.boxes.map((box) => ({ ...box, width: box.width + 4, height: box.height + 4 }));
    taken.push(...this.boxes.flatMap((box) => box.badge ?? []));
    // Labels go on the outside of a fan, whether it spreads from one box or joins in one.
    for (const arrow of this.arrows) {
      const count = (end) => this.arrows.filter((other) => other[end] === arrow[end]).length;
      arrow.joins = count("target") > count("source");
    }
    const trails = this.arrows.length > 60 ? [] : this.arrows.flatMap(trail);
    this.world.append(...this.arrows.filter((arrow) => arrow.label).map((arrow) => labelArrow(arrow, taken, trails, view.size[0])));
    const { x, y, width, height } = this.world.getBBox();
    this.bounds = { x, y, width: width + 1, height: height + 1 };
    this.map.setAttribute("viewBox", `${x} ${y} ${width + 1} ${height + 1}`);
    const small = Math.min(170 / (width + 1), 150 / (height + 1));
    Object.assign(this.map.style, { width: `${width * small + 8}px`, height: `${height * small + 8}px` });
    this.map.firstChild.replaceChildren(...this.boxes.map(({ x, y, width, height, classes }) => shape("rect", { x, y, width, height, class: classes })));
    this.frame();
  }

  // Whole if it can be read so. Else from its first change on, or from its top.
  frame() {
    this.fit(READABLE);
    const top = this.boxes.toSorted((a, b) => a.y - b.y)[0];
    const first = this.boxes.find((box) => box.group.classList.contains("lit")) ?? this.boxes.find((box) => /cluster|changed|mixed/.test(box.classes)) ?? top;
    if (first) this.reach(first);
    this.place = null;
  }

  // `place` is the middle of the window and the scale, once the reader has chosen them.
  goTo([x, y, scale]) {
    const { width, height } = this.element.getBoundingClientRect();
    this.look(width / 2 - x * scale, height / 2 - y * scale, scale);
  }

  jump(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.map.getScreenCTM().inverse());
    this.goTo([x, y, this.camera.scale]);
  }

  light(numbers) {
    this.boxes.forEach((box, at) => box.group.classList.toggle("lit", numbers.includes(at)));
    for (const arrow of this.arrows) {
      const near = numbers.length === 1 && (arrow.source === numbers[0] || arrow.target === numbers[0]);
      arrow.group.classList.toggle("near", near);
      arrow.text?.classList.toggle("near", near);
    }
    if (numbers.length) this.reach(this.boxes[numbers[0]]);
  }

  look(x, y, scale) {
    this.camera = { x, y, scale };
    this.world.setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
    // The small map shows while part of the view is out of sight.
    const { width, height } = this.element.getBoundingClientRect();
    this.place = [(width / 2 - x) / scale, (height / 2 - y) / scale, scale];
    const seen = { x: -x / scale, y: -y / scale, width: width / scale, height: height / scale };
    for (const [key, value] of Object.entries(seen)) byId("window").setAttribute(key, value);
    const covers = (at, size) => seen[at] <= this.bounds[at] && seen[at] + seen[size] >= this.bounds[at] + this.bounds[size];
    this.map.toggleAttribute("hidden", covers("x", "width") && covers("y", "height"));
  }

  fit(least = 0) {
    const { width, height } = this.element.getBoundingClientRect();
    const { x, y, width: across, height: down } = this.bounds;
    const scale = Math.max(least, 0.02, Math.min(1.15, (width - 24) / across, (height - 24) / down));
    this.look((width - across * scale) / 2 - x * scale, Math.max(10, (height - down * scale) / 2) - y * scale, scale);
  }

  // Pan to a box that is out of sight.
  reach(box) {
    const { width, height } = this.element.getBoundingClientRect();
    const { x, y, scale } = this.camera;
    const moved = (offset, start, size, room) =>
      offset + start * scale >= 0 && offset + (start + size) * scale <= room
        ? offset
        : room / 2 - (start + size / 2) * scale;
    const [across, down] = [moved(x, box.x, box.width, width), moved(y, box.y, box.height, height)];
    if (across !== x || down !== y) this.look(across, down, scale);
  }

  pan(across, down) {
    this.look(this.camera.x + across, this.camera.y + down, this.camera.scale);
  }

  zoom(factor, at) {
    const frame = this.element.getBoundingClientRect();
    const across = at ? at.clientX - frame.left : frame.width / 2;
    const down = at ? at.clientY - frame.top : frame.height / 2;
    const { x, y, scale } = this.camera;
    const ratio = Math.min(4, Math.max(0.02, scale * factor)) / scale;
    this.look(across - (across - x) * ratio, down - (down - y) * ratio, scale * ratio);
  }

  wheel(event) {
    const { height } = this.element.getBoundingClientRect();
    const { y, scale } = this.camera;
    const more = event.deltaY > 0 ? y + this.view.size[1] * scale > height - 10 : y < 10;
    if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(-Math.max(-50, Math.min(50, event.deltaY)) / 200), event);
    else if (more || Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(-event.deltaX, -event.deltaY);
    else return; // At the end of the picture, the page scrolls on.
    event.preventDefault();
  }

  drag(start) {
    let last = start;
    this.dragged = false;
    const move = (event) => {
      this.dragged ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > 4;
      this.pan(event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    };
    const done = new AbortController();
    addEventListener("pointermove", move, { signal: done.signal });
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => done.abort(), { signal: done.signal });
  }

  // The nearest box in a direction, or -1.
  neighbour(number, across, down) {
    const centre = (box) => [box.x + box.width / 2, box.y + box.height / 2];
    const [x, y] = centre(this.boxes[number]);
    const costs = this.boxes.map(centre).map(([otherX, otherY]) => {
      const ahead = (otherX - x) * across + (otherY - y) * down;
      const aside = Math.abs((otherX - x) * down + (otherY - y) * across);
      return ahead > 1 ? ahead + aside * (across ? 6 : 0.15) : Infinity;
    });
    const least = Math.min(...costs);
    return least === Infinity ? -1 : costs.indexOf(least);
  }
}
