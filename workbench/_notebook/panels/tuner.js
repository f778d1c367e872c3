import { fill } from "./shared/dom.js";
import { definePanel } from "./shared/panel.js";
import { tunerView } from "./shared/tuner_view.js";

export default definePanel("tuner", (panel) => {
  const view = tunerView(panel);
  fill(panel.body, view.element);
  return (state) => view.update(state.plotly, state);
});
