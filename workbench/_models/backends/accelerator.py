"""The interface of an execution accelerator: another runtime that takes over some instances."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, TypeAlias

from workbench._models.backends.base import Instance, ModelSource, Placement
from workbench._triton.config import ModelConfig

Device: TypeAlias = Literal["gpu", "cpu"]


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
