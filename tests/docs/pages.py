"""The README and the pages under docs/, as the tests read them."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
DOCS = CHECKOUT / "docs"
# Each page by its path under docs/ without the suffix, such as "guides/measure".
PAGES = {"README": CHECKOUT / "README.md"} | {
    path.relative_to(DOCS).with_suffix("").as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(path, *languages):
    fenced = _FENCE.findall(path.read_text(encoding="utf-8"))
    return [text for language, text in fenced if language in languages]


def prose(path):
    return _FENCE.sub("", path.read_text(encoding="utf-8"))


def code_spans(path):
    return re.findall(r"`([^`]+)`", prose(path))
