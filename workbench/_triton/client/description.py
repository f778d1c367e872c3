"""What a server says about one of its models."""

from dataclasses import dataclass, field
from typing import Any

from workbench._base.errors import WorkbenchError
from workbench._triton.client.arguments import Version
from workbench._triton.client.client import Client
from workbench._triton.config.contract import Contract


@dataclass(frozen=True)
class Description:
    metadata: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # empty without Triton's extension for it
    problem: str = ""  # why there is no metadata

    @property
    def contract(self) -> Contract:
        return Contract.from_metadata(self.metadata, self.config)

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
