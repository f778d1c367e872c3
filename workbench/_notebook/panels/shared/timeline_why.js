// Why one batch left when it did, and what would have made it larger, from the trace alone.

import { countOf } from "./format.js";
import { firstAtLeast, formatSpan } from "./timeline_data.js";

/** The facts about a batch, and the sentences `why` and `larger`. */
export function explainBatch(data, batch) {
  const { requests, batches } = data;
  const members = batches.members[batch];
  const left = batches.assigned[batch];
  const [reason, label] = data.reasons[batches.reason[batch]];
  const facts = {
    batch,
    reason,
    label,
    left,
    size: members.length,
    rows: batches.rows[batch],
    merged: batches.merged[batch],
    instance: data.instances[batches.instance[batch]],
    oldest: requests.queued[members[0]],
    shape: requests.shape[members[0]],
    answered: members.reduce((first, each) => Math.min(first, requests.replied[each]), Infinity),
    settings: data.periods[batches.period[batch]],
    ...leftBehind(data, batch),
  };
  const [why, larger] = BATCH_REASONS[reason](facts, data);
  return { ...facts, why, larger };
}

/** How many requests were waiting as a batch left, and the first that it did not take. */
function leftBehind({ requests, batches }, batch) {
  const left = batches.assigned[batch];
  let [next, waiting] = [null, 0];
  const first = firstAtLeast(requests.queued, batches.earliestToCome[batch]);
  for (let each = first; each < requests.count; each++) {
    if (requests.batch[each] <= batch) continue;
    const { received, queued, rows, shape } = requests;
    next ??= { received: received[each], at: queued[each], rows: rows[each], shape: shape[each] };
    if (queued[each] > left) break;
    waiting++;
  }
  return { next, waiting };
}

const BATCH_REASONS = {
  full: (facts) => [
    facts.rows >= facts.settings.max
      ? `It reached max_batch_size, ${facts.settings.max}.`
      : `The next request did not fit: it would have passed max_batch_size, ${facts.settings.max}.`,
    raising(
      `max_batch_size${facts.settings.preferred.includes(facts.rows) ? " and preferred size" : ""}`,
      facts,
    ),
  ],
  preferred: (facts) => [
    preferredBecause(facts),
    raising(facts.settings.preferred.length ? "preferred_batch_size" : "max_batch_size", facts),
  ],
  delay: (facts, data) => [
    `The queue delay is ${formatSpan(facts.settings.delay)}, and its oldest request had ` +
      `waited ${formatSpan(facts.left - facts.oldest)}.`,
    waitingLonger(facts, data),
  ],
  no_delay: (facts, data) => [
    "An instance was idle and the queue delay is 0, so it left at once.",
    waitingLonger(facts, data),
  ],
  instance_free: (facts, data) => [
    `No instance was free, so it gathered requests until ${facts.instance} was, ` +
      `${formatSpan(facts.left - facts.oldest)} after its oldest came.` +
      (facts.merged ? " Overdue requests from behind it joined as it left." : ""),
    waitingLonger(facts, data),
  ],
  shapes: (facts, data) => [
    `The next request had another shape${shapeDifference(facts, data)}.`,
    data.advice_on_shapes,
  ],
  unbatched: ({ waiting }) => [
    "The model has no dynamic batching, so each request runs alone.",
    waiting
      ? `${stillWaiting(waiting)}: dynamic_batching in the config would let requests run together.`
      : "No other request was waiting, so it would take dynamic_batching with a queue delay.",
  ],
  sequence: () => [
    "It holds the next step of each sequence that had one ready.",
    "More sequences running at once.",
  ],
  ensemble: () => [
    "An ensemble hands each request straight to its steps.",
    "Its steps' models form the batches.",
  ],
};

function largestPreferred({ settings: { preferred, max } }) {
  return preferred.length ? Math.max(...preferred) : max;
}

function preferredBecause(facts) {
  const [{ rows, settings }, largest] = [facts, largestPreferred(facts)];
  if (settings.preferred.includes(rows)) {
    return `${rows} is a preferred size, so it waited no more.`;
  }
  return rows > largest
    ? `It was past the largest preferred size, ${largest}, so it did not wait.`
    : `The next request would have taken it past the largest preferred size, ${largest}.`;
}

function stillWaiting(count) {
  return `${countOf(count, "more request")} ${count === 1 ? "was" : "were"} already waiting`;
}

function raising(setting, facts) {
  const { waiting, next, left, oldest, settings } = facts;
  if (!next) return "No later request is in this trace.";
  if (next.shape !== facts.shape) return "The next request had another shape, so could not join.";
  if (waiting) return `A larger ${setting}: ${stillWaiting(waiting)}.`;
  const needed = next.at - oldest;
  const delay = needed > settings.delay ? `, with a delay over ${formatSpan(needed)},` : "";
  const came = `The next request came ${formatSpan(next.at - left)} after it left.`;
  return `${came} A larger ${setting}${delay} would have caught it${unless(facts)}.`;
}

function waitingLonger(facts, data) {
  const { waiting, next, left, oldest, rows, settings } = facts;
  if (!next) return "No later request is in this trace.";
  const came = waiting
    ? "The next request was already waiting"
    : `The next request came ${formatSpan(next.at - left)} after it left`;
  if (next.shape !== facts.shape) {
    return `${came}, but with another shape${shapeDifference(facts, data)}.`;
  }
  if (rows + next.rows > settings.max) return `${came}, but would have passed max_batch_size.`;
  if (waiting) return `${came}, in a batch of its own that had formed behind this one.`;
  const needed = formatSpan(next.at - oldest);
  return `${came}. A delay over ${needed} would have caught it${unless(facts)}.`;
}

// The trace does not say who sent a request, only that it could have been waiting for this answer.
function unless({ next, answered }) {
  return next.received < answered
    ? ""
    : ", unless its client was waiting for this batch's answer: then only more clients would help";
}

function shapeDifference({ next, shape }, { shapes }) {
  if (!next) return "";
  const [ours, theirs] = [new Map(shapes[shape]), new Map(shapes[next.shape])];
  const shown = (inputs, name) =>
    inputs.has(name) ? `[${(inputs.get(name) ?? []).join(", ")}]` : "absent";
  const name = [...ours.keys(), ...theirs.keys()].find(
    (each) => shown(ours, each) !== shown(theirs, each),
  );
  if (name === undefined) return "";
  return `: its input '${name}' was ${shown(theirs, name)}, not ${shown(ours, name)}`;
}
