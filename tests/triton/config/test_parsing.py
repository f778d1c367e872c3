import json
import pickle
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.triton.config.samples import DIGITS, SAVED_AS, public_configs
from workbench._triton.config import (
    ConfigError,
    from_json,
    locate,
    parse,
    read_text,
    to_json,
    to_text,
    validate,
    with_defaults,
)
from workbench._triton.config.editing import apply_fix
from workbench._triton.config.syntax import tokenize


def failure_of(function, argument):
    with pytest.raises(ConfigError) as caught:
        function(argument)
    return caught.value


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_config_reads_the_same_however_it_is_saved(form, tmp_path):
    text = SAVED_AS[form](DIGITS)
    (tmp_path / "config.pbtxt").write_bytes(text.encode())
    assert read_text(tmp_path / "config.pbtxt") == text.removeprefix("\ufeff")
    assert parse(text) == parse(DIGITS)
    assert list(parse(text).input[0].dims) == [28, 28, 1]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_config_saved_as_utf_16_reads_as_any_other(encoding, tmp_path):
    (tmp_path / "config.pbtxt").write_bytes(f"\ufeff# 猫\r\n{DIGITS}".encode(encoding))
    assert read_text(tmp_path / "config.pbtxt") == f"# 猫\r\n{DIGITS}"


@pytest.mark.parametrize("form", ["clean", "crlf", "cr", "bom"])
@pytest.mark.parametrize(
    ("old", "new", "place", "words"),
    [
        ('name: "digits"', 'nmae: "digits"', (1, 1), "did you mean 'name'?"),
        ("max_batch_size", "maxBatchSize", (3, 1), "did you mean 'max_batch_size'?"),
        ("max_batch_size", "preferred_batch_size", (3, 1), "belongs inside dynamic_batching"),
        ("count: 2", "max_batch_size: 2", (23, 5), "belongs at the top level"),
        ("TYPE_FP32", "TYPE_FLOAT32", (8, 16), "did you mean TYPE_FP32?"),
        ("TYPE_FP32", "TYPE_BYTES", (8, 16), "did you mean TYPE_STRING?"),
        ("TYPE_FP32", "int8", (8, 16), "did you mean TYPE_INT8?"),
        ("TYPE_FP32", '"TYPE_FP32"', (8, 16), "without quotes"),
        ("TYPE_FP32", "99", (8, 16), "not a valid data_type"),
        ("KIND_CPU", "gpu", (22, 11), "did you mean KIND_GPU?"),
        ("32\n", "${size}\n", (3, 17), "${size} is a template placeholder"),
        ("32\n", "{{ size }}\n", (3, 17), "{{ size }} is a template placeholder"),
        ("32\n", "\n", (3, 1), "has no value"),
        ("32\n", '"32"\n', (3, 17), "write 32 without quotes"),
        ("32\n", "3.5\n", (3, 17), "whole number"),
        ("32\n", "99999999999\n", (3, 17), "up to 2147483647"),
        ("32\n", "[32]\n", (3, 1), "not a list"),
        ("32\n", "32 max_batch_size: 8\n", (3, 20), "twice, here and on line 3"),
        ("32\n", "32 // rows\n", (3, 20), "comment starts with #"),
        ("32\n", "32\u200b\n", (3, 19), "ZERO WIDTH SPACE"),
        ("size: 32", "size = 32", (3, 16), "name: value"),
        ("size: 32", "size 32", (3, 1), "colon is missing"),
        ("size: 32", "size\uff1a32", (3, 15), "only looks like ':'"),
        ("32\n", "32 sequence_batching { }\n", (26, 1), "together with 'sequence_batching'"),
        (": 100", ": -100", (28, 33), "from 0"),
        ('"image"', "\u201cimage\u201d", (7, 11), "curly quotes"),
        ('"image"', '"image\u201d', (7, 11), "curly quotes"),
        ('"image"', '"image', (7, 11), "no closing"),
        ('"image"', "image", (7, 11), 'write "image"'),
        ('"image"', r'"C:\models"', (7, 11), "backslash"),
        ("[ 10 ]", "[ None, 10 ]", (17, 13), "-1 stands for any size"),
        ("[ 10 ]", "[ \u22121 ]", (17, 13), "only looks like '-'"),
        ("[ 10 ]", "[ 10, ]", (17, 15), "ends with a comma"),
        ("[ 10 ]", "[ 2 5 ]", (17, 15), "comma is missing"),
        ("[ 10 ]", "2, 5", (17, 14), "go in [ ]"),
        ("[ 10 ]", "[ 10", (17, 11), "'[' that opens 'dims' on line 17"),
        ("[ 10 ]", "[ 10 ] reshape { shape: 10", (17, 26), "opens 'reshape' on line 17"),
        ("  }\n]\noutput", "]\noutput", (6, 3), "'{' that opens 'input' on line 6"),
        ("]\noutput", "output", (5, 7), "'[' that opens 'input' on line 5"),
        ("second\n}", "second\n", (26, 18), "opens 'dynamic_batching' on line 26"),
        ("second\n}", "second\n}}", (29, 2), "closes nothing"),
    ],
)
def test_a_syntax_error_names_its_cause_and_place(form, old, new, place, words):
    [finding] = failure_of(parse, SAVED_AS[form](DIGITS.replace(old, new, 1))).findings
    assert words in finding.message
    assert (finding.line, finding.column) == place


def test_the_error_lists_each_cause_under_its_file():
    findings = failure_of(parse, "nam: 1\nbackend: python").findings
    error = pickle.loads(pickle.dumps(ConfigError(findings, "m/config.pbtxt")))
    assert [line.split(" ")[0] for line in str(error).splitlines()] == [
        "m/config.pbtxt:1:",
        "m/config.pbtxt:2:",
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('name: "m"\n# größe'.encode("latin-1"), "config.pbtxt:2: the file is not UTF-8"),
        ('name: "m"'.encode("utf-16")[:-1], "the file is not UTF-16"),
        (b"#" * 1_000_001, "larger than 1 MB"),
    ],
    ids=["latin-1", "half of utf-16", "large"],
)
def test_a_file_that_is_no_config_text_is_refused(content, words, tmp_path):
    (tmp_path / "config.pbtxt").write_bytes(content)
    assert words in str(failure_of(read_text, tmp_path / "config.pbtxt"))


def test_a_sign_is_joined_to_its_number_but_not_inside_text():
    config = parse('# it\'s\ninput { name: "a - 1" dims: [- 1] }')
    assert (config.input[0].name, config.input[0].dims) == ("a - 1", [-1])


def test_limits():
    assert "1 MB" in str(failure_of(parse, " " * 1_000_001))
    assert "1 MB" in str(failure_of(from_json, " " * 1_000_001))
    assert "nested" in str(failure_of(parse, "input {" * 100_000))
    assert "nesting" in str(failure_of(from_json, "[" * 500_000))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.integers(0, len(DIGITS)),
    st.integers(0, 12),
    st.text("{}[]<>:,;\"'#\\-.01x \n\xa0é$", max_size=3),
)
def test_a_damaged_text_gives_a_config_or_a_located_error(start, length, inserted):
    text = DIGITS[:start] + inserted + DIGITS[start + length :]
    try:
        findings = locate(validate(parse(text), None), text)
    except ConfigError as failure:
        findings = failure.findings
    assert all(1 <= finding.line <= text.count("\n") + 1 for finding in findings)


def test_json_is_in_tritons_form():
    config = parse(
        'name: "m" max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 9000000000 }'
        'output { name: "Y" data_type: TYPE_STRING dims: -1 }'
    )
    served = to_json(with_defaults(config))
    assert served["dynamic_batching"] == {
        "preferred_batch_size": [8],
        "max_queue_delay_microseconds": 9_000_000_000,
        "preserve_ordering": False,
        "priority_levels": 0,
        "default_priority_level": 0,
        "priority_queue_policy": {},
    }
    assert served["output"][0]["dims"] == [-1]
    assert served["output"][0]["data_type"] == "TYPE_STRING"
    assert served["version_policy"] == {"latest": {"num_versions": 1}}
    assert (served["platform"], served["input"], served["parameters"]) == ("", [], {})
    assert "sequence_batching" not in served
    assert "reshape" not in served["output"][0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"name": ', "not valid JSON"),
        ("[1]", "JSON object"),
        ('{"max_bach_size": 1}', "max_bach_size"),
        ('{"max_batch_size": "many"}', "max_batch_size"),
        ('{"input": [{"data_type": 99}]}', "not a valid data_type"),
    ],
)
def test_bad_json_is_explained(text, words):
    assert words in str(failure_of(from_json, text))


def assert_round_trips(config):
    assert parse(to_text(config)) == config
    assert from_json(json.dumps(to_json(config))) == config


def test_text_and_json_lose_nothing():
    assert_round_trips(
        parse(
            DIGITS.replace(
                "dynamic_batching {", "dynamic_batching { priority_queue_policy {key: 2}"
            )
            + r"""parameters { key: 'a"b' value { string_value: "é - 1 # \n \\ \" }" } }"""
            + 'version_policy { all { } } output { name: "s" dims: 1 reshape { } }'
        )
    )


def test_public_configs_round_trip(shared):
    readable = 0
    for text in public_configs(shared).values():
        try:
            config = parse(text)
        except ConfigError:
            continue
        assert_round_trips(config)
        readable += 1
    assert readable == 180


def test_the_tutorials_config_reads_as_pasted(shared):
    page = read_text(shared / "tutorials" / "mnist-on-triton.txt")
    start = page.index('name: "mnist"')
    text = page[start : page.index("}", page.index("max_queue_delay", start)) + 1]
    assert "\xa0" in text
    assert validate(parse(text), "mnist") == []
    assert list(parse(text).dynamic_batching.preferred_batch_size) == [4, 8]


@pytest.mark.parametrize("model", ["add_sub", "digit_pipeline", "mnist"])
def test_any_missing_opening_bracket_is_put_back_on_its_line(model):
    text = (Path(__file__).parents[3] / "model_repository" / model / "config.pbtxt").read_text()
    openers = [token for token in tokenize(text) if token.text in ("[", "{")]
    assert openers
    for token in openers:
        broken = text[: token.start] + text[token.end :]
        with pytest.raises(ConfigError, match=re.escape(f"a '{token.text}' is missing")) as caught:
            parse(broken)
        [finding] = caught.value.findings
        assert 0 <= text.count("\n", 0, token.start) + 1 - finding.line <= 1
        assert parse(apply_fix(broken, finding._fixes[0])) == parse(text)
