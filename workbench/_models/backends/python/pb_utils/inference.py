"""Requests and responses, and the sender through which a decoupled model responds."""

import json
import weakref
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from queue import SimpleQueue
from typing import Any

from workbench._models.backends.python.messages import (
    SEQUENCE_END,
    SEQUENCE_START,
    Failure,
    RequestMessage,
    ResponseMessage,
    pack,
    unpack,
)
from workbench._models.backends.python.pb_utils import link
from workbench._models.backends.python.pb_utils.errors import (
    ErrorCode,
    TritonError,
    TritonModelException,
)
from workbench._models.backends.python.pb_utils.tensor import Tensor, caller

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_GPU = 0
TRITONSERVER_MEMORY_CPU = 1
_call_keys = count()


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


def to_message(response: InferenceResponse, final: bool = True) -> ResponseMessage:
    if error := response._error:
        return ResponseMessage({}, Failure(error.message(), error.code().name), final)
    arrays, places = {}, {"": response._place}
    for tensor in response._tensors:
        arrays[tensor._name], places[tensor._name] = tensor._array, tensor._place
    return ResponseMessage(pack(arrays), None, final, response._parameters, places)


def _from_reply(answer: ResponseMessage | Failure) -> InferenceResponse:
    if isinstance(answer, Failure):
        return InferenceResponse(error=TritonError(answer.message, ErrorCode[answer.code]))
    if answer.failure:
        return _from_reply(answer.failure)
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
        self._watch()

    def _watch(self) -> None:
        """Once the model has let go of the sender, nothing could end the client's wait."""
        self._on_drop = weakref.finalize(self, self._link.notify_later, "abandon", self._key)
        self._on_drop.atexit = False
        if self._key is None:
            self._on_drop.detach()

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        self._check(response, flags)
        answered = self._used and not self._decoupled
        self._used, self._closed = True, bool(flags)
        if self._key is None:
            self.sent.append((response, flags))
        elif not answered:
            final = self._closed or not self._decoupled
            answer = to_message(response, final) if response else ResponseMessage({})
            self._link.notify("respond", self._key, answer)
            if final:
                self._on_drop.detach()

    def is_cancelled(self) -> bool:
        is_open = self._key is not None and not self._closed
        return is_open and bool(self._link.call("is_cancelled", self._key))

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


@dataclass(frozen=True)
class PreferredMemory:
    """Accepted and not followed: every tensor is in CPU memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class InferenceTrace:
    """Passed from a request to those made for it. It has no OpenTelemetry context."""

    def get_context(self, mode: str | None = None) -> None:
        return None


class ResponseIterator:
    """A decoupled call's responses. A loop resumes the last one, or starts again if that ended."""

    def __init__(self, key: int, replies: SimpleQueue[ResponseMessage | Failure]) -> None:
        self._key, self._replies, self._link = key, replies, link.current
        self._received: list[InferenceResponse] = []
        self._position, self._complete = 0, False

    def __iter__(self) -> "ResponseIterator":
        if self._complete and self._position == len(self._received):
            self._position = 0
        return self

    def __next__(self) -> InferenceResponse:
        if self._position == len(self._received):
            if self._complete:
                raise StopIteration
            reply = self._replies.get()
            self._complete = isinstance(reply, Failure) or reply.final
            self._received.append(_from_reply(reply))
        self._position += 1
        return self._received[self._position - 1]

    def cancel(self) -> None:
        """Tell the called model that nobody waits any more. Its last responses still arrive."""
        self._link.notify("cancel", self._key)


class InferenceRequest:
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: dict[str, Any] | str | None = None,
    ) -> None:
        if not isinstance(request_id, str):
            raise TypeError("the first argument is request_id; give the tensors as inputs=[...]")
        if isinstance(requested_output_names, str):
            raise TypeError("requested_output_names must be a list; put the name in [ ]")
        self._id = str(request_id)
        is_text = isinstance(correlation_id, str)
        self._correlation_id = str(correlation_id) if is_text else int(correlation_id)
        self._inputs = tensor_list("inputs", inputs)
        self._outputs = list(map(str, requested_output_names))
        self._model, self._version = str(model_name), int(model_version)
        self._flags, self._timeout = int(flags), int(timeout)
        self._parameters = json.dumps(plain_parameters(parameters)) if parameters else "{}"
        self._key: int | None = None  # only a request from the server has one
        self._decoupled, self._reschedule = True, False
        self._sender: ResponseSender | None = None

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = int(flags)

    def timeout(self) -> int:
        """In microseconds; 0 is none."""
        return self._timeout

    def parameters(self) -> str:
        """As a JSON object."""
        return self._parameters

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def is_cancelled(self) -> bool:
        if self._sender:
            return self._sender.is_cancelled()
        return self._key is not None and bool(link.current.call("is_cancelled", self._key))

    def get_response_sender(self) -> ResponseSender:
        if self._sender is None:
            self._sender = ResponseSender(self._key, self._decoupled)
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        """With TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, a later batch holds this request again."""
        self._reschedule = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """Call another model. A failure is a response with `has_error()`, not an exception."""
        replies: SimpleQueue[ResponseMessage | Failure] = SimpleQueue()
        key = next(_call_keys)
        self._start(key, replies.put, decoupled)
        return ResponseIterator(key, replies) if decoupled else _from_reply(replies.get())

    def async_exec(self, decoupled: bool = False) -> Awaitable[Any]:
        import asyncio  # slow to import, and few models need it

        replies: SimpleQueue[ResponseMessage | Failure] = SimpleQueue()
        key = next(_call_keys)
        first: Future[Any] = Future()
        first.set_running_or_notify_cancel()

        def receive(reply: ResponseMessage | Failure) -> None:
            replies.put(reply)
            if not first.done():
                first.set_result(
                    ResponseIterator(key, replies) if decoupled else _from_reply(reply)
                )

        self._start(key, receive, decoupled)
        return asyncio.wrap_future(first)

    def _start(self, key: int, on_reply: Callable[[Any], None], decoupled: bool) -> None:
        message = RequestMessage(
            key,
            pack({tensor.name(): tensor.as_numpy() for tensor in self._inputs}),
            self._id,
            self._outputs,
            self._parameters,
            self._correlation_id,
            self._flags,
            self._timeout,
        )
        link.current.start(on_reply, "infer", self._model, self._version, message, bool(decoupled))


def from_message(message: RequestMessage, decoupled: bool) -> InferenceRequest:
    inputs = [Tensor(name, array) for name, array in unpack(message.inputs).items()]
    request = InferenceRequest(message.id, message.correlation_id, inputs, message.outputs)
    request._flags, request._timeout = message.flags, message.timeout_microseconds
    request._parameters = message.parameters
    request._key, request._decoupled = message.key, decoupled
    return request


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    """None if the request has no such input, as when an optional one is left out."""
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
