// The list of completions under an editor's caret. The focus stays in the text box.

import { fill, h, uniqueId } from "./dom.js";

export function suggestionList(input, onAccept) {
  const element = h(".wb-suggestions", {
    id: uniqueId(),
    role: "listbox",
    "aria-label": "Completions",
    hidden: true,
    onpointerdown: (event) => event.preventDefault(),
  });
  input.setAttribute("aria-autocomplete", "list");
  input.setAttribute("aria-controls", element.id);
  let offer = null;
  let chosen = 0;

  function choose(index) {
    chosen = (index + offer.options.length) % offer.options.length;
    [...element.children].forEach((row, at) => (row.ariaSelected = String(at === chosen)));
    const row = element.children[chosen];
    input.setAttribute("aria-activedescendant", row.id);
    const lowest = row.offsetTop + row.offsetHeight - element.clientHeight;
    element.scrollTop = Math.max(lowest, Math.min(element.scrollTop, row.offsetTop));
  }

  function accept(index) {
    const { start, end, options } = offer;
    show(null);
    onAccept(start, end, options[index]);
  }

  /** `place(element)` positions the list once it has its size. */
  function show(next, place) {
    offer = next;
    element.hidden = !offer;
    if (!offer) return input.removeAttribute("aria-activedescendant");
    const row = ({ label, detail }, index) =>
      h(
        "div",
        { id: `${element.id}-${index}`, role: "option", onclick: () => accept(index) },
        h("span", {}, label),
        detail && h("span.wb-muted", {}, detail),
      );
    fill(element, offer.options.map(row));
    place(element);
    choose(0);
  }

  return {
    element,
    show,
    /** What a key does while the list is open, if anything. */
    commandFor: (key) =>
      offer &&
      {
        arrowdown: () => choose(chosen + 1),
        arrowup: () => choose(chosen - 1),
        enter: () => accept(chosen),
        tab: () => accept(chosen),
      }[key],
  };
}
