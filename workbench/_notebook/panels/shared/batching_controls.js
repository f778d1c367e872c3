// The four batching settings, keyed as `edit_batching` takes them.

import { h, refill, slider } from "./dom.js";
import { formatMicroseconds } from "./format.js";

const DELAYS = [0, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5];
const MAXIMUM_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256];
const INSTANCE_COUNTS = [1, 2, 3, 4, 5, 6, 7, 8];

/** Calls `onEdit(changedSettings)`; sliders call it on `when`, "oninput" or "onchange". */
export function batchingControls(when, onEdit) {
  let preferred = [];
  const delay = slider("Queue delay", DELAYS, formatMicroseconds, {
    [when]: (value) => onEdit({ max_queue_delay_microseconds: value }),
  });
  const maximum = slider("Maximum batch", MAXIMUM_SIZES, (size) => String(size || "none"), {
    [when]: (value) => onEdit({ max_batch_size: value }),
  });
  const instances = slider("Instances", INSTANCE_COUNTS, String, {
    [when]: (value) => onEdit({ instance_count: value }),
  });
  const chips = h(".wb-chips", { role: "group", "aria-label": "Preferred sizes" });
  const sizes = h(".wb-field", {}, h("span.wb-label", {}, "Preferred sizes"), chips);

  function toggle(size) {
    const others = preferred.filter((each) => each !== size);
    showChips(preferred.includes(size) ? others : [...others, size].sort((a, b) => a - b));
    onEdit({ preferred_batch_size: preferred });
  }

  function showChips(chosen) {
    preferred = chosen;
    const usual = MAXIMUM_SIZES.filter((size) => size > 1 && size <= maximum.get());
    const offered = [...new Set([...usual, ...chosen])].sort((a, b) => a - b);
    const chip = (size) => {
      const attributes = { "aria-pressed": String(chosen.includes(size)), "data-key": size };
      return h("button.wb-chip", { ...attributes, onclick: () => toggle(size) }, size);
    };
    refill(chips, [offered, chosen], () =>
      offered.length ? offered.map(chip) : h("span.wb-muted", {}, "Needs a maximum above 1"),
    );
  }

  const element = h("fieldset.wb-knobs", { "aria-label": "Batching settings" }, [
    delay.element,
    maximum.element,
    instances.element,
    sizes,
  ]);
  function set(settings) {
    delay.set(settings.max_queue_delay_microseconds ?? 0);
    maximum.set(settings.max_batch_size ?? 0);
    instances.set(settings.instance_count ?? 1);
    showChips(settings.preferred_batch_size ?? []);
    const { scheduler, batching } = settings;
    const isDynamic = (scheduler ?? "dynamic_batching") === "dynamic_batching";
    delay.element.hidden = sizes.hidden = !isDynamic || batching === "continuous";
    instances.element.hidden = scheduler === "ensemble_scheduling";
  }
  showChips([]);
  for (const each of [delay, maximum, instances]) each.set(each.get());
  return {
    element,
    /** Null, for a config that cannot be read, switches the controls off. */
    set(settings) {
      element.disabled = !settings;
      if (settings) set(settings);
    },
  };
}
