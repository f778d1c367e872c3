"""XGBoost's JSON and UBJSON models, also under the config of Triton's FIL backend."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from workbench._base.errors import LoadError, RequestError
from workbench._base.files import decode_text
from workbench._models.backends.parameters import flag_parameter, text_parameter
from workbench._models.backends.tabular.table import (
    COLUMNS,
    NUMBER,
    PREDICTION,
    PROBABILITIES,
    LocalTabularBackend,
    Predictor,
    Table,
    output_like,
)
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Array, TensorSpec

_UBJSON = b"{L"  # an object whose first key has a 64-bit length, as XGBoost writes it
MISSING = "missing"  # an attribute that `add` stores, since XGBoost's files lose that setting
_FIL_OUTPUT = "output__0"


class XgboostBackend(LocalTabularBackend):
    name = "xgboost"
    filename = "xgboost.json"
    other_files = {"xgboost.ubj": ""}  # noqa: RUF012 - the base declares it
    extra = ("xgboost",)

    @classmethod
    def open(cls, file: Path, config: ModelConfig, threads: int) -> Predictor:
        return Booster(file, threads)


class FilBackend(XgboostBackend):
    name = "fil"
    parameters = frozenset(
        {COLUMNS, "model_type", "is_classifier", "output_class", "predict_proba", "threshold"}
    )

    @classmethod
    def open(cls, file: Path, config: ModelConfig, threads: int) -> Predictor:
        return _Fil(file, threads, config)


class Booster(Predictor):
    def __init__(self, file: Path, threads: int) -> None:
        import xgboost

        content = file.read_bytes()
        if not content.startswith(_UBJSON):
            content = decode_text(content, "replace").lstrip().encode()
        if not content.startswith(b"{"):
            raise LoadError(
                f"{file} is not XGBoost's JSON or UBJSON. If it is in the old binary format or a "
                'pickle, load it in the XGBoost that wrote it and call save_model("xgboost.json")'
            )
        self._threads = threads
        self._booster = booster = xgboost.Booster({"nthread": threads}, (), bytearray(content))
        self._missing = float(booster.attr(MISSING) or "nan")
        # As the object that saved it predicts: only scikit-learn's stop at their best round.
        wrapper = json.loads(booster.attr("scikit_learn") or "{}")
        best = booster.attr("best_iteration") if wrapper else None
        self._rounds = (0, int(best) + 1 if best else 0)
        is_regressor = wrapper.get("_estimator_type") == "regressor"
        self._objective = "" if is_regressor else objective_of(booster)
        names = booster.feature_names or [f"x{n}" for n in range(booster.num_features())]
        self.columns = dict.fromkeys(names, NUMBER)
        answers = self.predict(np.zeros((1, len(names))))
        self.outputs = tuple(output_like(*each) for each in answers.items())

    def predict(self, table: Table) -> dict[str, Any]:
        if self._objective.startswith("multi:"):
            margins = self._scores(table, margins=True)
            odds = np.exp(margins - margins.max(axis=1, keepdims=True))
            probabilities = odds / odds.sum(axis=1, keepdims=True)
            return {PREDICTION: probabilities.argmax(axis=1), PROBABILITIES: probabilities}
        scores = self._scores(table)
        if self._objective == "binary:logistic":
            one_label = scores.shape[1] == 1
            probabilities = np.hstack([1 - scores, scores]) if one_label else scores
            return {PREDICTION: (scores > 0.5).astype(np.int64), PROBABILITIES: probabilities}
        return {PREDICTION: scores}

    def _scores(self, table: Table, margins: bool = False) -> Array:
        import xgboost

        matrix = np.column_stack(list(table.values())) if isinstance(table, dict) else table
        try:
            scores: Array = self._booster.predict(
                xgboost.DMatrix(matrix, missing=self._missing, nthread=self._threads),
                output_margin=margins,
                validate_features=False,  # the columns are in the model's order
                iteration_range=self._rounds,
            )
        except xgboost.core.XGBoostError as error:
            raise RequestError(f"XGBoost refused the input: {_cause(error)}") from error
        return scores.reshape(len(matrix), -1)


class _Fil(Booster):
    """One FP32 output: the probabilities, the class, or the model's own score."""

    def __init__(self, file: Path, threads: int, config: ModelConfig) -> None:
        if not (kind := text_parameter(config, "model_type") or "xgboost").startswith("xgboost"):
            raise LoadError(f"of FIL's models only XGBoost's are served, not model_type '{kind}'")
        self._gives_probabilities = flag_parameter(config, "predict_proba")
        self._gives_class = any(
            flag_parameter(config, key) for key in ("is_classifier", "output_class")
        )
        self._threshold = _threshold(config)
        self._one_column = any(list(output.dims) == [1] for output in config.output)
        super().__init__(file, threads)
        self.outputs = (TensorSpec(_FIL_OUTPUT, "FP32", self.outputs[0].shape),)

    def predict(self, table: Table) -> dict[str, Any]:
        if not (self._gives_probabilities or self._gives_class):
            return {_FIL_OUTPUT: self._scores(table)}
        answers = super().predict(table)
        scores = answers.get(PROBABILITIES, answers[PREDICTION])
        if self._gives_probabilities:
            return {
                _FIL_OUTPUT: scores[:, 1:] if self._one_column and scores.shape[1] == 2 else scores
            }
        is_binary = scores.shape[1] <= 2
        return {_FIL_OUTPUT: scores[:, -1] > self._threshold if is_binary else answers[PREDICTION]}


def objective_of(booster: Any) -> str:
    return str(json.loads(booster.save_config())["learner"]["objective"]["name"])


def _threshold(config: ModelConfig) -> float:
    text = text_parameter(config, "threshold") or "0.5"
    try:
        return float(text)
    except ValueError:
        raise LoadError(f"parameter 'threshold' must be a number, not '{text}'") from None


def _cause(error: Exception) -> str:
    """The first line, without its time and its place in XGBoost's source."""
    return re.sub(r"^\[[\d:]+\] \S+ ", "", str(error).partition("\n")[0])[:300]
