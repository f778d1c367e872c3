"""PyTorch modules, saved as TorchScript or ONNX, and programs from torch.export.

A module is not sent through torch.export, whose compilers can crash beside TensorFlow.
"""

import contextlib
import copy
import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from workbench._base.errors import LoadError
from workbench._models.adding.importers.base import ModelImporter
from workbench._models.adding.importers.torch_hooks import (
    free_unflatten,
    plain_attention,
    size_checks,
)
from workbench._models.adding.importers.torch_traces import Choices, as_module, choices_in
from workbench._models.backends.base import Backend, ModelSource
from workbench._models.backends.bindings import declared, positions
from workbench._models.backends.pytorch.programs import cause_of
from workbench._models.loading.agreement import DisagreementError, batch_sizes, check_agreement
from workbench._triton.config import ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.samples import role_of, sample_input, sample_tensor
from workbench._triton.tensors import DTYPES, Array, Signature, Tensors, TensorSpec, datatype_of

_Value = TypeVar("_Value")
_Axes: TypeAlias = dict[str, list[int]]  # those of each input that are free, beside the first
_Size: TypeAlias = tuple[int, int | None]  # rows, and a length unless it is the example's
# A trace is also tried at these sizes, as it may have kept a size that Python read.
_LENGTHS, _FAR, _ROWS = (2, 70), 301, (2, 32)
_SHORT, _MAX_LENGTH, _MAX_ROWS, _MAX_BRANCHES = 8, 2048, 256, 32
_OTHER_WAYS = "add what torch.export.export gives, or serve it as a function"


class TorchModuleImporter(ModelImporter):
    fix = "add a model that treats every batch size and length alike, or serve it as a function"

    def __init__(self, module: Any, example: Any, file_format: str | None) -> None:
        if example is None:
            raise LoadError(
                "a PyTorch module needs example=: a tensor, a tuple of tensors, or a dict of them "
                "by the names in forward(), each with the batch axis first"
            )
        super().__init__("model.onnx" if file_format == "onnx" else "model.pt")
        import torch

        try:  # a copy, so that the caller's stays in its own mode and on its own device
            with torch.no_grad():
                self._module = self._prepared(copy.deepcopy(module).cpu().eval())
        except Exception as error:  # PyTorch's errors share no other base class
            raise LoadError(f"the module cannot be copied: {cause_of(error)}") from error
        self._by_name = isinstance(example, Mapping)
        self._example = _named("INPUT", example)
        for name, array in self._example.items():
            if not array.size or not array.ndim or array.dtype.kind not in "biuf":
                raise LoadError(f"the example's '{name}' must hold numbers, batch axis first")
        self._outputs = self._run(self._example)  # a wrong example shows before anything is written
        self._rows = _rows_of(self._example)
        self._free = self._sequence_axes()
        self._branch_sizes: list[_Size] | None = None  # None unless it is traced

    def _prepared(self, module: Any) -> Any:
        return module

    def _call(self, tensors: dict[str, Any]) -> Any:
        return self._module(**tensors) if self._by_name else self._module(*tensors.values())

    def _run(self, inputs: Tensors, call: Callable[[dict[str, Any]], Any] | None = None) -> Tensors:
        import torch

        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        try:
            with torch.no_grad():
                return _named("OUTPUT", (call or self._call)(tensors))
        except Exception as error:  # the model's own code runs here
            given = ", ".join(f"{each.dtype} {list(each.shape)}" for each in inputs.values())
            raise LoadError(
                f"the module fails on {given}: {cause_of(error)}; it must take the example's "
                "types, with any size for their first axis"
            ) from error

    # Saving

    def write(self, source: ModelSource) -> None:
        import torch

        example = self._example
        if any(example[name].shape[1] == 1 for name in self._free):
            # Attention takes a short cut for one token, such as a decoder's first.
            example = next(iter(self._accepted([(self._rows, _SHORT)], self._free)), example)
        tensors = {name: torch.tensor(array) for name, array in example.items()}
        is_onnx = self.filename == "model.onnx"
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # that it is deprecated
            try:
                if is_onnx or (program := self._scripted()) is None:
                    free = self._free_in(source.config)
                    self._branch_sizes = self._watch(example, free, _takes_rows(source.config))
                    if is_onnx:
                        with free_unflatten():
                            self._export_onnx(tensors, source)
                        return
                    program = self._checked_trace(example, tensors, free)
                    self.notes.append("It was traced, as it does not compile to TorchScript.")
            except (LoadError, OSError):
                raise
            except Exception as error:  # PyTorch's errors share no other base class
                kind, fix = (
                    ("ONNX", "leave out format=") if is_onnx else ("TorchScript", _OTHER_WAYS)
                )
                raise LoadError(
                    f"the module cannot be saved as {kind} ({cause_of(error)}); {fix}"
                ) from error
            torch.jit.save(program, source.file)

    def _scripted(self) -> Any:
        import torch

        with contextlib.suppress(Exception):  # much of Python does not compile
            return torch.jit.script(self._module)

    def _traced(self, tensors: dict[str, Any]) -> Any:
        import torch

        given: dict[str, Any] = {"example_kwarg_inputs": tensors}
        if not self._by_name:
            given = {"example_inputs": tuple(tensors.values())}
        return torch.jit.trace(self._module, strict=False, check_trace=False, **given)

    def _flat(self) -> Any:
        """The module, with its inputs and its outputs in one tuple each."""
        from torch.utils._pytree import tree_leaves

        def call(*inputs: Any) -> tuple[Any, ...]:
            with plain_attention(self._module):
                result = self._call(dict(zip(self._example, inputs, strict=True)))
            return tuple(result.values() if isinstance(result, Mapping) else tree_leaves(result))

        return as_module(call, self._module)

    def _checked_trace(self, example: Tensors, tensors: dict[str, Any], free: _Axes) -> Any:
        """A config can free more axes later, so the trace refuses sizes that it would get wrong."""
        with plain_attention(self._module):
            program = self._traced(tensors)
        fixed: dict[tuple[int, int], _Axes] = {}
        for name, array in example.items():
            for axis in set(range(1, array.ndim)) - set(free.get(name, ())):
                fixed.setdefault((axis, array.shape[axis]), {})[name] = [axis]
        kept = [
            (name, axis, size)
            for (axis, size), axes in fixed.items()
            if not self._holds_along(axes, size, program)
            for name in axes
        ]
        if not kept:
            return program
        with plain_attention(self._module), size_checks(self._module, list(example), kept):
            return self._traced(tensors)

    def _holds_along(self, axes: _Axes, size: int, program: Any) -> bool:
        """Whether the trace answers as the module does, at any other size that the module takes."""
        if not (batches := self._accepted([(self._rows, size + 1), (self._rows, 2 * size)], axes)):
            return True
        try:
            branches = self._watch(self._example, axes, takes_rows=False)
            batches += self._accepted([(self._rows, size // 2 or 1), *branches], axes)
            traced = partial(self._run, call=partial(self._call_trace, program))
            check_agreement(self._run, traced, batches)
        except (LoadError, DisagreementError):
            return False
        return True

    def _call_trace(self, program: Any, tensors: dict[str, Any]) -> Any:
        return program(**tensors) if self._by_name else program(*tensors.values())

    def _watch(self, example: Tensors, free: _Axes, takes_rows: bool) -> list[_Size]:
        """A trace keeps whatever Python read from the example, and with it the branches taken.

        Each other branch is watched too, as it may read more. Returns the sizes to test them with.
        """
        short, first = self._short_length(free), self._choices(example, free)
        # An inner tensor's length can stay the same, or be the example's, until far from it.
        far = [m for n in _lengths(example, free)[:1] for m in (max(2 * n + 1, _FAR), 2 * n + 1)]
        tried = self._first_accepted(2 if takes_rows else self._rows, far, free)
        batches = [example, *self._accepted(tried, free)]
        fixed: set[tuple[str, int]] = set()  # a line, and a size there that every input shares
        for batch in batches:
            if len(batches) > _MAX_BRANCHES:
                self._refuse("their size in more branches than can be tested")
            choices = first if batch is example else self._choices(batch, free)
            if choices.readers:
                self._refuse(f"their values ({choices.readers[0]})")
            by_line = (*choices.hidden.items(), *choices.inner.items())
            if read := {(at, size) for at, sizes in by_line for size in sizes} - fixed:
                self._check_same({each for each in read if each[0] in first.sizes}, first)
                self._check_fixed(read, batch, free, takes_rows)
                fixed |= read
            rows, lengths = _rows_of(batch), _lengths(batch, free)
            length = short if batch is example or not lengths else lengths[0]
            for size, other in sorted(choices.turns):
                sizes: list[_Size] = []
                if size == rows and takes_rows and other <= _MAX_ROWS:
                    sizes.append((other, length))
                if size in lengths:
                    sizes.append((rows + 2 * (rows == other and takes_rows), other))  # told apart
                new = [each for each in sizes if each not in tried]
                tried += new
                batches += self._accepted(new, free)
        return tried

    def _check_fixed(
        self, read: set[tuple[str, int]], batch: Tensors, free: _Axes, takes_rows: bool
    ) -> None:
        rows = _rows_of(batch) + takes_rows
        lengths = [m for n in _lengths(batch, free)[:1] for m in (2 * n, n + 1, n // 2 or 1)]
        for other in self._accepted(self._first_accepted(rows, [*lengths, None], free), free):
            self._check_same(read, self._choices(other, free))

    def _check_same(self, read: set[tuple[str, int]], other: Choices) -> None:
        if lines := [at for at, size in read if size not in other.sizes.get(at, ())]:
            self._refuse(
                f"their size at {min(lines)}, where tests cannot reach every branch",
                "use .shape there only to compute or compare, with no len() or int(), or ",
            )

    def _refuse(self, read: str, first_fix: str = "") -> NoReturn:
        why, fix = "the module does not compile to TorchScript", _OTHER_WAYS
        if self.filename == "model.onnx":
            why, fix = "a module is traced to make ONNX", "leave out format="
        raise LoadError(
            f"{why}, and a trace disagrees with the live one on other inputs, since its Python "
            f"code reads {read}; {first_fix}{fix}"
        )

    def _choices(self, inputs: Tensors, free: _Axes) -> Choices:
        import torch

        limits = {_rows_of(inputs): _MAX_ROWS} | dict.fromkeys(_lengths(inputs, free), _MAX_LENGTH)
        return choices_in(self._flat(), tuple(map(torch.tensor, inputs.values())), limits)

    def _export_onnx(self, tensors: dict[str, Any], source: ModelSource) -> None:
        import torch

        signature = self._signature(self._free_in(source.config))
        inputs = _renamed(source.config, "input", signature.inputs)
        outputs = _renamed(source.config, "output", signature.outputs)
        torch.onnx.export(
            self._flat(),
            tuple(tensors.values()),
            source.file,
            dynamo=False,
            input_names=[spec.name for spec in inputs],
            output_names=[spec.name for spec in outputs],
            dynamic_axes={
                spec.name: [axis for axis, size in enumerate(spec.shape or ()) if size == -1]
                for spec in (*inputs, *outputs)
            },
        )
        _declare(source.file, inputs, outputs)

    # Shapes, and the inputs to test with

    def _is_sequence(self, array: Array) -> bool:
        return array.ndim == 2 and array.dtype in (np.int32, np.int64) and array.shape[1] > 1

    def _sequence_axes(self) -> _Axes:
        """The second axis of token ids, and of what goes with them, if the module lets it vary."""
        lengths = {each.shape[1] for each in self._example.values() if self._is_sequence(each)}
        free = {
            name: [1]
            for name, array in self._example.items()
            if self._is_sequence(array)
            or (array.ndim == 2 and array.shape[1] in lengths and _is_mask(name, array))
        }
        # A length of 1 proves nothing, as it broadcasts against any fixed one.
        others = [(2, size) for n in lengths for size in (n + 1, n - 1) if size > 1]
        return free if self._accepted(others, free) else {}

    def _free_in(self, config: ModelConfig) -> _Axes:
        """The config has the last word, if there is one."""
        if not config.input:
            return self._free
        own = _as_configured(config, "input", {name: name for name in self._example})
        free = {
            own[name]: [axis for axis, size in enumerate(spec.model_shape) if axis and size == -1]
            for name, spec in Contract(config).inputs.items()
            if name in own and len(spec.model_shape) == self._example[own[name]].ndim
        }
        return {name: axes for name, axes in free.items() if axes}

    def describe(self, backend: Backend, source: ModelSource) -> Signature:
        return self._signature(self._free)

    def _signature(self, free: _Axes) -> Signature:
        """An output's axis is variable if it follows the size of the batch, or a length."""
        runs = [self._run(self._batch(rows)) for rows in batch_sizes()]
        runs += map(self._run, self._accepted(self._other_lengths(free), free))
        inputs, outputs = [], []
        for name, array in self._example.items():
            axes = (0, *free.get(name, ()))
            shape = (-1 if axis in axes else size for axis, size in enumerate(array.shape))
            inputs.append(_spec(name, tuple(shape), array))
        for name, array in self._outputs.items():
            sizes = zip(*(run[name].shape for run in runs), strict=False)
            outputs.append(_spec(name, tuple(-1 if len({*s}) > 1 else s[0] for s in sizes), array))
        return Signature(tuple(inputs), tuple(outputs))

    def test_inputs(self, config: ModelConfig) -> list[Tensors]:
        free = self._free_in(config)
        batches = [self._example, *map(self._batch, batch_sizes() if config.max_batch_size else ())]
        others = [*self._other_lengths(free), *self._sizes_for_trace(free)]
        if not _takes_rows(config):
            others = [(self._rows, length) for _, length in others if length]
        batches += self._accepted(others, free)
        return [_as_configured(config, "input", each) for each in batches]

    def run_live(self, config: ModelConfig, inputs: Tensors) -> Tensors:
        own = _as_configured(config, "input", {name: name for name in self._example})
        given = self._example | {own[name]: array for name, array in inputs.items()}
        return _as_configured(config, "output", self._run(given))

    def _other_lengths(self, free: _Axes) -> list[tuple[int, int]]:
        """Rows and lengths around the example's."""
        sizes = _lengths(self._example, free)
        return [(3, length) for n in sizes[:1] for length in ((n + 1) // 2, n - 1, n + 1, 2 * n)]

    def _sizes_for_trace(self, free: _Axes) -> list[_Size]:
        """Rows and lengths that reach the branches which the example did not take."""
        if self._branch_sizes is None:
            return []
        short = self._short_length(free)
        lengths = [(1, n) for n in (self._shortest(free), *_LENGTHS)] if free else []
        return [*lengths, *((rows, short) for rows in _ROWS), *self._branch_sizes]

    def _shortest(self, free: _Axes) -> int:
        def is_taken(length: int) -> bool:
            return bool(length and self._accepted([(self._rows, length)], free))

        lengths = range(min(_lengths(self._example, free)))
        return 1 if is_taken(1) else bisect_left(lengths, True, key=is_taken)

    def _first_accepted(self, rows: int, lengths: Sequence[int | None], free: _Axes) -> list[_Size]:
        return next(([(rows, n)] for n in lengths if self._accepted([(rows, n)], free)), [])

    def _short_length(self, free: _Axes) -> int | None:
        """Many rows of a long example can take gigabytes."""
        is_long = min(_lengths(self._example, free), default=0) > _SHORT
        return _SHORT if is_long and self._accepted([(1, _SHORT)], free) else None

    def _accepted(self, sizes: Sequence[_Size], free: _Axes) -> list[Tensors]:
        """A batch for each number of rows and length that the live module takes."""
        batches = []
        for rows, length in dict.fromkeys(sizes):
            with contextlib.suppress(LoadError):
                self._run(batch := self._batch(rows, length, free))
                batches.append(batch)
        return batches

    def _batch(self, rows: int, length: int | None = None, free: _Axes | None = None) -> Tensors:
        """The example's values, repeated, since only its ids are known to be in range."""
        random, batch = np.random.default_rng(rows), {}
        for name, array in self._example.items():
            axes = (free or {}).get(name, ()) if length else ()
            # A decoder's length is its own, which a trace must not tie to the encoder's.
            size = (length or 0) + name.startswith("decoder_")
            shape = [rows, *(size if at in axes else n for at, n in enumerate(array.shape) if at)]
            spec = _spec(name, tuple(shape), array)
            if _is_mask(name, array) and array.ndim == 2 and axes:
                # Some rows are padded, to catch a trace that left the mask out.
                array = np.arange(size) < np.maximum(size - np.arange(rows)[:, None], 1)
            elif role_of(spec) == "positions" or (axes and (array == array.flat[0]).all()):
                array, _ = sample_input(random, spec, shape)  # one id, repeated, shows little
            else:
                array = np.resize(array, shape)
                if array.dtype.kind == "f":  # an example is often all zeros
                    array = array + sample_tensor(random, spec.datatype, shape)
            batch[name] = array.astype(DTYPES[spec.datatype])
        return batch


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


def _lengths(inputs: Tensors, free: _Axes) -> list[int]:
    return [inputs[name].shape[axis] for name in free for axis in free[name]]


def _rows_of(inputs: Tensors) -> int:
    return len(next(iter(inputs.values())))


def _takes_rows(config: ModelConfig) -> bool:
    return all(spec.model_shape[:1] == (-1,) for spec in Contract(config).inputs.values())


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


def _renamed(config: ModelConfig, side: str, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Tensors that have only a number take the config's names."""
    own = _as_configured(config, side, {spec.name: spec.name for spec in specs})
    configured = {name: new for new, name in own.items() if name.startswith(f"{side.upper()}__")}
    return [replace(spec, name=configured.get(spec.name, spec.name)) for spec in specs]


def _is_mask(name: str, array: Array) -> bool:
    return array.dtype == bool or role_of(TensorSpec(name, "", None)) == "mask"


def _declare(file: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
    """The exporter drops an input that is not used, and guesses the outputs' shapes."""
    import onnx

    model = onnx.load(file, load_external_data=False)
    for listed, specs in ((model.graph.input, inputs), (model.graph.output, outputs)):
        del listed[:]
        for spec in specs:
            kind = onnx.helper.np_dtype_to_tensor_dtype(DTYPES[spec.datatype])
            shape = [None if size == -1 else size for size in spec.shape or ()]
            listed.append(onnx.helper.make_tensor_value_info(spec.name, kind, shape))
    onnx.save(model, file)
