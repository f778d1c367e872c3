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

/** A batch or an iteration of a model that streams, and one `request` in it if that is given. */
export function streamStory(data, focus, request) {
  const parts = (focus.settings.slots ? iterationStory : batchStory)(data, focus);
  if (request === undefined) return parts;
  const { received, started, first, ended, responses, complete } = data.streams;
  const after = (times) => formatSpan(times[request] - received[request]);
  const answer = responses[request]
    ? `Its first came after ${after(first)} and its last after ${after(ended)}. `
    : "";
  const told = [
    h("strong", {}, `${countOf(responses[request], "response")}. `),
    `It waited ${after(started)} for a place. ${answer}`,
    !complete[request] && "It failed, was cancelled or was still running.",
  ];
  return parts.with(2, storyPart(`Request ${(request + 1).toLocaleString("en-US")}`, told));
}

function iterationStory({ requests, batches, streams }, { batch, size, instance, settings }) {
  const [from, to] = [batches.started[batch], batches.ended[batch]];
  const own = batches.members[batch].map((row) => requests.stream[row]);
  const joined = own.filter((each) => streams.started[each] >= from).length;
  const left = own.filter((each) => streams.complete[each] && streams.ended[each] <= to).length;
  const waiting = streams.received.filter((at, each) => at <= from && streams.started[each] >= to);
  const number = `${(batch + 1).toLocaleString("en-US")} of ${batches.count.toLocaleString("en-US")}`;
  return [
    storyPart(
      `Iteration ${number}`,
      h("strong", {}, `${size} of ${countOf(settings.slots, "place")} at work`),
      h("br"),
      `Ran for ${formatSpan(to - from)} on ${instance}`,
    ),
    storyPart("Who came and went", `${joined} joined as it began, and ${left} left as it ended.`),
    storyPart("In the queue", `${countOf(waiting.length, "request")} waited through it.`),
  ];
}

function placesStory({ streams, batches, periods, places, simulated }) {
  const percent = (share) => h("strong", {}, `${Math.round(100 * share)}%`);
  const responses = streams.responses.reduce((sum, count) => sum + count, 0);
  const iterates = batches.period.every((period) => periods[period].slots);
  const [one, many] = iterates ? ["iteration", "iterations"] : ["batch", "batches"];
  return [
    storyPart(
      simulated ? "Simulated" : "Measured",
      h("strong", {}, countOf(streams.count, "request")),
      h("br"),
      `${countOf(responses, "response")} in ${batches.count.toLocaleString("en-US")} `,
      batches.count === 1 ? one : many,
    ),
    storyPart(
      "The places' time",
      [percent(places.working), " at work", h("br")],
      [percent(places.wasted), " idle while a request waited (hatched)", h("br")],
      [percent(Math.max(0, 1 - places.working - places.wasted)), " idle with none waiting"],
    ),
    storyPart(
      "Look closer",
      "Each block of a bar ends in a response. Point at a request or a place, or step with ← and " +
        "→. Drag to pan; Ctrl+scroll, + and − zoom.",
    ),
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
  if (data.places) return placesStory(data);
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
