// The timeline, the roofline plot and memory over time.

const MARGIN = { left: 62, right: 14, top: 10, bottom: 36 };
const CHART_HEIGHT = 270, LANE_HEIGHT = 26, CHARACTER_WIDTH = 6.6, LEAST_DRAG = 5;
const GRADES = { near: "70% of its roof or more", middling: "35% to 70%", far: "under 35%" };

function grade(timed) {
  const share = timed?.roofline_share ?? null;
  return share === null ? "other" : share >= 0.7 ? "near" : share >= 0.35 ? "middling" : "far";
}

const legend = (entries) =>
  element("div", { class: "legend" },
    Object.entries(entries).map(([kind, text]) => element("span", { class: kind }, text)));

function linearAxis(low, high, from, to, label, unit = 1) {
  const rough = (high - low) / unit / 6, power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const ticks = [];
  for (let count = Math.ceil(low / step); count * step <= high; count++) ticks.push(count * step);
  return { ticks, label, at: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

function logarithmicAxis(values, from, to) {
  const low = Math.floor(Math.log10(Math.min(...values)));
  const high = Math.max(low + 1, Math.log10(Math.max(...values)) + 0.2);
  const ticks = [];
  for (let power = low; power <= high; power++) ticks.push(10 ** power);
  const at = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  return { ticks, label: figure, at, low: 10 ** low, high: 10 ** high };
}

function frame(width, height, x, y, caption) {
  const bottom = height - MARGIN.bottom, parts = [];
  for (const tick of x.ticks) {
    const at = x.at(tick);
    parts.push(shape("line", { class: "grid", x1: at, x2: at, y1: MARGIN.top, y2: bottom }));
    parts.push(shape("text", { x: at, y: bottom + 14, "text-anchor": "middle" }, x.label(tick)));
  }
  for (const tick of y?.ticks ?? []) {
    const at = y.at(tick);
    parts.push(shape("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: at, y2: at }));
    parts.push(shape("text", { x: MARGIN.left - 6, y: at + 4, "text-anchor": "end" }, y.label(tick)));
  }
  parts.push(shape("text", { x: width / 2, y: height - 5, "text-anchor": "middle" }, caption));
  return shape("svg", { width, height }, parts);
}

function dispatchMark(tag, attributes, timed, choose) {
  const facts = [timed.name, timed.module, timed.source, duration(timed.seconds),
    `${percent(timed.roofline_share)} of its roof`];
  const common = { class: `dispatch ${grade(timed)}`, "data-dispatch": timed.number };
  return shape(tag, { ...attributes, ...common, onclick: () => choose(timed.number) },
    shape("title", {}, facts.filter(Boolean).join("\n")));
}

// Each device has a lane, and more where its launches overlap.
function assignLanes(events) {
  const lanes = [];
  for (const event of events) {
    let lane = lanes.find((each) => each.device === event.device && each.end <= event.start + 1e-9);
    if (!lane) lanes.push((lane = { device: event.device, events: [] }));
    lane.end = event.start + event.seconds;
    lane.events.push(event);
  }
  return lanes.sort((a, b) => a.device.localeCompare(b.device));
}

function drawTimeline(profile, choose, span = [0, profile.events.at(-1).seconds]) {
  const isShown = (event) => event.seconds !== null && !["END", "BARRIER"].includes(event.command);
  const lanes = assignLanes(profile.events.filter(isShown));
  const holder = byId("timeline"), width = holder.clientWidth, right = width - MARGIN.right;
  const height = MARGIN.top + lanes.length * LANE_HEIGHT + MARGIN.bottom - 14;
  const x = linearAxis(...span, MARGIN.left, right, (seconds) => `${+(seconds * 1e3).toPrecision(6)} ms`);
  const chart = frame(width, height + 14, x, null, "");
  const timings = new Map(profile.dispatches.map((each) => [each.number, each]));
  lanes.forEach((lane, number) => {
    const y = MARGIN.top + number * LANE_HEIGHT;
    chart.append(shape("text", { x: MARGIN.left - 6, y: y + 16, "text-anchor": "end" }, lane.device));
    for (const event of lane.events) {
      const from = Math.max(MARGIN.left, x.at(event.start));
      const to = Math.min(right, x.at(event.start + event.seconds));
      if (to < from) continue;
      const box = { x: from, y, width: Math.max(0.5, to - from - 0.5), height: LANE_HEIGHT - 3 };
      const timed = timings.get(event.dispatch);
      const title = shape("title", {}, `${event.command} ${event.name}\n${duration(event.seconds)}`);
      chart.append(timed ? dispatchMark("rect", box, timed, choose) : shape("rect", { ...box, class: "other" }, title));
      const room = Math.floor((to - from - 6) / CHARACTER_WIDTH);
      const whole = event.name.replace(/.*?_dispatch_\d+_/, "");
      const label = whole.length <= room ? whole : whole.replace(/_[\dD].*/, "");
      if (timed && label.length <= room) chart.append(shape("text", { class: "inside", x: from + 4, y: y + 16 }, label));
    }
  });
  const timeAt = (pixel) => span[0] + ((pixel - MARGIN.left) / (right - MARGIN.left)) * (span[1] - span[0]);
  onDrag(chart, height - 22, (from, to) => drawTimeline(profile, choose, [timeAt(from), timeAt(to)]));
  chart.addEventListener("dblclick", () => drawTimeline(profile, choose));
  holder.replaceChildren(chart, legend({ ...GRADES, other: "transfers" }));
}

function onDrag(chart, height, finish) {
  const brush = shape("rect", { class: "brush", y: 0, height, width: 0, "pointer-events": "none" });
  const range = (start, event) => [start, event.clientX - chart.getBoundingClientRect().left].sort((a, b) => a - b);
  let start = null;
  chart.append(brush);
  chart.addEventListener("pointerdown", (event) => { start = range(-Infinity, event)[1]; });
  chart.addEventListener("pointermove", (event) => {
    if (start === null) return;
    const [from, to] = range(start, event);
    fill(brush, { x: from, width: to - from }, []);
  });
  for (const kind of ["pointerup", "pointerleave"]) {
    chart.addEventListener(kind, (event) => {
      const [from, to] = start === null ? [0, 0] : range(start, event);
      start = null;
      brush.setAttribute("width", 0);
      if (to - from >= LEAST_DRAG) finish(from, to);
    });
  }
}

function drawRooflines(profile, choose) {
  const holder = byId("roofline"), width = holder.clientWidth;
  const charts = Object.entries(profile.rooflines).map(([device, roof]) => {
    const dots = profile.dispatches.filter((each) => each.device === device && each.operations && each.bytes && each.seconds);
    const intensity = (each) => each.operations / each.bytes, rate = (each) => each.operations / each.seconds / 1e9;
    const peak = roof.flops / 1e9, widest = Math.max(1, ...dots.map((each) => each.products_per_lane));
    const levels = [...new Set([roof.bandwidths.at(-1), roof.bandwidths[0]])];
    const ridges = levels.map(([, speed]) => (widest * roof.flops) / speed);
    const x = logarithmicAxis([...dots.map(intensity), ...ridges, ridges.at(-1) / 4, ridges[0] * 8], MARGIN.left, width - MARGIN.right);
    const y = logarithmicAxis([...dots.map(rate), peak / 10, peak * widest * 1.3], CHART_HEIGHT - MARGIN.bottom, MARGIN.top);
    const chart = frame(width, CHART_HEIGHT, x, y, `GFLOP/s of the ${device} (up) against operations per byte`);
    levels.forEach(([size, speed], at) => {
      const slope = speed / 1e9, first = Math.max(x.low, y.low / slope);
      const corners = [[first, first * slope], [ridges[at], peak * widest], [x.high, peak * widest]];
      const points = corners.map(([a, b]) => `${x.at(a)},${y.at(b)}`).join(" ");
      chart.append(shape("polyline", { class: at ? "roof cached" : "roof", points }));
      const text = `${at ? "dashed" : "solid"}: ${figure(slope)} GB/s from ${bytes(size)}`;
      chart.append(shape("text", { x: width - MARGIN.right - 4, y: CHART_HEIGHT - MARGIN.bottom - 22 + 14 * at, "text-anchor": "end" }, text));
    });
    const title = `${figure(peak)} GFLOP/s in f32` + (widest > 1 ? `, and ${widest} times that in narrow types` : "");
    chart.append(shape("text", { x: width - MARGIN.right - 4, y: y.at(peak * widest) - 8, "text-anchor": "end" }, title));
    for (const dot of [...dots].sort((a, b) => b.seconds - a.seconds)) {
      const circle = { cx: x.at(intensity(dot)), cy: y.at(rate(dot)), r: 2.5 + 14 * Math.sqrt(dot.share) };
      chart.append(dispatchMark("circle", circle, dot, choose));
    }
    return chart;
  });
  holder.replaceChildren(...charts, legend(GRADES));
}

function drawMemory(profile) {
  const holder = byId("memory"), width = holder.clientWidth, length = profile.events.at(-1).seconds;
  const most = Math.max(1, ...[...profile.allocated, ...profile.live].map(([, size]) => size));
  const unit = 1024 ** Math.floor(Math.log2(most) / 10);
  const x = linearAxis(0, length, MARGIN.left, width - MARGIN.right, duration);
  const y = linearAxis(0, most * 1.1, CHART_HEIGHT - MARGIN.bottom, MARGIN.top, bytes, unit);
  const chart = frame(width, CHART_HEIGHT, x, y, "time in the call");
  for (const kind of ["allocated", "live"]) {
    const steps = profile[kind].map(([at, size]) => `H${x.at(at)}V${y.at(size)}`).join("");
    chart.append(shape("path", { class: kind, d: `M${x.at(0)},${y.at(0)}${steps}H${x.at(length)}V${y.at(0)}Z` }));
  }
  holder.replaceChildren(chart, legend({ allocated: "allocated", live: "intermediate tensors still to be read" }));
}
