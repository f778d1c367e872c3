"""Triton's config schema, and the questions that the rest of the package asks of it."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from typing import Any, TypeAlias

from google.protobuf.descriptor import FieldDescriptor


def _import_schema() -> Any:
    """The generated module alone: its package imports gRPC, which checking a config never needs."""
    name = "tritonclient.grpc.model_config_pb2"
    package = importlib.util.find_spec("tritonclient.grpc")
    spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
    if "tritonclient.grpc" in sys.modules or not (spec and spec.loader):
        return importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return sys.modules.setdefault(name, module)  # which the package then takes as its own


schema: Any = _import_schema()
ModelConfig: TypeAlias = schema.ModelConfig

# The fields in which a sequence control may list its two values, each with their datatype.
FLAG_TYPES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
INTEGER_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
}


def is_repeated(field: Any) -> bool:
    if hasattr(field, "is_repeated"):  # newer protobuf releases drop `label` for it
        return bool(field.is_repeated)
    return bool(field.label == FieldDescriptor.LABEL_REPEATED)


def is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def entry_part(field: Any, part: str) -> Any:
    """The descriptor of a map's "key" or "value"."""
    return field.message_type.fields_by_name[part]


def copy_of(config: ModelConfig) -> ModelConfig:
    copy = ModelConfig()
    copy.CopyFrom(config)
    return copy


def protocol_type(data_type: int) -> str:
    """TYPE_FP32 is FP32 on the wire, and TYPE_STRING is BYTES."""
    name: str = schema.DataType.Name(data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def config_type(datatype: str) -> str:
    """The reverse of `protocol_type`, as a name."""
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
