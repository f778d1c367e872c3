"""Runs one /v1 request. Its clients know no max_batch_size, so it is cut into pieces that fit.

That happens only where it cannot change the answer, which `row_checks` finds out.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count
from time import perf_counter_ns

import numpy as np

from workbench._base.errors import ModelError, RequestError
from workbench._models.loading.ensemble_steps import Step
from workbench._models.loading.row_check import BATCH_ROWS, Rows, RowVerdict, start_check
from workbench._server.frontends.http_connection import JSON_TYPE, Exchange, LoopBridge, Reply
from workbench._server.frontends.v1.signatures import Offer
from workbench._server.runtime import Runtime
from workbench._server.runtime.model_version import ServedVersion
from workbench._triton.config.completion import can_batch
from workbench._triton.config.contract import reshaped
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.protocol import json_values
from workbench._triton.tensors import Tensors, format_shape, shape_fits

_INVALID_ARGUMENT = 3  # TensorFlow's code for an input that the graph refuses
_MOST_PIECES = 50_000  # each takes over 1 KB until the last is answered
_loners = count()


class Run:
    """From `start` on, it lives on the event loop. `encode` makes the reply from the outputs."""

    def __init__(
        self,
        runtime: Runtime,
        bridge: LoopBridge,
        exchange: Exchange,
        offer: Offer,
        version: int | None,
        inputs: Tensors,
        encode: Callable[[Tensors], object],
    ) -> None:
        self._runtime, self._bridge, self._exchange = runtime, bridge, exchange
        self._offer, self._version, self._encode = offer, version, encode
        self._contract = contract = offer.served.contract
        self._unwrapped = False  # the client left out a last axis of size 1
        self._inputs = self._checked(inputs)
        firsts = {array.shape[:1] for array in self._inputs.values()}
        batches = contract.max_batch_size and (offer.by_config or can_batch(offer.signature))
        self._rows = next(iter(firsts))[0] if batches and len(firsts) == 1 else 0
        self._starts = range(0, self._rows, contract.max_batch_size) if self._rows else range(1)
        # Enough to keep the instances busy, and few enough that other clients get their turn.
        self._window = max(2, len(offer.served.plan.placements) + 1)
        self._sent: list[InferRequest] = []
        self._answers: dict[InferRequest, Tensors] = {}
        self._failed = False

    def start(self) -> None:
        self._exchange.body = b""
        self._guarded(self._check_rows)

    def _check_rows(self) -> None:
        """Then send. A config vouches only for its own signature, and only up to a size."""
        offer = self._offer
        if len(self._starts) > 1 or (self._rows and not offer.by_config):
            checks = row_checks(self._runtime, offer, self._inputs)
            if pending := next((each for each in checks.values() if not each.done()), None):
                pending.add_done_callback(
                    lambda _: self._bridge.post(self._guarded, self._check_rows)
                )
                return
            verdicts = {model: each.result() for model, each in checks.items()}
            if offer.by_config:
                refuse_harmful_cut(verdicts, self._rows, self._contract.max_batch_size)
            elif not all(verdict.independent for verdict in verdicts.values()):
                self._rows, self._starts = 0, range(1)
        if len(self._starts) > _MOST_PIECES:
            raise RequestError(
                f"the request has {self._rows:,} rows, which is over {_MOST_PIECES:,} batches of "
                f"{self._contract.max_batch_size}; split it, or raise max_batch_size"
            )
        self._send_more()

    def _checked(self, inputs: Tensors) -> Tensors:
        """In the shapes that the runtime takes, which under `reshape` are not the model's own."""
        checked = {}
        for spec in self._offer.signature.inputs:
            if (array := inputs.get(spec.name)) is None:
                continue
            port = self._contract.inputs[spec.name] if self._offer.by_config else None
            # TensorFlow Serving checks no shape, and its own first example relies on that.
            if spec.shape and spec.shape[-1] == 1 and shape_fits(array.shape, spec.shape[:-1]):
                array, self._unwrapped = array[..., None], True
            if spec.shape is None or shape_fits(array.shape, spec.shape):
                if port and port.shape != port.model_shape:
                    array = reshaped(array, port.model_shape, port.shape)
            elif not (port and shape_fits(array.shape, port.shape)):
                lacks_rows = shape_fits((1, *array.shape), spec.shape)
                raise RequestError(
                    f"input '{spec.name}' has the shape {format_shape(array.shape)}, but the model "
                    f"takes {format_shape(spec.shape)}"
                    + "; put it in one more list, as the only row"
                    * lacks_rows
                )
            checked[spec.name] = array
        return checked

    def _guarded(self, step: Callable[..., None], *arguments: object) -> None:
        try:
            if not self._failed:
                step(*arguments)
        except Exception as error:
            self._failed = True
            for request in self._sent:
                request.cancelled = True
            refused = getattr(error.__cause__, "error_code", None) == _INVALID_ARGUMENT
            self._exchange.send_failure(RequestError(str(error)) if refused else error)

    def _send_more(self) -> None:
        sent = self._sent
        for start in self._starts[len(sent) : len(self._answers) + self._window]:
            request = self._piece(start)
            request.received_ns = perf_counter_ns() if sent else self._exchange.received_ns
            request.respond = partial(self._bridge.post, self._guarded, self._take, request)
            if not sent:
                self._exchange.inference = request  # it is marked if the client leaves
            request.cancelled = bool(sent) and sent[0].cancelled
            sent.append(request)
            self._runtime.submit(request)

    def _piece(self, start: int) -> InferRequest:
        inputs, end = dict(self._inputs), start + self._contract.max_batch_size
        if len(self._starts) > 1:
            inputs = {name: array[start:end] for name, array in inputs.items()}
        request = InferRequest(self._contract.model, self._version, inputs)
        if not self._offer.by_config:
            request.signature = name = self._offer.name
            if self._rows:
                request.rows = min(end, self._rows) - start
                shapes = [(key, array.shape[1:]) for key, array in inputs.items()]
                request.shape_key = ((f"signature {name}", ()), *shapes)
            elif self._contract.max_batch_size:  # it must share its batch with nothing
                request.shape_key = ((f"signature {name}, call {next(_loners)}", ()),)
        return request

    def _take(self, request: InferRequest, response: InferResponse) -> None:
        del request.respond  # it refers back to the request, which would then wait for the GC
        if response.error:
            raise response.error
        self._answers[request] = response.outputs
        if len(self._answers) < len(self._starts):
            self._send_more()
        elif len(self._sent) > 1 and any(
            each.version != self._offer.served.version for each in self._sent
        ):  # a new version went live meanwhile
            served = self._runtime.route(self._contract.model, self._version)
            self._offer = replace(self._offer, served=served)
            self._sent, self._answers = [], {}
            self._check_rows()
        else:
            outputs = self._joined()
            self._bridge.reply(self._exchange, outputs, partial(self._reply, outputs))

    def _reply(self, outputs: Tensors) -> Reply:
        body, now = json_values.dumps(self._encode(outputs)), perf_counter_ns()
        for each in self._sent:
            if each.trace:
                each.trace.replied_ns = now
        return [body], JSON_TYPE

    def _joined(self) -> Tensors:
        pieces = [self._answers[request] for request in self._sent]
        outputs = {}
        for name, array in pieces[0].items():
            if len(pieces) > 1:
                try:
                    array = np.concatenate([piece[name] for piece in pieces])
                except ValueError:
                    raise ModelError(
                        f"output '{name}' has another shape in each batch, so they cannot be "
                        f"joined; send at most {self._contract.max_batch_size} rows, or raise "
                        "max_batch_size"
                    ) from None
            port = self._contract.outputs.get(name) if self._offer.by_config else None
            if port and port.shape != port.model_shape and shape_fits(array.shape, port.shape):
                array = reshaped(array, port.shape, port.model_shape)
            outputs[name] = array[:, 0] if self._unwrapped and array.shape[1:] == (1,) else array
        return outputs


def row_checks(runtime: Runtime, offer: Offer, inputs: Tensors) -> dict[str, Future[RowVerdict]]:
    """For each model that the rows pass through. Each is made once, off the event loop."""
    served, example = offer.served, {name: array[:BATCH_ROWS] for name, array in inputs.items()}
    if offer.by_config:
        for name, array in example.items():
            port = served.contract.inputs[name]
            example[name] = reshaped(array, port.shape, port.model_shape)
    return dict(_checks(runtime, served, example, "" if offer.by_config else offer.name))


def _checks(
    runtime: Runtime, served: ServedVersion, example: Tensors | None = None, signature: str = ""
) -> Iterator[tuple[str, Future[RowVerdict]]]:
    if backend := served.plan.backend:
        yield served.contract.model, start_check(served.plan.source, backend, example, signature)
    for step in map(Step.of, served.config.ensemble_scheduling.step):
        yield from _checks(runtime, runtime.route(step.model, step.version))


def refuse_harmful_cut(verdicts: dict[str, RowVerdict], rows: int, most: int) -> None:
    """A config's max_batch_size says that rows are independent, and stands unless disproved."""
    for model, verdict in verdicts.items():
        if verdict.rows in (Rows.DEPENDENT, Rows.UNSTEADY):
            raise RequestError(
                f"the request has {rows} rows, but max_batch_size is {most}, and cutting it would "
                f"change the answer: in '{model}', {verdict.reason}. Send at most {most} rows, or "
                "serve the model with max_batch_size: 0"
            )
