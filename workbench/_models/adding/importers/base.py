"""The interface between one kind of model and the publisher."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from workbench._base.errors import LoadError
from workbench._models.backends.base import Backend, Instance, ModelSource
from workbench._models.loading.instances import execute
from workbench._models.loading.warmup import unanswered
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Signature, Tensors, TensorSpec, format_shape


class ModelImporter(ABC):
    """Writes one model's files, and runs the live model so that the files can be checked.

    Only `write` is required. A file that is merely copied has no live model to compare with.
    """

    fix = "serve it as a function"  # the advice if the saved model disagrees with the live one
    half_precision = False  # the live or the saved model computes in it
    checks_on_cpu = False  # wherever the config puts its instances
    needs_config = True  # if not, a folder that has no config.pbtxt gets none
    reshaped = True  # a config's `reshape` applies to what `run_saved` gives

    def __init__(self, filename: str) -> None:
        self.filename = filename  # in the version folder; it decides the backend
        self.notes: list[str] = []  # sentences for the user

    def name_tensors(self) -> Signature | None:
        """The tensors that `write` will give the model, if they are known beforehand."""
        return None

    @abstractmethod
    def write(self, source: ModelSource) -> None:
        """Write the model to `source.file`."""

    def describe(self, backend: Backend, source: ModelSource) -> Signature:
        """The written model's tensors, for a folder that has no config yet."""
        return backend.adapt_signature(source.config, backend.describe(source))

    def test_inputs(self, config: ModelConfig) -> Sequence[Tensors]:
        """Batches that the live model takes, under the config's names.

        The rows of the first also serve to check that the model can be batched.
        """
        return ()

    def run_live(self, config: ModelConfig, inputs: Tensors) -> Tensors:
        """The live model's answers to one of the test inputs, under the config's names."""
        return {}

    def run_saved(self, source: ModelSource, instance: Instance, inputs: Tensors) -> Tensors:
        """The written model's answers to one of the test inputs."""
        request = unanswered(source, inputs)
        if source.config.max_batch_size:
            request.rows = len(next(iter(inputs.values())))
        (response,), _, _ = execute(instance, [request])
        assert response
        if response.error:
            raise response.error
        return response.outputs

    def explain(self, error: LoadError, file: Path) -> LoadError:
        """The error to show when the written `file` does not load."""
        return error

    def summary(self, version: int, filename: str) -> str:
        """One sentence that says what was added."""
        return f"Added version {version} as {filename}."


def describe_tensors(tensors: Sequence[TensorSpec]) -> str:
    return ", ".join(
        f"'{tensor.name}' {tensor.datatype} {format_shape(tensor.shape or ())}"
        for tensor in tensors
    )
