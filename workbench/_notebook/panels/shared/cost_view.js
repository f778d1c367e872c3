// A cost curve, drawn against what the same rows would cost one at a time.

import { chart } from "./chart.js";
import { h, refill, stat } from "./dom.js";
import { formatNumber } from "./format.js";

/** `update(plotly, cost)` takes what `describe_cost` gives. `editor` goes beside the chart. */
export function costView(panel, editor = null) {
  const curve = chart(panel, "Cost of a batch", { empty: "", height: 190 });
  const gain = stat("Best gain from batching");
  const alone = stat("One row alone");
  const notes = h(".wb-stack");
  const beside = h(".wb-stack", {}, editor, h(".wb-pair", {}, gain.element, alone.element), notes);
  return {
    element: h(".wb-cost-view", {}, curve.element, beside),
    update(plotly, cost) {
      gain.set(`${cost.best_gain.toFixed(1)}×`, `at batch ${cost.best_size}`);
      alone.set(formatNumber(cost.alone_ms), "ms");
      refill(notes, cost.notes, () => cost.notes.map((text) => h("p.wb-muted", {}, text)));
      curve.setSubtitle(cost.measured ? "ms, measured" : "ms, typed in");
      curve.draw(plotly, costFigure(cost));
    },
  };
}

function costFigure({ sizes, ms, alone_ms, by_length }) {
  const [widest, tallest] = [sizes.at(-1), 1.15 * Math.max(...ms, ...by_length.flatMap(([, y]) => y))];
  const gains = sizes.map((size, at) => (size * alone_ms) / ms[at]);
  return {
    series: [
      {
        name: "together",
        color: 1,
        x: sizes,
        y: ms,
        customdata: gains,
        mode: "lines+markers",
        hovertemplate: "%{x} rows take %{y:.3~r} ms, a gain of %{customdata:.1f}×<extra></extra>",
      },
      {
        name: "one by one",
        color: 2,
        x: [0, widest],
        y: [0, widest * alone_ms],
        line: { dash: "dot" },
        hoverinfo: "skip",
      },
      ...[by_length[0], by_length.at(-1)].filter(Boolean).map(([length, y], at) => ({
        name: `length ${length}`,
        color: 3 + at,
        x: sizes,
        y,
        line: { width: 1 },
        hovertemplate: `%{x} rows of length ${length} take %{y:.3~r} ms<extra></extra>`,
      })),
    ],
    x: { range: [0, 1.04 * widest], title: { text: "rows in the batch", standoff: 4 } },
    y: { range: [0, tallest] },
    layout: { hovermode: "closest" },
  };
}
