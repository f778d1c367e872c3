"""A response, and the sender through which a decoupled model gives any number of them."""

import json
import weakref
from collections.abc import Iterable
from typing import Any

from workbench._models.backends.python.pb_utils import link
from workbench._models.backends.python.pb_utils.errors import (
    ErrorCode,
    TritonError,
    TritonModelException,
)
from workbench._models.backends.python.pb_utils.tensor import Tensor, caller
from workbench._models.backends.python.wire import Answer, Failure, pack, unpack

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1


class InferenceResponse:
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        if not (error is None or isinstance(error, TritonError)):
            raise TypeError(f"error must be a pb_utils.TritonError, not {type(error).__name__}")
        self._tensors = tensor_list("output_tensors", output_tensors)
        self._error = error
        self._parameters = plain_parameters(parameters) if parameters else None
        self._place = caller()

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters or {})

    def __repr__(self) -> str:
        content = f"error={self._error!r}" if self._error else repr(self._tensors)
        return f"InferenceResponse({content})"


def as_answer(response: InferenceResponse, final: bool = True) -> Answer:
    if error := response._error:
        return Answer({}, Failure(error.message(), error.code().name), final)
    arrays, places = {}, {"": response._place}
    for tensor in response._tensors:
        arrays[tensor._name], places[tensor._name] = tensor._array, tensor._place
    return Answer(pack(arrays), None, final, response._parameters, places)


def from_answer(answer: Answer | Failure) -> InferenceResponse:
    if isinstance(answer, Failure):
        return InferenceResponse(error=TritonError(answer.message, ErrorCode[answer.code]))
    if answer.failure:
        return from_answer(answer.failure)
    tensors = [Tensor(name, array) for name, array in unpack(answer.outputs).items()]
    return InferenceResponse(tensors, parameters=answer.parameters)


class ResponseSender:
    """Any thread may use it, also after `execute` has returned.

    For a request made by hand, as in a unit test, `sent` collects each response with its flags.
    """

    def __init__(self, key: int | None, decoupled: bool) -> None:
        self._key, self._decoupled, self._link = key, decoupled, link.current
        self._used = self._closed = False
        self.sent: list[tuple[InferenceResponse | None, int]] = []
        # Once the model has let go of the sender, nothing could end the client's wait.
        self._on_drop = weakref.finalize(self, self._link.tell_later, "abandon", key)
        self._on_drop.atexit = False
        if key is None:
            self._on_drop.detach()

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        self._check(response, flags)
        answered = self._used and not self._decoupled
        self._used, self._closed = True, bool(flags)
        if self._key is None:
            self.sent.append((response, flags))
        elif not answered:
            final = self._closed or not self._decoupled
            answer = as_answer(response, final) if response else Answer({})
            self._link.tell("respond", self._key, answer)
            if final:
                self._on_drop.detach()

    def is_cancelled(self) -> bool:
        return self._key is not None and bool(self._link.ask("is_cancelled", self._key))

    def _check(self, response: object, flags: int) -> None:
        if not (response is None or isinstance(response, InferenceResponse)):
            raise TypeError(
                f"send takes a pb_utils.InferenceResponse, not {type(response).__name__}; "
                "to end the responses, write send(flags=...)"
            )
        if self._closed:
            problem = "the response sender has been closed by the FINAL flag"
        elif flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            problem = f"flags must be 0 or TRITONSERVER_RESPONSE_COMPLETE_FINAL, not {flags!r}"
        elif response is None and not flags:
            problem = "give a response, the FINAL flag or both"
        elif not self._decoupled and self._used == (response is not None):
            problem = (
                "a model that is not decoupled sends exactly one response; "
                "set model_transaction_policy { decoupled: true } in its config"
            )
        else:
            return
        raise TritonModelException(f"Unable to send response: {problem}")


def tensor_list(argument: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{argument} must be a list; put the tensor in [ ]")
    listed = list(tensors)
    for tensor in listed:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{argument} must hold pb_utils.Tensor(name, array), not {type(tensor).__name__}"
            )
    return listed


def plain_parameters(parameters: dict[str, Any] | str) -> dict[str, Any]:
    plain = json.loads(parameters if isinstance(parameters, str) else json.dumps(parameters))
    if not isinstance(plain, dict):
        raise TypeError(f"parameters must be a dict, not {type(plain).__name__}")
    for name, value in plain.items():
        too_large = isinstance(value, int) and not -(2**63) <= value < 2**63
        if too_large or not isinstance(value, str | int | float):
            raise TypeError(
                f"parameter '{name}' must be text, a bool or a 64-bit number, not {value!r}"
            )
    return plain


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)
