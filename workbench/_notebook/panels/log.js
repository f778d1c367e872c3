import {
  button,
  copyButton,
  fill,
  h,
  messageArea,
  note,
  refill,
  setText,
  stateBadge,
} from "./shared/dom.js";
import { countOf } from "./shared/format.js";
import { definePanel } from "./shared/panel.js";

const UNSERVED = "Requests are kept only while the model is served.";

export default definePanel("log", (panel) => {
  const messages = messageArea();
  const title = h(".wb-row.wb-grow");
  const failures = h(".wb-stack");
  const output = h(".wb-log-scroll.wb-log-output", {
    role: "log",
    "aria-label": "Output",
    tabindex: 0,
  });
  const requests = h(".wb-log-scroll", { role: "group", "aria-label": "Last requests" });
  const doctor = doctorView(panel);
  const opened = new Map();
  let paused = false;
  const pause = button("Pause", () => act("pause", { paused: !paused }), { kind: "small" });

  async function act(action, args, describe) {
    messages.clear();
    try {
      const result = await panel.call(action, args);
      if (describe) messages.show(describe(result));
    } catch (error) {
      messages.fail(error);
    }
    messages.element.scrollIntoView({ block: "nearest" });
  }

  const savedNote = ({ name, curl }) =>
    note(
      "good",
      [`Saved ${name}. This sends it:\n`, h("code", {}, curl)],
      copyButton(() => curl),
    );

  function requestRow(request, place) {
    const { key } = request;
    const action = (label, verb, describe) =>
      button(label, () => act(verb, { key }, describe), {
        kind: "small",
        "data-key": `${place} ${verb} ${key}`,
      });
    const alone = place === "recent";
    return h(
      ".wb-log-request",
      {},
      alone && h("span.wb-muted.wb-log-when", {}, `${request.time} · batch ${request.batch}`),
      h(
        ".wb-grow.wb-log-tensors",
        { title: request.values },
        request.id && h("code", {}, `${request.id} · `),
        h("code", {}, request.layout),
        h("code.wb-muted", {}, ` = ${request.values}`),
      ),
      alone && request.failed && h("span.wb-badge.wb-error", {}, "Failed"),
      request.kept && action("Send again", "send", (text) => note("good", text)),
      request.kept && action("Save", "save", savedNote),
    );
  }

  function failureCard(failure, index, model) {
    const { message, refused, repeats, batch, count } = failure;
    const facts = [
      failure.time,
      `version ${failure.version}`,
      !refused && `batch ${batch}`,
      repeats > 1 && countOf(repeats, "time"),
    ];
    const hidden = count - failure.requests.length;
    const card = h(
      `details.wb-log-failure.wb-${refused ? "warning" : "error"}`,
      { open: opened.get(message) ?? index === 0 },
      h(
        "summary",
        { "data-key": message, onclick: () => opened.set(message, !card.open) },
        h("strong", {}, refused ? "Refused" : "Failed"),
        h("span.wb-muted", {}, facts.filter(Boolean).join(" · ")),
        h("p.wb-log-cause", {}, message),
      ),
      h(
        ".wb-stack",
        {},
        tracebackView(failure.traceback),
        h(
          "div",
          {},
          failure.requests.map((request) => requestRow(request, "failure")),
          hidden > 0 && h("span.wb-muted", {}, `and ${countOf(hidden, "more request")}`),
        ),
        failure.debuggable && debugHint(model, batch),
      ),
    );
    return card;
  }

  fill(
    panel.body,
    h(".wb-row", {}, title, pause),
    messages.element,
    doctor.element,
    failures,
    h("section", {}, h("p.wb-label", {}, "Output"), output),
    h("section", {}, h("p.wb-label", {}, "Last requests, newest first"), requests),
  );

  return (state) => {
    paused = state.paused;
    doctor.show(state);
    setText(pause, paused ? "Resume" : "Pause");
    refill(title, [state.name, state.state], () => [
      h("strong.wb-log-name", {}, state.name),
      stateBadge(state.state),
    ]);
    refill(failures, [state.load, state.failures, state.state, state.failing_steps, state.in_python], () => [
      state.failing_steps.map((modelName) =>
        note(
          "warning",
          `Requests have failed in the step ${modelName}. Its own log has the details.`,
          panel.link(modelName, "debug", { modelName }),
        ),
      ),
      state.load && loadCard(state),
      state.failures.map((each, index) => failureCard(each, state.load ? -1 : index, state.in_python)),
    ]);
    const silence = state.python
      ? "What the model prints or logs will show here."
      : "Only a model.py that is served has its prints and logs shown here.";
    refill(output, [state.lines, silence], () =>
      state.lines.length
        ? h("div", {}, outputLines(state.lines))
        : h("p.wb-muted.wb-log-nothing", {}, silence),
    );
    const idle = state.state === "READY" ? "No request has reached the model yet." : UNSERVED;
    refill(requests, [state.requests, idle], ([all]) =>
      all.length
        ? all.map((request) => requestRow(request, "recent"))
        : h("p.wb-muted.wb-log-nothing", {}, idle),
    );
  };
});

/** The doctor may load a copy of the model, so only the app's open tab calls it unasked. */
function doctorView(panel) {
  let due = true;
  const messages = messageArea();
  const verdict = h("span.wb-muted.wb-grow");
  const findings = h(".wb-stack.wb-messages");
  const act = (...message) => panel.call(...message).then(messages.clear, messages.fail);
  const check = button("Check the model", () => act("check"), { kind: "small" });
  const heading = h(".wb-row", {}, h("strong", {}, "Doctor"), verdict, check);
  const element = h("section.wb-stack", { "aria-label": "Doctor" }, heading, messages.element, findings);

  function findingNote({ severity, place, message, fixes }, finding, number) {
    const buttons = fixes.map(([title, certain], fix) =>
      button(`${certain ? "Fix" : "Option"}: ${title}`, () => act("fix", { number, finding, fix }), {
        kind: "small",
      }),
    );
    return note(severity, [h("code.wb-muted", {}, `${place}\n`), message], buttons);
  }
  return {
    element,
    show({ doctor, state }) {
      if (doctor) due = true;
      else if (due && panel.inApp && element.offsetParent && state !== "LOADING") {
        due = false;
        check.click();
      }
      const count = doctor?.findings.length;
      const found = count ? countOf(count, "finding") : "Nothing is wrong in its files or config.";
      setText(verdict, doctor ? found : "Checks the model's files and config.");
      refill(findings, doctor, () => [
        doctor?.fixed.map((title) => note("good", `Fixed: ${title}`)),
        doctor?.findings.map((each, index) => findingNote(each, index, doctor.number)),
      ]);
    },
  };
}

function loadCard({ load, in_python: model, state }) {
  const outcome = state === "READY" ? "The previous model goes on serving." : "";
  return h(
    "section.wb-log-failure.wb-error.wb-stack",
    {},
    h(
      "div",
      {},
      h("strong", {}, "The last load failed"),
      h("span.wb-muted", {}, outcome),
      h("p.wb-log-cause", {}, load.message),
    ),
    tracebackView(load.traceback),
    load.traceback && debugHint(model, ""),
  );
}

function debugHint(model, batch) {
  const call = `${model}.debug(${batch})`;
  return h(
    ".wb-row",
    {},
    h("span.wb-muted", {}, "To stop there in the debugger, run"),
    h("code", {}, call),
    copyButton(() => call),
  );
}

/** Python's own text, with the source lines set off from the paths. */
function tracebackView(text) {
  const kindOf = (line) => {
    if (/^( {2}File "|Traceback |During handling |The above exception )/.test(line)) return "place";
    if (/^\s+[~^]+$/.test(line)) return "marks";
    return line.startsWith("    ") ? "source" : "raised";
  };
  const lines = text.trimEnd().split("\n");
  return (
    text &&
    h(
      "pre.wb-log-traceback",
      { tabindex: 0, "aria-label": "Traceback" },
      lines.map((line) => h(`span.wb-log-${kindOf(line)}`, {}, `${line}\n`)),
    )
  );
}

function outputLines(lines) {
  const several = new Set(lines.map((line) => line[2]).filter(Boolean)).size > 1;
  return lines.map(([time, tone, instance, text]) =>
    h(
      `.wb-log-line${tone && `.wb-${tone}`}`,
      { title: text.includes("\n") && text },
      h("code.wb-muted", {}, several && instance ? `${time} ${instance}` : time),
      // An error's traceback is on its card.
      h("code", {}, tone === "error" ? text.split("\nTraceback (most recent")[0] : text),
    ),
  );
}
