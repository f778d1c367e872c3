"""Changes to a config's text that keep its comments, indentation and line ends."""

from workbench._triton.config.findings import Splice
from workbench._triton.config.syntax import (
    BOM,
    LINE_END,
    Field,
    Value,
    indent_at,
    is_inline_space,
    line_end,
    line_start,
    newline_of,
    space_start,
    starts_line,
    tokenize,
)


def apply(text: str, splices: list[Splice]) -> str:
    merged: list[Splice] = []
    for splice in sorted(splices):
        both_erase = merged and not merged[-1].text and not splice.text
        if both_erase and not text[merged[-1].end : splice.start].strip(" \t"):
            splice = Splice(merged.pop().start, splice.end)
        merged.append(splice)
    # From the end. The result is always text[:kept] and then `rest`, which is stored backwards.
    kept, rest = len(text), list[str]()
    for start, end, new in reversed(merged):
        rest += reversed(new + text[end:kept])
        kept = start if new else _tidy(text, start, rest)
    return text[:kept] + "".join(reversed(rest))


def _tidy(text: str, start: int, rest: list[str]) -> int:
    """Drop the space around an erasure, and its line if that is empty. Gives the new `start`."""
    following = len(rest)
    while following and is_inline_space(rest[following - 1]):
        following -= 1
    ends_line, is_first = not following or rest[following - 1] in "\r\n", starts_line(text, start)
    if ends_line or is_first or text[start - 1].isspace() or text[start - 1] in "[{<":
        del rest[following:]
    if ends_line and is_first:
        del rest[-2 if rest[-2:] == ["\n", "\r"] else -1 :]
    return space_start(text, start) if ends_line else start


def erasing(text: str, start: int, end: int) -> list[Splice]:
    """Erase a span, except for the comments in it."""
    splices: list[Splice] = []
    joins = False
    for token in tokenize(text[start:end])[:-1]:
        if token.kind != "comment":
            begin = splices.pop().start if joins else start + token.start
            splices.append(Splice(begin, start + token.end))
        joins = token.kind != "comment"
    return splices


def replacing(text: str, value: Value, new: str) -> list[Splice]:
    first, *rest = erasing(text, value.start, value.end)
    return [Splice(first.start, first.end, new), *rest]


def rewriting(text: str, field: Field, items: list[list[str] | None]) -> list[Splice]:
    """Put each of `items` in the place of the field's matching value. None keeps that value."""
    kept = [index for index, item in enumerate(items) if item != []]
    if not kept:
        return erasing(text, field.start, field.end)
    splices = []
    for index, (value, item) in enumerate(zip(field.values, items, strict=True)):
        if item:
            new = ", ".join(item)
            needs_brackets = len(item) > 1 and field.bracket is None
            splices += replacing(text, value, f"[ {new} ]" if needs_brackets else new)
        elif item is not None:
            splices += erasing(text, value.start, value.end)
        if value.comma is not None and (item == [] or index == kept[-1]):
            splices.append(Splice(value.comma, value.comma + 1))
    return splices


def indent_unit(text: str) -> str:
    """One level of indentation, as this text writes it."""
    for line in LINE_END.split(text):
        if line[:1].isspace() and line.strip()[:1] not in ("", "#"):
            return indent_at(line, len(line)).replace("\xa0", " ")  # Triton refuses these
    return "  "


def adding_to_block(text: str, block: Value, lines: list[str]) -> Splice:
    closer = block.end - 1
    if not starts_line(text, closer):
        space = "" if text[closer - 1].isspace() else " "
        return Splice(closer, closer, space + " ".join(line.strip() for line in lines) + " ")
    siblings = [field.start for field in block.fields or () if starts_line(text, field.start)]
    indent = indent_at(text, siblings[-1]) if siblings else indent_at(text, closer)
    indent = indent.replace("\xa0", " ") + ("" if siblings else indent_unit(text))
    at = line_start(text, closer)
    return Splice(at, at, "".join(indent + line + newline_of(text) for line in lines))


def adding_to_top(text: str, lines: list[str], after: Field | None = None) -> Splice:
    """New top-level lines, below the field `after` if that ends its line, or else at the end."""
    at = len(text)
    if after is not None:
        last, following = line_end(text, after.end)
        if text[after.end : last].strip()[:1] in ("", "#"):
            at = following
    opening = "" if text[:at] in ("", BOM) or text[at - 1] in "\r\n" else newline_of(text)
    return Splice(at, at, opening + "".join(line + newline_of(text) for line in lines))
