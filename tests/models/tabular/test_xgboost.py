import json

import numpy as np
import pytest

import workbench as wb
from tests.models.tabular.tables import (
    AMOUNT,
    KIND,
    X,
    assert_answers,
    failed_rows,
    first_rows,
    place,
)

pytestmark = [pytest.mark.extra("xgboost"), pytest.mark.extra("sklearn")]

GAPS = np.where(np.eye(*X.shape, dtype=bool), np.nan, X)
FIL = """
backend: "fil"
max_batch_size: 8
input { name: "input__0" data_type: TYPE_FP32 dims: 3 }
output { name: "output__0" data_type: TYPE_FP32 dims: WIDTH }
"""


@pytest.fixture(scope="module")
def xgboost():
    import xgboost

    with xgboost.config_context(nthread=1):
        yield xgboost


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("binary.json", AMOUNT > 0, {}),
        ("classes.ubj", KIND, {}),
        ("softmax.json", KIND, {"objective": "multi:softmax"}),
        ("labels.json", X > 0, {}),
        ("linear.json", KIND, {"booster": "gblinear"}),
        ("stopped.json", KIND, {"early_stopping_rounds": 3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_classifier_answers_as_it_does_itself(server, xgboost, name, target, options):
    own = xgboost.XGBClassifier(n_estimators=8, n_jobs=1, **options)
    own.fit(GAPS, target, eval_set=[(-X, target)], verbose=False)
    name, suffix = name.split(".")
    own.save_model(place(server, name, f"xgboost.{suffix}"))
    expected = {"prediction": own.predict(GAPS), "probabilities": own.predict_proba(GAPS)}
    assert_answers(server.load(name), GAPS, 1e-6, **expected)


def test_a_boosters_file_reads_the_same_after_an_editor_saved_it(server, xgboost):
    own = xgboost.train({"nthread": 1}, xgboost.DMatrix(X, AMOUNT), 5)
    text = json.dumps(json.loads(own.save_raw("json")), indent=2).replace("\n", "\r\n")
    place(server, "edited", "xgboost.json").write_bytes(f"\r\n{text}".encode("utf-8-sig"))
    model = server.load("edited")
    assert_answers(model, X, prediction=own.predict(xgboost.DMatrix(X)))

    rows = first_rows(X)
    rows[3, 0] = np.inf
    failed = failed_rows(model, rows)
    assert list(failed) == [3]
    assert "XGBoost refused the input" in failed[3]


@pytest.mark.parametrize(
    ("width", "parameters", "expected"),
    [
        (2, {"predict_proba": "true", "is_classifier": "true"}, lambda both: both),
        (1, {"predict_proba": "True", "output_class": "true"}, lambda both: both[:, 1]),
        (1, {"is_classifier": "true", "threshold": "0.85"}, lambda both: both[:, 1] > 0.85),
        (1, {"is_classifier": "false", "model_type": "xgboost_json"}, lambda both: both[:, 1]),
    ],
)
def test_a_config_for_tritons_fil_backend(server, xgboost, width, parameters, expected):
    own = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(X, AMOUNT > 0)
    file = place(server, "fil", "xgboost.json")
    own.save_model(file)
    config = FIL.replace("WIDTH", str(width))
    for key, value in parameters.items():
        config += f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
    (file.parents[1] / "config.pbtxt").write_text(config)
    wanted = expected(own.predict_proba(X)).astype(np.float32)
    assert_answers(server.load("fil"), X.astype(np.float32), 1e-6, output__0=wanted)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"binf\0\0", "old binary format"), (b'{"learner": {', "backend cannot read")],
)
def test_a_file_that_cannot_be_served_says_why(server, content, cause):
    place(server, "bad", "xgboost.json").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=cause):
        server.load("bad")


def test_a_json_file_is_not_taken_for_paddles(server, xgboost):
    own = xgboost.train({"nthread": 1}, xgboost.DMatrix(X, AMOUNT), 2)
    own.save_model(file := place(server, "usual", "model.json"))
    with pytest.raises(wb.WorkbenchError, match=r"name the model file xgboost\.json"):
        server.load("usual")
    (file.parents[1] / "config.pbtxt").write_text('default_model_filename: "model.json"')
    assert_answers(server.load("usual"), X, 1e-6, prediction=own.predict(xgboost.DMatrix(X)))
