import { batchingControls } from "./shared/batching_controls.js";
import { wordsAt } from "./shared/config_words.js";
import {
  button,
  enable,
  fill,
  h,
  messageArea,
  note,
  refill,
  segmented,
  setText,
  uniqueId,
} from "./shared/dom.js";
import { highlight, textEditor } from "./shared/editor.js";
import { formatNumber } from "./shared/format.js";
import { definePanel, latestOnly } from "./shared/panel.js";

const TYPING_PAUSE_MS = 150;
const ORIGINS = { model: "from the model", default: "default", changed: "differs here" };
const KEYS = "Ctrl+Space completes. Esc, then Tab, leaves the editor.";
const MODIFIER = /Mac|iP/.test(navigator.platform) ? "⌘" : "Ctrl";

/** A file as a textarea holds it. The kernel puts its form back on saving. */
const plain = (text) => text.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n");

export default definePanel("config", (panel) => {
  let base = null; // The file that the edit began from.
  let disk = null; // The file now.
  let reported = null; // The file in the last state, which may be older than a reply.
  let timer = null;
  let untuned = {};
  let words = null; // What can be completed.

  const messages = messageArea();
  const fileName = h("code.wb-grow");
  const status = h("span");
  const conflict = h(".wb-stack", { role: "alert" });
  const findings = h(".wb-stack.wb-findings", { role: "status" });
  const diff = h(".wb-diff", {
    hidden: true,
    tabindex: 0,
    role: "region",
    "aria-label": "Changes",
  });
  const completed = h(".wb-completed", {
    hidden: true,
    tabindex: 0,
    role: "region",
    "aria-label": "The config as it would be served",
  });
  const editor = textEditor({
    label: "config.pbtxt",
    placeholder: "Empty, so the server completes it from the model file.",
    onEdit,
    onSubmit: () => applyButton.click(),
    suggest: (text, caret, asked) => words && wordsAt(text, caret, words, asked),
  });
  editor.element.addEventListener("focusin", learnWords);
  const view = segmented(
    "View",
    [
      ["edit", "Edit"],
      ["diff", "Diff"],
      ["completed", "Completed"],
    ],
    showView,
  );
  const applyButton = button("Apply", () => apply(false), { kind: "primary" });
  const revertButton = button("Revert", () => follow(disk));
  const controls = batchingControls("oninput", (settings) => {
    Object.assign(untuned, settings);
    tune();
  });
  const edited = () => editor.text() !== plain(base);

  function showView() {
    editor.element.hidden = view.value !== "edit";
    diff.hidden = view.value !== "diff";
    completed.hidden = view.value !== "completed";
  }

  async function learnWords() {
    try {
      words = await panel.call("words", { text: editor.text() });
    } catch (error) {
      messages.fail(error);
    }
  }

  function onEdit() {
    messages.clear();
    showStatus();
    clearTimeout(timer);
    timer = setTimeout(check, TYPING_PAUSE_MS);
  }

  function showStatus() {
    enable(revertButton, edited() || disk !== base);
    refill(status, edited(), (yes) => yes && h("span.wb-badge.wb-warning", {}, "Not applied"));
    refill(
      conflict,
      disk !== base,
      (yes) =>
        yes &&
        note(
          "warning",
          "The file changed on disk while you were editing it.",
          button("Reload from disk", () => follow(disk), { kind: "small" }),
          button("Overwrite it", () => apply(true), { kind: "small" }),
        ),
    );
  }

  function follow(file) {
    base = disk = file;
    editor.setText(plain(file));
  }

  const check = latestOnly(async () => {
    const text = editor.text();
    try {
      const result = await panel.call("check", { text, base });
      if (text !== editor.text()) return;
      editor.mark(result.findings);
      if (!tune.busy) controls.set(result.batching);
      refill(findings, result.findings, (all) => [fixAllRow(all), all.map(findingNote)]);
      refill(completed, result.completed, completedLines);
      refill(diff, result.diff, diffLines);
    } catch (error) {
      messages.fail(error);
    }
  });

  const tune = latestOnly(async () => {
    const [text, settings] = [editor.text(), untuned];
    untuned = {};
    try {
      const tuned = await panel.call("tune", { text, settings });
      if (text === editor.text()) editor.setText(tuned, "slider");
    } catch (error) {
      messages.fail(error);
    }
  });

  async function apply(overwrite) {
    messages.clear();
    try {
      const change = await panel.call("apply", { text: editor.text(), base, overwrite });
      base = disk = change.file;
      const text = `Live in ${formatNumber(1000 * change.seconds)} ms: ${change.summary}`;
      messages.show(note("good", text, panel.link("See it under load", "batching")));
    } catch (error) {
      // A conflict has its own banner, with the ways out, and findings are listed already.
      if (error.kind === "ConflictError" && disk !== base) return;
      const listed = error.kind === "ConfigError" && findings.querySelector(".wb-error");
      const cause = listed ? " Mend the error first." : `\n${error.message}`;
      messages.show(note("error", `Not applied: the file and the model are as they were.${cause}`));
    } finally {
      showStatus();
      check();
    }
  }

  async function mend(action, choice, done) {
    const text = editor.text();
    try {
      // The button is about to go, and would take the keyboard focus out of the panel.
      const hadFocus = findings.contains(document.activeElement);
      const mended = await panel.call(action, { text, ...choice });
      if (text !== editor.text()) return;
      if (mended !== text) editor.setText(mended, uniqueId());
      messages.show(note("good", done));
      if (hadFocus) applyButton.focus({ preventScroll: true });
    } catch (error) {
      messages.fail(error);
    }
    await check();
  }

  function fixAllRow(all) {
    const count = all.filter(({ fixes }) => fixes.some((f) => f.certain && !f.moves)).length;
    const errors = all.filter(({ severity }) => severity === "error").length;
    if (!count || Math.max(count, errors) < 2) return null;
    const fixAll = () => mend("fix_all", {}, "The text is mended; Diff shows how. Apply saves it.");
    return h(
      ".wb-row",
      {},
      button("Fix all", fixAll, { kind: "small", "data-key": "all" }),
      h("span.wb-muted", {}, "Makes every edit that is beyond doubt."),
    );
  }

  function findingNote({ severity, message, line, column, place, fixes }) {
    const jump = () => {
      view.value = "edit";
      showView();
      editor.goTo(line, column);
    };
    const fixButton = ({ title, certain, moves }) => {
      const outcome = moves ? "Done on disk: " : "Edited: ";
      const done = `${outcome}${title}. Apply ${moves ? "loads the model" : "saves it"}.`;
      const fix = () => mend("fix", { message, line, title }, done);
      const label = `${certain ? "Fix" : "Option"}: ${title}`;
      return button(label, fix, { kind: "small", "data-key": `${line} ${title}` });
    };
    return note(
      severity,
      message,
      line && button(`Line ${line}`, jump, { kind: "link" }),
      place && h("code.wb-muted", {}, place),
      fixes.length > 0 && h(".wb-fixes", {}, fixes.map(fixButton)),
    );
  }

  const side = h(
    ".wb-side.wb-stack",
    {},
    h("strong", {}, "Batching"),
    controls.element,
    h("p.wb-muted", {}, "These edit the text. Apply swaps the live model and drops no request."),
    h(".wb-pair", {}, applyButton, revertButton),
    h("p.wb-muted", {}, `${MODIFIER}+Enter applies. ${KEYS}`),
  );
  const header = h(".wb-row", {}, fileName, status, view);
  const frame = h(".wb-frame", {}, header, editor.element, diff, completed);
  const main = h(".wb-stack", {}, conflict, frame, messages.element, findings);
  fill(panel.body, h(".wb-split", {}, side, main));
  panel.signal.addEventListener("abort", () => clearTimeout(timer));

  return ({ name, file, draft }) => {
    setText(fileName, `${name}/config.pbtxt`);
    if (file === reported) return;
    reported = disk = file;
    if (base === null && draft) {
      base = draft.base;
      editor.setText(plain(base));
      editor.setText(draft.text);
    } else if (base === null || (!edited() && file !== base)) follow(file);
    else if (editor.text() === plain(file)) base = file;
    showStatus();
  };
});

function completedLines(lines) {
  if (!lines) return h(".wb-placeholder", {}, "This shows once the model can load.");
  return lines.map(([text, origin], index) => {
    const isFirst = origin && lines[index - 1]?.[1] !== origin;
    return h(
      origin ? `.wb-inferred.wb-${origin === "changed" ? "warning" : "info"}` : "div",
      {},
      h("span", {}, highlight(text)),
      isFirst && h("span.wb-origin", {}, ORIGINS[origin]),
    );
  });
}

function diffLines(lines) {
  if (!lines.length) return h(".wb-placeholder", {}, "The text is the same as the file.");
  return lines.map((line) => {
    const hunk = line.match(/^@@ .* \+(\d+)/);
    if (hunk) return h(".wb-hunk", {}, `Line ${hunk[1]}`);
    return h({ "+": ".wb-good", "-": ".wb-error" }[line[0]] ?? "div", {}, line);
  });
}
