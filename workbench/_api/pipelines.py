"""`Server.add_pipeline`: the example runs through the steps, and the functions learn from it.

Nothing is served until every step is wired and has run.
"""

import inspect
import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._api.model import Model
from workbench._base.errors import LoadError
from workbench._base.files import as_path
from workbench._models.adding import sources
from workbench._models.adding.functions import learn_function
from workbench._models.adding.generated import check_replaceable
from workbench._models.adding.wiring import Member, Tensor, Wiring
from workbench._models.backends.function import ArrayFunction, FunctionBackend
from workbench._models.loading.pipeline_steps import step_names
from workbench._triton.config import config_for, parse
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.config.findings import quoted
from workbench._triton.data_sets import is_ragged, is_request_list, split_rows
from workbench._triton.input_data import read_samples
from workbench._triton.samples import sample_input, sample_shape, usual_dims, zero_tensor
from workbench._triton.tensors import Array, Signature, Tensors, TensorSpec, as_array

if TYPE_CHECKING:
    from workbench._api.server import Server

_SAMPLE_ROWS, _SAMPLE_SIZE = 1, 32


def add_pipeline(
    server: "Server",
    name: str,
    steps: Sequence[object],
    example: object,
    wires: Mapping[str, str] | None,
    outputs: str | Sequence[str] | Mapping[str, str] | None,
    force: bool,
) -> list[str]:
    """Serve the steps as an ensemble. Returns a few sentences on what was done."""
    if not isinstance(steps, list | tuple) or not steps:
        raise LoadError("steps must be a list of served models, their names, or functions")
    if not isinstance(outputs, Mapping):
        listed = [outputs] if isinstance(outputs, str) else outputs or ()
        outputs = {str(each).rpartition(".")[2]: each for each in listed}
        if len(outputs) < len(listed):
            raise LoadError("two of the outputs have one name; write outputs={NAME: TENSOR, ...}")
    for argument, value in (("wires", wires or {}), ("outputs", outputs)):
        texts = [*value, *value.values()] if isinstance(value, Mapping) else [value]
        if not (isinstance(value, Mapping) and all(isinstance(each, str) for each in texts)):
            raise LoadError(f"{argument} must be a dict of names, as in {{'x': 'encoder.hidden'}}")
    return _Builder(server, name, steps, example).add(wires or {}, outputs, force)


class _Builder:
    def __init__(self, server: "Server", name: str, steps: Sequence[object], example: Any) -> None:
        self._server, self._name = server, name
        self._members: list[Member] = []
        self._contracts: dict[Member, Contract] = {}
        self._calls: dict[Member, Any] = {}
        self._learnt: dict[Member, tuple[ArrayFunction, Signature, Tensors]] = {}
        self._configs: dict[str, str] = {}  # of the functions, by their models' names
        self._values: dict[Tensor, Array] = {}
        for step in steps:
            self._members.append(self._member(step))
        # A model that comes again is called what a run's steps call it.
        labels = step_names([member.model for member in self._contracts])
        for member, label in zip(self._contracts, labels, strict=True):
            is_taken = any(function.label == label for function in self._calls)
            member.label = f"{label} (1)" if is_taken else label
        names_file = isinstance(example, str) and example.lower().endswith(".json")
        if names_file or isinstance(example, os.PathLike):  # other text is a request
            samples = read_samples(as_path(example), self._row_like)
            example = [{name: [row.tolist()] for name, row in each.items()} for each in samples]
        self._examples = _requests(example, {key for m in self._members for key in m.inputs})

    def add(self, wires: Mapping[str, str], outputs: Mapping[str, str], force: bool) -> list[str]:
        core, name = self._server._core, self._name
        if name in self._server:
            check_replaceable(core.folder(name), "add_pipeline")
        wiring = self._wiring = Wiring(self._members, wires, outputs)
        given = list(self._examples[0]) if isinstance(self._examples[0], Mapping) else []
        for member in self._members:
            wiring.connect(member, given)
            if member in self._calls:
                self._learn(member)
            else:
                specs = self._contracts[member].outputs
                member.gives = [Tensor(key, spec, member) for key, spec in specs.items()]
        wiring.outputs()
        if unused := [each for each in given if each not in wiring.inputs]:
            raise LoadError(
                f"no step reads the example's {quoted(unused)}; the pipeline's inputs are "
                f"{quoted(wiring.inputs)}"
            )
        served = {member.model: contract for member, contract in self._contracts.items()}
        if name in self._server and not force:
            planned = {model: Contract(parse(text)) for model, text in self._configs.items()}
            core.try_pipeline(name, wiring.config(name, served | planned), self._configs)
        notes = list(wiring.notes())
        for member, learnt in self._learnt.items():
            # By force, as the earlier pipeline that a new step would break is replaced below.
            added = core.add_function(member.model, *learnt, force=True)
            self._server[member.model]._note_export(added)
            served[member.model] = core.served(member.model).contract
        return [*notes, *core.add_generated(name, wiring.config(name, served), list(served))]

    def _row_like(self, name: str) -> Array | None:
        specs = (each.inputs[name] for each in self._contracts.values() if name in each.inputs)
        return next((zero_tensor(s.datatype, s.dims) for s in specs if -1 not in s.dims), None)

    def _member(self, step: Any) -> Member:
        step, version = step if isinstance(step, tuple) and len(step) == 2 else (step, None)
        step = self._server[step] if isinstance(step, str) else step
        if isinstance(step, Model) and step._server is self._server:
            contract = step._served(version).contract
            optional = {key for key, spec in contract.inputs.items() if spec.optional}
            member = Member(step.name, step.name, dict(contract.inputs), optional, version or -1)
            self._contracts[member] = contract
            return member
        if version is not None or not sources.is_function(step):
            raise LoadError(
                f"step {len(self._members) + 1} must be a function or a model on this server, not "
                f"a {type(step).__name__}; serve it with add() first"
            )
        own = getattr(step, "__name__", "")
        place = len(self._members) + 1
        label = own if own.isidentifier() else f"step{place}"
        if any(member.label == label for member in self._members):
            label += f"_{place}"  # as it is served as another model
        named = [
            each
            for each in inspect.signature(step).parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        optional = {each.name for each in named if each.default is not each.empty}
        inputs = dict.fromkeys(each.name for each in named)
        if not inputs:
            raise LoadError(f"'{label}' needs a named parameter for each tensor that it takes")
        member = Member(label, f"{self._name}_{label}", inputs, optional - {named[0].name})
        self._calls[member] = step
        return member

    def _learn(self, member: Member) -> None:
        call, values = self._calls[member], self._inputs_of(member)
        values |= {key: a[None] for key, a in values.items() if _lacks_rows(member.reads[key])}
        is_lone = list(values) == list(member.inputs)[:1]  # np.tanh takes no names
        try:
            function, signature, rows = learn_function(
                call, next(iter(values.values())) if is_lone else values
            )
        except Exception as error:
            error.add_note(f"This was in the step '{member.label}' of the pipeline.")
            raise
        inputs = [self._with_free_axes(spec, member.reads[spec.name]) for spec in signature.inputs]
        outputs = [_loosened(spec, inputs, rows) for spec in signature.outputs]
        signature = Signature(tuple(inputs), tuple(outputs))
        self._learnt[member] = function, signature, rows
        text = config_for(member.model, signature, platform="", backend=FunctionBackend.name)
        self._configs[member.model] = text
        specs = Contract(parse(text)).outputs
        is_bare = list(specs) == ["output"]
        member.gives = [Tensor(key, spec, member, is_bare) for key, spec in specs.items()]
        self._values |= {each: function.example_outputs[each.name] for each in member.gives}

    def _with_free_axes(self, spec: TensorSpec, source: Tensor) -> TensorSpec:
        """An axis is free if its source says so, or if it differs between the examples."""
        assert spec.shape
        if source.spec:
            shapes = [(-1,) * _lacks_rows(source) + source.spec.shape]
        else:
            shapes = [as_array(self._given(each, source)).shape for each in self._examples]
        sizes = zip(spec.shape, *(s for s in shapes if len(s) == len(spec.shape)), strict=True)
        return replace(spec, shape=tuple(each[0] if len(set(each)) == 1 else -1 for each in sizes))

    def _inputs_of(self, member: Member) -> Tensors:
        """What the example has become by this step. A model runs only if a function needs it."""
        values = {name: self._value(tensor) for name, tensor in member.reads.items()}
        return {name: value for name, value in values.items() if value is not None}

    def _value(self, tensor: Tensor) -> Array | None:
        if tensor in self._values:
            return self._values[tensor].copy()  # a function may work in place
        if maker := tensor.maker:
            inputs = {
                name: _with_axes(value, self._contracts[maker].inputs[name])
                for name, value in self._inputs_of(maker).items()
            }
            version = None if maker.version == -1 else maker.version
            answers = self._server[maker.model].infer(inputs, version=version)
            self._values |= {each: answers[each.name] for each in maker.gives}
        elif (value := self._given(self._examples[0], tensor)) is not None:
            # A data set may have more rows than a model takes at once.
            most = min((each.max_batch_size for each in self._contracts.values()), default=0)
            array = self._typed(tensor, value)
            self._values[tensor] = array[:most] if most and array.ndim > 1 else array
        elif spec := tensor.spec:
            if spec.optional:
                return None
            usual = replace(spec, shape=(*spec.shape[: spec.batched], *usual_dims(spec, spec.dims)))
            shape = sample_shape(usual, _SAMPLE_ROWS, _SAMPLE_SIZE)
            self._values[tensor], _ = sample_input(np.random.default_rng(0), spec, shape)
        else:
            raise LoadError(
                f"a function reads the pipeline's input '{tensor.name}', so example= must hold it, "
                "with the batch axis first. If it should read a step's output, say so with wires="
            )
        return self._values[tensor].copy()

    def _given(self, example: Any, tensor: Tensor) -> Any:
        if isinstance(example, Mapping):
            return example.get(tensor.name)
        return example if tensor is next(iter(self._wiring.inputs.values())) else None

    def _typed(self, tensor: Tensor, value: Any) -> Array:
        """A list takes the type of the model that reads it, as it does in `infer`."""
        for member, contract in self._contracts.items():
            for name, read in member.reads.items():
                if read is tensor:
                    return contract.to_tensors({name: value})[name]
        return as_array([value] if isinstance(value, str | bytes) else value)


def _requests(example: Any, inputs: Container[str]) -> list[Any]:
    """The example as requests. Rows of different lengths are one each, and show what varies."""
    if is_request_list(example):
        return list(example)
    if named := [name for name in getattr(example, "columns", ()) if name in inputs]:
        example = {name: np.asarray(example[name]) for name in named}
    if not isinstance(example, Mapping):
        return [[row] for row in example] if is_ragged(example) else [example]
    if any(map(is_ragged, example.values())):
        return [{name: [value] for name, value in row.items()} for row in split_rows(example)]
    return [example]


def _lacks_rows(tensor: Tensor) -> bool:
    """Whether it has no batch axis, in which case a function gets it as one row."""
    spec = tensor.spec
    return spec is not None and (len(spec.shape) < 2 or spec.shape[0] not in (-1, 1))


def _with_axes(value: Array, spec: TensorConfig) -> Array:
    """A function's one number for each row is served as a column."""
    return value[:, None] if value.ndim == 1 and len(spec.shape) == 2 else value


def _loosened(output: TensorSpec, inputs: Sequence[TensorSpec], example: Tensors) -> TensorSpec:
    """One example cannot show what follows from a text's length or a free axis.

    If there is either, an output's axis keeps its size only if that is a fixed size of the inputs.
    """
    axes = [
        pair
        for spec in inputs
        for pair in zip((spec.shape or ())[1:], example[spec.name].shape[1:], strict=True)
    ]
    free = {size for declared, size in axes if declared == -1}
    has_text = any(spec.datatype == "BYTES" for spec in inputs)
    if not (free or has_text) or not output.shape:
        return output
    fixed = set() if has_text else {size for _, size in axes} - free
    return replace(output, shape=tuple(size if size in fixed else -1 for size in output.shape))
