"""The syntax of config.pbtxt: its tokens, where each field lies, and fixes for syntax errors.

Protobuf's own parser gives no positions, which edits and error messages both need.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, NoReturn

from workbench._triton.config.findings import ConfigError, Finding, Fix, Splice, brief, respelling

MAX_BYTES = 1_000_000
MAX_SYNTAX_FINDINGS = 20
BOM = "\ufeff"
LINE_END = re.compile(r"\r\n|\r|\n")
COMMENT = r"#[^\r\n]*"
STRING = r""""(?:[^"\\\r\n]|\\[^\r\n])*+"|'(?:[^'\\\r\n]|\\[^\r\n])*+'"""

_STRIDE = 256
_CURLY = "“”„‘’«»"  # noqa: RUF001
_TOKEN = re.compile(
    rf"(?P<space>\s+|\A{BOM})|(?P<comment>{COMMENT})|(?P<string>{STRING})"
    r"|(?P<word>[A-Za-z0-9_.+-]+)|(?P<mark>[][{}<>:,;])"
)
PLACEHOLDER = re.compile(r"\$\{[^}\r\n]{0,100}\}|\{\{[ \w.|-]{1,100}\}\}")
MAX_DEPTH = 32  # the schema itself goes 6 deep
_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_MAX_PLACES = 12  # each is tried by reading the text again


class Token(NamedTuple):
    kind: str  # comment, string, word, mark, or end
    text: str
    start: int
    end: int


class Lines:
    """A text's lines, read once so that any number of offsets can be placed."""

    def __init__(self, text: str) -> None:
        self._first = int(text.startswith(BOM))
        self._starts = [match.end() for match in LINE_END.finditer(text)]

    def position(self, offset: int) -> tuple[int, int]:
        """The line and column of an offset, as an editor shows them."""
        above = bisect_right(self._starts, offset)
        start = self._starts[above - 1] if above else self._first
        return above + 1, 1 + max(0, offset - start)


def position(text: str, offset: int) -> tuple[int, int]:
    return Lines(text[:offset]).position(offset)


def line_start(text: str, offset: int) -> int:
    # In steps, since a search for a kind of line end that the text lacks would read all of it.
    for end in range(offset, 0, -_STRIDE):
        first = max(0, end - _STRIDE)
        if start := max(text.rfind("\n", first, end), text.rfind("\r", first, end)) + 1:
            return start
    return int(text.startswith(BOM))


def line_end(text: str, offset: int) -> tuple[int, int]:
    """Where the line's content ends, and where the next line starts."""
    match = LINE_END.search(text, offset)
    return match.span() if match else (len(text), len(text))


def indent_at(text: str, offset: int) -> str:
    before = text[line_start(text, offset) : offset]
    return before[: len(before) - len(before.lstrip())]


def starts_line(text: str, offset: int) -> bool:
    start = space_start(text, offset)
    return start <= text.startswith(BOM) or text[start - 1] in "\r\n"


def space_start(text: str, offset: int) -> int:
    """Where the white space before an offset begins, on that line."""
    while offset and is_inline_space(text[offset - 1]):
        offset -= 1
    return offset


def is_inline_space(character: str) -> bool:
    return character.isspace() and character not in "\r\n"


def newline_of(text: str) -> str:
    match = LINE_END.search(text)
    return match[0] if match else "\n"


def error_at(text: str, offset: int, message: str, field: str = "", *fixes: Fix | None) -> Finding:
    return Finding("error", message, field, *position(text, offset), tuple(filter(None, fixes)))


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        message = "the config is larger than 1 MB, which is the limit; is it the right file?"
        raise ConfigError([Finding("error", message)])


def check_text_size(text: str) -> None:
    check_size(len(text[: MAX_BYTES + 1].encode(errors="replace")))


def tokenize(text: str) -> list[Token]:
    """Everything but white space, closed by an `end` token."""
    check_text_size(text)
    tokens = []
    faults: list[Finding] = []
    offset = 0
    while offset < len(text) and len(faults) < MAX_SYNTAX_FINDINGS:
        match = _TOKEN.match(text, offset)
        if match is None or (text.startswith("{{", offset) and PLACEHOLDER.match(text, offset)):
            message, fix = _explain_character(text, offset)
            faults.append(error_at(text, offset, message, "", fix))
            offset = len(text) if text[offset] == "\0" else line_end(text, offset)[1]
            continue
        if match.lastgroup != "space":
            tokens.append(Token(str(match.lastgroup), match[0], offset, match.end()))
        offset = match.end()
    if faults:
        raise ConfigError(faults)
    return [*tokens, Token("end", "", offset, offset)]


def _explain_character(text: str, offset: int) -> tuple[str, Fix | None]:
    character = text[offset]
    rest = text[offset : line_end(text, offset)[0]]
    if placeholder := PLACEHOLDER.match(rest):
        message = "is a template placeholder that was never filled in; write a value"
        return f"{placeholder[0]} {message}", None
    if character in _CURLY or character in "\"'":
        return _explain_quote(rest, offset)
    if rest.startswith(("//", "/*")):
        fix = respelling(offset, offset + 2, "#") if rest[1] == "/" else None
        return f"a comment starts with #, not {rest[:2]}", fix
    if rest.startswith("```"):
        fix = Fix("delete the fence", [Splice(offset, offset + len(rest.split()[0]))])
        return "``` is a Markdown code fence, not part of the config; delete the line", fix
    if character in "=()":
        fix = None
        if character == "=":
            fix = respelling(offset - (text[offset - 1 : offset] == " "), offset + 1, ":")
        elif listed := re.match(r"\(([-\w, ]*?),? ?\)", rest):
            fix = respelling(offset, offset + listed.end(), f"[{listed[1]}]")
        return f"unexpected '{character}'; a field is written name: value, and a list [1, 2]", fix
    if character == "\0":
        return "the file holds zero bytes, so it is binary or UTF-16; save it as UTF-8 text", None
    return _explain_lookalike(character, offset)


def _explain_quote(rest: str, offset: int) -> tuple[str, Fix | None]:
    fix = None
    if re.search(f"[{_CURLY}]", rest):
        if pair := re.match(f"""[{_CURLY}"']([^{_CURLY}"']*)[{_CURLY}"']""", rest):
            fix = respelling(offset, offset + pair.end(), f'"{pair[1]}"')
        message = "curly quotes, as word processors write them, do not quote text"
        return f'{message}; use straight " ones', fix
    if word := re.match(r".[\w./:-]+(?=\s*$|\s+#)", rest):
        fix = respelling(offset, offset + word.end(), word[0] + rest[0])
    return f"the text {brief(rest.rstrip())} has no closing {rest[0]} on its line", fix


def _explain_lookalike(character: str, offset: int) -> tuple[str, Fix | None]:
    name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip()
    if not character.isprintable():
        fix = Fix("delete the character", [Splice(offset, offset + 1)])
        return f"there is an invisible character here ({name}); delete it", fix
    is_dash = unicodedata.category(character) == "Pd" or "MINUS" in name
    plain = "-" if is_dash else unicodedata.normalize("NFKC", character)
    if plain != character and plain.isascii():
        message = f"'{character}' ({name}) only looks like '{plain}'; type the plain character"
        return message, respelling(offset, offset + 1, plain)
    return f"unexpected '{character}'; text goes in quotes, and a comment starts with #", None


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
