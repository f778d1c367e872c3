import { batchingControls } from "./shared/batching_controls.js";
import { costView } from "./shared/cost_view.js";
import {
  button,
  emptyState,
  enable,
  field,
  fill,
  h,
  messageArea,
  note,
  progressBar,
  refill,
  segmented,
  setOptions,
  slider,
} from "./shared/dom.js";
import { forecastView } from "./shared/forecast_view.js";
import { formatNumber } from "./shared/format.js";
import { notReady } from "./shared/not_ready.js";
import { definePanel, latestOnly } from "./shared/panel.js";
import { batchingKind, stepperView } from "./shared/stepper_view.js";
import { tunerView } from "./shared/tuner_view.js";

const MODES = [
  ["predict", "Predict"],
  ["step", "Step"],
  ["tune", "Tune"],
];
const TRAFFIC_KINDS = [
  ["clients", "Clients that wait for answers"],
  ["poisson", "Random arrivals (Poisson)"],
  ["even", "Evenly spaced arrivals"],
  ["bursty", "Bursts of eight"],
  ["recorded", "Replay of recorded traffic"],
];
const CLIENT_STEPS = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256];
const RATE_STEPS = [10, 100, 1000, 10000].flatMap((power) =>
  [1, 1.5, 2, 3, 4, 5, 7].map((each) => each * power),
);
// Made up, but shaped as a GPU's is: nearly flat until the device is full.
const GPU_SHAPED = { text: "1: 4.0, 8: 4.2, 32: 5.0, 64: 7.5, 128: 14", slowdown: 1.75 };

export default definePanel("simulator", (panel) => {
  const messages = messageArea();
  const act = (name, values) => {
    messages.clear();
    return panel.call(name, values).catch(messages.fail);
  };
  let state = null;
  let unsent = null;

  const send = latestOnly(async () => {
    const values = unsent;
    unsent = null;
    await act("choose", values);
    if (!unsent) showChoices();
  });
  function choose(choices, settings = {}) {
    unsent = {
      choices: { ...unsent?.choices, ...choices },
      settings: { ...unsent?.settings, ...settings },
    };
    arrange();
    send();
  }

  const mode = segmented("Mode", MODES, () => choose({ mode: mode.value }));
  const traffic = trafficControls(choose);
  const knobs = batchingControls("oninput", (settings) => choose({}, settings));
  const goal = goalControls(act);
  const subject = subjectControls(choose);
  const settings = h(".wb-stack", {}, subject.element, knobs.element);
  const desk = h(".wb-side.wb-desk", {}, traffic.element, settings, goal);
  const applying = applyControls(panel, messages);
  const source = h("span");
  const progress = progressBar("Measuring the model");
  const forecast = forecastView(panel, () => act("measure"));
  const stepper = stepperView(panel, messages);
  const tuner = tunerView(panel);
  const editor = costEditor(panel);
  const cost = costView(panel, editor.element);
  const bar = h(".wb-spread.wb-bar", {}, h(".wb-row", {}, mode, source), applying.element);
  const views = [forecast.element, stepper.element, tuner.element, cost.element];
  const ready = h(".wb-stack", {}, bar, desk, messages.element, applying.outcome, views);
  const instead = h(".wb-stack");
  fill(panel.body, instead, ready);

  function arrange() {
    const tuning = mode.value === "tune";
    forecast.element.hidden = mode.value !== "predict";
    stepper.element.hidden = mode.value !== "step";
    tuner.element.hidden = !(tuning && state.search);
    traffic.element.hidden = mode.value === "step";
    settings.hidden = applying.element.hidden = tuning;
    goal.hidden = !tuning;
    desk.classList.toggle("wb-one-row", mode.value === "step");
    traffic.arrange();
  }

  function showChoices() {
    if (!state.choices) return;
    mode.value = state.choices.mode;
    traffic.set(state.choices);
    knobs.set(state.settings);
    subject.set(state);
    arrange();
  }

  return (next) => {
    state = next;
    ready.hidden = state.model.state !== "READY" || !state.choices;
    progress.set(state.progress || null);
    refill(instead, [ready.hidden, state.model, state.failure], () =>
      ready.hidden ? notPrepared(panel, state, progress.element) : null,
    );
    if (ready.hidden) return;
    if (!send.busy) showChoices();
    refill(source, sourceOf(state), ([tone, text]) => h(`span.wb-badge.wb-${tone}`, {}, text));
    applying.update(state);
    forecast.update(state);
    stepper.update(state.lesson);
    if (state.search) tuner.update(state.plotly, state.search);
    editor.update(state);
    cost.update(state.plotly, state.cost);
  };
});

function sourceOf({ typed, cost, progress, choices }) {
  if (progress !== null) return ["busy", "Measuring the model"];
  if (typed) return ["warning", "Simulated from a typed-in cost; no device ran this"];
  const whose = choices.step ? ` of ${choices.step}` : "";
  return ["idle", `Measured cost${whose}: batching gains up to ${cost.best_gain.toFixed(1)}×`];
}

function notPrepared(panel, { model, failure }, progress) {
  if (model.state !== "READY") return notReady(panel, model);
  if (!failure) {
    const text =
      "Predictions rest on how long this model and this server take here. Measuring that on a " +
      "private copy takes a few seconds, once.";
    return emptyState(`Measuring ${model.name}…`, text, progress);
  }
  const messages = messageArea();
  const again = button("Try again", () => panel.call("calibrate").catch(messages.fail));
  return emptyState(`${model.name} cannot be simulated`, failure, again, messages.element);
}

function trafficControls(choose) {
  const kind = h("select.wb-input", { onchange: () => choose({ kind: kind.value }) });
  setOptions(kind, TRAFFIC_KINDS);
  const clients = slider("Concurrent clients", CLIENT_STEPS, String, {
    oninput: (value) => choose({ clients: value }),
  });
  const rate = slider("Requests a second", RATE_STEPS, formatNumber, {
    oninput: (value) => choose({ rate: value }),
  });
  const latest = button("Take the latest", () => choose({ kind: "recorded" }), {
    kind: "small",
    title: "The model's last ten seconds of traffic, up to 5,000 requests",
  });
  const amounts = [clients.element, rate.element, latest];
  return {
    element: h(".wb-stack.wb-traffic", {}, field("Traffic", kind), amounts),
    set(choices) {
      if (kind.value !== choices.kind) kind.value = choices.kind;
      clients.set(choices.clients);
      rate.set(choices.rate);
    },
    arrange() {
      const shown = { clients: clients.element, recorded: latest }[kind.value] ?? rate.element;
      for (const each of amounts) each.hidden = each !== shown;
    },
  };
}

/** What only some models have: an ensemble's steps, padding, and the two ways to stream. */
function subjectControls(choose) {
  const step = h("select.wb-input", { onchange: () => choose({ step: step.value }) });
  const padding = h("select.wb-input", {
    onchange: () => choose({}, { pad_to: Number(padding.value) || padding.value || null }),
  });
  const kind = batchingKind((settings) => choose({}, settings));
  const [steps, pads] = [field("Settings of", step), field("Padding", padding)];
  const element = h(".wb-row.wb-subject", {}, steps, pads, kind.element);
  return {
    element,
    set({ choices, steps: names, settings, longest }) {
      setOptions(
        step,
        names.map((name) => [name, name]),
      );
      setOptions(padding, [
        ["", "None"],
        ["longest", "Each batch to its longest"],
        [String(longest), `Every request to ${longest}`],
      ]);
      step.value = choices.step;
      padding.value = settings.pad_to ?? "";
      kind.set(settings);
      steps.hidden = !names.length;
      pads.hidden = !longest;
      element.hidden = [steps, pads, kind.element].every((each) => each.hidden);
    },
  };
}

function goalControls(act) {
  const budget = h("input.wb-input", { type: "number", min: 0, step: "any", value: 20 });
  const start = button("Search", () => act("tune", { p99_ms: Number(budget.value) }), {
    kind: "primary",
  });
  budget.addEventListener("keydown", ({ key }) => key === "Enter" && start.click());
  const hint =
    "Simulates about a hundred configs, then measures the best few unless the cost is typed in. " +
    "Nothing changes until you apply the winner.";
  const words = h("p.wb-muted.wb-grow", {}, hint);
  return h(".wb-row.wb-goal", {}, field("p99 budget, ms", budget), start, words);
}

function applyControls(panel, messages) {
  const revert = button("Reset to served", () => panel.call("revert").catch(messages.fail), {
    kind: "link",
  });
  const apply = button("Apply", () => {
    messages.clear();
    return panel.call("apply").catch(messages.fail);
  });
  const outcome = h(".wb-stack.wb-messages", { role: "status" });
  return {
    element: h(".wb-row", {}, revert, apply),
    outcome,
    update({ changed, supposed, applied }) {
      revert.hidden = !changed;
      enable(apply, changed && !supposed);
      apply.title = supposed
        ? "This needs another model, which no setting can give"
        : "Put these settings on the live model";
      refill(outcome, [applied, changed], () =>
        applied && !changed ? note("good", `Live, and saved in config.pbtxt: ${applied}`) : null,
      );
    },
  };
}

function costEditor(panel) {
  const messages = messageArea();
  const use = latestOnly(async () => {
    const typed = origin.value === "typed";
    messages.clear();
    arrange();
    const values = { text: typed ? text.value : null, slowdown: slowdown.get() };
    await panel.call("cost", values).catch(messages.fail);
  });
  const origins = [
    ["measured", "Measured cost"],
    ["typed", "Typed in"],
  ];
  const origin = segmented("Cost curve", origins, () => use());
  const text = h("input.wb-input", { spellcheck: "false", onchange: () => use() });
  text.addEventListener("keydown", ({ key }) => key === "Enter" && use());
  const times = (value) => `${formatNumber(value)}× as long`;
  const slowdown = slider("Beside a second busy instance", [1, 1.25, 1.5, 1.75, 2], times, {
    onchange: () => use(),
  });
  const show = (cost) => {
    text.value = cost.text;
    slowdown.set(cost.slowdown);
  };
  const example = button("GPU-shaped example", () => (show(GPU_SHAPED), use()), { kind: "link" });
  const again = button("Time it again", () => panel.call("calibrate").catch(messages.fail), {
    kind: "link",
  });
  const typing = h(".wb-stack", {}, field("Batch size: milliseconds", text), slowdown.element);
  function arrange() {
    typing.hidden = example.hidden = origin.value !== "typed";
    again.hidden = !typing.hidden;
  }
  let known = null;
  show(GPU_SHAPED);
  const heading = h(".wb-spread.wb-bar", {}, origin, example, again);
  return {
    element: h(".wb-stack", {}, heading, typing, messages.element),
    update({ typed, cost, steps }) {
      origin.hidden = steps.length > 0;
      const points = cost.sizes.map((size, at) => `${size}: ${cost.ms[at]}`).join(", ");
      const now = JSON.stringify([typed, points, cost.slowdown]);
      if (now === known) return;
      known = now;
      origin.value = typed ? "typed" : "measured";
      if (typed) show({ text: points, slowdown: cost.slowdown });
      arrange();
    },
  };
}
