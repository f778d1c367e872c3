import { button, emptyState, fill, h, messageArea, note, refill, setText } from "./shared/dom.js";
import { countOf } from "./shared/format.js";
import { loadNotes } from "./shared/load_notes.js";
import { notReady } from "./shared/not_ready.js";
import { definePanel, latestOnly } from "./shared/panel.js";
import { pipelineGraph } from "./shared/pipeline_graph.js";
import { unpackRecording } from "./shared/timeline_data.js";
import { timelineView } from "./shared/timeline_view.js";

const CLIENT_COUNTS = [1, 2, 4, 8, 16, 32, 64];

export default {
  // The recording is a trait of its own, so that it travels as bytes and only when it changes.
  render: (context) =>
    definePanel("timeline", (panel) => timelinePanel(panel, context.model)).render(context),
};

function timelinePanel(panel, model) {
  const messages = messageArea();
  const status = h("span");
  const pause = button("Pause", () => setPaused(!paused), { kind: "small" });
  const load = loadSwitch(panel, messages);
  const graph = h(".wb-stack");
  const instead = h(".wb-stack");
  const trouble = h(".wb-stack");
  const insights = h(".wb-stack");
  let [state, packed, shown] = [null, null, null];
  let [paused, pointing] = [false, false];

  const timeline = timelineView(panel, {
    steady: Boolean(model.get("_state").model),
    controls: [status, pause, load.element],
    onMove: () => state.model && !paused && setPaused(true),
    onPoint(over) {
      pointing = over;
      update(state);
    },
  });

  const tell = latestOnly(() =>
    panel.call("pause", { at: paused ? shown.serial : null }).catch(messages.fail),
  );
  function setPaused(wanted) {
    paused = wanted;
    if (!paused) timeline.show(shown, { anchor: "end" });
    tell();
    update(state);
  }

  const save = (kind) => async () => {
    try {
      const path = await panel.call("save", { kind, at: shown.serial });
      messages.show(note("good", `Saved as ${path}`));
    } catch (error) {
      messages.fail(error);
    }
  };
  const saving = h(
    ".wb-row",
    {},
    button("Save", save("run"), { kind: "small", title: "A file that wb.read() opens" }),
    button("Export for Perfetto", save("perfetto"), { kind: "small" }),
  );
  const scope = h("span.wb-muted");
  const heading = h("span", {}, h("strong", {}, "What shaped it"), " ", scope);
  const explained = h(".wb-stack", {}, h(".wb-spread", {}, heading, saving), insights);
  fill(panel.body, graph, instead, timeline.element, trouble, messages.element, explained);

  function takeRecording() {
    const latest = model.get("_picture");
    // A picture must hold still under the pointer.
    if (latest === packed || !latest?.byteLength || (pointing && !paused && shown)) return;
    const data = unpackRecording(latest);
    // While paused, the only news is the earlier part of what is on show.
    if (paused && shown && data.serial !== shown.serial) return;
    const anchor = paused && shown ? "keep" : state.model ? "end" : "middle";
    timeline.show(data, { anchor, choose: !state.model });
    [packed, shown] = [latest, data];
    setText(scope, data.scope);
    refill(insights, data.insights, insightList);
    const limit = data.insights.find(({ kind }) => kind === "limiting_step")?.step;
    refill(graph, [data.graph, limit], ([steps]) => steps.length > 0 && pipelineGraph(steps, limit));
  }

  function update(next) {
    state = next;
    if (!tell.busy) paused = state.paused;
    takeRecording();
    const empty = !shown?.batches.count;
    explained.hidden = empty;
    pause.hidden = load.element.hidden = !state.model;
    setText(pause, paused ? "Follow" : "Pause");
    load.update(state);
    refill(status, badgeOf(state, paused, pointing), ([tone, text]) =>
      h(`span.wb-badge.wb-${tone}`, {}, text),
    );
    refill(instead, [empty, state.model, state.running], () => empty && nothingYet(state));
    refill(trouble, [state.load_paused, state.load_error], () => loadNotes(state));
  }

  function nothingYet({ model: served, running }) {
    if (!served) return emptyState("This recording is empty", "No request succeeded in it.");
    if (served.state !== "READY") return notReady(panel, served);
    return emptyState(
      running ? "Waiting for the first answers…" : `No requests to ${served.name} yet`,
      "Each request will appear here as a bar that flows into its batch. Send some from any " +
        "client, or start a load.",
      running
        ? button("Stop load", () => load.send(false))
        : button("Start load", () => load.send(true), { kind: "primary" }),
    );
  }

  return update;
}

function badgeOf({ model, active, simulated }, paused, pointing) {
  if (!model) return simulated ? ["warning", "Simulated"] : ["idle", "Recorded"];
  if (paused) return ["warning", "Paused"];
  if (!active) return ["idle", "Idle"];
  return pointing ? ["info", "Held"] : ["good", "Live"];
}

function insightList(insights) {
  const item = ({ kind, title, text, advice }) =>
    h(
      "li",
      { "data-kind": kind },
      h("p", {}, h("strong", {}, `${title}. `), text),
      advice && h("p", {}, h("span.wb-try", {}, "Try: "), advice),
    );
  return h("ol.wb-insights", { "aria-label": "What shaped it" }, insights.map(item));
}

function loadSwitch(panel, messages) {
  let running = false;
  const send = latestOnly((start) => {
    messages.clear();
    const sent = start
      ? panel.call("start", { concurrency: Number(clients.value) })
      : panel.call("stop");
    return sent.catch(messages.fail);
  });
  const clients = h(
    "select.wb-input",
    { "aria-label": "Concurrent clients", onchange: () => running && send(true) },
    CLIENT_COUNTS.map((value) =>
      h("option", { value, selected: value === 8 }, countOf(value, "client")),
    ),
  );
  const toggle = button("Start load", () => send(!running), { kind: "small" });
  toggle.title = "Requests come from another process, for ten minutes at most";
  let known = null;
  return {
    element: h(".wb-row.wb-load", {}, toggle, clients),
    send,
    update(state) {
      running = state.running;
      setText(toggle, running ? "Stop load" : "Start load");
      const concurrency = state.load?.concurrency;
      if (concurrency !== known && CLIENT_COUNTS.includes(concurrency)) {
        clients.value = concurrency;
      }
      known = concurrency;
    },
  };
}
