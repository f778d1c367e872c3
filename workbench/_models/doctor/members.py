"""An ensemble's steps, checked against its members as they are stored."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from workbench._base.errors import LoadError, NotFoundError
from workbench._models.doctor.cases import Examination
from workbench._models.loading.ensemble_steps import Step, member_findings
from workbench._models.repository import ModelFolder, disk
from workbench._triton.config import Finding, ModelConfig
from workbench._triton.config.contract import Contract
from workbench._triton.config.findings import Fix, error, nearest, quoted, setting
from workbench._triton.config.proto import copy_of
from workbench._triton.config.rules_tensors import unfinished_tensors


class Members:
    """`chain` names the ensembles that led here, ending with this one."""

    def __init__(
        self,
        folder: ModelFolder,
        chain: tuple[str, ...],
        find: Callable[[str], ModelFolder | None] | None,
        examine: Callable[[ModelFolder], Examination],
    ) -> None:
        self._folder, self._chain, self._examine = folder, chain, examine
        self._find = find or self._beside
        self._neighbours = [n for n in disk.subfolders(folder.path.parent) if n != folder.name]
        self._cases: dict[str, Examination] = {}

    def findings(self, written: ModelConfig) -> Iterator[Finding]:
        config = copy_of(written)
        config.name = self._folder.name
        found = list(member_findings(config, self._contract))
        named = {
            f"ensemble_scheduling.step[{index}].model_name": step.model_name
            for index, step in enumerate(config.ensemble_scheduling.step)
        }
        broken = {name: case.errors[0] for name, case in self._cases.items() if case.errors}
        for finding in found:
            if finding.field in named and named[finding.field] not in self._cases:
                fixes = self._renamings(named[finding.field], finding.field)
            else:  # a member that does not load is no safe guide
                fixes = [replace(f, certain=f.certain and not broken) for f in finding._fixes]
            yield replace(finding, _fixes=fixes)
        for path, name in named.items():
            if cause := broken.pop(name, None):
                message = f"the ensemble depends on '{name}', which does not load"
                yield error(f"{message}: {cause.message}", path)

    def _beside(self, name: str) -> ModelFolder | None:
        return ModelFolder(self._folder.path.parent / name) if name in self._neighbours else None

    def _contract(self, step: Step) -> Contract | None:
        if step.model in (self._folder.name, ""):
            return None  # the config's own rules refuse these
        if step.model in self._chain:
            circle = " -> ".join((*self._chain, step.model))
            raise LoadError(f"ensembles depend on each other in a circle: {circle}")
        if not (folder := self._find(step.model)):
            guess = nearest(step.model, self._neighbours)
            others = f"it holds {quoted(self._neighbours[:20])} besides"
            hint = f"did you mean '{guess}'?" if guess else others
            raise NotFoundError(f"the repository has no such model; {hint}")
        if step.model not in self._cases:
            self._cases[step.model] = self._examine(folder)
        return _contract_in(self._cases[step.model], step)

    def _renamings(self, name: str, path: str) -> list[Fix]:
        if name in self._neighbours or not (guess := nearest(name, self._neighbours)):
            return []
        # A model that is yet to be copied in may well differ from another in one letter.
        certain = guess.lower().replace("-", "_") == name.lower().replace("-", "_")
        return [setting(f'write model_name: "{guess}"', path, guess, certain=certain)]


def _contract_in(member: Examination, step: Step) -> Contract | None:
    """From the member's config as served or, failing that, as written if it can be trusted."""
    if member.served and step.version is not None and step.version not in member.served:
        raise NotFoundError(f"version {step.version} is not served, only {list(member.served)}")
    if config := member.newest if step.version is None else member.served.get(step.version):
        return Contract(config)
    config = member.written or ModelConfig()
    is_whole = config.input and config.output and not any(unfinished_tensors(config, "warning"))
    is_wrong = any(each.field.startswith(("input", "output")) for each in member.errors)
    may_add_tensors = member.backend is not None and member.backend.reads_config
    listed = {tensor.name for tensor in (*config.input, *config.output)}
    is_unsure = may_add_tensors and not {*step.inputs, *step.outputs} <= listed
    return Contract(config) if is_whole and not (is_wrong or is_unsure) else None
