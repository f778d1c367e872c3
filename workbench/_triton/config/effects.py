"""Which fields the workbench acts on. Any other field is accepted with a warning."""

from collections.abc import Iterator
from typing import Any

from workbench._triton.config.findings import Finding, warning
from workbench._triton.config.paths import keyed
from workbench._triton.config.proto import ModelConfig, is_map, is_repeated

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
    "ModelSequenceBatching": "direct oldest max_sequence_idle_microseconds control_input state",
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
