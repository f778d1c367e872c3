"""Pads the requests of a batch to one length, calls a model once, and cuts the answers back.

`model.pad()` stores this file as a model.py, which needs only NumPy and also runs on Triton. The
parameter PADDING in config.pbtxt holds the arguments of `Padder`.
"""

import importlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Tensors = dict[str, Any]
_NEWEST = -1


class Padder:
    """`inputs` and `outputs` give the axes of each tensor that have the request's length.

    A batch is padded to its longest request, or to `length` if that is more. The padding is 0,
    which masks it out, unless `values` has another for that input. It goes on the right, unless
    `left` is set. `version` is that of `model` on which this was found to change no answer.
    """

    def __init__(
        self,
        model: str,
        version: int,
        length: int,
        inputs: Mapping[str, Sequence[int]],
        outputs: Mapping[str, Sequence[int]],
        values: Mapping[str, float],
        left: bool = False,
    ) -> None:
        self.model, self.version = model, version
        self.length, self.values, self.left = length, values, left
        self.inputs, self.outputs = inputs, outputs

    def length_of(self, request: Tensors) -> int | None:
        """None unless its tensors agree on one."""
        sizes = {request[name].shape[axis] for name in request for axis in self.inputs[name]}
        return sizes.pop() if len(sizes) == 1 else None

    def answer(
        self, requests: Sequence[Tensors], call: Callable[[Tensors], Tensors]
    ) -> list[Tensors]:
        """One call of the model for all the requests, each of which must have a length."""
        lengths = [self.length_of(request) or 0 for request in requests]
        longest = max(self.length, *lengths)
        ends = np.cumsum([len(next(iter(request.values()))) for request in requests]).tolist()
        rows = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        batch = {}
        for name, first in requests[0].items():
            shape = [longest if a in self.inputs[name] else n for a, n in enumerate(first.shape)]
            value = b"" if first.dtype == object else self.values.get(name, 0)
            batch[name] = np.full([ends[-1], *shape[1:]], value, first.dtype)
            for own, request, length in zip(rows, requests, lengths, strict=True):
                self._unpadded(batch[name][own], self.inputs[name], length)[...] = request[name]
        answers = call(batch)
        return [
            {
                name: self._unpadded(answers[name][own], axes, length).copy()
                for name, axes in self.outputs.items()
            }
            for own, length in zip(rows, lengths, strict=True)
        ]

    def _unpadded(self, array: Any, axes: Sequence[int], length: int) -> Any:
        kept = slice(-length, None) if self.left else slice(length)
        return array[tuple(kept if axis in axes else slice(None) for axis in range(array.ndim))]


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        # Not at the top, since `model.pad()` imports this file where that module may be missing.
        self.pb_utils = importlib.import_module("triton_python_backend_utils")
        parameters = json.loads(args["model_config"])["parameters"]
        self.padder = Padder(**json.loads(parameters["PADDING"]["string_value"]))
        self.version = self.padder.version

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        inputs = [{each.name(): each.as_numpy() for each in one.inputs()} for one in requests]
        together = [index for index, each in enumerate(inputs) if self.padder.length_of(each)]
        answers = {}
        try:
            if together and self.version != _NEWEST:
                batch = [inputs[index] for index in together]
                answers = dict(zip(together, self.padder.answer(batch, self.call), strict=True))
        except self.pb_utils.TritonModelException as error:
            # One bad request, such as a text that is too long, must not fail the others.
            self.pb_utils.Logger.log_warn(f"A batch failed, so its requests run alone: {error}")
        if len(answers) < len(inputs):
            self.choose_version()
        return [self.respond(each, answers.get(index)) for index, each in enumerate(inputs)]

    def choose_version(self) -> None:
        """Not for every batch, as each question to a busy server takes milliseconds."""
        model, checked = self.padder.model, self.padder.version
        is_served = self.pb_utils.is_model_ready(model, str(checked))
        if self.version == checked and not is_served:
            self.pb_utils.Logger.log_warn(
                f"Version {checked} of '{model}' is not served, and padding was checked on no "
                "other, so requests run alone. Call pad() again."
            )
        self.version = checked if is_served else _NEWEST

    def respond(self, inputs: Tensors, answer: Tensors | None) -> Any:
        try:
            return self.pb_utils.InferenceResponse(self.tensors(answer or self.call(inputs)))
        except self.pb_utils.TritonModelException as error:
            return self.pb_utils.InferenceResponse(error=self.pb_utils.TritonError(str(error)))

    def call(self, inputs: Tensors) -> Tensors:
        pb_utils = self.pb_utils
        response = pb_utils.InferenceRequest(
            model_name=self.padder.model,
            model_version=self.version,
            inputs=self.tensors(inputs),
            requested_output_names=list(self.padder.outputs),
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return {each.name(): each.as_numpy() for each in response.output_tensors()}

    def tensors(self, arrays: Tensors) -> list[Any]:
        return [self.pb_utils.Tensor(name, array) for name, array in arrays.items()]
