"""What a change would do to a served model, its ensembles and its clients, before it goes live."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from workbench._base.errors import NotFoundError
from workbench._models.loading.ensemble_steps import Step, member_findings
from workbench._models.loading.planning import Plan
from workbench._server.runtime.entry import ModelEntry
from workbench._server.runtime.trial import Fault, InconclusiveError, faults_in_trial
from workbench._triton.config import ConfigError, Finding, ModelConfig, locate
from workbench._triton.config.contract import Contract, TensorConfig, reshaped
from workbench._triton.config.findings import error, quoted
from workbench._triton.samples import sample_input, usual_dims
from workbench._triton.tensors import Tensors, datatype_of, format_shape, shape_fits

if TYPE_CHECKING:
    from workbench._server.runtime.runtime import Runtime

_FREE_SIZE, _MAX_SAMPLE_ELEMENTS = 3, 1 << 26

Contracts = Mapping[str, Mapping[int, Contract]]  # by model and version


class BreakingChangeError(ConfigError):
    """The config would load, but the model or an ensemble would then fail."""

    way_ahead = "pass force=True"

    def __str__(self) -> str:
        return f"{super().__str__()}\nNothing was changed. To go ahead anyway, {self.way_ahead}"


@dataclass
class Review:
    own_failures: list[Finding] = field(default_factory=list)
    ensemble_failures: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    changes_tensors: bool = False

    @property
    def failures(self) -> list[Finding]:
        return [*self.own_failures, *self.ensemble_failures]


def review(runtime: "Runtime", entry: ModelEntry, plans: list[Plan]) -> Review:
    """Only what the change brings counts, so a model that fails already can still be tuned."""
    result, served = Review(), entry.served
    if not served:
        return result
    old, new = served[max(served)].plan, plans[-1]
    changes = list(_interface_changes(old.source.config, new.source.config))
    result.changes_tensors = bool(changes)
    if told := [change for _, change in changes if change]:
        result.notes.append(f"Its clients must change: {'; '.join(told)}.")
    blamed = changes[0][0] if changes else "version_policy"
    if lost := _lost_sides(old.source.config, new.source.config):
        message = (
            f"'{entry.name}' would have no {lost}. This text replaces the whole config, so it "
            "must list every tensor"
        )
        result.own_failures.append(error(message))
        return result
    try:
        for plan in plans:
            if _needs_trial(plan, bool(changes), is_new=plan.source.version not in served):
                faults = _new_faults(runtime, entry, old, plan)
                result.own_failures += [_finding_of(fault, changes) for fault in faults]
    except InconclusiveError as cause:
        result.notes.append(f"The change was not tried on a request, because {cause}.")
    result.own_failures = list(dict.fromkeys(result.own_failures))
    contracts = {entry.name: {each.source.version: Contract(each.source.config) for each in plans}}
    for ensemble in runtime.serving():
        _review_ensemble(runtime, ensemble, contracts, blamed, result)
    return result


def review_together(runtime: "Runtime", contracts: Contracts) -> Review:
    """What would become of the other ensembles if these models all changed at once."""
    result = Review()
    for ensemble in runtime.serving():
        if ensemble.name not in contracts:
            _review_ensemble(runtime, ensemble, contracts, "", result)
    return result


def as_warnings(failures: list[Finding]) -> list[Finding]:
    return [replace(each, severity="warning") for each in failures]


def _lost_sides(old: ModelConfig, new: ModelConfig) -> str:
    sides = [s for s in ("input", "output") if getattr(old, s) and not getattr(new, s)]
    return " and no ".join(f"{side}s" for side in sides)


def _interface_changes(old: ModelConfig, new: ModelConfig) -> Iterator[tuple[str, str]]:
    """The field of each change, and what to tell clients. That is empty if they can carry on."""
    before, after = Contract(old), Contract(new)
    sides = [("input", before.inputs, after.inputs), ("output", before.outputs, after.outputs)]
    for kind, was, now in sides:
        former = _former_names(was, now)
        for index, (name, tensor) in enumerate(now.items()):
            path, earlier = f"{kind}[{index}]", was.get(former.get(name, ""))
            if earlier is None:
                is_needed = kind == "input" and not tensor.optional
                yield f"{path}.name", f"input '{name}' is new" * is_needed
                continue
            if earlier.name != name:
                yield f"{path}.name", f"{kind} '{earlier.name}' is now '{name}'"
            if earlier.datatype != tensor.datatype:
                yield f"{path}.data_type", f"{kind} '{name}' is now {tensor.datatype}"
            if earlier.shape != tensor.shape:
                narrow, wide = (earlier, tensor) if kind == "input" else (tensor, earlier)
                told = f"{kind} '{name}' now has the shape {format_shape(tensor.shape)}"
                where = f"{path}.dims" if earlier.batched == tensor.batched else "max_batch_size"
                yield where, "" if shape_fits(narrow.shape, wide.shape) else told
            elif earlier.model_shape != tensor.model_shape:
                yield f"{path}.reshape", ""
            if earlier.optional != tensor.optional:
                yield f"{path}.optional", f"input '{name}' is now required" * earlier.optional
        if gone := [name for name in was if name not in former.values()]:
            yield kind, f"there is no {kind} {quoted(gone)} any more"
    if (
        streams := new.model_transaction_policy.decoupled
    ) != old.model_transaction_policy.decoupled:
        yield "model_transaction_policy", "it now answers only on a stream" * streams


def _former_names(was: Mapping[str, object], now: Mapping[str, object]) -> dict[str, str]:
    """The old name of each tensor. Names that went and names that came are paired in order."""
    came, went = [n for n in now if n not in was], [n for n in was if n not in now]
    renamed = dict(zip(came, went, strict=True)) if len(came) == len(went) else {}
    return {name: name for name in now if name in was} | renamed


# The trial


def _needs_trial(plan: Plan, tensors_changed: bool, is_new: bool) -> bool:
    """Other backends' files declare their tensors, and planning compares the config with those."""
    if plan.source.config.backend == "python":
        return tensors_changed or is_new
    # A new function or module has just been run on its example.
    return plan.source.config.backend in ("function", "pytorch") and tensors_changed and not is_new


def _finding_of(fault: Fault, changes: list[tuple[str, str]]) -> Finding:
    """At the fault's own tensor if that was edited, and otherwise at the first that was."""
    edited = {path.partition(".")[0] for path, _ in changes}
    if not changes or fault.field.partition(".")[0] in edited:
        return error(f"a trial request failed: {fault.message}", fault.field)
    path, told = changes[0]
    return error(f"a trial request failed{f' ({told})' * bool(told)}: {fault.message}", path)


def _new_faults(runtime: "Runtime", entry: ModelEntry, old: Plan, new: Plan) -> list[Fault]:
    def faults(plan: Plan, inputs: Tensors) -> list[Fault]:
        return faults_in_trial(plan, inputs, runtime.route, runtime.options)

    before, after = Contract(old.source.config), Contract(new.source.config)
    if not (found := faults(new, _sample(after, before))):
        return []
    known = faults(old, _sample(before, before))
    refuses_samples = any(not each.field for each in known)
    if refuses_samples and (real := _answered_request(entry, before, after)):
        found, known = faults(new, real[1]), faults(old, real[0])
    elif refuses_samples and not found[0].field:
        is_other_code = old.source.version != new.source.version
        if is_other_code or found[0].identity == known[0].identity:
            raise InconclusiveError("a made-up request fails without the change too")
    return [each for each in found if each.identity not in [other.identity for other in known]]


def _sample(contract: Contract, before: Contract) -> Tensors:
    """One row. An axis that has become variable keeps the size that clients send."""
    random, inputs = np.random.default_rng(0), {}
    former = _former_names(before.inputs, contract.inputs)
    for name, tensor in contract.inputs.items():
        earlier = before.inputs.get(former.get(name, ""), tensor)
        shape = earlier.shape if shape_fits(earlier.shape, tensor.shape) else tensor.shape
        dims = usual_dims(tensor, shape[tensor.batched :])
        sizes = [1] * tensor.batched + [size if size >= 0 else _FREE_SIZE for size in dims]
        if np.prod(sizes, dtype=float) > _MAX_SAMPLE_ELEMENTS:
            raise InconclusiveError(f"a sample of '{name}' would be too large")
        inputs[name] = sample_input(random, tensor, sizes)[0]
    return inputs


def _answered_request(
    entry: ModelEntry, before: Contract, after: Contract
) -> tuple[Tensors, Tensors] | None:
    """The last request that succeeded, under its old names and its new, if it still fits."""
    batch = next((b for b in entry.captures.recent() if not (b.errors or b.too_large)), None)
    if batch is None:
        return None
    kept = batch.requests[0][0]
    sent = {
        name: reshaped(kept[name], tensor.model_shape, tensor.shape)
        for name, tensor in before.inputs.items()
        if name in kept and shape_fits(kept[name].shape, tensor.model_shape)
    }
    former = _former_names(before.inputs, after.inputs)
    renamed = {name: sent[old] for name, old in former.items() if old in sent}

    def fits(tensor: TensorConfig) -> bool:
        if (array := renamed.get(tensor.name)) is None:
            return tensor.optional
        return datatype_of(array.dtype) == tensor.datatype and shape_fits(array.shape, tensor.shape)

    return (sent, renamed) if all(map(fits, after.inputs.values())) else None


# Ensembles


def _review_ensemble(
    runtime: "Runtime",
    ensemble: ModelEntry,
    contracts: Contracts,
    blamed: str,
    result: Review,
) -> None:
    config = next((version.config for version in ensemble.served.values()), ModelConfig())
    if all(step.model_name not in contracts for step in config.ensemble_scheduling.step):
        return

    def served(step: Step) -> Contract:
        return runtime.route(step.model, step.version).contract

    def planned(step: Step) -> Contract:
        if not (versions := contracts.get(step.model)):
            return served(step)
        if contract := versions.get(step.version or max(versions)):
            return contract
        raise NotFoundError(f"its version {step.version} would no longer be served")

    known = set(member_findings(config, served))
    found = [each for each in member_findings(config, planned) if each not in known]
    for each in locate(found, ensemble.written_text):
        place = f"{ensemble.name}/config.pbtxt" + f", line {each.line}" * bool(each.line)
        if each.field == "max_batch_size":  # batching alone is never stopped
            result.notes.append(f"In {place}, {each.message}.")
        else:
            message = f"the ensemble '{ensemble.name}' would fail ({place}): {each.message}"
            result.ensemble_failures.append(error(message, blamed))
