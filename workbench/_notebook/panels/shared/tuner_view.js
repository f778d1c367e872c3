// A tuning job: its progress, every config that it tried, and the winner as a diff.

import { chart, plotlyText } from "./chart.js";
import { button, h, messageArea, note, progressBar, refill, setText } from "./dom.js";
import { formatNumber, formatRange, withMarks } from "./format.js";

/**
 * `update(plotly, search)` takes what `Search.describe` gives. Its buttons call the actions
 * `stop_tuning` and `apply_winner`.
 */
export function tunerView(panel) {
  const messages = messageArea();
  const act = (name) => () => {
    messages.clear();
    return panel.call(name).catch(messages.fail);
  };
  const title = h("strong");
  const stop = button("Stop", act("stop_tuning"), { kind: "small" });
  const progress = progressBar("Tuning");
  const stage = h("p.wb-muted", { role: "status" });
  const plot = chart(panel, "Throughput against latency", {
    empty: "Each config will be a point here",
    height: 250,
  });
  const outcome = h(".wb-stack");
  const parts = [h(".wb-spread", {}, title, stop), progress.element, stage, plot.element, outcome];
  return {
    element: h(".wb-stack.wb-tuner-view", {}, parts, messages.element),
    update(plotly, search) {
      setText(title, search.title);
      stop.hidden = progress.element.hidden = stage.hidden = !search.running;
      progress.set(search.progress);
      setText(stage, search.stage ?? "");
      const marked = search.points.some(({ marks }) => Object.values(marks).flat().length);
      const unsure = search.points.some((point) => mayMiss(point, search.budget_ms));
      const keys = [
        unsure && "○ = its range reaches over the budget",
        marked && "✕ = marked, so it meets no budget",
      ];
      plot.setSubtitle(keys.filter(Boolean).join("; "));
      plot.draw(plotly, frontierFigure(search));
      const { verdict, rows, failure, applied } = search;
      refill(outcome, [verdict, rows, failure, applied], () =>
        tuningOutcome(search, act("apply_winner")),
      );
    },
  };
}

function tuningOutcome(search, apply) {
  const { verdict, notices, header, rows, diff, applied } = search;
  if (search.stopped_early) return note("info", "Stopped before any config was tried.");
  if (search.failure) return note("error", search.failure);
  if (!verdict) return null;
  const cells = (tag, row) => row.map((cell) => h(tag, {}, cell));
  const body = rows.map((row) => h("tr", { "data-role": row[0] }, cells("td", row)));
  const action = applied
    ? h("span.wb-badge.wb-good", {}, "Applied")
    : button("Apply the winner", apply, { kind: "primary" });
  const offer = h(
    ".wb-card.wb-stack.wb-offer",
    {},
    h(".wb-spread", {}, h("strong", {}, "The winner, as a change to config.pbtxt"), action),
    h("pre", {}, diff.map(changedLine)),
  );
  return [
    note(diff.length ? "good" : "info", verdict),
    notices.map((text) => note("warning", text)),
    h(".wb-finalists", {}, h("table.wb-table", {}, h("tr", {}, cells("th", header)), body)),
    diff.length > 0 && offer,
  ];
}

function changedLine(line) {
  if (line.startsWith("+++ ")) return h("strong", {}, `${line.slice(4)}\n`);
  const hunk = line.match(/^@@ .* \+(\d+)/);
  if (hunk) return h(".wb-muted", {}, `Line ${hunk[1]}`);
  return h({ "+": ".wb-good", "-": ".wb-error" }[line[0]] ?? "div", {}, line);
}

function frontierFigure({ points: all, budget_ms: budget }) {
  const points = all.filter((point) => point.simulated[0] > 0);
  if (!points.length) return null;
  const dots = (name, color, chosen, key, extra) => ({
    name,
    color,
    mode: "markers",
    x: chosen.map((point) => point[key][0]),
    y: chosen.map((point) => point[key][1]),
    text: chosen.map((point) => plotlyText(withMarks(point.config, point.marks[key]))),
    customdata: chosen.map((point) => (key === "simulated" ? bracketed(point.range_ms) : "")),
    hovertemplate:
      `%{text}<br>${key}: %{y:,.0f} requests/s, p99 %{x:.3~r} ms%{customdata}` + "<extra></extra>",
    ...extra,
  });
  const frontier = points
    .filter((point) => point.frontier)
    .sort((one, other) => one.simulated[0] - other.simulated[0]);
  const measured = points.filter((point) => point.measured?.[0] > 0);
  const latencies = [...points.map((p) => p.simulated[0]), ...measured.map((p) => p.measured[0])];
  const [low, high] = [Math.min(budget, ...latencies) / 1.3, Math.max(budget, ...latencies) * 1.3];
  const fastest = Math.max(...points.flatMap((p) => [p.simulated[1], p.measured?.[1] ?? 0]));
  const ticks = roundValuesBetween(low, high);
  return {
    series: [
      dots("simulated", 1, points, "simulated", {
        marker: { size: 6, opacity: 0.4, symbol: simulatedSymbols(points, budget) },
      }),
      staircase(frontier, high, budget),
      dots("measured", 2, measured, "measured", {
        marker: { size: 11, symbol: measured.map(measuredSymbol) },
      }),
    ].slice(0, measured.length ? 3 : 2),
    x: {
      type: "log",
      range: [low, high].map(Math.log10),
      tickvals: ticks,
      ticktext: ticks.map(formatNumber),
      title: { text: "p99 latency, ms", standoff: 4 },
    },
    y: { range: [0, 1.25 * fastest], title: { text: "requests/s", standoff: 6 } },
    layout: {
      hovermode: "closest",
      shapes: [...budgetShapes(budget, high), ...measured.map(errorLine)],
      annotations: [budgetLabel(budget), ...points.filter((point) => point.role).map(roleLabel)],
    },
  };
}

function bracketed(ends) {
  const text = formatRange(ends);
  return text && ` (${text})`;
}

/** Whether it lies on the good side of the budget's line, though its range does not. */
function mayMiss({ simulated: [p99], range_ms: [, high], marks }, budget) {
  return !marks.simulated.length && p99 <= budget && high > budget;
}

function simulatedSymbols(points, budget) {
  const circle = (point) => (mayMiss(point, budget) ? "circle-open" : "circle");
  return points.map((point) => (point.marks.simulated.length ? "x" : circle(point)));
}

function measuredSymbol({ marks }) {
  return marks.measured.length ? "x" : "diamond";
}

/** The most throughput to be had within each latency. */
function staircase(frontier, high, budget) {
  const [x, y] = [0, 1].map((axis) => frontier.map((point) => point.simulated[axis]));
  return {
    name: "frontier",
    color: 1,
    x: [...x, high],
    y: [...y, y.at(-1)],
    mode: "lines+markers",
    line: { shape: "hv" },
    marker: {
      size: [...x.map(() => 9), 0],
      symbol: simulatedSymbols(frontier, budget),
      opacity: 1,
      line: { width: frontier.map((point) => (mayMiss(point, budget) ? 1.5 : 0)) },
    },
    hoverinfo: "skip",
  };
}

function roundValuesBetween(low, high) {
  const leading = high / low > 300 ? [1] : high / low > 8 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  const values = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
    values.push(...leading.map((each) => each * 10 ** power));
  }
  return values.filter((value) => value >= low && value <= high);
}

// These colours are plain, since they have to read on both themes.
const BUDGET_RED = "#e05252";
const LINK_GREY = "#8a909a";

function budgetShapes(budget, high) {
  const tall = { x0: budget, yref: "paper", y0: 0, y1: 1 };
  return [
    { ...tall, type: "rect", x1: high, fillcolor: BUDGET_RED, opacity: 0.07, line: { width: 0 } },
    { ...tall, type: "line", x1: budget, line: { color: BUDGET_RED, width: 1.5, dash: "dash" } },
  ];
}

/** Joins a config's simulated point to its measured one. */
function errorLine({ simulated: [x0, y0], measured: [x1, y1] }) {
  return { type: "line", x0, y0, x1, y1, line: { color: LINK_GREY, width: 1, dash: "dot" } };
}

function budgetLabel(budget) {
  return {
    text: `budget ${formatNumber(budget)} ms`,
    x: Math.log10(budget),
    yref: "paper",
    y: 1,
    yanchor: "bottom",
    showarrow: false,
    font: { color: BUDGET_RED, size: 11 },
  };
}

function roleLabel({ role, measured, simulated }) {
  const [latency, y] = measured ?? simulated;
  const arrow = { ax: role === "winner" ? -30 : 30, ay: -26, standoff: 6, arrowwidth: 1 };
  return { text: `<b>${role}</b>`, x: Math.log10(latency), y, arrowcolor: LINK_GREY, ...arrow };
}
