import { button, fill, h, messageArea, note, progressBar, refill, setText } from "./shared/dom.js";
import { definePanel } from "./shared/panel.js";

export default definePanel("progress", (panel) => {
  const messages = messageArea();
  const title = h("strong");
  const stop = button("Stop", () => panel.call("stop").catch(messages.fail), { kind: "small" });
  const progress = progressBar("Progress");
  const table = h("table.wb-table");
  const notes = h(".wb-stack.wb-messages");
  const scroller = h("div", { style: "overflow-x: auto" }, table);
  fill(
    panel.body,
    h(".wb-spread", {}, title, stop),
    progress.element,
    scroller,
    notes,
    messages.element,
  );

  return (state) => {
    const row = (tag, cells) =>
      h(
        "tr",
        {},
        cells.map((cell) => h(tag, {}, cell)),
      );
    setText(title, state.running && !state.rows.length ? "Measuring…" : state.title);
    stop.hidden = progress.element.hidden = !state.running;
    progress.set(state.progress);
    refill(table, [state.header, state.rows], () => [
      row("th", state.header),
      state.rows.map((cells) => row("td", cells)),
    ]);
    refill(notes, [state.notes, state.running], () =>
      state.notes.map((text) =>
        state.running ? h("p.wb-muted", {}, text) : note(state.failed ? "error" : "info", text),
      ),
    );
  };
});
