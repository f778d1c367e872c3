import numpy as np
import pytest

import workbench as wb
from tests.models.tabular.tables import AMOUNT, COLUMNS, KIND, SPECIES, X, assert_answers

pytestmark = pytest.mark.extra("sklearn", "sklearn", "pandas")

COMPARED = "answers as the live model does"


def test_a_pipeline_takes_the_data_frame_that_it_was_fitted_on(server):
    import pandas
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = pandas.DataFrame(COLUMNS)
    frame.loc[1, "colour"] = frame.loc[2, "size"] = np.nan
    text = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    columns = make_column_transformer((text, ["colour"]), remainder=SimpleImputer())
    own = make_pipeline(columns, LogisticRegression()).fit(frame, SPECIES)
    model = server.add("pipeline", own)
    assert COMPARED in model.notices[0]
    assert "The columns of 'probabilities' are the classes cat, dog, élan." in model.notices
    served = model.infer(frame.iloc[:8, ::-1])["probabilities"]
    np.testing.assert_allclose(served, own.predict_proba(frame[:8]))


def test_a_model_that_cannot_be_saved_is_refused(server):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    with pytest.raises(wb.WorkbenchError, match="not fitted"):
        server.add("refused", Ridge())
    pipeline = make_pipeline(FunctionTransformer(), Ridge()).fit(X, AMOUNT)
    pipeline.rows = (row for row in X)  # even dill, which TensorFlow imports, refuses this
    with pytest.raises(wb.WorkbenchError, match="cannot be pickled"):
        server.add("refused", pipeline)
    assert not (server.repository / "refused").exists()


@pytest.mark.extra("xgboost")
def test_xgboost_estimators_boosters_and_files(server, tmp_path):
    import xgboost

    own = xgboost.XGBClassifier(n_estimators=5, n_jobs=1)
    with pytest.raises(wb.WorkbenchError, match="not fitted"):
        server.add("trees", own)
    for name, target in {"two": AMOUNT > 0, "three": KIND}.items():
        own.fit(X, target).save_model(tmp_path / "trees.json")
        for source in (own, own.get_booster(), tmp_path / "trees.json"):
            model = server.add(name, source)
            assert (COMPARED in model.notices[0]) == (source != tmp_path / "trees.json")
            expected = {"prediction": own.predict(X), "probabilities": own.predict_proba(X)}
            assert_answers(model, X, 1e-6, **expected)


@pytest.mark.extra("xgboost")
def test_xgboost_classifiers_with_unusual_objectives(server):
    import xgboost

    def fitted(objective, target=AMOUNT > 0, **options):
        own = xgboost.XGBClassifier(n_estimators=5, n_jobs=1, objective=objective, **options)
        return own.fit(X, target)

    own = fitted("multi:softprob", num_class=2)
    chances = own.predict_proba(X)
    model = server.add("softprob", own)
    assert_answers(model, X, 1e-6, prediction=chances.argmax(axis=1), probabilities=chances)
    scorers = [fitted("binary:logitraw"), fitted("binary:logitraw", X > 0), fitted("reg:logistic")]
    for number, own in enumerate(scorers):
        model = server.add(f"score{number}", own)
        assert COMPARED in model.notices[0]
        assert "'prediction' is its score" in " ".join(model.notices)
        scores = own.get_booster().inplace_predict(X)
        assert_answers(model, X, 1e-6, prediction=scores)
        assert ((scores > 0.5) == own.predict(X)).all()


@pytest.mark.extra("sklearn", "sklearn", "pandas")
def test_the_order_of_a_matrixs_columns_is_told(server):
    import pandas
    from sklearn.linear_model import Ridge

    model = server.add("named", Ridge().fit(pandas.DataFrame(X, columns=[*"cab"]), AMOUNT))
    assert model.notices[-1].endswith("by position: send c, a, b.")


def test_a_data_frame_of_numbers_is_matched_by_name(server):
    import pandas
    from sklearn.linear_model import Ridge

    frame = pandas.DataFrame(X).add_prefix("column ")
    own = Ridge().fit(frame, AMOUNT)
    model = server.add("ridge", own)
    shuffled = frame.iloc[:4, ::-1].assign(unused=1)
    served = model.infer(shuffled)["prediction"].ravel()
    np.testing.assert_allclose(served, own.predict(frame[:4]), rtol=1e-4)
    with pytest.raises(wb.WorkbenchError, match="lacks the columns \\['column 0'\\]"):
        model.infer(frame.iloc[:4, 1:])


def test_only_a_pipeline_with_code_of_its_own_can_lose_its_batching(server):
    import pandas
    from sklearn.dummy import DummyRegressor
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, scale

    frame = pandas.DataFrame(X, columns=["a", "b", "c"])
    for name, step, size in (("sine", np.sin, 32), ("scaled", scale, 0)):
        own = make_pipeline(FunctionTransformer(step), LinearRegression()).fit(frame, AMOUNT)
        assert server.add(name, own).config["max_batch_size"] == size
    assert server["sine"].config["parameters"]["COLUMNS"]["string_value"] == '["a", "b", "c"]'
    constant = server.add("constant", DummyRegressor().fit(X, AMOUNT)).config
    assert (constant["max_batch_size"], constant["parameters"]) == (32, {})


@pytest.mark.extra("xgboost")
def test_the_value_that_xgboost_takes_for_missing_is_kept(server):
    import xgboost

    rows = np.float64([[-999], [0], [1]] * 20)
    own = xgboost.XGBRegressor(n_estimators=5, missing=-999).fit(rows, [9, 0, 9] * 20)
    served = server.add("gaps", own).infer(rows[:3])["prediction"]
    np.testing.assert_allclose(served.ravel(), own.predict(rows[:3]), rtol=1e-5)
