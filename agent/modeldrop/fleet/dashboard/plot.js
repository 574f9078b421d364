// Latency over time. Places are percentages, so that labels keep their size at any width.

import { make } from "./dom.js";
import { number } from "./text.js";

const clock = (time) => new Date(1000 * time).toLocaleTimeString("en-GB");
const share = (value) => Math.min(1, Math.max(0, value || 0));

export function plot(points) {
  const [first, last] = [points[0].time, points.at(-1).time];
  const highest = Math.max(1e-3, ...points.map((point) => point.p99_ms));
  const power = 10 ** Math.floor(Math.log10(highest));
  const ceiling = [1, 2, 4, 6, 8, 10].map((n) => n * power).find((n) => n >= highest);
  const x = (time) => (last > first ? 100 * share((time - first) / (last - first)) : 100);
  const y = (ms) => 100 - 100 * share(ms / ceiling);
  const label = (text, across, down, dx, dy, anchor) =>
    make("text", { x: `${across}%`, y: `${down}%`, dx, dy, "text-anchor": anchor }, text);
  const grid = [0, ceiling / 2, ceiling].map((ms) => [
    make("line", { x1: 0, x2: "100%", y1: `${y(ms)}%`, y2: `${y(ms)}%` }),
    label(number(ms), 0, y(ms), -6, 4, "end"),
  ]);
  // No line is drawn through a time when the device said nothing.
  const runs = [];
  for (const point of points) {
    if (point.after_gap || !runs.length) runs.push([]);
    runs.at(-1).push(point);
  }
  const each = (shape) => ["p99", "p50"].map((kind) => runs.map((run) => shape(kind, run, `${kind}_ms`)));
  return make("div", { class: "plot" }, make("svg", { role: "img", "aria-label": "Latency over time" },
    grid,
    make("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, each((kind, run, ms) =>
      make("polyline", { class: kind, points: run.map((p) => `${x(p.time)},${y(p[ms])}`).join(" ") }))),
    each((kind, run, ms) =>
      make("circle", { class: kind, cx: `${x(run.at(-1).time)}%`, cy: `${y(run.at(-1)[ms])}%`, r: 3 })),
    last > first && label(clock(first), 0, 100, 0, 17, "start"),
    label(clock(last), 100, 100, 0, 17, "end")));
}
