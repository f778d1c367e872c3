"""A model's last batches and last failures, kept so that they can run again.

Serving copies nothing: a batch refers to the arrays that the model was given. What the client
sent, before any reshape or sequence input, is worked out from them when somebody asks.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TypeAlias

import numpy as np

from workbench._base.errors import CancelledError, traceback_of
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferRequest, InferResponse, Parameters
from workbench._triton.tensors import Tensors

KEPT_BATCHES = 20
KEPT_BYTES = 32 << 20  # for the last batches, and as much again for the failures
_OBJECT_BYTES = 40  # what Python adds to each element of a BYTES tensor
_MESSAGE_CHARACTERS = 4000
_TRACEBACK_CHARACTERS = 20_000

# Inputs, id, outputs, parameters, and 0 if the server made it up to fill a sequence slot.
# The request itself is not kept, since it holds its connection and its answer.
Sent: TypeAlias = tuple[Tensors, str, dict[str, Parameters], Parameters, int]


@dataclass(slots=True, eq=False)
class KeptBatch:
    number: int
    time: float  # seconds since the epoch
    version: int
    contract: Contract | None  # the one that reshaped the inputs, if any has
    requests: list[Sent]
    size: int
    too_large: bool = False  # and so the requests have no inputs
    errors: Sequence[str] = ()  # one for each request if any failed; "" for one that did not
    traceback: str = ""
    refused: bool = False  # it never reached the model
    repeats: int = 1


class Captures:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._recent: deque[KeptBatch] = deque()
        self._recent_bytes = 0
        # By message, so that one mistake made a thousand times does not push out the others.
        self._failed: OrderedDict[str, KeptBatch] = OrderedDict()

    def keep(
        self, version: int, contract: Contract | None, requests: Sequence[InferRequest]
    ) -> KeptBatch:
        batch = self._describe(version, contract, requests)
        with self._lock:
            recent = self._recent
            recent.append(batch)
            self._recent_bytes += batch.size
            while len(recent) > KEPT_BATCHES or self._recent_bytes > KEPT_BYTES:
                self._recent_bytes -= recent.popleft().size
        return batch

    def keep_and_watch(
        self, version: int, contract: Contract, requests: Sequence[InferRequest]
    ) -> KeptBatch:
        """For requests whose errors come later than the end of a batch."""
        batch = self.keep(version, contract, requests)
        for index, request in enumerate(requests):
            request.respond = partial(self._watch, batch, index, request.respond)
        return batch

    def _watch(
        self,
        batch: KeptBatch,
        index: int,
        respond: Callable[[InferResponse], None],
        response: InferResponse,
    ) -> None:
        error = response.error
        is_news = error and not (batch.errors and batch.errors[index])
        if is_news and not isinstance(error, CancelledError):
            self.fail(batch, [error if i == index else None for i in range(len(batch.requests))])
        respond(response)

    def _describe(
        self, version: int, contract: Contract | None, requests: Sequence[InferRequest]
    ) -> KeptBatch:
        sent: list[Sent] = []
        size = 0
        for each in requests:
            sent.append((each.inputs, each.id, each.outputs, each.parameters, each.queued_ns))
            size += len(each.id)
            if each.parameters:
                size += len(str(each.parameters))
            for array in each.inputs.values():
                base = array.base  # a slice of an earlier step's batch keeps all of that alive
                whole = base if type(base) is np.ndarray else array
                size += whole.nbytes
                if whole.dtype.hasobject:
                    size += sum(map(len, array.flat)) + _OBJECT_BYTES * whole.size
        batch = KeptBatch(next(self._numbers), time.time(), version, contract, sent, size)
        if size > KEPT_BYTES:
            batch.requests = [({}, "", {}, {}, each.queued_ns) for each in requests]
            batch.size, batch.too_large = 0, True
        return batch

    def fail(self, batch: KeptBatch, errors: Sequence[BaseException | None]) -> None:
        """Errors are kept as text, since an exception holds every frame that it passed."""
        first = next(error for error in errors if error)
        known = batch.errors or [""] * len(errors)
        batch.errors = [
            str(error or text)[:_MESSAGE_CHARACTERS]
            for error, text in zip(errors, known, strict=True)
        ]
        batch.traceback = traceback_of(first)[-_TRACEBACK_CHARACTERS:]
        message = str(first)[:_MESSAGE_CHARACTERS]
        with self._lock:
            failed = self._failed
            if (earlier := failed.pop(message, batch)) is not batch:
                batch.repeats = earlier.repeats + 1
            if not (any(known) and batch in failed.values()):
                failed[message] = batch
            while len(failed) > KEPT_BATCHES or sum(b.size for b in failed.values()) > KEPT_BYTES:
                failed.popitem(last=False)

    def refuse(
        self, version: int, contract: Contract | None, request: InferRequest, error: BaseException
    ) -> None:
        batch = self._describe(version, contract, [request])
        batch.refused = True
        self.fail(batch, [error])

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
            self._recent_bytes = 0
            self._failed.clear()

    def recent(self) -> list[KeptBatch]:
        """Newest first."""
        with self._lock:
            return list(reversed(self._recent))

    def failures(self) -> list[KeptBatch]:
        """Newest first."""
        with self._lock:
            return list(reversed(self._failed.values()))
