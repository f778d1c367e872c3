// The words under the timeline: about one batch, or about all of them.

import { h } from "./dom.js";
import { countOf } from "./format.js";
import { criticalPath, formatSpan } from "./timeline_data.js";
import { explainBatch } from "./timeline_why.js";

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

/** A request's way through a pipeline, and the batch of one call: by default its slowest. */
export function pathStory(data, batch, call) {
  const path = criticalPath(data, batch);
  const took = ({ queued, ended }) => ended - queued;
  const { step, batch: own } = call ?? path.toSorted((a, b) => took(b) - took(a))[0];
  const { size, label, why, larger } = explainBatch(step.member, own);
  const { from, to, count } = data.batches;
  const number = `${(batch + 1).toLocaleString("en-US")} of ${count.toLocaleString("en-US")}`;
  const steps = [...new Set(path.map((each) => each.step))].map((passed) => {
    const calls = path.filter((each) => each.step === passed);
    const sum = (part) => formatSpan(calls.reduce((total, each) => total + part(each), 0));
    const queue = sum(({ queued, started }) => started - queued);
    const compute = sum(({ started, ended }) => ended - started);
    const name = passed.name + (calls.length > 1 ? ` ×${calls.length}` : "");
    return [h("strong", {}, name), ` ${queue} + ${compute}`, h("br")];
  });
  return [
    storyPart(
      `${data.ensemble ? "Request" : "Batch"} ${number}`,
      h("strong", {}, formatSpan(to[batch] - from[batch])),
      " in the server",
    ),
    storyPart("Critical path: queue + compute", steps),
    storyPart(
      `Its batch in ${step.name}: ${countOf(size, "request")}`,
      h("strong", {}, `${capitalized(label)}. `),
      `${why} ${larger}`,
    ),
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
  const commonest = (member) => {
    const [[label, share] = []] = reasonShares(member).shares;
    return label && [h("strong", {}, member.model), ` ${share} ${label}`, h("br")];
  };
  const reasons = data.ensemble
    ? data.members.map(commonest)
    : shares.map(([label, share], at) => [at > 0 && ", ", h("strong", {}, share), ` ${label}`]);
  const hint = data.ensemble
    ? "Point at a request, or step with ← and →, to see its critical path."
    : "Point at a batch, or step with ← and →, to see why it left.";
  return [
    storyPart(
      data.simulated ? "Simulated" : "Measured",
      h("strong", {}, countOf(requests, "request")),
      h("br"),
      data.ensemble ? `through ${countOf(data.steps.length, "step")}` : grouped,
    ),
    storyPart(data.ensemble ? "Why most batches left" : "Why they left", reasons),
    storyPart("Look closer", `${hint} Drag to pan; Ctrl+scroll, + and − zoom.`),
  ];
}
