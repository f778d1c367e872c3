"""How far a model that streams is ahead of its client. Past a limit, the model must wait."""

from collections.abc import Callable

from workbench._triton.messages import InferResponse

_MOST_BYTES = 16 << 20
_LEAST_SIZE = 32 << 10  # so that few responses wait for the front end's thread, however small


class Backlog:
    """Passes one request's responses to `send`, on the thread that `post` reaches.

    `unsent` gives the bytes that the front end has encoded and the client has not taken.
    """

    def __init__(
        self,
        post: Callable[..., None],
        send: Callable[[InferResponse], None],
        unsent: Callable[[], int],
    ) -> None:
        self._post, self._send, self._unsent = post, send, unsent
        self._sizes: list[int] = []  # of those that are posted

    def respond(self, response: InferResponse) -> None:
        size = _LEAST_SIZE
        for array in response.outputs.values():
            size += sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes
        self._sizes.append(size)
        self._post(self._deliver, response)

    def is_full(self) -> bool:
        return sum(self._sizes) + self._unsent() > _MOST_BYTES

    def _deliver(self, response: InferResponse) -> None:
        try:
            self._send(response)
        finally:
            del self._sizes[0]
