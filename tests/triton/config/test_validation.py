import pytest

from tests.triton.config.samples import DIGITS, public_configs
from workbench._triton.config import ConfigError, locate, parse, validate, without_effect

PY = 'backend: "python" '
OUT = 'output { name: "Y" data_type: TYPE_FP32 dims: 1 } '
IO = 'input { name: "X" data_type: TYPE_FP32 dims: 1 } ' + OUT
BASE = PY + "max_batch_size: 8 " + IO


def with_input(fields):
    return f'{PY} max_batch_size: 8 {OUT} input {{ name: "X" data_type: TYPE_FP32 {fields} }}'


def batcher(fields):
    return f"{BASE} dynamic_batching {{ {fields} }}"


def sequences(fields):
    return f"{BASE} sequence_batching {{ {fields} }}"


def control(fields):
    return sequences(f'control_input {{ name: "C" control {{ {fields} }} }}')


def initial(fields):
    state = 'input_name: "I" output_name: "O" data_type: TYPE_FP32 dims: -1'
    return sequences(f"state {{ {state} initial_state {{ {fields} }} }}")


def warmup(data="data_type: TYPE_FP32 dims: 1 zero_data: true", size=1, key="X"):
    inputs = f'inputs {{ key: "{key}" value {{ {data} }} }}'
    return f'{BASE} model_warmup {{ name: "w" batch_size: {size} {inputs} }}'


def ensemble(*links, extra=""):
    """Each link is the letters of a step's input and output tensors, such as "XA>Y"."""
    steps = ""
    for link in links:
        maps = [
            f'{side} {{ key: "{key}" value: "{tensor}" }}'
            for side, keys, tensors in zip(
                ("input_map", "output_map"), ("XZ", "YZ"), link.split(">"), strict=True
            )
            for key, tensor in zip(keys, tensors, strict=False)
        ]
        steps += f'step {{ model_name: "inner" model_version: -1 {" ".join(maps)} }}'
    return f'platform: "ensemble" max_batch_size: 8 {IO} ensemble_scheduling {{ {steps} }} {extra}'


DELAY = "default_queue_policy { timeout_action: DELAY default_timeout_microseconds: %d }"
COUNTS = 'batch_input { target_name: "N" %s }'

ERRORS = [
    (BASE + 'name: "other"', "name", "differs from the model's folder"),
    (PY + "max_batch_size: -4", "max_batch_size", "negative"),
    ('platform: "onnxruntime"', "platform", 'write backend: "onnxruntime"'),
    ('platform: "python"', "platform", 'write backend: "python"'),
    ('platform: "tensorflow_saved_model"', "platform", "'tensorflow_savedmodel'?"),
    ('backend: "onnxruntime_onnx"', "backend", 'write platform: "onnxruntime_onnx"'),
    ('backend: "onnxruntime" platform: "tensorrt_plan"', "platform", "contradicts"),
    ('platform: "foo" default_model_filename: "m.bin"', "platform", "unknown platform"),
    (BASE + "version_policy { latest { } }", "version_policy.latest", "1 or more"),
    (BASE + "version_policy { specific { } }", "version_policy.specific.versions", "list"),
    (BASE + "input { data_type: TYPE_FP32 dims: 1 }", "input[1].name", "no name"),
    (with_input("dims: [2, 0]"), "input[0].dims", "1 or more"),
    (with_input("dims: -2"), "input[0].dims", "1 or more"),
    (with_input("dims: [2, 2] format: FORMAT_NCHW"), "input[0].format", "exactly 3"),
    (with_input("dims: 4 reshape { shape: 3 }"), "input[0].reshape", "different sizes"),
    (with_input("dims: [2, -1] reshape { shape: [-1, 2] }"), "input[0].reshape", "different"),
    (with_input("dims: 4 reshape { shape: 0 }"), "input[0].reshape.shape", "1 or more"),
    (batcher("preferred_batch_size: [4, 9]"), "dynamic_batching.preferred_batch_size[1]", "above"),
    (batcher("preferred_batch_size: 0"), "dynamic_batching.preferred_batch_size[0]", "1 or more"),
    (PY + IO + "dynamic_batching { preferred_batch_size: 2 }", "dynamic_", "max_batch_size 0"),
    (batcher("priority_levels: 2"), "dynamic_batching.priority_levels", "from 1 to 2"),
    (
        batcher("priority_levels: 1 default_priority_level: 1 priority_queue_policy { key: 2 }"),
        "dynamic_batching.priority_queue_policy[2]",
        "levels are 1 to 1",
    ),
    (
        batcher("priority_levels: 2 default_priority_level: 1 preserve_ordering: true"),
        "dynamic_batching.preserve_ordering",
        "one priority level",
    ),
    (batcher("preserve_ordering: true " + DELAY % 5), "dynamic_batching.preserve", "DELAY"),
    (BASE + "instance_group { kind: KIND_CPU gpus: 0 }", "instance_group[0].gpus", "KIND_GPU"),
    (BASE + "instance_group { kind: KIND_MODEL gpus: 0 }", "instance_group[0].gpus", "KIND_GPU"),
    (sequences("oldest { preferred_batch_size: 9 }"), "sequence_batching.oldest", "above"),
    (sequences("direct { minimum_slot_utilization: 2 }"), "sequence_batching.direct", "0 to 1"),
    (sequences("") + "response_cache { enable: true }", "response_cache", "cannot be cached"),
    (sequences("control_input { }"), "sequence_batching.control_input[0]", "name"),
    (control("kind: CONTROL_SEQUENCE_END"), "sequence_batching.control_input[0]", "exactly one"),
    (control("int32_false_true: 1"), "sequence_batching.control_input[0]", "two values"),
    (control("kind: CONTROL_SEQUENCE_CORRID"), "sequence_batching.control_input[0]", "data_type"),
    (initial("data_type: TYPE_FP32 dims: 1 zero_data: true"), "sequence_batching.state", "name"),
    (initial('name: "s" dims: 1 zero_data: true'), "sequence_batching.state", "TYPE_FP32"),
    (initial('name: "s" data_type: TYPE_FP32 dims: -1'), "sequence_batching.state", "without -1"),
    (initial('name: "s" data_type: TYPE_FP32 dims: 1'), "sequence_batching.state", "zero_data"),
    (BASE + COUNTS % "data_type: TYPE_FP32", "batch_input[0].source_input", "exactly one"),
    (BASE + COUNTS % 'source_input: "X"', "batch_input[0].data_type", "TYPE_INT32"),
    (BASE + COUNTS % 'source_input: "Q" data_type: TYPE_FP32', "batch_input", "inputs are 'X'"),
    (BASE + 'batch_output { target_name: "Q" source_input: "X" }', "batch_output", "are 'Y'"),
    (warmup(key="Q"), "model_warmup[0]", "no data for 'X'"),
    (warmup("data_type: TYPE_FP32 dims: 1"), 'model_warmup[0].inputs["X"]', "zero_data"),
    (warmup("data_type: TYPE_FP32 dims: -1 zero_data: true"), "model_warmup", "not -1"),
    (warmup("data_type: TYPE_FP32 dims: 2 zero_data: true"), "model_warmup", "do not fit"),
    (warmup("data_type: TYPE_INT32 dims: 1 zero_data: true"), "model_warmup", "TYPE_FP32"),
    (warmup(size=9), "model_warmup[0].batch_size", "above"),
    ('platform: "ensemble"', "platform", "needs an ensemble_scheduling"),
    (ensemble(), "ensemble_scheduling", "at least one step"),
    (ensemble("X>"), "ensemble_scheduling.step[0]", "'output_map'"),
    (ensemble("X>Y", extra="instance_group { }"), "instance_group", "cannot have"),
    (ensemble("X>Y", extra=PY), "backend", "no backend"),
    (ensemble("XA>Y"), 'ensemble_scheduling.step[0].input_map["Z"]', "nothing produces"),
    (ensemble("X>Y", "X>A"), 'ensemble_scheduling.step[1].output_map["Y"]', "nothing uses"),
    (ensemble("X>Y", "X>Y"), "ensemble_scheduling.step[1]", "already produced by step 1"),
    (ensemble("XB>A", "A>B", "A>Y"), "ensemble_scheduling.step", "cycle"),
    (ensemble("X>Y", extra='input { name: "A" dims: 1 data_type: TYPE_FP32 }'), "input[1]", "uses"),
    (ensemble("X>Y", extra='output { name: "A" dims: 1 data_type: TYPE_FP32 }'), "output[1]", "no"),
    (ensemble("X>Y").replace("dims: 1", "", 1), "input[0].dims", "must specify 'dims'"),
]

WARNINGS = [
    ('platform: "custom"', "platform", "old releases"),
    (BASE + "version_policy { }", "version_policy", "every version"),
    (ensemble("X>Y").replace("model_version: -1", ""), "ensemble_scheduling", "version 0"),
    (warmup(size=2).replace("max_batch_size: 8", ""), "model_warmup", "batch_size of 1"),
    (BASE + 'input { name: "X" data_type: TYPE_FP32 dims: 1 }', "input[1].name", "twice"),
    (BASE + 'platform: "onnxruntime_onnx"', "platform", "contradicts"),
    (BASE + "instance_group { kind: KIND_CPU count: -1 }", "instance_group[0].count", "negative"),
    (BASE + 'parameters { key: "a" value { string_value: "${x}" } }', 'parameters["a"]', "${x}"),
    (batcher("default_priority_level: 1"), "dynamic_batching.default", "priority_levels"),
    (warmup(size=0), "model_warmup[0].batch_size", "skipped"),
    (sequences('state { input_name: "I" output_name: "O" dims: 1 }'), "sequence", "data_type"),
]

CLEAN = [
    with_input("dims: [- 1]"),
    BASE,
    PY + IO + "dynamic_batching { }",
    BASE + 'platform: "anything_of_its_own"',
    BASE.replace("max_batch_size: 8", "max_batch_size: 0 max_batch_size: 8"),
    with_input("dims: [2, 4, -1, 6] reshape { shape: [8, -1, 1, 6] }"),
    with_input("dims: 1 reshape { shape: [] }"),
    with_input("dims: -1 allow_ragged_batch: true"),
    batcher("preserve_ordering: true " + DELAY % 0),
    control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64"),
    control("kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1]"),
    initial('name: "s" data_type: TYPE_FP32 dims: 3 zero_data: true'),
    warmup(size=8),
    ensemble("A>Y", "X>A"),
]


@pytest.mark.parametrize(
    ("severity", "text", "path", "words"),
    [("error", *case) for case in ERRORS] + [("warning", *case) for case in WARNINGS],
    ids=lambda value: value[-30:],
)
def test_each_mistake_gets_one_finding_with_a_place(severity, text, path, words):
    [finding] = locate(validate(parse(text), "m"), text)
    assert finding.severity == severity
    assert finding.field.startswith(path)
    assert words in finding.message
    assert finding.line == 1


@pytest.mark.parametrize("text", CLEAN, ids=lambda text: text[-30:])
def test_what_triton_loads_is_clean(text):
    assert validate(parse(text), "m") == []


@pytest.mark.parametrize(
    "field",
    [
        'default_model_filename: "%s"',
        'output { name: "Z" data_type: TYPE_FP32 dims: 1 label_filename: "%s" }',
        'model_warmup { inputs { key: "X" value { input_data_file: "%s" } } }',
        'sequence_batching { state { initial_state { data_file: "%s" } } }',
    ],
)
def test_file_names_stay_inside_the_folder(field):
    def leaves(name):
        findings = validate(parse(BASE + field % name), "m")
        return any("outside the model's folder" in finding.message for finding in findings)

    assert all(map(leaves, ["../../x", "/x", "a/../../../x", r"..\\..\\x", "C:/x"]))
    assert not any(map(leaves, ["x", "a/x", "a/../x", "x..y"]))


def test_findings_point_at_their_line_and_column():
    text = DIGITS.replace("[ 4, 8 ]", "[ 4, 64 ]").replace("    dims: [ 10 ]\n", "")
    places = [(each.line, each.column) for each in locate(validate(parse(text), "other"), text)]
    assert places == [(1, 1), (14, 3), (26, 30)]


def test_many_warnings_do_not_hide_an_error():
    text = BASE + 'input { name: "X" }' * 200 + "instance_group { kind: KIND_CPU gpus: 0 }"
    severities = [finding.severity for finding in validate(parse(text), "m")]
    assert severities == ["warning"] * 50 + ["error"]


def test_ignored_fields_get_one_warning_each():
    config = parse(
        with_input("dims: 1 is_shape_tensor: true")
        + "optimization { cuda { graphs: true busy_wait_events: true } }"
        + 'instance_group { count: 2 host_policy: "p" rate_limiter { priority: 1 } }'
        + 'parameters [{ key: "read" }, { key: "unread" }] sequence_batching { '
        + "iterative_sequence: true } model_metrics { }"
    )
    assert {finding.field for finding in without_effect(config, frozenset({"read"}))} == {
        "input[0].is_shape_tensor",
        "optimization.cuda.busy_wait_events",
        "instance_group[0].host_policy",
        "instance_group[0].rate_limiter",
        "model_metrics",
        'parameters["unread"]',
    }
    assert len(without_effect(config, None)) == 5


def test_honoured_fields_get_no_warning():
    for text in [DIGITS, *CLEAN, *(case[0] for case in ERRORS)]:
        assert without_effect(parse(text), None) == []


def test_public_configs_fail_only_for_real_mistakes(shared):
    configs = public_configs(shared)
    errors = {}
    for name, text in configs.items():
        try:
            findings = validate(parse(text), None)
        except ConfigError as failure:
            findings = failure.findings
        if messages := [each.message for each in findings if each.severity == "error"]:
            errors[name.split("__")[-2]] = messages[0]
    assert len(configs) == 183
    expected = {
        "whisper": "placeholder",
        "preprocess": "has no value",
        "postprocess": "has no value",
        "decoupled_cache": "cannot be cached",
    }
    assert errors.keys() == expected.keys()
    assert all(words in errors[name] for name, words in expected.items())
