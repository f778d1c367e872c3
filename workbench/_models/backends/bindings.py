"""Tensors that a model file knows by position or by several names, or does not fully describe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from workbench._triton.config import ConfigError, ModelConfig, set_field
from workbench._triton.config.completion import server_tensors
from workbench._triton.config.findings import error, quoted
from workbench._triton.config.proto import protocol_type
from workbench._triton.tensors import Signature, TensorSpec

_NUMBERED = re.compile(r".*__([0-9]{1,6})")


@dataclass(frozen=True)
class Binding(TensorSpec):
    """Its `datatype` is empty where the file does not tell it."""

    aliases: tuple[str, ...] = ()
    many: bool = False  # a list or dict, which holds whichever tensors the config names
    ragged: bool = False  # its rows need not have one shape

    def answers_to(self, name: str) -> bool:
        return name == self.name or name in self.aliases


def declared(config: ModelConfig, side: str) -> dict[str, str]:
    """The tensors that the model itself gets or gives, each with its datatype if that is set."""
    listed = {
        tensor.name: protocol_type(tensor.data_type) if tensor.data_type else ""
        for tensor in getattr(config, side)
    }
    return listed | {name: datatype for name, datatype, _ in server_tensors(config, side)}


def positions(names: Sequence[str], bindings: Sequence[Binding] = ()) -> dict[str, int]:
    """Triton's rule: by name if all are known, else by NAME__N if all have it, else in order."""
    known = {
        name: i for name in names for i, binding in enumerate(bindings) if binding.answers_to(name)
    }
    numbered = {name: int(match[1]) for name in names if (match := _NUMBERED.fullmatch(name))}
    for found in (known, numbered):
        if len(found) == len(names):
            return found
    return {name: index for index, name in enumerate(names)}


def by_position(config: ModelConfig, side: str, bindings: Sequence[Binding]) -> tuple[Binding, ...]:
    """The bindings under the names that the config gives them."""
    names = list(declared(config, side))
    named = list(bindings)
    if bindings and bindings[0].many:
        named = [replace(bindings[0], name=name) for name in names] or named
    elif getattr(config, side):
        taken: dict[int, str] = {}
        for name, index in positions(names, bindings).items():
            if index >= len(bindings):
                fault = f"but the model has {len(bindings)}: {quoted(b.name for b in bindings)}"
            elif taken.setdefault(index, name) != name:
                fault = f"and so is '{taken[index]}'; give each its own number"
            else:
                named[index] = replace(bindings[index], name=name)
                continue
            message = f"'{name}' is {side} number {index}, counting from 0, {fault}"
            raise ConfigError([error(message, _path(config, side, name))])
        # An unused binding must not keep a name that the config gives to another.
        named = [
            binding
            if index in taken or binding.name not in names
            else replace(binding, name=f"__{index}")
            for index, binding in enumerate(named)
        ]
    return typed(config, side, named)


def typed(config: ModelConfig, side: str, bindings: Sequence[Binding]) -> tuple[Binding, ...]:
    """With the config's datatypes where the file has none."""
    datatypes = declared(config, side)
    filled = []
    for binding in bindings:
        datatype = binding.datatype or datatypes.get(binding.name, "")
        if not datatype and (binding.name in datatypes or not getattr(config, side)):
            message = (
                f"the model file does not tell the type of {side} '{binding.name}'; list each "
                f"{side} in config.pbtxt with its data_type and dims (`workbench inspect` writes a "
                "start)"
            )
            raise ConfigError([error(message, _path(config, side, binding.name))])
        filled.append(replace(binding, datatype=datatype or "FP32"))
    return tuple(filled)


def with_ragged_inputs(text: str, signature: Signature) -> str:
    """A config that lists the signature's inputs, letting those that can be ragged be so."""
    for index, binding in enumerate(signature.inputs):
        if isinstance(binding, Binding) and binding.ragged:
            text = set_field(text, f"input[{index}].allow_ragged_batch", True)
    return text


def as_bindings(specs: Sequence[TensorSpec]) -> list[Binding]:
    return [spec for spec in specs if isinstance(spec, Binding)]


def _path(config: ModelConfig, side: str, name: str) -> str:
    names = [tensor.name for tensor in getattr(config, side)]
    return f"{side}[{names.index(name)}].name" if name in names else side
