"""Runs one /v1 request. Its clients know no max_batch_size, so it is split into pieces that fit.

It is split only where that cannot change the answer, which `_row_checks` finds out.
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
from workbench._server.frontends.intake import Intake
from workbench._server.frontends.v1.signatures import ServedSignature
from workbench._server.runtime import cpu_affinity
from workbench._server.runtime.model_version import ServedVersion
from workbench._server.runtime.runtime import Runtime
from workbench._triton.config.completion import can_batch
from workbench._triton.config.contract import reshaped
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.protocol import json_values
from workbench._triton.tensors import Tensors, format_shape, shape_fits

_INVALID_ARGUMENT = 3  # TensorFlow's code for an input that the graph refuses
_MOST_PIECES = 50_000  # each takes over 1 KB until the last is answered
_call_numbers = count()


class V1Inference:
    """One request, on the event loop from `start` on. `encode` makes its reply's JSON."""

    def __init__(
        self,
        runtime: Runtime,
        intake: Intake,
        bridge: LoopBridge,
        exchange: Exchange,
        target: ServedSignature,
        version: int | None,
        inputs: Tensors,
        encode: Callable[[Tensors], object],
    ) -> None:
        self._runtime, self._bridge, self._exchange = runtime, bridge, exchange
        self._intake, self._target, self._version, self._encode = intake, target, version, encode
        self._contract = contract = target.served.contract
        self._unwrapped = False  # the client left out a last axis of size 1
        self._inputs = self._checked(inputs)
        firsts = {array.shape[:1] for array in self._inputs.values()}
        batches = contract.max_batch_size and (target.by_config or can_batch(target.signature))
        self._rows = next(iter(firsts))[0] if batches and len(firsts) == 1 else 0
        self._starts = range(0, self._rows, contract.max_batch_size) if self._rows else range(1)
        # Enough to keep the instances busy, and few enough that other clients get their turn.
        self._window = max(2, len(target.served.plan.placements) + 1)
        self._sent: list[InferRequest] = []
        self._answers: dict[InferRequest, Tensors] = {}
        self._failed = False

    def start(self) -> None:
        self._exchange.body = b""
        self._guarded(self._check_rows)

    def _check_rows(self) -> None:
        """Check that the rows are independent, where the config does not say so, and send."""
        target = self._target
        if len(self._starts) > 1 or (self._rows and not target.by_config):
            if self._runtime.options.pin_cpus:
                cpu_affinity.unpin()  # or a check's threads and processes would inherit the core
            checks = _row_checks(self._runtime, target, self._inputs)
            if pending := next((each for each in checks.values() if not each.done()), None):
                pending.add_done_callback(
                    lambda _: self._bridge.post(self._guarded, self._check_rows)
                )
                return
            verdicts = {model: each.result() for model, each in checks.items()}
            if target.by_config:
                _refuse_harmful_split(verdicts, self._rows, self._contract.max_batch_size)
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
        for spec in self._target.signature.inputs:
            if (array := inputs.get(spec.name)) is None:
                continue
            tensor = self._contract.inputs[spec.name] if self._target.by_config else None
            # TensorFlow Serving checks no shape, and its own first example relies on that.
            if spec.shape and spec.shape[-1] == 1 and shape_fits(array.shape, spec.shape[:-1]):
                array, self._unwrapped = array[..., None], True
            if spec.shape is None or shape_fits(array.shape, spec.shape):
                if tensor and tensor.shape != tensor.model_shape:
                    array = reshaped(array, tensor.model_shape, tensor.shape)
            elif not (tensor and shape_fits(array.shape, tensor.shape)):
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
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._failed:
            return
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
            request.reply_through(partial(self._bridge.post, self._guarded, self._receive, request))
            if not sent:
                self._exchange.inference = request  # it is marked if the client leaves
            request.cancelled = bool(sent) and sent[0].cancelled
            sent.append(request)
            self._intake.hold_on(self._bridge.loop, request, self._fail)

    def _piece(self, start: int) -> InferRequest:
        inputs, end = dict(self._inputs), start + self._contract.max_batch_size
        if len(self._starts) > 1:
            inputs = {name: array[start:end] for name, array in inputs.items()}
        request = InferRequest(self._contract.model, self._version, inputs)
        if not self._target.by_config:
            request.signature = name = self._target.name
            if self._rows:
                request.rows = min(end, self._rows) - start
                shapes = [(key, array.shape[1:]) for key, array in inputs.items()]
                request.shape_key = ((f"signature {name}", ()), *shapes)
            elif self._contract.max_batch_size:  # it must share its batch with nothing
                request.shape_key = ((f"signature {name}, call {next(_call_numbers)}", ()),)
        return request

    def _receive(self, request: InferRequest, response: InferResponse) -> None:
        if response.error:
            self._fail(response.error)
            return
        self._answers[request] = response.outputs
        if len(self._answers) < len(self._starts):
            self._send_more()
        elif len(self._sent) > 1 and any(
            each.version != self._target.served.version for each in self._sent
        ):  # a new version went live meanwhile
            served = self._runtime.route(self._contract.model, self._version)
            self._target = replace(self._target, served=served)
            self._sent, self._answers = [], {}
            self._check_rows()
        else:
            outputs = self._joined()
            self._bridge.reply(self._exchange, outputs, self._reply, outputs)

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
            tensor = self._contract.outputs.get(name) if self._target.by_config else None
            if (
                tensor
                and tensor.shape != tensor.model_shape
                and shape_fits(array.shape, tensor.shape)
            ):
                array = reshaped(array, tensor.shape, tensor.model_shape)
            outputs[name] = array[:, 0] if self._unwrapped and array.shape[1:] == (1,) else array
        return outputs


def _row_checks(
    runtime: Runtime, target: ServedSignature, inputs: Tensors
) -> dict[str, Future[RowVerdict]]:
    """A check for each model that the rows pass through. Each runs once, off the event loop."""
    served, example = target.served, {name: array[:BATCH_ROWS] for name, array in inputs.items()}
    if target.by_config:
        for name, array in example.items():
            tensor = served.contract.inputs[name]
            example[name] = reshaped(array, tensor.shape, tensor.model_shape)
    return dict(_checks(runtime, served, example, "" if target.by_config else target.name))


def _checks(
    runtime: Runtime, served: ServedVersion, example: Tensors | None = None, signature: str = ""
) -> Iterator[tuple[str, Future[RowVerdict]]]:
    if backend := served.plan.backend:
        yield served.contract.model, start_check(served.plan.source, backend, example, signature)
    for step in map(Step.of, served.config.ensemble_scheduling.step):
        yield from _checks(runtime, runtime.route(step.model, step.version))


def _refuse_harmful_split(verdicts: dict[str, RowVerdict], rows: int, most: int) -> None:
    """A config's max_batch_size says that rows are independent, and stands unless disproved."""
    for model, verdict in verdicts.items():
        if verdict.rows in (Rows.DEPENDENT, Rows.UNSTEADY):
            raise RequestError(
                f"the request has {rows} rows, but max_batch_size is {most}, and cutting it would "
                f"change the answer: in '{model}', {verdict.reason}. Send at most {most} rows, or "
                "serve the model with max_batch_size: 0"
            )
