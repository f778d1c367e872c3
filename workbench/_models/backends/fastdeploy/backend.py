"""The fastdeploy backend as the runtime sees it."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from workbench._base.errors import LoadError
from workbench._models.backends.apart import ApartBackend
from workbench._models.backends.arrays import ArrayInstance
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.fastdeploy import blocks, predictor
from workbench._triton.config import Finding, ModelConfig
from workbench._triton.tensors import Signature


class FastDeployBackend(ApartBackend):
    """Importing Paddle after TensorFlow crashes the process."""

    name = "fastdeploy"
    filename = "model.pdmodel"
    other_files: ClassVar = {"model.json": ""}
    extra = ("paddle",)
    batches_listed = False
    reads_accelerators = True
    _abilities = blocks.Abilities()

    def describe(self, source: ModelSource) -> Signature:
        for file, what in ((source.file, "program"), (predictor.weights(source.file), "weights")):
            if not file.is_file():
                raise LoadError(f"{file} is missing; put the Paddle model's {what} there")
        described = super().describe(source)
        assert isinstance(described, predictor.Described)
        self._abilities = described.abilities
        return described

    def fit_accelerators(self, config: ModelConfig, strict: bool) -> Iterable[Finding]:
        return list(blocks.fit(config, self._abilities, strict))

    @classmethod
    def describe_here(cls, source: ModelSource) -> Signature:
        return predictor.describe(source.file)

    @classmethod
    def load_here(cls, source: ModelSource, placement: Placement) -> ArrayInstance:
        return predictor.PaddleInstance(source, placement)

    @classmethod
    def gpus_here(cls) -> Sequence[int]:
        return range(predictor.runtime().device.cuda.device_count())
