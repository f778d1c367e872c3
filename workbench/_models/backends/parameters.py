"""What a runtime needs from a config: the values of its `parameters`, and the outputs to fetch."""

from workbench._base.errors import LoadError
from workbench._triton.config import ModelConfig

MAX_THREADS = 1024  # a runtime that cannot start its threads aborts the process
_FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def outputs_to_fetch(config: ModelConfig) -> list[str]:
    """The outputs that clients see, and those that carry a sequence's state."""
    states = [state.output_name for state in config.sequence_batching.state]
    return list(dict.fromkeys([*(tensor.name for tensor in config.output), *states]))


def text_parameter(config: ModelConfig, key: str) -> str:
    # Indexing a protobuf map would add the key.
    return config.parameters[key].string_value.strip() if key in config.parameters else ""


def count_parameter(config: ModelConfig, key: str, maximum: int = MAX_THREADS) -> int:
    """The parameter's whole number. Zero, like no value, leaves the choice to the backend."""
    return as_count(key, text_parameter(config, key), maximum)


def flag_parameter(config: ModelConfig, key: str, default: bool = False) -> bool:
    text = text_parameter(config, key)
    return as_flag(key, text) if text else default


def as_flag(key: str, text: str) -> bool:
    if (word := text.strip().lower()) in _FLAGS:
        return _FLAGS[word]
    raise LoadError(f"parameter '{key}' must be true or false, not '{text}'")


def as_count(key: str, text: str, maximum: int = MAX_THREADS) -> int:
    text = text or "0"
    try:
        if 0 <= int(text) <= maximum:
            return int(text)
    except ValueError:
        pass
    raise LoadError(f"parameter '{key}' must be a whole number from 0 to {maximum}, not '{text}'")
