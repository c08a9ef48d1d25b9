// Builds the page's elements. Strings become text nodes, never markup.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  return setChildren(node, children.flat());
}

// Append one by one, since a kernel can have more lines than a call may have arguments.
function setChildren(node, children) {
  node.replaceChildren();
  for (const child of children) node.append(child);
  return node;
}

const element = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A column whose title starts with ">" holds numbers.
function table(titles, rows) {
  const row = (tag, cells) =>
    element("tr", {}, cells.map((cell, at) =>
      element(tag, { class: titles[at].startsWith(">") ? "number" : "" }, cell)));
  const head = row("th", titles.map((title) => title.replace(/^>/, "")));
  return element("table", {}, head, rows.map((cells) => row("td", cells)));
}

const figure = (number) => (number >= 100 ? number.toFixed(0) : String(+number.toPrecision(3)));
const percent = (share) => (share === null ? "-" : `${(share * 100).toFixed(share < 0.1 ? 1 : 0)}%`);

function scaled(amount, units, step) {
  const power = units.findLastIndex((_, at) => at === 0 || amount >= step ** at);
  return `${figure(amount / step ** power)} ${units[power]}`;
}

const duration = (seconds) => scaled(seconds * 1e6, ["µs", "ms", "s"], 1000);
const bytes = (count) => (count === null ? "unknown" : scaled(count, ["B", "KiB", "MiB", "GiB"], 1024));
const fileName = (path) => path.split("/").pop();
