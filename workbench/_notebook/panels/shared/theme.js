// For pictures that a script paints, which no style sheet reaches.

/** `token("muted")` is the value that `--wb-muted` has at `element`. */
export function themeOf(element) {
  const style = getComputedStyle(element);
  const token = (name) => style.getPropertyValue(`--wb-${name}`).trim();
  return { token, font: style.fontFamily };
}

/** Calls `repaint` after each change of the theme or of the element's size. */
export function keepPainted(panel, element, repaint) {
  const resizes = new ResizeObserver(() => repaint());
  // JupyterLab hides everything for a frame while it changes theme.
  const themes = new MutationObserver(() => requestAnimationFrame(() => repaint()));
  resizes.observe(element);
  themes.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  panel.signal.addEventListener("abort", () => {
    resizes.disconnect();
    themes.disconnect();
  });
}
