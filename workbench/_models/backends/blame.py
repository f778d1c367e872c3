"""Keeps one request's bad values from failing the others in its batch."""

from collections.abc import Sequence
from typing import Any

from workbench._base.errors import RequestError
from workbench._models.backends.base import Instance
from workbench._triton.messages import InferRequest, InferResponse


class BlamesOne(Instance):
    """When the model refuses a batch with a RequestError, each request runs again alone."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance

    def gather(self, requests: Sequence[InferRequest]) -> Any:
        return self._instance.gather(requests), requests

    def execute(self, gathered: Any) -> Any:
        inputs, requests = gathered
        try:
            return self._instance.execute(inputs), None
        except RequestError:
            if len(requests) == 1:
                raise
            return None, list(map(self._alone, requests))

    def split(
        self, result: Any, requests: Sequence[InferRequest]
    ) -> Sequence[InferResponse | None]:
        outputs, responses = result
        return responses or self._instance.split(outputs, requests)

    def why_unavailable(self) -> str:
        return self._instance.why_unavailable()

    def close(self) -> None:
        self._instance.close()

    def interrupt(self, because: str) -> bool:
        return self._instance.interrupt(because)

    def abort(self) -> None:
        self._instance.abort()

    def _alone(self, request: InferRequest) -> InferResponse | None:
        instance = self._instance
        try:
            return instance.split(instance.execute(instance.gather([request])), [request])[0]
        except RequestError as error:
            return InferResponse(error=error)
