import { chart } from "./shared/chart.js";
import {
  button,
  enable,
  field,
  fill,
  h,
  messageArea,
  note,
  progressBar,
  refill,
  segmented,
  setText,
  slider,
} from "./shared/dom.js";
import { actions, exportNote, FORMATS, nameField } from "./shared/exporting.js";
import { formatPercent } from "./shared/format.js";
import { definePanel } from "./shared/panel.js";

const NETWORKS = {
  tutorial: "One hidden layer of 128 units. The quickest to train.",
  cnn: "Two convolution layers. Slower, and more accurate.",
  wide: "Heavy enough that batching pays on a CPU.",
};

export default definePanel("train", (panel) => {
  const messages = messageArea();
  const act = actions(panel, messages);
  const form = settingsForm();
  const exporter = exportControls(panel, act);
  const startOrStop = () => (running ? act("stop") : act("start", form.get()));
  const toggle = button("Start training", startOrStop, { kind: "primary" });
  const stage = h("strong");
  const score = h("span.wb-muted");
  const progress = progressBar("Training progress");
  const outcome = h(".wb-stack", { role: "status" });
  const notices = h(".wb-stack.wb-data-notices");
  const matrix = h("div");
  const loss = chart(panel, "Loss", { empty: "Falls as the network learns", height: 122 });
  const accuracy = chart(panel, "Accuracy", { empty: "Rises as the network learns", height: 122 });
  for (const each of [loss, accuracy]) each.setSubtitle("by epoch");
  let running = false;

  const confusionCard = h(
    ".wb-card.wb-confusion",
    {},
    h(
      "div",
      {},
      h("strong", {}, "Confusion"),
      " ",
      h("span.wb-muted", {}, "row: true, column: predicted"),
    ),
    matrix,
  );
  const curves = h(".wb-stack", {}, loss.element, accuracy.element);
  fill(
    panel.body,
    h(
      ".wb-split",
      {},
      h(".wb-side.wb-stack", {}, form.element, toggle),
      h(
        ".wb-stack",
        {},
        h(".wb-field", {}, h(".wb-spread", {}, stage, score), progress.element),
        outcome,
        exporter.element,
        messages.element,
        h(".wb-pair", {}, curves, confusionCard),
        notices,
      ),
    ),
  );

  return (state) => {
    running = Boolean(state.running);
    form.set(state.settings ?? {});
    form.element.disabled = running;
    setText(toggle, running ? "Stop" : state.stage ? "Train again" : "Start training");
    toggle.classList.toggle("wb-primary", !running && !state.trained);
    setText(stage, state.stage ?? "Ready to train");
    setText(
      score,
      state.accuracy == null ? "" : `${formatPercent(state.accuracy)} of test digits right`,
    );
    progress.set(running && !state.progress ? null : (state.progress ?? 0));
    loss.draw(state.plotly, curve(state, "loss", { rangemode: "tozero", hoverformat: ".3f" }));
    accuracy.draw(
      state.plotly,
      curve(state, "accuracy", { tickformat: ".0%", hoverformat: ".1%" }),
    );
    refill(matrix, state.confusion, confusionTable);
    refill(notices, state.notices, (all = []) => all.map((text) => note("info", text)));
    const { error, trained } = state;
    refill(outcome, [error, trained?.earlier && trained.accuracy], () => [
      error && note("error", error),
      trained?.earlier &&
        note("info", `The model trained before is kept: ${formatPercent(trained.accuracy)} right.`),
    ]);
    exporter.update(trained);
  };
});

/** A name and a button for each format, so that one model can be exported in both. */
function exportControls(panel, act) {
  let trained = null;
  const rows = ["savedmodel", "onnx"].map((format) => {
    const name = nameField({ "aria-label": `Name for the ${FORMATS[format]} export` }, show);
    const run = () => act("export", { name: name.get(), file_format: format });
    const submit = button(`Export as ${FORMATS[format]}`, run);
    return { format, name, submit };
  });
  const notes = h(".wb-stack.wb-messages", { role: "status" });
  const fields = h(
    ".wb-field",
    {},
    h("span.wb-label", {}, "Serve it as the next version of"),
    h(
      ".wb-row.wb-exports",
      {},
      rows.map(({ name, submit }) => h(".wb-spread", {}, name.input, submit)),
    ),
  );
  const element = h(".wb-stack.wb-messages", {}, fields, notes);

  function show() {
    const { formats, exports } = trained;
    fields.hidden = !formats;
    if (!formats) {
      const text = "Trained. Start a server, and export it from the Repository tab.";
      return refill(notes, text, () => note("good", text));
    }
    rows[0].submit.classList.toggle("wb-primary", !exports.length);
    // A name that is still free goes to the first format.
    const taken = { [trained.name]: FORMATS.savedmodel, ...formats };
    for (const { format, name, submit } of rows) {
      name.suggest(trained.name, format, taken);
      enable(submit, name.get());
    }
    const warnings = rows.map(({ format, name }) => name.warning(format, formats));
    refill(notes, [warnings, exports], () => [
      warnings.map((text) => text && note("warning", text)),
      exports.map((each) => exportNote(panel, act, each, "Draw a digit")),
    ]);
  }

  return {
    element,
    update(next) {
      trained = next;
      element.hidden = !trained;
      if (trained) show();
    },
  };
}

function settingsForm() {
  const about = h("span.wb-muted.wb-about");
  const describe = () => setText(about, NETWORKS[network.value]);
  const choices = [
    ["tutorial", "Tutorial"],
    ["cnn", "CNN"],
    ["wide", "Wide"],
  ];
  const network = segmented("Network", choices, describe);
  const sliders = {
    epochs: slider("Epochs", [1, 2, 3, 5, 10, 15, 20, 30, 50], String),
    batch_size: slider("Batch size", [16, 32, 64, 128, 256, 512], String),
    learning_rate: slider("Learning rate", [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1], String),
  };
  const augment = h("input", { type: "checkbox" });
  const folder = h("input.wb-input", {
    type: "text",
    placeholder: "Optional",
    spellcheck: "false",
  });
  folder.title = "A folder that holds the four MNIST files, to use instead of a download";
  const element = h(
    "fieldset.wb-stack",
    { "aria-label": "Training settings" },
    h(".wb-field", {}, h("span.wb-label", {}, "Network"), network, about),
    Object.values(sliders).map((each) => each.element),
    h("label.wb-check", {}, augment, "Augment the digits"),
    field("MNIST folder", folder),
  );
  const defaults = { network: "tutorial", epochs: 10, batch_size: 128, learning_rate: 0.001 };
  let shown = null;
  return {
    element,
    get: () => ({
      network: network.value,
      ...Object.fromEntries(Object.entries(sliders).map(([key, each]) => [key, each.get()])),
      augment: augment.checked,
      seed: JSON.parse(shown).seed,
      data_dir: folder.value.trim() || null,
    }),
    set(given) {
      if (shown === JSON.stringify(given)) return;
      shown = JSON.stringify(given);
      const settings = { ...defaults, ...given };
      network.value = settings.network;
      for (const [key, each] of Object.entries(sliders)) each.set(settings[key]);
      augment.checked = Boolean(settings.augment);
      folder.value = settings.data_dir ?? "";
      describe();
    },
  };
}

function curve({ history, settings }, key, y) {
  if (!history?.length) return null;
  const line = (name, column, color, mode) => {
    const points = history.filter((point) => point[column] != null);
    const x = points.map((point) => point.epoch);
    return { name, color, mode, x, y: points.map((point) => point[column]), cliponaxis: false };
  };
  return {
    series: [line("train", key, 1, "lines"), line("test", `val_${key}`, 2, "lines+markers")],
    x: {
      range: [0, settings.epochs],
      hoverformat: ".1f",
      nticks: 6,
    },
    y,
  };
}

function confusionTable(counts) {
  if (!counts) return h(".wb-placeholder", {}, "Which digits it mixes up, once it has trained");
  const worst = Math.max(1, ...counts.flatMap((row, i) => row.filter((_, j) => i !== j)));
  const cell = (count, truth, read) =>
    h(
      truth === read ? "td.wb-right" : "td",
      {
        title: `${truth} read as ${read}: ${count}`,
        style: `--wb-share: ${(55 * count) / worst}%`,
      },
      count || "",
    );
  return h(
    "table",
    { "aria-label": "Confusion matrix" },
    h(
      "tr",
      {},
      h("td"),
      counts.map((_, digit) => h("th", { scope: "col" }, digit)),
    ),
    counts.map((row, truth) =>
      h(
        "tr",
        {},
        h("th", { scope: "row" }, truth),
        row.map((count, read) => cell(count, truth, read)),
      ),
    ),
  );
}
