"""How a table travels as tensors: as one matrix of numbers, or as one input for each column."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from workbench._base.errors import LoadError, RequestError, WorkbenchError
from workbench._models.backends.arrays import ArrayInstance, ErrorIsolatingInstance, as_text
from workbench._models.backends.base import Autofill, Backend, Instance, ModelSource, Placement
from workbench._triton.config import ModelConfig, signature_of
from workbench._triton.tensors import (
    DTYPES,
    Array,
    Signature,
    Tensors,
    TensorSpec,
    as_bytes_tensor,
    datatype_of,
)

FEATURES, PREDICTION, PROBABILITIES = "features", "prediction", "probabilities"
COLUMNS = "COLUMNS"  # a parameter of the served config
NUMBER, TEXT = "FP64", "BYTES"

Table: TypeAlias = Array | dict[str, Array]  # a matrix, or flat columns whose text is `str`


class Predictor(ABC):
    """A model file, opened."""

    columns: dict[str, str]  # NUMBER or TEXT for each name, in the model's order
    outputs: tuple[TensorSpec, ...]
    # The file does not record its columns' types, so a config may correct them.
    guesses_types = False
    runs_own_code = False  # some of the user's, which need not score each row by itself

    @abstractmethod
    def predict(self, table: Table) -> Mapping[str, Any]:
        """A value or a row of values for each row, by output. Bad values raise RequestError."""

    def rows(self, table: Table) -> list[list[Any]]:
        """As Python's values, with None for NaN and for empty text."""
        columns = table.values() if isinstance(table, dict) else table.T
        return [
            [None if value != value or value == "" else value for value in row]
            for row in zip(*(column.tolist() for column in columns), strict=True)
        ]


@dataclass(frozen=True)
class _WithOwnCode(Signature):
    """The signature of a predictor that `runs_own_code`."""


class TabularBackend(Backend):
    """A `LocalTabularBackend` calls the `_in_child` methods in the server, and Java in a child."""

    parameters = frozenset({COLUMNS})

    @classmethod
    @abstractmethod
    def open(cls, file: Path, config: ModelConfig, threads: int) -> Predictor: ...

    def complete(self, source: ModelSource, autofill: Autofill) -> ModelConfig:
        config = super().complete(source, autofill)
        # For clients in other processes, which match a data frame's columns by these names.
        config.parameters.pop(COLUMNS, None)
        columns = self.columns(source)
        if columns != tuple(f"x{index}" for index in range(len(columns))):
            config.parameters[COLUMNS].string_value = json.dumps(columns)
        return config

    def signature_key(self, source: ModelSource) -> Hashable:
        return tuple((each.name, each.data_type) for each in source.config.input)

    def columns(self, source: ModelSource) -> tuple[str, ...]:
        return self._cached_signature(source).columns

    def scores_rows_alone(self, source: ModelSource) -> bool:
        return not isinstance(self._cached_signature(source), _WithOwnCode)

    @classmethod
    def describe_in_child(cls, source: ModelSource) -> Signature:
        predictor = cls._opened(source, threads=1)
        columns = tuple(predictor.columns)
        kind = _WithOwnCode if predictor.runs_own_code else Signature
        return kind(_inputs(predictor, source.config), predictor.outputs, columns=columns)

    @classmethod
    def load_in_child(cls, source: ModelSource, placement: Placement) -> ArrayInstance:
        return _TableInstance(source.config, cls._opened(source, placement.threads))

    @classmethod
    def _opened(cls, source: ModelSource, threads: int) -> Predictor:
        if not source.file.is_file():
            raise LoadError(
                f"{source.file} is missing; name the model file {' or '.join(cls.files())}, or "
                "set default_model_filename"
            )
        try:
            return cls.open(source.file, source.config, threads)
        except WorkbenchError:
            raise
        except Exception as error:  # a damaged file makes the frameworks raise every kind
            raise LoadError(
                f"the {cls.name} backend cannot read {source.file} ({first_line(error)}); "
                "save or copy the model again"
            ) from error


class LocalTabularBackend(TabularBackend):
    def describe(self, source: ModelSource) -> Signature:
        return self.describe_in_child(source)

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        return ErrorIsolatingInstance(self.load_in_child(source, placement))


class _TableInstance(ArrayInstance):
    def __init__(self, config: ModelConfig, predictor: Predictor) -> None:
        super().__init__(config)
        self._predictor = predictor

    def execute(self, inputs: Tensors) -> Tensors:
        answers = self._predictor.predict(table_of(inputs, self._predictor.columns))
        return {spec.name: as_output(answers[spec.name], spec) for spec in self._predictor.outputs}


def table_of(inputs: Tensors, columns: Collection[str]) -> Table:
    first = next(iter(inputs.values()))
    if not all(name in inputs for name in columns):
        return first
    if any(len(array) != len(first) for array in inputs.values()):
        raise RequestError("every input must have the same number of rows")
    return {name: _column(name, inputs[name]) for name in columns}


def output_like(name: str, values: Any) -> TensorSpec:
    """The output that can hold answers such as these."""
    array = np.asarray(values)
    datatype = "INT64" if array.dtype.kind in "iu" else datatype_of(array.dtype)
    return TensorSpec(name, datatype, (-1, array[:1].size))


def as_output(values: Any, spec: TensorSpec) -> Array:
    array = np.asarray(values, DTYPES[spec.datatype]).reshape(len(values), -1)
    return as_bytes_tensor(array) if spec.datatype == TEXT else array


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300]


def _inputs(predictor: Predictor, config: ModelConfig) -> tuple[TensorSpec, ...]:
    """The config chooses the layout, the matrix's name and the type of any number."""
    written = {spec.name: spec.datatype for spec in signature_of(config).inputs}
    names_a_column = bool((written.keys() - {FEATURES}) & predictor.columns.keys())
    by_column = names_a_column or TEXT in predictor.columns.values()

    def datatype(name: str, own: str) -> str:
        wanted = written.get(name, "")
        fits = (wanted == TEXT) == (own == TEXT) or (predictor.guesses_types and by_column)
        return wanted if fits and wanted in DTYPES else own

    if by_column:
        columns = predictor.columns.items()
        return tuple(TensorSpec(name, datatype(name, own), (-1, 1)) for name, own in columns)
    name = next(iter(written)) if len(written) == 1 else FEATURES
    return (TensorSpec(name, datatype(name, NUMBER), (-1, len(predictor.columns))),)


def _column(name: str, array: Array) -> Array:
    return (as_text(name, array) if array.dtype == object else array).ravel()
