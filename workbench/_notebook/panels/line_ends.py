"""A text box knows only LF line ends. This gives an edited file its own back."""

import difflib
import re
from collections import Counter

_LINE_END = re.compile(r"\r\n|\r|\n")


def plain(text: str) -> str:
    """The text as a text box holds it."""
    return _LINE_END.sub("\n", text.removeprefix("\ufeff"))


def in_form_of(original: str, edited: str) -> str:
    """Unchanged lines keep their ends, even in a mixed file; new lines take the commonest."""
    old_ends = _LINE_END.findall(original)
    usual = Counter(old_ends).most_common(1)[0][0] if old_ends else "\n"
    *lines, unended = plain(edited).split("\n")
    ends = [usual] * len(lines)
    matcher = difflib.SequenceMatcher(None, plain(original).split("\n")[:-1], lines)
    for old, new, count in matcher.get_matching_blocks():
        ends[new : new + count] = old_ends[old : old + count]
    return "".join(map(str.__add__, lines, ends)) + unended
