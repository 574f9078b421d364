// The table of devices. Each device is one <tbody>, which also holds its panel while that is open.

import { byId, draw, make } from "./dom.js";
import { panel } from "./panel.js";
import { age, counted, faint, findingText, link, number, progressBar } from "./text.js";

// A heading, the class of its cells, and the unit that a narrow screen shows in its place.
const COLUMNS = [
  ["Device", "name"], ["State", "state"], ["Groups", "extra"], ["Agent", "extra"], ["Seen", "number seen", "ago"],
  ["°C", "number extra"], ["Model", "model-name"], ["Version", "version"], ["Runtime", "extra"],
  ["p50 ms", "number", "ms p50"], ["p99 ms", "number", "ms p99"], ["Jobs", "number", "jobs"],
  ["Errors", "number", "errors"], ["Condition", "words"],
];

function rowsOf(device, now, isOpen) {
  const names = new Set(device.models.map((model) => model.name));
  const about = [
    make("a", { class: `dot ${device.condition}`, href: link(device.name), "aria-expanded": isOpen,
      title: `${device.name}: ${device.condition}` }, device.name),
    device.state, device.groups.join(", "), device.agent, age(device.last_seen, now), number(device.temperature_c),
  ];
  return (device.models.length ? device.models : [{}]).map((model, at) => {
    const findings = device.findings.filter((f) => (names.has(f.model) ? f.model === model.name : !at));
    const last = model.last_error;
    const cells = [
      ...about.map((cell) => !at && cell),
      model.name,
      [
        model.serving?.version,
        model.wanted && make("span", { class: "wanted" }, ` → ${model.wanted}`),
        model.pinned && make("span", { class: "faint" }, " pinned"),
      ],
      model.serving?.runtime,
      number(model.p50_ms),
      number(model.p99_ms),
      number(model.jobs),
      model.errors ? make("span", { class: "bad" }, number(model.errors)) : number(model.errors),
      make("div", {},
        findings.map(findingText),
        progressBar(model.update),
        !at && device.condition === "well" && faint("well"),
        last && !findings.some((f) => f.detail.includes(last.detail))
          && faint(`Last error: ${last.code}: ${last.detail}`)),
    ];
    return make("tr", { "data-key": at ? model.name : "" }, cells.map((cell, column) => {
      const [, kind, unit] = COLUMNS[column];
      return make("td", { class: kind, ...(unit && { "data-unit": unit }) }, cell);
    }));
  });
}

// `opened` is the name in the address, and `details` what is known of that device.
export function drawRows(fleet, opened, details) {
  const places = new Map([...document.querySelectorAll("[data-device]")].map((n, at) => [n.dataset.device, at]));
  // A panel that is being read must not jump away when a condition changes.
  const place = ({ name }) => places.get(name) ?? places.size;
  const isReading = opened && byId("device")?.dataset.name === opened;
  const devices = isReading ? fleet.rows.toSorted((a, b) => place(a) - place(b)) : fleet.rows;
  const panelRow = () => make("tr", { class: "open", "data-key": " panel" },
    make("td", { colspan: COLUMNS.length }, panel(opened, details, fleet)));
  const bodies = devices.map((device) => make("tbody", { "data-device": device.name, "data-key": device.name },
    rowsOf(device, fleet.now, device.name === opened), device.name === opened && panelRow()));
  if (opened && !devices.some(({ name }) => name === opened)) bodies.unshift(make("tbody", {}, panelRow()));
  const head = make("thead", {}, make("tr", {}, COLUMNS.map(([title, kind]) => make("th", { class: kind }, title))));
  const total = fleet.conditions.length;
  byId("devices").hidden = !total && !opened;
  draw("rows",
    !fleet.matching && faint(fleet.complaint ?? "No device matches. A word must match whole; end it with * to match its start."),
    bodies.length > 0 && make("table", {}, head, bodies));
  draw("matching", fleet.matching < total && `${number(fleet.matching)} of ${number(total)} match`);
  byId("rest").hidden = fleet.listed === fleet.matching;
  byId("rest").firstChild.textContent = `These are ${number(fleet.listed)} of ${counted(fleet.matching, "device")}.`;
}
