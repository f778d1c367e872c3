import {
  button,
  emptyState,
  field,
  fill,
  h,
  messageArea,
  note,
  refill,
  setOptions,
  setText,
  stat,
} from "./shared/dom.js";
import { formatBytes, formatNumber, formatPercent } from "./shared/format.js";
import { notReady } from "./shared/not_ready.js";
import { definePanel, latestOnly } from "./shared/panel.js";
import { snippetView } from "./shared/snippet.js";

const PAD_SIDE = 560;
const SENT_SIDE = 140;
const PEN_WIDTH = 38;
const SHORTEST_DIGIT = 2 * PEN_WIDTH;

export default definePanel("draw", (panel) => {
  let uploadLimit = 0;
  let isNew = true;
  const messages = messageArea();
  const answers = [answerView(), answerView()];
  const beside = answers[1].element;
  const chooser = versionChooser((choice) => panel.call("choose", choice).catch(messages.fail));
  const request = requestView(panel);
  const pad = drawingPad({
    onStroke: () => ask(() => panel.call("strokes", { side: SENT_SIDE }, [pad.ink()])),
    onDot: () => ask(() => Promise.reject(new Error("That is only a dot. Keep drawing."))),
  });

  function show(result) {
    answers.forEach((each, index) => each.show(result, result?.readings[index]));
    request.show(result);
  }

  // One request is in flight at most, and it is always the newest picture that goes next.
  const ask = latestOnly(async (send) => {
    try {
      show(await send());
      messages.clear();
    } catch (error) {
      show(null);
      messages.fail(error);
    }
  });

  function clear() {
    pad.clear();
    return ask(() => panel.call("clear"));
  }

  const sample = () =>
    ask(async () => {
      const result = await panel.call("sample");
      pad.showPicture(digitCanvas(result.pixels));
      return result;
    });

  const upload = (file) =>
    ask(async () => {
      pad.clear();
      if (file.size > uploadLimit) {
        await panel.call("clear");
        const limit = formatBytes(uploadLimit);
        throw new Error(`${file.name} is over the limit of ${limit}. Crop or shrink it first.`);
      }
      // Only a preview: the kernel reads more formats than a browser does.
      createImageBitmap(file).then(pad.showPicture, () => {});
      return panel.call("upload", {}, [await file.arrayBuffer()]);
    });

  const picker = h("input", { type: "file", accept: "image/*", hidden: true });
  picker.addEventListener("change", () => {
    if (picker.files[0]) upload(picker.files[0]);
    picker.value = "";
  });
  const buttons = h(
    ".wb-row.wb-tools",
    {},
    button("Clear", clear, { kind: "small" }),
    button("Sample digit", sample, { kind: "small", repeats: true }),
    button("Upload…", () => picker.click(), { kind: "small" }),
    picker,
  );
  const controls = h(".wb-stack", {}, pad.element, buttons, chooser.element);
  const readings = h(".wb-readings", {}, answers[0].element);
  const board = h(".wb-board", {}, controls, readings);
  const unserved = h(".wb-stack");
  const live = h(".wb-stack", {}, board, unserved, messages.element, request.element);
  const instead = h(".wb-stack");
  acceptFiles(live, upload);
  fill(panel.body, instead, live);

  return (state) => {
    uploadLimit = state.upload_limit;
    live.hidden = state.model.state !== "READY" || Boolean(state.misfit);
    refill(instead, [state.model, state.misfit], () => {
      if (!state.misfit) return live.hidden && notReady(panel, state.model);
      const title = `${state.model.name} does not read digits`;
      return emptyState(title, state.misfit, panel.link("Put it under load", "batching"));
    });
    chooser.update(state);
    refill(unserved, state.unserved, (all) =>
      all.map((version) => note("info", `Version ${version} is not served, so it is not asked.`)),
    );
    if (state.choice.beside === null) beside.remove();
    else if (!beside.parentNode) readings.append(beside);
    if (isNew && state.answer) {
      show(state.answer);
      pad.showPicture(digitCanvas(state.answer.pixels));
    }
    isNew = false;
    // The versions to ask have changed, so they get the digit that is on show.
    if (state.answer?.stale && !ask.busy) {
      show(null);
      if (!live.hidden) ask(() => panel.call("again"));
    }
  };
});

function versionChooser(choose) {
  const numberIn = (select) => (select.value ? Number(select.value) : null);
  const send = latestOnly(() => choose({ version: numberIn(first), beside: numberIn(second) }));
  const [first, second] = [0, 1].map(() => h("select.wb-input", { onchange: () => send() }));
  const element = h(".wb-pair", {}, field("Ask", first), field("Compare with", second));
  return {
    element,
    update({ versions, choice }) {
      const options = (all) => all.map((each) => [String(each), `Version ${each}`]);
      element.hidden = versions.length < 2;
      setOptions(first, [["", "The newest"], ...options(versions)]);
      setOptions(second, [["", "None"], ...options(versions.filter((v) => v !== choice.first))]);
      if (send.busy) return;
      first.value = choice.version ?? "";
      second.value = choice.beside ?? "";
    },
  };
}

function acceptFiles(element, upload) {
  const take = (event, files) => {
    if (!files.length) return;
    event.preventDefault();
    event.stopPropagation();
    upload(files[0]);
  };
  element.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    event.stopPropagation();
    element.classList.add("wb-dropping");
  });
  for (const end of ["dragleave", "drop"]) {
    element.addEventListener(end, () => element.classList.remove("wb-dropping"));
  }
  element.addEventListener("drop", (event) => take(event, event.dataTransfer.files));
  element.addEventListener("paste", (event) => take(event, event.clipboardData.files));
}

/** Every stroke starts as a dot, which is no digit, so it is kept back until it has grown. */
function drawingPad({ onStroke, onDot }) {
  const canvas = h("canvas", { width: PAD_SIDE, height: PAD_SIDE });
  const invitation = h(
    ".wb-invitation",
    {},
    h("strong", {}, "Draw a digit"),
    "or drop or paste an image",
  );
  const label = "Drawing pad. Without a pointer, use Sample digit or Upload, or paste an image.";
  const element = h(
    ".wb-pad",
    { tabindex: 0, role: "img", "aria-label": label },
    canvas,
    invitation,
  );
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const small = new OffscreenCanvas(SENT_SIDE, SENT_SIDE).getContext("2d", {
    willReadFrequently: true,
  });
  Object.assign(context, { lineWidth: PEN_WIDTH, lineCap: "round", strokeStyle: "#fff" });
  let holdsPicture = false;
  let pen = null;
  let inkLength = 0;

  function clear() {
    context.clearRect(0, 0, PAD_SIDE, PAD_SIDE);
    holdsPicture = invitation.hidden = false;
    inkLength = 0;
  }

  function lineTo(event) {
    const box = canvas.getBoundingClientRect();
    const x = ((event.clientX - box.left) * PAD_SIDE) / box.width;
    const y = ((event.clientY - box.top) * PAD_SIDE) / box.height;
    context.beginPath();
    context.moveTo(pen.x ?? x - 0.1, pen.y ?? y);
    context.lineTo(x, y);
    context.stroke();
    inkLength += Math.hypot(x - (pen.x ?? x), y - (pen.y ?? y));
    Object.assign(pen, { x, y });
  }

  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || pen) return;
    if (holdsPicture) clear();
    invitation.hidden = true;
    element.setPointerCapture(event.pointerId);
    pen = { id: event.pointerId };
    lineTo(event);
  });
  element.addEventListener("pointermove", (event) => {
    if (pen?.id !== event.pointerId) return;
    for (const each of [...(event.getCoalescedEvents?.() ?? []), event]) lineTo(each);
    if (inkLength >= SHORTEST_DIGIT) onStroke();
  });
  element.addEventListener("lostpointercapture", (event) => {
    if (pen?.id !== event.pointerId) return;
    pen = null;
    if (inkLength >= SHORTEST_DIGIT) onStroke();
    else onDot();
  });

  return {
    element,
    clear,
    showPicture(picture) {
      const scale = PAD_SIDE / Math.max(picture.width, picture.height);
      const [width, height] = [scale * picture.width, scale * picture.height];
      clear();
      context.drawImage(picture, (PAD_SIDE - width) / 2, (PAD_SIDE - height) / 2, width, height);
      holdsPicture = invitation.hidden = true;
    },
    /** One byte of ink for each pixel of a smaller copy. */
    ink() {
      small.clearRect(0, 0, SENT_SIDE, SENT_SIDE);
      small.drawImage(canvas, 0, 0, SENT_SIDE, SENT_SIDE);
      const { data } = small.getImageData(0, 0, SENT_SIDE, SENT_SIDE);
      return Uint8Array.from({ length: data.length / 4 }, (_, index) => data[4 * index + 3]).buffer;
    },
  };
}

function digitCanvas(pixels, canvas = h("canvas", { width: 28, height: 28 })) {
  const image = new ImageData(28, 28);
  pixels.forEach((value, index) => image.data.set([255, 255, 255, value], 4 * index));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function answerView() {
  const digit = h("span.wb-digit");
  const confidence = h("span.wb-muted");
  const tensor = h("canvas.wb-tensor", {
    width: 28,
    height: 28,
    role: "img",
    "aria-label": "The tensor sent",
  });
  const [version, latency] = [stat("Version"), stat("Round trip")];
  const bars = Array.from({ length: 10 }, (_, label) =>
    h("li", {}, h("span.wb-muted"), h(".wb-column", {}, h("div")), h("strong", {}, label)),
  );
  const element = h(
    ".wb-card.wb-reading",
    {},
    h(
      ".wb-verdict",
      {},
      h(".wb-field.wb-sent", {}, h("span.wb-label", {}, "Sent, 28×28"), tensor),
      h(
        ".wb-field",
        { role: "status" },
        h("span.wb-label", {}, "Prediction"),
        h("div", {}, digit, " ", confidence),
      ),
      h(".wb-facts", {}, version.element, latency.element),
    ),
    h("ol.wb-bars", { "aria-label": "Probability of each digit" }, bars),
  );

  function show(sent, result) {
    const shares = result?.probabilities ?? [];
    const best = shares.indexOf(Math.max(...shares));
    setText(digit, result ? String(best) : "?");
    setText(confidence, formatPercent(shares[best]) ?? "");
    digit.classList.toggle("wb-unknown", !result);
    digitCanvas(sent?.pixels ?? [], tensor);
    tensor.title = sent?.tensor ?? "";
    version.set(result && String(result.version));
    latency.set(formatNumber(result?.latency_ms), "ms");
    bars.forEach((bar, label) => {
      bar.style.setProperty("--wb-share", shares[label] ?? 0);
      bar.classList.toggle("wb-best", label === best);
      setText(bar.firstChild, formatPercent(shares[label], 0) ?? "");
    });
  }
  show(null);
  return { element, show };
}

function requestView(panel) {
  const snippet = snippetView(panel);
  const show = (result) =>
    snippet.show(result, "Draw something, and code that sends it appears here.");
  show(null);
  return { element: snippet.element, show };
}
