"""scikit-learn estimators and pipelines, from a pickle. Opening one runs its code."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.errors import LoadError, RequestError
from workbench._models.backends.tabular.table import (
    NUMBER,
    PREDICTION,
    PROBABILITIES,
    TEXT,
    LocalTabularBackend,
    Predictor,
    Table,
    first_line,
    output_like,
)
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Array

_DOCUMENTS = "text"  # the one column of a model that starts with a vectorizer


class SklearnBackend(LocalTabularBackend):
    name = "sklearn"
    filename = "model.joblib"
    other_files = {"model.pkl": ""}  # noqa: RUF012 - the base declares it
    extra = ("sklearn", "sklearn", "pandas")

    @classmethod
    def open(cls, file: Path, config: ModelConfig, threads: int) -> Predictor:
        import joblib

        try:
            estimator = joblib.load(file)
        except (ImportError, AttributeError) as error:
            raise LoadError(
                f"{file} needs code that cannot be imported here ({first_line(error)}); install "
                "the packages that it was saved with, at the same versions"
            ) from error
        return Estimator(estimator)


class Estimator(Predictor):
    guesses_types = True

    def __init__(self, estimator: Any) -> None:
        _check(estimator)
        self._estimator = estimator
        self.runs_own_code = _has_own_code(estimator)
        self._named = hasattr(estimator, "feature_names_in_")
        # K-means takes only the type that it was fitted on.
        last = getattr(estimator, "best_estimator_", estimator)
        last = last[-1] if hasattr(last, "steps") else last
        self._is_single = getattr(last, "cluster_centers_", np.zeros(0)).dtype == np.float32
        self._reads_documents = not hasattr(estimator, "n_features_in_")
        count = getattr(estimator, "n_features_in_", 0)
        names = getattr(estimator, "feature_names_in_", [f"x{n}" for n in range(count)])
        names = list(map(str, names)) or [_DOCUMENTS]
        # The values that a column is known to take. Any other column is taken to be a number.
        self.known = dict(_known_values(estimator, names))
        row = {name: self.known.get(name, [1.0])[0] for name in names}
        self.columns = {name: TEXT if isinstance(row[name], str) else NUMBER for name in names}
        self.outputs = tuple(output_like(*each) for each in self._some_answers(row).items())

    def predict(self, table: Table) -> dict[str, Any]:
        data = self._as_fitted(table)
        try:
            if self._is_single and TEXT not in self.columns.values():
                data = data.astype(np.float32)
            answers = {PREDICTION: self._estimator.predict(data)}
            if hasattr(self._estimator, "predict_proba"):
                found = self._estimator.predict_proba(data)
                # A model with several targets gives a matrix for each.
                answers[PROBABILITIES] = np.hstack(found) if isinstance(found, list) else found
        except ValueError as error:
            raise RequestError(f"scikit-learn refused the input: {first_line(error)}") from error
        return answers

    def _as_fitted(self, table: Table) -> Any:
        """In the form that the estimator was fitted on."""
        if isinstance(table, dict):
            table = {name: self._with_gaps(name, column) for name, column in table.items()}
        if self._named:
            import pandas

            return pandas.DataFrame(table, columns=list(self.columns))
        if not isinstance(table, dict):
            return np.array(table)  # a request's array is read-only
        columns = list(table.values())
        return columns[0] if self._reads_documents else np.column_stack(columns)

    def _with_gaps(self, name: str, column: Array) -> Array:
        """Empty text is a missing value, unless the model knows it as a value of its own."""
        if column.dtype != object or "" in self.known.get(name, [""]):
            return column
        return np.where(column == "", np.array(np.nan, object), column)

    def _some_answers(self, row: dict[str, Any]) -> dict[str, Any]:
        """Only running a model tells how many targets it has. Most have one."""
        kinds = {TEXT: object, NUMBER: float}
        try:
            return self.predict({n: np.array([row[n]], kinds[t]) for n, t in self.columns.items()})
        except Exception:  # the row was only a guess at what the model's own code takes
            classes = getattr(self._estimator, "classes_", np.zeros(1))
            answers = {PREDICTION: classes[:1]}
            if hasattr(self._estimator, "predict_proba"):
                answers[PROBABILITIES] = np.zeros((1, len(classes)))
            return answers


def _check(estimator: Any) -> None:
    from sklearn.base import BaseEstimator
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    kind = type(estimator).__name__
    if not (isinstance(estimator, BaseEstimator) and hasattr(estimator, "predict")):
        raise LoadError(
            f"a {kind} is not a scikit-learn estimator with predict(); serve the whole fitted "
            "pipeline, or call this from a function or a Python model"
        )
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise LoadError(f"the {kind} is not fitted; call its fit() first") from None


def _has_own_code(estimator: Any) -> bool:
    """scikit-learn's own estimators promise to score each row by itself."""
    steps = (estimator, *estimator.get_params(deep=True).values())
    return any(
        getattr(step, "func", None) is not None  # a FunctionTransformer
        or type(step).__module__.partition(".")[0] not in ("sklearn", "xgboost")
        for step in steps
        if hasattr(step, "fit")
    )


def _known_values(step: Any, names: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """The categories and the words that the encoders of these columns have seen."""
    names = list(map(str, getattr(step, "feature_names_in_", names)))
    if hasattr(step, "best_estimator_"):
        yield from _known_values(step.best_estimator_, names)
    elif inner := getattr(step, "_preprocessor", None):  # HistGradientBoosting's own encoder
        yield from _known_values(inner, names)
    elif parts := _parts(step):
        for part in parts:
            yield from _known_values(part, names)
    elif hasattr(step, "transformers_"):
        for _, part, chosen in step.transformers_:
            yield from _known_values(part, _chosen(names, chosen))
    elif hasattr(step, "build_analyzer"):
        yield names[0], ["", *islice(getattr(step, "vocabulary_", ()), 100)]
    elif len(getattr(step, "categories_", ())) == len(names) > 0:
        for name, values in zip(names, step.categories_, strict=True):
            yield (
                name,
                [each for each in values.tolist() if each is not None and each == each] or [1.0],
            )


def _parts(step: Any) -> list[Any]:
    """The fitted steps of a pipeline, a union or a committee."""
    if hasattr(step, "calibrated_classifiers_"):
        return [each.estimator for each in step.calibrated_classifiers_]
    if hasattr(step, "regressor_"):
        return [step.regressor_]
    named = getattr(step, "steps", None) or getattr(step, "transformer_list", ())
    return [*dict(named or getattr(step, "named_estimators_", ())).values()]


def _chosen(names: list[str], chosen: Any) -> list[str]:
    """A ColumnTransformer picks by name, position, mask or slice."""
    import pandas

    everything = pandas.Series(names, names)
    first = chosen.start or chosen.stop if isinstance(chosen, slice) else np.ravel(chosen)[:1]
    by_name = np.asarray(first).dtype.kind in "OU" and first is not None
    return list(np.ravel((everything.loc if by_name else everything.iloc)[chosen]))
