// A pipeline as a graph: a card of figures for each step, and arrows for what waits for what.

import { SVG_NAMESPACE, h } from "./dom.js";
import { formatNumber, formatPercent } from "./format.js";
import { formatSpan } from "./timeline_data.js";

const CARD = { width: 184, height: 96, across: 220, down: 106 };

/** `steps` each follow those that they wait for. `limit` names the step or model that limits. */
export function pipelineGraph(steps, limit) {
  const nodes = placeSteps(steps);
  const width = Math.max(...nodes.map(({ x }) => x)) + CARD.width;
  const height = Math.max(...nodes.map(({ y }) => y)) + CARD.height;
  const arrows = svgElement("svg", { width, height, "aria-hidden": "true" });
  for (const node of nodes) arrows.append(...node.sources.map((source) => stepArrow(source, node)));
  const limits = ({ name, model }) => name === limit || (model === limit && name !== "");
  const cards = nodes.map((node) => stepCard(node, limits(node)));
  const style = `width: ${width}px; height: ${height}px`;
  const label = { role: "list", "aria-label": "Steps of the pipeline" };
  return h(".wb-graph", {}, h("div", { style, ...label }, arrows, cards));
}

/** A step stands to the right of its sources, in a row that no other card or long arrow takes. */
function placeSteps(steps) {
  const nodes = new Map();
  for (const step of steps) {
    const names = step.after.length ? step.after : [step.caller];
    const direct = names.map((name) => nodes.get(name)).filter(Boolean);
    const earlier = new Set(direct.flatMap((node) => [...node.earlier]));
    // An arrow that a longer way implies would only cross the cards between.
    const sources = direct.filter((node) => !earlier.has(node));
    const column = Math.max(0, ...direct.map((node) => node.column + 1));
    for (const source of sources) source.reach = Math.max(source.reach, column - 1);
    const place = { sources, column, reach: column, earlier: new Set([...earlier, ...direct]) };
    nodes.set(step.name, { ...step, ...place });
  }
  const placed = [];
  const isCalled = (node) => Number(Boolean(node.caller));
  for (const node of [...nodes.values()].sort((one, other) => isCalled(one) - isCalled(other))) {
    const beside = placed.filter(({ column, reach }) => column <= node.reach && reach >= node.column);
    node.row = node.sources.length ? Math.min(...node.sources.map(({ row }) => row)) : 0;
    while (beside.some(({ row }) => row === node.row)) node.row++;
    placed.push(Object.assign(node, { x: node.column * CARD.across, y: node.row * CARD.down }));
  }
  return [...nodes.values()];
}

function svgElement(name, attributes) {
  const element = document.createElementNS(SVG_NAMESPACE, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

function stepArrow(source, node) {
  const [from, to] = [source.y + CARD.height / 2, node.y + CARD.height / 2];
  const [bend, end] = [node.x - CARD.across + CARD.width, node.x - 2];
  const curve = `C ${bend + 22} ${from} ${end - 28} ${to} ${end - 6} ${to}`;
  const head = `H ${end} M ${end - 5} ${to - 4} l 5 4 l -5 4`;
  const d = `M ${source.x + CARD.width} ${from} H ${bend} ${curve} ${head}`;
  return svgElement("path", { d, class: node.after.length ? "wb-after" : "wb-called" });
}

function stepCard(node, limits) {
  const { model, x, y, queue_ms, compute_ms, mean_batch_size, busy, calls } = node;
  const name = node.name || model;
  // A card has room only for the end of "outer (2)/inner", and for which use of `outer` it is in.
  const own = name.split("/").at(-1);
  const uses = name.match(/\(\d+\)(?=\/)/g);
  const span = (ms) => (ms === undefined ? null : formatSpan(1000 * ms));
  const figures = [
    ["Queue", span(queue_ms)],
    ["Compute", span(compute_ms)],
    ["Batch", formatNumber(mean_batch_size)],
    ["Busy", formatPercent(busy, 0)],
  ].map(([label, value]) => h("div", { "data-figure": label }, h("span", {}, label), value ?? "–"));
  const style =
    `left: ${x}px; top: ${y}px; width: ${CARD.width}px; height: ${CARD.height}px; ` +
    `--wb-busy: ${100 * (busy ?? 0)}%`;
  const waits = node.after.length ? `, after ${node.after.join(" and ")}` : "";
  return h(
    limits ? ".wb-step.wb-limit" : ".wb-step",
    { style, role: "listitem", "data-step": name, title: `${name}: the model ${model}${waits}` },
    h(
      "p",
      {},
      h("strong", {}, own),
      uses && h("span.wb-muted", {}, uses.join("")),
      calls > 1.05 && h("span.wb-muted", {}, `×${formatNumber(calls)}`),
      limits && h("span.wb-limits", {}, "Limit"),
    ),
    figures,
  );
}
