"""An ensemble's steps, and whether they fit the models that they name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeAlias

from workbench._base.errors import WorkbenchError
from workbench._triton.config import Finding, ModelConfig
from workbench._triton.config.contract import Contract, TensorConfig
from workbench._triton.config.findings import Fix, dims_text, error, is_typo, nearest, setting
from workbench._triton.config.paths import keyed
from workbench._triton.config.proto import config_type
from workbench._triton.config.validation import MAX_FINDINGS
from workbench._triton.tensors import format_shape

# Each ensemble tensor's first known use: whose it is, and how that model declares it.
_Uses: TypeAlias = dict[str, tuple[str, TensorConfig]]


@dataclass(frozen=True, eq=False)
class Step:
    model: str
    version: int | None
    inputs: dict[str, str]  # the member's tensor, then the ensemble's
    outputs: dict[str, str]

    @classmethod
    def of(cls, step: Any) -> "Step":
        version = None if step.model_version == -1 else step.model_version
        return cls(step.model_name, version, dict(step.input_map), dict(step.output_map))


def member_findings(
    config: ModelConfig, contract_of: Callable[[Step], Contract | None]
) -> Iterator[Finding]:
    """`contract_of` raises if a member is unavailable, and gives None if it cannot tell."""
    return islice(_step_findings(config, contract_of), MAX_FINDINGS)


def _step_findings(
    config: ModelConfig, contract_of: Callable[[Step], Contract | None]
) -> Iterator[Finding]:
    own = Contract(config)
    uses: _Uses = {
        spec.name: (config.name, spec) for spec in (*own.inputs.values(), *own.outputs.values())
    }
    for index, written in enumerate(config.ensemble_scheduling.step):
        step, path = Step.of(written), f"ensemble_scheduling.step[{index}]"
        try:
            member = contract_of(step)
        except WorkbenchError as failure:
            message = f"the ensemble depends on '{step.model}': {failure}"
            yield error(message, f"{path}.model_name")
            continue
        if member is None:
            continue
        if 0 < (limit := member.max_batch_size) < own.max_batch_size:
            yield error(
                f"the ensemble allows batches of {own.max_batch_size}, but '{step.model}' only "
                f"{limit}; lower the ensemble's max_batch_size",
                "max_batch_size",
                setting(f"write max_batch_size: {limit}", "max_batch_size", limit),
            )
        yield from _map_findings(step, path, member, uses, own)


def _map_findings(
    step: Step, path: str, member: Contract, uses: _Uses, own: Contract
) -> Iterator[Finding]:
    has_wrong_key = step.inputs.keys() - member.inputs.keys()  # which is then the cause
    for spec in member.inputs.values():
        if spec.name not in step.inputs and not spec.optional and not has_wrong_key:
            yield error(f"input_map gives '{step.model}' nothing for its input '{spec.name}'", path)
    sides = [("input", step.inputs, member.inputs), ("output", step.outputs, member.outputs)]
    for kind, mapping, specs in sides:
        for name, tensor in sorted(mapping.items()):
            where = keyed(f"{path}.{kind}_map", name)
            if name not in specs:
                yield error(
                    f"'{step.model}' has no {kind} '{name}', only {', '.join(specs)}; in "
                    f"{kind}_map the key is the member's tensor and the value the ensemble's",
                    where,
                    *_key_fixes(f"{path}.{kind}_map", name, mapping, specs),
                )
                continue
            spec = specs[name]
            owner, other = uses.setdefault(tensor, (step.model, spec))
            # The steps see the ensemble's own tensors as its `reshape` leaves them.
            is_reshaped = owner == own.model and other.shape != other.model_shape
            seen = replace(other, shape=other.model_shape) if is_reshaped else other
            if spec.datatype != seen.datatype or not shapes_agree(spec, seen):
                yield error(
                    f"tensor '{tensor}' is {seen.datatype} {format_shape(seen.shape)} for "
                    f"'{owner}' but {spec.datatype} {format_shape(spec.shape)} for '{step.model}'"
                    + "; the ensemble's reshape must give the step's dims, or be left out"
                    * is_reshaped,
                    _declaration(own, other, spec) or where,
                    *_type_fixes(own, other, spec),
                )


def _declaration(own: Contract, tensor: TensorConfig, wanted: TensorConfig) -> str:
    """The field that differs from `wanted`, if the ensemble itself declares this tensor."""
    field = "dims" if tensor.datatype == wanted.datatype else "data_type"
    for kind, tensors in (("input", own.inputs), ("output", own.outputs)):
        if tensors.get(tensor.name) is tensor:
            return f"{kind}[{list(tensors).index(tensor.name)}].{field}"
    return ""


def _type_fixes(own: Contract, tensor: TensorConfig, wanted: TensorConfig) -> Iterator[Fix]:
    """Never certain, as the step may be mapped to the wrong tensor."""
    if not (path := _declaration(own, tensor, wanted)):
        return
    if tensor.datatype != wanted.datatype:
        name = config_type(wanted.datatype)
        yield setting(f"write {name}", path, name, certain=False)
    elif tensor.shape != tensor.model_shape:
        yield setting("remove the reshape", path.replace(".dims", ".reshape"), None, certain=False)
    elif dims := list(wanted.dims if own.batched else wanted.shape):
        yield setting(f"write {dims_text('dims', dims)}", path, dims, certain=False)


def _key_fixes(
    path: str, key: str, mapping: Mapping[str, str], specs: Mapping[str, TensorConfig]
) -> Iterator[Fix]:
    free, entry = [name for name in specs if name not in mapping], keyed(path, key)
    if mapping[key] in free:
        yield Fix("swap the key and the value", (), [(entry, key), (f"{entry}#key", mapping[key])])
    elif guess := free[0] if len(free) == 1 else nearest(key, free):
        certain = len(free) == len(mapping.keys() - specs.keys()) == 1 or is_typo(key, guess, free)
        yield setting(f'write key: "{guess}"', f"{entry}#key", guess, certain=certain)


def shapes_agree(one: TensorConfig, other: TensorConfig) -> bool:
    """With their batch axes or without them, since only one of the two models may batch."""
    pairs = [(one.shape, other.shape), (one.dims, other.dims)]
    return any(
        len(left) == len(right)
        and all(a == b or -1 in (a, b) for a, b in zip(left, right, strict=True))
        for left, right in pairs
    )
