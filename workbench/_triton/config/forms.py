"""A config as Triton's JSON and as tidy text."""

import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import json_format, text_encoding

from workbench._triton.config.findings import ConfigError, Finding, brief, error
from workbench._triton.config.parsing import describe_type, unknown_choice, unknown_field
from workbench._triton.config.proto import (
    INTEGER_RANGES,
    ModelConfig,
    entry_part,
    is_map,
    is_repeated,
)
from workbench._triton.config.syntax import BOM, check_text_size


def to_json(config: ModelConfig) -> dict[str, Any]:
    """As `GET /v2/models/NAME/config` gives it. protobuf's own JSON would quote 64-bit numbers."""
    return _as_dict(config, defaults=True)


def from_json(text: str) -> ModelConfig:
    """A config from the JSON of a load request or of `to_json`."""
    check_text_size(text)
    try:
        content = json.loads(text.removeprefix(BOM))
    except json.JSONDecodeError as failure:
        message = f"the config is not valid JSON: {failure.msg}"
        raise ConfigError([Finding("error", message, "", failure.lineno, failure.colno)]) from None
    except (RecursionError, ValueError):
        raise ConfigError([error("the config's JSON has endless nesting or digits")]) from None
    if not isinstance(content, dict):
        raise ConfigError([error("the config must be a JSON object, in { }")])
    try:
        config = json_format.ParseDict(content, ModelConfig())
    except json_format.ParseError as failure:
        raise ConfigError([error(str(failure).partition("\n")[0][:500])]) from None
    _as_dict(config, defaults=False)  # protobuf lets an enum hold a number that has no name
    return config


def to_text(config: ModelConfig) -> str:
    lines = block_lines(ModelConfig.DESCRIPTOR, _as_dict(config, defaults=False))
    return "".join(f"{line}\n" for line in lines)


def _as_dict(message: Any, *, defaults: bool) -> dict[str, Any]:
    written = {field.name for field, _ in message.ListFields()}
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        says_scalar = field.name == "shape"  # `reshape { shape: [ ] }` is the usual spelling
        if field.name not in written and (field.has_presence or not (defaults or says_scalar)):
            continue
        value = getattr(message, field.name)
        if is_map(field):
            item = entry_part(field, "value")
            value = {str(key): _plain(item, value[key], defaults) for key in sorted(value)}
        elif is_repeated(field):
            value = [_plain(field, each, defaults) for each in value]
        else:
            value = _plain(field, value, defaults)
        result[field.name] = value
    return result


def _plain(field: Any, value: Any, defaults: bool) -> Any:
    if field.message_type is not None:
        return _as_dict(value, defaults=defaults)
    if field.enum_type is not None:
        if value not in field.enum_type.values_by_number:
            raise ConfigError([error(unknown_choice(str(value), field))])
        return field.enum_type.values_by_number[value].name
    if field.cpp_type == field.CPPTYPE_FLOAT:
        value = float(str(np.float32(value)))  # 0.1, not 0.10000000149
    if isinstance(value, float) and defaults and not math.isfinite(value):
        return json.dumps(value)  # JSON has no number for it
    return value


def block_lines(descriptor: Any, content: object, indent: str = "  ") -> list[str]:
    """The text of a block's fields, from a mapping in the shape of their JSON."""
    lines = []
    for name, value in as_mapping(descriptor.name, content).items():
        if name not in descriptor.fields_by_name:
            raise ConfigError([error(unknown_field(str(name), descriptor, ""))])
        lines += _field_lines(descriptor.fields_by_name[name], value, indent)
    return lines


def _field_lines(field: Any, value: Any, indent: str) -> list[str]:
    def braced(opening: str, content: object) -> list[str]:
        inner = block_lines(field.message_type, content, indent)
        return [opening, *(indent + line for line in inner), "}"] if inner else [opening + " }"]

    if is_map(field):
        is_text = entry_part(field, "key").cpp_type == field.CPPTYPE_STRING
        entries = [
            {"key": int(key) if not is_text and str(key).isdecimal() else key, "value": item}
            for key, item in as_mapping(field.name, value).items()
        ]
        return [line for entry in entries for line in braced(f"{field.name} {{", entry)]
    if not is_repeated(field):
        if field.message_type is None:
            return [f"{field.name}: {literal(field, value)}"]
        return braced(f"{field.name} {{", value)
    items = as_list(field.name, value)
    if field.message_type is None:
        inside = ", ".join(literal(field, item) for item in items)
        return [f"{field.name}: [ {inside} ]" if items else f"{field.name}: [ ]"]
    lines: list[str] = []
    for item in items:
        if lines:
            lines[-1] += ","
        lines += [indent + line for line in braced("{", item)]
    return [f"{field.name} [", *lines, "]"]


def as_mapping(name: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError([error(f"'{name}' takes a dict of fields, not {brief(repr(value))}")])
    return value


def as_list(name: str, value: object) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        raise ConfigError([error(f"'{name}' takes a list, not {brief(repr(value))}")])
    return list(value)


def literal(field: Any, value: object) -> str:
    """A Python value as it is written for a scalar field."""
    is_bool = isinstance(value, bool | np.bool_)
    if field.enum_type is not None:
        if not isinstance(value, str) or value not in field.enum_type.values_by_name:
            raise ConfigError([error(unknown_choice(str(value), field))])
        return value
    if field.cpp_type == field.CPPTYPE_STRING and isinstance(value, str):
        escaped = text_encoding.CEscape(value, as_utf8=True)  # type: ignore[arg-type]
        return f'"{escaped}"'
    if field.cpp_type == field.CPPTYPE_BOOL and is_bool:
        return "true" if value else "false"
    if isinstance(value, numbers.Real) and not is_bool:
        if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
            return repr(float(value))
        limits = INTEGER_RANGES.get(field.cpp_type)
        if limits and isinstance(value, numbers.Integral) and int(value) in limits:
            return str(int(value))
    message = f"'{field.name}' takes {describe_type(field)}, not {brief(repr(value))}"
    raise ConfigError([error(message)])
