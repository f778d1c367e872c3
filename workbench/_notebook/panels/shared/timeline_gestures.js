// Turns the pointer, the wheel and the keys into the timeline's `actions`.

import { batchAt } from "./timeline_paint.js";
import { callAt } from "./timeline_steps.js";
import { streamAt } from "./timeline_streams.js";

export function followPointer(canvas, strip, actions, onPoint) {
  let drag = null;
  const under = ({ offsetX: x, offsetY: y }) => {
    const scene = actions.scene();
    if (x < scene.left) return [null];
    const call = callAt(scene, x, y);
    return call ?? (scene.data.places ? streamAt(scene, x, y) : [batchAt(scene, x, y)]);
  };
  const on = (target, name, handler) =>
    target.addEventListener(name, (event) => actions.scene() && handler(event), { passive: false });

  on(canvas, "pointerenter", () => onPoint?.(true));
  on(canvas, "pointerleave", () => {
    actions.point(null);
    onPoint?.(false);
  });
  on(canvas, "pointerdown", (event) => {
    if (event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    drag = { x: event.clientX, moved: false };
  });
  on(canvas, "pointermove", (event) => {
    if (!drag) return actions.point(...under(event));
    if (!drag.moved && Math.abs(event.clientX - drag.x) < 4) return;
    actions.pan((drag.x - event.clientX) / actions.scene().scale);
    drag = { x: event.clientX, moved: true };
  });
  on(canvas, "pointerup", (event) => drag?.moved === false && actions.choose(...under(event)));
  on(canvas, "lostpointercapture", () => (drag = null));
  on(canvas, "wheel", (event) => {
    const pixels = event.deltaMode ? 16 : 1;
    if (event.ctrlKey || event.metaKey) {
      const turn = Math.min(Math.max(event.deltaY * pixels, -50), 50);
      actions.zoom(Math.exp(turn / 125), actions.scene().timeAt(event.offsetX));
    } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      actions.pan(((event.deltaX || event.deltaY) * pixels) / actions.scene().scale);
    } else return; // A plain turn of the wheel scrolls the notebook.
    event.preventDefault();
  });

  const jump = ({ offsetX }) => {
    const { left, width } = actions.scene();
    actions.jump((offsetX - left) / (width - left));
  };
  on(strip, "pointerdown", (event) => {
    strip.setPointerCapture(event.pointerId);
    jump(event);
  });
  on(strip, "pointermove", (event) => strip.hasPointerCapture(event.pointerId) && jump(event));
}

export function followKeys(canvas, actions) {
  const keys = {
    ArrowLeft: () => actions.step(-1),
    ArrowRight: () => actions.step(1),
    Home: () => actions.step(-Infinity),
    End: () => actions.step(Infinity),
    "+": () => actions.zoom(0.5),
    "=": () => actions.zoom(0.5),
    "-": () => actions.zoom(2),
    Escape: () => actions.choose(null),
  };
  canvas.addEventListener("keydown", (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  });
}
