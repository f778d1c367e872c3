"""The rules that a config must follow, as far as they need no other file.

What Triton refuses is an error. What it accepts is at most a warning, however wrong it looks.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import PureWindowsPath
from typing import Any

from workbench._triton.config.findings import (
    Finding,
    Fix,
    error,
    is_typo,
    nearest,
    setting,
    warning,
)
from workbench._triton.config.paths import keyed
from workbench._triton.config.proto import ModelConfig, is_map, is_repeated, schema
from workbench._triton.config.rules_schedulers import ensemble_findings, scheduler_findings
from workbench._triton.config.rules_tensors import tensor_findings, warmup_findings
from workbench._triton.config.syntax import PLACEHOLDER

MAX_FINDINGS = 50  # of each severity; nobody reads more
_RETIRED_PLATFORMS = ("custom", "caffe2_netdef")
_BACKEND_OF_PLATFORM = {
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
    "onnxruntime_onnx": "onnxruntime",
    "tensorrt_plan": "tensorrt",
    "pytorch_libtorch": "pytorch",
    "torch_aoti": "pytorch",
}
# For each block, by its name in the schema, the fields that have an effect. The list is of what
# works, so that a field which the schema gains later is reported until it is added here.
_HONOURED = {
    "ModelConfig": """
        name platform backend version_policy max_batch_size input output batch_input batch_output
        dynamic_batching sequence_batching ensemble_scheduling instance_group metric_tags
        default_model_filename parameters model_warmup response_cache model_transaction_policy
        optimization""",
    "ModelVersionPolicy": "latest all specific",
    "ModelVersionPolicy.Latest": "num_versions",
    "ModelVersionPolicy.Specific": "versions",
    "ModelInput": "name data_type format dims reshape allow_ragged_batch optional",
    "ModelOutput": "name data_type dims reshape label_filename",
    "ModelTensorReshape": "shape",
    "BatchInput": "kind target_name data_type source_input",
    "BatchOutput": "kind target_name source_input",
    "ModelDynamicBatching": """
        preferred_batch_size max_queue_delay_microseconds preserve_ordering priority_levels
        default_priority_level default_queue_policy priority_queue_policy""",
    "ModelQueuePolicy": """
        timeout_action default_timeout_microseconds allow_timeout_override max_queue_size""",
    "ModelSequenceBatching": """
        direct oldest max_sequence_idle_microseconds control_input state iterative_sequence""",
    "ModelSequenceBatching.StrategyDirect": "max_queue_delay_microseconds minimum_slot_utilization",
    "ModelSequenceBatching.StrategyOldest": """
        max_candidate_sequences preferred_batch_size max_queue_delay_microseconds
        preserve_ordering""",
    "ModelSequenceBatching.ControlInput": "name control",
    "ModelSequenceBatching.Control": """
        kind int32_false_true fp32_false_true bool_false_true data_type""",
    "ModelSequenceBatching.State": "input_name output_name data_type dims initial_state",
    "ModelSequenceBatching.InitialState": "name data_type dims zero_data data_file",
    "ModelEnsembling": "step",
    "ModelEnsembling.Step": "model_name model_version input_map output_map",
    "ModelInstanceGroup": "name kind count gpus passive profile",
    "ModelParameter": "string_value",
    "ModelWarmup": "name batch_size inputs count",
    "ModelWarmup.Input": "data_type dims zero_data random_data input_data_file",
    # These depend on the machine, so `_runtime/devices.py` says when they have no effect.
    "ModelOptimizationPolicy": "execution_accelerators cuda",
    "ModelOptimizationPolicy.Cuda": "graphs",
    "ModelResponseCache": "enable",
    "ModelTransactionPolicy": "decoupled",
}


def validate(config: ModelConfig, folder_name: str | None) -> list[Finding]:
    """Check a config as written. `folder_name` is None for a file that is in no repository."""
    findings = chain(
        _name_findings(config, folder_name),
        _runtime_findings(config),
        _version_findings(config),
        tensor_findings(config),
        scheduler_findings(config),
        ensemble_findings(config),
        _instance_findings(config),
        warmup_findings(config),
        _file_findings(config),
        _placeholder_findings(config),
    )
    kept: list[Finding] = []
    counts = {"error": 0, "warning": 0}
    for finding in findings:
        counts[finding.severity] += 1
        if counts["error"] > MAX_FINDINGS:
            break
        if counts[finding.severity] <= MAX_FINDINGS:
            kept.append(finding)
    return kept


def _name_findings(config: ModelConfig, folder_name: str | None) -> Iterator[Finding]:
    if folder_name and config.name and config.name != folder_name:
        yield error(
            f"the name '{config.name}' differs from the model's folder, '{folder_name}'; "
            "make them the same, or leave the name out",
            "name",
            setting(f'write name: "{folder_name}"', "name", folder_name),
        )


def _runtime_findings(config: ModelConfig) -> Iterator[Finding]:
    platform, backend = config.platform, config.backend
    expected = _BACKEND_OF_PLATFORM.get(platform)
    if backend in _BACKEND_OF_PLATFORM or backend == "ensemble":
        yield error(
            f"'{backend}' is a platform, not a backend; write platform: \"{backend}\"",
            "backend",
            _swapping("backend", "platform", backend, platform),
        )
    elif platform == "ensemble":
        if backend:
            fix = setting("remove it", "backend", None)
            yield error("an ensemble has no backend of its own; remove this line", "backend", fix)
    elif platform and backend and backend != expected:
        # Triton compares the two only for the backends that have a platform.
        is_checked = backend in _BACKEND_OF_PLATFORM.values()
        if platform == backend and is_checked:
            yield _unknown_platform(platform, backend)
        elif is_checked or expected:
            yield (error if is_checked else warning)(
                f"platform '{platform}' contradicts backend '{backend}'; remove the wrong one",
                "platform",
                setting("remove platform", "platform", None, certain=not expected),
                setting("remove backend", "backend", None, certain=False),
            )
    elif platform in _RETIRED_PLATFORMS:
        yield warning(f"only old releases of Triton have the platform '{platform}'", "platform")
    elif platform and not expected and config.default_model_filename != "model.py":
        yield _unknown_platform(platform, backend)


def _swapping(wrong: str, right: str, value: str, present: str) -> Fix:
    """Write `value` as the field `right`, which now holds `present`."""
    certain = present in ("", value, _BACKEND_OF_PLATFORM.get(value))
    change = [(wrong, None)] if present == value else [(right, None), (f"{wrong}#field", right)]
    return Fix(f'write {right}: "{value}"', (), change, certain)


def _unknown_platform(platform: str, backend: str) -> Finding:
    if platform in (*_BACKEND_OF_PLATFORM.values(), "python", "openvino", "vllm"):
        message = f"'{platform}' is a backend, not a platform; write backend: \"{platform}\""
        return error(message, "platform", _swapping("platform", "backend", platform, backend))
    platforms = [*_BACKEND_OF_PLATFORM, "ensemble"]
    partial = [name for name in platforms if platform.lower() in name]
    if guess := partial[0] if partial else nearest(platform, platforms):
        certain = len(partial) == 1 or is_typo(platform, guess, platforms)
        fix = setting(f'write platform: "{guess}"', "platform", guess, certain=certain)
        return error(f"unknown platform '{platform}'; did you mean '{guess}'?", "platform", fix)
    advice = f"name a backend, or use one of {', '.join(platforms)}"
    return error(f"unknown platform '{platform}'; {advice}", "platform")


def _version_findings(config: ModelConfig) -> Iterator[Finding]:
    if not config.HasField("version_policy"):
        return
    policy = config.version_policy
    choice = policy.WhichOneof("policy_choice")
    if choice is None:
        message = "an empty version_policy serves every version; choose latest, all or specific"
        yield warning(message, "version_policy")
    elif choice == "latest" and policy.latest.num_versions == 0:
        yield error("num_versions must be 1 or more, or nothing is served", "version_policy.latest")
    elif choice == "specific":
        path = "version_policy.specific.versions"
        if not any(version >= 0 for version in policy.specific.versions):
            yield error("list the versions to serve, as in versions: [ 1, 2 ]", path)
        elif min(policy.specific.versions) < 0:
            yield warning("a version is a folder's number, so it cannot be negative", path)


def _instance_findings(config: ModelConfig) -> Iterator[Finding]:
    kinds = schema.ModelInstanceGroup
    for index, group in enumerate(config.instance_group):
        path = f"instance_group[{index}]"
        if group.gpus and group.kind in (kinds.KIND_CPU, kinds.KIND_MODEL):
            yield error(
                f"a {kinds.Kind.Name(group.kind)} group cannot list gpus; "
                "remove them or use KIND_GPU",
                f"{path}.gpus",
                setting("remove gpus", f"{path}.gpus", None, certain=False),
                setting("write KIND_GPU", f"{path}.kind", "KIND_GPU", certain=False),
            )
        elif any(gpu < 0 for gpu in group.gpus):
            yield error("GPUs are numbered from 0", f"{path}.gpus")
        if group.count < 0:
            yield warning("a negative count is ignored and the default is used", f"{path}.count")
    if config.instance_group and all(group.passive for group in config.instance_group):
        yield warning("every instance is passive, so none will run a request", "instance_group")


def _file_names(config: ModelConfig) -> Iterator[tuple[str, str]]:
    yield "default_model_filename", config.default_model_filename
    for index, output in enumerate(config.output):
        yield f"output[{index}].label_filename", output.label_filename
    for index, sample in enumerate(config.model_warmup):
        for name in sorted(sample.inputs):
            path = keyed(f"model_warmup[{index}].inputs", name)
            yield f"{path}.input_data_file", sample.inputs[name].input_data_file
    for index, state in enumerate(config.sequence_batching.state):
        for number, initial in enumerate(state.initial_state):
            path = f"sequence_batching.state[{index}].initial_state[{number}]"
            yield f"{path}.data_file", initial.data_file


def _file_findings(config: ModelConfig) -> Iterator[Finding]:
    for path, name in _file_names(config):
        file = PureWindowsPath(name)  # which splits at both kinds of slash
        # Labels are looked for in the model's folder, and the others one level below it.
        depth = 0 if path.endswith("label_filename") else 1
        for part in file.parts:
            depth += -1 if part == ".." else 1
            if depth < 0:
                break
        if file.anchor or depth < 0 or "\0" in name:
            yield error(
                f"the file {name!r} is outside the model's folder; put it inside that folder",
                path,
            )


def _placeholder_findings(config: ModelConfig) -> Iterator[Finding]:
    texts = {name: getattr(config, name) for name in ("name", "backend")}
    for side in ("input", "output"):
        texts |= {f"{side}[{n}].name": each.name for n, each in enumerate(getattr(config, side))}
    for index, step in enumerate(config.ensemble_scheduling.step):
        texts[f"ensemble_scheduling.step[{index}].model_name"] = step.model_name
    texts |= dict(_file_names(config))
    for key in sorted(config.parameters):
        texts[keyed("parameters", key) + ".string_value"] = config.parameters[key].string_value
    for path, text in texts.items():
        if (match := PLACEHOLDER.search(text)) and match[0].startswith("$"):
            yield warning(
                f"{match[0]} looks like a template placeholder that was never filled", path
            )


def without_effect(config: ModelConfig, parameters: frozenset[str] | None) -> list[Finding]:
    """A warning for each ignored field of a config as written, before defaults are added.

    `parameters` holds the keys that the model's backend reads; None means that it reads all.
    """
    findings = [
        warning(f"{path} is accepted but has no effect in the workbench", path)
        for path in _ignored(config, "")
    ]
    for key in sorted(config.parameters):
        if parameters is not None and key not in parameters:
            known = ", ".join(sorted(parameters)) or "none"
            message = f"the parameter '{key}' has no effect in the workbench; this backend reads "
            findings.append(warning(message + known, keyed("parameters", key)))
    return findings


def _ignored(block: Any, prefix: str) -> Iterator[str]:
    honoured = _HONOURED.get(block.DESCRIPTOR.full_name.partition(".")[2], "").split()
    for field, value in block.ListFields():
        path = prefix + field.name
        if field.name not in honoured:
            yield path
        elif field.name == "execution_accelerators":
            continue
        elif field.message_type is not None and not is_repeated(field):
            yield from _ignored(value, f"{path}.")
        elif field.message_type is not None:
            for key, item in sorted(value.items()) if is_map(field) else enumerate(value):
                if not isinstance(item, str):
                    yield from _ignored(item, f"{keyed(path, key)}.")
