import {
  emptyState,
  fill,
  h,
  refill,
  setOptions,
  setText,
  stateBadge,
  uniqueId,
} from "./shared/dom.js";
import { definePanel, latestOnly } from "./shared/panel.js";

export default definePanel("app", (panel) => {
  const addresses = h(".wb-addresses");
  const serverState = h("span");
  const modelState = h("span.wb-row");
  const notices = h(".wb-notices", { role: "status", "aria-label": "Notices" });
  const chooser = h("select.wb-input", {
    "aria-label": "Model",
    title: "Model",
    onchange: () => select(tabs.current(), chooser.value),
  });
  const choice = h(".wb-row.wb-choice", {}, chooser, modelState);
  const tabs = tabStrip(panel, (key) => select(key));

  const remember = latestOnly((tab, model) => panel.call("select", { tab, model }).catch(() => {}));
  function select(key, modelName) {
    tabs.open(key);
    if (modelName) chooser.value = modelName;
    remember(key, modelName ?? chooser.value);
  }

  panel.body.addEventListener("wb-go", ({ detail }) => {
    select(detail.tab, detail.modelName);
    tabs.focus();
  });
  const brand = h("span.wb-brand", {}, h("span.wb-logo", {}, h("i"), h("i"), h("i")), "Workbench");
  const title = h(".wb-spread.wb-title", {}, h(".wb-row", {}, brand, serverState), addresses);
  const navigation = h(".wb-spread.wb-navigation", {}, tabs.list, choice);
  fill(panel.body, h("header", {}, title, navigation, notices), tabs.pages);

  return (state) => {
    refill(serverState, Boolean(state.stopped), (stopped) =>
      h(`span.wb-badge.wb-${stopped ? "idle" : "good"}`, {}, stopped ? "Stopped" : "Running"),
    );
    refill(addresses, state.addresses, (all) =>
      Object.entries(all).map(([label, url]) => url && h("span", {}, label, h("code", {}, url))),
    );
    setOptions(
      chooser,
      state.models.map((name) => [name, name]),
    );
    if (!remember.busy) chooser.value = state.model;
    choice.hidden = !state.model;
    refill(modelState, [state.state, state.versions], () => [
      state.state && stateBadge(state.state),
      state.versions.length > 0 && h("span.wb-muted", {}, `v${state.versions.join(", v")}`),
    ]);
    refill(notices, [state.cpu_notices, state.notices], () => [
      cpuLine(state.cpu_notices),
      noticeList(state.notices),
    ]);
    tabs.update(state);
  };
});

function cpuLine(reasons) {
  const lines = reasons.map((text) => h("p", {}, text));
  return lines.length > 0 && h("details", {}, h("summary", {}, "Running on the CPU"), lines);
}

function noticeList(texts) {
  const lines = texts.map((text) => h("p", {}, text));
  const rest = lines.length > 3 ? lines.splice(2) : null;
  return [lines, rest && h("details", {}, h("summary", {}, `${rest.length} more`), rest)];
}

/** The tabs and their pages. A page's widget is rendered when the page is first opened. */
function tabStrip(panel, onSelect) {
  const list = h(".wb-tabs", { role: "tablist", "aria-label": "Workbench", onkeydown });
  const pages = h(".wb-pages");
  const entries = new Map();
  let current = null;

  function onkeydown(event) {
    const keys = [...entries.keys()];
    const at = keys.indexOf(current);
    const target = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    onSelect(keys.at(target % keys.length));
    entries.get(current).tab.focus();
  }

  function add(key, label) {
    const [tabId, pageId] = [uniqueId(), uniqueId()];
    const attributes = { role: "tab", id: tabId, "aria-controls": pageId, "data-tab": key };
    const tab = h("button.wb-tab", { ...attributes, onclick: () => onSelect(key) }, label);
    const page = h("div", { role: "tabpanel", id: pageId, "aria-labelledby": tabId });
    entries.set(key, { tab, page });
    list.append(tab);
    pages.append(page);
  }

  async function mount(entry) {
    if (entry.mounted === entry.widget) return;
    entry.mounted = entry.widget;
    entry.lifetime?.abort();
    entry.lifetime = new AbortController();
    const signal = AbortSignal.any([panel.signal, entry.lifetime.signal]);
    const el = h("div");
    fill(entry.page, el);
    if (!entry.widget) {
      const links = [panel.link("Train one", "train"), panel.link("Repository", "repository")];
      const text = "This repository is empty. Export a model into it first.";
      return fill(el, emptyState("No model yet", text, h(".wb-row", {}, links)));
    }
    const widget = await panel.host.getWidget(entry.widget);
    if (!signal.aborted) await widget.render({ el, signal });
  }

  function open(key) {
    current = key;
    for (const [each, { tab, page }] of entries) {
      tab.ariaSelected = String(each === key);
      tab.tabIndex = each === key ? 0 : -1;
      page.hidden = each !== key;
    }
    mount(entries.get(key));
  }

  return {
    list,
    pages,
    open,
    current: () => current,
    focus: () => entries.get(current).tab.focus(),
    update({ tabs, tab: first, model }) {
      for (const { key, label, widget } of tabs) {
        if (!entries.has(key)) add(key, label);
        setText(entries.get(key).tab, label);
        entries.get(key).widget = widget;
        entries.get(key).page.dataset.model = model;
      }
      open(current ?? first);
    },
  };
}
