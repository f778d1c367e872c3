import { chart } from "./shared/chart.js";
import {
  SVG_NAMESPACE,
  button,
  copyButton,
  debugLink,
  emptyState,
  field,
  fill,
  h,
  messageArea,
  note,
  refill,
  segmented,
  setOptions,
  setText,
} from "./shared/dom.js";
import { formatBytes } from "./shared/format.js";
import { notReady } from "./shared/not_ready.js";
import { definePanel, latestOnly } from "./shared/panel.js";
import { snippetView } from "./shared/snippet.js";

const SOURCES = {
  none: "Omit",
  image: "Image",
  file: "File",
  text: "Text",
  lines: "Lines",
  values: "Values",
  random: "Random",
};
const PLACEHOLDERS = {
  text: "One string, of any length",
  lines: "One string on each line",
  values: "1, 2, 3  or  [[1, 2], [3, 4]]",
};

export default definePanel("probe", (panel) => {
  let forms = [];
  const messages = messageArea();
  const inputs = h(".wb-stack.wb-inputs");
  const version = h("select.wb-input", { "aria-label": "Version" });
  const answer = h("div", { role: "region", "aria-label": "The answer" });
  const code = codeView(panel, messages);
  const whole = wholeOutput(panel);
  const debug = h("div", {}, debugLink());

  const send = latestOnly(async () => {
    const fields = Object.fromEntries(forms.map((form) => [form.name, form.read()]));
    try {
      await panel.call("send", { fields, version: Number(version.value) || null });
      messages.clear();
    } catch (error) {
      messages.fail(error);
    }
  });
  const sendIfComplete = () => forms.every((form) => form.complete()) && send();

  const stop = button("Stop", () => panel.call("stop").catch(messages.fail), { hidden: true });

  const side = h(
    ".wb-side.wb-stack",
    {},
    inputs,
    h(".wb-row.wb-send", {}, button("Send", send, { kind: "primary" }), stop, version),
  );
  side.addEventListener("keydown", (event) => {
    const single = event.target.matches("input.wb-input");
    if (event.key !== "Enter" || !(single || event.shiftKey)) return;
    event.preventDefault();
    send();
  });
  const result = h(".wb-stack", {}, messages.element, debug, answer);
  const live = h(".wb-stack", {}, h(".wb-split", {}, side, result), whole.element, code.element);
  const instead = h(".wb-stack");
  fill(panel.body, instead, live);

  return (state) => {
    live.hidden = state.model.state !== "READY";
    refill(instead, state.model, () => live.hidden && notReady(panel, state.model));
    if (live.hidden) return;
    refill(inputs, state.inputs, () => {
      const context = { panel, messages, sendIfComplete, limits: state.limits };
      forms = state.inputs.map((input) =>
        inputForm(input, state.fields[input.name] ?? {}, state.files[input.name], context),
      );
      return forms.map((form) => form.element);
    });
    const numbered = state.versions.map((number) => [String(number), `Version ${number}`]);
    setOptions(version, [["", "Newest version"], ...numbered]);
    version.hidden = state.versions.length < 2;
    refill(answer, state.answer.report, (report) =>
      report ? reportNode(report) : emptyState("No answer yet", "Fill in the inputs and send them."),
    );
    stop.hidden = !state.answer.streaming;
    debug.hidden = !state.answer.failed;
    whole.show(state);
    code.show(state.answer);
  };
});

/** Builds what `panel_report` describes in Python. */
function reportNode(part, parent = null) {
  if (typeof part === "string") return part;
  const [tag, attributes, ...children] = part;
  const namespace = tag === "svg" ? SVG_NAMESPACE : (parent ?? document.body).namespaceURI;
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.map((child) => reportNode(child, element)));
  return element;
}

/** The fields of one input. `last` is what they held at the last request, before any reload. */
function inputForm(input, last, fileName, context) {
  const sources = input.sources.map((key) => [key, SOURCES[key]]);
  const source = segmented(`Source of ${input.name}`, sources, arrange);
  const text = h("textarea.wb-input", { rows: 3, spellcheck: "false" }, last.text);
  const file = filePicker(input.name, fileName, context);
  const ranges = input.ranges.map((key) => [key, key === "imagenet" ? "ImageNet" : key]);
  const pixels = segmented(`Pixel range of ${input.name}`, ranges, context.sendIfComplete);
  const range = h(".wb-field", {}, h("span.wb-label", {}, "Pixel range"), pixels);
  const shape = h("input.wb-input", { value: last.shape });
  const size = field("Shape", shape);
  if (input.sources.includes(last.source)) source.value = last.source;
  pixels.value = input.ranges.includes(last.pixels) ? last.pixels : input.pixels;

  function arrange() {
    const is = (...keys) => keys.includes(source.value);
    text.hidden = !(source.value in PLACEHOLDERS);
    text.ariaLabel = `${SOURCES[source.value]} for ${input.name}`;
    text.placeholder = PLACEHOLDERS[source.value] ?? "";
    file.element.hidden = !is("image", "file");
    file.describe(is("image") ? null : input.file);
    range.hidden = !is("image");
    size.hidden = is("random") ? !input.shape : !input.varies || is("none");
    shape.placeholder = is("random") ? input.shape : "From the data";
  }
  arrange();

  const title = h("div", {}, h("strong", {}, input.name), " ", h("code.wb-muted", {}, input.declared));
  const parts = [title, source, text, file.element, range, size];
  return {
    name: input.name,
    element: h("fieldset.wb-stack", { "aria-label": input.name }, parts),
    complete: () => file.element.hidden || file.chosen(),
    read: () => ({
      source: source.value,
      text: text.value,
      shape: size.hidden ? "" : shape.value,
      pixels: pixels.value,
    }),
  };
}

function filePicker(name, fileName, { panel, messages, sendIfComplete, limits }) {
  const title = h("strong");
  const hint = h("span.wb-muted");
  const picker = h("input", { type: "file", hidden: true });
  const zone = h("button.wb-drop", { type: "button", onclick: () => picker.click() }, title, hint);
  const showName = () => setText(title, fileName ?? "Choose or drop a file");
  showName();

  async function upload(file) {
    if (!file) return;
    try {
      if (file.size > limits.bytes) {
        const limit = formatBytes(limits.bytes);
        throw new Error(`${file.name} is over the limit of ${limit}. Shrink it first.`);
      }
      await panel.call("upload", { name, title: file.name }, [await file.arrayBuffer()]);
      fileName = file.name;
      showName();
      sendIfComplete();
    } catch (error) {
      messages.fail(error);
    }
  }

  picker.addEventListener("change", () => {
    upload(picker.files[0]);
    picker.value = "";
  });
  for (const type of ["dragover", "drop"]) {
    zone.addEventListener(type, (event) => {
      event.preventDefault();
      event.stopPropagation();
      if (type === "drop") upload(event.dataTransfer.files[0]);
    });
  }
  return {
    element: h("div", {}, zone, picker),
    chosen: () => Boolean(fileName),
    /** `kinds` is null for an image. */
    describe(kinds) {
      const most = formatBytes(limits.bytes);
      const image = `Up to ${most} and ${limits.pixels / 1e6} megapixels`;
      setText(hint, kinds ? `${kinds}, up to ${most}` : image);
      picker.accept = kinds ? "" : "image/*";
    },
  };
}

/** One output of the last answer, with nothing left out. It is fetched only while it is open. */
function wholeOutput(panel) {
  let [number, plotly, plotted] = [null, null, null];
  const messages = messageArea();
  const text = h("pre.wb-whole", { tabindex: 0, role: "region", "aria-label": "Every value" });
  const plot = chart(panel, "Values by index", { empty: "" });
  const views = [
    ["values", "Values"],
    ["plot", "Plot"],
  ];
  const read = latestOnly(async () => {
    if (!element.open || element.hidden) return;
    const wanted = view.value;
    messages.clear();
    const result = await panel.call(wanted, { name: output.value }).catch(messages.fail);
    plotted = wanted === "plot" ? result : null;
    text.hidden = copy.hidden = wanted !== "values" || result === undefined;
    setText(text, text.hidden ? "" : result);
    paint();
  });
  const view = segmented("View", views, read);
  const output = h("select.wb-input", { "aria-label": "Output", onchange: read });
  const copy = copyButton(() => text.textContent);
  const save = () =>
    panel
      .call("save", { name: output.value })
      .then((file) => messages.show(note("good", `Saved ${file}.`)), messages.fail);
  const bar = h(".wb-row", {}, output, view, copy, button("Save", save, { kind: "small" }));
  const element = h(
    "details.wb-output",
    { ontoggle: read },
    h("summary", {}, "The whole answer"),
    h(".wb-stack", {}, bar, messages.element, text, plot.element),
  );

  function paint() {
    plot.element.hidden = !plotted;
    if (!plotted || !plotly) return;
    const { rows, count } = plotted;
    const mode = rows[0].length > 100 ? "lines" : "lines+markers";
    const series = rows.map((y, row) => ({ y, mode, name: `Row ${row}`, color: row + 1 }));
    plot.setSubtitle(count > rows.length ? `the first ${rows.length} of ${count} rows` : "");
    plot.draw(plotly, { series, y: { exponentformat: "none" } });
  }
  return {
    element,
    show({ answer, plotly: reference }) {
      const names = answer.outputs ?? [];
      element.hidden = !names.length;
      plotly = reference;
      if (names.length) setOptions(output, names.map((name) => [name, name]));
      const shown = names.length ? answer.number : null; // a stream has outputs once it ends
      if (shown !== number) read();
      number = shown;
      paint();
    },
  };
}

function codeView(panel, messages) {
  let [request, texts] = [null, null];
  const fetchCode = async () => {
    texts = await panel.call("code").catch(messages.fail);
    paint();
  };
  const write = button("Write it out", fetchCode, { kind: "small" });
  const snippet = snippetView(panel, {
    controls: [write],
    onPaint: (text) => (write.hidden = Boolean(text) || !request?.code),
  });

  function paint() {
    const absent = request?.code
      ? "This request is large, so its code is written only when you ask."
      : "Send a request, and code that sends it again appears here.";
    snippet.show(texts, absent);
  }
  return {
    element: snippet.element,
    show(latest) {
      if (request?.number !== latest.number) texts = latest.code;
      request = latest;
      paint();
    },
  };
}
