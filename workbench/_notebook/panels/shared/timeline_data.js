// A recording in the page: typed columns, with times in microseconds, and ways to search them.

const MOST_ROWS = 512;
const USUAL_PLACES = 16; // more are drawn only if they are used

/** Reads what `timeline.pack` wrote, as a DataView, bytes or base64 text. */
export function unpackRecording(packed) {
  const bytes =
    typeof packed === "string"
      ? Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0))
      : new Uint8Array(packed.buffer, packed.byteOffset, packed.byteLength).slice();
  let offset = 8 + new DataView(bytes.buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(bytes.subarray(8, offset)));
  const data = { ...header, requests: {}, batches: {}, calls: { count: 0 } };
  for (const [table, name, size, length] of header.columns) {
    data[table] ??= {};
    data[table][name] = new (size === 8 ? Float64Array : Int32Array)(bytes.buffer, offset, length);
    data[table].count = length;
    offset += size * length;
  }
  indexBatches(data);
  if (data.streams && !data.ensemble) {
    stackStreams(data);
    data.places = countPlaces(data);
  } else stackRequests(data);
  offset = 8 * Math.ceil(offset / 8);
  data.members = header.members.map((length) =>
    unpackRecording(bytes.subarray(offset, (offset += length))),
  );
  indexCalls(data);
  return data;
}

/**
 * Gives each step its model's data as `member`, and the set of that model's batches that it `ran`.
 * Each batch gets the `calls` that it waited for, with those that they made in turn.
 */
function indexCalls({ steps, members, calls, batches }) {
  const made = new Map(["", ...steps.map(({ name }) => name)].map((name) => [name, []]));
  steps.forEach((step, lane) => {
    const member = members.find(({ model }) => model === step.model);
    Object.assign(step, { lane, member, ran: new Set() });
  });
  for (let call = 0; call < calls.count; call++) {
    const [step, request] = [steps[calls.step[call]], calls.request[call]];
    const batch = step.member.requests.batch[request];
    step.ran.add(batch);
    (made.get(step.caller)[calls.batch[call]] ??= []).push({
      ...{ step, batch, critical: Boolean(calls.critical[call]) },
      queued: step.member.requests.queued[request],
      started: step.member.batches.started[batch],
      ended: step.member.batches.ended[batch],
    });
  }
  const under = (caller, batch, critical) =>
    (made.get(caller)[batch] ?? [])
      .toSorted((one, other) => one.queued - other.queued)
      .map((call) => (critical ? call : { ...call, critical }))
      .flatMap((call) => [call, ...under(call.step.name, call.batch, call.critical)]);
  const known = [];
  batches.calls = (batch) => (known[batch] ??= under("", batch, true));
}

/** The chain of calls that decided when a batch ended, in order. */
export function criticalPath({ batches }, batch) {
  return batches.calls(batch).filter((call) => call.critical);
}

/** Notes each batch's requests, and the span from its first arrival to its last reply. */
function indexBatches(data) {
  const { requests, batches } = data;
  batches.members = Array.from({ length: batches.count }, () => []);
  batches.from = new Float64Array(batches.count).fill(Infinity);
  batches.to = new Float64Array(batches.count).fill(-Infinity);
  for (let request = 0; request < requests.count; request++) {
    const batch = requests.batch[request];
    batches.members[batch].push(request);
    batches.from[batch] = Math.min(batches.from[batch], requests.received[request]);
    batches.to[batch] = Math.max(batches.to[batch], requests.replied[request]);
  }
  // Spans are not in order, but these bounds on them are, so they can be searched by halves.
  batches.latestSoFar = batches.to.slice();
  batches.earliestToCome = batches.from.slice();
  const { latestSoFar, earliestToCome, count } = batches;
  for (let ahead = 1, back = count - 2; ahead < count; ahead++, back--) {
    latestSoFar[ahead] = Math.max(latestSoFar[ahead], latestSoFar[ahead - 1]);
    earliestToCome[back] = Math.min(earliestToCome[back], earliestToCome[back + 1]);
  }
  data.start = count ? earliestToCome[0] : 0;
  data.end = count ? latestSoFar[count - 1] : 0;
}

/** Gives a batch's requests neighbouring rows, the lowest that are free, so they read as one. */
function stackRequests({ requests, batches }) {
  const freeAt = new Float64Array(MOST_ROWS).fill(-Infinity);
  batches.row = new Int32Array(batches.count);
  let following = 0;
  batches.members.forEach((members, batch) => {
    const height = Math.min(members.length, MOST_ROWS);
    let row = 0;
    for (let free = 0; free < height && row + height <= MOST_ROWS;) {
      if (freeAt[row + free] <= batches.from[batch]) free++;
      else [row, free] = [row + free + 1, 0];
    }
    // With more waiting than there are rows, bars must overlap; spread that evenly.
    if (row + height > MOST_ROWS) row = following + height > MOST_ROWS ? 0 : following;
    batches.row[batch] = row;
    following = row + height;
    // A free row above a batch of several sets it apart from the next.
    freeAt.fill(batches.to[batch], row, following + (height > 1 ? 1 : 0));
  });
  requests.rowsUsed = freeAt.findLastIndex((time) => time > -Infinity) + 1;
}

/** Gives each streaming request the lowest row that is free when it comes. */
function stackStreams({ requests, streams }) {
  const { received, ended } = streams;
  const freeAt = [];
  streams.row = new Int32Array(streams.count);
  [...received.keys()]
    .sort((one, other) => received[one] - received[other])
    .forEach((request, number) => {
      let row = freeAt.findIndex((time) => time <= received[request]);
      if (row < 0) row = freeAt.length < MOST_ROWS ? freeAt.length : number % MOST_ROWS;
      [streams.row[request], freeAt[row]] = [row, ended[request]];
    });
  requests.rowsUsed = freeAt.length;
}

/** The times in which any request waited to start, as `[from, to]` pairs in order. */
function waitingTimes({ received, started }) {
  const waits = [];
  for (const each of [...received.keys()].sort((one, other) => received[one] - received[other])) {
    const last = waits.at(-1);
    if (last && received[each] <= last[1]) last[1] = Math.max(last[1], started[each]);
    else waits.push([received[each], started[each]]);
  }
  return waits;
}

/**
 * The instances' places: the `most` that one has, how many are `drawn`, and when they were `wanted`
 * by a waiting request. `working` and `wasted` (idle, but wanted) are shares of all their time.
 */
function countPlaces({ streams, stays, batches, periods }) {
  const spells = new Map(); // of one instance under one config
  batches.instance.forEach((lane, batch) => {
    const [period, from, to] = [batches.period, batches.started, batches.ended].map((c) => c[batch]);
    const key = `${lane} ${period}`;
    if (!spells.has(key)) spells.set(key, { lane, count: periods[period].places, from });
    spells.get(key).to = to;
  });
  const waits = waitingTimes(streams);
  const ends = waits.map(([, to]) => to);
  const waitsIn = (from, to) =>
    waits
      .slice(firstAtLeast(ends, from), firstAtLeast(ends, to) + 1)
      .map((wait) => ({ from: Math.max(wait[0], from), to: Math.min(wait[1], to) }))
      .filter((wait) => wait.to > wait.from);
  const area = (spans) => spans.reduce((sum, { count, from, to }) => sum + count * (to - from), 0);
  const whileWaiting = (spans) =>
    spans.flatMap((span) => waitsIn(span.from, span.to).map((wait) => ({ ...span, ...wait })));
  const all = [...spells.values()];
  const held = Array.from(stays.rows, (count, stay) => ({
    count,
    from: stays.started[stay],
    to: stays.ended[stay],
  }));
  const [wanted, total] = [whileWaiting(all), area(all) || 1];
  const used = stays.place.reduce((top, place, at) => Math.max(top, place + stays.rows[at]), 1);
  const most = all.reduce((top, { count }) => Math.max(top, count), used);
  return {
    ...{ most, wanted, drawn: Math.min(most, Math.max(used, USUAL_PLACES)) },
    working: area(held) / total,
    wasted: Math.max(0, area(wanted) - area(whileWaiting(held))) / total,
  };
}

/** How many rows a batch's requests take. */
export function batchHeight(data, batch) {
  return Math.min(data.batches.members[batch].length, MOST_ROWS);
}

/** The first index of sorted `values` that is at least `target`. */
export function firstAtLeast(values, target) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < target) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The batches that have any part between two times. */
export function batchesBetween({ batches }, from, to) {
  const found = [];
  const last = firstAtLeast(batches.earliestToCome, to);
  for (let batch = firstAtLeast(batches.latestSoFar, from); batch < last; batch++) {
    if (batches.to[batch] >= from && batches.from[batch] <= to) found.push(batch);
  }
  return found;
}

/** The batch that left nearest to a time. */
export function batchNear({ batches }, time) {
  const after = Math.min(firstAtLeast(batches.assigned, time), batches.count - 1);
  const distance = (batch) => Math.abs(batches.assigned[batch] - time);
  return after > 0 && distance(after - 1) < distance(after) ? after - 1 : after;
}

/** A width of time in which about `wanted` of the latest batches can be read. */
export function readableSpan(data, wanted = 9) {
  if (data.places) return readableStreams(data);
  const { batches } = data;
  const first = Math.max(0, batches.count - 200);
  const lives = batches.to.slice(first).map((to, at) => to - batches.from[first + at]);
  const life = lives.sort()[lives.length >> 1];
  const step = Math.min(wanted, batches.count - 1 - first);
  const strides = batches.assigned
    .slice(first + step)
    .map((time, at) => time - batches.assigned[first + at]);
  const stride = strides.sort()[strides.length >> 1];
  // Far-apart requests would shrink to specks, so then show fewer of them.
  return Math.max(50, 1.5 * life, Math.min(stride + life, 14 * life));
}

/** Wide enough for a few long answers, if their responses can then still be told apart. */
function readableStreams({ streams, start, end }) {
  const latest = [...streams.ended.keys()].slice(-200);
  const ran = (each) => streams.ended[each] - streams.started[each];
  const quantile = (of, share) =>
    Float64Array.from(latest, of).sort()[Math.floor(share * latest.length)];
  const gap = quantile((each) => ran(each) / Math.max(1, streams.responses[each]), 0.5);
  return Math.max(50, Math.min(4 * quantile(ran, 0.9), 150 * gap, 1.04 * (end - start)));
}

/** Like "340 µs", "2.4 ms" or "1.25 s". */
export function formatSpan(microseconds) {
  const digits = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 });
  if (microseconds >= 999_500) return `${digits(microseconds / 1e6)} s`;
  if (microseconds >= 999.5) return `${digits(microseconds / 1000)} ms`;
  return `${Math.round(microseconds)} µs`;
}
