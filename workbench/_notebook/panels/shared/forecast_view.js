// A prediction's figures and timeline, over those of the measurement that checks it.

import { button, enable, h, note, progressBar, refill } from "./dom.js";
import { countOf, formatNumber, withMarks } from "./format.js";
import { unpackRecording } from "./timeline_data.js";
import { timelineView } from "./timeline_view.js";

const FIGURES = [
  ["throughput", "Requests/s"],
  ["mean", "Mean, ms"],
  ["p50", "p50, ms"],
  ["p99", "p99, ms"],
  ["mean_batch_size", "Mean batch"],
];

/** `update(state)` takes the simulator panel's state. */
export function forecastView(panel, onMeasure) {
  const measure = button("Measure", onMeasure, { kind: "primary" });
  measure.classList.add("wb-small");
  const progress = progressBar("Measuring");
  const hint = h("span.wb-muted");
  const rowOf = (name) => h("tr", { "aria-label": name });
  const [predictedRow, measuredRow, errorRow] = ["Simulated", "Measured", "Error"].map(rowOf);
  const offer = h("td", { colspan: FIGURES.length }, hint, progress.element);
  const offerRow = h("tr.wb-unmeasured", {}, h("td", {}, measure), offer);
  const header = h(
    "tr",
    {},
    h("td"),
    FIGURES.map(([, label]) => h("th.wb-label", {}, label)),
  );
  const table = h("table.wb-figures", {}, header, predictedRow, measuredRow, errorRow, offerRow);
  const notices = h(".wb-stack.wb-messages");
  const overload = h("span.wb-badge.wb-error", {}, "Overloaded: the queue keeps growing");
  const predictedTimeline = labelledTimeline(panel, "Simulated", "warning", overload);
  const measuredTimeline = labelledTimeline(panel, "Measured", "good");
  const timelines = [predictedTimeline.element, measuredTimeline.element];

  function update({ forecast, refusal, typed }) {
    const { predicted, measured, failure } = forecast ?? {};
    const measuring = forecast?.progress !== undefined;
    table.hidden = !forecast;
    overload.hidden = !forecast?.overloaded;
    const unbadged = predicted?.marks.filter((mark) => mark !== "overloaded");
    showRow(predictedRow, predicted, formatNumber, unbadged);
    showRow(measuredRow, measured, formatNumber, measured?.marks);
    showRow(errorRow, measured?.error, signedPercent);
    enable(measure, !typed && !measuring);
    progress.element.hidden = !measuring;
    progress.set(forecast?.progress);
    hint.hidden = measuring;
    refill(hint, [typed, Boolean(measured), forecast?.traffic], () =>
      measureHint(typed, measured, forecast?.traffic),
    );
    const warnings = [predicted, measured].flatMap(warningsOf);
    refill(notices, [refusal, failure, warnings], () => [
      refusal && note("info", refusal),
      failure && note("error", `The measurement failed: ${failure}`),
      warnings.map((text) => note("warning", text)),
    ]);
    predictedTimeline.show(predicted?.timeline);
    measuredTimeline.show(measured?.timeline);
  }
  return { element: h(".wb-stack", {}, table, timelines, notices), update };
}

function measureHint(typed, measured, traffic) {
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

function showRow(row, figures, format, marks = []) {
  row.hidden = !figures;
  const texts = FIGURES.map(([key]) => [key, figures?.[key] == null ? "" : format(figures[key])]);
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
