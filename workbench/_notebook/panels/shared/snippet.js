import { copyButton, h, segmented, setText } from "./dom.js";

/** A request as code, in the client that the user picks. `controls` join its bar. */
export function snippetView(panel, { controls = [], onPaint = () => {} } = {}) {
  let [texts, absent] = [null, ""];
  const code = h("pre", { tabindex: 0, role: "region", "aria-label": "The request as code" });
  const clients = [
    ["curl", "curl"],
    ["python", "tritonclient"],
  ];
  const language = segmented("Client", clients, paint);
  const copy = copyButton(() => texts[language.value]);
  const title = h("strong", {}, "The same request");
  const next = panel.link("Now send thousands", "batching");
  const bar = h(".wb-row", {}, title, language, copy, ...controls, h(".wb-grow"), next);

  function paint() {
    const text = texts?.[language.value];
    copy.hidden = !text;
    code.classList.toggle("wb-muted", !text);
    setText(code, text ?? absent);
    onPaint(text);
  }
  return {
    element: h(".wb-snippet", {}, bar, code),
    /** `latest` has `curl` and `python`. Without it, `placeholder` shows. */
    show(latest, placeholder) {
      [texts, absent] = [latest, placeholder];
      paint();
    },
  };
}
