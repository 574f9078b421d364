// Asks the server once a second, and answers clicks and keys. The address holds the page's state:
// `?filter=` has the filter, and `#` the device whose panel is open.

import { byId, draw } from "./dom.js";
import { drawGlance } from "./glance.js";
import { drawRows } from "./rows.js";

const REFRESH_MS = 1000;
const PAGE_ROWS = 100;
const LONGEST_PRESS_MS = 5000;

const search = byId("search");
let rowLimit = PAGE_ROWS;
let latestRequest = 0;
let pressedUntil = 0;
let shownPanel = "";

async function get(path, parameters) {
  const url = `api/${path}?${new URLSearchParams(parameters)}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(10 * REFRESH_MS) });
  if (response.status === 404) return null;
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

function warn(text) {
  byId("problem").hidden = !text;
  draw("problem", text);
}

async function refresh() {
  const [request, name] = [++latestRequest, location.hash.slice(1)];
  try {
    const [fleet, device] = await Promise.all([
      get("fleet", { search: search.value, rows: rowLimit, open: name }),
      name && get("device", { name }),
    ]);
    // What is under a pressed button must not move, or the click would be lost.
    if (request !== latestRequest || performance.now() < pressedUntil) return;
    warn(fleet.problem);
    drawGlance(fleet);
    drawRows(fleet, name, device);
    moveFocus(name);
  } catch (error) {
    warn(`The dashboard does not answer (${error.message}), so this is out of date.`);
  }
}

// Into a panel that has just opened, and back to its row when it has closed.
function moveFocus(name) {
  if (name === shownPanel) return;
  const row = document.querySelector(`[data-device="${CSS.escape(name || shownPanel)}"]`);
  shownPanel = name;
  if (name) {
    byId("device").focus({ preventScroll: true });
    const fits = row && row.offsetHeight < innerHeight;
    (row ?? byId("device")).scrollIntoView({ block: fits ? "nearest" : "start" });
  } else {
    (row?.querySelector("a") ?? search).focus();
  }
}

function go(change) {
  const url = new URL(location);
  change(url);
  history.replaceState(null, "", url);
  return refresh();
}

const closePanel = () => go((url) => { url.hash = ""; });

function filterBy(text) {
  if (search.value !== text) search.value = text;
  [rowLimit, shownPanel] = [PAGE_ROWS, ""];
  return go((url) => {
    url.search = text ? new URLSearchParams({ filter: text }) : "";
    url.hash = "";
  });
}

const filterInAddress = () => new URLSearchParams(location.search).get("filter") ?? "";

search.value = filterInAddress();
search.addEventListener("input", () => filterBy(search.value));
byId("rest").lastChild.addEventListener("click", () => {
  rowLimit *= 4;
  refresh();
});
addEventListener("popstate", () => {
  search.value = filterInAddress();
  refresh();
});
addEventListener("pointerdown", ({ button }) => {
  if (button === 0) pressedUntil = performance.now() + LONGEST_PRESS_MS;
});
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => { pressedUntil = 0; });
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && location.hash) closePanel();
});
addEventListener("click", async (event) => {
  const filter = event.target.closest("[data-filter]")?.dataset.filter;
  if (filter !== undefined) {
    await filterBy(filter === search.value ? "" : filter);
    if (search.getBoundingClientRect().bottom > innerHeight) byId("devices").scrollIntoView();
  } else if (event.target.closest("#close, a[aria-expanded=true]")) {
    event.preventDefault();
    closePanel();
  }
});
for (let first = true; ; first = false) {
  if (first || !document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
