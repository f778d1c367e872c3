"""Work grows with a config's size, not with its square. Calls are counted, so no clock is read."""

import itertools
import sys

import pytest

from tests.models.doctor.patients import diagnose, onnx_model, store
from workbench._models.doctor import Depth, report
from workbench._triton.config import parse, splices
from workbench._triton.config.editing import apply_fix
from workbench._triton.config.findings import Fix, Splice
from workbench._triton.config.syntax import Lines, line_start

LINES = {
    "unread parameters": 'parameters { key: "k@" value { string_value: "v" } }',
    "unknown inputs": 'input { name: "i@" data_type: TYPE_FP32 dims: [ 1 ] }',
    "labelled outputs": 'output { name: "scores" label_filename: "l" is_shape_tensor: true }',
    "absent labels": 'output { name: "scores" label_filename: "l@" }',
}


def repeated(line, count):
    return "\n".join(line.replace("@", str(number)) for number in range(count))


def calls_made(work):
    counter, earlier = itertools.count(), sys.getprofile()
    sys.setprofile(lambda *_: next(counter))
    try:
        work()
    finally:
        sys.setprofile(earlier)
    return next(counter)


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_the_doctor_does_the_same_work_for_each_further_line(tmp_path, line):
    def cost(count):
        files = {"1/model.onnx": onnx_model(), "l": "a\nb", "config.pbtxt": repeated(line, count)}
        folder = store(tmp_path / "m", files)
        return calls_made(lambda: diagnose(folder, Depth.PLAN))

    _, small, middle, large = map(cost, (1, 60, 120, 180))
    assert large - middle < 1.1 * (middle - small)


def test_a_fix_of_every_tensor_reads_the_config_once():
    def cost(count):
        text = repeated(LINES["unknown inputs"], count)
        fix = Fix("", (), [(f"input[{index}].dims", [-1, 1]) for index in range(count)])
        assert all(each.dims == [-1, 1] for each in parse(apply_fix(text, fix)).input)
        return calls_made(lambda: apply_fix(text, fix))

    assert cost(80) < 2.2 * cost(40)


def test_fixing_a_long_config_stops_and_says_so(tmp_path, monkeypatch):
    text = repeated('input { name: "i@" datatype: TYPE_FP32 }', 5)
    monkeypatch.setattr(report, "_MAX_REREAD_CHARACTERS", 4 * len(text))
    first = diagnose(store(tmp_path, {"a.pbtxt": text}) / "a.pbtxt").fix()
    assert (len(first.changes), first.ok) == (3, False)
    assert "Stopped after 3 fixes" in repr(first)
    assert first.fix().ok


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_lines_are_found_however_long_they_are(end):
    lines = ["a" * length for length in (255, 0, 256, 257, 700)]
    text, start = end.join(lines), 0
    for number, line in enumerate(lines, 1):
        assert line_start(text, start + len(line)) == start
        assert Lines(text).position(start + len(line)) == (number, len(line) + 1)
        start += len(line + end)


def test_erasures_on_one_line_see_each_other():
    assert splices.apply("a\r\n  b c\r\nd", [Splice(5, 6), Splice(7, 8)]) == "a\r\nd"
    assert splices.apply("a b c d", [Splice(2, 3), Splice(4, 5, "x"), Splice(6, 7)]) == "a x"
