// A pipeline's part of the timeline: a lane for each step, and one request's way through them.

import { batchesBetween } from "./timeline_data.js";
import {
  paintBlock,
  paintBusy,
  pixelTotals,
  runExtent,
  write,
  writeLaneName,
} from "./timeline_paint.js";

const STEP_BLOCK = 22;

/** A scene in which the step's model has this lane to itself, with a row for each instance. */
function stepScene(scene, step) {
  const rows = Math.max(1, step.member.instances.length);
  const blockHeight = STEP_BLOCK / rows - (rows > 1 ? 1 : 0);
  const laneTop = (instance) => scene.stepTop(step) + (instance * STEP_BLOCK) / rows;
  const laneHeight = rows > 1 ? blockHeight : 42;
  return { ...scene, data: step.member, focus: null, roomy: false, laneTop, laneHeight, blockHeight };
}

/** Paints onto what `paintTimeline` gave. */
export function paintSteps(scene) {
  const { context, data, ink, left, width, focus } = scene;
  for (const step of data.steps) {
    const top = scene.stepTop(step);
    Object.assign(context, { fillStyle: ink.muted, globalAlpha: 0.1 });
    context.fillRect(left, top, width - left, STEP_BLOCK);
    context.globalAlpha = 1;
    const [name, ...within] = step.name.split("/").reverse();
    writeLaneName(scene, name, top + STEP_BLOCK / 2);
    const kind = data.ensemble && !step.caller ? "step" : "called";
    const place = within.length && `${step.caller ? "via" : "in"} ${within.at(-1)}`;
    const fits = place && write(scene, place, 0, top + 26, ink.muted, { within: left - 4 });
    if (!fits) write(scene, kind, 0, top + 26, ink.muted);
  }
  context.save();
  context.beginPath();
  context.rect(left, 0, width, scene.height);
  context.clip();
  const calls = focus ? data.batches.calls(focus.batch) : [];
  for (const step of data.steps) paintStepLane(scene, step, calls);
  if (scene.detailed) paintCalls(scene, calls);
  context.restore();
}

function paintStepLane(scene, step, calls) {
  const { context, view } = scene;
  const { started, ended, instance } = step.member.batches;
  const visible = batchesBetween(step.member, view.from, view.from + view.span);
  if (!scene.detailed) {
    const busy = pixelTotals(scene);
    const share = 1 / step.member.instances.length;
    for (const batch of visible) busy.add(started[batch], ended[batch], share);
    const lane = { ...scene, blockHeight: STEP_BLOCK, laneHeight: 42 };
    return paintBusy(lane, busy, scene.stepTop(step));
  }
  const lane = stepScene(scene, step);
  const nextOnRow = new Map();
  for (const batch of visible.toReversed()) {
    const inFocus = !scene.focus || calls.some((c) => c.step === step && c.batch === batch);
    // The model also runs batches for other steps and other clients.
    context.globalAlpha = !step.ran.has(batch) ? 0.2 : inFocus ? 1 : 0.5;
    paintBlock(lane, batch, nextOnRow.get(instance[batch]) ?? scene.width);
    nextOnRow.set(instance[batch], scene.x(started[batch]));
  }
  context.globalAlpha = 1;
}

/** Each call's wait runs above its lane to its batch. A line joins those on the critical path. */
function paintCalls(scene, calls) {
  const { context, ink, x } = scene;
  const before = new Map(); // by caller, where its last call on the path ended
  for (const { step, batch, queued, started, ended, critical } of calls) {
    const lane = stepScene(scene, step);
    const [from, length] = runExtent(lane, batch);
    const [top, y] = [lane.laneTop(step.member.batches.instance[batch]), scene.stepTop(step) - 3];
    context.fillStyle = ink.queue;
    context.fillRect(x(queued), y - 1.5, x(started) - x(queued), 3);
    if (!critical) continue;
    Object.assign(context, { strokeStyle: ink.text, lineWidth: 1.5 });
    context.beginPath();
    context.roundRect(from - 1, top - 1, length + 2, lane.blockHeight + 2, 4);
    context.moveTo(...(before.get(step.caller) ?? [x(queued), y - 8]));
    context.lineTo(x(queued), y);
    context.stroke();
    before.set(step.caller, [x(ended), top + lane.blockHeight / 2]);
  }
}

/** On a step's lane, `[batch, call]` for the nearest call, or `[null]`. Elsewhere null. */
export function callAt(scene, x, y) {
  const step = scene.data.steps.findLast((each) => y > scene.stepTop(each) - 6);
  if (!step) return null;
  const [time, { laneTop }] = [scene.timeAt(x), stepScene(scene, step)];
  let [best, nearest] = [[null], 40];
  for (const batch of scene.visible) {
    for (const call of scene.data.batches.calls(batch).filter((each) => each.step === step)) {
      const across = Math.max(call.started - time, time - call.ended, 0) * scene.scale;
      const down = Math.abs(y - 4 - laneTop(step.member.batches.instance[call.batch]));
      if (across + down < nearest) [best, nearest] = [[batch, call], across + down];
    }
  }
  return best;
}
