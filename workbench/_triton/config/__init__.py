"""Triton's `config.pbtxt`: reading, checking, completing and editing it.

A load takes a config through `parse`, `validate`, `complete` and `with_defaults`, in that order.
No function changes the config that it is given.
"""

from workbench._triton.config.batching import batching_of, config_for, edit_batching
from workbench._triton.config.completion import complete, signature_of, with_defaults
from workbench._triton.config.editing import set_field
from workbench._triton.config.findings import ConfigError, Finding
from workbench._triton.config.forms import from_json, to_json, to_text
from workbench._triton.config.parsing import parse, read_text
from workbench._triton.config.paths import locate
from workbench._triton.config.proto import ModelConfig, schema
from workbench._triton.config.validation import validate, without_effect

__all__ = [
    "ConfigError",
    "Finding",
    "ModelConfig",
    "batching_of",
    "complete",
    "config_for",
    "edit_batching",
    "from_json",
    "locate",
    "parse",
    "read_text",
    "schema",
    "set_field",
    "signature_of",
    "to_json",
    "to_text",
    "validate",
    "with_defaults",
    "without_effect",
]
