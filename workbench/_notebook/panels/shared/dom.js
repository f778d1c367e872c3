// The parts that panels are built from. Strings always become text nodes, never markup.

/** `h("button.wb-button", {onclick}, "Load")`. Null and false children are left out. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  fill(element, children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
}

export const SVG_NAMESPACE = new DOMParser().parseFromString("<svg/>", "text/html").body.firstChild
  .namespaceURI;

const lastShown = new WeakMap();

/** Rebuild `element` only when `data` changed, and keep the focus on the same `data-key`. */
export function refill(element, data, build) {
  const fingerprint = JSON.stringify(data ?? null);
  if (lastShown.get(element) === fingerprint) return;
  lastShown.set(element, fingerprint);
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(element, build(data));
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus();
}

/** Setting the same text again would make a screen reader repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function uniqueId() {
  return `wb-${Math.random().toString(36).slice(2)}`;
}

/**
 * A button that shows a spinner, and ignores clicks, until its `onclick` has settled. Unless it
 * `repeats`, a double click counts once: by the second click, Start may have become Stop.
 */
export function button(label, onclick, { kind = "plain", repeats = false, ...attributes } = {}) {
  const element = h(`button.wb-button.wb-${kind}`, { type: "button", ...attributes }, label);
  element.addEventListener("click", async ({ detail: clicks }) => {
    if (clicks > 1 && !repeats) return;
    if (element.ariaBusy === "true" || element.ariaDisabled === "true") return;
    element.ariaBusy = "true";
    try {
      await onclick();
    } finally {
      element.ariaBusy = null;
    }
  });
  return element;
}

/** Unlike `disabled`, this does not throw the keyboard focus out of the panel. */
export function enable(element, enabled) {
  element.ariaDisabled = enabled ? null : "true";
}

export function field(label, control) {
  control.id ||= uniqueId();
  return h(".wb-field", {}, h("label.wb-label", { for: control.id }, label), control);
}

/** Replace a select's `[value, label]` options, keeping the choice if it is still there. */
export function setOptions(select, options) {
  const chosen = select.value;
  refill(select, options, () => options.map(([value, label]) => h("option", { value }, label)));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}

/** One choice among a few `[value, label]` pairs; read and write it as `.value`. */
export function segmented(label, options, onchange = () => {}) {
  const name = uniqueId();
  const radios = options.map(([value], index) =>
    h("input", { type: "radio", name, value, checked: index === 0, onchange }),
  );
  const element = h(
    ".wb-segmented",
    { role: "radiogroup", "aria-label": label },
    options.map(([, text], index) => h("label", {}, radios[index], h("span", {}, text))),
  );
  return Object.defineProperty(element, "value", {
    get: () => radios.find((radio) => radio.checked)?.value,
    set: (value) => radios.forEach((radio) => (radio.checked = radio.value === value)),
  });
}

/** A slider over a list of steps. A value that is `set` becomes one, so it can be gone back to. */
export function slider(label, usual, format, { oninput, onchange } = {}) {
  let steps = usual;
  const input = h("input.wb-range", { type: "range", id: uniqueId(), max: steps.length - 1 });
  const readout = h("span.wb-readout");
  let current = steps[0];
  let held = false;
  const show = (value) => {
    if (!steps.includes(value)) steps = [...usual, value].sort((a, b) => a - b);
    current = value;
    input.max = steps.length - 1;
    input.value = steps.indexOf(value);
    input.ariaValueText = readout.textContent = format(value);
    input.style.setProperty("--wb-filled", `${(100 * input.value) / input.max}%`);
  };
  input.addEventListener("input", () => {
    show(steps[input.value]);
    oninput?.(current);
  });
  input.addEventListener("change", () => onchange?.(current));
  input.addEventListener("pointerdown", () => (held = true));
  for (const end of ["pointerup", "pointercancel", "blur"]) {
    input.addEventListener(end, () => (held = false));
  }
  const caption = h(".wb-spread", {}, h("label.wb-label", { for: input.id }, label), readout);
  return {
    element: h(".wb-field", {}, caption, input),
    get: () => current,
    set: (value) => held || show(value),
  };
}

/** `tone` is "info", "good", "warning" or "error". */
export function note(tone, text, ...actions) {
  const debug = tone === "error" && debugLink();
  return h(`.wb-note.wb-${tone}`, {}, h("span.wb-note-text", {}, text), actions, debug);
}

/** Opens the app's Debug tab, for the model that the nearest `data-model` names. */
export function debugLink() {
  const open = () => goTo(link, "debug", link.closest("[data-model]").dataset.model);
  const link = button("Debug →", open, { kind: "link.wb-to-debug" });
  return link;
}

/** Asks the app that holds `element` to open a tab. */
export function goTo(element, tab, modelName) {
  element.dispatchEvent(new CustomEvent("wb-go", { bubbles: true, detail: { tab, modelName } }));
}

/** A place for the outcome of the last action, read out by screen readers. */
export function messageArea() {
  const element = h(".wb-stack.wb-messages", { role: "status" });
  return {
    element,
    show: (...notes) => fill(element, notes),
    clear: () => fill(element),
    fail: (error) => fill(element, note("error", error.message)),
  };
}

const STATE_TONES = { READY: "good", LOADING: "busy", UNLOADING: "busy" };

export function stateBadge(state) {
  const label = state[0] + state.slice(1).toLowerCase();
  return h(`span.wb-badge.wb-${STATE_TONES[state] ?? "idle"}`, {}, label);
}

export function emptyState(title, text, ...actions) {
  return h(".wb-empty", {}, h("strong", {}, title), h("p", {}, text), actions);
}

/** A headline number. */
export function stat(label) {
  const value = h("span.wb-stat-value", {}, "–");
  const unit = h("span.wb-muted");
  const caption = h("span.wb-label", {}, label);
  return {
    element: h(".wb-stat", { "data-stat": label }, caption, h("div", {}, value, " ", unit)),
    set(text, unitText = "") {
      setText(value, text ?? "–");
      setText(unit, text == null ? "" : unitText);
    },
  };
}

/** `set(null)` shows activity without an amount. */
export function progressBar(label) {
  const element = h(".wb-progress", { role: "progressbar", "aria-label": label }, h("div"));
  return {
    element,
    set(fraction) {
      element.ariaValueNow = fraction == null ? null : Math.round(100 * fraction);
      element.firstChild.style.width = fraction == null ? "" : `${100 * fraction}%`;
    },
  };
}

export function copyButton(getText) {
  const element = button("Copy", copy, { kind: "small" });
  async function copy() {
    try {
      await navigator.clipboard.writeText(getText());
      element.textContent = "Copied";
    } catch {
      // Browsers keep the clipboard from pages served over plain HTTP by another machine.
      element.textContent = "Select the text to copy it";
    }
    setTimeout(() => (element.textContent = "Copy"), 2000);
  }
  return element;
}
