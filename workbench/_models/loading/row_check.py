"""Runs the comparison of rows on a throwaway copy of a model, and remembers the verdict.

The copy belongs to no served version, so its batches reach no statistics, trace or cache.
"""

import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from workbench._base.cpus import core_count
from workbench._base.errors import ModelError, WorkbenchError
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._models.backends.function import FunctionBackend, throwaway_copy
from workbench._models.loading.row_comparison import (
    BATCH_ROWS,
    Rows,
    RowVerdict,
    compare_rows,
    untested,
)
from workbench._models.loading.warmup import unanswered
from workbench._triton.config import ModelConfig, with_defaults
from workbench._triton.config.completion import server_tensors
from workbench._triton.config.contract import Contract
from workbench._triton.config.proto import copy_of
from workbench._triton.tensors import Tensors, TensorSpec, format_shape

# How long the comparison may take once the copy has loaded. Adding a function should stay quick.
_SECONDS, _FUNCTION_SECONDS = 60, 5
_REMEMBERED = 256
# Their models may need the config's device, and may be built for no more rows than it allows.
_BOUND_TO_CONFIG = ("tensorrt", "python")
_IRRELEVANT_FIELDS = """
    max_batch_size dynamic_batching instance_group version_policy optimization model_warmup
    response_cache metric_tags"""

KEEPS_STATE = RowVerdict(Rows.UNSTEADY, "each run changes its state")


def check_rows(source: ModelSource, backend: Backend, example: Tensors | None = None) -> RowVerdict:
    """Whether the rows of a batch leave each other alone, under a completed config that batches.

    `example` holds rows that the model takes, in its own shapes.
    """
    return start_check(source, backend, example).result()


def start_check(
    source: ModelSource, backend: Backend, example: Tensors | None = None, signature: str = ""
) -> Future[RowVerdict]:
    """The same without waiting. `signature` names one that the config does not describe."""
    trial = RowTrial(source, example, signature)
    verdict: Future[RowVerdict] = Future()
    if source.fingerprint is not None:  # staged files have none
        checks, key = backend.row_checks, trial.key()
        if (known := checks.setdefault(key, verdict)) is not verdict:
            return known
        for oldest in list(checks)[:-_REMEMBERED]:
            checks.pop(oldest, None)
        verdict.add_done_callback(partial(_remember, checks, key))
    # A daemon, since a model that hangs on a test row cannot be stopped.
    work = partial(_check, trial, backend, verdict)
    threading.Thread(target=work, name="workbench-row-check", daemon=True).start()
    return verdict


def _remember(
    checks: dict[Hashable, Future[RowVerdict]], key: Hashable, done: Future[RowVerdict]
) -> None:
    """In a new future, since one keeps its callbacks, and with them the requests that waited."""
    bare: Future[RowVerdict] = Future()
    bare.set_result(done.result())
    checks[key] = bare


@dataclass(frozen=True)
class RowTrial:
    """How to put rows to the instances of one model."""

    source: ModelSource
    example: Tensors | None = None
    signature: str = ""

    def key(self) -> Hashable:
        """Equal for configs that differ only in how requests are batched and spread."""
        source, config = self.source, copy_of(self.source.config)
        for field in _IRRELEVANT_FIELDS.split():
            config.ClearField(field)
        for output in config.output:
            output.ClearField("label_filename")
        if config.HasField("sequence_batching"):
            for field in ("max_sequence_idle_microseconds", "direct", "oldest"):
                config.sequence_batching.ClearField(field)
        rest = config.SerializeToString(deterministic=True)
        return source.file, source.fingerprint, self.signature, self._batch_rows(), rest

    def compare(
        self,
        instance: Instance,
        *,
        half_precision: bool = False,
        stopped: threading.Event | None = None,
    ) -> RowVerdict:
        """Run the comparison on an instance that will never serve."""
        if self.signature:
            inputs = list(instance.signatures()[self.signature].inputs)
            instance = instance.for_signature(self.signature)
        else:
            ports = Contract(self.source.config).inputs
            inputs = [TensorSpec(name, p.datatype, p.model_shape) for name, p in ports.items()]
            inputs += _sequence_inputs(self.source.config)

        def run(rows: Sequence[Tensors]) -> list[Tensors]:
            if stopped and stopped.is_set():
                raise TimeoutError
            return self._run(instance, rows)

        return compare_rows(
            run, inputs, self.example, batch_rows=self._batch_rows(), half_precision=half_precision
        )

    def _batch_rows(self) -> int:
        config = self.source.config
        most = max(2, config.max_batch_size) if config.backend in _BOUND_TO_CONFIG else BATCH_ROWS
        return min(BATCH_ROWS, most)

    def _run(self, instance: Instance, rows: Sequence[Tensors]) -> list[Tensors]:
        # A model.py gets the requests one by one, so its rows meet only within a request.
        if self.source.config.backend != "python" or len(rows) == 1:
            return self._answers(instance, rows, 1)
        stacked = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        [answer] = self._answers(instance, [stacked], len(rows))
        return [
            {name: each[at : at + 1] for name, each in answer.items()} for at in range(len(rows))
        ]

    def _answers(self, instance: Instance, inputs: Sequence[Tensors], rows: int) -> list[Tensors]:
        # Copies, since a model may write to its input.
        requests = [
            unanswered(self.source, {name: array.copy() for name, array in each.items()})
            for each in inputs
        ]
        for request in requests:
            request.rows = rows
        try:
            responses = instance.split(instance.execute(instance.gather(requests)), requests)
        except WorkbenchError:
            raise
        except BaseException as error:  # the model's own code runs here, even its sys.exit
            raise ModelError(f"the model raised {type(error).__name__}: {error}") from error
        answers = []
        for response in responses:
            if response is None or response.error:
                raise (response and response.error) or ModelError("the model is decoupled")
            for name, array in response.outputs.items():
                if array.shape[:1] != (rows,):
                    shape = format_shape(array.shape)
                    raise ModelError(f"'{name}' has the shape {shape} for a batch of {rows}")
            answers.append(response.outputs)
        return answers


def _sequence_inputs(config: ModelConfig) -> list[TensorSpec]:
    """The state and the controls that the server would add to each row."""
    dims = {state.input_name: state.dims for state in config.sequence_batching.state}
    return [
        TensorSpec(name, datatype, (-1, *dims.get(name, [1])))
        for name, datatype, path in server_tensors(config, "input")
        if path.startswith("sequence_batching")
    ]


def _check(trial: RowTrial, backend: Backend, verdict: Future[RowVerdict]) -> None:
    stopped = threading.Event()
    seconds = _FUNCTION_SECONDS if isinstance(backend, FunctionBackend) else _SECONDS

    def settle(found: RowVerdict) -> None:
        with suppress(InvalidStateError):  # the time ran out first
            verdict.set_result(found)

    def give_up(instance: Instance) -> None:
        stopped.set()
        settle(untested(f"that takes over {seconds} s"))
        instance.abort()

    try:
        if backend.keeps_state(trial.source):
            settle(KEEPS_STATE)
            return
        if backend.scores_rows_alone(trial.source):
            settle(RowVerdict(Rows.INDEPENDENT))
            return
        with closing(_load_copy(trial.source, backend)) as instance:
            timer = threading.Timer(seconds, give_up, [instance])
            timer.daemon = True
            timer.start()
            try:
                # Even in FP32, TensorRT multiplies with fewer bits.
                is_half = backend.name == "tensorrt"
                found = trial.compare(instance, half_precision=is_half, stopped=stopped)
            finally:
                timer.cancel()
                timer.join()
    except BaseException as error:  # whoever waits needs a verdict, whatever a framework raises
        found = untested(str(error).partition("\n")[0])
    settle(found)


def _load_copy(source: ModelSource, backend: Backend) -> Instance:
    config = copy_of(source.config)
    if isinstance(backend, FunctionBackend):
        function, signature = backend.find(source)
        backend, copy = FunctionBackend(), replace(function, call=throwaway_copy(function.call))
        backend.register(config.name, source.version, copy, signature)
    # On the CPU if it can be, since on a GPU an id that is out of range disables the whole process.
    stays = backend.name in _BOUND_TO_CONFIG
    if not stays:
        config.ClearField("instance_group")
        config.ClearField("optimization")
    config = with_defaults(config, gpus=backend.gpus() if stays else ())
    group = config.instance_group[0]
    placement = Placement(f"{group.name}_0", next(iter(group.gpus), None), core_count())
    return backend.load(replace(source, config=config), placement)
