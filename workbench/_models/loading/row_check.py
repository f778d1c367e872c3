"""Checks that a model answers each row of a batch as it answers that row alone.

Seeded rows of very different sizes run alone and then together, and two comparisons follow:

- A row in a batch against the same row alone. A runtime picks its kernels by the batch's size, so
  this one must allow for rounding.
- A row among other rows against the same row among copies of itself. Here the kernels are the
  same, so this one sees a far smaller leak from one row to another.

The second is repeated beside rows of huge values and of NaN, which a model may treat specially.

The rows run on a copy of the model that never serves, so they reach no statistics, trace or cache.
"""

import hashlib
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from workbench._base.cpus import core_count
from workbench._base.errors import ModelError, WorkbenchError
from workbench._base.files import file_identity, write_file
from workbench._models.backends.base import Backend, Instance, ModelSource, Placement
from workbench._models.backends.function import FunctionBackend
from workbench._models.backends.function_copy import throwaway_copy
from workbench._models.loading.agreement import (
    HALF_PRECISION_TOLERANCE,
    TOLERANCE,
    allowed_difference,
    difference_between,
    is_float,
    is_half,
    largest_value,
    only_nan,
)
from workbench._models.loading.warmup import unanswered
from workbench._models.repository.disk import walk
from workbench._triton.config import ModelConfig, with_defaults
from workbench._triton.config.completion import server_tensors
from workbench._triton.config.contract import Contract
from workbench._triton.config.findings import quoted
from workbench._triton.config.proto import copy_of
from workbench._triton.samples import sample_shape, sample_tensor
from workbench._triton.tensors import DTYPES, Array, Tensors, TensorSpec, format_shape

# How long the comparison may take once the copy has loaded. Adding a function should stay quick.
_SECONDS, _FUNCTION_SECONDS = 60, 5
_REMEMBERED = 256
_RECORD = ".rows-checked"  # hidden, so that Triton, exports and fingerprints all skip it
_RECORD_VERSION = 1  # a record of any other version only causes a new check
# Their models may need the config's device, and may be built for no more rows than it allows.
_BOUND_TO_CONFIG = ("tensorrt", "python")
_IRRELEVANT_FIELDS = """
    max_batch_size dynamic_batching instance_group version_policy optimization model_warmup
    response_cache metric_tags"""

BATCH_ROWS = 4
_ROWS = 8
_MOST_TRIES = 32
_MAX_ROW_BYTES = 32 << 20
_SAME_KERNELS = 0.01  # the share of the tolerance that is left when the batch's size is the same
_NEAR_TIES = 1e-3  # the share of a large output's classes that rounding may flip
_Range: TypeAlias = tuple[int, tuple[float, float] | None]
# A model does not say what it takes, and may refuse or saturate on some of these. Each is a limit
# for whole numbers and a span for floats, which with none are whole numbers too.
_RANGES: Sequence[_Range] = ((2, (0, 1)), (10, (-3, 3)), (100, None), (2, (-0.02, 0.02)))
_FREE_SIZES = (32, 224, 3, 1)
_HUGE_FLOAT, _HUGE_INTEGER = 10_000, 1000
_WORDS = (b"1", b"2", b"30", b"a", b"the", b"good", b"not bad", b"This is a longer sentence.")

# Runs rows as one batch, and gives each one's answer or raises. A row keeps a first axis of 1.
Runner: TypeAlias = Callable[[Sequence[Tensors]], list[Tensors]]


class Rows(Enum):
    INDEPENDENT = auto()
    DEPENDENT = auto()  # a row's answer changes with the others in its batch
    FAIL_TOGETHER = auto()  # rows that run alone give an error, or too few rows, in a batch
    UNSTEADY = auto()  # the same batch gets other answers each time
    UNTESTED = auto()


@dataclass(frozen=True)
class RowVerdict:
    rows: Rows
    reason: str = ""  # a clause about the model, for a message

    @property
    def independent(self) -> bool:
        return self.rows is Rows.INDEPENDENT


def untested(why: str) -> RowVerdict:
    return RowVerdict(Rows.UNTESTED, f"its rows could not be compared alone and together ({why})")


def check_rows(
    source: ModelSource,
    backend: Backend,
    example: Tensors | None = None,
    *,
    instance: Instance | None = None,
    half_precision: bool = False,
) -> RowVerdict:
    """Whether the rows of a batch are independent, under a completed config that batches.

    `example` holds rows that the model takes, in its own shapes. A caller that has an `instance`
    which will never serve can pass it, so that no copy is loaded.
    """
    return _start(_RowTrial(source, example, "", half_precision), backend, instance).result()


def start_check(
    source: ModelSource, backend: Backend, example: Tensors | None = None, signature: str = ""
) -> Future[RowVerdict]:
    """As `check_rows`, without waiting. `signature` names one that the config does not describe."""
    return _start(_RowTrial(source, example, signature), backend)


def record_independent(source: ModelSource) -> None:
    """Note in the version's folder that these very files passed, so that no load tests them."""
    write_file(_version_folder(source) / _RECORD, _identity(source).encode())


def is_recorded_independent(source: ModelSource) -> bool:
    """Whether the files and settings are still those that `record_independent` was called for."""
    try:
        return (_version_folder(source) / _RECORD).read_bytes() == _identity(source).encode()
    except OSError:
        return False


def _version_folder(source: ModelSource) -> Path:
    return source.staged or source.folder / str(source.version)


def _identity(source: ModelSource) -> str:
    """It survives publishing, which renames the folder, but not a write to a file or a copy."""
    files = [(path.name, file_identity(status)) for path, status in walk(_version_folder(source))]
    digest = hashlib.sha256(repr(files).encode() + _relevant_part(source.config)).hexdigest()
    return f"{_RECORD_VERSION} {digest}\n"


def _start(
    trial: "_RowTrial", backend: Backend, instance: Instance | None = None
) -> Future[RowVerdict]:
    verdict: Future[RowVerdict] = Future()
    if trial.source.fingerprint is not None:  # staged files have none
        checks, key = backend.row_checks, trial.key()
        if (known := checks.setdefault(key, verdict)) is not verdict:
            return known
        for oldest in list(checks)[:-_REMEMBERED]:
            checks.pop(oldest, None)
        verdict.add_done_callback(partial(_remember, checks, key))
    # A daemon, since a model that hangs on a test row cannot be stopped.
    work = partial(_check, trial, backend, instance, verdict)
    threading.Thread(target=work, name="workbench-row-check", daemon=True).start()
    return verdict


def _remember(
    checks: dict[Hashable, Future[RowVerdict]], key: Hashable, done: Future[RowVerdict]
) -> None:
    """Cache the verdict in a new future, as the old one's callbacks hold on to waiting requests."""
    bare: Future[RowVerdict] = Future()
    bare.set_result(done.result())
    checks[key] = bare


@dataclass(frozen=True)
class _RowTrial:
    """Runs the test rows through an instance of one model."""

    source: ModelSource
    example: Tensors | None
    signature: str
    half_precision: bool = False

    def key(self) -> Hashable:
        """The cache key, which is equal for configs that differ only in batching and instances."""
        source, rest = self.source, _relevant_part(self.source.config)
        return source.file, source.fingerprint, self.signature, self._batch_rows(), rest

    def compare(self, instance: Instance, stopped: threading.Event) -> RowVerdict:
        if self.signature:
            inputs = list(instance.signatures()[self.signature].inputs)
            instance = instance.for_signature(self.signature)
        else:
            inputs = [each.model_spec for each in Contract(self.source.config).inputs.values()]
            inputs += _sequence_inputs(self.source.config)

        def run(rows: Sequence[Tensors]) -> list[Tensors]:
            if stopped.is_set():
                raise TimeoutError
            with np.errstate(all="ignore"):  # made-up rows must not print warnings
                return self._run(instance, rows)

        # Even in FP32, TensorRT multiplies with fewer bits.
        is_coarse = self.half_precision or self.source.config.backend == "tensorrt"
        return compare_rows(
            run, inputs, self.example, batch_rows=self._batch_rows(), half_precision=is_coarse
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


def _relevant_part(config: ModelConfig) -> bytes:
    """The settings that can change a verdict."""
    config = copy_of(config)
    for field in _IRRELEVANT_FIELDS.split():
        config.ClearField(field)
    for output in config.output:
        output.ClearField("label_filename")
    if config.HasField("sequence_batching"):
        for field in ("max_sequence_idle_microseconds", "direct", "oldest"):
            config.sequence_batching.ClearField(field)
    return bytes(config.SerializeToString(deterministic=True))


def _sequence_inputs(config: ModelConfig) -> list[TensorSpec]:
    """The state and the controls that the server would add to each row."""
    dims = {state.input_name: state.dims for state in config.sequence_batching.state}
    return [
        TensorSpec(name, datatype, (-1, *dims.get(name, [1])))
        for name, datatype, path in server_tensors(config, "input")
        if path.startswith("sequence_batching")
    ]


def _check(
    trial: _RowTrial, backend: Backend, lent: Instance | None, verdict: Future[RowVerdict]
) -> None:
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
            settle(RowVerdict(Rows.UNSTEADY, "each run changes its state"))
            return
        if backend.scores_rows_alone(trial.source):
            settle(RowVerdict(Rows.INDEPENDENT))
            return
        with nullcontext(lent) if lent else closing(_load_copy(trial.source, backend)) as instance:
            timer = threading.Timer(seconds, give_up, [instance])
            timer.daemon = True
            timer.start()
            try:
                found = trial.compare(instance, stopped)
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


def compare_rows(
    run: Runner,
    inputs: Sequence[TensorSpec],
    example: Tensors | None = None,
    *,
    batch_rows: int = BATCH_ROWS,
    half_precision: bool = False,
) -> RowVerdict:
    """`inputs` have the batch axis first. `example` holds rows that the model is known to take."""
    try:
        rows, alone = _rows_that_run(run, inputs, example)
    except WorkbenchError as error:
        return untested(_first_line(error))
    is_coarse = half_precision or any(map(is_half, (*rows[0].values(), *alone[0].values())))
    comparer = _RowComparer(alone, HALF_PRECISION_TOLERANCE if is_coarse else TOLERANCE)
    unsteady: list[str] = []
    try:
        for batch, together, changed in _batches(run, rows, alone, batch_rows, comparer):
            if not set(changed) - set(unsteady):
                continue
            for first, again in zip(together, run(batch), strict=True):
                unsteady += [n for n in comparer.leaked(first, again) if n not in unsteady]
            if dependent := [name for name in changed if name not in unsteady]:
                reason = f"a row's {quoted(dependent)} changes with the other rows in its batch"
                return RowVerdict(Rows.DEPENDENT, reason)
    except WorkbenchError as error:
        reason = f"rows that run alone fail in a batch of {batch_rows} ({_first_line(error)})"
        return RowVerdict(Rows.FAIL_TOGETHER, reason)
    if unsteady:
        reason = f"the same input gives {quoted(unsteady)} other values each time"
        return RowVerdict(Rows.UNSTEADY, reason)
    if not any(comparer.leaked(alone[0], other) for other in alone[1:]):
        return untested("every test row got the same answer")
    if blank := [name for name in alone[0] if all(only_nan(each[name]) for each in alone)]:
        return untested(f"{quoted(blank)} was NaN for every test row")
    return RowVerdict(Rows.INDEPENDENT)


class _RowComparer:
    """Names the outputs in which two answers to one row differ by more than rounding explains."""

    def __init__(self, alone: Sequence[Tensors], tolerance: float) -> None:
        self._tolerance = tolerance
        # An answer that cancels to nearly 0 keeps the rounding of the usual ones.
        self._usual = {
            name: float(np.median([largest_value(each[name]) for each in alone]))
            for name in alone[0]
        }

    def changed(self, alone: Sequence[Tensors], together: Sequence[Tensors]) -> list[str]:
        pairs = list(zip(alone, together, strict=True))
        return [
            name
            for name in self._usual
            if not all(self._close(name, one[name], other[name]) for one, other in pairs)
        ]

    def _close(self, name: str, one: Array, other: Array) -> bool:
        if one.shape == other.shape and not is_float(one):
            return bool(np.count_nonzero(one != other) <= _NEAR_TIES * one.size)
        allowed = max(allowed_difference(one, self._tolerance), self._tolerance * self._usual[name])
        return difference_between(one, other) <= allowed

    def leaked(self, one: Tensors, other: Tensors) -> list[str]:
        share = self._tolerance * _SAME_KERNELS
        return [
            name
            for name, usual in self._usual.items()
            if difference_between(one[name], other[name])
            > share * max(usual, largest_value(one[name]))
        ]


def _batches(
    run: Runner, rows: list[Tensors], alone: list[Tensors], size: int, comparer: _RowComparer
) -> Iterator[tuple[list[Tensors], list[Tensors], list[str]]]:
    """Run each test batch. Yields its rows, their answers, and the outputs that changed in it."""
    for start in range(0, len(rows), size):
        picked = [index % len(rows) for index in range(start, start + size)]
        batch = [rows[index] for index in picked]
        together = run(batch)
        changed = comparer.changed([alone[index] for index in picked], together)
        changed += comparer.leaked(run(batch[:1] * size)[0], together[0])
        yield batch, together, list(dict.fromkeys(changed))
    for extreme in _extreme_rows(batch[0]):
        try:
            run([extreme])
        except WorkbenchError:  # a model need not take such a row
            continue
        # It takes the first place in the last batch, so every row keeps its place and its kernels.
        mixed = [extreme, *batch[1:]]
        expected, answers = [run([extreme] * size)[0], *together[1:]], run(mixed)
        changed = [name for names in map(comparer.leaked, expected, answers) for name in names]
        yield mixed, answers, list(dict.fromkeys(changed))


def _extreme_rows(row: Tensors) -> Iterator[Tensors]:
    """The row with huge floats, with a NaN, and with huge integers, where it has such inputs."""
    if floats := {name: array for name, array in row.items() if is_float(array)}:
        yield row | {name: np.full_like(array, _HUGE_FLOAT) for name, array in floats.items()}
        holed = {name: array.copy() for name, array in floats.items()}
        for array in holed.values():
            array.flat[:1] = np.nan
        yield row | holed
    if integers := {name: array for name, array in row.items() if array.dtype.kind in "iu"}:
        yield row | {
            name: np.full_like(array, min(_HUGE_INTEGER, np.iinfo(array.dtype).max))
            for name, array in integers.items()
        }


def _rows_that_run(
    run: Runner, inputs: Sequence[TensorSpec], example: Tensors | None
) -> tuple[list[Tensors], list[Tensors]]:
    """At least two rows of one shape, and the answer to each alone."""
    if not inputs:
        raise WorkbenchError("it has no inputs")
    failures = []
    for specs, given in _layouts(inputs, example):
        size = sum(math.prod(spec.shape or ()) * DTYPES[spec.datatype].itemsize for spec in specs)
        if size > _MAX_ROW_BYTES:
            failures.append(WorkbenchError(f"a row takes over {_MAX_ROW_BYTES >> 20} MiB"))
            continue
        rows, answers, ranges = [], [], list(_RANGES)
        tries = itertools.chain(((row, None) for row in given), _seeded_rows(specs, ranges))
        for row, used in itertools.islice(tries, _MOST_TRIES):
            try:
                answers += run([row])
                rows.append(row)
            except WorkbenchError as error:
                failures.append(error)
                if used:
                    ranges.remove(used)
            # More rows are tried while every answer is the same, as a class often is.
            if len(rows) >= _ROWS and any(_differ(answers[0], each) for each in answers[1:]):
                break
        if len(rows) > 1:
            return rows, answers
    raise failures[0]


def _layouts(
    inputs: Sequence[TensorSpec], example: Tensors | None
) -> Iterator[tuple[list[TensorSpec], list[Tensors]]]:
    """The shapes of one row, likeliest first, each with the example's rows that have them."""
    if example:
        count = min(_ROWS // 2, *map(len, example.values()))
        given = [{name: each[at : at + 1] for name, each in example.items()} for at in range(count)]
        sent = [spec for spec in inputs if spec.name in example]
        yield [TensorSpec(s.name, s.datatype, (1, *example[s.name].shape[1:])) for s in sent], given
    for shapes in dict.fromkeys(
        tuple(tuple(sample_shape(spec, 1, size)) for spec in inputs) for size in _FREE_SIZES
    ):
        pairs = zip(inputs, shapes, strict=True)
        yield [TensorSpec(spec.name, spec.datatype, shape) for spec, shape in pairs], []


def _seeded_rows(
    specs: Sequence[TensorSpec], ranges: Sequence[_Range]
) -> Iterator[tuple[Tensors, _Range]]:
    """From each range in turn, for as long as the caller leaves one in `ranges`."""
    random = np.random.default_rng(0)
    while ranges:
        for limit, span in list(ranges):
            row = {
                spec.name: sample_tensor(
                    random, spec.datatype, spec.shape or (), words=_WORDS, limit=limit, span=span
                )
                for spec in specs
            }
            yield row, (limit, span)


def _differ(one: Tensors, other: Tensors) -> bool:
    return any(difference_between(array, other[name]) for name, array in one.items())


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
