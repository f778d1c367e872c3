import { costView } from "./shared/cost_view.js";
import { fill } from "./shared/dom.js";
import { definePanel } from "./shared/panel.js";

export default definePanel("cost", (panel) => {
  const view = costView(panel);
  fill(panel.body, view.element);
  return (state) => view.update(state.plotly, state.cost);
});
