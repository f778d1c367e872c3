import { chart, plotlyText } from "./shared/chart.js";
import {
  button,
  emptyState,
  enable,
  fill,
  h,
  messageArea,
  note,
  progressBar,
  refill,
  segmented,
  setOptions,
  setText,
} from "./shared/dom.js";
import { countOf, formatNumber, withMarks } from "./shared/format.js";
import { notReady } from "./shared/not_ready.js";
import { definePanel } from "./shared/panel.js";

const LINE_COLORS = 8;
const FIGURES = [
  ["Requests/s", "throughput"],
  ["p50 ms", "p50"],
  ["p99 ms", "p99"],
  ["Mean batch", "mean_batch_size"],
  ["Failed", "errors"],
];

export default definePanel("runs", (panel) => {
  const messages = messageArea();
  const act = (action, args) => {
    messages.clear();
    return panel.call(action, args).catch(messages.fail);
  };
  const measure = measureControls(act);
  const files = fileControls(act, messages);
  const charts = overlayCharts(panel);
  const table = h(".wb-scroll");
  const instead = h(".wb-stack");
  const failure = h(".wb-stack");
  const toolbar = h(".wb-row", {}, measure.element, h("span.wb-grow"), files.element);
  const reasons = h(".wb-stack");
  const results = h(".wb-stack", {}, charts.element, table, reasons);
  fill(panel.body, toolbar, measure.progress, messages.element, failure, instead, results);

  return (state) => {
    const { model, lines } = state;
    measure.update(state);
    files.update(state);
    results.hidden = !lines.length;
    refill(failure, [state.failure, state.dropped, lines], () => [
      state.failure && note("error", state.failure),
      failedNote(lines),
      state.dropped > 0 &&
        note(
          "info",
          `${countOf(state.dropped, "older run")} made way, as ${state.kept} measured runs are ` +
            "kept. Save writes those that are here to a file.",
        ),
    ]);
    refill(instead, [results.hidden, model], () => results.hidden && noRunsYet(panel, state));
    refill(table, lines, () => runsTable(lines, act));
    refill(reasons, lines, () => markNotes(lines));
    charts.update(state);
  };
});

function failedNote(lines) {
  const failed = (points) => points.reduce((sum, point) => sum + point.errors, 0);
  const texts = lines
    .filter(({ points }) => failed(points))
    .map(({ name, points }) => `${countOf(failed(points), "request")} failed in ${name}.`);
  const caveat = "The charts show only the requests that succeeded.";
  return texts.length > 0 && note("warning", [...texts, caveat].join(" "));
}

function noRunsYet(panel, { model, levels }) {
  if (!model) return emptyState("No runs", "Open a saved file to see its runs here.");
  if (model.state !== "READY") return notReady(panel, model);
  return emptyState(
    "No runs yet",
    `Measure sends load from ${levels.join(", ")} clients in turn. Then change the batching and ` +
      "measure again to see both side by side. Benchmarks run in cells appear here too.",
    panel.link("Batching", "batching"),
  );
}

function measureControls(act) {
  let running = false;
  const name = h("input.wb-input", { "aria-label": "Name", placeholder: "Name", size: 12 });
  const seconds = h("input.wb-input", {
    type: "number",
    min: 1,
    "aria-label": "Seconds",
    placeholder: "Seconds",
    title: "For each number of clients. Left empty, each runs until its figures settle",
    style: "width: 90px",
  });
  const toggle = button(
    "Measure",
    async () => {
      await (running ? act("stop") : act("measure", { name: name.value, seconds: seconds.valueAsNumber || null }));
      name.value = "";
    },
    { kind: "primary" },
  );
  const bar = progressBar("Measuring");
  const doing = h("span.wb-muted", { role: "status" });
  const element = h(".wb-row", {}, toggle, name, seconds, doing);
  return {
    element,
    progress: bar.element,
    update({ model, progress, stage }) {
      running = progress !== null;
      element.hidden = !model;
      bar.element.hidden = !running;
      bar.set(progress);
      setText(doing, stage ?? "");
      setText(toggle, running ? "Stop" : "Measure");
      toggle.classList.toggle("wb-primary", !running);
      enable(toggle, running || model?.state === "READY");
    },
  };
}

function fileControls(act, messages) {
  const saver = (label, kind) =>
    button(label, async () => {
      const path = await act("save", { kind });
      if (path) messages.show(note("good", `Saved as ${path}`));
    });
  const savers = [saver("Save", "run"), saver("Export CSV", "csv")];
  const choice = h("select.wb-input", { "aria-label": "Saved file", style: "max-width: 200px" });
  const open = button("Open", async () => {
    const name = choice.value;
    const added = await act("open", { name });
    if (added === 0) messages.show(note("info", `The runs of ${name} are here already.`));
    if (added) messages.show(note("good", `Opened ${countOf(added, "run")} from ${name}.`));
  });
  return {
    element: h(".wb-row", {}, savers, choice, open),
    update({ lines, files }) {
      for (const each of savers) enable(each, lines.length > 0);
      choice.hidden = open.hidden = !files.length;
      setOptions(
        choice,
        files.map((file) => [file, file]),
      );
    },
  };
}

function lineColor(index) {
  return (index % LINE_COLORS) + 1;
}

/** Says what a sign on a chart stands for, if any of these points has it. */
function markKey(sign, points) {
  const marks = [...new Set(points.flatMap((point) => point.marks))];
  return marks.length ? `${sign} = ${marks.join(" or ")}` : null;
}

function overlayCharts(panel) {
  let state = null;
  const options = { empty: "", height: 210, legendFrom: 1 };
  const frontier = chart(panel, "Latency against throughput", options);
  const spread = chart(panel, "Latency distribution", options);
  const measures = ["p99", "p50", "mean"].map((key) => [key, key]);
  const measure = segmented("Latency", measures, draw);
  const level = h("select.wb-input", { "aria-label": "Traffic", onchange: draw });

  function draw() {
    const { lines, plotly, percents } = state;
    if (!lines.length || !plotly) return;
    const styled = (name, index) => ({
      name,
      color: lineColor(index),
      line: { dash: index < LINE_COLORS ? "solid" : "dot" },
    });
    const axis = (text) => ({ rangemode: "tozero", title: { text, standoff: 4 } });
    const layout = { hovermode: "closest" };
    const isMarked = (point) => point.marks.length > 0;
    const all = lines.flatMap(({ points }) => points);
    frontier.setSubtitle(markKey("✕", all) ?? "lower right is better");
    frontier.draw(plotly, {
      series: lines.map(({ name, points }, index) => ({
        ...styled(name, index),
        mode: "lines+markers",
        marker: {
          size: points.map((point) => (isMarked(point) ? 11 : 7)),
          symbol: points.map((point) => (isMarked(point) ? "x" : "circle")),
          opacity: 1,
          line: { width: 0 },
        },
        cliponaxis: false,
        x: points.map((point) => point.throughput),
        y: points.map((point) => point[measure.value]),
        text: points.map(
          (point) => `${plotlyText(name)}<br>${plotlyText(withMarks(point.traffic, point.marks))}`,
        ),
        hovertemplate: "%{text}<br>%{x:,.0f} requests/s, %{y:.3~r} ms<extra></extra>",
      })),
      x: axis("requests/s"),
      y: axis(`${measure.value} latency, ms`),
      layout,
    });
    const shown = all.filter((point) => point.traffic === level.value);
    spread.setSubtitle(markKey("dashed", shown) ?? "further left is better");
    spread.draw(plotly, {
      series: lines.flatMap(({ name, points }, index) =>
        points
          .filter((point) => point.traffic === level.value)
          .map((point) => ({
            ...styled(withMarks(name, point.marks), index),
            ...(isMarked(point) && { line: { dash: "dash" } }),
            x: point.spread,
            y: percents,
            text: percents.map(() => plotlyText(withMarks(name, point.marks))),
            hovertemplate: "%{text}<br>%{y}% within %{x:.3~r} ms<extra></extra>",
          })),
      ),
      x: axis("latency, ms"),
      y: { ...axis("answered by then"), range: [0, 102], dtick: 25, ticksuffix: "%" },
      layout,
    });
  }

  const column = (control, { element }) =>
    h(".wb-stack", { style: "gap: 6px" }, element, h(".wb-row.wb-choices", {}, control));
  return {
    element: h(".wb-pair", {}, column(measure, frontier), column(level, spread)),
    update(next) {
      state = next;
      const levels = [...new Set(next.lines.flatMap(({ points }) => points.map((p) => p.traffic)))];
      const chosen = levels.includes(level.value) ? level.value : levels[levels.length >> 1];
      setOptions(
        level,
        levels.map((each) => [each, each]),
      );
      level.value = chosen;
      draw();
    },
  };
}

function runsTable(lines, act) {
  const header = h(
    "tr",
    {},
    h("th", {}, "Name"),
    h("th", {}, "Traffic"),
    FIGURES.map(([label]) => h("th.wb-figure", {}, label)),
    h("th"),
  );
  const body = (line, index) => {
    const rowspan = line.points.length;
    const remove = button("Remove", () => act("remove", { name: line.name }), {
      kind: "link",
      "aria-label": `Remove ${line.name}`,
    });
    const rows = line.points.map((point, at) =>
      h(
        "tr",
        {},
        at === 0 && h("td.wb-name", { rowspan }, nameCell(line, index, act)),
        h("td", {}, point.traffic, badges(point)),
        FIGURES.map(([, key]) => figureCell(point, key)),
        at === 0 && h("td", { rowspan }, remove),
      ),
    );
    return h("tbody", {}, rows);
  };
  return h("table.wb-table", {}, h("thead", {}, header), lines.map(body));
}

function figureCell(point, key) {
  const failed = key === "errors" && point.errors > 0;
  return h(failed ? "td.wb-figure.wb-failed" : "td.wb-figure", {}, formatNumber(point[key]) ?? "–");
}

function badges({ marks, notices }) {
  const title = notices.join(" ");
  const labels = marks.length || !title ? marks : ["note"];
  return labels.map((label) => [" ", h("span.wb-badge.wb-warning", { title }, label)]);
}

/** Why each marked run is marked. A tooltip alone would be missed. */
function markNotes(lines) {
  return lines.flatMap(({ name, points }) =>
    points
      .filter(({ marks, notices }) => marks.length && notices.length)
      .map(({ traffic, notices }) =>
        h("p.wb-muted", {}, `${name}, ${traffic}: ${notices.join(" ")}`),
      ),
  );
}

function nameCell({ name, points }, index, act) {
  const input = h("input.wb-input.wb-grow", {
    value: name,
    "aria-label": `Name of ${name}`,
    "data-key": `name-${index}`,
    onblur: rename,
    onkeydown: ({ key }) => key === "Enter" && rename(),
  });
  async function rename() {
    if (input.readOnly || input.value === name) return;
    input.readOnly = true;
    await act("rename", { name, to: input.value });
    // Only seen if it was refused; otherwise the table is built anew.
    Object.assign(input, { value: name, readOnly: false });
  }
  const swatch = h("span.wb-swatch", { style: `--wb-key: var(--wb-series-${lineColor(index)})` });
  const models = [...new Set(points.map((point) => point.model))].join(", ");
  return [
    h(".wb-spread", {}, swatch, input),
    h("p.wb-muted", {}, [models, points[0].batching].filter(Boolean).join(" · ")),
  ];
}
