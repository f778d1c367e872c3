"""The requests that one process owes an answer. Each gets exactly one last response."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from workbench._base.errors import ModelError
from workbench._models.backends.python.failures import as_error
from workbench._models.backends.python.wire import (
    SEQUENCE_END,
    SEQUENCE_START,
    Answer,
    Failure,
    Question,
    pack,
    unpack,
)
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import Tensors

# The server reads these itself, and Triton does not show them to the model either.
_RESERVED = frozenset(
    {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "binary_data_output"}
    | {"triton_enable_empty_final_response"}
)


@dataclass(slots=True)
class _Open:
    request: InferRequest
    in_batch: bool = True  # its `execute` has not returned yet
    heard: bool = False  # it has had a response
    abandoned: bool = False


class OpenRequests:
    def __init__(self, config: ModelConfig, log: Callable[[int, str], None]) -> None:
        self._contract = Contract(config)
        self._decoupled: bool = config.model_transaction_policy.decoupled
        self._log = log
        self._keys = count()
        self._open: dict[int, _Open] = {}
        self._lock = threading.Lock()
        self._death: Failure | None = None

    @property
    def awaited(self) -> bool:
        """Whether a client still waits for any. Nobody waits for a warm-up."""
        requests = [entry.request for entry in self._open.copy().values()]
        return any(request.queued_ns and not request.cancelled for request in requests)

    def admit(self, request: InferRequest) -> Question:
        key = next(self._keys)
        self._open[key] = _Open(request)
        shown = {name: v for name, v in request.parameters.items() if name not in _RESERVED}
        return Question(
            key,
            pack(request.inputs),
            request.id,
            list(request.outputs or self._contract.outputs),
            json.dumps(shown, separators=(",", ":"), ensure_ascii=False) if shown else "{}",
            request.sequence_id,
            SEQUENCE_START * request.sequence_start | SEQUENCE_END * request.sequence_end,
            request.timeout_ns // 1000,
        )

    def settle(
        self, questions: Sequence[Question], answers: Sequence[Answer | None]
    ) -> list[InferResponse | None]:
        """The responses that the end of a batch brings. The other requests stay open."""
        responses: list[InferResponse | None] = []
        with self._lock:
            for question, answer in zip(questions, answers, strict=True):
                entry = self._open.get(question.key)
                if entry and (answer := answer or self._verdict(entry)):
                    del self._open[question.key]
                    responses.append(self._response(entry.request, answer))
                    continue
                if entry:
                    entry.in_batch = False
                responses.append(None)
        return responses

    def respond(self, key: int, answer: Answer) -> None:
        """A response from the model's sender."""
        with self._lock:
            if (entry := self._open.get(key)) is None:
                return
            entry.heard = True
            response = self._response(entry.request, answer)
            if response.final:
                del self._open[key]
        entry.request.respond(response)

    def abandon(self, key: int) -> None:
        """The model can no longer answer this one."""
        with self._lock:
            if (entry := self._open.get(key)) is None:
                return
            entry.abandoned = True
            answer = None if entry.in_batch else self._verdict(entry)
        if answer:
            self.respond(key, answer)

    def end(self, death: Failure) -> None:
        with self._lock:
            self._death = death
            keys = [key for key, entry in self._open.copy().items() if not entry.in_batch]
        for key in keys:
            self.respond(key, Answer({}, death))

    def is_cancelled(self, key: int) -> bool:
        entry = self._open.get(key)
        return entry is not None and entry.request.cancelled

    def _verdict(self, entry: _Open) -> Answer | None:
        """The last answer to a request that the model will never finish."""
        if self._death:
            return Answer({}, self._death)
        if not entry.abandoned:
            return None
        message = (
            f"model '{self._contract.model}' let go of a request without ending it; call "
            "send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL) on its response sender"
        )
        self._log(logging.WARNING, message)
        return Answer({}, None if entry.heard else Failure(message))

    def _response(self, request: InferRequest, answer: Answer) -> InferResponse:
        if answer.failure:
            return InferResponse(error=as_error(answer.failure), final=answer.final)
        outputs = unpack(answer.outputs)
        rows = None if self._decoupled else request.rows
        required = () if self._decoupled else request.outputs or self._contract.outputs
        try:
            outputs = self._contract.check_outputs(outputs, rows=rows, required=required)
        except ModelError as error:
            place = (answer.places or {}).get(self._culprit(outputs, rows))
            message = f"{error} (at {place[0]}:{place[1]})" if place else str(error)
            if request.queued_ns:  # a model may answer an empty sequence slot with anything
                self._log(logging.ERROR, message)
            return InferResponse(error=as_error(Failure(message)))
        return InferResponse(outputs, None, answer.final, answer.parameters)

    def _culprit(self, outputs: Tensors, rows: int | None) -> str:
        """The first output that is wrong, or "" if the fault is one that is missing."""
        for name, array in outputs.items():
            try:
                self._contract.check_outputs({name: array}, rows=rows, required=())
            except ModelError:
                return name
        return ""
