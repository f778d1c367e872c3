"""What publishing needs to know of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from workbench._models.backends.base import Backend, ModelSource
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Signature, Tensors


class Trial(NamedTuple):
    """Inputs, and the live model's answers to them, both under the config's names."""

    inputs: Tensors
    answers: Tensors


class Arrival(ABC):
    original: Path | None = None  # where the user has the file, if it is only copied
    fix = "serve it as a function"  # if the saved model does not answer as the live one does

    def __init__(self, filename: str) -> None:
        self.filename = filename  # one that a backend knows, which is how that is chosen
        self.notes: list[str] = []

    @abstractmethod
    def write(self, file: Path) -> None: ...

    def signature(self, backend: Backend, source: ModelSource) -> Signature:
        """For the config of a model that has none yet."""
        return backend.adapt_signature(source.config, backend.describe(source))

    def trials(self, config: ModelConfig) -> Iterable[Trial]:
        """A file that is only copied has no live model to differ from."""
        return ()

    def example(self, config: ModelConfig) -> Tensors | None:
        """Rows that the model takes, if any are known."""
        return next((trial.inputs for trial in self.trials(config)), None)
