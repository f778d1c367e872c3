// The timeline as a part for any panel: canvas, legend, zoom, pan, and the story of one batch.

import { button, h, refill } from "./dom.js";
import { keepPainted, themeOf } from "./theme.js";
import { batchNear, readableSpan } from "./timeline_data.js";
import { followKeys, followPointer } from "./timeline_gestures.js";
import { PHASES, paintOverview, paintTimeline, timelineLayout } from "./timeline_paint.js";
import { paintSteps } from "./timeline_steps.js";
import {
  batchStory,
  overallStory,
  pathStory,
  reasonShares,
  streamStory,
} from "./timeline_story.js";
import { STREAM_PHASES, paintStreams } from "./timeline_streams.js";
import { explainBatch } from "./timeline_why.js";

const OVERVIEW_HEIGHT = 30;
const SHORTEST_SPAN = 20; // microseconds

/**
 * `show(data, {anchor})` takes what `unpackRecording` gives. The anchor is "start", "middle",
 * "end" or "keep" (the same times as before). The zoom suits the data until the reader sets one.
 * `onMove()` says that the reader went to another time, `onPoint(bool)` that the pointer came or
 * left. `controls` are elements for the start of the toolbar.
 */
export function timelineView(panel, options = {}) {
  const { height = 190, overview = true, controls = [], onMove, onPoint } = options;
  const canvas = h("canvas.wb-timeline-canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": "Timeline. The left and right arrows step from batch to batch.",
  });
  const strip = h("canvas.wb-timeline-overview", { "aria-hidden": "true", hidden: !overview });
  const story = h(".wb-story", { role: "status", "aria-label": "Why this batch left" });
  const legend = h(".wb-phases");
  const view = { from: 0, span: 1 };
  let [data, scene, chosen, pointed] = [null, null, null, null];
  let [chosenCall, pointedCall] = [null, null]; // on a step's lane, or a stream's `request`
  let zoomed = false;
  let frame = 0;

  function redraw() {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      if (data && canvas.clientWidth) paint();
    });
  }

  function paint() {
    const ink = timelineInk(canvas);
    const batch = pointed ?? chosen;
    const focus = batch === null ? null : explainBatch(data, batch);
    // A few rows need less room, but the height must not jump while traffic varies a little.
    const tall = data.requests.rowsUsed > 4 ? height : Math.min(height, 110);
    const room = Math.min(options.steady ? height : tall, data.steps.length || data.places ? 140 : Infinity);
    const layout = timelineLayout(data, view, canvas.clientWidth, room);
    const call = pointed === null ? chosenCall : pointedCall;
    const painter = data.places ? paintStreams : paintTimeline;
    scene = painter(cleared(canvas, layout.height), data, view, layout, ink, focus, call?.request);
    paintSteps(scene);
    if (overview) {
      const context = cleared(strip, OVERVIEW_HEIGHT);
      paintOverview(context, data, view, strip.clientWidth, OVERVIEW_HEIGHT, ink);
    }
    Object.assign(canvas.dataset, { ...view, detail: scene.detailed ? "bars" : "totals" });
    // Totals change with each refresh, which is not worth reading out.
    story.ariaLive = focus ? "polite" : "off";
    const told = focus && [focus, data.batches.count, call?.step?.name, call?.batch, call?.request];
    refill(story, told || reasonShares(data), () => {
      if (!focus) return overallStory(data);
      if (data.places && !call?.step) return streamStory(data, focus, call?.request);
      const onPath = call || (data.ensemble && data.batches.calls(batch).length);
      return onPath ? pathStory(data, batch, call) : batchStory(data, focus);
    });
  }

  function setView(from, span = view.span) {
    view.span = span;
    const limits = [data.start - 0.25 * span, data.end - 0.75 * span];
    view.from = Math.min(Math.max(from, Math.min(...limits)), Math.max(...limits));
    redraw();
  }

  const actions = {
    scene: () => scene,
    pan(microseconds) {
      setView(view.from + microseconds);
      onMove?.();
    },
    zoom(factor, around = centerOfInterest()) {
      const widest = Math.max(1.04 * (data.end - data.start), readableSpan(data));
      const span = Math.min(Math.max(view.span * factor, SHORTEST_SPAN), widest);
      zoomed = true;
      setView(around - ((around - view.from) * span) / view.span, span);
    },
    showAll() {
      const length = Math.max(data.end - data.start, SHORTEST_SPAN);
      zoomed = true;
      setView(data.start - 0.02 * length, 1.04 * length);
    },
    showBatches() {
      const [center, span] = [centerOfInterest(), readableSpan(data)];
      zoomed = false;
      setView(data.batches.assigned[batchNear(data, center)] - span / 2, span);
    },
    point(batch, call = null) {
      if (batch !== pointed || call !== pointedCall) redraw();
      [pointed, pointedCall] = [batch, call];
    },
    choose(batch, call = null) {
      [chosen, chosenCall, pointed] = [batch, call, null];
      redraw();
      if (batch === null) return;
      const [from, to] = [data.batches.from[batch], data.batches.to[batch]];
      if (from < view.from || to > view.from + view.span) {
        setView(data.batches.assigned[batch] - lead());
      }
      onMove?.();
    },
    step(by) {
      const current = pointed ?? chosen;
      const wanted = current === null && Number.isFinite(by) ? middleBatch() : current + by;
      actions.choose(Math.min(Math.max(wanted, 0), data.batches.count - 1));
    },
    jump(fraction) {
      actions.pan(data.start + fraction * (data.end - data.start) - view.span / 2 - view.from);
    },
  };

  // How far into the view a chosen batch leaves. An ensemble's request has its whole way ahead.
  const lead = () => view.span * (data.ensemble ? 0.15 : 0.5);
  const middleBatch = () => batchNear(data, view.from + lead());

  function centerOfInterest() {
    const left = chosen === null ? NaN : data.batches.assigned[chosen];
    return left > view.from && left < view.from + view.span ? left : view.from + view.span / 2;
  }

  function show(next, { anchor = "start", choose = false } = {}) {
    const before = data;
    const left = chosen === null ? null : before.batches.assigned[chosen];
    data = next.batches.count ? next : null;
    [chosen, chosenCall, pointed] = [null, null, null];
    element.hidden = !data;
    if (!data) return;
    refill(legend, data.places ? STREAM_PHASES : PHASES, (phases) =>
      phases.map(([name, color, kind]) =>
        h(kind ? `span.${kind}` : "span", { style: `--wb-key: var(--wb-series-${color})` }, name),
      ),
    );
    if (anchor === "keep" && before) {
      if (left !== null) chosen = batchNear(data, left);
      setView(view.from);
    } else {
      const wanted = readableSpan(data);
      // A zoom that changed with every refresh would make the picture breathe.
      const close = before && wanted > view.span / 1.6 && wanted < view.span * 1.6;
      const span = zoomed || close ? view.span : wanted;
      const middle = data.batches.assigned[data.batches.count >> 1] - span / 2;
      // A slow last reply must not push every batch out of the picture.
      const end = Math.min(data.end, data.batches.ended.at(-1) + 0.25 * span);
      const starts = { middle, end: end - 0.98 * span };
      setView(starts[anchor] ?? data.start - 0.02 * span, span);
    }
    if (choose && !data.places) chosen ??= middleBatch();
  }

  const small = (label, action, name) =>
    button(label, () => data && action(), {
      kind: "small",
      repeats: true,
      "aria-label": name,
      title: name,
    });
  const toolbar = h(
    ".wb-row",
    {},
    controls,
    h("span.wb-grow"),
    h(
      ".wb-row",
      {},
      legend,
      small("−", () => actions.zoom(2), "Zoom out"),
      small("+", () => actions.zoom(0.5), "Zoom in"),
      small("Batches", actions.showBatches, "Zoom to single batches"),
      small("All", actions.showAll, "Show all the requests"),
    ),
  );
  const element = h(".wb-stack.wb-timeline-view", { hidden: true }, toolbar, canvas, strip, story);
  followPointer(canvas, strip, actions, onPoint);
  followKeys(canvas, actions);
  keepPainted(panel, canvas, redraw);
  return { element, show };
}

function timelineInk(canvas) {
  const { token, font } = themeOf(canvas);
  return {
    ...Object.fromEntries(PHASES.map(([name, color]) => [name, token(`series-${color}`)])),
    ...Object.fromEntries(["text", "muted", "grid", "surface", "accent"].map((n) => [n, token(n)])),
    onSeries: token("on-accent"),
    font,
  };
}

/** A blank context that draws in CSS pixels at the screen's sharpness. */
function cleared(canvas, height) {
  const ratio = window.devicePixelRatio;
  const size = [Math.round(canvas.clientWidth * ratio), Math.round(height * ratio)];
  if (canvas.width !== size[0] || canvas.height !== size[1]) {
    [canvas.width, canvas.height] = size;
    canvas.style.height = `${height}px`;
  }
  const context = canvas.getContext("2d");
  context.setTransform(ratio, 0, 0, ratio, 0, 0);
  context.clearRect(0, 0, canvas.clientWidth + 1, height + 1);
  return context;
}
