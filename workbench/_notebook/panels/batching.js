import { batchingControls } from "./shared/batching_controls.js";
import { chart } from "./shared/chart.js";
import {
  button,
  debugLink,
  fill,
  h,
  messageArea,
  note,
  progressBar,
  refill,
  segmented,
  setText,
  slider,
  stat,
} from "./shared/dom.js";
import { countOf, formatNumber } from "./shared/format.js";
import { loadNotes } from "./shared/load_notes.js";
import { notReady } from "./shared/not_ready.js";
import { definePanel, latestOnly } from "./shared/panel.js";

const CHANGES_LISTED = 3;
const BATCHING_OFF = "Dynamic batching is off. Setting a queue delay or a preferred size turns it on.";
const ENSEMBLE = "An ensemble forms no batches of its own. Choose one of its steps to tune that.";

export default definePanel("batching", (panel) => {
  const messages = messageArea();
  const load = loadControls(panel, messages);
  const charts = trafficCharts(panel);
  const headline = headlineNumbers();
  const applied = h(
    "p.wb-muted.wb-applied",
    { role: "status" },
    "Changes go live at once, and into config.pbtxt.",
  );
  const warnings = h(".wb-stack");
  const gpus = gpuMeters();
  const changes = h("ol.wb-changes", { "aria-label": "Load and config changes" });
  let unsent = {};
  let served = null;

  const configure = latestOnly(async () => {
    const settings = unsent;
    unsent = {};
    messages.clear();
    setText(applied, "Applying…");
    try {
      const { seconds, batching } = await panel.call("configure", settings);
      if (!Object.keys(unsent).length) controls.set(batching);
      setText(applied, `Live in ${formatNumber(1000 * seconds)} ms, and saved in config.pbtxt.`);
    } catch (error) {
      setText(applied, "Not applied.");
      controls.set(served);
      messages.fail(error);
    }
  });
  const controls = batchingControls("onchange", (settings) => {
    Object.assign(unsent, settings);
    configure();
  });

  const side = h(".wb-side.wb-stack", {}, load.element, h("hr"), controls.element, applied);
  const main = h(
    ".wb-stack",
    {},
    headline.element,
    messages.element,
    warnings,
    charts.element,
    changes,
    gpus.element,
  );
  const live = h(".wb-split", {}, side, main);
  const instead = h(".wb-stack");
  fill(panel.body, instead, live);

  return (state) => {
    const { model, traffic, batching } = state;
    live.hidden = model.state !== "READY";
    refill(
      instead,
      [model, state.running],
      () =>
        live.hidden && [
          notReady(panel, model),
          state.running && button("Stop load", () => panel.call("stop").catch(messages.fail)),
        ],
    );
    if (JSON.stringify(batching) !== JSON.stringify(served)) {
      served = batching;
      // While one change is applied the next may be waiting, and the controls show that one.
      if (!Object.keys(unsent).length) controls.set(served);
    }
    if (model.address) {
      controls.element.disabled = true;
      controls.element.hidden = batching?.max_batch_size === undefined;
      setText(applied, `From the statistics of ${model.address}, whose config is read-only here.`);
    }
    load.update(state);
    headline.update(traffic);
    gpus.update(state.gpus);
    charts.update(state.plotly, traffic, batching);
    const shown = [state.load_paused, state.load_error, traffic?.errors, batching?.scheduler];
    refill(warnings, shown, () => [
      loadNotes(state),
      traffic?.errors > 0 &&
        note("warning", `${countOf(traffic.errors, "request")} failed.`, debugLink()),
      batching?.scheduler === null && note("info", BATCHING_OFF),
      batching?.scheduler === "ensemble_scheduling" && note("info", ENSEMBLE),
    ]);
    const listed = marksOf(traffic)
      .slice(-CHANGES_LISTED)
      .map(({ label, text }) => [label, text]);
    refill(changes, listed, () =>
      listed.map(([label, text]) => h("li", {}, h("strong", {}, label), text)),
    );
  };
});

function marksOf(traffic) {
  return (traffic?.changes ?? []).map(({ time, summary, number }) => ({
    x: time,
    label: number,
    text: summary,
  }));
}

function loadControls(panel, messages) {
  let running = false;
  let shown = null;
  const send = latestOnly((start) => {
    const settings = { concurrency: concurrency.get(), protocol: protocol.value };
    messages.clear();
    return (start ? panel.call("start", settings) : panel.call("stop")).catch(messages.fail);
  });
  const restart = () => running && send(true);
  const concurrency = slider("Concurrent clients", [1, 2, 4, 8, 16, 32, 64, 128], String, {
    onchange: restart,
  });
  const protocol = segmented(
    "Protocol",
    [
      ["http", "HTTP"],
      ["grpc", "gRPC"],
    ],
    restart,
  );
  const toggle = button("Start load", () => send(!running), { kind: "primary" });
  toggle.title = "Requests come from another process, for ten minutes at most";
  concurrency.set(8);
  return {
    element: h(".wb-stack", {}, concurrency.element, protocol, toggle),
    update(state) {
      running = state.running;
      protocol.hidden = Boolean(state.model.address);
      setText(toggle, running ? "Stop load" : "Start load");
      toggle.classList.toggle("wb-primary", !running);
      if (!state.load || shown === JSON.stringify(state.load) || send.busy) return;
      shown = JSON.stringify(state.load);
      concurrency.set(state.load.concurrency);
      protocol.value = state.load.protocol;
    },
  };
}

function headlineNumbers() {
  const stats = [
    [stat("Throughput"), "throughput", "req/s"],
    [stat("Latency p50"), "p50_ms", "ms"],
    [stat("Latency p99"), "p99_ms", "ms"],
    [stat("Mean batch"), "mean_batch_size", ""],
  ];
  const pulse = h("span");
  const numbers = h(
    ".wb-stats.wb-grow",
    {},
    stats.map(([each]) => each.element),
  );
  return {
    element: h(".wb-spread.wb-headline", {}, numbers, pulse),
    update(traffic) {
      for (const [each, key, unit] of stats) each.set(formatNumber(traffic?.recent[key]), unit);
      refill(pulse, Boolean(traffic?.live), (live) =>
        h(`span.wb-badge.wb-${live ? "good" : "idle"}`, {}, live ? "Live" : "Idle"),
      );
    },
  };
}

/** Each GPU as a whole, with whatever other programs do on it. */
function gpuMeters() {
  const element = h(".wb-gpus", { role: "group", "aria-label": "GPUs" });
  const meter = (label, fraction, text) => {
    if (fraction == null) return h("span.wb-muted", {}, `${label} not reported`);
    const bar = progressBar(label);
    bar.set(fraction);
    return h("div", {}, h("span.wb-muted", {}, label), " ", text, bar.element);
  };
  const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(1);
  const row = ({ index, name, utilization, memory_used: used, memory_total: total }) => [
    h("div", {}, h("strong", {}, `GPU ${index}`), " ", h("span.wb-muted", {}, name)),
    meter("Use", utilization, `${Math.round(100 * utilization)}%`),
    meter("Memory", total ? used / total : null, `${gibibytes(used)} of ${gibibytes(total)} GiB`),
  ];
  return {
    element,
    update(gpus = []) {
      element.hidden = !gpus.length;
      refill(element, gpus, () => gpus.flatMap(row));
    },
  };
}

function trafficCharts(panel) {
  const make = (title, empty) => chart(panel, title, { empty, height: 132 });
  const throughput = make("Throughput", "Start the load, or send requests from any client");
  const latency = make("Latency", "How long each request takes");
  const split = make("Queue and compute", "Waiting for a batch, against running it");
  const sizes = make("Batch sizes", "How many rows run together");
  const all = [throughput, latency, split, sizes];

  function update(plotly, traffic, batching) {
    if (!traffic) return all.forEach((each) => each.draw(plotly, null));
    const overTime = (columns, lines, extra = {}) => ({
      series: lines.map(([name, key, color]) => ({
        name,
        color,
        x: columns.time,
        y: columns[key],
        cliponaxis: false,
        ...dotsForLonePoints(columns[key]),
        ...extra,
      })),
      x: { range: [-traffic.span, 0], dtick: 10, ticksuffix: " s", hoverformat: ".1f" },
      y: { rangemode: "tozero", hoverformat: ",.3~r" },
      marks: marksOf(traffic),
    });
    const percentiles = [
      ["p50", "p50_ms", 1],
      ["p95", "p95_ms", 3],
      ["p99", "p99_ms", 2],
    ];
    throughput.setSubtitle("requests/s");
    throughput.draw(
      plotly,
      overTime(traffic.server, [["requests/s", "throughput", 1]], { fill: "tozeroy" }),
    );
    const onlyMean = "mean_ms" in traffic.latency;
    const lines = onlyMean ? [["mean", "mean_ms", 1]] : percentiles;
    latency.setSubtitle(`${onlyMean ? "mean " : ""}ms, at the ${traffic.latency_side}`);
    latency.draw(plotly, overTime(traffic.latency, lines));
    split.setSubtitle("ms");
    split.draw(
      plotly,
      overTime(traffic.server, [
        ["queue", "queue_ms", 2],
        ["compute", "compute_ms", 4],
      ]),
    );
    sizes.setSubtitle("latest, by share");
    sizes.draw(plotly, histogram(traffic.batch_sizes, batching?.max_batch_size ?? 0));
  }
  return {
    element: h(
      ".wb-pair",
      {},
      all.map((each) => each.element),
    ),
    update,
  };
}

/** A request between idle moments is a single point, which a line cannot show. */
function dotsForLonePoints(values) {
  const size = values.map((value, at) =>
    value != null && values[at - 1] == null && values[at + 1] == null ? 4 : 0,
  );
  return (
    size.some(Boolean) && {
      mode: "lines+markers",
      marker: { size, opacity: 1, line: { width: 0 } },
    }
  );
}

function histogram(counts, maximum) {
  const x = Object.keys(counts).map(Number);
  const total = Object.values(counts).reduce((sum, count) => sum + count, 0);
  // The axis grows in powers of two, so that it holds still while sizes come and go.
  const widest = Math.max(Math.min(maximum, 8), 2 ** Math.ceil(Math.log2(Math.max(4, ...x))));
  return {
    series: [
      {
        type: "bar",
        name: "batches",
        color: 1,
        width: 0.8,
        x,
        y: x.map((size) => counts[size] / total),
      },
    ],
    x: { range: [0.4, widest + 0.6], dtick: Math.ceil(widest / 8) },
    y: { rangemode: "tozero", tickformat: ".0%" },
  };
}
