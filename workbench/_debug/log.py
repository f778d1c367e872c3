"""What `model.logs()` returns: a model's output, and its recent requests to send again or save."""

import json
import logging
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from workbench._base.display import ShownAsTable, Table, note, table, tag, to_html
from workbench._base.errors import NotFoundError, RequestError, WorkbenchError
from workbench._base.files import as_output_path, write_file
from workbench._debug.tensor_display import type_and_shape
from workbench._models.backends.python.backend import LogLine
from workbench._server import KEPT_BATCHES, KEPT_BYTES, KeptBatch, ServerCore
from workbench._triton.client import Endpoint, InferResult, curl_start, http, version_number
from workbench._triton.config.contract import Contract, reshaped
from workbench._triton.messages import InferRequest, Parameters, read_scheduling_parameters
from workbench._triton.tensors import Array, Tensors, datatype_of, to_raw

_BINARY_ONLY = ("FP16", "BF16")
_SHOWN_LINES = 20
_SHOWN_FAILURES = 3
_SHOWN_REQUESTS = 5


@dataclass(frozen=True, repr=False)
class SavedRequest(ShownAsTable):
    """A request that was written to the file `path`. `curl` is the command that sends it."""

    path: Path
    curl: str  # the command that sends it

    def _table(self) -> Table:
        return Table([], [], f"Saved {self.path}. To send it:", [self.curl])


class Capture(ShownAsTable):
    """One recent request, to inspect, `send` again or `save`.

    `inputs`, `id` and `parameters` are as the client sent them. `time`, `version` and `batch` say
    when and where it ran. `error` and `traceback` are empty if it succeeded.
    """

    def __init__(
        self, core: ServerCore, endpoint: Endpoint, model: str, kept: KeptBatch, index: int
    ) -> None:
        self._core, self._endpoint, self._model = core, endpoint, model
        self._kept, self._index = kept, index
        self._given, self.id, self._outputs, parameters, _ = kept.requests[index]
        self.parameters = dict(parameters)
        self.batch, self.time, self.version = kept.number, kept.time, kept.version
        self.error = kept.errors[index] if kept.errors else ""
        self.traceback = kept.traceback if self.error else ""

    @property
    def inputs(self) -> Tensors:
        """Copies of the arrays that the client sent."""
        if self._kept.too_large:
            raise WorkbenchError(
                f"the inputs of batch {self.batch} were not kept, because it held more than "
                f"{KEPT_BYTES >> 20} MiB; send a smaller request that shows the same thing"
            )
        return {name: array.copy() for name, array in self._as_sent().items()}

    def send(self, *, version: int | None = None) -> InferResult | list[InferResult]:
        """Send the request again and return the result, or a list of them from a decoupled model.

        `version` defaults to the newest.
        """
        version = version_number(version)
        request = self._request(version)
        decoupled = request.streaming = self._core.served(self._model, version).decoupled
        reply, results = self._core.infer(request), []
        for response, at_ns in reply.responses:
            if response.error:
                raise response.error
            if response.outputs or not decoupled:
                outputs = {name: array.copy() for name, array in response.outputs.items()}
                elapsed_ms = (at_ns - reply.sent_ns) / 1e6
                results.append(InferResult(outputs, self._model, reply.version, elapsed_ms))
        return results if decoupled else results[0]

    def save(self, path: str | os.PathLike[str] | None = None) -> SavedRequest:
        """Write the request as a body for the infer route, and return the `SavedRequest`.

        `path` defaults to a new input.json in the current folder. JSON cannot hold FP16, BF16 or
        bytes that are not UTF-8, so a request with those is saved as input.bin.
        """
        header, binary = self._body()
        if path is None:
            suffix = ".bin" if binary else ".json"
            names = (Path(f"input{f'-{n}' * (n > 1)}{suffix}") for n in count(1))
            path = next(name for name in names if not name.exists())
        file = as_output_path(path).absolute()
        if binary and file.suffix == ".json":
            raise RequestError(
                "JSON cannot hold this request's FP16, BF16 or raw bytes; "
                f"save it as {file.with_suffix('.bin').name}"
            )
        write_file(file, header + binary)
        words = ["--data-binary", f"@{file}"]
        if binary:
            words += ["-H", f"{http.JSON_LENGTH}: {len(header)}"]
        return SavedRequest(file, f"{curl_start(self._endpoint, self._model)} {shlex.join(words)}")

    def _as_sent(self) -> Tensors:
        if (contract := self._kept.contract) is None:
            return self._given
        ports = contract.inputs
        return {
            name: reshaped(array, port.model_shape, port.shape)
            for name, array in self._given.items()
            if (port := ports.get(name))
        }

    def _requested_outputs(self) -> dict[str, Parameters]:
        """The outputs that it named, without how they were to travel."""
        return {
            name: {key: value for key, value in asked.items() if key == "classification"}
            for name, asked in self._outputs.items()
        }

    def _request(self, version: int | None) -> InferRequest:
        return InferRequest(
            self._model,
            version,
            self.inputs,
            self.id,
            self._requested_outputs(),
            dict(self.parameters),
        )

    def _for_model(self, contract: Contract, version: int) -> InferRequest:
        """As a model with this contract gets it, with the sequence inputs that it had."""
        request = self._request(version)
        added = {n: array.copy() for n, array in self._given.items() if n not in request.inputs}
        read_scheduling_parameters(request)
        contract.accept(request)
        request.inputs |= added
        request.queued_ns = int(self._is_from_client)
        return request

    @property
    def _is_from_client(self) -> bool:
        """False for the padding of an empty sequence slot. A refused request was never queued."""
        return len(self._kept.requests) == 1 or bool(self._kept.requests[self._index][-1])

    def _body(self) -> tuple[bytes, bytes]:
        document: dict[str, Any] = {"id": self.id} if self.id else {}
        if self.parameters:
            document["parameters"] = self.parameters
        document["inputs"], raws = [], []
        for name, array in self.inputs.items():
            if (values := _json_values(array)) is None:
                raws.append(to_raw(array))
                data: dict[str, Any] = {"parameters": {"binary_data_size": len(raws[-1])}}
            else:
                data = {"data": values}
            document["inputs"].append(http.describe(name, array) | data)
        ports = self._kept.contract.outputs if self._kept.contract else {}
        halves = [name for name, port in ports.items() if port.datatype in _BINARY_ONLY]
        outputs = self._requested_outputs() or {name: {} for name in (ports if halves else ())}
        for name, asked in outputs.items():
            asked |= {"binary_data": True} if name in halves and not asked else {}
            described = {"name": name, "parameters": asked} if asked else {"name": name}
            document.setdefault("outputs", []).append(described)
        return json.dumps(document, ensure_ascii=False).encode() + b"\n", b"".join(raws)

    def _layout(self) -> str:
        if self._kept.too_large:
            return "too large to keep"
        return ", ".join(
            f"{name} {type_and_shape(array)}" for name, array in self._as_sent().items()
        )

    def _table(self) -> Table:
        tensors = InferResult(self._as_sent(), self._model, self.version, 0)._table().rows
        title = f"{self._model}, version {self.version}, batch {self.batch}, at {clock(self.time)}"
        notes = [self.error or self._layout() * self._kept.too_large]
        return Table(("Input", "Datatype", "Shape", "Values"), tensors, title, notes)


def clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def _json_values(array: Array) -> list[Any] | None:
    """None if JSON cannot hold them. NaN and Infinity go bare, which Triton takes."""
    if datatype_of(array.dtype) in _BINARY_ONLY:
        return None
    values: list[Any] = array.ravel().tolist()
    try:
        return [item.decode() for item in values] if array.dtype == object else values
    except UnicodeDecodeError:
        return None


class Log:
    """A model's output and recent requests, from `model.logs()`. It is always up to date."""

    def __init__(self, core: ServerCore, endpoint: Endpoint, name: str) -> None:
        self._core, self._endpoint, self._name = core, endpoint, name

    @property
    def lines(self) -> list[LogLine]:
        """A Python model's prints and logs, oldest first: `time`, `level`, `instance`, `text`."""
        return self._core.log_lines(self._name)

    @property
    def requests(self) -> list[Capture]:
        """The requests of the most recent batches, newest first, each as a `Capture`."""
        return [
            each
            for batch in self._core.recent_batches(self._name)
            for each in self._client_requests(batch)
        ]

    @property
    def failures(self) -> list[Capture]:
        """Requests that failed or were refused, newest first. A repeated failure appears once."""
        batches = self._core.failed_batches(self._name)
        return [each for batch in batches for each in self._client_requests(batch) if each.error]

    @property
    def load_error(self) -> str:
        """Why the last load failed, with a Python model's traceback; empty if it did not."""
        return "\n".join(filter(None, self._load_failure()))

    def _load_failure(self) -> tuple[str, str]:
        status = self._core.status(self._name)
        return status.error, status.traceback

    def _captures(self, batch: KeptBatch) -> list[Capture]:
        return [
            Capture(self._core, self._endpoint, self._name, batch, index)
            for index in range(len(batch.requests))
        ]

    def _client_requests(self, batch: KeptBatch) -> list[Capture]:
        return [each for each in reversed(self._captures(batch)) if each._is_from_client]

    def _problems(self) -> list[tuple[str, str]]:
        """The message and the traceback of the load's failure and of the latest failed batches."""
        message, traceback = self._load_failure()
        problems = [(f"The last load failed: {message}", traceback)] if message else []
        for batch in self._core.failed_batches(self._name)[:_SHOWN_FAILURES]:
            times = f", {batch.repeats} times" * (batch.repeats > 1)
            heading = f"{'Refused' if batch.refused else 'Failed'} at {clock(batch.time)}{times}"
            problems.append((f"{heading}: {next(filter(None, batch.errors))}", batch.traceback))
        return problems

    def _output(self) -> str:
        # An error's later lines are its traceback, which is shown with the failure.
        texts = [
            (line.time, line.text if line.level < logging.ERROR else line.text.partition("\n")[0])
            for line in self.lines[-_SHOWN_LINES:]
        ]
        return "\n".join(f"{clock(time)}  {text}" for time, text in texts)

    def _table(self) -> Table:
        rows: Sequence[Sequence[str]] = [
            (str(each.batch), clock(each.time), each._layout(), "failed" if each.error else "")
            for each in self.requests[:_SHOWN_REQUESTS]
        ]
        header = ("Batch", "Time", "Inputs", "") if rows else ()
        return Table(header, rows, "" if rows else "No request has reached the model yet.")

    def __repr__(self) -> str:
        problems = ["\n".join(filter(None, problem)).rstrip() for problem in self._problems()]
        parts = [f"Log of {self._name}", *problems, self._output(), self._table().text()]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        requests, output = self._table(), self._output()
        return to_html(
            tag("b", f"Log of {self._name}"),
            (note("error", words, code and tag("pre", code)) for words, code in self._problems()),
            output and tag("pre", output),
            requests.title or table(requests.header, [list(map(str, r)) for r in requests.rows]),
        )

    def _batch(self, wanted: Capture | int | None) -> KeptBatch:
        """The batch that `debug` is to replay."""
        if isinstance(wanted, Capture):
            if wanted._model != self._name:
                raise RequestError(f"that request was sent to '{wanted._model}'; debug that model")
            return wanted._kept
        failures, recent = (
            self._core.failed_batches(self._name),
            self._core.recent_batches(self._name),
        )
        if wanted is None:
            batches = [each for each in failures if not each.refused] or recent or failures
            if not batches:
                raise NotFoundError(f"'{self._name}' has had no request yet; send one with infer()")
            return batches[0]
        if type(wanted) is not int:
            raise RequestError(
                f"debug() takes a request from logs() or a batch's number, not a "
                f"{type(wanted).__name__}; send new inputs with infer() first"
            )
        for batch in (*failures, *recent):
            if batch.number == wanted:
                return batch
        raise NotFoundError(
            f"batch {wanted} of '{self._name}' is not among the last {KEPT_BATCHES} batches or "
            "failures; logs() shows those"
        )
