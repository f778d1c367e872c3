"""Requests and responses, and the sender through which a decoupled model responds."""

import json
import os
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from enum import IntEnum
from itertools import count, starmap
from queue import SimpleQueue
from typing import Any

from workbench._models.backends.python.messages import (
    SEQUENCE_END,
    SEQUENCE_START,
    Answer,
    Failure,
    RequestMessage,
    ResponseMessage,
    pack,
    unpack,
)
from workbench._models.backends.python.pb_utils import arguments, link
from workbench._models.backends.python.pb_utils.errors import (
    ErrorCode,
    TritonError,
    TritonModelException,
)
from workbench._models.backends.python.pb_utils.tensor import Tensor, caller, unchecked

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
_call_keys = count()


class MemoryType(IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = MemoryType


class InferenceResponse(arguments.Native):
    __slots__ = ("_error", "_parameters", "_place", "_tensors")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        if not (error is None or isinstance(error, TritonError)):
            raise TypeError(f"error must be a pb_utils.TritonError, not {type(error).__name__}")
        self._tensors = _tensor_list("output_tensors", output_tensors)
        self._error = error
        self._parameters = None if parameters is None else _plain_parameters(parameters)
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


def to_message(response: InferenceResponse, final: bool = True) -> Answer:
    if error := response._error:
        return ResponseMessage([], Failure(error.message(), error.code().name), final)
    arrays, places = {}, {"": response._place}
    for tensor in response._tensors:
        if tensor._name not in arrays:  # of two with one name, Triton's clients read the first
            arrays[tensor._name], places[tensor._name] = tensor._array, tensor._place
    return pack(arrays), None, final, response._parameters, places, False


def _from_reply(answer: ResponseMessage | Failure) -> InferenceResponse:
    if isinstance(answer, Failure):
        return InferenceResponse(error=TritonError(answer.message, ErrorCode[answer.code]))
    if answer.failure:
        return _from_reply(answer.failure)
    tensors = [unchecked(name, array) for name, array in unpack(answer.outputs).items()]
    response = InferenceResponse(tensors)
    response._parameters = answer.parameters
    return response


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
            answer = to_message(response, final) if response else ResponseMessage([])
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
        arguments.whole_number("flags", flags, bits=32)
        decouple = "to send any number, set model_transaction_policy { decoupled: true }"
        if self._closed:
            problem = "Response sender has been closed. The FINAL flag must come last"
        elif flags not in (0, TRITONSERVER_RESPONSE_COMPLETE_FINAL):
            problem = f"Unsupported flag provided; give 0 or the FINAL flag, not {flags!r}"
        elif response is None and not flags:
            problem = (
                "Inference Response object must be provided when the response flags is set to "
                "zero; give a response, the FINAL flag or both"
            )
        elif not self._decoupled and self._used and response:
            problem = f"Non-decoupled model cannot send more than one response; {decouple}"
        elif not (self._decoupled or self._used or response):
            problem = (
                "Non-decoupled model cannot send complete final before sending a response; "
                + decouple
            )
        else:
            return
        raise TritonModelException(f"Unable to send response. {problem}")


def _tensor_list(what: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    listed = list(tensors) if type(tensors) is list else arguments.listed(what, tensors)
    for tensor in listed:
        if tensor is None:
            raise TritonModelException(f"{what} holds None; is a tensor's name misspelled?")
        if not isinstance(tensor, Tensor):
            raise arguments.wrong_type(f"each of {what}", "a pb_utils.Tensor(name, array)", tensor)
    return listed


def _plain_parameters(parameters: object) -> dict[str, Any]:
    if not isinstance(parameters, dict):
        given = type(parameters).__name__
        raise TritonModelException(f"Expect parameters to be a dict, found type {given}")
    for name, value in parameters.items():
        if not isinstance(name, str):
            raise TritonModelException(f"Expect parameters keys to have type str, found {name!r}")
        too_large = isinstance(value, int) and not -(2**63) <= value < 2**63
        if too_large or not isinstance(value, str | int):
            raise TritonModelException(
                f"Expect parameters values to have type bool/int/str, but '{name}' is {value!r}; "
                "convert it with str(), or with int() if it fits in 64 bits"
            )
    return dict(json.loads(json.dumps(parameters)))  # the server cannot unpickle a model's classes


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((each for each in inference_response.output_tensors() if each.name() == name), None)


class PreferredMemory:
    """Accepted and not followed: every tensor is in CPU memory."""

    def __init__(self, preferred_memory_type: MemoryType, preferred_device_id: int = 0) -> None:
        wanted = "pb_utils.TRITONSERVER_MEMORY_CPU or TRITONSERVER_MEMORY_GPU"
        arguments.instance("preferred_memory_type", preferred_memory_type, MemoryType, wanted)
        arguments.whole_number("preferred_device_id", preferred_device_id)


class InferenceTrace:
    """Passed from a request to those made for it. It has no OpenTelemetry context."""

    def get_context(self) -> None:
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


_NEEDED: Any = object()
_ANY_MEMORY, _NO_TRACE = PreferredMemory(TRITONSERVER_MEMORY_CPU), InferenceTrace()


class InferenceRequest(arguments.Native):
    __slots__ = (
        *("_correlation_id", "_decoupled", "_flags", "_id", "_inputs", "_key", "_model"),
        *("_outputs", "_parameters", "_reschedule", "_sender", "_timeout", "_version"),
    )

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = _NEEDED,
        requested_output_names: Sequence[str] = _NEEDED,
        model_name: str = _NEEDED,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory = _ANY_MEMORY,
        trace: InferenceTrace = _NO_TRACE,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        if any(each is _NEEDED for each in (inputs, requested_output_names, model_name)):
            if link.current.model_dir is not None:  # only a unit test may leave them out
                raise TypeError(
                    "InferenceRequest needs model_name=, inputs= and requested_output_names=; "
                    "requested_output_names=[] asks for every output"
                )
            inputs, requested_output_names, model_name = (
                () if inputs is _NEEDED else inputs,
                () if requested_output_names is _NEEDED else requested_output_names,
                "" if model_name is _NEEDED else model_name,
            )
        self._key: int | None = None  # only a request from the server has one
        self._sender: ResponseSender | None = None
        self._decoupled, self._reschedule = True, False
        self._id = arguments.text("request_id", request_id)
        self._correlation_id = _correlation_id(correlation_id)
        self._inputs = _tensor_list("inputs", inputs)
        names = arguments.listed("requested_output_names", requested_output_names)
        self._outputs = [arguments.text("a requested output's name", name) for name in names]
        if "" in self._outputs:
            raise TritonModelException("Requested output name should not be empty")
        self._model = arguments.text("model_name", model_name)
        self._version = arguments.whole_number("model_version", model_version, -1, 63)
        self.set_flags(flags)
        self._timeout = arguments.whole_number("timeout", timeout)
        arguments.instance(
            "preferred_memory", preferred_memory, PreferredMemory, "a PreferredMemory"
        )
        arguments.instance("trace", trace, InferenceTrace, "a request's trace()")
        self._parameters = json.dumps({} if parameters is None else _plain_parameters(parameters))

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int, /) -> None:
        self._flags = arguments.whole_number("flags", flags, bits=32)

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

    def set_release_flags(self, flags: int, /) -> None:
        """With TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, a later batch holds this request again."""
        flags = arguments.whole_number("flags", flags, bits=32)
        self._reschedule = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """Call another model. A failure is a response with `has_error()`, not an exception."""
        replies: SimpleQueue[ResponseMessage | Failure] = SimpleQueue()
        key = _new_call_key()
        self._start(key, replies.put, decoupled)
        return ResponseIterator(key, replies) if decoupled else _from_reply(replies.get())

    def async_exec(self, decoupled: bool = False) -> Awaitable[Any]:
        import asyncio  # slow to import, and few models need it

        if not asyncio._get_running_loop():
            raise RuntimeError("no running event loop; call async_exec in an `async def execute`")
        replies: SimpleQueue[ResponseMessage | Failure] = SimpleQueue()
        key = _new_call_key()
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
        decoupled = arguments.flag("decoupled", decoupled)
        if not link.current.may_infer:
            raise TritonModelException(
                "BLS is only supported during the 'execute' function. Triton lets no model call "
                "another while it loads or unloads; make the call in the first execute instead"
            )
        message: RequestMessage = (
            key,
            pack({tensor._name: tensor._array for tensor in self._inputs}),
            self._id,
            self._outputs,
            self._parameters,
            self._correlation_id,
            self._flags,
            self._timeout,
        )
        link.current.start(on_reply, "infer", self._model, self._version, message, decoupled)


def _new_call_key() -> int:
    return os.getpid() << 32 | next(_call_keys)  # a forked process counts on from the same number


def _correlation_id(given: object) -> int | str:
    if given is None:
        raise TypeError("correlation_id cannot be None; 0 means that there is none")
    if isinstance(given, str):
        return str(given)
    if not isinstance(given, int):
        raise TritonModelException(
            f"Correlation ID must be integer or string, not {type(given).__name__}; "
            "convert it with int() or str()"
        )
    if not 0 <= given < 2**64:
        raise RuntimeError(f"correlation_id must be from 0 to {2**64 - 1}, not {given}")
    return int(given)


def from_message(message: RequestMessage, decoupled: bool) -> InferenceRequest:
    request = InferenceRequest.__new__(InferenceRequest)  # the server has checked it all
    (
        request._key,
        inputs,
        request._id,
        request._outputs,
        request._parameters,
        request._correlation_id,
        request._flags,
        request._timeout,
    ) = message
    request._inputs = list(starmap(unchecked, unpack(inputs).items()))
    request._decoupled, request._reschedule = decoupled, False
    request._model, request._version, request._sender = "", -1, None
    return request


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    """None if the request has no such input, as when an optional one is left out."""
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
