"""The two ways to TensorRT: a stored model.plan, and the `tensorrt` execution accelerator."""

import logging
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from time import perf_counter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from workbench._base import progress
from workbench._base.errors import LoadError, ModelError
from workbench._models.backends.base import (
    Accelerator,
    Autofill,
    Backend,
    Instance,
    ModelSource,
    Placement,
)
from workbench._models.backends.conversion import source_to_onnx
from workbench._models.backends.tensorrt import cache, cuda, library
from workbench._models.backends.tensorrt.builder import build_plan
from workbench._models.backends.tensorrt.engine import Engine
from workbench._models.backends.tensorrt.instance import TensorRTInstance
from workbench._models.backends.tensorrt.settings import PARAMETERS, BuildSettings
from workbench._triton.config import ConfigError, ModelConfig, signature_of
from workbench._triton.config.findings import UnservedError, error, quoted, setting
from workbench._triton.tensors import Signature

Result = TypeVar("Result")
_log = logging.getLogger("workbench")
_engines: WeakValueDictionary[Hashable, Engine] = WeakValueDictionary()  # those in use
_in_flight: dict[Hashable, Future[Any]] = {}


class TensorRTBackend(Backend):
    name = "tensorrt"
    platform = "tensorrt_plan"
    filename = "model.plan"
    cuda_graphs = True

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[Hashable, dict[str, int]] = {}  # the most, by plan and by profile

    def require(self) -> None:
        if why := library.why_unusable():
            message = (
                f"a TensorRT plan runs only on a GPU, and {why}. With the tensorrt accelerator, "
                "the ONNX model that the plan was built from runs anywhere"
            )
            raise UnservedError([error(message)])

    def complete(self, source: ModelSource, autofill: Autofill) -> ModelConfig:
        for index, group in enumerate(source.config.instance_group):
            if group.kind in (group.KIND_CPU, group.KIND_MODEL):
                path = f"instance_group[{index}].kind"
                fix = setting("write KIND_GPU", path, "KIND_GPU")
                raise ConfigError([error("a TensorRT plan needs KIND_GPU", path, fix)])
        super().complete(source, autofill)  # reads the plan, unless it has been read
        largest = _largest_batch(source.config, self._rows[source.file, source.fingerprint])
        # As in Triton, a plan's own limit stands in for the server's default.
        default = autofill.max_batch_size and largest
        config = super().complete(source, replace(autofill, max_batch_size=default))
        if config.max_batch_size > largest:
            message = (
                f"max_batch_size is {config.max_batch_size}, but the plan takes {largest} rows"
            )
            fix = setting(f"set max_batch_size: {largest}", "max_batch_size", largest)
            raise ConfigError([error(message, "max_batch_size", fix)])
        return config

    def describe(self, source: ModelSource) -> Signature:
        self.require()
        listed = (gpu for group in source.config.instance_group for gpu in group.gpus)
        gpu = next((gpu for gpu in listed if gpu in self.gpus()), 0)
        try:
            with cuda.on_gpu(gpu):
                signature, rows = _signature_and_rows(_stored_engine(source, gpu))
        except ModelError as failure:
            raise LoadError(str(failure)) from None
        self._rows[source.file, source.fingerprint] = rows
        return signature

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        group = placement.name.rpartition("_")[0]
        named = [
            p for each in source.config.instance_group if each.name == group for p in each.profile
        ]
        return _instance(source, placement, _stored_engine, named, may_be_half=True)

    def gpus(self) -> Sequence[int]:
        return () if library.why_unusable() else range(cuda.count_gpus())


class TensorRTAccelerator(Accelerator):
    device = "gpu"
    name = "tensorrt"
    backends = ("onnxruntime", "tensorflow")
    parameters = PARAMETERS
    cuda_graphs = True

    def why_unavailable(self, config: ModelConfig) -> str:
        settings = self.build_settings(config)  # a wrong value is an error on a laptop too
        return library.why_unusable() or _why_unsuited(config, settings)

    def build_settings(self, config: ModelConfig) -> BuildSettings:
        return BuildSettings.of(config, self.settings(config))

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        is_half = self.build_settings(source.config).precision == "FP16"
        return _instance(source, placement, self._engine, (), is_half)

    def gpus(self) -> Sequence[int]:
        return range(cuda.count_gpus())

    def _engine(self, source: ModelSource, gpu: int) -> Engine:
        settings = self.build_settings(source.config)
        machine = (library.tensorrt().__version__, cuda.gpu_name(gpu), cuda.gpu_kind(gpu))
        key = cache.key_of(source, settings, *machine)

        def make() -> Engine:  # GPUs of one kind share the build
            plan, origin = _single_flight(key, lambda: cached_plan(source, settings, key))
            return Engine(plan, origin, gpu)

        return _shared((key, gpu), make)


def cached_plan(source: ModelSource, settings: BuildSettings, key: str) -> tuple[bytes, str]:
    """The plan, built unless it is in the cache, and a few words on which it was."""
    started, engine = perf_counter(), f"The {settings.precision} engine"
    if plan := cache.read(key):
        return plan, f"{engine} came from the cache"
    title = f"Building the {settings.precision} TensorRT engine"
    _log.info("model '%s': %s", source.config.name, title)
    with progress.reported(source.folder, title) as step:
        plan = build_plan(source_to_onnx(source), settings, step)
    cache.write(key, plan)
    return plan, f"{engine} took {perf_counter() - started:.1f} s to build"


def _why_unsuited(config: ModelConfig, settings: BuildSettings) -> str:
    if config.platform == "tensorflow_graphdef":
        return "it takes SavedModels, not GraphDefs"
    tensors = signature_of(config)
    for spec in (*tensors.inputs, *tensors.outputs):
        if spec.datatype not in library.DATATYPES.values():
            return f"TensorRT has no {spec.datatype} for '{spec.name}'"
    try:
        for name, shape in settings.shapes.items():
            settings.range_of(name, shape)
    except LoadError as failure:
        return str(failure)
    return ""


def _stored_engine(source: ModelSource, gpu: int) -> Engine:
    def read() -> Engine:
        try:
            plan = source.file.read_bytes()
        except OSError as failure:
            raise LoadError(f"cannot read {source.file}: {failure.strerror}") from None
        return Engine(plan, "The engine is the stored plan", gpu)

    return _shared((source.file, source.fingerprint, gpu), read)


def _signature_and_rows(engine: Engine) -> tuple[Signature, dict[str, int]]:
    """Its signature, and the most rows that each profile lets every input have."""
    return engine.signature, {
        str(index): min(((*bounds.most, 0)[0] for bounds in ranges.values()), default=0)
        for index, ranges in enumerate(engine.profiles)
    }


def _largest_batch(config: ModelConfig, rows: dict[str, int]) -> int:
    """What every instance takes. A group that names no profile has the first."""
    for index, group in enumerate(config.instance_group):
        if unknown := [name for name in group.profile if name not in rows]:
            message = f"the plan has no profile {quoted(unknown)}; it has {quoted(rows)}"
            raise ConfigError([error(message, f"instance_group[{index}].profile")])
    groups = [group.profile or ["0"] for group in config.instance_group] or [["0"]]
    return min(max(rows[name] for name in names) for names in groups)


def _shared(key: Hashable, make: Callable[[], Engine]) -> Engine:
    def find_or_make() -> Engine:
        return _engines.get(key) or _engines.setdefault(key, make())

    return _single_flight(key, find_or_make)


def _single_flight(key: Hashable, work: Callable[[], Result]) -> Result:
    """Instances load side by side. The first does the work, and its outcome is everyone's."""
    mine: Future[Result] = Future()
    outcome: Future[Result] = _in_flight.setdefault(key, mine)
    if outcome is mine:
        try:
            mine.set_result(work())
        except BaseException as failure:
            mine.set_exception(failure)
        finally:
            del _in_flight[key]
    return outcome.result()


def _instance(
    source: ModelSource,
    placement: Placement,
    engine_for: Callable[[ModelSource, int], Engine],
    profiles: Sequence[str],
    may_be_half: bool,
) -> Instance:
    assert placement.gpu is not None
    try:
        with cuda.on_gpu(placement.gpu):
            engine = engine_for(source, placement.gpu)
            return TensorRTInstance(
                source.config, engine, [*map(int, profiles)] or [0], may_be_half
            )
    except ModelError as failure:
        raise LoadError(str(failure)) from failure
