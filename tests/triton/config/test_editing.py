import random
import re

import numpy as np
import pytest

from tests.triton.config.samples import DIGITS, SAVED_AS, public_configs
from workbench._triton.config import ConfigError, batching_of, edit_batching, parse, set_field

SIZES = "dynamic_batching.preferred_batch_size"


@pytest.mark.parametrize("form", SAVED_AS)
def test_an_edit_changes_only_its_values(form):
    save = SAVED_AS[form]
    settings = {
        "max_queue_delay_microseconds": 2000,
        "preferred_batch_size": [4, 8, 16],
        "max_batch_size": 64,
        "instance_count": 3,
    }
    expected = DIGITS.replace(": 100", ": 2000").replace("4, 8", "4, 8, 16")
    expected = expected.replace("size: 32", "size: 64").replace("count: 2", "count: 3")
    edited = edit_batching(save(DIGITS), **settings)
    assert edited == save(expected)
    assert batching_of(parse(edited)) == settings
    assert edit_batching(edited, **settings) == edited


@pytest.mark.parametrize("form", ["clean", "crlf", "cr", "bom", "tabs"])
def test_new_lines_follow_the_style_of_the_file(form):
    save = SAVED_AS[form]
    bare = 'name: "m"  # first\ninstance_group {\n  kind: KIND_CPU\n}\n'
    edited = edit_batching(save(bare), max_batch_size=8, preferred_batch_size=[4], instance_count=2)
    assert edited == save(
        'name: "m"  # first\nmax_batch_size: 8\n'
        "instance_group {\n  kind: KIND_CPU\n  count: 2\n}\n"
        "dynamic_batching {\n  preferred_batch_size: [ 4 ]\n}\n"
    )
    for path in ("max_batch_size", "dynamic_batching", "instance_group[0].count"):
        edited = set_field(edited, path, None)
    assert edited == save(bare)


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("{ s: [1,2] }", [1, 3], "{ s: [1,3] }"),
        ("{ s: [1, 2, 3] }", [2], "{ s: [2] }"),
        ("{ s: [ 2 ] }", [1, 2, 3], "{ s: [ 1, 2, 3 ] }"),
        ("{ s: [] }", [1, 2], "{ s: [1, 2] }"),
        ("{ s: 1 s: 2 }", [2], "{ s: 2 }"),
        ("{ s: 1, s: 2; }", [1, 2, 3], "{ s: 1, s: [ 2, 3 ]; }"),
        (": < s: 1 >", [4], ": < s: 4 >"),
        ("{}", [4], "{ s: [ 4 ] }"),
        ("{ s: [1, 2], }", None, "{ }"),
        ("{ s: [\n 1, # a\n 2, # b\n 3 # c\n] }", [1, 2], "{ s: [\n 1, # a\n 2 # b\n # c\n] }"),
        ("{\n  s: [ 1, # a\n    2 ] # b\n}", None, "{\n  # a\n    # b\n}"),
        ("{ # a\n}", [1], "{ # a\n  s: [ 1 ]\n}"),
    ],
)
def test_every_spelling_of_a_list(before, value, after):
    def dims_text(block):
        return "dynamic_batching" + block.replace("s:", "preferred_batch_size:")

    assert set_field(dims_text(before), SIZES, value) == dims_text(after)


def test_paths_reach_list_items_and_map_entries():
    text = set_field(DIGITS, "output[1]", {"name": 'a"\n# b', "dims": [1], "reshape": {}})
    text = set_field(text, "output[0]", None)
    text = set_field(text, "input[0].data_type", "TYPE_FP16")
    text = set_field(text, "input[0].dims[2]", 3)
    for key, value in (("a.b", "1"), ("c", "2"), ("a.b", "3")):
        text = set_field(text, f'parameters["{key}"].string_value', value)
    text = set_field(text, 'parameters["c"]', None)
    text = set_field(text, "dynamic_batching.priority_queue_policy[2].max_queue_size", 5)
    text = set_field(text, "metric_tags", {"team": "x"})
    expected = parse(DIGITS)
    del expected.output[0]
    expected.output.add(name='a"\n# b', dims=[1]).reshape.SetInParent()
    expected.input[0].data_type = "TYPE_FP16"
    expected.input[0].dims[2] = 3
    expected.parameters["a.b"].string_value = "3"
    expected.dynamic_batching.priority_queue_policy[2].max_queue_size = 5
    expected.metric_tags["team"] = "x"
    assert parse(text) == expected


def test_a_field_written_twice_ends_up_with_the_new_value():
    text = "max_batch_size: 0\nmax_batch_size: 8\n"
    assert parse(set_field(text, "max_batch_size", 4)).max_batch_size == 4
    assert set_field(text, "max_batch_size", None) == ""


def test_instances_are_counted_over_all_groups():
    text = "instance_group [{ count: 1 }, { count: 5 }]"
    assert edit_batching(text, instance_count=8) == text.replace("1", "3")
    assert edit_batching(text, instance_count=3) == text.replace("5", "2")
    assert edit_batching(text, instance_count=1) == "instance_group [{ count: 1 }]"


def test_a_lower_maximum_drops_the_sizes_above_it():
    assert "preferred_batch_size: [ 4 ]\n" in edit_batching(DIGITS, max_batch_size=6)
    assert "preferred" not in edit_batching(DIGITS, max_batch_size=2)
    assert "preferred" not in edit_batching(DIGITS, preferred_batch_size=[])


def test_numpy_values_are_written_as_plain_numbers():
    edited = edit_batching(
        DIGITS, preferred_batch_size=np.array([4, 8]), max_batch_size=np.int8(32)
    )
    assert edited == DIGITS


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_batch_size": -1}, "0 or more"),
        ({"max_batch_size": "8"}, "whole number"),
        ({"max_batch_size": True}, "whole number"),
        ({"max_batch_size": 2**31}, "up to 2147483647"),
        ({"max_queue_delay_microseconds": 0.5}, "whole number"),
        ({"instance_count": 0}, "1 or more"),
        ({"preferred_batch_size": 4}, "takes a list"),
        ({"preferred_batch_size": "48"}, "takes a list"),
        ({"preferred_batch_size": [0]}, "1 or more"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        edit_batching(DIGITS, **settings)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("max_bach_size", 1, "did you mean 'max_batch_size'"),
        ("input.dims", [1], "as in input[0]"),
        ("input[5].dims", [1], "next one to add is input[1]"),
        ("name[0]", "a", "not a list"),
        ("name.", "a", "not a path"),
        ("", "a", "not a path"),
        ("name", 1, "takes text"),
        ("instance_group[0].kind", "GPU", "did you mean KIND_GPU"),
        ("dynamic_batching", True, "takes a dict"),
        ("sequence_batching", {}, "together with 'dynamic_batching'"),
    ],
)
def test_bad_paths_and_values_are_refused(path, value, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        set_field(DIGITS, path, value)


def random_text(rng):
    """A config in a random mix of spellings, with comments between any two tokens."""

    def block(*inner):
        opener, closer = rng.choice(["{}", "{}", "<>"])
        return [opener, *(token for part in inner if rng.random() < 0.7 for token in part), closer]

    def field(name, value):
        colon = [":"] if value[0] not in "{<" or rng.random() < 0.5 else []
        return [name, *colon, *value, *rng.choice([[], [], [","], [";"]])]

    def repeated(name, values):
        tokens = []
        while values or rng.random() < 0.1:
            count = rng.randint(0, len(values))
            part, values = values[:count], values[count:]
            listed = ["[", *[token for value in part for token in [",", *value]][1:], "]"]
            tokens += field(name, part[0] if count == 1 and rng.random() < 0.6 else listed)
        return tokens

    def number():
        return [str(rng.randint(1, 9))]

    groups = [block(field("count", number())) for _ in range(rng.randint(0, 3))]
    sizes = repeated("preferred_batch_size", [number() for _ in range(rng.randint(0, 4))])
    delay = field("max_queue_delay_microseconds", number())
    parts = [
        field("name", ['"{ max_batch_size: 1"', "']'"]),
        field("max_batch_size", number()),
        repeated("instance_group", groups),
        field("dynamic_batching", block(sizes, delay)),
    ]
    text = ""
    for index, token in enumerate(t for part in rng.sample(parts, rng.randint(0, 4)) for t in part):
        gaps = [" ", " ", "\n", "\n  ", f" # {index} }} count: 1\n"]
        text += token + rng.choice(gaps + [""] * 2 * (not token.isalnum() and "_" not in token))
    return rng.choice(list(SAVED_AS.values()))(text)


def comments(text):
    return [comment.rstrip() for comment in re.findall(r"#[^\r\n]*", text)]


def check_random_edit(text, rng):
    expected = parse(text)
    choices = {"max_batch_size": rng.randint(0, 9)}
    if not expected.HasField("ensemble_scheduling"):
        choices["instance_count"] = rng.randint(1, 9)
    if expected.WhichOneof("scheduling_choice") in (None, "dynamic_batching"):
        choices["max_queue_delay_microseconds"] = rng.randint(0, 9)
        choices["preferred_batch_size"] = rng.choices(range(1, 10), k=rng.randint(0, 5))
    settings = {name: value for name, value in choices.items() if rng.random() < 0.6}

    old_sizes = sizes = list(expected.dynamic_batching.preferred_batch_size)
    if "max_batch_size" in settings:
        expected.max_batch_size = settings["max_batch_size"]
        sizes = [size for size in sizes if size <= expected.max_batch_size]
    if (sizes := settings.get("preferred_batch_size", sizes)) != old_sizes:
        expected.dynamic_batching.preferred_batch_size[:] = sizes
    if (delay := settings.get("max_queue_delay_microseconds")) is not None:
        expected.dynamic_batching.max_queue_delay_microseconds = delay
    edited = edit_batching(text, **settings)
    if "instance_count" in settings:
        groups = parse(edited).instance_group
        assert sum(each.count for each in groups if not each.passive) == settings["instance_count"]
        expected.ClearField("instance_group")
        expected.instance_group.extend(groups)
    assert parse(edited) == expected, (text, settings)

    if expected.instance_group:
        index = rng.randrange(len(expected.instance_group))
        del expected.instance_group[index]
        edited = set_field(edited, f"instance_group[{index}]", None)
    name = rng.choice(["name", "dynamic_batching", "input", "parameters"])
    expected.ClearField(name)
    edited = set_field(edited, name, None)
    assert parse(edited) == expected, (text, settings)
    assert comments(edited) == comments(text)
    assert edited.startswith("\ufeff") == text.startswith("\ufeff")


def test_editing_the_text_is_editing_the_message():
    rng = random.Random(0)
    for _ in range(500):
        check_random_edit(random_text(rng), rng)


def test_editing_public_configs(shared):
    rng = random.Random(0)
    edited = 0
    for text in public_configs(shared).values():
        try:
            parse(text)
        except ConfigError:
            continue
        check_random_edit(text, rng)
        edited += 1
    assert edited == 180
