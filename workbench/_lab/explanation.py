"""What `explain()` gives."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import overload

from workbench._base.display import note, tag, to_html


@dataclass(frozen=True)
class Insight:
    """`kind` is for programs; the rest is for people, and its wording may change."""

    kind: str
    title: str
    text: str
    advice: str = ""


class Explanation(Sequence[Insight]):
    """Insights from a trace, most important first."""

    def __init__(self, scope: str, insights: Iterable[Insight]) -> None:
        self._scope = scope
        self._insights = tuple(insights)

    @overload
    def __getitem__(self, index: int) -> Insight: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Insight]: ...
    def __getitem__(self, index: int | slice) -> Insight | Sequence[Insight]:
        return self._insights[index]

    def __len__(self) -> int:
        return len(self._insights)

    def __repr__(self) -> str:
        paragraphs = [self._scope]
        for insight in self:
            texts = [insight.text, insight.advice and f"Try: {insight.advice}"]
            lines = [f"  {line}" for text in texts for line in textwrap.wrap(text, 86)]
            paragraphs.append("\n".join([insight.title, *lines]))
        return "\n\n".join(paragraphs)

    def _repr_html_(self) -> str:
        insights = [
            note(
                "info",
                tag("b", each.title),
                each.text,
                each.advice and tag("", f"Try: {each.advice}"),
            )
            for each in self
        ]
        return to_html(tag("b", self._scope), insights)
