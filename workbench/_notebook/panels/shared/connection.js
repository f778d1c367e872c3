// The page's half of delivery.py, and what it can learn about the kernel without asking.

import { uniqueId } from "./dom.js";

const POLL_MS = { visible: 400, waiting: 60 };
const ENDED = "The kernel behind this panel has ended. Run the cell again.";
// How long ipywidgets looks for a widget after a reload, and a little more.
const LOOKUP_MS = 2500;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Whether the kernel that made the widget is gone or out of reach. Only JupyterLab and Notebook
 * give their widget manager a `kernel`, which is null if the notebook has none.
 */
export function isCutOff(model) {
  const { kernel } = model.widget_manager;
  if (kernel === undefined) return false;
  return kernel?.connectionStatus !== "connected" || !kernel.hasComm(model.get("_id"));
}

export function onKernelChange(model, listener, signal) {
  const { kernel } = model.widget_manager;
  const later = () => setTimeout(listener); // A kernel drops its comms just after it signals.
  for (const news of ["statusChanged", "connectionStatusChanged", "disposed"]) {
    kernel?.[news].connect(later);
    signal.addEventListener("abort", () => kernel?.[news].disconnect(later));
  }
}

/**
 * Gives `ask(message, {buffers, onTaken})`, which resolves to the kernel's reply. Where pushes do
 * not arrive, this polls while `isVisible()` or while a reply is due.
 */
export function connect(model, isVisible, signal) {
  const waiting = new Map();
  let pushesArrive = false;
  model.on("msg:custom", ({ id, pushed, result, error, kind }) => {
    pushesArrive ||= Boolean(pushed);
    const promise = waiting.get(id);
    waiting.delete(id);
    if (error === undefined) promise?.resolve(result);
    else promise?.reject(Object.assign(new Error(error), { kind }));
  });
  const send = (message, { buffers = [], onTaken = () => {} } = {}) =>
    new Promise((resolve, reject) => {
      const id = uniqueId();
      try {
        model.send({ id, ...message }, { iopub: { status: onTaken } }, buffers);
        waiting.set(id, { resolve, reject });
      } catch {
        reject(new Error(ENDED));
      }
    });

  async function keepPolling() {
    let last = performance.now();
    while (!signal.aborted) {
      await pause(POLL_MS.waiting);
      const due = isVisible() && performance.now() - last > POLL_MS.visible;
      if (!(due || waiting.size)) continue;
      await send({ poll: true });
      last = performance.now();
    }
  }
  const ready = send({ probe: true }).then(async () => {
    if (pushesArrive) return;
    await send({ poll: true });
    keepPolling().catch(() => {});
  });
  ready.catch(() => {}); // Each `ask` reports it.
  return (...message) => ready.then(() => send(...message));
}

/**
 * After a reload, ipywidgets says "model not found" of a widget that comes back just as it stops
 * looking. This draws the panel in that output after all, which follows the panel's reminder.
 */
export async function redrawIfMissed(model) {
  await pause(LOOKUP_MS);
  const [manager, id] = [model.widget_manager, model.get("_id")];
  for (const reminder of document.querySelectorAll(`[data-wb-panel="${id}"]`)) {
    const output = reminder.closest(".jp-OutputArea-child")?.nextElementSibling;
    const missed = output?.querySelector(".jp-OutputArea-output.jupyter-widgets:not(:has(*))");
    if (missed) missed.replaceChildren((await manager.create_view(await manager.get_model(id))).el);
  }
}

/**
 * If a script takes over 2 s to load, as on a busy machine, anywidget drops each message to its
 * widget for good. This hands them to ipywidgets' own handler, and asks for the state again.
 */
export async function listenIfLate(model) {
  const widget = await model.widget_manager.get_model(model.get("_id"));
  try {
    await widget._handle_comm_msg({ content: { data: {} } });
  } catch {
    const { _handle_comm_msg: handle } = Object.getPrototypeOf(Object.getPrototypeOf(widget));
    widget.comm.on_msg(handle.bind(widget));
    widget.comm.send({ method: "request_state" });
  }
}
