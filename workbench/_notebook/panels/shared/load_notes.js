import { note } from "./dom.js";

/** Why a panel's load is sending nothing. It takes what `PanelLoad.describe` gives. */
export function loadNotes({ load_paused: paused, load_error: error }) {
  return [
    paused && note("info", "The load is paused until a measurement has ended."),
    error && note("error", error),
  ];
}
