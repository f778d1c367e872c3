// Paints a stretch of a recording: requests above, flowing down into batches on instance lanes.

import {
  batchHeight,
  batchesBetween,
  criticalPath,
  firstAtLeast,
  formatSpan,
} from "./timeline_data.js";

/** Each part of a request's life and its series colour, as in the Batching charts. */
export const PHASES = [
  ["decode", 3],
  ["queue", 2],
  ["compute", 4],
  ["reply", 1],
];

const GUTTER = 88;
const AXIS = 22;
const FALL = 26; // between the requests and the first lane
const TALLEST_ROW = 16;
const MOST_BARS = 2000; // beyond that, or under NARROWEST_BATCH pixels each, paint totals instead
const NARROWEST_BATCH = 6;
const STEP_LANE = 42;
const TALLEST_PLACE = 16;
const GRIDS = 170; // for the places of all instances
const BIN = 3; // pixels to a total

/** Where things go on a canvas. `view` is `{from, span}`. */
export function timelineLayout(data, view, width, requestsHeight) {
  const lanes = data.ensemble ? 0 : Math.max(1, data.instances.length);
  const laneHeight = lanes <= 4 ? 42 : Math.max(6, Math.floor(168 / lanes));
  const floor = AXIS + requestsHeight;
  const scale = (width - GUTTER) / view.span;
  // A model that streams has a grid of places above each lane.
  const places = data.places?.drawn ?? 0;
  const placeHeight = places && Math.min(TALLEST_PLACE, GRIDS / lanes / places);
  const grid = places && places * placeHeight + 4;
  const gridTop = (lane) => floor + FALL + lane * (grid + laneHeight);
  return {
    ...{ gridTop, placeHeight },
    ...{ width, floor, laneHeight, scale, left: GUTTER, top: AXIS + 18 },
    height: gridTop(lanes) + data.steps.length * STEP_LANE,
    stepTop: (step) => gridTop(lanes) + step.lane * STEP_LANE,
    instances: data.instances.slice(0, lanes), // an ensemble has only its steps' lanes
    blockHeight: laneHeight >= 42 ? 22 : laneHeight - 2,
    laneTop: (lane) => gridTop(lane) + grid,
    x: (time) => GUTTER + (time - view.from) * scale,
    timeAt: (x) => view.from + (x - GUTTER) / scale,
  };
}

/** Paints, and gives what `batchAt` needs. `focus` is from `explainBatch`, or null. */
export function paintTimeline(context, data, view, layout, ink, focus) {
  const visible = batchesBetween(data, view.from, view.from + view.span);
  const { members, row } = data.batches;
  const bars = visible.reduce((sum, batch) => sum + members[batch].length, 0);
  const room = layout.width - layout.left;
  const detailed = bars <= MOST_BARS && visible.length * NARROWEST_BATCH <= room;
  const rows = visible.reduce((most, b) => Math.max(most, row[b] + batchHeight(data, b)), 1);
  const rowHeight = Math.min(TALLEST_ROW, (layout.floor - layout.top) / rows);
  const scene = { context, data, view, ink, focus, visible, detailed, rowHeight, ...layout };

  context.textBaseline = "middle";
  paintFrame(scene);
  context.save();
  context.beginPath();
  context.rect(layout.left, 0, layout.width, layout.height);
  context.clip();
  const peak = detailed ? null : paintTotals(scene);
  if (detailed) paintBatches(scene);
  paintChanges(scene);
  if (focus && !data.ensemble) paintFocus(scene);
  context.restore();

  const middle = (layout.top + layout.floor) / 2;
  write(scene, "Requests", 0, middle - 8, ink.text, { weight: 600 });
  write(scene, detailed ? "one bar each" : "in the server", 0, middle + 7, ink.muted);
  if (peak) write(scene, peak, layout.left - 6, layout.top, ink.muted, { align: "right" });
  if (!visible.length) {
    const center = (layout.left + layout.width) / 2;
    write(scene, "No requests at this time", center, middle, ink.muted, { align: "center" });
  }
  return scene;
}

/** The batch under a point: by its requests' bars, or the nearest on a lane. */
export function batchAt(scene, x, y) {
  const { data, visible, floor, rowHeight, scale } = scene;
  const { batches } = data;
  const time = scene.timeAt(x);
  const onLane = y > scene.laneTop(0) - 2;
  const lane = Math.floor((y - scene.laneTop(0) + 2) / scene.laneHeight);
  const row = (floor - y) / rowHeight;
  let [best, nearest] = [null, 14];
  for (const batch of visible) {
    if (onLane && batches.instance[batch] !== lane) continue;
    const above = row - batches.row[batch];
    const onBars = scene.detailed && above >= 0 && above < batchHeight(data, batch);
    const from = (onBars ? batches.from : batches.started)[batch];
    const to = (onBars ? batches.to : batches.ended)[batch];
    const distance = Math.max(from - time, time - to, 0) * scale + (onBars || onLane ? 0 : 6);
    if (distance < nearest) [best, nearest] = [batch, distance];
  }
  return best;
}

export function write({ context, ink }, text, x, y, color, options = {}) {
  const { align = "left", weight = 400, within = Infinity, halo = false } = options;
  context.font = `${weight} 11px ${ink.font}`;
  if (context.measureText(text).width > within) return false;
  context.textAlign = align;
  if (halo) {
    Object.assign(context, { strokeStyle: ink.surface, lineWidth: 4, lineJoin: "round" });
    context.strokeText(text, x, y);
  }
  context.fillStyle = color;
  context.fillText(text, x, y);
  return true;
}

function rule(context, color, [x0, y0], [x1, y1], dashes = []) {
  Object.assign(context, { strokeStyle: color, lineWidth: 1 });
  context.setLineDash(dashes);
  context.beginPath();
  context.moveTo(Math.round(x0) + 0.5, Math.round(y0) + 0.5);
  context.lineTo(Math.round(x1) + 0.5, Math.round(y1) + 0.5);
  context.stroke();
  context.setLineDash([]);
}

export function paintFrame(scene) {
  const { context, data, view, ink, left, width, height, blockHeight } = scene;
  const rough = 110 / scene.scale;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((each) => each * decade >= rough * 0.8);
  const [unit, size] = view.span >= 2e6 ? ["s", 1e6] : ["ms", 1000];
  const decimals = Math.max(0, -Math.floor(Math.log10(step / size) + 1e-9));
  const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  for (let tick = Math.ceil((view.from - data.start) / step); ; tick++) {
    const x = scene.x(data.start + tick * step);
    if (x >= width) break;
    rule(context, ink.grid, [x, 4], [x, height]);
    const label = `${((tick * step) / size + 0).toLocaleString("en-US", digits)} ${unit}`;
    write(scene, label, x + 5, 10, ink.muted, { within: width - x - 5 });
  }
  scene.instances.forEach((name, lane) => {
    const top = scene.laneTop(lane);
    Object.assign(context, { fillStyle: ink.muted, globalAlpha: 0.1 });
    context.fillRect(left, top, width - left, blockHeight);
    context.globalAlpha = 1;
    if (blockHeight < 10) return;
    writeLaneName(scene, name, top + blockHeight / 2);
    if (scene.laneHeight < 42 || name.startsWith("instance ")) return;
    write(scene, "instance", 0, top + 26, ink.muted);
  });
}

/** Instances, and the steps of a nested ensemble, differ in how their names end. */
export function writeLaneName(scene, name, y) {
  const options = { weight: 600, within: scene.left - 8 };
  for (let cut = 0; cut < name.length; cut++) {
    if (write(scene, cut ? `…${name.slice(cut)}` : name, 0, y, scene.ink.text, options)) break;
  }
}

function paintBatches(scene) {
  const { context, data, focus, visible } = scene;
  const strength = (batch) => (focus && focus.batch !== batch ? 0.5 : 1);
  const { started, ended } = data.batches;
  scene.roomy = visible.every((batch) => (ended[batch] - started[batch]) * scene.scale > 76);
  if (!data.ensemble) for (const batch of visible) paintFlow(scene, batch, strength(batch));
  const nextOnLane = new Map();
  for (const batch of visible.toReversed()) {
    context.globalAlpha = strength(batch);
    paintBars(scene, batch);
    if (data.ensemble) continue;
    const lane = data.batches.instance[batch];
    paintBlock(scene, batch, nextOnLane.get(lane) ?? scene.width);
    nextOnLane.set(lane, scene.x(data.batches.started[batch]));
  }
  context.globalAlpha = 1;
}

/** The horizontal extent of a batch's run: at least a pixel, and short of its neighbour. */
export function runExtent({ data, x, left, width }, batch) {
  const from = Math.max(x(data.batches.started[batch]), left - 20);
  const length = Math.min(x(data.batches.ended[batch]), width + 20) - from;
  return [from, length < 0 ? 0 : Math.max(1.5, length - (length > 6 ? 1 : 0))];
}

function paintFlow(scene, batch, strength) {
  const { context, data, ink, floor, rowHeight } = scene;
  const [from, length] = runExtent(scene, batch);
  const top = floor - data.batches.row[batch] * rowHeight - rowHeight / 2;
  const bottom = scene.laneTop(data.batches.instance[batch]) + 3;
  Object.assign(context, { fillStyle: ink.compute, globalAlpha: 0.17 * strength });
  context.fillRect(from, top, length, bottom - top);
  if (length < 12) return;
  const [middle, y] = [from + length / 2, floor + FALL / 2 + 3];
  Object.assign(context, { strokeStyle: ink.compute, lineWidth: 1.5, globalAlpha: strength });
  context.beginPath();
  context.moveTo(middle - 3.5, y - 4);
  context.lineTo(middle, y);
  context.lineTo(middle + 3.5, y - 4);
  context.stroke();
}

function paintBars(scene, batch) {
  const { context, data, ink, floor, rowHeight, x } = scene;
  const { requests, batches } = data;
  const thickness = rowHeight >= 3 ? rowHeight - Math.min(2, rowHeight / 4) : rowHeight;
  const height = batchHeight(data, batch);
  const [started, length] = runExtent(scene, batch);
  const ended = x(batches.ended[batch]);
  batches.members[batch].forEach((request, place) => {
    const y = floor - (batches.row[batch] + height - (place % height)) * rowHeight;
    const [received, queued] = [x(requests.received[request]), x(requests.queued[request])];
    const part = (color, from, width) => {
      context.fillStyle = color;
      context.fillRect(from, y, width, thickness);
    };
    part(ink.queue, queued, x(batches.started[batch]) - queued);
    part(ink.decode, received, Math.max(1, queued - received));
    part(ink.reply, ended, x(requests.replied[request]) - ended);
    part(ink.compute, started, length);
    for (const call of criticalPath(data, batch)) {
      const [from, width] = [x(call.queued), x(call.started) - x(call.queued)];
      context.clearRect(from, y, width, thickness); // or a faded bar would mix the two colours
      part(ink.queue, from, width);
      if (thickness < 11 || call.step.caller) continue;
      const label = { align: "center", within: x(call.ended) - x(call.started) - 4 };
      const middle = x((call.started + call.ended) / 2);
      const color = context.globalAlpha < 1 ? ink.text : ink.onSeries;
      write(scene, call.step.name, middle, y + thickness / 2 + 0.5, color, label);
    }
    if (data.streams) paintResponses(scene, requests.stream[request], y, thickness);
  });
}

/** Cuts a request's bar at each response before `until`, where there is room to tell them apart. */
export function paintResponses(scene, request, y, height, until = Infinity) {
  const { context, x, left, width } = scene;
  const { request: owners, at } = scene.data.responses;
  const own = at.subarray(firstAtLeast(owners, request), firstAtLeast(owners, request + 1));
  if (own.length > 1 && x(own.at(-1)) - x(own[0]) < 3 * (own.length - 1)) return;
  const last = Math.min(until, scene.timeAt(width));
  for (let each = firstAtLeast(own, scene.timeAt(left)); own[each] <= last; each++) {
    context.clearRect(Math.round(x(own[each])) - 1, y, 1, height);
  }
}

export function paintBlock(scene, batch, nextX) {
  const { context, data, ink, blockHeight } = scene;
  const [from, length] = runExtent(scene, batch);
  const top = scene.laneTop(data.batches.instance[batch]);
  context.fillStyle = ink.compute;
  context.beginPath();
  context.roundRect(from, top, length, blockHeight, Math.min(4, length / 3));
  context.fill();
  if (blockHeight < 10 || from + length <= scene.left) return;
  // Words stay readable where the shapes behind them are faded.
  const faded = context.globalAlpha < 1;
  context.globalAlpha = 1;
  const [start, end] = [Math.max(from, scene.left), Math.min(from + length, scene.width)];
  const rows = String(data.batches.rows[batch]);
  const y = top + blockHeight / 2 + 0.5;
  const inside = { align: "center", weight: 600, within: end - start - 4 };
  const color = faded ? ink.text : ink.onSeries;
  const written = (scene.roomy ? [`batch of ${rows}`, rows] : [rows]).some((text) =>
    write(scene, text, (start + end) / 2, y, color, inside),
  );
  if (!written) write(scene, rows, end + 3, y, ink.text, { weight: 600, within: nextX - end - 6 });
  if (scene.laneHeight < 42) return;
  const [, label] = data.reasons[data.batches.reason[batch]];
  const below = { within: Math.min(nextX, scene.width) - start - 6 };
  const tone = scene.focus?.batch === batch ? ink.text : ink.muted;
  const labels = [label, ...(SHORT_LABELS[label] ?? [])];
  labels.some((text) => write(scene, text, start, top + blockHeight + 10, tone, below));
}

const SHORT_LABELS = {
  "preferred size": ["preferred", "pref."],
  "delay ran out": ["delay"],
  "shapes differed": ["shapes"],
  "instance came free": ["came free", "free"],
};

/** Per bin of pixels, how much of something lasted through it. Each interval costs the same. */
export function pixelTotals({ x, left, width }) {
  const columns = Math.ceil((width - left) / BIN);
  const steps = new Float64Array(columns + 2);
  const edge = (time, sign) => {
    const at = Math.min(Math.max((x(time) - left) / BIN, 0), columns);
    const column = Math.floor(at);
    steps[column] += sign * (column + 1 - at);
    steps[column + 1] += sign * (at - column);
  };
  return {
    add(from, to, amount = 1) {
      edge(from, amount);
      edge(to, -amount);
    },
    totals(sum = 0) {
      return steps.slice(0, columns).map((step) => (sum += step));
    },
  };
}

/** Zoomed out: requests in each phase, stacked, and how busy each instance was. */
function paintTotals(scene) {
  const { data, ink, floor, top } = scene;
  const { requests, batches } = data;
  const phases = Object.fromEntries(PHASES.map(([name]) => [name, pixelTotals(scene)]));
  const lanes = data.instances.map(() => pixelTotals(scene));
  for (const batch of scene.visible) {
    const [started, ended] = [batches.started[batch], batches.ended[batch]];
    lanes[batches.instance[batch]].add(started, ended);
    const size = batches.members[batch].length;
    phases.compute.add(started, ended, size);
    for (const call of criticalPath(data, batch)) {
      phases.queue.add(call.queued, call.started, size);
      phases.compute.add(call.queued, call.started, -size);
    }
    for (const request of batches.members[batch]) {
      phases.decode.add(requests.received[request], requests.queued[request]);
      phases.queue.add(requests.queued[request], started);
      phases.reply.add(ended, requests.replied[request]);
    }
  }
  let below = null;
  const layers = ["compute", "queue", "decode", "reply"].map((name) => {
    below = phases[name].totals().map((count, at) => count + (below?.[at] ?? 0));
    return [ink[name], below];
  });
  const peak = Math.ceil(below.reduce((most, count) => Math.max(most, count), 1) - 1e-6);
  for (const [color, counts] of layers.reverse()) {
    paintArea(scene, color, counts, floor, (floor - top) / peak);
  }
  scene.instances.forEach((_, lane) => paintBusy(scene, lanes[lane], scene.laneTop(lane)));
  return String(peak);
}

function paintArea({ context, left }, color, values, base, unit) {
  context.fillStyle = color;
  context.beginPath();
  context.moveTo(left, base);
  values.forEach((value, at) => context.lineTo(left + (at + 0.5) * BIN, base - value * unit));
  context.lineTo(left + values.length * BIN, base);
  context.fill();
}

export function paintBusy(scene, lane, top) {
  const { ink, left, blockHeight } = scene;
  const busy = lane.totals().map((share) => Math.min(share, 1));
  paintArea(scene, ink.compute, busy, top + blockHeight, blockHeight);
  if (scene.laneHeight < 42) return;
  const share = Math.round((100 * busy.reduce((sum, each) => sum + each)) / busy.length);
  write(scene, `busy ${share}% of this time`, left, top + blockHeight + 10, ink.muted);
}

/** The config changes of the model and of its steps, in order. */
function changesOf({ periods, members }) {
  const ofSteps = members.flatMap(({ model, periods: own }) =>
    own.slice(1).map(({ since, summary }) => ({ since, summary: summary && `${model}: ${summary}` })),
  );
  return [...periods.slice(1), ...ofSteps].sort((one, other) => one.since - other.since);
}

export function paintChanges(scene) {
  const { context, data, ink } = scene;
  let next = Infinity;
  for (const { since, summary } of changesOf(data).reverse()) {
    const x = scene.x(since);
    if (!summary || x < scene.left || x > scene.width) continue;
    rule(context, ink.text, [x, AXIS], [x, scene.height], [2, 3]);
    const style = { weight: 600, halo: true, within: next - x - 8 };
    write(scene, summary, x + 5, AXIS + 7, ink.text, style);
    next = x;
  }
}

/** Marks the moment that the chosen batch left, how long it waited, and what came next. */
function paintFocus(scene) {
  const { context, data, ink, focus, x } = scene;
  const laneTop = scene.laneTop(data.batches.instance[focus.batch]);
  const [from, length] = runExtent(scene, focus.batch);
  Object.assign(context, { strokeStyle: ink.text, lineWidth: 1.5 });
  context.beginPath();
  context.roundRect(from - 1, laneTop - 1, length + 2, scene.blockHeight + 2, 4);
  context.stroke();
  if (!scene.detailed) return rule(context, ink.text, [from, scene.top], [from, laneTop]);

  const rows = data.batches.row[focus.batch] + batchHeight(data, focus.batch);
  const y = scene.floor - rows * scene.rowHeight - 5;
  const left = x(focus.left);
  const measure = (to, text, align, dashes) => {
    rule(context, ink.text, [left, y], [to, y], dashes);
    rule(context, ink.text, [to, y - 3], [to, y + 3]);
    const at = left + (align === "left" ? 6 : -6);
    write(scene, text, at, y - 8, ink.text, { align, halo: true });
  };
  rule(context, ink.text, [left, y - 12], [left, laneTop]);
  const waited = focus.left - focus.oldest;
  if (waited >= 1) measure(x(focus.oldest), `waited ${formatSpan(waited)}`, "right");
  if (focus.next && !focus.waiting) {
    const text = `next request ${formatSpan(focus.next.at - focus.left)} later`;
    measure(Math.min(x(focus.next.at), scene.width + 9), text, "left", [2, 3]);
  }
}

/** The whole recording as batch sizes over time, with the part on show framed. */
export function paintOverview(context, data, view, width, height, ink) {
  const length = width - GUTTER;
  const columns = Math.floor(length / (BIN + 1));
  const scale = length / Math.max(data.end - data.start, 1);
  if (data.overview?.length !== columns) {
    const [rows, counts] = [new Float64Array(columns), new Float64Array(columns)];
    const columnOf = (time) =>
      Math.min(columns - 1, Math.floor(((time - data.start) * scale) / (BIN + 1)));
    data.batches.started.forEach((time, batch) => {
      // A static batch of streams can last for many columns.
      const last = columnOf(data.places ? data.batches.ended[batch] : time);
      for (let column = columnOf(time); column <= last; column++) {
        rows[column] += data.batches.rows[batch];
        counts[column]++;
      }
    });
    data.overview = data.ensemble ? counts : rows.map((sum, at) => sum && sum / counts[at]);
  }
  const largest = data.overview.reduce((most, rows) => Math.max(most, rows), 1);
  Object.assign(context, { fillStyle: ink.muted, globalAlpha: 0.1, textBaseline: "middle" });
  context.fillRect(GUTTER, 0, length, height);
  Object.assign(context, { fillStyle: ink.compute, globalAlpha: 0.6 });
  data.overview.forEach((rows, column) => {
    context.fillRect(GUTTER + column * (BIN + 1), height, BIN, (-(height - 5) * rows) / largest);
  });
  const edge = (time) => GUTTER + Math.min(Math.max((time - data.start) * scale, 1), length - 1);
  const [from, to] = [edge(view.from), edge(view.from + view.span)];
  const frame = [Math.min(from, width - 6), 1, Math.max(5, to - from), height - 2];
  Object.assign(context, { fillStyle: ink.accent, globalAlpha: 0.18 });
  context.fillRect(...frame);
  Object.assign(context, { strokeStyle: ink.accent, lineWidth: 1.5, globalAlpha: 1 });
  context.strokeRect(...frame);
  const scene = { context, ink };
  write(scene, data.ensemble ? "Arrivals" : "Batch sizes", 0, height / 2 - 7, ink.text, { weight: 600 });
  write(scene, `all ${formatSpan(data.end - data.start)}`, 0, height / 2 + 8, ink.muted);
}
