"""`preserve_ordering`: responses leave in the order that their batches started."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from workbench._triton.messages import InferRequest, InferResponse


@dataclass
class _Place:
    respond: Callable[[InferResponse], None]
    responses: deque[InferResponse] = field(default_factory=deque)


class ResponseOrder:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._places: deque[_Place] = deque()

    def reserve(self, request: InferRequest) -> None:
        place = _Place(request.respond)
        self._places.append(place)
        request.respond = partial(self._fill, place)

    def _fill(self, place: _Place, response: InferResponse) -> None:
        with self._lock:
            place.responses.append(response)
            while self._places and (first := self._places[0]).responses:
                due = first.responses.popleft()
                if due.final:
                    self._places.popleft()
                first.respond(due)
