// Two plots over graph order, on canvases so that 20,000 points cost nothing to keep.
const MARGIN = { left: 42, right: 8, top: 8, bottom: 22 };
const FP16_LARGEST = 65504;
const FP16_SMALLEST_NORMAL = 2 ** -14;
// Beyond this the error is fp32's own, and would only flatten the rest of the plot.
const NEAR_EXACT_DB = 110;

const palette = getComputedStyle(document.documentElement);
const color = (name) => palette.getPropertyValue(`--${name}`);
const seen = nodes.filter((node) => node.low !== null);
const peak = (node) => Math.max(Math.abs(node.low), Math.abs(node.high));
const extent = (values) => [
  values.reduce((a, b) => Math.min(a, b), Infinity),
  values.reduce((a, b) => Math.max(a, b), -Infinity),
];

function ticks(low, high, steps) {
  const step = steps.find((size) => (high - low) / size <= 6) ?? steps.at(-1);
  const first = Math.floor(low / step);
  const count = Math.max(Math.ceil(high / step) - first, 1);
  return Array.from({ length: count + 1 }, (_, at) => (first + at) * step);
}

class Plot {
  constructor(canvas, levels, label) {
    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    this.right = width - MARGIN.right;
    this.bottom = height - MARGIN.bottom;
    [this.low, this.high] = extent(levels);
    this.points = [];
    for (const level of levels) {
      this.stroke([[MARGIN.left, this.y(level)], [this.right, this.y(level)]], "rule");
      this.text(label(level), MARGIN.left - 6, this.y(level) + 4, "muted", "right");
    }
    this.text("first node", MARGIN.left, height - 4, "muted", "left");
    this.text(`node ${whole(nodes.length)}`, this.right, height - 4, "muted", "right");
    canvas.onmousemove = (event) => this.hover(event);
    canvas.onmouseleave = () => (byId("tooltip").hidden = true);
    canvas.onclick = (event) => this.open(event);
  }

  x(node) {
    return MARGIN.left + ((node.index + 0.5) / nodes.length) * (this.right - MARGIN.left);
  }

  y(value) {
    const share = Math.min(Math.max((value - this.low) / (this.high - this.low), 0), 1);
    return this.bottom - share * (this.bottom - MARGIN.top);
  }

  text(words, x, y, tint, align) {
    Object.assign(this.pen, { textAlign: align, strokeStyle: color("card"), lineWidth: 3 });
    this.pen.fillStyle = color(tint);
    this.pen.setLineDash([]);
    this.pen.strokeText(words, x, y);
    this.pen.fillText(words, x, y);
  }

  stroke(points, tint, dashes = [], lineWidth = 1) {
    Object.assign(this.pen, { strokeStyle: color(tint), lineWidth, lineJoin: "round" });
    this.pen.setLineDash(dashes);
    this.pen.beginPath();
    for (const [x, y] of points) this.pen.lineTo(x, y);
    this.pen.stroke();
  }

  dots(members, value, tint) {
    const radius = seen.length > 2000 && tint !== "bad" ? 1.2 : 2.4;
    Object.assign(this.pen, { fillStyle: color(tint), globalAlpha: 0.8 });
    for (const node of members) {
      const [x, y] = [this.x(node), this.y(value(node))];
      this.points.push({ node, x, y });
      this.pen.beginPath();
      this.pen.arc(x, y, radius, 0, 2 * Math.PI);
      this.pen.fill();
    }
    this.pen.globalAlpha = 1;
  }

  limit(value, words) {
    const y = this.y(value);
    this.stroke([[MARGIN.left, y], [this.right, y]], "bad", [5, 4]);
    this.text(words, this.right, y < 24 ? y + 13 : y - 5, "bad", "right");
  }

  markFirstOverflow() {
    const node = nodes.find(({ name }) => name === data.firstOverflow);
    if (!node) return;
    const x = this.x(node);
    const isLeft = x < this.right / 2;
    this.stroke([[x, MARGIN.top], [x, this.bottom]], "bad");
    this.text("first overflow", isLeft ? x + 5 : x - 5, 20, "bad", isLeft ? "left" : "right");
  }

  nearest({ offsetX, offsetY }) {
    let best = { distance: 24 };
    for (const { node, x, y } of this.points) {
      const distance = Math.hypot(x - offsetX, y - offsetY);
      if (distance < best.distance) best = { node, distance };
    }
    return best.node;
  }

  hover(event) {
    const [node, tooltip] = [this.nearest(event), byId("tooltip")];
    tooltip.hidden = !node;
    if (!node) return;
    const shown = (value) => (value === null ? "-" : decibels(value));
    tooltip.textContent = [
      node.name,
      `${node.op_type}, ${node.precision}, from ${short(node.low)} to ${short(node.high)}`,
      `dB by itself ${shown(node.own_sqnr_db)}, accumulated ${shown(node.accumulated_sqnr_db)}`,
    ].join("\n");
    tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - 380))}px`;
    tooltip.style.top = `${event.clientY + 14}px`;
  }

  open(event) {
    const node = this.nearest(event);
    if (!node) return;
    reveal(node);
    byId("nodes").scrollIntoView({ behavior: "smooth" });
  }
}

function drawErrors() {
  const inexact = (field) => seen.filter((x) => x[field] !== null && x[field] < NEAR_EXACT_DB);
  const [own, accumulated] = [inexact("own_sqnr_db"), inexact("accumulated_sqnr_db")];
  const values = [
    ...own.map((node) => node.own_sqnr_db),
    ...accumulated.map((node) => node.accumulated_sqnr_db),
    ...(data.budget === null ? [] : [data.budget]),
  ];
  const [low, high] = values.length ? extent(values) : [2, NEAR_EXACT_DB];
  const levels = ticks(Math.max(low, -38) - 2, high + 1, [5, 10, 20, 40]);
  const plot = new Plot(byId("error-plot"), levels, String);
  const line = accumulated.map((node) => ({
    node,
    x: plot.x(node),
    y: plot.y(node.accumulated_sqnr_db),
  }));
  plot.stroke(line.map(({ x, y }) => [x, y]), "text", [], 1.25);
  plot.points = line;
  plot.dots(own, (node) => node.own_sqnr_db, "own");
  const broken = seen.filter((node) => node.overflows && node.accumulated_sqnr_db === null);
  plot.dots(broken, () => -Infinity, "bad");
  if (data.budget !== null) plot.limit(data.budget, `budget at the outputs, ${data.budget} dB`);
  plot.markFirstOverflow();
}

function drawRanges() {
  const sized = seen.filter((node) => peak(node) > 0);
  const power = (node) => Math.log10(peak(node));
  const limitPower = (node) => Math.log10(peak(node) * node.headroom);
  const isQuantized = (node) => data.quantized.includes(node.precision);
  const quantized = sized.filter((node) => isQuantized(node) && node.headroom);
  const has = (precision) => nodes.some((node) => node.precision === precision);
  const limits = has("fp16") ? [FP16_LARGEST, FP16_SMALLEST_NORMAL].map(Math.log10) : [];
  const [low, high] = extent([0, ...limits, ...sized.map(power), ...quantized.map(limitPower)]);
  const levels = ticks(low, high, [1, 2, 3, 5, 10, 20]);
  const plot = new Plot(byId("range-plot"), levels, (level) => (level ? `1e${level}` : "1"));
  for (const node of quantized) {
    const [x, y] = [plot.x(node), plot.y(limitPower(node))];
    plot.stroke([[x - 4, y], [x + 4, y]], "text");
  }
  for (const precision of ["other", "fp32", "fp16", "bf16", ...data.quantized]) {
    plot.dots(sized.filter((node) => node.precision === precision), power, precision);
  }
  plot.dots(sized.filter((node) => node.overflows && !isQuantized(node)), power, "bad");
  if (has("fp16")) {
    plot.limit(limits[0], "fp16's largest, 65504");
    plot.limit(limits[1], "fp16 loses digits below 6.1e-5");
  }
  const notes = [
    has("bf16") && "bf16 reaches 3.4e38, as fp32 does",
    quantized.length && "– the end of a node's quantized range",
  ];
  plot.text(notes.filter(Boolean).join("; "), plot.right, 22, "muted", "right");
  plot.markFirstOverflow();
}

if (byId("error-plot")) {
  const draw = () => {
    drawErrors();
    drawRanges();
  };
  draw();
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}
