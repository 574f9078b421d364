// Whatever a device said enters the page through `make`, as a text node.

const REFRESH_MS = 1000;
const PAGE_ROWS = 100;
const DENSE_TILES = 100;
const COLOURS = 6;
const CONDITIONS = ["well", "updating", "trouble", "away"];
const SVG_TAGS = new Set(["svg", "line", "polyline", "circle", "text"]);

const byId = (id) => document.getElementById(id);
const drawn = new Map();
let rowLimit = PAGE_ROWS;
let latestRequest = 0;

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child || child === 0) node.append(child);
  return node;
}

// Leaves alone what has not changed, so that a selection or a click there survives.
function draw(id, children) {
  const fresh = make("div", {}, children);
  if (drawn.get(id)?.isEqualNode(fresh)) return;
  drawn.set(id, fresh.cloneNode(true));
  const parent = byId(id);
  const focused = parent.contains(document.activeElement) && document.activeElement.hash;
  parent.replaceChildren();
  while (fresh.firstChild) parent.append(fresh.firstChild);
  if (focused) {
    [...parent.querySelectorAll("a")].find((a) => a.hash === focused)?.focus({ preventScroll: true });
  }
}

function number(value, unit = "") {
  if (value === null || value === undefined) return "";
  if (!(Math.abs(value) < 1e15)) return value.toExponential(1) + unit;
  return (value >= 100 ? Math.round(value).toLocaleString("en") : +value.toPrecision(3)) + unit;
}

function age(when, now) {
  if (when === null) return "?";
  const seconds = Math.max(0, now - when);
  for (const [unit, size] of [[" d", 86400], [" h", 3600], [" min", 60]]) {
    if (seconds >= 2 * size) return number(Math.floor(seconds / size), unit);
  }
  return `${Math.round(seconds)} s`;
}

const faint = (text) => make("p", { class: "faint" }, text);
const link = (name) => `#${encodeURIComponent(name)}`;
const keys = (parts) =>
  parts.map(({ kind, label }) => make("span", { class: `dot ${kind}` }, label));

function bar(parts) {
  const pieces = parts.map(({ kind, count, label }) => {
    const piece = make("span", { class: kind, title: label });
    piece.style.flexGrow = count;
    return piece;
  });
  return [make("div", { class: "bar" }, pieces), make("p", { class: "legend" }, keys(parts))];
}

// A heading that ends in # is that of a column of numbers.
function table(headings, rows) {
  const kinds = headings.map((heading) => (heading.endsWith("#") ? "number" : ""));
  const head = headings.map((h, at) => make("th", { class: kinds[at] }, h.replace("#", "")));
  const body = rows.map(({ attributes, cells }) =>
    make("tr", attributes, cells.map((cell, at) =>
      cell?.tagName === "TD" ? cell : make("td", { class: kinds[at] }, cell))));
  return make("table", {}, make("thead", {}, make("tr", {}, head)), make("tbody", {}, body));
}

function drawGlance(fleet) {
  const total = fleet.conditions.length;
  const states = Object.entries(fleet.states).sort((a, b) => b[1] - a[1]);
  const facts = [`${number(total)} devices`, ...states.map(([state, n]) => `${number(n)} ${state}`)];
  if (fleet.drifting) facts.push(`${number(fleet.drifting)} not as wanted`);
  byId("totals").textContent = facts.join(" · ");
  byId("tiles").classList.toggle("dense", total > DENSE_TILES);
  draw("tiles", total ? fleet.conditions.map(([name, condition]) =>
    make("a", { class: condition, href: link(name), title: `${name}: ${condition}`, tabindex: -1 }),
  ) : faint("The broker shows no device."));
  draw("conditions", keys(CONDITIONS.map((kind) => ({
    kind,
    label: `${number(fleet.conditions.filter(([, c]) => c === kind).length)} ${kind}`,
  }))));
  draw("versions", fleet.models.length ? fleet.models.map(spread) : faint("No model is deployed."));
  draw("rollouts", fleet.rollouts.length ? fleet.rollouts.map(rollout) : faint("None is under way."));
}

function spread({ name, versions }) {
  return make("div", {}, make("h3", {}, name), bar(versions.map(([version, count], at) => ({
    kind: version === null ? "none" : `v${at % COLOURS}`,
    count,
    label: `${version ?? "none yet"} on ${number(count)}`,
  }))));
}

function rollout({ model, version, target, state, wave, waves, devices, reason }) {
  const order = ["done", "waiting", "failed", "rolled_back"];
  const rank = (name) => (order.includes(name) ? order.indexOf(name) : order.length);
  const parts = Object.entries(devices)
    .sort((a, b) => rank(a[0]) - rank(b[0]))
    .map(([kind, count]) => ({ kind, count, label: `${number(count)} ${kind.replace("_", " ")}` }));
  const where = `wave ${wave} of ${waves.length} (${waves.join(", ")})`;
  return make("div", {},
    make("h3", {}, `${model} ${version} to ${target}`),
    state === "halted" ? make("p", { class: "bad" }, `Halted in ${where}: ${reason}`) : faint(`In ${where}`),
    bar(parts));
}

function updateOf({ update }) {
  if (!update) return null;
  const words = [update.phase, update.code, update.detail].filter(Boolean).join(": ");
  const share = update.progress && update.progress.done / update.progress.total;
  return make("p", { class: update.code ? "bad" : "" },
    words, Number.isFinite(share) && make("progress", { value: share }));
}

function rowsOf(device, now) {
  const problems = device.problems.map((text) => make("p", { class: "bad" }, text));
  return (device.models.length ? device.models : [{}]).map((model, at) => ({
    attributes: { "data-device": device.name },
    cells: [
      make("a", { class: `dot ${device.condition}`, href: link(device.name) }, device.name),
      device.state,
      device.groups.join(", "),
      model.name,
      [
        model.serving?.version,
        model.wanted && make("span", { class: "wanted" }, ` → ${model.wanted}`),
        model.pinned && make("span", { class: "faint" }, " pinned"),
      ],
      model.serving?.runtime,
      number(model.serving?.threads),
      number(model.p50_ms),
      number(model.p99_ms),
      number(device.temperature_c),
      age(device.last_seen, now),
      make("td", { class: "words" }, updateOf(model), at ? [] : problems),
    ],
  }));
}

function drawRows(fleet) {
  const headings = ["Device", "State", "Groups", "Model", "Version", "Runtime", "Threads#",
    "p50 ms#", "p99 ms#", "°C#", "Seen#", "Update"];
  const rows = fleet.rows.flatMap((device) => rowsOf(device, fleet.now));
  draw("rows", rows.length ? table(headings, rows) : faint("No device matches."));
  byId("rest").hidden = fleet.rows.length === fleet.matching;
  byId("rest").firstChild.textContent =
    `These are ${number(fleet.rows.length)} of ${number(fleet.matching)} devices.`;
}

function plot(points) {
  if (!points.length) return faint("It has reported no job yet.");
  const [left, right, top, bottom] = [46, 610, 18, 160];
  const [first, last] = [points[0].time, points.at(-1).time];
  const highest = Math.max(1e-3, ...points.map((point) => point.p99_ms));
  const power = 10 ** Math.floor(Math.log10(highest));
  const ceiling = [1, 2, 4, 6, 8, 10].map((n) => n * power).find((n) => n >= highest);
  const share = (value) => Math.min(1, Math.max(0, value || 0));
  const x = (time) => (last > first ? left + share((time - first) / (last - first)) * (right - left) : right);
  const y = (ms) => bottom - share(ms / ceiling) * (bottom - top);
  const label = (text, at, down, anchor) => make("text", { x: at, y: down, "text-anchor": anchor }, text);
  const clock = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
  const grid = [0, ceiling / 2, ceiling].flatMap((ms) => [
    make("line", { x1: left, x2: right, y1: y(ms), y2: y(ms) }),
    label(number(ms), left - 6, y(ms) + 4, "end"),
  ]);
  const named = points.filter((point) => point.version);
  const swaps = named
    .filter((point, at) => at && point.version !== named[at - 1].version)
    .flatMap(({ time, version }) => [
      make("line", { class: "swap", x1: x(time), x2: x(time), y1: top - 4, y2: bottom }),
      label(version, x(time), top - 7, "end"),
    ]);
  const lines = ["p99", "p50"].flatMap((kind) => [
    make("polyline", { class: kind, points: points.map((p) => `${x(p.time)},${y(p[`${kind}_ms`])}`).join(" ") }),
    make("circle", { class: kind, cx: x(last), cy: y(points.at(-1)[`${kind}_ms`]), r: 3 }),
  ]);
  const times = [last > first && label(clock(first), left, 177, "start"), label(clock(last), right, 177, "end")];
  return make("svg", { viewBox: "0 0 620 182", role: "img", "aria-label": "Latency over time" },
    grid, swaps, lines, times);
}

function tuningOf({ tuning, serving }) {
  if (!tuning) return [make("h3", {}, "Tuning"), faint("It has reported none.")];
  const isChosen = (timing) => ["variant", "threads", "workers"].every((k) => timing[k] === serving[k]);
  const rows = tuning.timings.toSorted((a, b) => a.latency_ms - b.latency_ms).map((timing) => ({
    attributes: { class: isChosen(timing) ? "chosen" : "" },
    cells: [timing.variant, ...["threads", "workers", "latency_ms", "jobs_per_s"].map((k) => number(timing[k])),
      isChosen(timing) && "serves"],
  }));
  const headings = ["Variant", "Threads#", "Workers#", "Latency ms#", "Jobs/s#", ""];
  return [
    make("h3", {}, `Tuning for ${tuning.objective}, ${tuning.basis}`),
    rows.length ? make("div", { class: "scroll" }, table(headings, rows)) : faint("Nothing was timed."),
    ...Object.entries(tuning.dropped).map(([variant, why]) => faint(`Dropped ${variant}: ${why}`)),
  ];
}

function drawDevice(name, device) {
  byId("device").hidden = !name;
  const heading = (...rest) =>
    make("div", { class: "heading" }, make("h2", {}, name), rest, make("a", { href: "#" }, "close"));
  if (!device) return draw("device", [heading(), faint("The broker knows no such device.")]);
  const mebibytes = (bytes, what) => bytes !== null && `${number(bytes / 2 ** 20)} MiB ${what}`;
  const facts = [
    device.state,
    device.cpu && `${device.cpu.count} × ${device.cpu.model || device.cpu.arch}`,
    mebibytes(device.memory_available_bytes, "of memory free"),
    mebibytes(device.disk_free_bytes, "of disk free"),
    device.agent && `modeldrop ${device.agent}`,
  ];
  draw("device", [
    heading(faint(facts.filter(Boolean).join(" · "))),
    ...device.problems.map((text) => make("p", { class: "bad" }, text)),
    ...device.models.map((model) => make("div", { class: "model" },
      make("div", {},
        make("h3", {}, `${model.name} ${model.serving?.version ?? ""}: latency in ms`),
        plot(model.latency),
        make("p", { class: "legend" },
          keys(["p50", "p99"].map((kind) => ({ kind, label: `${kind} ${number(model[`${kind}_ms`])}` }))),
          make("span", {}, `${number(model.jobs)} jobs, ${number(model.errors)} errors`))),
      make("div", {}, tuningOf(model)))),
  ]);
}

async function get(path, parameters) {
  const url = `api/${path}?${new URLSearchParams(parameters)}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(10 * REFRESH_MS) });
  if (response.status === 404) return null;
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

function warn(text) {
  byId("problem").hidden = !text;
  byId("problem").textContent = text ?? "";
}

async function refresh() {
  const [request, name] = [++latestRequest, location.hash.slice(1)];
  try {
    const [fleet, device] = await Promise.all([
      get("fleet", { search: byId("search").value, rows: rowLimit }),
      name && get("device", { name }),
    ]);
    if (request !== latestRequest) return;
    warn(fleet.problem);
    drawGlance(fleet);
    drawRows(fleet);
    drawDevice(name, device);
  } catch (error) {
    warn(`The dashboard does not answer (${error.message}), so this is out of date.`);
  }
}

byId("search").addEventListener("input", refresh);
byId("rest").lastChild.addEventListener("click", () => {
  rowLimit *= 4;
  refresh();
});
addEventListener("hashchange", async () => {
  await refresh();
  byId("device").scrollIntoView({ block: "nearest" });
});
for (;;) {
  if (!document.hidden || !drawn.size) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
