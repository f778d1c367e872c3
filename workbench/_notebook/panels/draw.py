"""The draw panel: a digit goes to the server in a real request, and its answer comes back."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from workbench import mnist
from workbench._base.display import Table
from workbench._base.errors import WorkbenchError
from workbench._notebook.panels.panel import NO_CURL, UPLOAD_LIMIT_BYTES, AnyModelPanel, State
from workbench._triton import client
from workbench._triton.tensors import Array

if TYPE_CHECKING:
    from workbench._api.base_model import BaseModel

_SAMPLE_COUNT = 100


class DrawPanel(AnyModelPanel["BaseModel"]):
    """Sends drawn or uploaded digits to a model that reads 28x28 images."""

    def __init__(
        self, model: "BaseModel", version: int | None = None, beside: int | None = None
    ) -> None:
        self._version, self._beside = version, beside
        self._tensor: Array | None = None
        self._answer_shown: State | None = None
        self._samples_shown = 0
        super().__init__(model)

    @property
    def tensor(self) -> Array | None:
        """The tensor that was last sent to the model, or None."""
        return self._tensor

    def _describe(self) -> State:
        status = self._status()
        ready = status["state"] == "READY"
        versions = self._model.versions
        choice = self._choice(versions)
        if self._answer_shown and self._answer_shown["choice"] != choice:
            self._answer_shown = self._answer_shown | {"stale": True}
        return {
            "model": status,
            "versions": versions,
            "choice": choice,
            "unserved": [n for n in (self._version, self._beside) if n not in (None, *versions)],
            "misfit": _why_not_digits(self._model._panel_metadata()) if ready else None,
            "upload_limit": UPLOAD_LIMIT_BYTES,
            "answer": self._answer_shown,
        }

    def _choice(self, served: list[int]) -> State:
        """The versions to ask now. One that was chosen gives way while it is not served."""
        version = self._version if self._version in served else None
        first = max(served, default=None) if version is None else version
        beside = self._beside if self._beside in served and self._beside != first else None
        return {"version": version, "first": first, "beside": beside}

    def _on_choose(self, version: int | None, beside: int | None) -> None:
        self._version, self._beside = version, beside

    def _on_strokes(self, ink: bytes, side: int) -> State:
        pixels = np.frombuffer(ink, np.uint8).reshape(side, side)
        return self._classify(lambda: mnist.normalize(pixels))

    def _on_upload(self, file: bytes) -> State:
        return self._classify(lambda: mnist.normalize(file))

    def _on_sample(self) -> State:
        # The samples count 0, 1, 2...; a stride that shares no factor with their number mixes them.
        index = (7 + 13 * self._samples_shown) % _SAMPLE_COUNT
        self._samples_shown += 1
        return self._classify(lambda: mnist.sample(_SAMPLE_COUNT)[index])

    def _on_again(self) -> State | None:
        tensor = self._tensor
        return None if tensor is None else self._classify(lambda: tensor)

    def _on_clear(self) -> None:
        self._tensor = self._answer_shown = None

    def _classify(self, make_digit: Callable[[], Array]) -> State:
        # If this fails, the last answer must not pass for this digit's.
        self._on_clear()
        digit = make_digit()
        model, endpoint = self._model, self._model._endpoint
        metadata = model.metadata()
        if misfit := _why_not_digits(metadata):
            raise WorkbenchError(misfit)
        spec = metadata["inputs"][0]
        tensor = digit.reshape([abs(size) for size in spec["shape"]])
        inputs = {spec["name"]: tensor}
        choice = self._choice(model.versions)
        version, beside = choice["version"], choice["beside"]
        asked = [version] if beside is None else [version, beside]
        readings = [
            {
                "probabilities": probabilities(result[_scores_name(metadata)]),
                "version": result.version,
                "latency_ms": result.latency_ms,
            }
            for result in (model.infer(inputs, version=each) for each in asked)
        ]
        request = (endpoint, model.name, inputs)
        self._tensor = tensor
        self._answer_shown = {
            "pixels": np.rint(255 * tensor.ravel()).astype(np.uint8),
            "tensor": f"{spec['name']} {list(tensor.shape)}",
            "choice": choice,
            "readings": readings,
            "curl": client.as_curl(*request, version=version) if endpoint.http_url else NO_CURL,
            "python": client.as_python(*request, version=version),
        }
        return self._answer_shown

    def _table(self) -> Table:
        title = f"Drawing for {self._model.name} needs a notebook with widgets."
        return Table([], [], title, ["model.infer(workbench.mnist.normalize(path)) reads a file."])


def probabilities(scores: Array) -> Array:
    """The softmax of logits. Scores that are probabilities already stay as they are."""
    values = scores.astype(np.float64).ravel()
    if not np.isfinite(values).all():
        raise WorkbenchError("The model answered with NaN or infinity. Did its training diverge?")
    if values.min() >= 0 and math.isclose(values.sum(), 1, abs_tol=0.01):
        return values
    powers = np.exp(values - values.max())
    return np.asarray(powers / powers.sum())


def _holds(spec: State, count: int) -> bool:
    return bool(abs(math.prod(spec["shape"])) == count)


def _scores_name(metadata: State) -> str:
    return next((spec["name"] for spec in metadata["outputs"] if _holds(spec, 10)), "")


def reads_digits(metadata: State) -> bool:
    return _why_not_digits(metadata) is None


def _why_not_digits(metadata: State) -> str | None:
    """Why this model cannot read a digit, if it cannot."""
    inputs = metadata["inputs"]
    takes_digit = len(inputs) == 1 and inputs[0]["datatype"] == "FP32" and _holds(inputs[0], 784)
    if takes_digit and _scores_name(metadata):
        return None
    takes, gives = (
        ", ".join(f"{spec['name']} {spec['datatype']} {spec['shape']}" for spec in specs)
        for specs in (inputs, metadata["outputs"])
    )
    return (
        "Drawing needs a model with one FP32 input of 28x28 values and an output of 10 scores. "
        f"This one takes {takes} and gives {gives}."
    )
