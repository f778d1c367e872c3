// The timeline of a model that streams: each request with its responses, over a grid of places.

import { batchesBetween, firstAtLeast } from "./timeline_data.js";
import {
  paintBlock,
  paintBusy,
  paintChanges,
  paintFrame,
  paintResponses,
  pixelTotals,
  runExtent,
  write,
} from "./timeline_paint.js";

/** The legend's entries, each with its series colour. */
export const STREAM_PHASES = [
  ["queue", 2],
  ["until first response", 1],
  ["responses", 4],
  ["idle place", 2, "wb-hatched"],
];

const TALLEST_STREAM = 14;
const NARROWEST_ITERATION = 3.5; // pixels

/** As `paintTimeline`. `request` is the one to pick out, or null. */
export function paintStreams(context, data, view, layout, ink, focus, request) {
  const { streams, batches } = data;
  const visible = batchesBetween(data, view.from, view.from + view.span);
  const inView = (from, to) => to >= view.from && from <= view.from + view.span;
  const shown = [...streams.received.keys()].filter((each) =>
    inView(streams.received[each], streams.ended[each]),
  );
  const rows = shown.reduce((most, each) => Math.max(most, streams.row[each] + 1), 1);
  const rowHeight = Math.min(TALLEST_STREAM, (layout.floor - layout.top) / rows);
  const detailed = visible.length * NARROWEST_ITERATION <= layout.width * data.instances.length;
  const scene = { context, data, view, ink, focus, request, visible, detailed, ...layout };
  Object.assign(scene, { shown, inView, rowHeight });

  context.textBaseline = "middle";
  paintFrame(scene);
  context.save();
  context.beginPath();
  context.rect(layout.left, 0, layout.width, layout.height);
  context.clip();
  for (const each of shown) paintStream(scene, each);
  paintPlaces(scene);
  paintLanes({ ...scene, ink: { ...ink, compute: ink.muted } }); // so that no lane reads as a place
  paintChanges(scene);
  if (focus) {
    const [from, length] = runExtent(scene, focus.batch);
    const lane = batches.instance[focus.batch];
    const height = layout.laneTop(lane) + layout.blockHeight - layout.gridTop(lane);
    outline(scene, from, layout.gridTop(lane), length, height);
  }
  context.restore();

  const middle = (layout.top + layout.floor) / 2;
  write(scene, "Requests", 0, middle - 8, ink.text, { weight: 600 });
  write(scene, "one bar each", 0, middle + 7, ink.muted);
  const { drawn, most } = data.places;
  const y = layout.gridTop(0) + 7;
  const places = `${drawn < most ? `${drawn} of ` : ""}${most} place${most > 1 ? "s" : ""}`;
  write(scene, places, 0, y, ink.text, { weight: 600 });
  if (drawn * layout.placeHeight > 30) write(scene, "one row each", 0, y + 15, ink.muted);
  return scene;
}

function outline({ context, ink }, x, y, width, height) {
  Object.assign(context, { strokeStyle: ink.text, lineWidth: 1.5, globalAlpha: 1 });
  context.strokeRect(x - 0.5, y - 0.5, width + 1, height + 1);
}

function thickness(rowHeight) {
  return rowHeight - Math.min(2, rowHeight / 5);
}

function paintSpan({ context, x, width }, color, from, to, y, height) {
  const left = Math.max(x(from), 0);
  context.fillStyle = color;
  if (to > from) context.fillRect(left, y, Math.max(Math.min(x(to), width) - left, 0), height);
}

/** A request at work between two times, in one colour until its first response. */
function paintRunning(scene, request, from, to, y, height) {
  const first = Math.min(Math.max(scene.data.streams.first[request], from), to);
  paintSpan(scene, scene.ink.reply, from, first, y, height);
  paintSpan(scene, scene.ink.compute, first, to, y, height);
}

function paintStream(scene, request) {
  const { x, floor, rowHeight } = scene;
  const { received, started, ended, row } = scene.data.streams;
  const [y, height] = [floor - (row[request] + 1) * rowHeight, thickness(rowHeight)];
  paintSpan(scene, scene.ink.queue, received[request], started[request], y, height);
  paintRunning(scene, request, started[request], ended[request], y, height);
  paintResponses(scene, request, y, height);
  if (request !== scene.request) return;
  outline(scene, x(received[request]), y, x(ended[request]) - x(received[request]), height);
}

function hatching({ context, ink }) {
  const tile = new OffscreenCanvas(6, 6).getContext("2d");
  Object.assign(tile, { strokeStyle: ink.queue, lineWidth: 1.2 });
  for (const shift of [-6, 0, 6]) {
    tile.moveTo(shift - 1, 7);
    tile.lineTo(shift + 7, -1);
  }
  tile.stroke();
  return context.createPattern(tile.canvas, "repeat");
}

/** Every place is hatched while a request waits, and then those at work are painted over. */
function paintPlaces(scene) {
  const { context, data, ink, x, left, width, placeHeight, gridTop, inView } = scene;
  const { stays, batches, places } = data;
  const height = thickness(placeHeight);
  const rowsOf = (lane, count) =>
    Array.from({ length: count }, (_, place) => gridTop(lane) + place * placeHeight);
  Object.assign(context, { fillStyle: ink.muted, globalAlpha: 0.1 });
  for (const lane of data.instances.keys()) {
    for (const y of rowsOf(lane, places.drawn)) context.fillRect(left, y, width, height);
  }
  context.globalAlpha = 1;
  const hatch = hatching(scene);
  for (const { lane, count, from, to } of places.wanted) {
    if (!inView(from, to) || x(to) - x(from) < 1) continue;
    for (const y of rowsOf(lane, Math.min(count, places.drawn))) {
      paintSpan(scene, hatch, from, to, y, height);
    }
  }
  stays.request.forEach((request, stay) => {
    const [from, to] = [stays.started[stay], stays.ended[stay]];
    if (!inView(from, to)) return;
    const y = gridTop(stays.instance[stay]) + stays.place[stay] * placeHeight;
    const tall = height + (stays.rows[stay] - 1) * placeHeight;
    paintRunning(scene, request, from, to, y, tall);
    // An iteration is a batch. Within a static batch, only the responses show the iterations.
    const isStatic = !data.periods[batches.period[data.streams.batch[request]]].slots;
    if (isStatic) paintResponses(scene, request, y, tall, to);
    if (request === scene.request) outline(scene, x(from), y, x(to) - x(from), tall);
  });
  if (!scene.detailed) return;
  for (const batch of scene.visible) {
    const [y, tall] = [gridTop(batches.instance[batch]), places.drawn * placeHeight];
    if (data.periods[batches.period[batch]].slots) {
      context.clearRect(Math.round(x(batches.ended[batch])) - 1, y, 1, tall);
    } else {
      context.fillStyle = ink.text;
      context.fillRect(Math.round(x(batches.started[batch])) - 1, y - 3, 1, tall + 6);
    }
  }
}

function paintLanes(scene) {
  const { started, ended, instance } = scene.data.batches;
  if (!scene.detailed) {
    const lanes = scene.instances.map(() => pixelTotals(scene));
    for (const batch of scene.visible) lanes[instance[batch]].add(started[batch], ended[batch]);
    return lanes.forEach((busy, lane) => paintBusy(scene, busy, scene.laneTop(lane)));
  }
  scene.roomy = true;
  const nextOnLane = new Map();
  for (const batch of scene.visible.toReversed()) {
    paintBlock(scene, batch, nextOnLane.get(instance[batch]) ?? scene.width);
    nextOnLane.set(instance[batch], scene.x(started[batch]));
  }
}

/** `[batch, {request}]` for what is under a point, with either left out if there is none. */
export function streamAt(scene, x, y) {
  const { streams, stays, batches, instances } = scene.data;
  const time = scene.timeAt(x);
  const covers = (from, to) => from <= time && time <= to;
  let lane = instances.findLastIndex((_, each) => y >= scene.gridTop(each));
  let request;
  if (lane < 0) {
    const row = Math.floor((scene.floor - y) / scene.rowHeight);
    request = scene.shown.find(
      (each) => streams.row[each] === row && covers(streams.received[each], streams.ended[each]),
    );
    if (request === undefined) return [null];
    lane = batches.instance[streams.batch[request]];
  } else {
    const place = (y - scene.gridTop(lane)) / scene.placeHeight;
    request = stays.request.find(
      (_, stay) =>
        stays.instance[stay] === lane &&
        covers(stays.started[stay], stays.ended[stay]) &&
        place >= stays.place[stay] &&
        place < stays.place[stay] + stays.rows[stay],
    );
  }
  const latest = firstAtLeast(batches.assigned, time) - 1;
  const ran = latest < 0 ? -1 : batches.instance.lastIndexOf(lane, latest);
  if (request === undefined) return [ran >= 0 && time <= batches.to[ran] ? ran : null];
  const own = batches.members[ran]?.some((row) => scene.data.requests.stream[row] === request);
  return [own ? ran : streams.batch[request], { request }];
}
