"""PMML models, scored by PMML4S through pypmml."""

import codecs
import json
import math
from pathlib import Path
from typing import Any

from workbench._base.errors import LoadError, RequestError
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

_DATATYPES = {
    "integer": "INT64",
    "float": NUMBER,
    "double": NUMBER,
    "real": NUMBER,
    "boolean": "BOOL",
}


class PmmlBackend(JavaBackend):
    name = "pmml"
    filename = "model.pmml"
    extra = ("pmml", "pypmml", "jpype")

    @classmethod
    def open(cls, file: Path, config: ModelConfig, threads: int) -> Predictor:
        import pypmml

        with starting_java():  # JPype, because the other gateway listens on a port
            pypmml.PMMLContext.getOrCreate(gateway="jpype", java_opts=JVM_OPTIONS)
        model = pypmml.Model.fromBytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
        return _Pmml(model.setSupplementOutput(True), file)


class _Pmml(Predictor):
    def __init__(self, model: Any, file: Path) -> None:
        self._model = model
        kinds = {field.name: field.dataType for field in model.inputFields}
        self.columns = {name: NUMBER if kinds[name] in _DATATYPES else TEXT for name in kinds}
        self._flags = [index for index, kind in enumerate(kinds.values()) if kind == "boolean"]
        fields = model.outputFields
        predicted = [field for field in fields if field.feature == "predictedValue"]
        if not predicted:
            raise LoadError(f"the {model.modelElement} in {file} predicts no value to serve")
        self._prediction = predicted[0].name
        self.outputs = (
            TensorSpec(PREDICTION, _DATATYPES.get(predicted[0].dataType, TEXT), (-1, 1)),
        )
        by_class = {str(each.value): each.name for each in fields if each.feature == "probability"}
        classes = [str(each) for each in model.classes] if by_class else []
        self._probabilities = [by_class[each] for each in classes if each in by_class]
        if self._probabilities:
            self.outputs += (TensorSpec(PROBABILITIES, NUMBER, (-1, len(self._probabilities))),)

    def predict(self, table: Table) -> dict[str, Any]:
        rows = self.rows(table)
        for row in rows:
            if math.inf in row or -math.inf in row:
                raise RequestError("a PMML model cannot take an infinite value")
            for index in self._flags:
                row[index] = None if row[index] is None else bool(row[index])
        # As text, a whole batch crosses to Java in one call.
        request = json.dumps({"columns": list(self.columns), "data": rows})
        reply = json.loads(self._model.predict(request))
        results = [dict(zip(reply["columns"], row, strict=True)) for row in reply["data"]]
        for row, result in zip(rows, results, strict=True):
            if result[self._prediction] is None:
                values = dict(zip(self.columns, row, strict=True))
                raise RequestError(
                    f"the PMML model gives no prediction for {values!r:.300}; "
                    "a value is missing, or is not one that its DataDictionary allows"
                )
        return {
            PREDICTION: [result[self._prediction] for result in results],
            PROBABILITIES: [[result[name] for name in self._probabilities] for result in results],
        }
