"""Parses a large JSON body a piece at a time.

Parsed whole, `[0.5],` takes twenty times its six bytes, and no other thread runs meanwhile. So one
pass notes the depth of every comma, which shows where a list can be cut between two of its items.
A long list then stays text, as a `LongList`, and its reader gets a piece at a time from orjson.
Every piece is also parsed once beforehand, so that broken JSON is refused wherever it is broken.
"""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

from workbench._base.errors import RequestError
from workbench._base.files import decode_text, encoding_of
from workbench._triton.protocol.limits import LARGE_BYTES, comma_depths

_PIECE_BYTES = 64 << 10
_SHORT_BYTES = 1 << 10  # an object's member up to this size is kept parsed
_FEW_CONTAINERS, _FEW_ROWS = 500, 50  # in a piece; the collector starts at 700 new containers
_MANY_VALUES = 250_000
_NOT_BEFORE_A_VALUE = bytes(set(range(256)) - set(b",[{"))
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_SPACE = re.compile(rb"[ \t\r\n]*")
_KEY = re.compile(rb'[ \t\r\n]*("(?:[^"\\]|\\.)*+")[ \t\r\n]*:')


@dataclass(eq=False, repr=False)
class LongList:
    text: bytes
    parts: list[Any]  # slices of the text that hold whole items, and each long list or object
    count: int
    size: int  # in bytes

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        for piece in pieces(self):
            yield from piece

    def __repr__(self) -> str:
        return reprlib.repr(next(iter(pieces(self)), []))


LISTS = (list, LongList)


def pieces(items: list[Any] | LongList) -> Iterable[list[Any]]:
    """The items as consecutive lists. An item that is or holds a `LongList` comes alone."""
    if isinstance(items, list):
        return (items,)
    return (
        parse(b"[%b]" % items.text[part]) if isinstance(part, slice) else [part]
        for part in items.parts
    )


def parse(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:  # not kept, since it holds a copy of the text
        pass
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(text)  # Triton also takes a bare NaN or Infinity
        orjson.dumps(value)  # refuses what no reply could repeat, such as half a character
        return value
    return orjson.loads(text)  # raises


def is_long(text: bytes) -> bool:
    """Whether it is too much to parse whole. A few large strings are not."""
    return len(text) > LARGE_BYTES and len(text.translate(None, _NOT_BEFORE_A_VALUE)) > _MANY_VALUES


def parse_long(text: bytes) -> Any:
    """As `parse`, but with a `LongList` for each long list."""
    if encoding_of(text) != "utf-8":
        text = decode_text(text).encode()
    return _Splitter(text).value(0, len(text), 1)


class _Splitter:
    """Each method takes a span of the text, and the depth of the commas that divide it."""

    def __init__(self, text: bytes) -> None:
        self._text, self._depths = text, comma_depths(text)
        # What stays parsed takes up to 25 times its text, and a string about 50 bytes more.
        self._bytes_to_keep = max(LARGE_BYTES, len(text) // 16)
        self._strings_to_keep = max(2 * _MANY_VALUES, len(text) // 12)

    def value(self, start: int, end: int, depth: int) -> Any:
        text, start = self._text, self._after_space(start, end)
        closing = {b"[": b"]", b"{": b"}"}.get(text[start : min(start + 1, end)])
        if not closing:
            return self._parsed(start, end)
        last = text.rfind(closing, start, end)
        if last < 0 or self._after_space(last + 1, end) < end:
            raise self._broken("this bracket is not closed where its value ends", start)
        if self._after_space(start + 1, last) == last:
            return parse(text[start : start + 1] + closing)
        return (self._list if closing == b"]" else self._object)(start + 1, last, depth)

    def _list(self, start: int, end: int, depth: int) -> LongList:
        items = LongList(self._text, [], 0, end - start)
        while start <= end:
            reach = start + _PIECE_BYTES
            stop = end if end <= reach else self._depths.rfind(depth, start, reach)
            if stop < 0:  # one item is longer than a piece
                stop = self._next_comma(start, end, depth)
                item = self.value(start, stop, depth + 1)
                items.parts.append(slice(start, stop) if isinstance(item, str) else item)
                items.count += 1
            else:
                for part in self._parts(start, stop, depth):
                    items.parts.append(part)
                    items.count += self._count_items(part.start, part.stop)
            start = stop + 1
        return items

    def _parts(self, start: int, end: int, depth: int) -> Iterator[slice]:
        """Cut finer where many lists would start the garbage collector, which triples the time."""
        containers = self._text.count(b"[", start, end) + self._text.count(b"{", start, end)
        rows = self._depths.count(depth, start, end)
        step = (end - start) // (1 + min(containers // _FEW_CONTAINERS, rows // _FEW_ROWS))
        while start <= end:
            stop = self._next_comma(start + step, end, depth)
            yield slice(start, stop)
            start = stop + 1

    def _count_items(self, start: int, end: int) -> int:
        if not (count := len(self._parsed(start, end, b"[%b]"))):
            raise self._broken("a value is missing", end)
        cut = self._text[start:end].split(b'"')
        quoted = zip(cut[1::2], cut[2::2], strict=False)
        self._strings_to_keep -= len({string for string, after in quoted if after[:1] != b":"})
        if self._strings_to_keep < 0:
            raise RequestError(
                f"the request JSON has over {2 * _MANY_VALUES:,} different short strings; "
                "split it into several requests"
            )
        return count

    def _object(self, start: int, end: int, depth: int) -> dict[str, Any]:
        members = {}
        while start <= end:
            stop = self._next_comma(start, end, depth)
            if not (key := _KEY.match(self._text, start, min(stop, start + _PIECE_BYTES))):
                raise self._broken("a name in quotes and a colon are missing", start)
            is_short = stop - key.end() <= _SHORT_BYTES
            self._bytes_to_keep -= 16 + (stop if is_short else key.end()) - start
            if self._bytes_to_keep < 0:
                raise RequestError(
                    "the request JSON has too many named values for its size; put a tensor's "
                    "values in one list, or split it into several requests"
                )
            name = self._parsed(*key.span(1))
            if is_short:
                members[name] = self._parsed(key.end(), stop)
            else:
                members[name] = self.value(key.end(), stop, depth + 1)
            start = stop + 1
        return members

    def _next_comma(self, start: int, end: int, depth: int) -> int:
        at = self._depths.find(depth, start, end)
        return end if at < 0 else at

    def _after_space(self, start: int, end: int) -> int:
        space = _SPACE.match(self._text, start, end)
        return space.end() if space else start

    def _parsed(self, start: int, end: int, form: bytes = b"%b") -> Any:
        try:
            return parse(form % self._text[start:end])
        except orjson.JSONDecodeError as error:
            before = len(error.doc[: error.pos].encode()) - form.index(b"%")
            raise self._broken(error.msg, start + max(before, 0)) from None

    def _broken(self, problem: str, at: int) -> orjson.JSONDecodeError:
        """Python's errors count characters, and one byte can stand for each."""
        before = self._text[:at].translate(None, _CONTINUATION_BYTES).decode("latin-1")
        return orjson.JSONDecodeError(problem, before, len(before))
