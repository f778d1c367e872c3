// Plotly charts in the panels' own colours. Titles and legends are plain page text.

import { pause } from "./connection.js";
import { h, refill, setText } from "./dom.js";
import { latestOnly, repliesArrived } from "./panel.js";
import { keepPainted, themeOf } from "./theme.js";

const PLOTLY = Symbol.for("workbench.plotly");
const GAP_MS = 16;
const YIELD_TO_REPLIES_MS = 200;
const LETTER_PIXELS = 7;
const AXIS_PIXELS = 70; // of a chart's width, at most

/** One copy serves the whole page. `reference` is from `assets.plotly_reference()`. */
function loadPlotly(host, reference) {
  globalThis[PLOTLY] ??= (async () => {
    const gzipped = (await host.getModel(reference)).get("gzipped");
    const stream = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
    const source = await new Response(stream).blob();
    const parts = ["const module = { exports: {} };\n", source, "\nexport default module.exports;"];
    const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
    return (await import(url).finally(() => URL.revokeObjectURL(url))).default;
  })().catch((error) => {
    delete globalThis[PLOTLY];
    throw error;
  });
  return globalThis[PLOTLY];
}

let lastTurn = Promise.resolve();

/** Charts draw one at a time, and let input and the replies that a person waits for go first. */
function ownTurn() {
  return (lastTurn = lastTurn
    .then(() => pause(GAP_MS))
    .then(() => repliesArrived(YIELD_TO_REPLIES_MS)));
}

/** Plotly reads a subset of HTML in labels, so any text in one goes through this. */
export function plotlyText(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/**
 * A titled chart. `draw(reference, figure)` takes `{series, x, y, marks, layout}`, or null for
 * the empty state. A series is a plotly trace whose `color` is 1 to 4; `x` and `y` are plotly
 * axes; marks are `{x, label, text}`, in order, and need `x.range`. The legend shows once there
 * are `legendFrom` series.
 */
export function chart(panel, title, { empty, height = 150, legendFrom = 2 }) {
  const plot = h(".wb-plot", { role: "img", "aria-label": `${title} chart` });
  const placeholder = h(".wb-placeholder", {}, empty);
  const legend = h(".wb-legend");
  const subtitle = h("span.wb-muted");
  const element = h(
    ".wb-card.wb-chart",
    { "data-chart": title },
    h(".wb-spread", {}, h("span", {}, h("strong", {}, title), " ", subtitle), legend),
    h(".wb-plot-area", { style: `height: ${height}px` }, plot, placeholder),
  );
  let reference = null;
  let figure = null;
  let Plotly = null;

  const paint = latestOnly(async () => {
    try {
      if (figure && plot.clientWidth) Plotly ??= await loadPlotly(panel.host, reference);
      await ownTurn();
      if (panel.signal.aborted) return;
      if (!figure) Plotly?.purge(plot);
      else if (Plotly && plot.clientWidth) await Plotly.react(plot, themed(figure, plot));
      setText(placeholder, figure ? "" : empty);
    } catch (error) {
      setText(placeholder, `The chart could not be drawn: ${error.message}`);
    }
  });

  keepPainted(panel, plot, paint);
  panel.signal.addEventListener("abort", () => Plotly?.purge(plot));

  return {
    element,
    setSubtitle: (text) => setText(subtitle, text),
    draw(plotlyReference, next) {
      if (JSON.stringify(next) === JSON.stringify(figure)) return;
      [reference, figure] = [plotlyReference, next];
      if (figure && !Plotly) setText(placeholder, "Drawing…");
      const keys = figure?.series.length >= legendFrom ? figure.series : [];
      refill(
        legend,
        keys.map(({ name, color }) => [name, color]),
        (entries) =>
          entries.map(([name, color]) =>
            h("span", { style: `--wb-key: var(--wb-series-${color})`, title: name }, name),
          ),
      );
      paint();
    },
  };
}

function themed({ series, x = {}, y = {}, marks = [], layout = {} }, plot) {
  const { token, font } = themeOf(plot);
  const axis = { fixedrange: true, zeroline: false, gridcolor: token("grid"), automargin: true };
  const data = series.map(({ color, name, ...trace }) => {
    const ink = token(`series-${color}`);
    return {
      mode: "lines",
      fillcolor: `${ink}30`,
      ...trace,
      name: plotlyText(name),
      line: { color: ink, width: 1.75, ...trace.line },
      marker: { color: ink, size: 5, ...trace.marker },
    };
  });
  return {
    // Plotly writes into what it is given.
    data: structuredClone(data),
    config: { displayModeBar: false },
    layout: {
      width: plot.clientWidth,
      height: plot.clientHeight,
      margin: { l: 40, r: 12, t: 16, b: 20 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: token("surface"),
      font: { family: font, size: 10.5, color: token("muted") },
      showlegend: false,
      hovermode: "x unified",
      hoverlabel: {
        bgcolor: token("surface"),
        bordercolor: token("grid"),
        font: { color: token("text"), size: 11 },
      },
      xaxis: {
        ...axis,
        showgrid: false,
        spikethickness: 1,
        ticklabelstandoff: 3,
        ...structuredClone(x),
      },
      yaxis: { ...axis, nticks: 5, ticklabelstandoff: 4, ...structuredClone(y) },
      shapes: marks.length ? [markLines(marks, token("muted"))] : [],
      annotations: legible(marks, x.range, plot.clientWidth).map((mark) => ({
        x: mark.x,
        yref: "paper",
        y: 1,
        yanchor: "bottom",
        showarrow: false,
        text: plotlyText(mark.label),
        hovertext: plotlyText(mark.text),
        font: { color: token("text") },
      })),
      ...layout,
    },
  };
}

/** One shape for all, since each costs Plotly a millisecond in every drawing. */
function markLines(marks, color) {
  const path = marks.map(({ x }) => `M${x.toFixed(2)},0L${x.toFixed(2)},1`).join("");
  return { type: "path", path, yref: "paper", line: { color, width: 1, dash: "dot" } };
}

/** Of labels that would print over each other, the latest. */
function legible(marks, range, width) {
  const kept = [];
  for (const mark of marks.toReversed()) {
    const [next] = kept;
    const pixels = next && ((width - AXIS_PIXELS) * (next.x - mark.x)) / (range[1] - range[0]);
    if (!next || pixels >= LETTER_PIXELS * (String(next.label).length + 1)) kept.unshift(mark);
  }
  return kept;
}
