"""Sets one field of a config by changing its text as little as possible."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from workbench._triton.config import splices
from workbench._triton.config.findings import ConfigError, Fix, Splice, error
from workbench._triton.config.forms import as_list, as_mapping, block_lines, literal
from workbench._triton.config.paths import Step, find, items_of, key_of, keyed, steps_of
from workbench._triton.config.proto import entry_part, is_map, is_repeated
from workbench._triton.config.syntax import Value, outline

_Settings: TypeAlias = Sequence[tuple[str, object]]


def apply_fix(text: str, fix: Fix) -> str:
    """The text in which a finding was made, with one of that finding's fixes applied."""
    text = splices.apply(text, list(fix.splices))
    text, settings = _set_in_place(text, fix.settings)
    for path, value in settings:
        if path.endswith("#key"):
            text = _rekey(text, path.removesuffix("#key"), value)
        elif path.endswith("#field"):
            written = outline(text).named(path.removesuffix("#field"))
            renamings = [Splice(f.start, f.start + len(f.name), str(value)) for f in written]
            text = splices.apply(text, renamings)
        else:
            text = set_field(text, path, value)
    return text


def _set_in_place(text: str, settings: _Settings) -> tuple[str, _Settings]:
    """A fix may rewrite the dims of every tensor, which takes one reading. Gives what is left."""
    lists = {path: value for path, value in settings if path.endswith("].dims") and value}
    if len(lists) < 2 or any(path.endswith("]") and value is None for path, value in settings):
        return text, settings  # removing an item renumbers the others
    root, changes = outline(text), []
    for path, value in list(lists.items()):
        block, (step, *deeper) = _descend(text, root, steps_of(path))
        if deeper or not block.named(step.field.name):
            del lists[path]
        else:
            changes += _list_changes(text, block, step, value)
    return splices.apply(text, changes), [each for each in settings if each[0] not in lists]


def _rekey(text: str, path: str, key: object) -> str:
    """Give a map's entry another key, in its place."""
    steps = steps_of(path)
    entry, _ = _descend(text, outline(text), steps)
    new = literal(entry_part(steps[-2].field, "key"), key)
    keys = [value for _, value in items_of(entry, "key")]
    return splices.apply(text, [each for old in keys for each in splices.replacing(text, old, new)])


def set_field(text: str, path: str, value: object) -> str:
    """The text with the field at `path` set to `value`, or removed if that is None.

    Missing blocks are added, and the index just past a list's end adds an item. For a block, the
    value is a dict of the fields to set in it, so `{}` only makes sure that the block is there.
    """
    steps = steps_of(path)
    if value is None:
        return _remove(text, steps)
    last = steps[-1]
    if last.field.message_type is None:
        return _set(text, steps, value)
    if is_repeated(last.field) and last.index is None:
        return _set_each(text, path, last.field, value)
    text = _set(text, steps, {})
    for name, item in as_mapping(last.field.name, value).items():
        text = set_field(text, f"{path}.{name}", item)
    return text


def _set_each(text: str, path: str, field: Any, value: object) -> str:
    items = as_mapping(field.name, value) if is_map(field) else as_list(field.name, value)
    text = set_field(text, path, None)
    for key, item in items.items() if isinstance(items, Mapping) else enumerate(items):
        text = set_field(text, keyed(path, key), item)
    return text


def _descend(text: str, root: Value, steps: list[Step]) -> tuple[Value, list[Step]]:
    """The deepest written block on the way to the last step, and the steps that remain."""
    block = root
    for index, step in enumerate(steps[:-1]):
        found = find(text, block, step)
        if found is None:
            return block, steps[index:]
        if found[1].fields is None:
            raise ConfigError([error(f"'{step.field.name}' must be a block in braces")])
        block = found[1]
    return block, steps[-1:]


def _remove(text: str, steps: list[Step]) -> str:
    if len(steps) > 1 and is_map(steps[-2].field):
        steps = steps[:-1]
    block, (step, *deeper) = _descend(text, outline(text), steps)
    if deeper:
        return text
    values = [value for _, value in items_of(block, step.field.name)]
    if is_map(step.field) and step.index is not None:
        values = [value for value in values if key_of(text, value, step.field) == step.index]
    elif isinstance(step.index, int):
        values = values[step.index : step.index + 1]
    doomed = {value.start for value in values}
    changes = []
    for field in block.named(step.field.name):
        if field.values or step.index is None:
            items: list[list[str] | None]
            items = [[] if value.start in doomed else None for value in field.values]
            changes += splices.rewriting(text, field, items)
    return splices.apply(text, changes)


def _set(text: str, steps: list[Step], value: object) -> str:
    root = outline(text)
    block, remaining = _descend(text, root, steps)
    step = remaining[0]
    is_list = len(remaining) == 1 and is_repeated(step.field) and step.index is None
    found = find(text, block, step) if len(remaining) == 1 else None
    if is_list and block.named(step.field.name):
        return splices.apply(text, _list_changes(text, block, step, value))
    if found is None:
        return splices.apply(text, [_addition(text, root, block, remaining, value)])
    if step.field.message_type is not None:
        return text
    return splices.apply(text, splices.replacing(text, found[1], literal(step.field, value)))


def _list_changes(text: str, block: Value, step: Step, items_wanted: object) -> list[Splice]:
    name = step.field.name
    wanted = [literal(step.field, item) for item in as_list(name, items_wanted)]
    fields = block.named(name)
    written = [text[value.start : value.end] for _, value in items_of(block, name)]
    if not written:
        inside = (fields[0].bracket or 0) + 1
        return [Splice(inside, inside, ", ".join(wanted))] if wanted else []
    # Items that stay keep their places, and so their comments.
    slots = [[item] for item in written]
    matcher = difflib.SequenceMatcher(None, written, wanted)
    for action, start, end, first, last in matcher.get_opcodes():
        new = wanted[first:last]
        if action == "insert":
            index = max(0, start - 1)
            slots[index] = slots[index] + new if start else new + slots[index]
        elif action != "equal":
            slots[start:end] = [new[index : index + 1] for index in range(end - start)]
            slots[end - 1] += new[end - start :]
    items = iter(None if slot == [old] else slot for slot, old in zip(slots, written, strict=True))
    return [
        change
        for field in fields
        if field.values
        for change in splices.rewriting(text, field, [next(items) for _ in field.values])
    ]


def _addition(text: str, root: Value, block: Value, steps: list[Step], value: object) -> Splice:
    field = steps[0].field
    for rival in field.containing_oneof.fields if field.containing_oneof else ():
        if block.named(rival.name):
            message = (
                f"'{field.name}' cannot be used together with '{rival.name}'; remove that first"
            )
            raise ConfigError([error(message)])
    content = _nest(steps, value, len(items_of(block, field.name)))
    lines = block_lines(field.containing_type, content, splices.indent_unit(text))
    if block is not root:
        return splices.adding_to_block(text, block, lines)
    # A scalar such as max_batch_size joins those at the head of the file; a block goes last.
    earlier = [
        each.name
        for each in list(field.containing_type.fields)[: field.index]
        if each.message_type is None and field.message_type is None
    ]
    heads = [written for written in root.fields or () if written.name in earlier]
    return splices.adding_to_top(text, lines, heads[-1] if heads else None)


def _nest(steps: list[Step], value: object, count: int = 0) -> Any:
    """`value` inside the blocks that the steps name. The first has `count` items already."""
    if not steps:
        return value
    step, name = steps[0], steps[0].field.name
    if step.index is None:
        return {name: _nest(steps[1:], value)}
    if is_map(step.field):
        return {name: {step.index: _nest(steps[2:], value)}}
    if step.index != count:
        message = f"there is no {name}[{step.index}]; the next one to add is {name}[{count}]"
        raise ConfigError([error(message)])
    return {name: [_nest(steps[1:], value)]}
