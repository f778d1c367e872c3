// The batcher as a picture: numbered requests move from the queue to the line to an instance.

import { button, enable, h, refill, segmented, setText } from "./dom.js";
import { countOf, formatNumber } from "./format.js";

const MOST_TOKENS = 32; // in one place; the rest are counted
const MOST_SLOTS = 16;
const OUTPUT_LENGTHS = { short: 2, long: 6 };

/** The choice of static or continuous batching, which shows only for streams. */
export function batchingKind(onEdit) {
  const kinds = [
    ["static", "Static batching"],
    ["continuous", "Continuous batching"],
  ];
  const choice = segmented("Kind of batching", kinds, () => onEdit({ batching: choice.value }));
  const element = h(".wb-row", {}, choice);
  return {
    element,
    set({ batching }) {
      element.hidden = !batching;
      choice.value = batching;
    },
  };
}

/** `update(lesson)` takes what `Lesson.describe` gives. Its buttons call the action `move`. */
export function stepperView(panel, messages) {
  const clock = h("span.wb-clock");
  const due = h("span.wb-muted");
  const story = h("p.wb-narration", { role: "status", "aria-label": "What just happened" });
  const stage = h(".wb-stage");
  const log = h("ol.wb-log");
  const history = h("details", {}, h("summary", {}, "The story so far"), log);
  const moves = stepperButtons(panel, messages);
  const time = h(".wb-time", {}, h("span.wb-label", {}, "Simulated clock"), clock, due);
  const heading = h(".wb-telling", {}, time, story);
  return {
    element: h(".wb-stack.wb-stepper-view", {}, moves.element, heading, stage, history),
    update(lesson) {
      moves.update(lesson);
      setText(clock, clockTime(lesson.now_ms));
      setText(
        due,
        lesson.next_ms === null ? "nothing is due" : `next: ${clockTime(lesson.next_ms)}`,
      );
      setText(story, lesson.story);
      glide(stage, () => refill(stage, lesson, stagePlaces));
      history.hidden = !lesson.log.length;
      refill(log, lesson.log, () =>
        lesson.log.map(([ms, text]) => h("li", {}, h("strong", {}, clockTime(ms)), text)),
      );
    },
  };
}

function clockTime(ms) {
  return `${ms.toLocaleString("en-US", { maximumFractionDigits: 3 })} ms`;
}

function stepperButtons(panel, messages) {
  let pause = 1;
  let last = Promise.resolve();
  // No click is dropped, and each waits for the one before, since their order matters.
  const move = (name, values = {}) => {
    messages.clear();
    last = last.then(() => panel.call("move", { name, arguments: values }).catch(messages.fail));
  };
  const odd = button("Send another shape", () => move("send", { shape: 2 }), { repeats: true });
  const wait = button("", () => move("wait", { ms: pause }), { repeats: true });
  const next = button("Next event", () => move("step"), { kind: "primary", repeats: true });
  const back = button("Back", () => move("back"), { kind: "small", repeats: true });
  const restart = button("Start again", () => move("restart"), { kind: "small" });
  const senders = [1, 3].map((count) =>
    button(`Send ${count}`, () => move("send", { count }), { repeats: true }),
  );
  const streams = Object.entries(OUTPUT_LENGTHS).map(([name, output_length]) =>
    button(`Send ${name} (${output_length})`, () => move("send", { output_length }), {
      repeats: true,
      title: `A request that gets ${output_length} responses, one in each iteration`,
    }),
  );
  const sending = [senders, streams, odd];
  return {
    element: h(".wb-row", {}, sending, wait, next, h("span.wb-grow"), back, restart),
    update({ settings, shapes, next_ms, moves }) {
      // A round part of the delay, so that a second request can arrive while the first waits.
      const delay = settings.max_queue_delay_microseconds;
      pause = delay ? 10 ** Math.floor(Math.log10(delay / 2)) / 1000 : 1;
      setText(wait, `Wait ${clockTime(pause)}`);
      odd.hidden = !shapes || Boolean(settings.batching);
      for (const each of senders) each.hidden = Boolean(settings.batching);
      for (const each of streams) each.hidden = !settings.batching;
      enable(next, next_ms !== null);
      for (const each of [back, restart]) enable(each, moves > 0);
    },
  };
}

function stagePlaces(lesson) {
  const { queue, line, instances, settings, answered, mean_ms } = lesson;
  const place = (name, caption, ...content) =>
    h(
      `section.wb-place.wb-at-${name.toLowerCase()}`,
      { "aria-label": name },
      h("header", {}, h("strong", {}, name), h("span.wb-muted", {}, caption)),
      content,
    );
  const waiting = (batch) => {
    const full = batch.rows >= settings.max_batch_size;
    const closed = full ? "full" : batch.open ? "has room, but is not growing" : "sealed";
    return batchTray({ ...batch, open: batch.can_grow }, settings, batch.can_grow ? "can grow" : closed);
  };
  return [
    place("Queue", "in no batch yet", requestTokens(queue), delayMeter(lesson)),
    place("Line", "batches that wait their turn", line.map(waiting)),
    place(
      "Instances",
      "running the model",
      instances.map((batch, number) => instanceBox(batch, number, lesson)),
    ),
    place(
      "Answered",
      answered ? `${answered} in all, mean ${formatNumber(mean_ms)} ms` : "and how long each took",
      h(".wb-tokens", {}, lesson.answers.map((answer) => answerToken(answer, lesson.first_ms))),
    ),
  ];
}

function requestToken({ number, shape = 1, responses, output_length: length }) {
  const attributes = { "data-request": number, "data-odd": shape !== 1 };
  const token = h("span.wb-request", attributes, number);
  if (!length) return token;
  const done = responses === length;
  // Its answer has left, so this only marks the place that a static batch keeps idle.
  if (done) return h(".wb-answer", {}, h("span.wb-slot.wb-kept"), h("span", {}, "idle"));
  return h(".wb-answer", {}, token, h("span", {}, `${responses} of ${length}`));
}

function requestTokens(requests, slots = 0) {
  const more = requests.length - MOST_TOKENS;
  return h(
    ".wb-tokens",
    {},
    requests.slice(0, MOST_TOKENS).map(requestToken),
    more > 0 && h("span.wb-muted", {}, `and ${more} more`),
    Array.from({ length: slots }, () => h("span.wb-slot")),
  );
}

function answerToken([number, ms], firsts) {
  const first = firsts && h("span.wb-muted", {}, `first ${formatNumber(firsts[number])}`);
  const latency = h("span", {}, `${formatNumber(ms)} ms`);
  return h(".wb-answer", {}, requestToken({ number }), latency, first);
}

/** How much of the delay the oldest request has used up. */
function delayMeter({ queue, settings }) {
  const delay = settings.max_queue_delay_microseconds / 1000;
  if (!queue.length || !delay) return null;
  const waited = Math.max(...queue.map((request) => request.waited_ms));
  const filled = h("div", { style: `width: ${Math.min(100, (100 * waited) / delay)}%` });
  const words = `oldest: ${formatNumber(waited)} of ${clockTime(delay)} waited`;
  return h(".wb-meter", {}, h(".wb-progress", {}, filled), h("span.wb-muted", {}, words));
}

/** A batch, with the room that it has left if that is small enough to draw. */
function batchTray(batch, { max_batch_size: most }, caption) {
  const slots = most <= MOST_SLOTS ? Math.max(0, most - batch.rows) : 0;
  const size = most ? `${batch.rows} of ${most}` : countOf(batch.rows, "row");
  return h(
    ".wb-tray",
    { "data-open": Boolean(batch.open) },
    requestTokens(batch.requests, slots),
    h("span.wb-muted", {}, `${size}, ${caption}`),
  );
}

function instanceBox(batch, number, { settings, now_ms }) {
  const running = batch && `running for ${clockTime(now_ms - batch.started_ms)}`;
  return h(
    ".wb-instance",
    { "data-busy": Boolean(batch) },
    h("span.wb-label", {}, `Instance ${number}`),
    batch ? batchTray(batch, settings, running) : h("span.wb-idle-word", {}, "idle"),
  );
}

/** Runs `redraw`, then slides each request from where it was. New ones come in from the left. */
function glide(stage, redraw) {
  const tokens = () => [...stage.querySelectorAll("[data-request]")];
  const placeOf = (element) => {
    const [own, frame] = [element, stage].map((each) => each.getBoundingClientRect());
    return { element, x: own.x - frame.x, y: own.y - frame.y };
  };
  const before = new Map(tokens().map((each) => [each.dataset.request, placeOf(each)]));
  redraw();
  if (!stage.clientWidth || matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  for (const { element, x, y } of tokens().map(placeOf)) {
    const from = before.get(element.dataset.request) ?? { x: 0, y: 60 };
    if (from.element === element) continue;
    const start = { transform: `translate(${from.x - x}px, ${from.y - y}px)` };
    element.animate([start, { transform: "none" }], { duration: 450, easing: "ease-in-out" });
  }
}
