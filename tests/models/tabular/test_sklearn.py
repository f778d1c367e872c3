import pickle

import numpy as np
import pytest

import workbench as wb
from tests.models.tabular.tables import (
    AMOUNT,
    COLUMNS,
    KIND,
    ROWS,
    SPECIES,
    X,
    assert_answers,
    failed_rows,
    first_rows,
    place,
)

pytestmark = [
    pytest.mark.extra("sklearn", "sklearn", "pandas"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


def serve(server, name, estimator, config=None):
    file = place(server, name, "model.pkl")
    file.write_bytes(pickle.dumps(estimator))
    if config:
        (file.parents[1] / "config.pbtxt").write_text(config)
    return server.load(name)


def own_answers(estimator, data):
    answers = {"prediction": estimator.predict(data)}
    if hasattr(estimator, "predict_proba"):
        answers["probabilities"] = estimator.predict_proba(data)
    return answers


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("RandomForestClassifier", SPECIES),
        ("LogisticRegression", KIND),
        ("LinearSVC", AMOUNT > 0),
        ("Ridge", AMOUNT),
        ("LinearRegression", X[:, :2]),
        ("KMeans", None),
        ("IsolationForest", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_estimator_answers_as_it_does_itself(server, kind, target):
    from sklearn.utils import all_estimators

    estimator = dict(all_estimators())[kind]().fit(X, target)
    assert_answers(serve(server, kind, estimator), X, **own_answers(estimator, X))


@pytest.mark.parametrize("chosen", [["colour"], [1], slice(1, 2), [False, True, False]], ids=str)
def test_a_pipeline_with_text_takes_an_input_for_each_column(server, chosen):
    import pandas
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = pandas.DataFrame(COLUMNS)
    encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    columns = make_column_transformer((encoder, chosen), remainder="passthrough")
    pipeline = make_pipeline(columns, LogisticRegression()).fit(frame, SPECIES)
    model = serve(server, "pipeline", pipeline)
    inputs = first_rows(COLUMNS)
    assert_answers(model, inputs, **own_answers(pipeline, frame))

    inputs["colour"][2], inputs["size"][5] = "blue", np.nan
    failed = failed_rows(model, inputs)
    assert list(failed) == [2, 5]
    assert "unknown categories ['blue']" in failed[2]
    assert "contains NaN" in failed[5]


def test_k_means_that_was_fitted_on_float32(server):
    from sklearn.cluster import KMeans

    own = KMeans(3, n_init=1).fit(np.float32(X))
    assert_answers(serve(server, "single", own), X, **own_answers(own, np.float32(X)))


@pytest.mark.parametrize("wrapper", ["voting", "calibrated", "target"])
def test_text_is_found_inside_a_wrapped_pipeline(server, wrapper):
    import pandas
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.ensemble import VotingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    inner, columns = make_pipeline(OneHotEncoder(), LogisticRegression()), {"c": COLUMNS["colour"]}
    frame = pandas.DataFrame(columns)
    own = {
        "voting": VotingClassifier([("only", inner)], voting="soft"),
        "calibrated": CalibratedClassifierCV(inner, cv=2),
        "target": TransformedTargetRegressor(inner),
    }[wrapper].fit(frame, KIND)
    assert_answers(serve(server, wrapper, own), first_rows(columns), **own_answers(own, frame))


def test_a_model_that_encodes_its_own_categories_takes_text(server):
    import pandas
    from sklearn.ensemble import HistGradientBoostingClassifier
    from threadpoolctl import threadpool_limits

    frame = pandas.DataFrame(COLUMNS).astype({"colour": "category"})
    with threadpool_limits(1):
        own = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=2).fit(frame, KIND)
    assert_answers(serve(server, "boosted", own), first_rows(COLUMNS), **own_answers(own, frame))


def test_a_text_classifier_takes_documents(server):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    texts = [
        f"the {animal} is {colour}"
        for animal, colour in zip(SPECIES, COLUMNS["colour"], strict=True)
    ]
    pipeline = make_pipeline(TfidfVectorizer(), MultinomialNB()).fit(texts, KIND)
    inputs = {"text": np.array(texts[:ROWS], object)[:, None]}
    assert_answers(serve(server, "texts", pipeline), inputs, **own_answers(pipeline, texts))


def test_the_config_chooses_the_layout_and_the_types(server):
    import pandas
    from sklearn.linear_model import Ridge

    frame = pandas.DataFrame(X.astype(np.float32), columns=["a", "b", "c"])
    ridge = Ridge().fit(frame, AMOUNT)
    model = serve(server, "layout", ridge, 'input { name: "rows" data_type: TYPE_FP32 }')
    assert_answers(model, {"rows": frame.to_numpy()}, 1e-5, prediction=ridge.predict(frame))
    model.apply("".join(f'input {{ name: "{name}" data_type: TYPE_FP32 }}\n' for name in "cab"))
    assert_answers(model, first_rows(dict(frame)), 1e-5, prediction=ridge.predict(frame))
    (finding,) = model.check('input [ { name: "a" }, { name: "b" } ]')
    assert "also needs the input 'c'" in finding.message


def test_a_file_that_cannot_be_served_says_why(server):
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import StandardScaler

    good = pickle.dumps(Ridge().fit(X, AMOUNT))
    causes = {
        good[:50]: "cannot read .*model.pkl .*save or copy the model again",
        good.replace(b"sklearn", b"unknown"): "No module named 'unknown'.*install the packages",
        pickle.dumps(Ridge()): "Ridge is not fitted",
        pickle.dumps(StandardScaler().fit(X)): "StandardScaler is not .* with predict",
    }
    for content, cause in causes.items():
        place(server, "bad", "model.pkl").write_bytes(content)
        with pytest.raises(wb.WorkbenchError, match=cause):
            server.load("bad")
