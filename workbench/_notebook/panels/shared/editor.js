// A protobuf text editor: a see-through textarea lying over the same text in colour.

import { fill, h, uniqueId } from "./dom.js";
import { suggestionList } from "./suggestions.js";

const TOKENS = new RegExp(
  [
    /(?<comment>#.*)/,
    /(?<string>"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?)/,
    /(?<property>[A-Za-z_]\w*(?=\s*[:[{<]))/,
    /(?<atom>[A-Za-z_]\w*)/,
    /(?<number>-?\.?\d[\w.]*)/,
    /[^#"'\w-]+|./,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);
const INDENT = "  ";
const PAUSE_BETWEEN_UNDO_STEPS_MS = 700;

export function highlight(line) {
  return [...line.matchAll(TOKENS)].map((match) => {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    return kind ? h(`span.wb-token-${kind}`, {}, match[0]) : match[0];
  });
}

/** `suggest(text, caret, asked)` gives completions, as `wordsAt` does. */
export function textEditor({ label, placeholder, onEdit, onSubmit, suggest }) {
  const keys = "Control+Space lists completions. Press Escape, then Tab, to leave.";
  const hint = h("span", { id: uniqueId(), hidden: true }, keys);
  const input = h("textarea", {
    "aria-label": label,
    "aria-describedby": hint.id,
    placeholder,
    spellcheck: "false",
    autocapitalize: "off",
    autocomplete: "off",
    wrap: "off",
  });
  const lines = h(".wb-lines", { "aria-hidden": "true" });
  const suggestions = suggestionList(input, complete);
  const element = h(".wb-editor", {}, h(".wb-sheet", {}, lines, input, suggestions.element), hint);
  const history = undoHistory(input);
  let findings = [];
  // Someone tabbing through the page passes through; Tab indents once they work in here.
  let tabIndents = false;

  function paint() {
    const texts = input.value.split("\n");
    const row = (text, index) => {
      const here = findings.filter(
        ({ line }) => line && Math.min(line, texts.length) === index + 1,
      );
      const worst = here.find(({ severity }) => severity === "error") ?? here[0];
      const tone = worst ? `.wb-${worst.severity}` : "";
      return h(`.wb-line${tone}`, { "data-line": index + 1 }, h("span", {}, highlight(text)));
    };
    fill(lines, texts.map(row));
    input.ariaInvalid = String(findings.some(({ severity }) => severity === "error"));
  }

  function changed() {
    suggestions.show(null);
    paint();
    // The sheet has just grown to fit, so any scrolling belongs to the frame around it.
    element.scrollBy(input.scrollLeft, input.scrollTop);
    input.scrollTo(0, 0);
    onEdit();
  }

  function insert(text) {
    input.setRangeText(text, input.selectionStart, input.selectionEnd, "end");
    history.record();
    changed();
    reveal(input.selectionStart);
  }

  function offer(asked) {
    const found = suggest?.(input.value, input.selectionStart, asked);
    suggestions.show(found, (list) => {
      const above = input.value.slice(0, found.start).split("\n");
      const row = lines.children[above.length - 1];
      // Only the browser knows how wide tabs and wide characters are.
      const ruler = h("span", {}, above.at(-1));
      row.prepend(ruler);
      const wanted = ruler.offsetLeft + ruler.offsetWidth;
      ruler.remove();
      const rightmost = element.scrollLeft + element.clientWidth - list.offsetWidth;
      const below = row.offsetTop + row.offsetHeight;
      const fits = below + list.offsetHeight <= element.scrollTop + element.clientHeight;
      const flips = !fits && row.offsetTop - list.offsetHeight >= element.scrollTop;
      list.style.left = `${Math.max(0, Math.min(wanted, rightmost))}px`;
      list.style.top = `${flips ? row.offsetTop - list.offsetHeight : below}px`;
    });
  }

  function complete(start, end, { before, after = "" }) {
    input.setSelectionRange(start, end);
    insert(before + after);
    input.setSelectionRange(start + before.length, start + before.length);
    offer(false);
  }

  function reveal(offset) {
    const row = lines.children[input.value.slice(0, offset).split("\n").length - 1];
    const margin = 2 * row.offsetHeight;
    const lowest = row.offsetTop + row.offsetHeight + margin - element.clientHeight;
    element.scrollTop = Math.max(lowest, Math.min(element.scrollTop, row.offsetTop - margin));
  }

  function travel(steps) {
    history.move(steps);
    changed();
    reveal(input.selectionStart);
  }

  function newLine() {
    const before = input.value.slice(0, input.selectionStart).split("\n").at(-1);
    insert(`\n${before.match(/^[ \t]*/)[0]}${/[[{]\s*$/.test(before) ? INDENT : ""}`);
    element.scrollLeft = 0;
  }

  function commandFor(event) {
    const key = event.key.toLowerCase();
    if (event.isComposing || event.altKey) return null;
    if (event.ctrlKey || event.metaKey) {
      const z = () => travel(event.shiftKey ? 1 : -1);
      return { enter: onSubmit, s: onSubmit, z, y: () => travel(1), " ": () => offer(true) }[key];
    }
    const choosing = !event.shiftKey && suggestions.commandFor(key);
    if (choosing) return choosing;
    if (/^(escape|arrow|home|end|page)/.test(key)) suggestions.show(null);
    if (key === "escape") return () => (tabIndents = false);
    const selecting = input.selectionStart !== input.selectionEnd;
    if (key === "tab") return tabIndents && !event.shiftKey && !selecting && (() => insert(INDENT));
    return key === "enter" && newLine;
  }

  input.addEventListener("keydown", (event) => {
    const command = commandFor(event);
    if (!command) return;
    event.preventDefault();
    event.stopPropagation();
    command();
  });
  input.addEventListener("beforeinput", (event) => {
    const steps = { historyUndo: -1, historyRedo: 1 }[event.inputType];
    if (!steps) return;
    event.preventDefault();
    travel(steps);
  });
  input.addEventListener("input", (event) => {
    tabIndents = true;
    history.record("typing");
    changed();
    if (event.inputType === "insertText" && event.data?.length === 1) offer(false);
  });
  for (const type of ["pointerdown", "blur"]) {
    input.addEventListener(type, () => {
      tabIndents = type === "pointerdown";
      suggestions.show(null);
    });
  }

  return {
    element,
    text: () => input.value,
    /** Changes in quick succession with the same `cause` are undone together. */
    setText(text, cause) {
      const before = input.value;
      let start = 0;
      while (start < text.length && text[start] === before[start]) start += 1;
      input.value = text;
      input.setSelectionRange(start, start);
      history.record(cause);
      changed();
      if (cause) reveal(start);
    },
    mark(all) {
      findings = all;
      paint();
    },
    goTo(line, column) {
      const above = input.value.split("\n").slice(0, line - 1);
      const offset = above.reduce((sum, text) => sum + text.length + 1, 0) + (column ?? 1) - 1;
      input.focus({ preventScroll: true });
      input.setSelectionRange(offset, offset);
      reveal(offset);
    },
  };
}

// The browser forgets its own history whenever a script sets the text, as the sliders do.
function undoHistory(input) {
  const versions = [];
  let at = -1;
  let last = {};
  return {
    record(cause) {
      if (versions[at]?.text === input.value) return;
      const now = performance.now();
      const continues =
        cause && cause === last.cause && now - last.time < PAUSE_BETWEEN_UNDO_STEPS_MS;
      if (!continues) at += 1;
      versions.splice(at, Infinity, { text: input.value, caret: input.selectionStart });
      last = { cause, time: now };
    },
    move(steps) {
      if (!versions[at + steps]) return;
      const { caret } = versions[Math.max(at, at + steps)];
      at += steps;
      last = {};
      input.value = versions[at].text;
      input.setSelectionRange(caret, caret);
    },
  };
}
