"""Splits a config's text into tokens, and names the characters that cannot be in one."""

import re
import unicodedata
from bisect import bisect_right
from typing import NamedTuple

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
