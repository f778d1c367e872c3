"""Models from `transformers`, which take a tokenizer's output and answer with a `ModelOutput`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench._base.errors import LoadError
from workbench._models.adding.importers.pytorch import TorchModuleImporter
from workbench._models.adding.importers.torch_traces import as_module
from workbench._models.backends.base import ModelSource
from workbench._triton.data_sets import is_ragged
from workbench._triton.tensors import Array


class TransformersImporter(TorchModuleImporter):
    def __init__(self, model: Any, example: Any, file_format: str | None) -> None:
        if not isinstance(example, Mapping):
            raise LoadError(
                "a transformers model needs example=, the output of its tokenizer or processor, as "
                "in example=tokenizer('Some words')"
            )
        if any(map(is_ragged, example.values())):
            raise LoadError("the example's texts differ in length; tokenize with padding=True")
        # For one text and no return_tensors, a tokenizer leaves out the batch axis.
        rows = {
            k: [v] if isinstance(v, list) and np.ndim(v) == 1 else v for k, v in example.items()
        }
        super().__init__(model, rows, file_format)

    def _prepared(self, module: Any) -> Any:
        import torch

        if module.dtype == torch.bfloat16:  # as many are stored
            self.notes.append("Its bfloat16 weights were converted to float32.")
            module.float()
        module.config.use_cache = False  # a cache is no tensor, and no request could send it back
        return module

    def _is_sequence(self, array: Array) -> bool:
        return array.ndim == 2  # audio too

    def _call(self, tensors: dict[str, Any]) -> dict[str, Any]:
        import torch

        outputs: dict[str, Any] = {}
        for name, value in self._module(**tensors, return_dict=True).items():
            layers = enumerate(value) if isinstance(value, tuple) else ()
            outputs |= {name: value, **{f"{name}_{index}": each for index, each in layers}}
        return {name: value for name, value in outputs.items() if torch.is_tensor(value)}

    def write(self, source: ModelSource) -> None:
        from transformers import logging

        # The tracer reads every property of a module, and some of them warn about training.
        level = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            super().write(source)
        finally:
            logging.set_verbosity(level)

    def _scripted(self) -> Any:
        return None

    def _call_trace(self, program: Any, tensors: dict[str, Any]) -> Any:
        return program(tensors)

    def _traced(self, tensors: dict[str, Any]) -> Any:
        import torch

        module = as_module(self._call, self._module)
        return torch.jit.trace(module, (tensors,), strict=False, check_trace=False)
