"""The text and HTML forms of results. Cells are always shown as text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Self, TypeVar, overload

Item = TypeVar("Item")

# In a notebook, a plain paragraph of output passes for the prose of the next cell.
_NOTE_STYLE = "font-size:13px;margin:0 0 6px;padding-left:8px;border-left:3px solid #8886"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""
    notes: Sequence[str] = ()

    def text(self) -> str:
        cells = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join(line for line in (self.title, *lines, *self.notes) if line)

    def html(self) -> str:
        def row(tag: str, cells: Sequence[object]) -> str:
            opening = f'<{tag} style="text-align:left">'
            return "<tr>" + "".join(f"{opening}{escape(str(c))}</{tag}>" for c in cells) + "</tr>"

        title = f"<p><b>{escape(self.title)}</b></p>" if self.title else ""
        body = "".join(row("td", cells) for cells in self.rows)
        head = f"<thead>{row('th', self.header)}</thead>"
        table = f"<table>{head}<tbody>{body}</tbody></table>" if self.header or body else ""
        notes = notes_html(self.notes)
        # Those classes keep Jupyter from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{table}{notes}</div>'


def notes_html(notes: Iterable[str]) -> str:
    return "".join(f'<p style="{_NOTE_STYLE}">{escape(note)}</p>' for note in notes)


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
