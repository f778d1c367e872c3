"""The PyTorch backend as the runtime sees it."""

from collections.abc import Sequence
from typing import ClassVar

from workbench._base.cpus import core_count
from workbench._models.backends.apart import ApartBackend
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import (
    Autofill,
    Instance,
    ModelSource,
    Placement,
    StatefulSignature,
)
from workbench._models.backends.pytorch.instance import PARAMETERS, Settings, TorchInstance
from workbench._models.backends.pytorch.programs import Script, kind_of, open_program
from workbench._models.backends.slots import as_slots, by_position
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import Signature


class PyTorchBackend(ApartBackend):
    """Loading a .pt2 imports compilers that can crash beside TensorFlow, so it gets a process.

    TorchScript stays in the server's, where the streams of its instances can overlap.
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
        self._gpus = self.gpus_here()
        return self.describe_here(source)

    def keeps_state(self, source: ModelSource) -> bool:
        return isinstance(self._described(source), StatefulSignature)

    def in_terms_of(self, config: ModelConfig, signature: Signature) -> Signature:
        return Signature(
            by_position(config, "input", as_slots(signature.inputs)),
            by_position(config, "output", as_slots(signature.outputs)),
        )

    def load(self, source: ModelSource, placement: Placement) -> Instance:
        if kind_of(source.file) is not Script:
            return super().load(source, placement)
        import torch

        # The thread count is the whole process's, so it is lowered only to a container's quota.
        threads = core_count() if torch.get_num_threads() > core_count() else 0
        return TorchInstance(source, placement.gpu, threads)

    @classmethod
    def describe_here(cls, source: ModelSource) -> Signature:
        program = open_program(source.file, None)
        signature = program.signature()
        kind = StatefulSignature if program.keeps_state() else Signature
        return kind(signature.inputs, signature.outputs)

    @classmethod
    def load_here(cls, source: ModelSource, placement: Placement) -> ArrayInstance:
        return TorchInstance(source, placement.gpu, placement.threads)

    @classmethod
    def gpus_here(cls) -> Sequence[int]:
        import torch

        return range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
