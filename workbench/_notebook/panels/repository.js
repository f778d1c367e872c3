import {
  button,
  emptyState,
  enable,
  field,
  fill,
  h,
  messageArea,
  note,
  refill,
  segmented,
  setOptions,
  setText,
  stateBadge,
} from "./shared/dom.js";
import { countOf, formatBytes } from "./shared/format.js";
import { definePanel } from "./shared/panel.js";

export default definePanel("repository", (panel) => {
  const messages = messageArea();
  const exporter = exportForm(panel, messages);
  const path = h("code.wb-muted.wb-path");
  const list = h(".wb-stack");
  const opened = new Map();

  function action(label, name, verb) {
    const run = () => {
      messages.clear();
      return panel.call(verb, { name }).catch((error) => {
        const onCard = ["LoadError", "ConfigError"].includes(error.kind);
        messages.show(
          note("error", onCard ? `${name} did not load. Its card says why.` : error.message),
        );
      });
    };
    const attributes = { "aria-label": `${label} ${name}`, "data-key": `${verb} ${name}` };
    return button(label, run, { kind: "small", ...attributes });
  }

  function card(model, alone) {
    const { name, state } = model;
    const files = h(
      "details",
      { open: opened.get(name) ?? alone, ontoggle: () => opened.set(name, files.open) },
      h(
        "summary.wb-muted",
        { "data-key": `files ${name}` },
        `${countOf(model.file_count, "file")}, ${formatBytes(model.bytes)}`,
      ),
      fileTree(model),
    );
    return h(
      "section.wb-card.wb-stack",
      { "aria-label": name },
      h(
        ".wb-row",
        {},
        h("strong.wb-name", {}, name),
        stateBadge(state),
        h("span.wb-muted.wb-grow", {}, model.platform),
        panel.link("Config", "config", { modelName: name }),
        action(state === "READY" ? "Reload" : "Load", name, "load"),
        state === "READY" && action("Unload", name, "unload"),
      ),
      model.reason && note(model.unloaded ? "idle" : "warning", model.reason),
      h(
        ".wb-versions",
        {},
        model.versions.map((each) => versionRow(each, model)),
      ),
      model.file_count > 0 && files,
      !panel.inApp && model.notices.map((text) => note("info", text)),
    );
  }

  const models = h(".wb-stack", {}, path, messages.element, list);
  fill(panel.body, h(".wb-split", {}, exporter.element, models));

  return (state) => {
    setText(path, state.path);
    exporter.update(state);
    refill(list, state.models, (all) =>
      all.length
        ? all.map((model) => card(model, all.length === 1))
        : emptyState("No models yet", "Export one, or copy a model's folder into the repository."),
    );
  };
});

function versionRow({ version, state, reason }, model) {
  return h(
    ".wb-row",
    {},
    h("span.wb-readout", {}, `Version ${version}`),
    stateBadge(state),
    h("span.wb-muted.wb-grow", {}, reason !== model.reason && reason),
  );
}

function fileTree({ files, file_count: count }) {
  const root = new Map();
  const inFolder = ([path]) => Number(path.includes("/"));
  for (const [path, size] of files.toSorted((a, b) => inFolder(a) - inFolder(b))) {
    const parts = path.split("/");
    let folder = root;
    for (const part of parts.slice(0, -1)) {
      if (!folder.has(part)) folder.set(part, new Map());
      folder = folder.get(part);
    }
    folder.set(parts.at(-1), size);
  }
  const branch = (folder) =>
    h(
      "ul.wb-tree",
      {},
      [...folder].map(([name, entry]) =>
        entry instanceof Map
          ? h("li", {}, h("code", {}, `${name}/`), branch(entry))
          : h("li.wb-spread", {}, h("code", {}, name), h("span.wb-muted", {}, formatBytes(entry))),
      ),
    );
  const hidden = count - files.length;
  return [
    branch(root),
    hidden > 0 && h("span.wb-muted", {}, `and ${countOf(hidden, "more file")}`),
  ];
}

function exportForm(panel, messages) {
  const source = h("select.wb-input");
  const name = h("input.wb-input", { type: "text", spellcheck: "false" });
  const format = segmented("Format", [
    ["savedmodel", "SavedModel"],
    ["onnx", "ONNX"],
    ["plan", "TensorRT"],
  ]);
  const submit = button("Export and serve", run, { kind: "primary" });
  const fields = h(
    ".wb-stack",
    {},
    field("Keras model", source),
    field("Serve it as", name),
    h(".wb-field", {}, h("span.wb-label", {}, "Format"), format),
    submit,
    h("p.wb-muted", {}, "It becomes the next version, once its files answer as the model does."),
  );
  const nothing = h(
    ".wb-stack",
    {},
    h(
      "p.wb-muted",
      {},
      "Train a model, or keep any Keras model in a variable, and it shows up here.",
    ),
    h("div", {}, panel.link("Train one", "train")),
  );
  name.addEventListener("input", () => enable(submit, name.value.trim()));

  async function run() {
    const modelName = name.value.trim();
    messages.clear();
    try {
      const request = { source: source.value, name: modelName, file_format: format.value };
      const versions = await panel.call("export", request);
      const text = `Exported and checked. Serving ${modelName} v${versions.join(", v")}.`;
      messages.show(note("good", text, panel.link("Try it", "draw", { modelName })));
    } catch (error) {
      messages.fail(error);
    }
  }

  let suggested = false;
  return {
    element: h(".wb-side.wb-stack", {}, h("strong", {}, "Export a model"), fields, nothing),
    update({ sources, models }) {
      setOptions(
        source,
        sources.map((label) => [label, label]),
      );
      fields.hidden = sources.length === 0;
      nothing.hidden = sources.length > 0;
      if (!suggested) name.value = models.length === 1 ? models[0].name : "my_model";
      suggested = true;
    },
  };
}
