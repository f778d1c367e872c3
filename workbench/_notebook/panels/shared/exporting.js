// What the Train and Repository tabs share: the name of an export, and what has become of it.

import { button, h, note } from "./dom.js";
import { versionList } from "./format.js";

export const FORMATS = { savedmodel: "SavedModel", onnx: "ONNX", plan: "TensorRT" };

/** Gives `act(action, args)`. A change that would break a model is offered again, by force. */
export function actions(panel, messages) {
  return function act(action, args) {
    messages.clear();
    return panel.call(action, args).catch((error) => {
      if (error.kind !== "BreakingChangeError") return messages.fail(error);
      const force = () => act(action, { ...args, force: true });
      messages.show(note("error", error.message, button("Go ahead anyway", force)));
    });
  };
}

/**
 * A field for a model's name. Until it is typed in, `suggest` fills it with a name that holds no
 * other format. `stored` is each model's format, by name.
 */
export function nameField(attributes, oninput) {
  const input = h("input.wb-input", { type: "text", spellcheck: "false", ...attributes });
  let typed = false;
  input.addEventListener("input", () => {
    typed = true;
    oninput();
  });
  const get = () => input.value.trim();
  const clashes = (name, format, stored) =>
    Object.hasOwn(stored, name) && stored[name] !== FORMATS[format];
  return {
    input,
    get,
    suggest(base, format, stored) {
      if (typed) return;
      let name = base;
      while (clashes(name, format, stored)) name += `_${format}`;
      if (input.value !== name) input.value = name;
    },
    warning: (format, stored) =>
      clashes(get(), format, stored) &&
      `${get()} is stored as ${stored[get()]}, and those versions cannot be served beside ` +
        `${FORMATS[format]}. Type another name to serve both.`,
  };
}

/** It takes what `Exported.describe` gives. */
export function exportNote(panel, act, { name, version, format, served }, linkLabel) {
  if (served.includes(version)) {
    const link = panel.link(linkLabel, "draw", { modelName: name });
    return note("good", `Exported as ${format}. Serving ${name} ${versionList(served)}.`, link);
  }
  const exported = `Exported ${name} v${version} as ${format}`;
  if (!served.length) {
    const load = button("Load it", () => act("load", { name }), { kind: "small" });
    return note("idle", `${exported}. ${name} is not being served.`, load);
  }
  const serve = () => act("serve", { name, versions: [version] });
  const text = `${exported}, but ${name} serves ${versionList(served)}.`;
  return note("warning", text, button(`Serve v${version}`, serve, { kind: "small" }));
}
