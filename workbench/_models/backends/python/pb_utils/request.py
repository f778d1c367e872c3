"""A request: one that the model is given, or one that it makes to another model."""

import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from workbench._models.backends.python.pb_utils import link
from workbench._models.backends.python.pb_utils.errors import TritonModelException
from workbench._models.backends.python.pb_utils.response import (
    InferenceResponse,
    ResponseSender,
    from_answer,
    plain_parameters,
    tensor_list,
)
from workbench._models.backends.python.pb_utils.tensor import Tensor
from workbench._models.backends.python.wire import (
    SEQUENCE_END,
    SEQUENCE_START,
    Answer,
    Failure,
    Question,
    pack,
    unpack,
)

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_GPU = 0
TRITONSERVER_MEMORY_CPU = 1


@dataclass(frozen=True)
class PreferredMemory:
    """Accepted and not followed: every tensor is in CPU memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


class InferenceTrace:
    """Passed from a request to those made for it. It has no OpenTelemetry context."""

    def get_context(self, mode: str | None = None) -> None:
        return None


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
        self._decoupled = True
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
        return self._key is not None and bool(link.current.ask("is_cancelled", self._key))

    def get_response_sender(self) -> ResponseSender:
        if self._sender is None:
            self._sender = ResponseSender(self._key, self._decoupled)
        return self._sender

    def set_release_flags(self, flags: int) -> None:
        if flags != TRITONSERVER_REQUEST_RELEASE_ALL:
            raise TritonModelException(
                "the workbench does not reschedule requests; "
                "send every response through the request's response sender instead"
            )

    def exec(self, decoupled: bool = False) -> InferenceResponse | Iterator[InferenceResponse]:
        """Call another model. A failure is a response with `has_error()`, not an exception."""
        replies: SimpleQueue[Answer | Failure] = SimpleQueue()
        self._start(replies.put, decoupled)
        return _responses(replies) if decoupled else from_answer(replies.get())

    def async_exec(self, decoupled: bool = False) -> Awaitable[Any]:
        import asyncio  # slow to import, and few models need it

        replies: SimpleQueue[Answer | Failure] = SimpleQueue()
        first: Future[Any] = Future()
        first.set_running_or_notify_cancel()

        def receive(reply: Answer | Failure) -> None:
            replies.put(reply)
            if not first.done():
                first.set_result(_responses(replies) if decoupled else from_answer(reply))

        self._start(receive, decoupled)
        return asyncio.wrap_future(first)

    def _start(self, on_reply: Callable[[Any], None], decoupled: bool) -> None:
        question = Question(
            0,
            pack({tensor.name(): tensor.as_numpy() for tensor in self._inputs}),
            self._id,
            self._outputs,
            self._parameters,
            self._correlation_id,
            self._flags,
            self._timeout,
        )
        link.current.start(on_reply, "infer", self._model, self._version, question, bool(decoupled))


def from_question(question: Question, decoupled: bool) -> InferenceRequest:
    inputs = [Tensor(name, array) for name, array in unpack(question.inputs).items()]
    request = InferenceRequest(question.id, question.correlation_id, inputs, question.outputs)
    request._flags, request._timeout = question.flags, question.timeout_microseconds
    request._parameters = question.parameters
    request._key, request._decoupled = question.key, decoupled
    return request


def _responses(replies: SimpleQueue[Answer | Failure]) -> Iterator[InferenceResponse]:
    while True:
        reply = replies.get()
        yield from_answer(reply)
        if isinstance(reply, Failure) or reply.final:
            return


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    """None if the request has no such input, as when an optional one is left out."""
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None
