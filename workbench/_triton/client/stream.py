"""The responses to one request, read as they arrive."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

from workbench._base.errors import CancelledError
from workbench._triton.client.client import Client, InferResult, Version, version_text
from workbench._triton.client.http import OpenCall
from workbench._triton.config.contract import Contract
from workbench._triton.messages import Parameters
from workbench._triton.tensors import Tensors


def open_stream(
    client: Client,
    model: Contract,
    inputs: Tensors,
    version: Version,
    protocol: str | None,
    parameters: Parameters | None = None,
) -> "Stream":
    """Send one request. With no `protocol`, it is gRPC if that address is known.

    gRPC keeps every type and shape, which the flat JSON of `generate_stream` cannot.
    """
    transport = client._transport(protocol or ("grpc" if client.endpoint.grpc_url else "http"))
    chosen = version_text(version)

    def once() -> OpenCall:
        outputs, answered_by, _ = transport.infer(model.model, chosen, inputs, None, parameters)
        return iter([(outputs, answered_by)]), lambda: None

    send = partial(transport.stream, model, chosen, inputs, parameters) if model.decoupled else once
    return Stream(model.model, send)


class Stream:
    """The responses to one request, from `model.stream`. Each is an `InferResult`.

    Loop over it, or call `next` on it. A response's `latency_ms` counts from when the request was
    sent until the response was read. Leaving the loop or a `with` block early cancels the request.
    """

    def __init__(self, model: str, send: Callable[[], OpenCall]) -> None:
        self._model, self._sent = model, time.perf_counter()
        self._ended = self._left = False
        self._cancel: Callable[[], object] = lambda: None
        self._responses, self._cancel = send()

    def close(self) -> None:
        """Cancel the request, if it has not ended. A loop on any thread then ends."""
        self._ended = True
        self._cancel()

    def __iter__(self) -> Iterator[InferResult]:
        try:
            while (result := next(self, None)) is not None:
                yield result
        finally:
            self._left = self._left or not self._ended
            self.close()

    def __next__(self) -> InferResult:
        if self._left:  # ending quietly would pass for the whole answer
            raise CancelledError(
                "this stream was cancelled when a loop over it was left; to read it a part at a "
                "time, call next(stream)"
            )
        if self._ended:
            raise StopIteration
        try:
            outputs, version = next(self._responses)
        except BaseException as error:
            was_closed = self._ended
            self.close()
            if was_closed and isinstance(error, Exception):
                raise StopIteration from None
            raise
        number = int(version) if version.isdecimal() else None
        return InferResult(outputs, self._model, number, (time.perf_counter() - self._sent) * 1000)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "has ended" if self._ended else "is open: loop over it to read its responses"
        return f"<a stream from '{self._model}', which {state}>"
