"""What a server says about one of its models."""

import json
from dataclasses import dataclass, field
from typing import Any

from workbench._base.errors import WorkbenchError
from workbench._triton.client.arguments import Version
from workbench._triton.client.client import Client
from workbench._triton.tensors import TensorSpec


@dataclass(frozen=True)
class Description:
    metadata: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # empty without Triton's extension for it
    problem: str = ""  # why there is no metadata

    @property
    def inputs(self) -> list[TensorSpec]:
        """Only the config tells which are optional."""
        optional = {each["name"] for each in self.config.get("input", []) if each.get("optional")}
        return [
            TensorSpec(
                each["name"], each["datatype"], tuple(each["shape"]), each["name"] in optional
            )
            for each in self.metadata.get("inputs") or []
        ]

    def columns(self) -> list[str]:
        """The names of a tabular model's columns, which a workbench server gives in its config."""
        listed = self.config.get("parameters", {}).get("COLUMNS", {}).get("string_value")
        return json.loads(listed) if listed and self.config.get("backend") != "python" else []

    @property
    def max_batch_size(self) -> int:
        """With no config, 1 if every input's first axis is free, and else 0."""
        free = all(spec.shape and spec.shape[0] == -1 for spec in self.inputs)
        return int(self.config.get("max_batch_size", free))

    @property
    def versions(self) -> list[int]:
        listed = self.metadata.get("versions") or []
        return sorted(int(each) for each in listed if str(each).isdecimal())


def describe(client: Client, model: str, version: Version) -> Description:
    metadata = client.metadata(model, version)
    try:
        return Description(metadata, client.config(model, version))
    except WorkbenchError:
        return Description(metadata)
