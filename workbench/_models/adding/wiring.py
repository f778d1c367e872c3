"""Connects the steps of a pipeline, and writes them as an ensemble's config.

Each input of a step reads, in this order of preference:

1. the tensor that `wires` names for it;
2. the latest tensor that has its name;
3. the one output that fits it, of those that no other step reads;
4. a new input of the pipeline.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench._base.errors import LoadError
from workbench._models.adding.generated import header
from workbench._models.loading.ensemble_steps import shapes_agree
from workbench._triton.config import ModelConfig, to_text
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.config.findings import quoted
from workbench._triton.config.proto import config_type
from workbench._triton.tensors import format_shape

_MAPS = "\n# In each map, the key is the step's own tensor and the value is the ensemble's.\n"


@dataclass(eq=False)
class Member:
    """A step. A function's tensors are known only once it has run, and are None until then."""

    label: str  # what `wires` calls it
    model: str
    inputs: dict[str, TensorConfig | None]
    optional: set[str]
    version: int = -1
    reads: dict[str, "Tensor"] = field(default_factory=dict)
    gives: list["Tensor"] = field(default_factory=list)


@dataclass(eq=False)
class Tensor:
    """An output of the step `maker`, or with no maker an input of the pipeline."""

    name: str
    spec: TensorConfig | None
    maker: Member | None = None
    unnamed: bool = False  # it is the bare array that a function returned

    @property
    def names(self) -> tuple[str, ...]:
        """What `wires` and `outputs` may call it. The first is the least ambiguous."""
        if self.maker is None:
            return (self.name,)
        by_step = (self.maker.label,) if len(self.maker.gives) == 1 else ()
        return f"{self.maker.label}.{self.name}", self.name, *by_step

    def __str__(self) -> str:
        return _described(self.names[0], self.spec)


class Wiring:
    """Call `connect` for each member in turn, and fill in its `gives` before the next."""

    def __init__(
        self, members: Sequence[Member], wires: Mapping[str, str], outputs: Mapping[str, str]
    ) -> None:
        self.members, self._wires, self._outputs = members, wires, outputs
        self.inputs: dict[str, Tensor] = {}
        known = [f"{member.label}.{name}" for member in members for name in member.inputs]
        bare = {name for member in members for name in member.inputs}
        if unknown := wires.keys() - {*known, *bare}:
            raise LoadError(
                f"wires names {quoted(sorted(unknown))}, which no step takes. Its keys are the "
                f"steps' inputs: {quoted(known)}"
            )

    def connect(self, member: Member, given: Iterable[str] = ()) -> None:
        """`given` are the names in the example, which are inputs of the pipeline for certain."""
        for name in member.inputs:
            if wired := self._wire(member, name):
                member.reads[name] = self._find(wired) or self._wired_input(wired, member, name)
            elif found := self._find(name, by_name=True):
                member.reads[name] = found
            elif name in given:
                member.reads[name] = self._new_input(name, member.inputs[name])
        self._connect_by_fit(member)
        for name, spec in member.inputs.items():
            is_wanted = name not in member.optional or spec is not None
            if name not in member.reads and is_wanted:
                member.reads[name] = self._new_input(name, spec)
            if name in member.reads and not _fits(member.reads[name], spec):
                raise LoadError(
                    f"{_described(f'{member.label}.{name}', spec)} does not fit "
                    f"{member.reads[name]}; put a function between them, or choose another "
                    "tensor with wires="
                )

    def _connect_by_fit(self, member: Member) -> None:
        spare = self._spare(member)
        missing = [name for name in member.inputs if name not in {*member.reads, *member.optional}]
        follows_function = any(tensor.unnamed for tensor in spare)
        if spare and not missing and len(member.reads) == 1:
            # In [f(x), g(x)] the two names are the same by chance, and g takes f's result.
            [(name, tensor)] = member.reads.items()
            is_loose = member.inputs[name] is None or follows_function
            if is_loose and tensor.maker is None and not self._wire(member, name):
                if not (follows_function or len(name) == 1):  # such a name may well be meant
                    key = f"{member.label}.{name}"
                    raise LoadError(
                        f"it is not clear whether '{key}' should read the pipeline's input or the "
                        f"step before. Write wires={{'{key}': '{name}'}} or "
                        f"wires={{'{key}': '{spare[-1].names[0]}'}}"
                    )
                missing, member.reads = [name], {}
        fitting = {name: [t for t in spare if _fits(t, member.inputs[name])] for name in missing}
        if not (member.reads or follows_function or any(fitting.values())):  # a second branch?
            fitting = {
                name: [t for t in self._tensors() if t.maker and _fits(t, member.inputs[name])]
                for name in missing
            }
        takers = Counter(tensor for found in fitting.values() for tensor in found)
        for name, found in fitting.items():
            if len(found) > 1 or any(takers[tensor] > 1 for tensor in found):
                raise LoadError(
                    f"it is not clear what '{member.label}.{name}' should read. Choose among "
                    f"{', '.join(map(str, takers))}, as in "
                    f"wires={{'{member.label}.{name}': '{found[0].names[0]}'}}"
                )
            if found:
                member.reads[name] = found[0]
        if spare and missing and not member.reads:
            wanted = ", ".join(_described(name, member.inputs[name]) for name in missing)
            raise LoadError(
                f"'{member.label}' takes {wanted}, and nothing before it fits: "
                f"{', '.join(map(str, spare))}. Put a function between them, or give it an input "
                f"of its own with wires={{'{member.label}.{missing[0]}': '{missing[0]}'}}"
            )

    def _spare(self, member: Member) -> list[Tensor]:
        """The outputs so far that nothing reads, and that nothing later asks for by name."""
        later = self.members[self.members.index(member) + 1 :]
        asked = {self._wire(each, name) or name for each in later for name in each.inputs}
        asked |= set(self._outputs.values())
        unread = [t for t in self._unread() if asked.isdisjoint(t.names)]
        # A model's outputs that a later step passed over are not meant for this one.
        return [tensor for tensor in unread if not self._is_read(tensor.maker)] or unread

    def _is_read(self, maker: Member | None) -> bool:
        return any(t.maker is maker for member in self.members for t in member.reads.values())

    def _tensors(self) -> list[Tensor]:
        return [*self.inputs.values(), *(t for member in self.members for t in member.gives)]

    def _unread(self) -> list[Tensor]:
        read = {tensor for member in self.members for tensor in member.reads.values()}
        return [tensor for tensor in self._tensors() if tensor not in read]

    def _wire(self, member: Member, name: str) -> str | None:
        return self._wires.get(f"{member.label}.{name}") or self._wires.get(name)

    def _find(self, name: str, by_name: bool = False) -> Tensor | None:
        found = [tensor for tensor in self._tensors() if name in tensor.names]
        unread = [tensor for tensor in self._unread() if tensor in found]
        if len(unread) > 1:
            raise LoadError(
                f"'{name}' could be any of {quoted(tensor.names[0] for tensor in unread)}; "
                + ("choose one with wires=" if by_name else "write one of those")
            )
        return found[-1] if found else None

    def _wired_input(self, wired: str, member: Member, name: str) -> Tensor:
        if wired.partition(".")[0] in {each.label for each in self.members}:
            raise self._not_found(wired, f"before the step '{member.label}'")
        return self._new_input(wired, member.inputs[name])

    def _new_input(self, name: str, spec: TensorConfig | None) -> Tensor:
        return self.inputs.setdefault(name, Tensor(name, spec))

    def _not_found(self, name: str, where: str) -> LoadError:
        names = quoted(tensor.names[0] for tensor in self._tensors()) or "none"
        return LoadError(f"there is no tensor '{name}' {where}; there are {names}")

    def outputs(self) -> dict[str, Tensor]:
        """Those that were asked for, or else all those of the steps that nothing reads from."""
        chosen: dict[str, Tensor] = {}
        for name, wanted in self._outputs.items():
            if not (tensor := self._find(wanted)) or tensor.maker is None:
                raise self._not_found(wanted, "that a step gives")
            chosen[name] = tensor
        ends = [member for member in self.members if not self._is_read(member)]
        for member in ends:
            if self._outputs and set(member.gives).isdisjoint(chosen.values()):
                raise LoadError(f"nothing reads the step '{member.label}'; remove it or wire it")
            for tensor in () if self._outputs else member.gives:
                name = member.label if tensor.unnamed and len(ends) > 1 else tensor.name
                if other := chosen.get(name):
                    raise LoadError(
                        f"nothing reads '{other.names[0]}' or '{tensor.names[0]}'. Pass the first "
                        "to a step with wires=, or return both with outputs={NAME: TENSOR, ...}"
                    )
                chosen[name] = tensor
        for name, tensor in chosen.items():
            if name in self.inputs or list(chosen.values()).count(tensor) > 1:
                raise LoadError(
                    f"the pipeline's inputs and outputs need a name each, and '{name}' has another "
                    f"use; write outputs={{'result': '{tensor.names[0]}'}}"
                )
        return chosen

    def notes(self) -> Iterator[str]:
        """Sentences on the connections that were not made by name."""
        for member in self.members:
            for name, tensor in member.reads.items():
                if name != tensor.name:
                    yield f"'{member.label}.{name}' reads '{tensor.names[0]}'."

    def config(self, name: str, served: Mapping[str, Contract]) -> str:
        """The ensemble's config.pbtxt. `served` has the contract of each member's model."""
        outputs, size = self.outputs(), _max_batch_size(served.values())
        config = ModelConfig()

        def declare(listed: Any, name: str, spec: TensorConfig) -> None:
            dims = spec.shape[bool(size) :]
            listed.add(name=name, data_type=config_type(spec.datatype), dims=dims)

        for own, tensor in self.inputs.items():
            readers = [
                served[member.model].inputs[key]
                for member in self.members
                for key, read in member.reads.items()
                if read is tensor
            ]
            declare(config.input, own, min(readers, key=lambda spec: spec.shape.count(-1)))
            config.input[-1].optional = all(spec.optional for spec in readers)
        for own, tensor in outputs.items():
            assert tensor.maker
            declare(config.output, own, served[tensor.maker.model].outputs[tensor.name])

        names = {tensor: own for own, tensor in (self.inputs | outputs).items()}
        steps = ModelConfig()
        for member in self.members:
            step = steps.ensemble_scheduling.step.add(
                model_name=member.model, model_version=member.version
            )
            step.input_map.update({key: names[tensor] for key, tensor in member.reads.items()})
            for tensor in member.gives:
                if tensor not in names and tensor not in self._unread():
                    is_free = not tensor.unnamed and tensor.name not in names.values()
                    names[tensor] = tensor.name if is_free else tensor.names[0]
                if tensor in names:
                    step.output_map[tensor.name] = names[tensor]
        head = header("add_pipeline") + to_text(ModelConfig(name=name, platform="ensemble"))
        return f"{head}max_batch_size: {size}\n{to_text(config)}{_MAPS}{to_text(steps)}"


def _max_batch_size(members: Iterable[Contract]) -> int:
    """0, unless every member batches or takes any number of rows along its first axis."""
    sizes = []
    for member in members:
        specs = (*member.inputs.values(), *member.outputs.values())
        if member.batched:
            sizes.append(member.max_batch_size)
        elif not all(len(spec.shape) > 1 and spec.shape[0] == -1 for spec in specs):
            return 0
    return min(sizes, default=0)


def _fits(tensor: Tensor, spec: TensorConfig | None) -> bool:
    if spec is None or tensor.spec is None:
        return True
    return tensor.spec.datatype == spec.datatype and shapes_agree(tensor.spec, spec)


def _described(name: str, spec: TensorConfig | None) -> str:
    return f"'{name}' ({spec.datatype} {format_shape(spec.shape)})" if spec else f"'{name}'"
