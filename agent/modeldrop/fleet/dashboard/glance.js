// The top of the page: the fleet's conditions, versions and rollouts, or how to begin.

import { byId, draw, make } from "./dom.js";
import { counted, faint, link, number } from "./text.js";

const DENSE_TILES = 100;
const CONDITIONS = ["trouble", "away", "updating", "waiting", "well"];
const ROLLOUT_ORDER = ["done", "waiting", "failed", "rolled_back"];
const ROLLOUT_WORDS = { rolled_back: "rolled back", skipped: "skipped (untrusted key)" };

// A count, which filters the devices when it is clicked.
const count = ({ filter, label, kind }) => make("button", {
  type: "button",
  class: kind ? `count dot ${kind}` : "count",
  "data-filter": filter,
  "data-key": filter,
  "aria-pressed": filter !== "" && byId("search").value === filter,
}, label);

function bar(parts) {
  const pieces = parts.map(({ kind, size, label, filter }) => make("span",
    { class: kind, title: label, "data-filter": filter, "data-key": filter, style: { flexGrow: size } }));
  return [make("div", { class: "bar" }, pieces), make("p", { class: "legend" }, parts.map(count))];
}

export function drawGlance(fleet) {
  const total = fleet.conditions.length;
  const totals = [
    { filter: "", label: counted(total, "device") },
    ...Object.entries(fleet.states).sort((a, b) => b[1] - a[1])
      .map(([state, n]) => ({ filter: `state:${state}`, label: `${number(n)} ${state}` })),
    fleet.drifting && { filter: "is:drift", label: `${number(fleet.drifting)} not as wanted` },
  ];
  draw("totals", totals.filter(Boolean).map((part, at) => [at ? " · " : "", count(part)]));
  draw("where", `${fleet.broker} · prefix ${fleet.prefix}`, fleet.trust ? ` · keys version ${fleet.trust}` : "");
  byId("glance").hidden = !total;
  byId("start").hidden = total && fleet.models.length;
  draw("start", byId("start").hidden ? [] : firstSteps(fleet, total));
  byId("tiles").classList.toggle("dense", total > DENSE_TILES);
  draw("tiles", fleet.conditions.map(([name, condition]) => make("a",
    { class: condition, href: link(name), title: `${name}: ${condition}`, tabindex: -1, "data-key": name })));
  draw("conditions", CONDITIONS.map((kind) => {
    const n = fleet.conditions.filter(([, condition]) => condition === kind).length;
    return (n || kind !== "waiting") && count({ kind, filter: `condition:${kind}`, label: `${number(n)} ${kind}` });
  }));
  draw("agents", fleet.agents.filter(([agent]) => agent).map(([agent, n]) =>
    count({ filter: `agent:${agent}`, label: `agent ${agent}: ${counted(n, "device")}` })));
  draw("versions", fleet.models.length ? fleet.models.map(spread) : faint("No device has a model."));
  draw("rollouts", fleet.rollouts.length ? fleet.rollouts.map(rollout) : faint("None is under way."));
}

function firstSteps({ broker, prefix, problem }, hasDevices) {
  const quoted = (word) => (/^[\w.:/@-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const start = `${prefix === "modeldrop" ? "" : `MODELDROP_PREFIX=${quoted(prefix)} `}modeldrop`;
  const step = (words, command) => make("li", {}, words, make("pre", {}, command));
  const isLocal = /\/\/(localhost|127\.|\[::1\])/.test(broker);
  return [
    make("h2", {}, hasDevices ? "No device has a model yet" : "No device has reported yet"),
    make("p", {}, "This page watches the broker ", make("code", {}, broker), " under the prefix ",
      make("code", {}, prefix), "."),
    make("ol", {},
      !hasDevices && [
        step("On this machine, make a key that signs your models.", "modeldrop keygen release.key"),
        step(`Copy release.key.pub to a board, and start the daemon there${
          isLocal ? ", with this machine's address in place of the local one" : ""}.`,
        `${start} run --broker ${quoted(broker)} --trust release.key.pub`),
      ],
      step("Send the devices a model.",
        `${start} push model.tflite --key release.key --all --broker ${quoted(broker)}`)),
    !hasDevices && !problem && faint("If devices run already, check their broker and prefix, and that "
      + "this login may read their topics. On a board, ", make("code", {}, "modeldrop doctor"), " tests the connection."),
  ];
}

function spread({ name, versions }) {
  return make("div", { "data-key": name }, make("h3", {}, name), bar(versions.map(([version, size, colour]) => ({
    kind: version === null ? "none" : `v${colour}`,
    size,
    filter: `serves:${name}@${version ?? ""}`,
    label: `${version === null ? "none yet" : `version ${version}`}: ${counted(size, "device")}`,
  }))));
}

function rollout({ model, version, target, state, activity, wave, waves, devices, reason }) {
  const rank = (name) => (ROLLOUT_ORDER.includes(name) ? ROLLOUT_ORDER.indexOf(name) : ROLLOUT_ORDER.length);
  const parts = Object.entries(devices).sort((a, b) => rank(a[0]) - rank(b[0])).map(([name, size]) => ({
    kind: name === "waiting" ? "updating" : name,
    size,
    filter: `rollout:${model}@${target}=${name}`,
    label: `${number(size)} ${ROLLOUT_WORDS[name] ?? name}`,
  }));
  const where = `wave ${wave} of ${waves.length} (${waves.join(", ")})`;
  const [kind, words] = {
    running: ["faint", `Running, in ${where}`],
    finished: ["faint", `Finished, in ${counted(waves.length, "wave")}`],
    halted: ["bad", `Halted in ${where}: ${reason}`],
    interrupted: ["wanted", state === "halted"
      ? `Interrupted while halting in ${where}: ${reason}. Run the rollout again to finish the halt.`
      : `Interrupted in ${where}. Run it again to go on, or halt it with rollback.`],
  }[activity];
  return make("div", { "data-key": `${model} ${target}` },
    make("h3", {}, `${model} ${version} to ${target}`), make("p", { class: kind }, words), bar(parts));
}
