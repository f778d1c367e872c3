import { batchingControls } from "./shared/batching_controls.js";
import { fill, h, messageArea } from "./shared/dom.js";
import { definePanel, latestOnly } from "./shared/panel.js";
import { batchingKind, stepperView } from "./shared/stepper_view.js";

export default definePanel("stepper", (panel) => {
  const messages = messageArea();
  const view = stepperView(panel, messages);
  let [unsent, settings] = [{}, null];
  const configure = latestOnly(async () => {
    const change = unsent;
    unsent = {};
    messages.clear();
    await panel.call("configure", change).catch(messages.fail);
    if (!Object.keys(unsent).length) show();
  });
  const edit = (change) => {
    Object.assign(unsent, change);
    configure();
  };
  const controls = batchingControls("onchange", edit);
  const kind = batchingKind(edit);
  const show = () => [controls, kind].forEach((each) => each.set(settings));
  const desk = h(".wb-side.wb-one-row", {}, controls.element);
  fill(panel.body, kind.element, view.element, messages.element, desk);

  return (state) => {
    settings = state.settings;
    if (!configure.busy) show();
    view.update(state);
  };
});
