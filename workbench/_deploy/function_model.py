"""Serves the function in function.py, as `server.add` did. An export stores this as model.py."""

import importlib
import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

pb_utils = importlib.import_module("triton_python_backend_utils")
Tensors = dict[str, Any]


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.function = importlib.import_module(".function", __package__)
        self.batched = config["max_batch_size"] > 0
        self.streams = pb_utils.using_decoupled_model_transaction_policy(config)
        self.outputs = [each["name"] for each in config["output"]]

    def execute(self, requests: Sequence[Any]) -> list[Any] | None:
        if self.streams:
            for request in requests:
                self.stream(request)
            return None
        if self.batched:
            return self.answer(requests)
        return [response for request in requests for response in self.answer([request])]

    def answer(self, requests: Sequence[Any]) -> list[Any]:
        """One call of the function for all the requests."""
        given = list(map(inputs_of, requests))
        if len(given) == 1:
            return [response_of(self.named(self.call(given[0])))]
        stacked = {name: np.concatenate([each[name] for each in given]) for name in given[0]}
        outputs = self.named(self.call(stacked))
        ends = np.cumsum([len(next(iter(each.values()))) for each in given]).tolist()
        for name, array in outputs.items():
            if len(array) != ends[-1]:
                raise ValueError(f"'{name}' has {len(array)} rows for a batch of {ends[-1]}")
        return [
            response_of({name: array[start:end] for name, array in outputs.items()})
            for start, end in zip([0, *ends], ends, strict=False)
        ]

    def stream(self, request: Any) -> None:
        sender, last = request.get_response_sender(), None
        try:
            with closing(self.call(inputs_of(request))) as results:
                for result in results:
                    if sender.is_cancelled():
                        break
                    sender.send(response_of(self.named(result)))
        except Exception as error:
            failure = pb_utils.TritonError(f"{type(error).__name__}: {error}")
            last = pb_utils.InferenceResponse(output_tensors=[], error=failure)
        sender.send(last, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def call(self, inputs: Tensors) -> Any:
        if names := self.function.BY_POSITION:
            return self.function.FUNCTION(*[inputs[name] for name in names])
        return self.function.FUNCTION(**inputs)

    def named(self, result: Any) -> Tensors:
        result = result if isinstance(result, Mapping) else {"output": result}
        return {name: as_tensor(result[name]) for name in self.outputs if name in result}


def inputs_of(request: Any) -> Tensors:
    """Copies, since a function may work in place."""
    return {each.name(): each.as_numpy().copy() for each in request.inputs()}


def as_tensor(value: Any) -> Any:
    array = np.atleast_1d(value)
    if array.dtype.kind not in "OSUT":
        return array.copy()
    # As objects, because a fixed-width string would lose its trailing zeros.
    items = np.asarray(value, object).flat
    encoded = [item if isinstance(item, bytes) else str(item).encode() for item in items]
    return np.array(encoded, object).reshape(array.shape)


def response_of(outputs: Tensors) -> Any:
    tensors = [pb_utils.Tensor(name, array) for name, array in outputs.items()]
    return pb_utils.InferenceResponse(output_tensors=tensors)
