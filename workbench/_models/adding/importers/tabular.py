"""Fitted scikit-learn and XGBoost models."""

import copy
import pickle
from typing import Any

import numpy as np

from workbench._base.errors import LoadError
from workbench._models.adding.importers.base import ModelImporter
from workbench._models.backends.base import ModelSource
from workbench._models.backends.tabular.sklearn import Estimator
from workbench._models.backends.tabular.table import (
    PREDICTION,
    PROBABILITIES,
    TEXT,
    as_output,
    first_line,
    table_of,
)
from workbench._models.backends.tabular.xgboost import MISSING, objective_of
from workbench._triton.config import ModelConfig, signature_of
from workbench._triton.tensors import DTYPES, Tensors, as_bytes_tensor

_ROWS = 32


class SklearnImporter(ModelImporter):
    def __init__(self, estimator: Any) -> None:
        super().__init__("model.joblib")
        self._estimator, self._live = estimator, Estimator(estimator)
        self.notes += _class_order(estimator)
        if hasattr(estimator, "feature_names_in_") and TEXT not in self._live.columns.values():
            self.notes.append(_column_order(list(self._live.columns)))

    def write(self, source: ModelSource) -> None:
        import joblib

        try:
            joblib.dump(self._estimator, source.file)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise LoadError(
                f"the model cannot be pickled ({first_line(error)}); in place of a lambda or a "
                "nested function, use one that is defined in a module"
            ) from error
        if b"__main__" in source.file.read_bytes():
            self.notes.append(
                "It refers to code in this notebook or script, so it loads only where that has "
                "run; move the code to a module to serve it anywhere."
            )

    def test_inputs(self, config: ModelConfig) -> list[Tensors]:
        inputs = _random_table(config, self._live.known)
        try:
            self.run_live(config, inputs)
        except Exception:  # the model's own code runs here, and need not take random rows
            return []
        return [inputs]

    def run_live(self, config: ModelConfig, inputs: Tensors) -> Tensors:
        answers = self._live.predict(table_of(inputs, self._live.columns))
        return {spec.name: as_output(answers[spec.name], spec) for spec in self._live.outputs}


class XgboostImporter(ModelImporter):
    """A Booster, or one of XGBoost's scikit-learn estimators."""

    def __init__(self, model: Any) -> None:
        super().__init__("xgboost.json")
        self._model = model
        try:
            self._booster = model.get_booster() if hasattr(model, "get_booster") else model
            count = self._booster.num_features()
        except ValueError:
            raise LoadError(f"the {type(model).__name__} is not fitted; train it first") from None
        self._columns = self._booster.feature_names or [f"x{n}" for n in range(count)]
        self._objective = objective_of(self._booster)
        self._classifies = self._objective.startswith(("binary:logistic", "multi:"))
        if hasattr(model, "predict_proba") and not self._classifies:
            self.notes.append(
                f"{self._objective} is served with no '{PROBABILITIES}', and '{PREDICTION}' is "
                "its score; the classifier's own predict() tells whether that is above 0.5."
            )
        if names := self._booster.feature_names:
            self.notes.append(_column_order(names))

    def write(self, source: ModelSource) -> None:
        model = self._model
        if not np.isnan(missing := getattr(model, "missing", np.nan)):
            model = copy.deepcopy(model)
            model.get_booster().set_attr(**{MISSING: str(float(missing))})
        model.save_model(source.file)

    def test_inputs(self, config: ModelConfig) -> list[Tensors]:
        kinds = zip(self._columns, self._booster.feature_types or (), strict=False)
        return [_random_table(config, {name: [0] for name, kind in kinds if kind == "c"})]

    def run_live(self, config: ModelConfig, inputs: Tensors) -> Tensors:
        import xgboost

        table = table_of(inputs, self._columns)
        matrix = np.column_stack(list(table.values())) if isinstance(table, dict) else table
        model = self._model
        if model is self._booster:
            scores = model.predict(xgboost.DMatrix(matrix), validate_features=False)
            if self._objective == "binary:logistic" and scores.ndim == 1:
                scores = np.column_stack([1 - scores, scores])
            is_chance = self._objective in ("binary:logistic", "multi:softprob")
            return {PROBABILITIES if is_chance else PREDICTION: scores}
        if not (self._classifies and hasattr(model, "predict_proba")):
            return {PREDICTION: xgboost.XGBModel.predict(model, matrix)}  # not a classifier's label
        chances = model.predict_proba(matrix)
        # For two classes under multi:softprob, predict() gives a column for each.
        labels = chances.argmax(axis=1) if "multi:" in self._objective else model.predict(matrix)
        return {PREDICTION: labels, PROBABILITIES: chances}


def _class_order(estimator: Any) -> list[str]:
    classes = getattr(estimator, "classes_", None)
    if not (isinstance(classes, np.ndarray) and hasattr(estimator, "predict_proba")):
        return []
    return [f"The columns of '{PROBABILITIES}' are the classes {_first_few(classes)}."]


def _column_order(names: list[str]) -> str:
    return f"A matrix is read by position: send {_first_few(names)}."


def _first_few(values: Any) -> str:
    return ", ".join(map(str, values[:10])) + ", ..." * (len(values) > 10)


def _random_table(config: ModelConfig, known: dict[str, list[Any]]) -> Tensors:
    """Positive numbers of many sizes, and for a column of categories, those that it has."""
    random, inputs = np.random.default_rng(0), {}
    for spec in signature_of(config).inputs:
        shape = (_ROWS, (spec.shape or (1,))[-1])
        values = (
            random.choice(known[spec.name], shape)
            if spec.name in known
            else random.lognormal(0, 2, shape)
        )
        is_text = spec.datatype == "BYTES"
        inputs[spec.name] = (
            as_bytes_tensor(values) if is_text else values.astype(DTYPES[spec.datatype])
        )
    return inputs
