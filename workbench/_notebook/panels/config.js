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
const TIME_FORMAT = { dateStyle: "medium", timeStyle: "medium" };
const KEYS = "Ctrl+Space completes. Esc, then Tab, leaves the editor.";
const MODIFIER = /Mac|iP/.test(navigator.platform) ? "⌘" : "Ctrl";

/** A file as a textarea holds it. The kernel puts its form back on saving. */
const plain = (text) => text.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n");

export default definePanel("config", (panel) => {
  let base = null; // The file that the edit began from.
  let disk = null; // The file now.
  let served = null; // The config that is served, if any is.
  let reported = null; // Those two in the last state, which may be older than a reply.
  let stopped = null; // A text that failed its trial, and the findings.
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
  const history = h(".wb-history", {
    hidden: true,
    tabindex: 0,
    role: "region",
    "aria-label": "Earlier configs",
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
      ["history", "History"],
    ],
    showView,
  );
  const applyButton = button("Apply", () => apply(), { kind: "primary" });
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
    history.hidden = view.value !== "history";
    showHistory();
  }

  const showHistory = latestOnly(async () => {
    if (history.hidden) return;
    try {
      const revisions = await panel.call("history");
      const current = revisions.find(({ text }) => text === served)?.number;
      refill(history, [revisions, current], () =>
        revisions.length
          ? revisions.map((each, index) => revisionRow(each, each.number === current, !index))
          : h(".wb-placeholder", {}, "Each config that you apply is kept here."),
      );
    } catch (error) {
      refill(history, error.message, (message) => note("error", message));
    }
  });

  function revisionRow({ number, time, summary, diff }, isServed, open) {
    const when = new Date(1000 * time).toLocaleString([], TIME_FORMAT);
    const attributes = { kind: "small", "aria-label": `Restore ${number}`, "data-key": number };
    const title = [h("strong", {}, number), h("span.wb-muted", {}, when), summary];
    return h(
      ".wb-revision",
      {},
      h("details", { open }, h("summary", {}, title), h(".wb-lines-changed", {}, diffLines(diff))),
      isServed
        ? h("span.wb-badge.wb-good", {}, "Served")
        : button("Restore", () => restore(number), attributes),
    );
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
    stopped = null;
    showStatus();
    clearTimeout(timer);
    timer = setTimeout(check, TYPING_PAUSE_MS);
  }

  function showStatus() {
    enable(revertButton, edited() || disk !== base);
    const isUnserved = served !== null && served !== disk;
    const badge = edited() ? "Not applied" : (isUnserved || served === null) && "Not served";
    refill(status, badge, () => badge && h("span.wb-badge.wb-warning", {}, badge));
    const small = (label, onclick) => button(label, onclick, { kind: "small" });
    refill(conflict, [disk !== base, isUnserved], () =>
      disk !== base
        ? note(
            "warning",
            "The file changed on disk while you were editing it. Diff shows both changes.",
            small("Reload from disk", () => follow(disk)),
            small("Overwrite it", () => apply({ overwrite: true })),
          )
        : isUnserved &&
          note(
            "warning",
            "The file on disk is not the config that is served. Diff shows how they differ.",
            small("Serve this text", () => apply()),
            small("Show the served one", () => editor.setText(plain(served), uniqueId())),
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
      editor.mark([...(stopped?.text === text ? stopped.findings : []), ...result.findings]);
      if (!tune.busy) controls.set(result.batching);
      refill(findings, result.findings, (all) => [fixAllRow(all), all.map(findingNote)]);
      refill(completed, result.completed, completedLines);
      refill(diff, result.diffs, diffSections);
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

  /** Asks for a change. `again` repeats it by force, if its trial stops it. */
  async function change(action, choice, again) {
    messages.clear();
    const outcome = await panel.call(action, choice);
    if (outcome.stopped) {
      // A revision's lines are not those of the editor.
      const placed = (line) => (action === "apply" ? line : null);
      const all = outcome.stopped.map(({ message, line }) => {
        return { severity: "error", message, line: placed(line), column: 1, fixes: [] };
      });
      stopped = { text: choice.text, findings: all };
      if (all[0].line) editor.goTo(all[0].line);
      const label = action === "apply" ? "Apply anyway" : "Restore anyway";
      const text = "Not applied, because requests would fail. The model is as it was.";
      const anyway = button(label, again, { kind: "small" });
      messages.show(note("error", text, anyway), all.map(findingNote));
      return;
    }
    stopped = null;
    served = disk = outcome.file;
    if (action === "apply") base = disk;
    else if (!edited()) follow(disk);
    messages.show(
      note(
        "good",
        `Live in ${formatNumber(1000 * outcome.seconds)} ms: ${outcome.summary}`,
        outcome.undoable && button("Undo", () => restore(null), { kind: "small" }),
        panel.link("See it under load", "batching"),
      ),
      outcome.notes.map((text) => note("warning", text)),
      choice.force && note("warning", "It was applied although its trial failed."),
    );
  }

  async function restore(revision, force = false) {
    try {
      await change("restore", { revision, force }, () => restore(revision, true));
    } catch (error) {
      messages.fail(error);
    }
    showStatus();
    check();
    showHistory();
  }

  async function apply({ overwrite = false, force = false } = {}) {
    try {
      const choice = { text: editor.text(), base, overwrite, force };
      await change("apply", choice, () => apply({ overwrite, force: true }));
    } catch (error) {
      // A conflict has its own banner, with the ways out, and findings are listed already.
      if (error.kind === "ConflictError" && disk !== base) return;
      const listed = error.kind === "ConfigError" && findings.querySelector(".wb-error");
      const cause = listed ? " Mend the error first." : `\n${error.message}`;
      messages.show(note("error", `Not applied: the file and the model are as they were.${cause}`));
    } finally {
      showStatus();
      check();
      showHistory();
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
  const frame = h(".wb-frame", {}, header, editor.element, diff, completed, history);
  const main = h(".wb-stack", {}, conflict, frame, messages.element, findings);
  fill(panel.body, h(".wb-split", {}, side, main));
  panel.signal.addEventListener("abort", () => clearTimeout(timer));

  return (state) => {
    const { name, file, draft } = state;
    setText(fileName, `${name}/config.pbtxt`);
    if (file === reported?.file && state.served === reported.served) return;
    if (!reported) controls.set(state.batching); // A running cell holds up the first check.
    [reported, disk, served] = [state, file, state.served];
    if (base === null && draft) {
      base = draft.base;
      editor.setText(plain(base));
      editor.setText(draft.text);
    } else if (base === null || (!edited() && file !== base)) follow(file);
    if (editor.text() === plain(file)) base = file;
    showStatus();
    check();
    showHistory();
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

function diffSections(diffs) {
  if (!diffs.length) return h(".wb-placeholder", {}, "The text is the same as the file.");
  return diffs.map(([title, lines]) => [h("strong", {}, title), diffLines(lines)]);
}

function diffLines(lines) {
  return lines.map((line) => {
    const hunk = line.match(/^@@ .* \+(\d+)/);
    if (hunk) return h(".wb-hunk", {}, `Line ${hunk[1]}`);
    return h({ "+": ".wb-good", "-": ".wb-error" }[line[0]] ?? "div", {}, line);
  });
}
