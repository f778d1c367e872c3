"""H2O's MOJO files, scored by its Java library with no H2O cluster."""

import importlib.metadata
from pathlib import Path
from typing import Any

from workbench._base.errors import LoadError
from workbench._models.backends.tabular.java import JVM_OPTIONS, JavaBackend, starting_java
from workbench._models.backends.tabular.table import (
    NUMBER,
    PREDICTION,
    PROBABILITIES,
    TEXT,
    Predictor,
    Table,
)
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import TensorSpec

# For each kind of model, the field of H2O's result that is its prediction, and the type.
_PREDICTIONS = {
    "Binomial": ("label", TEXT),
    "Multinomial": ("label", TEXT),
    "Ordinal": ("label", TEXT),
    "Regression": ("value", NUMBER),
    "Clustering": ("cluster", "INT64"),
}


class H2oBackend(JavaBackend):
    name = "h2o"
    filename = "mojo.zip"
    extra = ("h2o", "h2o", "jpype")

    @classmethod
    def open(cls, file: Path, config: ModelConfig, threads: int) -> Predictor:
        import jpype

        jar = importlib.metadata.distribution("h2o").locate_file("h2o/backend/bin/h2o.jar")
        with starting_java():
            jpype.startJVM(*JVM_OPTIONS, classpath=[str(jar)], convertStrings=True)
        return _Mojo(jpype.JClass("hex.genmodel.MojoModel").load(str(file)), file)


class _Mojo(Predictor):
    def __init__(self, model: Any, file: Path) -> None:
        import jpype

        kind = str(model.getModelCategory())
        if kind not in _PREDICTIONS or model.getOffsetName():
            raise LoadError(
                f"{file} is H2O's {kind} model{' with an offset' * bool(model.getOffsetName())}; "
                f"those served are {', '.join(_PREDICTIONS)}, with no offset column"
            )
        easy = "hex.genmodel.easy"
        settings = jpype.JClass(f"{easy}.EasyPredictModelWrapper$Config")().setModel(model)
        settings.setConvertUnknownCategoricalLevelsToNa(True)  # as a cluster's predict() does
        self._scorer = jpype.JClass(f"{easy}.EasyPredictModelWrapper")(settings)
        self._new_row = jpype.JClass(f"{easy}.RowData")
        self._field, datatype = _PREDICTIONS[kind]
        self.columns = {
            name: NUMBER if model.getDomainValues(name) is None else TEXT
            for name in model.features()
        }
        self.outputs = (TensorSpec(PREDICTION, datatype, (-1, 1)),)
        if self._field == "label":
            self.outputs += (TensorSpec(PROBABILITIES, NUMBER, (-1, int(model.nclasses()))),)

    def predict(self, table: Table) -> dict[str, Any]:
        results = [self._scorer.predict(self._row(values)) for values in self.rows(table)]
        answers = {PREDICTION: [getattr(result, self._field) for result in results]}
        if self._field == "label":
            answers[PROBABILITIES] = [list(result.classProbabilities) for result in results]
        return answers

    def _row(self, values: list[Any]) -> Any:
        row = self._new_row()
        for name, value in zip(self.columns, values, strict=True):
            if value is not None:
                row.put(name, value if isinstance(value, str) else float(value))
        return row
