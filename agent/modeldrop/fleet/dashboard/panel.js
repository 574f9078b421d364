// All that is known of one device.

import { make, table } from "./dom.js";
import { plot } from "./plot.js";
import { age, counted, faint, findingText, number, progressBar } from "./text.js";

export function panel(name, device, fleet) {
  const attributes = { id: "device", tabindex: -1, "aria-label": `Device ${name}`, "data-name": name };
  const heading = make("div", { class: "heading", "data-key": "heading" },
    make("h2", {}, name),
    device && make("p", { class: `dot ${device.condition}` }, `${device.condition}, ${device.state}`),
    make("button", { type: "button", id: "close", title: "Escape" }, "Close"));
  if (!device) return make("section", attributes, heading, faint("The broker knows no such device."));
  const when = device.last_seen === null ? "from an unknown time" : `from ${age(device.last_seen, fleet.now)} ago`;
  return make("section", attributes,
    heading,
    make("div", { "data-key": "findings" }, device.findings.map(findingText)),
    !device.fresh && make("p", { class: "wanted" }, `The readings below are its last, ${when}.`),
    make("div", { class: device.fresh ? "" : "old", "data-key": "readings" },
      facts(device, fleet),
      device.sources.length > 0 && sources(device.sources),
      device.models.map(modelPart)));
}

function facts({ agent, cpu, runtimes, keys, secrets, managed, spool, groups, ...readings }, fleet) {
  const mebibytes = (bytes) => bytes !== null && number(bytes / 2 ** 20, " MiB");
  const pairs = (entries) => entries.map((entry) => entry.join(" ")).join(", ");
  const behind = managed && managed.trust !== fleet.trust ? `; the broker has ${fleet.trust}` : "";
  const all = {
    Agent: agent,
    Groups: groups.join(", "),
    CPU: cpu && `${number(cpu.count)} × ${cpu.model || cpu.arch}`,
    Load: number(readings.load),
    Temperature: number(readings.temperature_c, " °C"),
    "Free memory": mebibytes(readings.memory_available_bytes),
    "Free disk": mebibytes(readings.disk_free_bytes),
    Runtimes: pairs(runtimes),
    "Trusted keys": keys.join(", "),
    "Model keys": secrets.join(", "),
    "Fleet's keys": managed && `version ${managed.trust}${behind}`,
    Settings: managed && (pairs(Object.entries(managed.settings)) || "none"),
    "Locked settings": managed?.locked.join(", "),
    Spool: spool && `${number(spool.waiting)} waiting, ${number(spool.dropped)} dropped`,
  };
  return make("dl", {}, Object.entries(all).map(([term, value]) =>
    value && make("div", { "data-key": term }, make("dt", {}, term), make("dd", {}, value))));
}

function sources(all) {
  const headings = ["Source", "State", "Size", "Frames/s#", "Frames#", "Skipped#", "Result age ms#", "Restarts#", "Lost sound s#"];
  return table(headings, all.map((source) => ({
    cells: [
      source.name,
      source.connected ? "connected" : make("span", { class: "bad" }, "not connected"),
      source.width && `${source.width} × ${source.height}`,
      ...["fps", "frames", "skipped", "age_ms", "restarts", "lost_s"].map((key) => number(source[key])),
    ],
  })));
}

function modelPart(model) {
  const { name, serving, update, wanted, pinned, last_error: last } = model;
  const state = update && [update.phase, update.code, update.detail].filter(Boolean).join(": ");
  return make("div", { class: "model", "data-key": name },
    make("h3", {}, `${name} ${serving?.version ?? "(nothing serves)"}`,
      wanted && make("span", { class: "wanted" }, ` → ${wanted}`), pinned && " (pinned)"),
    update && make("p", { class: "update", "data-key": "update" },
      `Update to ${update.version ?? "a removal"}${update.target && ` from ${update.target}`}: ${state}`,
      progressBar(update)),
    last && make("p", { class: "bad", "data-key": "error" }, `Last error: ${last.code}: ${last.detail}`),
    serving && make("div", { class: "parts" },
      make("div", { "data-key": "latency" }, latency(model)),
      model.histogram && make("div", { class: "predictions", "data-key": "classes" }, predictions(model.histogram)),
      make("div", { "data-key": "tuning" }, tuning(model))));
}

function latency(model) {
  const { jobs, errors, before } = model;
  let nothing = "The plot begins with its next report.";
  if (jobs === null) nothing = "It has not yet reported on this version.";
  else if (!jobs) nothing = "This version has had no job yet.";
  else if (jobs === errors) nothing = "Every job has failed, so there is no latency to plot.";
  return [
    make("h4", {}, "Latency in ms"),
    model.latency.length ? plot(model.latency) : faint(nothing),
    jobs !== null && make("p", { class: "legend", "data-key": "legend" },
      model.p50_ms !== null && ["p50", "p99"].map((kind) =>
        make("span", { class: `dot ${kind}` }, `${kind} ${number(model[`${kind}_ms`])}`)),
      make("span", {}, `${counted(jobs, "job")}, ${counted(errors, "error")}`)),
    before && make("p", { class: "faint before", "data-key": "before" },
      `Before it, version ${before.version} had p50 ${number(before.p50_ms)} and p99 ${number(before.p99_ms)}.`),
  ];
}

function predictions({ classes, other, empty, scores }) {
  const counts = [...Object.entries(classes).sort((a, b) => b[1] - a[1]), ["(other)", other], ["(nothing found)", empty]]
    .filter(([, n]) => n);
  const percent = (n, all) => `${(100 * n) / Math.max(1, ...all) || 0}%`;
  const bins = scores.slice(0, 10);
  return [
    make("h4", {}, "Recent classes"),
    make("div", { class: "classes" }, counts.slice(0, 10).map(([label, n]) => [
      make("span", {}, label),
      make("span", {}, make("i", { style: { width: percent(n, counts.map(([, each]) => each)) } })),
      make("span", { class: "number" }, number(n)),
    ])),
    make("h4", {}, "Recent scores"),
    make("div", { class: "scores", role: "img", "aria-label": `In tenths from 0 to 1: ${bins.join(", ")}` },
      bins.map((n, at) => make("i", { title: `${at / 10} to ${(at + 1) / 10}: ${n}`, style: { height: percent(n, bins) } }))),
    make("p", { class: "axis faint" }, ["0", "0.5", "1"].map((tick) => make("span", {}, tick))),
  ];
}

function tuning({ tuning: found, serving, key }) {
  const plan = faint(`${serving.variant}, ${counted(serving.threads, "thread")}, `
    + `${counted(serving.workers, "worker")}; signed by ${key}`);
  if (!found) return [make("h4", {}, "Tuning"), plan];
  const isChosen = (timing) => ["variant", "threads", "workers"].every((k) => timing[k] === serving[k]);
  const rows = found.timings.toSorted((a, b) => a.latency_ms - b.latency_ms).map((timing) => ({
    attributes: { class: isChosen(timing) ? "chosen" : "" },
    cells: [timing.variant, ...["threads", "workers", "latency_ms", "jobs_per_s"].map((k) => number(timing[k])),
      isChosen(timing) && "serves"],
  }));
  return [
    make("h4", {}, `Tuning for ${found.objective}, ${found.basis}`),
    plan,
    rows.length > 0 && table(["Variant", "Threads#", "Workers#", "Latency ms#", "Jobs/s#", ""], rows),
    Object.entries(found.dropped).map(([variant, why]) => faint(`Dropped ${variant}: ${why}`)),
  ];
}
