// Making nodes, and bringing the page up to date without disturbing whoever is using it.
// Whatever a device said enters the page through `make`, as a text node or an attribute's value.

const SVG_TAGS = new Set(["svg", "line", "polyline", "circle", "text"]);
const scrolled = new Set();

export const byId = (id) => document.getElementById(id);

// `data-key` names a node among its siblings. `style` is an object, as the CSP allows no other.
export function make(tag, { style, ...attributes }, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (style) Object.assign(node.style, style);
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

// A heading that ends in # is that of a column of numbers.
export function table(headings, rows) {
  const kind = (at) => ({ class: headings[at].endsWith("#") ? "number" : "" });
  const head = headings.map((heading, at) => make("th", kind(at), heading.replace("#", "")));
  const body = rows.map(({ attributes = {}, cells }) =>
    make("tr", attributes, cells.map((cell, at) => make("td", kind(at), cell))));
  return make("div", { class: "scroll" },
    make("table", {}, make("thead", {}, make("tr", {}, head)), make("tbody", {}, body)));
}

// Changes only what differs, so a node that stays keeps its focus, selection and scroll position.
export function draw(id, ...children) {
  for (const node of scrolled) if (!node.isConnected) scrolled.delete(node);
  const selection = getSelection();
  const range = selection.rangeCount && !selection.isCollapsed ? selection.getRangeAt(0) : null;
  updateChildren(byId(id), make("div", {}, children), range);
}

function keyed(parent) {
  const counts = new Map();
  return [...parent.childNodes].map((node) => {
    const key = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    counts.set(key, (counts.get(key) ?? 0) + 1);
    return [`${counts.get(key)} ${key}`, node];
  });
}

function updateChildren(parent, fresh, range) {
  const old = new Map(keyed(parent));
  const wanted = keyed(fresh).map(([key, node]) => {
    const existing = old.get(key);
    old.delete(key);
    return existing ? update(existing, node, range) : node;
  });
  for (const node of old.values()) node.remove();
  // Moving a node resets it, so the others move around one that is in use.
  let next = parent.firstChild;
  for (const node of wanted) {
    const follows = next && node.parentNode === parent
      && next.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;
    if (node === next || (follows && isInUse(node, range))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(node, fresh, range) {
  if (node.isEqualNode(fresh)) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    // Selected text stays as it is until it has been copied.
    if (!range?.intersectsNode(node)) node.data = fresh.data;
    return node;
  }
  for (const { name } of [...node.attributes]) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) === value) continue;
    if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  updateChildren(node, fresh, range);
  return node;
}

function isInUse(node, range) {
  return range?.intersectsNode(node)
    || [document.activeElement, ...scrolled].some((inner) => node.contains(inner));
}

document.addEventListener("scroll", ({ target }) => {
  if (target.scrollTop || target.scrollLeft) scrolled.add(target);
  else scrolled.delete(target);
}, true);
