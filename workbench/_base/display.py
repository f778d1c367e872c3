"""How results show themselves: as text in a terminal, and as HTML in a notebook.

Most results describe themselves as a `Table`. Richer ones build elements with `tag` and pass them
to `to_html`. Either way the HTML is serialized from an element tree, so a string can only ever
become text, and `display.css` is the one style sheet.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self, TypeAlias, TypeVar, overload
from xml.etree.ElementTree import Element, tostring

Item = TypeVar("Item")
Child: TypeAlias = "Element | str | Iterable[Child] | None"

_DIFF_CLASSES = {"+": ".added", "-": ".removed"}
_LONGEST_OPEN_DIFF = 20  # lines


@dataclass(frozen=True)
class Table:
    """A title, rows, notes and a unified diff, shown in that order. Any may be empty."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    notes: Sequence[str] = ()
    diff: str = ""

    def text(self) -> str:
        cells = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        parts = (self.title, *lines, *self.notes, *self._diff_lines())
        return "\n".join(filter(None, parts))

    def html(self) -> str:
        rows = [map(str, row) for row in self.rows]
        return to_html(
            tag("b", self.title) if self.title else None,
            table(self.header, rows) if self.header or rows else None,
            (note("plain", text) for text in self.notes if text),
            diff_view(self._diff_lines()),
            fit=True,
        )

    def _diff_lines(self) -> list[str]:
        return self.diff.splitlines()[2:]  # the first two name the files


class ShownAsTable:
    """Gives a result its text and HTML forms from one `_table` method."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


class TableOf(ShownAsTable, Sequence[Item]):
    """A sequence of results that is shown as one table."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = tuple(items)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Item | Self:
        return type(self)(self._items[index]) if isinstance(index, slice) else self._items[index]

    def __len__(self) -> int:
        return len(self._items)


def tag(selector: str, *children: Child, **attributes: object) -> Element:
    """Make an element, as in `tag("p.muted", "text", aria_label="...")`.

    The selector is a tag name, which defaults to div, and then classes. Each class gets the prefix
    `wbr-`.
    """
    name, *classes = selector.split(".")
    element = Element(name or "div", {k.replace("_", "-"): str(v) for k, v in attributes.items()})
    if classes:
        element.set("class", " ".join(f"wbr-{each}" for each in classes))
    _append(element, children)
    return element


def _append(parent: Element, child: Child) -> None:
    if isinstance(child, Element):
        parent.append(child)
    elif isinstance(child, str):
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + child
        else:
            parent.text = (parent.text or "") + child
    elif child is not None:
        for each in child:
            _append(parent, each)


def note(tone: str, *children: Child) -> Element:
    """A boxed remark. `tone` is "plain", "info", "good", "warning" or "error"."""
    return tag(f".note.{tone}", children)


def stat(label: str, value: str, unit: str = "") -> Element:
    """A headline figure under its label."""
    return tag(".stat", tag(".muted", label), tag("b", value), " ", tag("span.muted", unit))


def table(header: Sequence[str], rows: Iterable[Iterable[Child]]) -> Element:
    head = tag("thead", tag("tr", (tag("th", cell) for cell in header))) if header else None
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag(".scroll", tag("table", head, body))


def diff_view(lines: Sequence[str]) -> Element | None:
    """Show the lines of a diff with additions and removals tinted. A long diff starts folded."""
    if not lines:
        return None
    rows = (tag(_DIFF_CLASSES.get(line[:1], ""), line) for line in lines if line[:2] != "@@")
    shown = tag("pre.diff", rows)
    if len(lines) <= _LONGEST_OPEN_DIFF:
        return shown
    signs = [line[:1] for line in lines]
    counts = f"Lines changed: {signs.count('+')} added, {signs.count('-')} removed"
    return tag("details", tag("summary", counts), shown)


def to_html(*children: Child, fit: bool = False) -> str:
    """The HTML for a cell's output. With `fit`, its frame is only as wide as its content."""
    root = tag(".report.framed.fit" if fit else ".report.framed", children)
    # Those classes keep Jupyter from reading dollar signs as mathematics.
    root.set("class", f"{root.get('class')} tex2jax_ignore mathjax_ignore")
    return f"<style>{_styles()}</style>{tostring(root, encoding='unicode', method='html')}"


def to_panel(*children: Child) -> list[object]:
    """The elements for a panel, which accepts no markup: nested [tag, attributes, *children]."""

    def nested(element: Element) -> list[object]:
        inner = [part for child in element for part in (nested(child), child.tail)]
        return [element.tag, element.attrib, *filter(None, (element.text, *inner))]

    return nested(tag(".report", tag("style", _styles()), children))


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def short_number(value: float, digits: int = 4) -> str:
    """A few significant digits, but all of the whole part: 12345 is not 1.234e+04."""
    if 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:.0f}"
    return f"{value:.{digits}g}".replace("nan", "NaN")


@cache
def _styles() -> str:
    return " ".join(Path(__file__).with_name("display.css").read_text("utf-8").split())
