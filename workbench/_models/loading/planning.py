"""Works out what a written config would serve: versions, backend, full config and devices.

Planning changes nothing on disk or in the server.
"""

import io
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench._base.cpus import core_count
from workbench._base.errors import LoadError
from workbench._base.files import decode_text
from workbench._models.backends.base import (
    Accelerator,
    Autofill,
    Backend,
    Device,
    Instance,
    ModelSource,
    Placement,
)
from workbench._models.backends.formats import explaining_format
from workbench._models.backends.function import FunctionBackend
from workbench._models.backends.registry import Backends
from workbench._models.loading.devices import fit_to_devices
from workbench._models.loading.options import RuntimeOptions
from workbench._models.loading.row_check import RowVerdict, check_rows, is_recorded_independent
from workbench._models.repository import ModelFolder, select_versions
from workbench._models.repository.folders import check_repository_level
from workbench._triton.config import (
    ConfigError,
    Finding,
    ModelConfig,
    parse,
    to_text,
    validate,
    with_defaults,
    without_effect,
)
from workbench._triton.config.batching import BATCH_SIZE, has_guessed_batching, without_batching
from workbench._triton.config.findings import UnservedError, error, setting, warning
from workbench._triton.config.proto import copy_of
from workbench._triton.config.rules_tensors import unfinished_tensors
from workbench._triton.tensors import Tensors

MAX_INSTANCES = 256


@dataclass(frozen=True)
class Plan:
    """One version, ready to build."""

    source: ModelSource  # with the config that will really be served
    backend: Backend | None  # an ensemble has none
    placements: tuple[Placement, ...]
    labels: dict[str, list[str]]
    warnings: tuple[Finding, ...]
    accelerators: Mapping[Device, Accelerator] = field(default_factory=dict)
    keeps_state: bool = False  # running the model changes it
    strict_devices: bool = False  # an engine that fails is an error
    recorded: Sequence[Tensors] = ()  # inputs of recent requests, to check an engine on
    # If this plan is a fallback: the one that the config asks for, and why each engine failed.
    asked: "Plan | None" = None
    engine_failures: tuple[str, ...] = ()
    stored: tuple[Hashable, str] = (None, "")  # the folder's fingerprint and the config's text

    def load(self, placement: Placement) -> Instance:
        """One instance, from the accelerator of its device or else from the backend."""
        assert self.backend
        runtime = self.accelerators.get("cpu" if placement.gpu is None else "gpu", self.backend)
        with explaining_format(self.source.file, self.source.folder, self.backend.name):
            return runtime.load(self.source, placement)

    def differs_only_in_batching(self, other: "Plan") -> bool:
        """Whether the instances built for `other` can go on serving under this plan."""
        return (
            self.source.fingerprint == other.source.fingerprint
            and self.source.folder == other.source.folder
            and self.labels == other.labels
            and self._fixed_part() == other._fixed_part()
        )

    def _fixed_part(self) -> ModelConfig:
        config = copy_of(self.source.config)
        config.ClearField("version_policy")
        if self.backend and not config.HasField("sequence_batching"):
            config.ClearField("dynamic_batching")
            config.ClearField("instance_group")
            # Engines, buffers and CUDA graphs are made for a largest batch.
            on_gpu = any(placement.gpu is not None for placement in self.placements)
            if not (self.backend.reads_config or on_gpu):
                config.max_batch_size = min(config.max_batch_size, 1)
        return config


def plan_model(
    folder: ModelFolder,
    written: ModelConfig,
    backends: Backends,
    options: RuntimeOptions,
    text: str = "",
) -> list[Plan]:
    """Stops at the first stage that fails. The doctor runs the same stages and carries on.

    `text` is what `written` was parsed from. A comment in it marks a guessed max_batch_size.
    """
    findings = validate(written, folder.name)
    if any(finding.severity == "error" for finding in findings):
        raise ConfigError(findings)
    versions, warnings = versions_to_serve(folder, written)
    supplied = set(unfinished_tensors(written, "warning"))  # or else planning fails
    findings = [finding for finding in findings if finding not in supplied] + warnings
    findings += unused_cache(written, options) + _misnamed_config(folder)
    plans = []
    for version in versions:
        source, backend = choose_source(folder, version, written, backends)
        plan = plan_version(source, backend, options, has_guessed_batching(text))
        ignored = without_effect(written, backend.parameters if backend else frozenset())
        labels = read_labels(folder.path, plan.source.config)
        plan = replace(plan, stored=(source.fingerprint, text))
        plans.append(replace(plan, labels=labels, warnings=(*findings, *plan.warnings, *ignored)))
    return plans


def unused_cache(written: ModelConfig, options: RuntimeOptions) -> list[Finding]:
    if not written.response_cache.enable or options.cache_bytes:
        return []
    message = "response_cache has no effect: start the server with --cache-config local,size=N"
    return [warning(message, "response_cache")]


def versions_to_serve(folder: ModelFolder, written: ModelConfig) -> tuple[list[int], list[Finding]]:
    available = folder.versions()
    if not available:
        check_repository_level(folder.path)
        with explaining_format(folder.path, folder.path):
            raise LoadError(
                f"{folder.path} has no version folder; put the model in {folder.path / '1'}"
                + (" (an ensemble's is empty)" if written.HasField("ensemble_scheduling") else "")
            )
    versions = select_versions(written, available)
    if not versions:
        message = f"version_policy selects none of the stored versions, which are {available}"
        fix = setting("serve the newest version", "version_policy", None, certain=False)
        raise ConfigError([error(message, "version_policy", fix)])
    if absent := sorted(set(written.version_policy.specific.versions) - set(available)):
        message = f"version_policy lists {absent}, but the stored versions are {available}"
        return versions, [warning(message, "version_policy")]
    return versions, []


def choose_source(
    folder: ModelFolder, version: int, written: ModelConfig, backends: Backends
) -> tuple[ModelSource, Backend | None]:
    """Which file holds the version, and which backend reads it. An ensemble has neither."""
    config = copy_of(written)
    config.name = folder.name
    source = ModelSource(folder.path, version, config, folder.fingerprint(version))
    if config.HasField("ensemble_scheduling"):
        config.platform = "ensemble"
        return source, None
    with explaining_format(folder.path / str(version), folder.path):
        backend = choose_backend(config, folder.path / str(version), backends)
    backend.fill_in(config, folder.path / str(version))
    return source, backend


def choose_backend(config: ModelConfig, version_folder: Path, backends: Backends) -> Backend:
    try:
        return backends.choose(config, version_folder)
    except ConfigError as failure:
        raise UnservedError(failure.findings) from None


def plan_version(
    source: ModelSource, backend: Backend | None, options: RuntimeOptions, guessed: bool = False
) -> Plan:
    """A plan without labels. This is the stage that reads the model file."""
    if backend is None:
        return Plan(replace(source, config=with_defaults(source.config)), None, (), {}, ())
    if options.strict_config and not (source.config.input and source.config.output):
        message = "the server was told not to complete configs, so list every input and output"
        raise ConfigError([error(message)])
    completed, notices = completed_config(source, backend, options.autofill(backend.name), guessed)
    if completed.HasField("dynamic_batching") and not options.queue_delays:
        completed = copy_of(completed)
        completed.dynamic_batching.max_queue_delay_microseconds = 0
    keeps_state = backend.keeps_state(replace(source, config=completed))
    plan = fitted_plan(
        replace(source, config=completed), backend, keeps_state, options.strict_devices
    )
    return replace(plan, warnings=(*notices, *plan.warnings))


def fitted_plan(
    source: ModelSource, backend: Backend, keeps_state: bool, strict: bool = False
) -> Plan:
    """The plan for a completed config on this machine's devices."""
    fitted = fit_to_devices(source.config, backend, strict, keeps_state)
    source, placements = replace(source, config=fitted.config), _placements(fitted.config, backend)
    warnings = tuple(fitted.notices)
    return Plan(source, backend, placements, {}, warnings, fitted.accelerators, keeps_state, strict)


def _placements(config: ModelConfig, backend: Backend) -> tuple[Placement, ...]:
    groups = [group for group in config.instance_group if not group.passive]
    count = sum(group.count * max(1, len(group.gpus)) for group in groups)
    if not 0 < count <= MAX_INSTANCES:
        message = f"a model needs 1 to {MAX_INSTANCES} instances that are not passive, not {count}"
        raise UnservedError([error(message, "instance_group")])
    threads = max(1, core_count() // count) if backend.graph else 1
    return tuple(
        Placement(f"{group.name}_{index}", gpu, threads)
        for group in groups
        for index in range(group.count)
        for gpu in group.gpus or [None]
    )


def read_labels(folder: Path, config: ModelConfig) -> dict[str, list[str]]:
    return {
        output.name: read_label_file(folder, output.label_filename, index)
        for index, output in enumerate(config.output)
        if output.label_filename
    }


def read_label_file(folder: Path, name: str, output: int) -> list[str]:
    path, place = folder / name, f"output[{output}].label_filename"
    try:
        text = io.StringIO(decode_text(path.read_bytes()), newline=None).read()  # any line ends
        lines = text.removesuffix("\n").split("\n")
        return [line.rstrip(" \t") for line in lines]
    except OSError as failure:
        message = f"cannot read the label file {path}: {failure.strerror}"
        raise ConfigError([error(message, place)]) from None
    except UnicodeDecodeError:
        message = f"cannot read the label file {path}: save it as UTF-8"
        raise UnservedError([error(message, place)]) from None


def _misnamed_config(folder: ModelFolder) -> list[Finding]:
    """Notepad, for one, saves config.pbtxt.txt."""
    others = [] if folder.config_path.exists() else sorted(folder.path.glob("*.pbtxt*"))
    return [Finding("warning", f"{each.name} is not read; name it config.pbtxt") for each in others]


def completed_config(
    source: ModelSource, backend: Backend, autofill: Autofill, guessed: bool = False
) -> tuple[ModelConfig, list[Finding]]:
    """The config to serve or export, and a warning if a guessed batch axis was given up.

    Triton takes any variable first axis for a batch. That axis may as well be a picture's channels
    or a signal's time, and then merging or splitting requests would change the answers.
    `guessed` says that the written max_batch_size came from `add`, perhaps for other files.
    """
    with explaining_format(source.file, source.folder, backend.name):
        completed = backend.complete(source, autofill)
    written, size = source.config, completed.max_batch_size
    # A model.py that sets the size, and a config with a ragged input, ask for batches themselves.
    is_inferred = size and not written.max_batch_size and backend.graph
    is_doubtful = is_inferred or (guessed and not isinstance(backend, FunctionBackend))
    if not is_doubtful or any(each.allow_ragged_batch for each in written.input):
        return completed, []
    batched = replace(source, config=completed)
    if guessed and is_recorded_independent(batched):
        return completed, []
    verdict = check_rows(batched, backend)
    if verdict.independent:
        return completed, []
    if written.HasField("sequence_batching"):  # its state and controls keep their batch axis
        config = copy_of(written)
        config.max_batch_size = 1
    else:
        config = parse(without_batching(to_text(written)))
    completed = backend.complete(replace(source, config=config), replace(autofill, enabled=False))
    cause = f"the model is not batched, because {verdict.reason}. If its first axis is a batch"
    if guessed:
        advice = f"call configure(max_batch_size={size}), or delete the comment above that setting"
        return completed, [warning(f"{cause} all the same, {advice}", "max_batch_size")]
    line = f"write max_batch_size: {size}"
    fix = setting(line, "max_batch_size", size, certain=False)
    message = f"{cause} all the same, {line} in config.pbtxt"
    return completed, [warning(message, "max_batch_size", fix)]


def unbatched_note(verdict: RowVerdict) -> str:
    """For a config that was written with every axis in its dims."""
    return (
        f"The model is not batched, because {verdict.reason}. If its first axis is a batch all the "
        f"same, call configure(max_batch_size={BATCH_SIZE}). That writes "
        f"max_batch_size: {BATCH_SIZE} and dynamic_batching {{ }} in config.pbtxt, and takes that "
        "axis out of the dims."
    )
