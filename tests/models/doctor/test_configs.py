"""Mistakes in config.pbtxt: each is diagnosed, fixed, and then loaded by a real server."""

import numpy as np
import pytest

from tests.models.doctor.patients import CONFIG, diagnose, errors, onnx_model, store, with_changes
from tests.triton.config.samples import SAVED_AS
from workbench import WorkbenchError
from workbench._triton.config import parse

BACKEND = 'backend: "onnxruntime"'
# What is written in place of what, the line and words of the diagnosis, and whether the fix
# restores the very text.
MISTAKES = [
    ("[ 3 ]", "[ -1, 3 ]", 9, "drop the leading -1", True),
    ("[ 2 ]", "[ -1, 2 ]", 16, "drop the leading -1", True),
    ("[ 3 ]", "[ 1, 3 ]", 9, "drop the leading 1", True),
    ("[ 3 ]", "[ 4 ]", 9, "shape in the model is [-1,3]", True),
    ("[ 3 ]", "[ None ]", 9, "-1 stands for any size", True),
    ("[ 3 ]", "(3,)", 9, "a list [1, 2]", False),
    ("[ 3 ]", "[ 3, ]", 9, "ends with a comma", True),
    ("[ 3 ]", "[ \u22121, 3 ]", 9, "only looks like '-'", True),
    ("[ 4 ]", "[ 4 16 ]", 20, "comma is missing", True),
    ('"pixels"', '"input_1"', 7, "no input 'input_1'", True),
    ('"scores"', '"Scores"', 14, "did you mean 'scores'?", True),
    ("TYPE_FP32", "TYPE_FP64", 8, "TYPE_FP32 in the model", True),
    ("TYPE_FP32", "TYPE_FLOAT32", 8, "did you mean TYPE_FP32?", True),
    ("TYPE_FP32", '"TYPE_FP32"', 8, "without quotes", True),
    ("max_batch_size", "max_bach_size", 4, "did you mean 'max_batch_size'?", True),
    ("max_batch_size", "maxBatchSize", 4, "did you mean 'max_batch_size'?", True),
    ("input [", "inputs [", 5, "did you mean 'input'?", True),
    ("data_type", "datatype", 8, "did you mean 'data_type'?", True),
    ("preferred_batch_size", "prefered_batch_sizes", 20, "'preferred_batch_size'?", True),
    ("size: 8", "size = 8", 4, "name: value", True),
    ("size: 8", "size 8", 4, "colon is missing", True),
    ("size: 8", 'size: "8"', 4, "without quotes", True),
    ("size: 8", "size: [8]", 4, "not a list", True),
    ("size: 8", "size: 8\u200b", 4, "invisible", True),
    ("size: 8", "size: 8\nmax_batch_size: 8", 5, "given twice", True),
    ("size: 8", "size: 8\nmax_queue_delay_microseconds: 0", 5, "inside dynamic_batching", False),
    ("# kept too", "// kept too", 3, "comment starts with #", True),
    ('"m"', "\u201cm\u201d", 2, "curly quotes", True),
    ('"m"', '"m', 2, "no closing", True),
    ('"m"', "m", 2, "in quotes", True),
    ('"m"', '"other"', 2, "differs from the model's folder", True),
    ("[ 3 ]", "[ 3", 9, "'[' that opens 'dims'", True),
    ("  }\n]\noutput", "]\noutput", 6, "'{' that opens 'input'", True),
    ("]\noutput", "output", 5, "'[' that opens 'input'", True),
    ("]\ndynamic", "dynamic", 12, "'[' that opens 'output'", True),
    ("4 ]\n}", "4 ]", 19, "'{' that opens 'dynamic_batching'", True),
    ("4 ]\n}", "4 ]\n}\n}", 22, "closes nothing", True),
    (BACKEND, 'platform: "onnxruntime"', 3, "is a backend, not a platform", True),
    (BACKEND, 'backend: "onnxruntime_onnx"', 3, "is a platform, not a backend", False),
    (BACKEND, 'platform: "onnx"', 3, "did you mean 'onnxruntime_onnx'?", False),
    ("size: 8", 'size: 8\nplatform: "onnxruntime"', 5, "is a backend, not a platform", True),
    ("[ 4 ]", "[ 4, 16 ]", 20, "16 is above max_batch_size 8", True),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    import workbench as wb

    root = store(tmp_path_factory.mktemp("models"), {"m/1/model.onnx": onnx_model()})
    with wb.serve(root, http_port=0, grpc_port=0, metrics_port=0) as server:
        yield server


def patient(folder, text, model=None):
    return store(folder / "m", {"config.pbtxt": text, "1/model.onnx": model or onnx_model()})


@pytest.mark.parametrize(("old", "new", "line", "words", "restores"), MISTAKES)
def test_a_mistake_is_placed_and_its_fix_loads(served, old, new, line, words, restores):
    for form in (SAVED_AS["clean"], lambda text: "\ufeff" + SAVED_AS["crlf"](text)):
        broken = form(with_changes(CONFIG, old, new))
        folder = store(served.repository / "m", {"config.pbtxt": broken})
        report = diagnose(folder)
        first = report.findings[0]
        assert (first.severity, first.file, first.line) == ("error", folder / "config.pbtxt", line)
        assert words in first.message
        assert served["m"].check(broken)[0].message == first.message
        with pytest.raises(WorkbenchError):
            served.load("m")

        after = report.fix()
        assert after.findings == []
        assert after.changes
        text = (folder / "config.pbtxt").read_bytes().decode()
        saved = form(CONFIG).removeprefix("\ufeff")  # which Triton refuses
        assert text == saved if restores else text.count("ept") == CONFIG.count("ept")
        assert served.load("m").infer(np.ones((1, 3), np.float32))["scores"].tolist() == [[3, 3]]


def test_independent_mistakes_show_in_one_run_at_their_own_lines(tmp_path):
    text = with_changes(
        CONFIG,
        *('"m"', '"n"', "max_batch_size", "max_bach_size", "]\noutput", "output"),
        *('"scores"', '"score"', "[ 2 ]", "[ -1, 2 ]", "[ 4 ]", "[ 4, 9, 10 ]"),
    )
    report = diagnose(patient(tmp_path, text))
    assert [finding.line for finding in report.findings] == [2, 4, 5, 13, 15, 19, 19]
    with pytest.raises(WorkbenchError, match="syntax errors before"):
        report.fix(report.findings[-1].fixes[0])
    assert report.fix().ok
    assert (tmp_path / "m/config.pbtxt").read_text() == CONFIG


@pytest.mark.parametrize("flatten", [lambda t: t.replace("  ", ""), lambda t: " ".join(t.split())])
def test_each_missing_closer_is_put_back_without_help_from_indentation(tmp_path, flatten):
    lines = [line.partition("#")[0].rstrip() for line in CONFIG.splitlines()]
    whole = flatten("\n".join([*lines, "instance_group [ { count: 1 }, { count: 2 } ]"]))
    for index in (index for index, character in enumerate(whole) if character in "]}"):
        file = store(tmp_path, {"a.pbtxt": whole[:index] + whole[index + 1 :]}) / "a.pbtxt"
        if diagnose(file).fix().changes:
            assert parse(file.read_text()) == parse(whole), file.read_text()
        else:
            assert "\n" not in whole


def test_a_leading_minus_one_is_right_where_the_model_has_that_axis(tmp_path):
    text = with_changes(CONFIG, "[ 3 ]", "[ -1, 3 ]", "[ 2 ]", "[ -1, 2 ]")
    folder = patient(tmp_path, text, onnx_model(shape=("T", 3)))
    assert diagnose(folder).findings == diagnose(folder / "config.pbtxt").findings == []


@pytest.mark.parametrize(
    ("model", "changes", "words", "inputs"),
    [
        (onnx_model(first=1), (), "fixed first axis", {"pixels": [1, 3]}),
        (onnx_model(more_inputs=["mask"]), (), "needs the input 'mask'", {"mask": [-1, 1]}),
        (
            onnx_model(),
            ("size: 8", "size: 0", CONFIG[CONFIG.index("dynamic_") :], ""),
            "write the first axis too",
            {"pixels": [-1, 3]},
        ),
    ],
    ids=["fixed axis", "missing input", "axis left out"],
)
def test_a_config_is_made_to_fit_its_model(server, model, changes, words, inputs):
    report = diagnose(patient(server.repository, with_changes(CONFIG, *changes), model))
    assert words in report.findings[0].message
    assert report.fix().findings == []
    shapes = {each["name"]: each["shape"] for each in server.load("m").metadata()["inputs"]}
    assert inputs.items() <= shapes.items()


@pytest.mark.parametrize(
    ("changes", "lines"),
    [
        (("size: 8", "size: ${max_batch}", "[ 4 ]", "[ {{ size }} ]"), [4, 20]),
        (("size: 8", "size: 8\nmax_batch_size: 4"), [5]),
        (("size: 8", 'size: 8\nplatform: "tensorrt_plan"'), [5]),
        (("size: 8", "size: 8\nbatch: 4"), [5]),
        (("size: 8", "size: 0"), [9, 16, 20]),
    ],
)
def test_an_ambiguous_mistake_is_left_alone(tmp_path, changes, lines):
    text = with_changes(CONFIG, *changes)
    report = diagnose(patient(tmp_path, text)).fix()
    assert [finding.line for finding in errors(report)] == lines
    assert (tmp_path / "m/config.pbtxt").read_text() == text


def test_a_config_is_not_bent_to_one_of_two_served_versions(tmp_path):
    text = CONFIG + "version_policy { all { } }"
    folder = store(patient(tmp_path, text), {"2/model.onnx": onnx_model(shape=(5, 3))})
    report = diagnose(folder).fix()
    assert [each.message[:10] for each in report.findings] == ["version 2:"] * 2
    assert (folder / "config.pbtxt").read_text() == text


NO_SCHEDULER = (CONFIG[CONFIG.index("dynamic_") :], "")
NO_OUTPUTS = (CONFIG[CONFIG.index("output") : CONFIG.index("dynamic_")], "")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (NO_SCHEDULER, "runs each request alone"),
        ((*NO_SCHEDULER, *NO_OUTPUTS), "switches batching on by itself"),
        (("    dims", "\xa0 \xa0 dims"), "2 no-break spaces"),
        (("size: 8", "size:\u30008"), "U+3000"),
        ((BACKEND, 'backend: "onnx"'), 'no backend "onnx"'),
    ],
)
def test_a_warning_has_a_fix_that_clears_it(served, changes, words):
    folder = store(served.repository / "m", {"config.pbtxt": with_changes(CONFIG, *changes)})
    report = diagnose(folder)
    [finding] = report.findings
    assert words in finding.message
    assert [each.message for each in diagnose(finding.file).findings] == [finding.message]
    assert report.ok
    assert report.fix(finding.fixes[0]).findings == []
    assert served.load("m").state == "READY"


def test_a_gpu_group_without_a_gpu_is_a_warning_with_a_way_out(served):
    text = CONFIG + "instance_group { kind: KIND_GPU gpus: [ 0 ] }\n"
    store(served.repository / "m", {"config.pbtxt": text})
    if served.load("m").config["instance_group"][0]["kind"] == "KIND_GPU":
        pytest.skip("this machine has a GPU")
    report = served["m"].doctor()
    [finding] = report.findings
    assert (finding.severity, finding.line) == ("warning", 22)
    assert "Triton would refuse" in finding.message
    assert report.fix(finding.fixes[0]).findings == served["m"].notices == []


@pytest.mark.parametrize(
    ("runtime", "words"),
    [
        ('platform: "tensorflow_savedmodel"', "25.03"),
        ('backend: "tensorflow"', "export the model as ONNX"),
        ('backend: "vllm"', "Triton may load it"),
        ('platform: "tensorflow_graphdef"', "25.03"),
        ('backend: "${backend}"', "placeholder"),
    ],
)
def test_a_lone_config_is_warned_about_its_backend(tmp_path, runtime, words):
    store(tmp_path, {"any name.txt": with_changes(CONFIG, BACKEND, runtime, '"m"', '"other"')})
    report = diagnose(tmp_path / "any name.txt")
    assert report.ok
    assert [each.line for each in report.findings if words in each.message] == [3]


def test_a_fix_for_a_text_that_has_changed_since_is_refused(tmp_path):
    report = diagnose(patient(tmp_path, with_changes(CONFIG, "[ 3 ]", "[ 4 ]")))
    store(tmp_path, {"m/config.pbtxt": "# theirs"})
    with pytest.raises(WorkbenchError, match="has changed since"):
        report.fix(report.findings[0].fixes[0])
    assert (tmp_path / "m/config.pbtxt").read_text() == "# theirs"


def test_a_model_that_failed_to_load_is_mended_and_loaded_from_python(server):
    patient(server.repository, with_changes(CONFIG, '"pixels"', '"<img src=x>\\033[2J"'))
    with pytest.raises(WorkbenchError):
        server.load("m")
    report = server["m"].doctor()
    assert "m/config.pbtxt:7: error" in repr(report)
    assert "\033" not in repr(report)
    assert "&lt;img" in report._repr_html_()
    assert "<img" not in report._repr_html_()
    after = report.fix()
    assert '+    name: "pixels"' in repr(after)
    assert "<img" not in after._repr_html_()
    assert server["m"].state == "READY"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("x", [np.ones(3, np.float32), np.ones((1, 3)), np.ones(3)])
def test_the_client_line_in_a_refusal_works(served, protocol, x):
    client = pytest.importorskip(f"tritonclient.{protocol}")
    store(served.repository / "m", {"config.pbtxt": CONFIG})
    with pytest.raises(WorkbenchError) as refusal:
        served.load("m").infer(x, protocol=protocol)
    line = str(refusal.value).partition("In the client, write: ")[2]
    tensor = eval(line, {"InferInput": client.InferInput, "np": np, "x": x})
    url = getattr(served, f"{protocol}_url").removeprefix("http://")
    with client.InferenceServerClient(url) as connection:
        assert connection.infer("m", [tensor]).as_numpy("scores").tolist() == [[3, 3]]
