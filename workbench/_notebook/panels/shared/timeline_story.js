// The words under the timeline: about one batch, or about all of them.

import { h } from "./dom.js";
import { countOf } from "./format.js";
import { formatSpan } from "./timeline_data.js";

const TIMELINE_HINT =
  "Point at a batch, or step with ← and →, to see why it left. Drag to pan; " +
  "Ctrl+scroll, + and − zoom.";

function storyPart(title, ...content) {
  return h("div", {}, h("span.wb-label", {}, title), h("p", {}, content));
}

export function batchStory(data, { batch, size, rows, instance, label, why, larger }) {
  const { started, ended, count } = data.batches;
  const place = `Batch ${(batch + 1).toLocaleString("en-US")} of ${count.toLocaleString("en-US")}`;
  const holds = countOf(size, "request") + (rows === size ? "" : `, ${countOf(rows, "row")}`);
  const ran = `Ran for ${formatSpan(ended[batch] - started[batch])} on ${instance}`;
  return [
    storyPart(place, h("strong", {}, holds), h("br"), ran),
    storyPart("Why it left", h("strong", {}, `${capitalized(label)}. `), why),
    storyPart("What would have made it larger", larger),
  ];
}

function capitalized(text) {
  return text[0].toUpperCase() + text.slice(1);
}

/** Each reason's label and share of the batches, commonest first, after the totals. */
export function reasonShares(data) {
  if (data.shares) return data.shares;
  const counts = data.reasons.map(([, label]) => [label, 0]);
  for (const reason of data.batches.reason) counts[reason][1]++;
  const shares = counts
    .filter(([, count]) => count)
    .sort((one, other) => other[1] - one[1])
    .map(([label, count]) => [label, `${Math.round((100 * count) / data.batches.count) || "<1"}%`]);
  return (data.shares = { requests: data.requests.count, batches: data.batches.count, shares });
}

export function overallStory(data) {
  const { requests, batches, shares } = reasonShares(data);
  const grouped = `in ${batches.toLocaleString("en-US")} ${batches === 1 ? "batch" : "batches"}`;
  return [
    storyPart(
      data.simulated ? "Simulated" : "Measured",
      h("strong", {}, countOf(requests, "request")),
      h("br"),
      grouped,
    ),
    storyPart(
      "Why they left",
      shares.map(([label, share], at) => [at > 0 && ", ", h("strong", {}, share), ` ${label}`]),
    ),
    storyPart("Look closer", TIMELINE_HINT),
  ];
}
