"""The config as it would be served, with each line that its author did not write marked."""

from collections.abc import Iterator

from workbench._triton.config import ModelConfig, to_text
from workbench._triton.config.syntax import Lines, Value, outline

_FROM_THE_MODEL = ("input", "output", "max_batch_size")


def completed_lines(written: ModelConfig, served: ModelConfig) -> list[tuple[str, str]]:
    """Each line with its origin: "model", "default", "changed", or "" where it is as written."""
    before, text = to_text(written), to_text(served)
    known = {path: value for path, value, _ in _parts(before, outline(before), "")}
    origins: dict[int, str] = {}
    lines = Lines(text)
    for path, value, offsets in _parts(text, outline(text), ""):
        if path not in known:
            origin = "model" if path.split("/")[1] in _FROM_THE_MODEL else "default"
        else:
            origin = "" if known[path] == value else "changed"
        origins |= {lines.position(offset)[0]: origin for offset in offsets}
    return [(line, origins.get(n, "")) for n, line in enumerate(text.split("\n")[:-1], 1)]


def _parts(text: str, block: Value, prefix: str) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """Each field and block: its path, any value, and its first and last offset."""
    counts: dict[str, int] = {}
    for field in block.fields or ():
        count = counts[field.name] = counts.get(field.name, -1) + 1
        path = f"{prefix}/{field.name}/{count}"
        blocks = [value for value in field.values if value.fields is not None]
        yield path, "" if blocks else text[field.start : field.end], (field.start, field.end - 1)
        for index, value in enumerate(blocks):
            yield f"{path}/{index}", "", (value.start, value.end - 1)
            yield from _parts(text, value, f"{path}/{index}")
