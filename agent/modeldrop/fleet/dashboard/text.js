// Numbers, times and the small pieces of text that all parts of the page share.

import { make } from "./dom.js";

export function number(value, unit = "") {
  if (value === null || value === undefined) return "";
  if (!(Math.abs(value) < 1e15)) return value.toExponential(1) + unit;
  return (value >= 100 ? Math.round(value).toLocaleString("en") : +value.toPrecision(3)) + unit;
}

export function age(when, now) {
  if (when === null) return "?";
  const seconds = Math.max(0, now - when);
  for (const [unit, size] of [[" d", 86400], [" h", 3600], [" min", 60]]) {
    if (seconds >= 2 * size) return number(Math.floor(seconds / size), unit);
  }
  return `${Math.round(seconds)} s`;
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const faint = (...text) => make("p", { class: "faint" }, text);
export const link = (name) => `#${encodeURIComponent(name)}`;

// A warning is a finding that leaves the device well.
export const findingText = ({ condition, code, detail }) =>
  make("p", { class: `finding ${condition === "well" ? "warning" : condition}`, "data-key": code },
    make("b", {}, code), ": ", detail);

export function progressBar(update) {
  const share = update?.progress && update.progress.done / update.progress.total;
  return Number.isFinite(share) && make("progress", { value: share });
}
