"""PyTorch modules, saved as TorchScript, and programs from torch.export.

A module is not sent through torch.export, whose compilers can crash beside TensorFlow.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from workbench._base.errors import LoadError
from workbench._models.adding.importers.base import ModelImporter
from workbench._models.backends.base import Backend, ModelSource
from workbench._models.backends.bindings import declared, positions
from workbench._models.backends.pytorch.programs import cause_of
from workbench._models.loading.agreement import batch_sizes
from workbench._triton.config import ModelConfig
from workbench._triton.tensors import DTYPES, Array, Signature, Tensors, TensorSpec, datatype_of

_Value = TypeVar("_Value")
_VALUE_READERS = "__bool__ __int__ __float__ __index__ __array__ item tolist numpy"


class TorchModuleImporter(ModelImporter):
    fix = "add a model that treats every batch alike, or serve this one as a function"

    def __init__(self, module: Any, example: Any) -> None:
        if example is None:
            raise LoadError(
                "a PyTorch module needs example=: a tensor, a tuple of tensors, or a dict of them "
                "by the names in forward(), each with the batch axis first"
            )
        super().__init__("model.pt")
        import torch

        try:  # a copy, so that the caller's stays in its own mode and on its own device
            with torch.no_grad():
                self._module = copy.deepcopy(module).cpu().eval()
        except Exception as error:  # PyTorch's errors share no other base class
            raise LoadError(f"the module cannot be copied: {cause_of(error)}") from error
        self._by_name = isinstance(example, Mapping)
        self._example = _named("INPUT", example)
        for name, array in self._example.items():
            if not array.size or not array.ndim or array.dtype.kind not in "biuf":
                raise LoadError(f"the example's '{name}' must hold numbers, batch axis first")
        self._run(self._example)  # a wrong example shows before anything is written

    def write(self, source: ModelSource) -> None:
        import torch

        tensors = {name: torch.tensor(array) for name, array in self._example.items()}
        given: dict[str, Any] = {"example_kwarg_inputs": tensors}
        if not self._by_name:
            given = {"example_inputs": tuple(tensors.values())}
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # that it is deprecated
            try:
                program = torch.jit.script(self._module)
            except Exception:  # much of Python does not compile, and a trace is checked later
                self._refuse_reading_values(tensors)
                try:
                    program = torch.jit.trace(
                        self._module, strict=False, check_trace=False, **given
                    )
                except Exception as error:
                    raise LoadError(
                        f"the module cannot be saved as TorchScript ({cause_of(error)}); add "
                        "what torch.export.export gives, or serve it as a function"
                    ) from error
                self.notes.append("It was traced, as it does not compile to TorchScript.")
            torch.jit.save(program, source.file)

    def _refuse_reading_values(self, tensors: dict[str, Any]) -> None:
        """A trace keeps whatever Python read from the example, and with it the branches taken."""
        import torch

        readers = [getattr(torch.Tensor, name) for name in _VALUE_READERS.split()]
        read = []

        class FromInput(torch.Tensor):  # type: ignore[misc]
            """What is computed from one of these is one too."""

            @classmethod
            def __torch_function__(cls, function: Any, *rest: Any, **named: Any) -> Any:
                if function in readers:
                    read.append(function.__name__)
                return super().__torch_function__(function, *rest, **named)

        self._call({name: each.clone().as_subclass(FromInput) for name, each in tensors.items()})
        if read:
            raise LoadError(
                "the module does not compile to TorchScript, and a trace disagrees with the live "
                f"one on other inputs, since its Python code reads their values ({read[0]}); add "
                "what torch.export.export gives, or serve it as a function"
            )

    def _call(self, tensors: dict[str, Any]) -> Any:
        return self._module(**tensors) if self._by_name else self._module(*tensors.values())

    def describe(self, backend: Backend, source: ModelSource) -> Signature:
        """An axis is variable if it follows the size of the batch."""
        one, five = (self._run(self._batch(rows)) for rows in batch_sizes())
        inputs = [_spec(name, (-1, *each.shape[1:]), each) for name, each in self._example.items()]
        outputs = []
        for name, array in one.items():
            sizes = zip(array.shape, five[name].shape, strict=False)
            outputs.append(_spec(name, tuple(a if a == b else -1 for a, b in sizes), array))
        return Signature(tuple(inputs), tuple(outputs))

    def test_inputs(self, config: ModelConfig) -> list[Tensors]:
        others = map(self._batch, batch_sizes() if config.max_batch_size else ())
        return [_as_configured(config, "input", each) for each in (self._example, *others)]

    def run_live(self, config: ModelConfig, inputs: Tensors) -> Tensors:
        own = _as_configured(config, "input", {name: name for name in self._example})
        given = self._example | {own[name]: array for name, array in inputs.items()}
        return _as_configured(config, "output", self._run(given))

    def _batch(self, rows: int) -> Tensors:
        """The example's rows, repeated. Floats are varied, since an example is often all zeros."""
        random, batch = np.random.default_rng(rows), {}
        for name, array in self._example.items():
            array = np.resize(array, (rows, *array.shape[1:]))
            noise = random.random(array.shape) if array.dtype.kind == "f" else 0
            batch[name] = (array + noise).astype(array.dtype)
        return batch

    def _run(self, inputs: Tensors) -> Tensors:
        import torch

        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        try:
            with torch.no_grad():
                return _named("OUTPUT", self._call(tensors))
        except Exception as error:  # the model's own code runs here
            given = ", ".join(f"{each.dtype} {list(each.shape)}" for each in inputs.values())
            raise LoadError(
                f"the module fails on {given}: {cause_of(error)}; it must take the example's "
                "types, with any size for their first axis"
            ) from error


class TorchProgramImporter(ModelImporter):
    def __init__(self, program: Any) -> None:
        super().__init__("model.pt2")
        self._program = program

    def write(self, source: ModelSource) -> None:
        import torch

        with source.file.open("wb") as opened:
            torch.export.save(self._program, opened)

    def test_inputs(self, config: ModelConfig) -> list[Tensors]:
        example = self._program.example_inputs
        return [_as_configured(config, "input", _numbered("INPUT", example))] if example else []

    def run_live(self, config: ModelConfig, inputs: Tensors) -> Tensors:
        arguments, keywords = self._program.example_inputs  # the one test input, in its structure
        answers = _numbered("OUTPUT", self._program.module()(*arguments, **keywords))
        # Other names than NAME__N may be aliases, which only the backend can place.
        return {name: answers[name] for name in declared(config, "output") if name in answers}


def _named(side: str, value: Any) -> Tensors:
    if isinstance(value, Mapping):
        return {name: _array(each) for name, each in value.items()}
    return _numbered(side, value)


def _numbered(side: str, value: Any) -> Tensors:
    from torch.utils._pytree import tree_leaves

    return {f"{side}__{index}": _array(leaf) for index, leaf in enumerate(tree_leaves(value))}


def _array(value: Any) -> Array:
    return np.array(value.numpy(force=True) if hasattr(value, "detach") else value)


def _spec(name: str, shape: tuple[int, ...], array: Array) -> TensorSpec:
    if (datatype := datatype_of(array.dtype)) not in DTYPES or datatype == "BYTES":
        raise LoadError(f"'{name}' is not a tensor of a type that can be served")
    return TensorSpec(name, datatype, shape)


def _as_configured(config: ModelConfig, side: str, own: dict[str, _Value]) -> dict[str, _Value]:
    """Rename to the config's names, which stand for positions unless they are the model's own."""
    names, arrays = [tensor.name for tensor in getattr(config, side)], list(own.values())
    if own.keys() >= set(names):
        return {name: own[name] for name in names}
    return {name: arrays[at] for name, at in positions(names).items() if at < len(arrays)}
