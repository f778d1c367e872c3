import base64
import json

import numpy as np
import pytest

import workbench as wb

DIGITS = wb.mnist.sample(400)
REFERENCE, BATCH = DIGITS[:200], DIGITS[200:216]


def colour(digits):
    return np.concatenate([digits, digits**2, 1 - digits], axis=-1)


@pytest.mark.parametrize(
    ("kinds", "given", "convert"),
    [
        ([], BATCH, np.asarray),
        (["range"], (255 * BATCH).round().astype(np.uint8), np.asarray),
        (["range"], 2 * BATCH - 1, np.asarray),
        (["range"], BATCH, lambda x: 255 * x),
        (["range"], BATCH, lambda x: 2 * x - 1),
        (["range"], 255 * BATCH, lambda x: 2 * x - 1),
        (["range"], 2 * BATCH - 1, lambda x: 255 * x),
        (["inverted"], 1 - BATCH, np.asarray),
        (["transposed"], BATCH.swapaxes(1, 2), np.asarray),
        (["transposed"], BATCH.transpose(0, 3, 1, 2), np.asarray),
        (["transposed"], colour(BATCH).transpose(0, 3, 1, 2), colour),
        (["transposed"], colour(BATCH).transpose(0, 3, 1, 2).reshape(-1, 28, 28, 3), colour),
        (["shape"], BATCH.reshape(16, 784), np.asarray),
        (["shape"], BATCH[..., 0], np.asarray),
        (["nan"], np.where(BATCH == 0, np.nan, BATCH), np.asarray),
        (["constant"], np.concatenate([BATCH, 0 * BATCH[:1]]), np.asarray),
        (["range", "inverted", "transposed"], 255 * (1 - BATCH.swapaxes(1, 2)), np.asarray),
    ],
)
def test_each_mistake_is_named_and_its_line_mends_it(kinds, given, convert):
    check = wb.check_inputs(given, convert(REFERENCE))
    assert [finding.kind for finding in check.findings] == kinds
    names = {"x": given, "np": np}
    exec("\n".join(finding.fix for finding in check.findings), names)
    for mended in (names["x"], check.mended):
        np.testing.assert_allclose(mended, convert(BATCH), atol=1e-3)


def test_it_says_when_the_sample_is_too_small_to_tell():
    check = wb.check_inputs(BATCH.swapaxes(1, 2), REFERENCE[:5])
    assert check.findings == []
    assert "5 inputs is too small to tell" in repr(check)
    noise = np.random.default_rng(0).random((300, 16, 16, 3))
    check = wb.check_inputs(noise[:8], noise[8:])
    assert (check.findings, len(check.unsure)) == ([], 2)


def test_one_input_may_lack_its_batch_axis():
    for given in (BATCH[0], BATCH[0, ..., 0], BATCH[0].ravel()):
        assert np.array_equal(wb.check_inputs(given, REFERENCE).mended, BATCH[:1])


def test_dicts_and_data_that_are_no_pictures():
    table = np.random.default_rng(0).normal(size=(100, 6))
    assert wb.check_inputs(table[:1], table[1:]).findings == []
    check = wb.check_inputs({"<a>": 255 * BATCH, "b": 1000 * table}, {"<a>": REFERENCE, "b": table})
    assert [finding.fix for finding in check.findings] == ["x['<a>'] = x['<a>'] / 255", ""]
    assert "<a>" not in check._repr_html_()
    with pytest.raises(wb.WorkbenchError, match="two arrays, or as two dicts"):
        wb.check_inputs({"a": BATCH, "b": BATCH}, REFERENCE)


def test_a_standardised_reference_and_one_with_gaps():
    [finding] = wb.check_inputs({"a": BATCH}, (REFERENCE - 0.13) / 0.31).findings
    assert (finding.kind, finding.fix) == ("range", "")
    holed = DIGITS.copy()
    holed[::2, 0, 0] = np.nan
    check = wb.check_inputs(holed[:4], holed[4:])
    assert (check.findings, "but so has the reference" in repr(check)) == ([], True)


def test_a_blank_row_among_masks_is_dropped():
    masks = BATCH > 0.5
    masks[3] = False
    check = wb.check_inputs(masks, REFERENCE > 0.5)
    assert [finding.kind for finding in check.findings] == ["constant"]
    np.testing.assert_array_equal(check.mended, np.delete(masks, 3, axis=0))


@pytest.mark.parametrize(
    "stored",
    [
        lambda row: row.ravel().tolist(),
        lambda row: row.tolist(),
        lambda row: {"content": row.ravel().tolist(), "shape": row.shape},
        lambda row: {"b64": base64.b64encode(row.tobytes()).decode()},
    ],
)
def test_a_file_for_perf_analyzer_takes_its_shapes_from_the_other_side(tmp_path, stored):
    file = tmp_path / "data.json"
    file.write_text(json.dumps({"data": [{"image": stored(row)} for row in 255 * BATCH]}))
    check = wb.check_inputs(file, REFERENCE)
    assert [finding.kind for finding in check.findings] == ["range"]
    np.testing.assert_allclose(check.mended["image"], BATCH, atol=1e-6)
    assert wb.check_inputs(255 * BATCH[:4], str(file)).findings == []


@pytest.mark.parametrize("index", [np.s_[None], np.s_[...]])
def test_a_request_is_one_row_with_or_without_its_batch_axis(index):
    check = wb.check_inputs([{"image": row[index]} for row in BATCH], REFERENCE)
    assert (check.findings, check.mended["image"].shape) == ([], BATCH.shape)


def test_the_fix_for_pictures_of_many_sizes_runs_as_it_is_shown():
    right = [digit[index % 3 :] for index, digit in enumerate(BATCH)]
    names = {"np": np, "x": [(255 * picture).tolist() for picture in right]}
    check = wb.check_inputs(names["x"], [d[i % 4 :] for i, d in enumerate(REFERENCE)])
    assert [finding.kind for finding in check.findings] == ["range"]
    exec(check.findings[0].fix, names)
    for shown, mended, picture in zip(names["x"], check.mended, right, strict=True):
        np.testing.assert_allclose([shown, mended], [picture, picture], atol=1e-6)
    assert "not checked" in check._repr_html_()
