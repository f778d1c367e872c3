"""The response cache that all of a server's models share: least recently used, by bytes."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import to_raw

_ENTRY_BYTES = 512  # about what the key and the arrays' headers take
_SCHEDULING = ("priority", "timeout")


class Key(NamedTuple):
    owner: Hashable  # one loaded copy of a model
    model_changes: int
    request: bytes


class ResponseCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self._model_changes = 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[Key, tuple[InferResponse, int]] = OrderedDict()

    def key(self, owner: Hashable, request: InferRequest, calls_other_models: bool) -> Key:
        # A Python model can read the parameters, and may compute only the outputs asked for.
        given = [each for each in request.parameters.items() if each[0] not in _SCHEDULING]
        digest = hashlib.sha256(repr((sorted(request.outputs), sorted(given))).encode())
        for name in sorted(request.inputs):
            array = request.inputs[name]
            digest.update(repr((name, array.shape)).encode())
            digest.update(to_raw(array))
        return Key(owner, self._model_changes if calls_other_models else 0, digest.digest())

    def note_model_change(self) -> None:
        """Outdate the answers of every model that may have called the one that changed."""
        with self._lock:
            self._model_changes += 1

    def get(self, key: Key) -> InferResponse | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return _copy(self._entries[key][0])

    def put(self, key: Key, response: InferResponse) -> None:
        size = _ENTRY_BYTES + sum(len(to_raw(array)) for array in response.outputs.values())
        size += len(str(response.parameters))
        if size > self._capacity:
            return
        kept = _copy(response)
        for name, array in response.outputs.items():
            kept.outputs[name] = array.copy()  # a view would keep its whole batch alive
            kept.outputs[name].flags.writeable = False
        with self._lock:
            self._used += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = kept, size
            while self._used > self._capacity:
                self._used -= self._entries.popitem(last=False)[1][1]

    def forget(self, owner: Hashable) -> None:
        with self._lock:
            for key in [key for key in self._entries if key.owner is owner]:
                self._used -= self._entries.pop(key)[1]


def _copy(response: InferResponse) -> InferResponse:
    parameters = response.parameters and dict(response.parameters)
    return InferResponse(dict(response.outputs), parameters=parameters)
