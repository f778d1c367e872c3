"""The PyTorch backend, and its instances, which turn named arrays into a program's arguments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from workbench._base import cuda_context
from workbench._base.cpus import core_count
from workbench._base.errors import ModelError, WorkbenchError
from workbench._models.backends.arrays import ArrayInstance, as_text
from workbench._models.backends.base import (
    Autofill,
    Instance,
    ModelSource,
    Placement,
    StatefulSignature,
)
from workbench._models.backends.bindings import as_bindings, by_position, declared, positions
from workbench._models.backends.out_of_process import OutOfProcessBackend
from workbench._models.backends.parameters import count_parameter, flag_parameter
from workbench._models.backends.pytorch.cuda import StreamRunner, release_memory
from workbench._models.backends.pytorch.programs import Script, cause_of, kind_of, open_program
from workbench._triton.config import ModelConfig
from workbench._triton.config.findings import quoted
from workbench._triton.tensors import DTYPES, Array, Signature, Tensors, as_bytes_tensor

PARAMETERS = frozenset({"DISABLE_OPTIMIZED_EXECUTION", "INFERENCE_MODE", "INTRA_OP_THREAD_COUNT"})


class PyTorchBackend(OutOfProcessBackend):
    """Loading a .pt2 imports compilers that can crash beside TensorFlow, so it gets a process.

    TorchScript stays in the server's, where the streams of its instances can overlap, unless it
    captures CUDA graphs. A capture that fails leaves PyTorch's random generator and its allocator
    in capture mode, for the user's own code too.
    """

    name = "pytorch"
    platform = "pytorch_libtorch"
    filename = "model.pt"
    other_files: ClassVar = {"model.pt2": "torch_aoti"}
    extra = ("torch",)
    batches_listed = False
    parameters = PARAMETERS
    cuda_graphs = True

    def complete(self, source: ModelSource, autofill: Autofill) -> ModelConfig:
        Settings.of(source.config)  # so that a bad parameter shows while it is edited
        return super().complete(source, autofill)

    def describe(self, source: ModelSource) -> Signature:
        if kind_of(source.file) is not Script:
            return super().describe(source)
        self._gpus = self.gpus_in_child()
        return self.describe_in_child(source)

    def keeps_state(self, source: ModelSource) -> bool:
        return isinstance(self._cached_signature(source), StatefulSignature)

    def adapt_signature(self, config: ModelConfig, signature: Signature) -> Signature:
        return Signature(
            by_position(config, "input", as_bindings(signature.inputs)),
            by_position(config, "output", as_bindings(signature.outputs)),
        )

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        if kind_of(source.file) is not Script or source.config.optimization.cuda.graphs:
            return super().load(source, placement)
        import torch

        # The thread count is the whole process's, so it is lowered only to a container's quota.
        threads = core_count() if torch.get_num_threads() > core_count() else 0
        return TorchInstance(source, placement.gpu, threads)

    @classmethod
    def describe_in_child(cls, source: ModelSource) -> Signature:
        program = open_program(source.file, None)
        signature = program.signature()
        kind = StatefulSignature if program.keeps_state() else Signature
        return kind(signature.inputs, signature.outputs)

    @classmethod
    def load_in_child(cls, source: ModelSource, placement: Placement) -> ArrayInstance:
        return TorchInstance(source, placement.gpu, placement.threads)

    @classmethod
    def gpus_in_child(cls) -> Sequence[int]:
        import torch

        return range(torch.cuda.device_count() if torch.cuda.is_available() else 0)


@dataclass(frozen=True)
class Settings:
    optimized: bool
    inference_mode: bool
    threads: int

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        return cls(
            not flag_parameter(config, "DISABLE_OPTIMIZED_EXECUTION"),
            flag_parameter(config, "INFERENCE_MODE", default=True),
            count_parameter(config, "INTRA_OP_THREAD_COUNT"),
        )


class TorchInstance(ArrayInstance):
    def __init__(self, source: ModelSource, gpu: int | None, default_threads: int) -> None:
        import torch

        config = source.config
        super().__init__(config)
        self._torch, self._settings, self.gpu = torch, Settings.of(config), gpu
        if threads := self._settings.threads or default_threads:
            torch.set_num_threads(threads)
        self._program: Any = open_program(source.file, "cpu" if gpu is None else f"cuda:{gpu}")
        signature = self._program.signature()
        bindings = as_bindings(signature.inputs)
        self._takes_dict = bool(bindings and bindings[0].many)
        self._inputs = positions(list(declared(config, "input")), bindings)
        names, bindings = list(declared(config, "output")), as_bindings(signature.outputs)
        self._outputs = positions(names, bindings)
        self._by_key = any(binding.many for binding in bindings) and not all(
            "__" in name for name in names
        )
        graphs = config.optimization.cuda.graphs
        self._on_gpu = None if gpu is None else StreamRunner(self._call, gpu, graphs)

    def execute(self, inputs: Tensors) -> Tensors:
        torch, settings = self._torch, self._settings
        mode = torch.inference_mode if settings.inference_mode else torch.no_grad
        tensors = {name: self._as_tensor(name, array) for name, array in inputs.items()}
        try:
            with mode(), torch.jit.optimized_execution(settings.optimized):
                results = self._on_gpu.run(tensors) if self._on_gpu else self._call(tensors)
        except WorkbenchError:
            raise
        except Exception as error:
            raise ModelError(f"PyTorch failed: {cause_of(error)}") from error
        return {name: self._as_array(value) for name, value in results.items()}

    def count_cuda_graphs(self) -> int:
        return len(self._on_gpu.graphs) if self._on_gpu else 0

    def close(self) -> None:
        self._program = None
        self._on_gpu = None  # which frees any graphs
        if self.gpu is not None and not cuda_context.why_lost():
            release_memory()

    def _call(self, tensors: dict[str, Any]) -> dict[str, Any]:
        by_position = {self._inputs[name]: tensor for name, tensor in tensors.items()}
        result = self._program({0: tensors} if self._takes_dict else by_position)
        if isinstance(result, dict) and self._by_key:
            if absent := self._outputs.keys() - result.keys():
                raise ModelError(f"the model returned {quoted(result)}, not {quoted(absent)}")
            return {name: result[name] for name in self._outputs}
        leaves = list(_leaves(result))
        for name, index in self._outputs.items():
            if index >= len(leaves):
                raise ModelError(
                    f"'{name}' is output number {index}, counting from 0, but the model returned "
                    f"{len(leaves)}"
                )
        return {name: leaves[index] for name, index in self._outputs.items()}

    def _as_tensor(self, name: str, array: Array) -> Any:
        if array.dtype == DTYPES["BYTES"]:
            return as_text(name, array).ravel().tolist()
        # A copy, since a model may write to its input, and the request's own may be kept.
        array = np.array(array, order="C")
        if array.dtype == DTYPES["BF16"]:
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)

    def _as_array(self, value: Any) -> Array:
        if isinstance(value, list):
            return as_bytes_tensor(np.array(value, dtype=object))
        if not isinstance(value, self._torch.Tensor):
            return np.asarray(value)
        # A copy, since it may be a buffer of the model's that the next batch overwrites.
        if value.dtype == self._torch.bfloat16:
            return np.array(value.detach().view(self._torch.int16).numpy()).view(DTYPES["BF16"])
        return np.array(value.numpy(force=True))


def _leaves(result: Any) -> Iterator[Any]:
    """A list of strings is one tensor."""
    is_text = isinstance(result, list) and any(isinstance(item, str) for item in result[:1])
    if isinstance(result, dict | tuple | list) and not is_text:
        for item in result.values() if isinstance(result, dict) else result:
            yield from _leaves(item)
    else:
        yield result
