"""System shared memory that clients register to pass tensors without a socket."""

import os
import threading
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from workbench._base import open_files
from workbench._base.errors import NotFoundError, RequestError, UnavailableError
from workbench._triton.messages import Parameters
from workbench._triton.protocol.limits import Limits
from workbench._triton.tensors import Buffer

_ROOT = Path("/dev/shm")


@dataclass(frozen=True)
class _Region:
    key: str
    offset: int
    size: int
    # Read and written as a file: a mapping would crash us if the client shrank the region.
    file: FileIO


class SharedMemory:
    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._regions: dict[str, _Region] = {}
        # A descriptor that was closed while in use could by then stand for another file.
        self._in_use = threading.Lock()

    def register(self, name: str, key: object, offset: object, size: object) -> None:
        self._check_allowed()
        if not name:
            raise RequestError("a shared memory region needs a name")
        if name in self._regions:
            raise RequestError(f"shared memory region '{name}' already in manager; unregister it")
        if not isinstance(key, str) or not key.lstrip("/") or "/" in key.lstrip("/"):
            raise RequestError(f"a shared memory key looks like '/input_data', got {key!r}")
        start, length = _count("offset", offset), _count("byte_size", size)
        try:
            file = FileIO(_ROOT / key.lstrip("/"), "r+", opener=_open_without_links)
        except (OSError, ValueError) as error:
            raise RequestError(f"Unable to open shared memory region: '{key}': {error}") from None
        if open_files.is_reserved(file.fileno()):
            file.close()
            raise UnavailableError(open_files.refusal("shared memory regions"))
        if start + length > (actual := os.fstat(file.fileno()).st_size):
            file.close()
            raise RequestError(
                f"failed to register shared memory region '{name}': {length} bytes from offset "
                f"{start} do not fit its {actual} bytes"
            )
        self._regions[name] = _Region(key, start, length, file)

    def unregister(self, name: str) -> None:
        """An empty name means all."""
        self._check_allowed()
        with self._in_use:
            for each in [name] if name else list(self._regions):
                if region := self._regions.pop(each, None):
                    region.file.close()

    def close(self) -> None:
        if self._allowed:
            self.unregister("")

    def status(self, name: str) -> list[dict[str, Any]]:
        regions = {name: self._region(name)} if name else dict(self._regions)
        return [
            {"name": each, "key": region.key, "offset": region.offset, "byte_size": region.size}
            for each, region in sorted(regions.items())
        ]

    def check_output(self, tensor: str, parameters: Parameters) -> None:
        if "shared_memory_region" in parameters:
            self._span(tensor, parameters)
            if parameters.get("classification"):
                raise RequestError(f"output '{tensor}' cannot use classification and shared memory")

    def read(self, tensor: str, parameters: Parameters, limits: Limits) -> bytes:
        with self._in_use:
            descriptor, offset, size = self._span(tensor, parameters)
            limits.check_tensor(tensor, "UINT8", [size])
            return os.pread(descriptor, size, offset)

    def write(self, tensor: str, parameters: Parameters, raw: Buffer) -> None:
        with self._in_use:
            descriptor, offset, size = self._span(tensor, parameters)
            if len(raw) > size:
                raise RequestError(
                    f"shared memory size specified with the request for output '{tensor}' ({size} "
                    f"bytes) should be at least {len(raw)} bytes to hold the results"
                )
            os.pwrite(descriptor, raw, offset)

    def _span(self, tensor: str, parameters: Parameters) -> tuple[int, int, int]:
        self._check_allowed()
        name = str(parameters["shared_memory_region"])
        region = self._region(name)
        offset = _count("shared_memory_offset", parameters.get("shared_memory_offset", 0))
        size = _count("shared_memory_byte_size", parameters.get("shared_memory_byte_size"))
        if offset + size > region.size:
            raise RequestError(
                f"Invalid offset + byte size for shared memory region: '{name}' has "
                f"{region.size} bytes, and '{tensor}' asks for {size} from offset {offset}"
            )
        return region.file.fileno(), region.offset + offset, size

    def _region(self, name: str) -> _Region:
        if region := self._regions.get(name):
            return region
        raise NotFoundError(f"Unable to find system shared memory region: '{name}'; register it")

    def _check_allowed(self) -> None:
        if not self._allowed:
            raise RequestError(
                "Client shared memory is disabled. Start the server with --allow-client-shm=true"
            )


def _open_without_links(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW)


def _count(name: str, value: object) -> int:
    if type(value) is not int or value < 0:
        raise RequestError(f"'{name}' must be a whole number from 0, got {value!r}")
    return value
