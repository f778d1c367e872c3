// Numbers as people read them. Each gives null for null, which a stat shows as a dash.

/** Three significant digits, but never fewer than the whole part has. */
export function formatNumber(value) {
  if (value == null) return null;
  const digits = value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en-US", digits);
}

/** Such as "3.1 to 4.25". It is empty if the ends would read the same. */
export function formatRange(ends) {
  const [low, high] = ends.map(formatNumber);
  return low === high ? "" : `${low} to ${high}`;
}

export function formatPercent(fraction, decimals = 1) {
  return fraction == null ? null : `${(100 * fraction).toFixed(decimals)}%`;
}

export function formatMicroseconds(value) {
  if (value >= 1e6) return `${value / 1e6} s`;
  return value >= 1000 ? `${value / 1000} ms` : `${value} µs`;
}

export function formatBytes(count) {
  if (count >= 1e6) return `${formatNumber(count / 1e6)} MB`;
  return count >= 1000 ? `${formatNumber(count / 1000)} kB` : `${count} B`;
}

export function countOf(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Such as "concurrency 4 (unsettled, shared)". */
export function withMarks(subject, marks) {
  return marks.length ? `${subject} (${marks.join(", ")})` : subject;
}

/** Such as "v1, v3". */
export function versionList(versions) {
  return versions.map((version) => `v${version}`).join(", ");
}
