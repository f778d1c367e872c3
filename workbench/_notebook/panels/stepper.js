import { batchingControls } from "./shared/batching_controls.js";
import { fill, h, messageArea } from "./shared/dom.js";
import { definePanel, latestOnly } from "./shared/panel.js";
import { stepperView } from "./shared/stepper_view.js";

export default definePanel("stepper", (panel) => {
  const messages = messageArea();
  const view = stepperView(panel, messages);
  let [unsent, settings] = [{}, null];
  const configure = latestOnly(async () => {
    const change = unsent;
    unsent = {};
    messages.clear();
    await panel.call("configure", change).catch(messages.fail);
    if (!Object.keys(unsent).length) controls.set(settings);
  });
  const controls = batchingControls("onchange", (change) => {
    Object.assign(unsent, change);
    configure();
  });
  fill(panel.body, view.element, messages.element, h(".wb-side.wb-one-row", {}, controls.element));

  return (state) => {
    settings = state.settings;
    if (!configure.busy) controls.set(settings);
    view.update(state);
  };
});
