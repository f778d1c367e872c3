// The page's half of panel.py.

import {
  connect,
  isCutOff,
  listenIfLate,
  onKernelChange,
  pause,
  redrawIfMissed,
} from "./connection.js";
import { button, goTo, h, note, refill, setText } from "./dom.js";

/**
 * `build(panel)` fills `panel.body` once and returns `update(state)`, which is called with each
 * new state.
 */
export function definePanel(name, build) {
  return {
    initialize({ model }) {
      listenIfLate(model);
      redrawIfMissed(model);
    },
    render({ model, el, host, signal }) {
      const inApp = Boolean(el.closest(".wb-app"));
      const trouble = h(".wb-stack.wb-trouble", { role: "status" });
      const body = h(".wb-body");
      const root = h(`.wb.wb-${name}.mathjax_ignore`, { "data-framed": !inApp }, trouble, body);
      el.append(root);
      keepKeys(root, signal);

      const go = (tab, modelName) => goTo(root, tab, modelName);
      const isVisible = reportVisibility(root, model, signal);
      const update = build({
        body,
        host,
        signal,
        inApp,
        go,
        call: caller(connect(model, isVisible, signal), root),
        /** A button to another tab; nothing when the panel stands alone. */
        link: (label, tab, { modelName, kind = "link" } = {}) =>
          (inApp || name === "app") && button(`${label} →`, () => go(tab, modelName), { kind }),
      });

      let cutOff = isCutOff(model);
      const show = () => {
        const state = cutOff ? { ...model.get("_state"), stopped: true } : model.get("_state");
        body.inert = Boolean(state.stopped);
        refill(trouble, [state.stopped, state.problem, cutOff], () => [
          state.stopped && !inApp && note("info", cutOff ? CUT_OFF : STOPPED),
          state.problem && note("error", state.problem),
        ]);
        if (Object.keys(state).some((key) => key !== "stopped" && key !== "problem")) update(state);
      };
      const follow = () => {
        if (cutOff === isCutOff(model)) return;
        cutOff = !cutOff;
        show();
      };
      onKernelChange(model, follow, signal);
      model.on("change:_state", show);
      show();
    },
  };
}

const STOPPED = "The server has stopped. Run the cell that started it, then this one, again.";
const CUT_OFF = "The kernel has restarted, stopped or lost its connection. Run the cells again.";

const QUEUED = "Waiting for the kernel. It answers clicks once the running cell ends.";
const QUEUED_AFTER_MS = 1500;

const calls = new Set();

/** Resolves when each call of the last `ms` has its reply or is that old. */
export function repliesArrived(ms) {
  const waits = [...calls].map(({ reply, since }) => {
    const left = since + ms - performance.now();
    return left > 0 && Promise.race([reply, pause(left)]);
  });
  return Promise.allSettled(waits);
}

function caller(ask, root) {
  const queued = h(".wb-toast", { role: "status" });
  root.append(queued);
  const send = (action, args = {}, buffers = []) => {
    const timer = setTimeout(() => setText(queued, QUEUED), QUEUED_AFTER_MS);
    const onTaken = () => {
      clearTimeout(timer);
      setText(queued, "");
    };
    return ask({ action, arguments: args }, { buffers, onTaken }).finally(onTaken);
  };
  return (...message) => {
    const call = { reply: send(...message), since: performance.now() };
    calls.add(call);
    return call.reply.finally(() => calls.delete(call));
  };
}

/** Runs `work` one call at a time. Of the calls made meanwhile, only the last one follows. */
export function latestOnly(work) {
  let next = null;
  const run = async (...args) => {
    next = args;
    if (run.busy) return;
    run.busy = true;
    try {
      while (next) {
        const now = next;
        next = null;
        await work(...now);
      }
    } finally {
      run.busy = false;
    }
  };
  return run;
}

// Tells the kernel whether anyone can see the panel. When one view says no, any other view that
// is visible says yes again, so the kernel need not count views.
function reportVisibility(root, model, signal) {
  let near = true;
  let reported = null;
  const isVisible = () => near && !document.hidden && !signal.aborted;
  const tell = (watched) => {
    reported = watched;
    try {
      model.send({ watched });
    } catch {
      // The kernel has gone, so nobody is left to tell.
    }
  };
  const report = () => isVisible() !== reported && tell(isVisible());
  // A panel just out of sight stays live: a running cell would hold up the news of its return.
  const observer = new IntersectionObserver(
    (entries) => {
      near = entries.at(-1).isIntersecting;
      report();
    },
    { rootMargin: "800px", scrollMargin: "800px" },
  );
  observer.observe(root);
  document.addEventListener("visibilitychange", report, { signal });
  model.on("change:_watched", () => !model.get("_watched") && isVisible() && tell(true));
  signal.addEventListener("abort", () => {
    observer.disconnect();
    report();
  });
  return isVisible;
}

// Without this, an arrow key on a slider selects another cell and "x" on a button cuts this one.
// Shortcuts with Ctrl or Cmd, such as Save, still reach JupyterLab, except from an editor. Its
// shortcuts match the focused element, so a mark on an ancestor would come too late.
function keepKeys(root, signal) {
  const decide = ({ target, ctrlKey, metaKey }) => {
    if (!(target instanceof Element && root.contains(target))) return;
    const ours = target.matches("textarea") || !(ctrlKey || metaKey);
    target.toggleAttribute("data-lm-suppress-shortcuts", ours);
  };
  window.addEventListener("keydown", decide, { capture: true, signal });
}
