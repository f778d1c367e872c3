// A prediction's figures and timeline, over those of the measurement that checks it.

import { button, enable, h, note, progressBar, refill, setText } from "./dom.js";
import { countOf, formatNumber, formatRange, withMarks } from "./format.js";
import { unpackRecording } from "./timeline_data.js";
import { timelineView } from "./timeline_view.js";

const FIGURES = [
  ["throughput", "Requests/s"],
  ["mean", "Mean, ms"],
  ["p50", "p50, ms"],
  ["p99", "p99, ms"],
  ["mean_batch_size", "Mean batch"],
];
const STREAM_FIGURES = [
  ["responses_per_second", "Responses/s"],
  ["first_response", "First response, ms"],
  ...FIGURES.filter(([key]) => ["mean", "p99", "mean_batch_size"].includes(key)),
];
const STEP_FIGURES = [
  ["Queue, ms", (step) => formatNumber(step.queue_ms)],
  ["Compute, ms", (step) => formatNumber(step.compute_ms)],
  ["Mean batch", (step) => formatNumber(step.mean_batch_size)],
  ["Busy", (step) => `${Math.round(100 * step.busy)}%`],
];

/** `update(state)` takes the simulator panel's state. */
export function forecastView(panel, onMeasure) {
  const measure = button("Measure", onMeasure, { kind: "primary" });
  measure.classList.add("wb-small");
  const progress = progressBar("Measuring");
  const hint = h("span.wb-muted");
  const rowOf = (name) => h("tr", { "aria-label": name });
  const rows = ["Simulated", "Likely range", "Measured", "Error"].map(rowOf);
  const [predictedRow, rangeRow, measuredRow, errorRow] = rows;
  const offer = h("td", { colspan: FIGURES.length }, hint, progress.element);
  const offerRow = h("tr.wb-unmeasured", {}, h("td", {}, measure), offer);
  const header = h("tr");
  const steps = h("table.wb-table", { "aria-label": "Steps" });
  const table = h("table.wb-figures", {}, header, rows, offerRow);
  const notices = h(".wb-stack.wb-messages");
  const overload = h("span.wb-badge.wb-error");
  const predictedTimeline = labelledTimeline(panel, "Simulated", "warning", overload);
  const measuredTimeline = labelledTimeline(panel, "Measured", "good");
  const timelines = [predictedTimeline.element, measuredTimeline.element];

  function update({ forecast, refusal, typed }) {
    const { predicted, measured, failure } = forecast ?? {};
    const measuring = forecast?.progress !== undefined;
    table.hidden = !forecast;
    overload.hidden = !forecast?.overloaded;
    const why = predicted?.errors ? "requests are turned away" : "the queue keeps growing";
    setText(overload, `Overloaded: ${why}`);
    const unbadged = predicted?.marks.filter((mark) => mark !== "overloaded");
    const columns = columnsFor(predicted);
    refill(header, columns, () => [h("td"), columns.map(([, text]) => h("th.wb-label", {}, text))]);
    showRow(predictedRow, columns, predicted, formatNumber, unbadged);
    showRow(rangeRow, columns, predicted?.ranges, formatRange);
    showRow(measuredRow, columns, measured, formatNumber, measured?.marks);
    showRow(errorRow, columns, measured?.error, signedPercent);
    steps.hidden = !predicted?.steps.length;
    refill(steps, [predicted?.steps, measured?.steps], stepRows);
    enable(measure, !typed && !forecast?.supposed && !measuring);
    progress.element.hidden = !measuring;
    progress.set(forecast?.progress);
    hint.hidden = measuring;
    setText(hint, measureHint(typed, forecast ?? {}));
    const warnings = [predicted, measured].flatMap(warningsOf);
    refill(notices, [refusal, failure, warnings], () => [
      refusal && note("info", refusal),
      failure && note("error", `The measurement failed: ${failure}`),
      warnings.map((text) => note("warning", text)),
    ]);
    predictedTimeline.show(predicted?.timeline);
    measuredTimeline.show(measured?.timeline);
  }
  return { element: h(".wb-stack", {}, table, steps, timelines, notices), update };
}

function columnsFor(figures) {
  if (figures?.first_response) return STREAM_FIGURES;
  const usual = FIGURES.filter(([key]) => key !== "mean_batch_size" || !figures?.steps.length);
  return figures?.padding ? [...usual, ["padding", "Padding, %"]] : usual;
}

/** Each step's simulated figures, with the measured ones in brackets. */
function stepRows([predicted, measured]) {
  const row = (step) => {
    const real = measured?.find(({ name }) => name === step.name);
    const cell = ([, text]) => h("td", {}, text(step), real && ` (measured ${text(real)})`);
    return h("tr", {}, h("td", {}, step.name), STEP_FIGURES.map(cell));
  };
  const labels = ["Step", ...STEP_FIGURES.map(([label]) => label)];
  const heading = labels.map((label) => h("th", {}, label));
  return [h("tr", {}, heading), predicted?.map(row)];
}

function measureHint(typed, { supposed, measured, traffic }) {
  if (supposed) return "The served model does not pad or batch like this, so there is nothing to measure.";
  if (typed) return "The typed-in cost is not this model's, so there is nothing to measure.";
  if (measured) return "An error with a plus sign means that the prediction was too high.";
  return `Run this setting for real, on a private copy of the model (${traffic}).`;
}

function warningsOf(figures) {
  if (!figures) return [];
  const failed = figures.errors ? [`${countOf(figures.errors, "request")} got an error.`] : [];
  return [...figures.notices, ...failed];
}

function signedPercent(share) {
  const percent = Math.round(100 * share);
  return `${percent < 0 ? "−" : "+"}${Math.abs(percent)}%`;
}

function showRow(row, columns, figures, format, marks = []) {
  row.hidden = !figures;
  const texts = columns.map(([key]) => [key, figures?.[key] == null ? "" : format(figures[key])]);
  const label = withMarks(row.ariaLabel, marks);
  refill(row, [label, texts], () => [
    h("th.wb-label", { scope: "row" }, label),
    texts.map(([key, text]) => h("td.wb-stat-value", { "data-figure": key }, text)),
  ]);
}

function labelledTimeline(panel, name, tone, ...more) {
  const controls = [h(`span.wb-badge.wb-${tone}`, {}, name), more];
  const view = timelineView(panel, { height: 130, overview: false, steady: true, controls });
  view.element.dataset.timeline = name;
  let shown = null;
  return {
    element: view.element,
    show(packed) {
      if (packed && packed !== shown) view.show(unpackRecording(packed), { anchor: "middle" });
      view.element.hidden = !packed;
      shown = packed;
    },
  };
}
