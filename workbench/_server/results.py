"""The plain data that `ServerCore` returns."""

from dataclasses import dataclass

from workbench._models.backends.base import ModelSource, Placement
from workbench._models.loading.ensemble_steps import Step
from workbench._server.runtime.ensemble import Visit
from workbench._triton.config import Finding, ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.messages import InferResponse


@dataclass(frozen=True)
class ModelStatus:
    """How one model name stands at one moment."""

    name: str
    state: str  # READY, LOADING, UNLOADING or UNAVAILABLE
    reason: str
    configs: dict[int, ModelConfig]  # of the versions being served, oldest first
    version_states: dict[int, tuple[str, str]]  # the state and reason of each version ever tried
    unloaded: set[int]  # those of them that were unloaded, as opposed to failing
    error: str  # why the last load failed, if it did
    traceback: str  # of that error, if a Python model's own code raised it
    notes: list[str]  # how far a build has come, and how the instances were loaded
    warnings: list[Finding]

    @property
    def newest(self) -> ModelConfig | None:
        return self.configs[max(self.configs)] if self.configs else None


@dataclass(frozen=True)
class ServedModel:
    """One version of a model, as it is served or would be."""

    source: ModelSource
    contract: Contract
    placements: tuple[Placement, ...]  # one for each instance; an ensemble has none
    labels: dict[str, list[str]]

    @property
    def config(self) -> ModelConfig:
        return self.source.config

    @property
    def version(self) -> int:
        return self.source.version

    @property
    def decoupled(self) -> bool:
        return bool(self.config.model_transaction_policy.decoupled)

    @property
    def steps(self) -> list[Step]:
        """Those of an ensemble."""
        return [Step.of(step) for step in self.config.ensemble_scheduling.step]


@dataclass(frozen=True)
class Reply:
    """The answer to a request that entered the server directly."""

    version: int | None
    sent_ns: int
    responses: list[tuple[InferResponse, int]]  # each with the time at which it came
    visits: list[Visit | None]  # for each step of a followed ensemble, if it ran


@dataclass(frozen=True)
class BatchTimes:
    """For each batch, the nanoseconds of each run: in all, and in the model itself."""

    samples: list[list[tuple[int, int]]]
    seconds: float
    cpu_seconds: float
    callees: frozenset[str] = frozenset()  # the models that it has called
