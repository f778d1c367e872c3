"""The bytes that wait in one version's queue, and the bound on them."""

from workbench._base.errors import UnavailableError
from workbench._triton.messages import InferRequest

_OVERHEAD_BYTES = 1024  # a request's own objects, so that tiny ones meet the bound too


class Backlog:
    """It stands before the batcher, so it changes no batch. Use it under the dispatcher's lock."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self._sizes: dict[InferRequest, int] = {}
        self._bytes = 0
        self._barred_because = ""

    def __len__(self) -> int:
        return len(self._sizes)

    def admit(self, request: InferRequest) -> None:
        """An empty queue takes a request of any size, which could otherwise never run."""
        if self._barred_because:
            raise UnavailableError(self._barred_because)
        size = _OVERHEAD_BYTES
        for array in request.inputs.values():
            size += array.nbytes
            if array.dtype.hasobject:
                size += sum(map(len, array.flat))
        if self._bytes + size > self._limit and self._bytes:
            raise UnavailableError(
                f"model '{request.model}' is overloaded: {len(self._sizes)} requests wait, and one "
                f"more would pass {self._limit} bytes; try again, or raise --max-queued-size"
            )
        self._sizes[request] = size
        self._bytes += size

    def take(self, requests: list[InferRequest]) -> list[InferRequest]:
        """These leave the queue. Gives those that `bar` has not taken already."""
        sizes, waiting = self._sizes, []
        for request in requests:
            if size := sizes.pop(request, 0):
                self._bytes -= size
                waiting.append(request)
        return waiting

    def bar(self, because: str) -> list[InferRequest]:
        """Refuse new requests, and give up those that wait. No reason lifts the bar."""
        self._barred_because = because
        return self.take(list(self._sizes)) if because else []
