"""Paths such as `input[0].dims` and `parameters["KEY"]`, and their places in a text."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from google.protobuf import text_format

from workbench._triton.config.findings import ConfigError, Finding, brief, error
from workbench._triton.config.parsing import unknown_field
from workbench._triton.config.proto import ModelConfig, entry_part, is_map, is_repeated
from workbench._triton.config.syntax import Field, Lines, Value, outline

_STEP = re.compile(r'(\w+)(?:\[(0|[1-9][0-9]{0,19}|"(?:[^"\\]|\\.)*")\])?(?:\.(?!\Z)|\Z)')


@dataclass(frozen=True)
class Step:
    field: Any  # its descriptor
    index: int | str | None = None  # a position in a list, or a map's key


def keyed(path: str, key: int | str) -> str:
    return f"{path}[{json.dumps(key, ensure_ascii=False)}]"


def steps_of(path: str) -> list[Step]:
    """The fields that a path goes through. A map's entry is followed by a step for its value."""
    steps: list[Step] = []
    block = ModelConfig.DESCRIPTOR
    offset = 0
    while offset < len(path) or not steps:
        match = _STEP.match(path, offset)
        if match is None or block is None:
            raise ConfigError([error(f"'{brief(path)}' is not a path such as input[0].dims")])
        if match[1] not in block.fields_by_name:
            raise ConfigError([error(unknown_field(match[1], block, path[: max(0, offset - 1)]))])
        offset = match.end()
        steps.append(_step(block.fields_by_name[match[1]], match[2], offset == len(path)))
        if is_map(steps[-1].field) and steps[-1].index is not None:
            steps.append(Step(entry_part(steps[-1].field, "value")))
        block = steps[-1].field.message_type
    return steps


def _step(field: Any, written: str | None, is_last: bool) -> Step:
    wants_text = is_map(field) and entry_part(field, "key").cpp_type == field.CPPTYPE_STRING
    if written is None and (is_last or not is_repeated(field)):
        return Step(field)
    if not is_repeated(field):
        raise ConfigError([error(f"'{field.name}' is not a list, so it takes no index")])
    try:
        index = json.loads(written or "null")
    except ValueError:
        index = None
    if not isinstance(index, str if wants_text else int):
        example = keyed(field.name, "KEY" if wants_text else 0)
        raise ConfigError([error(f"say which '{field.name}' is meant, as in {example}")])
    return Step(field, index)


def items_of(block: Value, name: str) -> list[tuple[Field, Value]]:
    """A field's values in order, whether they are written as one list or one by one."""
    return [(field, value) for field in block.named(name) for value in field.values]


def find(text: str, block: Value, step: Step) -> tuple[Field, Value] | None:
    """The value that a step leads to. Where it is written twice the last counts, as in protobuf."""
    return _indexed(text, block, step.field).get(step.index)


def _indexed(text: str, block: Value, field: Any) -> dict[int | str | None, tuple[Field, Value]]:
    """A field's values, by each index that a step may have. They are kept with the block."""
    if field.name not in block.indexes:
        items = items_of(block, field.name)
        keys = (key_of(text, v, field) for _, v in items) if is_map(field) else range(len(items))
        block.indexes[field.name] = dict(zip(keys, items, strict=True))
        if items:
            block.indexes[field.name][None] = items[0 if is_repeated(field) else -1]
    return block.indexes[field.name]


def key_of(text: str, entry: Value, field: Any) -> int | str | None:
    is_text = entry_part(field, "key").cpp_type == field.CPPTYPE_STRING
    keys = items_of(entry, "key")
    if not keys:
        return "" if is_text else 0
    reader = text_format.Tokenizer([text[keys[-1][1].start : keys[-1][1].end]])
    try:
        return reader.ConsumeString() if is_text else reader.ConsumeInteger()
    except text_format.ParseError:
        return None


def locate(findings: Iterable[Finding], text: str) -> list[Finding]:
    """Give each finding the place of its field, or of the nearest written block around it."""
    try:
        root = outline(text)
    except ConfigError:
        return list(findings)
    located, lines = [], Lines(text)
    for finding in findings:
        offset = _offset(text, root, finding.field) if finding.line is None else None
        if offset is not None:
            line, column = lines.position(offset)
            finding = replace(finding, line=line, column=column)
        located.append(finding)
    return located


def _offset(text: str, block: Value, path: str) -> int | None:
    try:
        steps = steps_of(path)
    except ConfigError:
        return None
    if len(steps) > 1 and is_map(steps[-2].field):
        steps.pop()  # a whole entry is meant, not just its value
    offset = None
    for step in steps:
        found = find(text, block, step)
        if found is None:
            empty_lists = block.named(step.field.name)
            return empty_lists[0].start if empty_lists else offset
        field, block = found
        offset = field.start if step.index is None or field.bracket is None else block.start
    return offset
