"""The interfaces that every backend implements: Backend, Instance and Accelerator."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Protocol, TypeAlias

from prometheus_client import Metric

from workbench._base import frameworks
from workbench._base.errors import UnavailableError
from workbench._triton.config import Finding, ModelConfig, complete
from workbench._triton.messages import InferRequest, InferResponse
from workbench._triton.tensors import NamedSignature, Signature

Device: TypeAlias = Literal["gpu", "cpu"]


@dataclass(frozen=True)
class ModelSource:
    """One version of a model as it is stored."""

    folder: Path  # the model's folder, which holds config.pbtxt
    version: int
    config: ModelConfig  # `name`, `backend` and `default_model_filename` are always set
    fingerprint: Hashable = None  # differs whenever the version's files do
    staged: Path | None = None  # where the version's files are until they are published

    @property
    def file(self) -> Path:
        filename: str = self.config.default_model_filename
        return (self.staged or self.folder / str(self.version)) / filename


@dataclass(frozen=True)
class Placement:
    """Where one instance runs."""

    name: str
    gpu: int | None = None  # None is the CPU
    threads: int = 1  # its share of the CPU's cores


@dataclass(frozen=True)
class Autofill:
    """How far a config may be completed from the model."""

    enabled: bool = True
    max_batch_size: int = 4


@dataclass(frozen=True)
class StatefulSignature(Signature):
    """The signature of a model that changes its own state as it runs."""


class ServedVersion(Protocol):
    """A version that is being served."""

    decoupled: bool

    def why_unavailable(self) -> str: ...

    def says_ready(self) -> bool: ...


class Host(Protocol):
    """The server, as a model that calls other models sees it."""

    def submit(self, request: InferRequest) -> None: ...

    def route(self, name: str, version: int | None) -> ServedVersion: ...

    def load(
        self,
        name: str,
        override: ModelConfig | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> object: ...

    def unload(self, name: str, with_members: bool = False) -> None: ...


class NoHost:
    """Stands in for the server when there is none."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnavailableError("no server is running, so a model cannot call other models")

    submit = route = load = unload = _refuse


# What to give `execute`, and when the gathering and the running began.
Launch: TypeAlias = tuple[Any, int, int]


class Instance(ABC):
    """One copy of a model. One thread calls the three steps in turn for each batch.

    The steps are Triton's compute_input, compute_infer and compute_output. Whatever one of them
    raises fails the batch.
    """

    notes: Sequence[str] = ()  # sentences on how it was loaded, for the model's notices
    alert = ""  # a sentence for the notices, on a fault that it has met while serving
    # Its batches start no thread or process, which would inherit a core that it is kept on.
    may_be_pinned = False
    gpu: int | None = None  # the one that it uses from this process, if any

    @abstractmethod
    def gather(self, requests: Sequence[InferRequest]) -> Any: ...

    def launch(self, requests: Sequence[InferRequest]) -> Launch | None:
        """Gather a small batch and set it going, from any thread and without waiting, if it can.

        A model in another process then runs while the instance's own thread is still waking.
        """
        return None

    @abstractmethod
    def execute(self, gathered: Any) -> Any: ...

    @abstractmethod
    def split(
        self, result: Any, requests: Sequence[InferRequest]
    ) -> Sequence[InferResponse | None]:
        """One response for each request, checked against the config.

        None means that the instance answers that request itself, through `request.respond`.
        """

    def signatures(self) -> Mapping[str, NamedSignature]:
        """Those that a request may name, if its model file has several."""
        return {}

    def for_signature(self, name: str) -> "Instance":
        """The same copy of the model, running one of its `signatures`."""
        return self

    def count_cuda_graphs(self) -> int:
        """How many it has captured so far."""
        return 0

    def why_unavailable(self) -> str:
        """Why it would refuse a batch at the moment, if it would."""
        return ""

    def says_ready(self) -> bool:
        """The model's own verdict, if it gives one. This can take seconds."""
        return True

    def close(self) -> None:  # noqa: B027 - most instances hold only memory
        """Free what the instance holds."""

    def interrupt(self, because: str) -> bool:
        """Called from another thread: make the running batch fail, if it can, and serve on."""
        return False

    def abort(self) -> None:  # noqa: B027 - a thread cannot be stopped, only a process
        """Called from another thread when a batch has outlasted the wait at unloading."""


class Backend(ABC):
    """A model runtime. It imports its framework on first use, not with its module."""

    name: ClassVar[str]  # the config's `backend`
    platform: ClassVar[str] = ""  # the config's `platform`, where Triton has one
    filename: ClassVar[str]  # what the model file is called in a version folder
    other_files: ClassVar[Mapping[str, str]] = {}  # further names for it, each with its platform
    # The extra that installs its framework, then the modules as `frameworks.require` takes them.
    extra: ClassVar[tuple[str, ...]] = ()
    cpu_instances: ClassVar[int] = 1  # when the config gives no count
    # The config `parameters` that it reads; None if the model itself gets them all.
    parameters: ClassVar[frozenset[str] | None] = frozenset()
    # An instance only evaluates a graph: it has no side effects and shares out the CPU's cores.
    graph: ClassVar[bool] = True
    # The model itself sees the config, so a new max_batch_size needs new instances.
    reads_config: ClassVar[bool] = False
    # It reads the config's `execution_accelerators` itself: see `fit_accelerators`.
    reads_accelerators: ClassVar[bool] = False
    # Completion adds batching even to a config that lists both its inputs and its outputs.
    batches_listed: ClassVar[bool] = True
    cuda_graphs: ClassVar[bool] = False  # its GPU instances honour `optimization.cuda.graphs`

    def __init__(self) -> None:
        self._signatures: dict[Hashable, Signature] = {}
        self.row_checks: dict[Hashable, Future[Any]] = {}  # see `loading.row_check`

    @classmethod
    def files(cls) -> dict[str, str]:
        """Each name that its model file may have, with the platform. The first is preferred."""
        return {cls.filename: cls.platform, **cls.other_files} if cls.filename else {}

    @classmethod
    def fill_in(cls, config: ModelConfig, version_folder: Path) -> None:
        """Set the config's `backend`, `platform` and `default_model_filename`."""
        files = cls.files()
        names = [name for name in files if files[name] == config.platform and config.platform]
        names = names or list(files) or [""]
        written = config.default_model_filename
        if written:
            found = [name for name in names if Path(name).suffix == Path(written).suffix]
        else:
            found = [name for name in names if (version_folder / name).exists()]
        name = (found or names)[0]
        config.backend = cls.name
        config.platform = config.platform or files.get(name, cls.platform)
        config.default_model_filename = written or name

    def require(self) -> None:
        """Raise the LoadError that gives the install command, if its framework is missing."""
        if self.extra:
            frameworks.require(*self.extra)

    def complete(self, source: ModelSource, autofill: Autofill) -> ModelConfig:
        """The config, checked against the model file and filled in from it."""
        self.require()
        config = source.config
        return complete(
            config,
            self.adapt_signature(config, self._cached_signature(source)),
            default_max_batch_size=autofill.max_batch_size,
            adds_batching=autofill.enabled and self.adds_batching(config),
        )

    def _cached_signature(self, source: ModelSource) -> Signature:
        # The editor asks at each keystroke, and reading a model file is slow.
        config = source.config
        parameters = sorted((key, value.string_value) for key, value in config.parameters.items())
        key = (source.file, source.fingerprint, self.signature_key(source), *parameters)
        if key not in self._signatures or not self.graph:
            self._signatures[key] = self.describe(source)
        return self._signatures[key]

    def signature_key(self, source: ModelSource) -> Hashable:
        """What in the config, besides its parameters, changes the answer of `describe`."""
        return None

    def keeps_state(self, source: ModelSource) -> bool:
        """Whether running the model changes it, so that two copies would drift apart."""
        return False

    def scores_rows_alone(self, source: ModelSource) -> bool:
        """Whether it is certain, with no test, that no row of a batch affects another."""
        return False

    def adapt_signature(self, config: ModelConfig, signature: Signature) -> Signature:
        """The signature from `describe`, with the names and types that only the config gives."""
        return signature

    def fit_accelerators(self, config: ModelConfig, strict: bool) -> Iterable[Finding]:
        """With `reads_accelerators`: leave only the blocks that run here, and say what went."""
        return ()

    def adds_batching(self, config: ModelConfig) -> bool:
        """Whether completion may set max_batch_size and switch dynamic batching on."""
        return self.batches_listed or not (config.input and config.output)

    @abstractmethod
    def describe(self, source: ModelSource) -> Signature:
        """What the model file takes and gives, or a LoadError that says why it cannot be read."""

    @abstractmethod
    def load(self, source: ModelSource, placement: Placement) -> Instance:
        """Build one instance from a completed config, or raise LoadError."""

    def stop_loading(self, model: str | None = None) -> None:  # noqa: B027 - needs a process
        """Called from another thread: fail the loads under way, of one model or of all."""

    def metrics(self) -> Iterable[Metric]:
        """What its models report, for the metrics page."""
        return ()

    def gpus(self) -> Sequence[int]:
        """The GPUs that this runtime can use here."""
        return ()


class Accelerator(ABC):
    """It loads the instances on its kind of device. The model's own backend does all the rest."""

    device: ClassVar[Device]
    name: ClassVar[str]  # as in the config
    backends: ClassVar[tuple[str, ...]]  # those whose models it runs
    parameters: ClassVar[frozenset[str]] = frozenset()  # the keys of its block that it reads
    cuda_graphs: ClassVar[bool] = False

    @abstractmethod
    def why_unavailable(self, config: ModelConfig) -> str:
        """Why it cannot run this completed config here, if it cannot. A wrong value raises."""

    @abstractmethod
    def load(self, source: ModelSource, placement: Placement) -> Instance:
        """As `Backend.load`; `source.file` is the model in its own format."""

    def gpus(self) -> Sequence[int]:
        return ()

    def settings(self, config: ModelConfig) -> dict[str, str]:
        """The parameters in its block of the config."""
        accelerators = config.optimization.execution_accelerators
        blocks = getattr(accelerators, f"{self.device}_execution_accelerator")
        return next((dict(block.parameters) for block in blocks if block.name == self.name), {})
