import { button, debugLink, emptyState, h, messageArea, progressBar } from "./dom.js";

/** What a panel shows in place of itself until its model serves. It takes `_status()`. */
export function notReady(panel, { name, state, reason, address }) {
  if (state === "LOADING") {
    const text = "The first model takes a few seconds, while its framework starts.";
    return emptyState(`Loading ${name}…`, text, progressBar("Loading").element);
  }
  if (address) return emptyState(`${name} is not being served at ${address}`, reason);
  const messages = messageArea();
  const load = () => panel.call("load_model").catch(messages.fail);
  const links = [panel.link("Config", "config"), reason && debugLink()];
  return emptyState(
    `${name} is not being served`,
    reason || "Load it to send it requests.",
    h(".wb-row", {}, button("Load it", load, { kind: "primary" }), links),
    messages.element,
  );
}
