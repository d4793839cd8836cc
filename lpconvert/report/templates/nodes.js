// The node table. Only the rows in view exist, and names reach the page only as textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const nodes = data.nodes.map((values, index) => {
  const node = { index };
  data.fields.forEach((field, at) => (node[field] = values[at]));
  node.words = `${node.name} ${node.op_type} ${node.reason} ${node.kernel ?? ""}`.toLowerCase();
  return node;
});

function short(value) {
  const size = Math.abs(value);
  if (size !== 0 && (size >= 1e5 || size < 1e-3)) return value.toExponential(1).replace("e+", "e");
  return String(Number(value.toPrecision(size >= 1e3 ? 5 : 3)));
}
const whole = (value) => value.toLocaleString("en");
const decibels = (value) => (value >= 150 ? "exact" : value.toFixed(1));

const ROW_HEIGHT = 28;
const ROWS_DRAWN = 28;
const COLUMNS = [
  { field: "index", title: "#", format: (index) => String(index + 1) },
  { field: "name", title: "Name" },
  { field: "op_type", title: "Op" },
  { field: "precision", title: "Precision" },
  { field: "reason", title: "Reason" },
  { field: "low", title: "Low", format: short },
  { field: "high", title: "High", format: short, largestFirst: true },
  { field: "headroom", title: "Headroom", format: (ratio) => `${short(ratio)}×` },
  { field: "overflows", title: "Overflows", format: whole, largestFirst: true },
  { field: "underflows", title: "Underflows", format: whole, largestFirst: true },
  { field: "own_sqnr_db", title: "Own dB", format: decibels },
  { field: "accumulated_sqnr_db", title: "Accum. dB", format: decibels },
];
const view = { rows: nodes, column: COLUMNS[0], direction: 1, selected: null };

function element(tag, text = "", role = null) {
  const made = document.createElement(tag);
  made.textContent = text;
  if (role) made.setAttribute("role", role);
  return made;
}

function cell(node, { field, format }) {
  const value = node[field];
  const made = element("span", value === null ? "" : format ? format(value) : value, "cell");
  if (format) made.className = "number";
  else made.title = value;
  if (field === "precision") made.dataset.color = value;
  if (field === "overflows" && value) made.dataset.color = "bad";
  return made;
}

function drawRows() {
  const first = Math.max(0, Math.floor(byId("viewport").scrollTop / ROW_HEIGHT) - 4);
  const rows = view.rows.slice(first, first + ROWS_DRAWN).map((node, offset) => {
    const row = element("div", "", "row");
    row.className = node === view.selected ? "row selected" : "row";
    row.style.top = `${(first + offset) * ROW_HEIGHT}px`;
    row.setAttribute("aria-rowindex", first + offset + 2);
    row.append(...COLUMNS.map((column) => cell(node, column)));
    row.addEventListener("click", () => select(node));
    return row;
  });
  byId("rows").replaceChildren(...rows);
}

function refresh() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const precision = byId("precision").value;
  const { field } = view.column;
  view.rows = nodes.filter(
    (node) =>
      (!precision || node.precision === precision) && words.every((x) => node.words.includes(x)),
  );
  // Nodes without a value go last in either direction.
  view.rows.sort(({ [field]: a }, { [field]: b }) =>
    a === null || b === null ? (a === null) - (b === null) : view.direction * ((a > b) - (a < b)),
  );
  COLUMNS.forEach((column, at) => {
    const order = view.direction > 0 ? "ascending" : "descending";
    byId("head").children[at].setAttribute("aria-sort", column === view.column ? order : "none");
  });
  byId("count").textContent = `${whole(view.rows.length)} of ${whole(nodes.length)}`;
  byId("rows").style.height = `${view.rows.length * ROW_HEIGHT}px`;
  byId("viewport").setAttribute("aria-rowcount", view.rows.length + 1);
  byId("viewport").scrollTop = 0;
  drawRows();
}

function select(node) {
  view.selected = node;
  const facts = {
    Node: `${node.name} (${node.op_type}, ${node.precision})`,
    Why: node.detail,
    "Original name": node.original_node,
    "Weights stored in": node.storage,
    Kernel: node.kernel,
    Scales: node.scales && JSON.stringify(node.scales),
  };
  const known = Object.entries(facts).filter(([, text]) => text);
  byId("selection").replaceChildren(
    ...known.flatMap(([label, text]) => [element("dt", label), element("dd", text)]),
  );
  drawRows();
}

function reveal(node) {
  if (!view.rows.includes(node)) {
    byId("filter").value = byId("precision").value = "";
    refresh();
  }
  const viewport = byId("viewport");
  const top = view.rows.indexOf(node) * ROW_HEIGHT;
  const lowest = top + 3 * ROW_HEIGHT - viewport.clientHeight;
  viewport.scrollTop = Math.min(top, Math.max(viewport.scrollTop, lowest));
  select(node);
}

for (const column of COLUMNS) {
  const header = element("span", "", "columnheader");
  if (column.format) header.className = "number";
  header.appendChild(element("button", column.title)).addEventListener("click", () => {
    view.direction = column === view.column ? -view.direction : column.largestFirst ? -1 : 1;
    view.column = column;
    refresh();
  });
  byId("head").append(header);
}
for (const precision of new Set(nodes.map((node) => node.precision).sort())) {
  byId("precision").append(element("option", precision));
}
byId("filter").addEventListener("input", refresh);
byId("precision").addEventListener("change", refresh);
byId("viewport").addEventListener("scroll", drawRows);
byId("viewport").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const next = step && view.rows[view.rows.indexOf(view.selected) + step];
  if (next) {
    event.preventDefault();
    reveal(next);
  }
});
refresh();
