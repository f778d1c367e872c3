"""The config as a model reads it, and as `auto_complete_config` adds to it."""

import json
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]


class ConfigConflictError(ValueError):
    """The model and its config disagree about `field`."""

    def __init__(self, field: str, conflict: str) -> None:
        super().__init__(f"{conflict}; make them agree, or leave it out of the config")
        self.field = field


class ModelConfig:
    def __init__(self, model_config: str) -> None:
        self._model_config: Json = json.loads(model_config)
        self._name = f"model '{self._model_config.get('name', '')}'"
        # Errors are in Triton's words, which tests look for.
        self._where = f"in auto-complete-config function for {self._name}"

    def as_dict(self) -> Json:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        """As in Triton, it may raise the config's value but not lower it."""
        if (written := self._model_config.get("max_batch_size", 0)) > max_batch_size:
            raise self._conflict("max_batch_size", written, max_batch_size)
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ConfigConflictError(
                    scheduler,
                    f"Configuration specified scheduling_choice as '{scheduler}', but "
                    f"auto-complete-config function for {self._name} tries to set "
                    "scheduling_choice as 'dynamic_batching'",
                )
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Json) -> None:  # noqa: A002 - Triton's name
        self._add("input", input, ("name", "data_type", "dims", "optional"))

    def add_output(self, output: Json) -> None:
        self._add("output", output, ("name", "data_type", "dims"))

    def set_model_transaction_policy(self, transaction_policy_dict: Json) -> None:
        _check_keys(
            f"model transaction property {self._where}", transaction_policy_dict, ("decoupled",)
        )
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, wanted in transaction_policy_dict.items():
            if policy.setdefault(key, wanted) != wanted:
                raise self._conflict(f"model_transaction_policy.{key}", policy[key], wanted)

    def _add(self, side: str, tensor: Json, keys: tuple[str, ...]) -> None:
        what = f"{side} '{tensor.get('name', '')}' {self._where}"
        _check_keys(what, tensor, keys)
        if missing := [key for key in keys[:3] if key not in tensor]:
            raise ValueError(f"{what} is missing '{missing[0]}' property.")
        tensor = tensor | {"dims": [int(size) for size in tensor["dims"]]}
        listed = self._model_config.setdefault(side, [])
        for index, written in enumerate(listed):
            if written["name"] == tensor["name"]:
                for key, wanted in tensor.items():
                    if written.get(key) not in (wanted, None, [], "TYPE_INVALID"):
                        raise ConfigConflictError(
                            f"{side}[{index}].{key}",
                            f"{self._name}, tensor '{tensor['name']}': the model expects {key} "
                            f"{wanted} but the model configuration specifies {key} {written[key]}",
                        )
                written.update(tensor)
                return
        listed.append(tensor)

    def _conflict(self, field: str, written: object, wanted: object) -> ConfigConflictError:
        said = f"configuration specified {field} {written}, but {self._where} specified"
        return ConfigConflictError(field, f"{said} {field} {wanted}")


def _check_keys(what: str, given: Json, allowed: tuple[str, ...]) -> None:
    if unknown := [key for key in given if key not in allowed]:
        listed = " and ".join(", ".join(map(repr, allowed)).rsplit(", ", 1))
        raise ValueError(f"{what} contains property other than {listed}. Remove '{unknown[0]}'")


def get_input_config_by_name(model_config: Json, name: str) -> Json | None:
    return next((each for each in model_config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(model_config: Json, name: str) -> Json | None:
    return next((each for each in model_config.get("output", ()) if each["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))
