"""Where the closer of an unclosed bracket may have been meant to go."""

from collections.abc import Sequence
from itertools import pairwise

from workbench._triton.config.findings import Fix, Splice
from workbench._triton.config.tokens import Token, indent_at, line_end, newline_of, position

_MAX_PLACES = 12  # each is tried by reading the text again


def closing_fixes(text: str, tokens: Sequence[Token], closer: str) -> list[Fix]:
    """The likeliest first. `tokens` run from the opener to the token at which reading failed.

    Only a place that the indentation shows is certain. `parse` tries each against the schema.
    """
    opener = tokens[0]
    indent = indent_at(text, opener.start)
    line_ends = [
        (last, following)
        for last, following in pairwise(tokens)
        if following.kind == "end" or "\n" in text[last.end : following.start].replace("\r", "\n")
    ]
    dedented = [
        last
        for last, following in line_ends
        if following.kind == "end" or len(indent_at(text, following.start)) <= len(indent)
    ][:1]
    before_failure = tokens[-3] if tokens[-2].text == "," else tokens[-2]
    inline = [last for last, following in pairwise(tokens) if following.text in ("]", "}", ">")]
    places = [*dedented, before_failure, *(last for last, _ in line_ends), *inline]
    return [
        _closing_after(text, opener, last, closer, certain=last in dedented and last != opener)
        for last in list(dict.fromkeys(places))[:_MAX_PLACES]
    ]


def _closing_after(text: str, opener: Token, last: Token, closer: str, *, certain: bool) -> Fix:
    line = position(text, last.start)[0]
    end = line_end(text, last.end)[0]
    ends_line = text[last.end : end].strip()[:1] in ("", "#")
    is_inline = line == position(text, opener.start)[0] or not ends_line
    if is_inline:
        at = last.start if last.text == "," else last.end
        space = " " * text[opener.end : opener.end + 1].isspace()
        return Fix(f"add '{closer}' on line {line}", [Splice(at, at, space + closer)], (), certain)
    added = newline_of(text) + indent_at(text, opener.start) + closer
    return Fix(f"add '{closer}' after line {line}", [Splice(end, end, added)], (), certain)
