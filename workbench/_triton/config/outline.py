"""Where each field of a config sits in its text.

protobuf's parser gives values but forgets their places. This one knows nothing of the schema and
keeps the places, for messages that point at a line and for edits that leave the rest alone.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

from workbench._triton.config.closing import closing_fixes
from workbench._triton.config.findings import ConfigError, Fix, Splice, brief
from workbench._triton.config.tokens import (
    Token,
    error_at,
    indent_at,
    position,
    starts_line,
    tokenize,
)

MAX_DEPTH = 32  # the schema itself goes 6 deep
_CLOSERS = {"{": "}", "<": ">", "[": "]"}


@dataclass
class Value:
    """A scalar, or a block with its brackets. The whole text is a block without them."""

    start: int
    end: int
    fields: "list[Field] | None" = None  # None for a scalar
    comma: int | None = None  # the comma that follows it in a list

    def named(self, name: str) -> "list[Field]":
        return self._by_name.get(name, [])

    @cached_property
    def indexes(self) -> "dict[str, dict[int | str | None, tuple[Field, Value]]]":
        """What `paths.find` has worked out about this block's fields."""
        return {}

    @cached_property
    def _by_name(self) -> "dict[str, list[Field]]":
        by_name: dict[str, list[Field]] = {}
        for each in self.fields or ():
            by_name.setdefault(each.name, []).append(each)
        return by_name


@dataclass
class Field:
    """One `name: value`, `name { ... }` or `name: [ ... ]`."""

    name: str
    start: int
    end: int = 0  # after any comma or semicolon that follows it
    has_colon: bool = False
    bracket: int | None = None  # the [ of a list
    values: list[Value] = field(default_factory=list)


def outline(text: str) -> Value:
    """The fields of a text, or a ConfigError if its brackets and commas are wrong."""
    return _Reader(text).read()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = [token for token in tokenize(text) if token.kind != "comment"]
        self._index = 0
        self._open: list[tuple[str, Token]] = []
        self._closed: list[tuple[str, Token, Token, Token]] = []  # name, opener, closer, outer

    def read(self) -> Value:
        fields = self._fields()
        if self._next.kind != "end":
            extra = self._take()
            # Anywhere but at the end, a missing opener is as likely.
            fix = _deleting(extra, certain=self._next.kind == "end" or self._at_closer())
            self._fail(extra, f"this '{extra.text}' closes nothing; delete it", fix)
        return Value(0, len(self._text), fields)

    @property
    def _next(self) -> Token:
        return self._tokens[self._index]

    def _take(self) -> Token:
        self._index += 1
        return self._tokens[self._index - 1]

    def _accept(self, *marks: str) -> Token | None:
        return self._take() if self._next.text in marks else None

    def _at_closer(self) -> bool:
        return self._next.kind == "end" or self._next.text in _CLOSERS.values()

    def _fields(self) -> list[Field]:
        fields: list[Field] = []
        while not self._at_closer():
            if self._next.kind != "word" or not self._next.text[0].isalpha():
                self._fail_on_name(fields)
            fields.append(self._field())
        return fields

    def _field(self) -> Field:
        name = self._take()
        result = Field(name.text, name.start, has_colon=self._accept(":") is not None)
        if self._next.text == "[":
            result.bracket = self._next.start
            result.values = self._list(name)
        else:
            result.values = [self._value(name)]
        self._accept(",", ";")
        result.end = self._tokens[self._index - 1].end
        return result

    def _value(self, name: Token) -> Value:
        first = self._next
        if first.text in ("{", "<"):
            self._enter(name)
            fields = self._fields()
            return Value(first.start, self._leave().end, fields)
        if first.kind not in ("word", "string") or self._at_field():
            self._fail(name, f"'{brief(name.text)}' has no value; a field is written name: value")
        last = self._take()
        # Adjacent strings are one value, and a sign may stand apart from its number.
        while last.kind == self._next.kind and (last.kind == "string" or last.text == "-"):
            last = self._take()
        return Value(first.start, last.end)

    def _at_field(self) -> bool:
        if self._next.kind != "word":
            return False
        return self._tokens[self._index + 1].text in (":", "{", "[", "<")

    def _list(self, name: Token) -> list[Value]:
        self._enter(name)
        values: list[Value] = []
        while not self._at_closer() and not self._at_field():
            if values and values[-1].comma is None:
                message = f"a comma is missing between the items of '{name.text}'"
                fix = Fix("add the comma", [Splice(values[-1].end, values[-1].end, ",")])
                self._fail(self._next, message, fix)
            values.append(self._value(name))
            if comma := self._accept(","):
                values[-1].comma = comma.start
                if self._next.text == "]":
                    message = f"the list '{name.text}' ends with a comma; delete it"
                    self._fail(comma, message, _deleting(comma))
        self._leave()
        return values

    def _enter(self, name: Token) -> None:
        if len(self._open) == MAX_DEPTH:
            self._fail(self._next, f"brackets are nested more than {MAX_DEPTH} deep")
        self._open.append((name.text, self._take()))

    def _leave(self) -> Token:
        name, opener = self._open[-1]
        if self._next.text != _CLOSERS[opener.text]:
            self._fail_unclosed()
        self._open.pop()
        if self._open:
            self._closed.append((name, opener, self._next, self._open[-1][1]))
        return self._take()

    def _fail_unclosed(self) -> NoReturn:
        name, opener = self._open[-1]
        # An inner block that lacks its closer takes the outer one's. Indentation gives it away.
        for inner_name, inner, closer, outer in self._closed[-100:]:
            if inner.start > opener.start and self._lines_up(closer, outer, inner):
                name, opener = inner_name, inner
                break
        inside = self._tokens[self._tokens.index(opener) : self._index + 1]
        self._fail(
            opener,
            f"the '{opener.text}' that opens '{brief(name)}' on line "
            f"{position(self._text, opener.start)[0]} is never closed; "
            f"add the missing '{_CLOSERS[opener.text]}'",
            *closing_fixes(self._text, inside, _CLOSERS[opener.text]),
        )

    def _lines_up(self, closer: Token, outer: Token, inner: Token) -> bool:
        indents = [indent_at(self._text, token.start) for token in (closer, outer, inner)]
        return (
            inner.text == outer.text
            and starts_line(self._text, closer.start)
            and indents[0] == indents[1] != indents[2]
        )

    def _fail_on_name(self, before: list[Field]) -> NoReturn:
        token = self._next
        if token.text == "{" and self._index == 0:
            self._fail(token, "this looks like JSON; a config.pbtxt has no outer braces")
        if token.text == "{" and len(self._open) > 1 and self._open[-2][1].text == "[":
            self._fail_unclosed()
        hint = ""
        if before and before[-1].bracket is None and token.text != ",":
            hint = f"; several values of '{brief(before[-1].name)}' go in [ ], with commas between"
        self._fail(token, f"expected a field's name, found {brief(token.text)}{hint}")

    def _fail(self, token: Token, message: str, *fixes: Fix) -> NoReturn:
        raise ConfigError([error_at(self._text, token.start, message, "", *fixes)])


def _deleting(token: Token, *, certain: bool = True) -> Fix:
    return Fix(f"delete the '{token.text}'", [Splice(token.start, token.end)], (), certain)
