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
import { actions, exportNote, FORMATS, nameField } from "./shared/exporting.js";
import { countOf, formatBytes, formatPercent } from "./shared/format.js";
import { definePanel } from "./shared/panel.js";

export default definePanel("repository", (panel) => {
  const messages = messageArea();
  const act = actions(panel, messages);
  const exporter = exportForm(panel, act);
  const exported = h(".wb-stack", { role: "status" });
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
      model.reason &&
        (model.unloaded
          ? note("idle", model.reason)
          : note("warning", model.reason, panel.link("Debug", "debug", { modelName: name }))),
      h(
        ".wb-versions",
        {},
        model.versions.map((each) => versionRow(each, model, act)),
      ),
      model.file_count > 0 && files,
      !panel.inApp && model.notices.map((text) => note("info", text)),
    );
  }

  const models = h(".wb-stack", {}, path, exported, messages.element, list);
  fill(panel.body, h(".wb-split", {}, exporter.element, models));

  return (state) => {
    setText(path, state.path);
    exporter.update(state);
    refill(exported, state.exported, (each) => each && exportNote(panel, act, each, "Try it"));
    refill(list, state.models, (all) =>
      all.length
        ? all.map((model) => card(model, all.length === 1))
        : emptyState("No models yet", "Export one, or copy a model's folder into the repository."),
    );
  };
});

function versionRow(row, model, act) {
  const { version, state, reason, format, saved, size, network, accuracy } = row;
  const when = { dateStyle: "medium", timeStyle: "short" };
  const facts = [
    format,
    saved && new Date(saved).toLocaleString(undefined, when),
    size > 0 && formatBytes(size),
    network && `${network} network, ${formatPercent(accuracy)} right`,
  ];
  const choice = ([label, versions]) =>
    button(label, () => act("serve", { name: model.name, versions }), {
      kind: "small",
      "aria-label": `${label}: version ${version}`,
      "data-key": `${model.name} ${version} ${label}`,
    });
  return h(
    ".wb-version",
    { role: "group", "aria-label": `Version ${version}` },
    h("span.wb-readout", {}, `Version ${version}`),
    h(
      "div",
      {},
      h(".wb-row", {}, stateBadge(state), h("span.wb-muted", {}, reason !== model.reason && reason)),
      h("p.wb-muted", {}, facts.filter(Boolean).join(" · ")),
    ),
    h(".wb-row", {}, versionChoices(row, model.versions).map(choice)),
  );
}

/** Each button of a version's row, as its label and the versions that it would serve. */
function versionChoices({ version, state, format }, all) {
  const served = all.filter((each) => each.state === "READY");
  const others = served.map((each) => each.version).filter((each) => each !== version);
  if (all.length === 1) return [];
  if (state === "READY") return others.length ? [["Retire", others]] : [];
  const alone = [version < Math.max(...others) ? "Roll back" : "Serve", [version]];
  const canJoin = served.length > 0 && served.every((each) => each.format === format);
  return canJoin ? [alone, ["Serve too", [...others, version]]] : [alone];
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

function exportForm(panel, act) {
  let state = null;
  const source = h("select.wb-input");
  const name = nameField({}, check);
  const format = segmented("Format", Object.entries(FORMATS), check);
  const warning = h(".wb-stack");
  const run = () =>
    act("export", { source: source.value, name: name.get(), file_format: format.value });
  const submit = button("Export and serve", run, { kind: "primary" });
  const fields = h(
    ".wb-stack",
    {},
    field("Keras model", source),
    field("Serve it as", name.input),
    h(".wb-field", {}, h("span.wb-label", {}, "Format"), format),
    warning,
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

  function check() {
    const { models, formats } = state;
    name.suggest(models.length === 1 ? models[0].name : "my_model", format.value, formats);
    enable(submit, name.get());
    refill(warning, name.warning(format.value, formats), (text) => text && note("warning", text));
  }

  return {
    element: h(".wb-side.wb-stack", {}, h("strong", {}, "Export a model"), fields, nothing),
    update(next) {
      const { sources } = (state = next);
      setOptions(
        source,
        sources.map((label) => [label, label]),
      );
      fields.hidden = sources.length === 0;
      nothing.hidden = sources.length > 0;
      check();
    },
  };
}
