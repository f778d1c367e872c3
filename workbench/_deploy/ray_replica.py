"""One Ray Serve replica: a whole runtime, behind the workbench's own HTTP listener.

Requests are passed on to that listener, so every route answers exactly as on one server.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from ray import serve
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from yarl import URL

from workbench._base.accounts import Address, OwnerCheck
from workbench._base.errors import LoadError
from workbench._deploy.deployment import APPLICATION, added_up, refuse_sequences_on_ray
from workbench._deploy.ray_cluster import keep_replica_on_loopback
from workbench._server import RuntimeOptions, ServerCore
from workbench._triton.network import OPEN_PATHS, Listen, NetworkOptions

_CACHE_BYTES = 64 << 20
_REPORT_SECONDS = 5
_HOP_HEADERS = {"connection", "content-length", "expect", "transfer-encoding", "upgrade"}
_STATISTICS = re.compile(r"/v2/models/(.+/)?stats")
_CHANGES_STATE = re.compile(
    r"/v2/(repository/models/.+/(un)?load|logging|(models/.+/)?trace/setting)", re.DOTALL
)
_NOT_OWNER = (
    "this deployment answers only the account that started it; call from that account, with no "
    "X-Forwarded-For header, or deploy with allow_other_accounts=True"
)


class Replica:
    def __init__(
        self, repository: str, models: Sequence[str], any_host: bool, private_at: Address | None
    ) -> None:
        """`private_at` is the address of Serve's proxy, if only its owner may call it."""
        keep_replica_on_loopback()
        self._owner_check = private_at and OwnerCheck(private_at, private=True)
        options = RuntimeOptions(startup_models=tuple(models), cache_bytes=_CACHE_BYTES)
        hosts = ("*",) if any_host else ()
        self._network = NetworkOptions(Listen(0), None, None, allowed_hosts=hosts)
        self._core = ServerCore([Path(repository)], options, self._network)
        self._url = self._core.urls()["HTTP"]
        self._session: aiohttp.ClientSession | None = None
        try:
            self._load()
        except BaseException:
            self._stop()
            raise

    def _load(self) -> None:
        self._core.wait_until_started(None)
        entries = self._core.statuses()
        if failures := [f"'{entry.name}': {entry.error}" for entry in entries if entry.error]:
            raise LoadError(f"a replica failed to load {'; '.join(failures)}")
        # A model.py can add sequence batching to its own config.
        refuse_sequences_on_ray(each for entry in entries for each in entry.configs.values())

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"]
        if not (request.scope["raw_path"] in OPEN_PATHS or self._admits(request)):
            return _refusal(_NOT_OWNER, 403)
        if request.method == "POST" and _CHANGES_STATE.fullmatch(path):
            return _refusal("this would change one replica only; deploy the repository again")
        body, limit = bytearray(), self._network.max_input_bytes
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                return _refusal(f"the body is over {limit} bytes")
        headers = {k: v for k, v in request.headers.items() if k not in _HOP_HEADERS}
        target = request.scope["raw_path"].decode("latin-1"), request.url.query
        answer = await self._send(request.method, "?".join(filter(None, target)), headers, body)
        status = answer.status
        headers = {k: v for k, v in answer.headers.items() if k.lower() not in _HOP_HEADERS}
        if answer.content_length is None:
            return StreamingResponse(_relayed(answer), status, headers)
        content = await answer.read()
        if status == 200 and request.method == "GET" and _STATISTICS.fullmatch(path):
            content = orjson.dumps(await self._statistics_of_all(target[0]))
        return Response(content, status, headers)

    def _admits(self, request: Request) -> bool:
        if not (self._owner_check and self._owner_check.private):
            return True
        # Serve's proxy would report whichever peer that header names.
        peer = None if "x-forwarded-for" in request.headers else request.client
        return peer is not None and self._owner_check.identify((peer.host, peer.port)).admitted

    async def statistics(self, path: str) -> Any:
        return await (await self._send("GET", path, {}, b"")).json()

    async def describe(self) -> dict[str, Any]:
        models = (await self.statistics("/v2/models/stats"))["model_stats"]
        return {
            "name": serve.get_replica_context().replica_id.unique_id,
            "pid": os.getpid(),
            "requests": sum(each["inference_stats"]["success"]["count"] for each in models),
        }

    async def _statistics_of_all(self, path: str) -> Any:
        asked = serve.get_deployment_handle("Replica", APPLICATION).broadcast("statistics", path)
        reports = await asked.results_async(timeout_s=_REPORT_SECONDS, return_exceptions=True)
        return added_up(each for each in reports if isinstance(each, dict))

    async def _send(
        self, method: str, target: str, headers: dict[str, str], body: bytes | bytearray
    ) -> aiohttp.ClientResponse:
        if self._session is None:  # it has to be made on the loop that uses it
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
                skip_auto_headers=("Accept-Encoding", "Content-Type"),
            )
        url = URL(f"http://{self._url}{target}", encoded=True)
        return await self._session.request(method, url, headers=headers, data=body or None)

    async def __del__(self) -> None:
        """Serve calls this once the replica's last request is answered."""
        if self._session:
            await self._session.close()
        await asyncio.to_thread(self._stop)

    def _stop(self) -> None:
        self._core.stop()


async def _relayed(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    async with answer:  # closing it early cancels the request
        async for chunk in answer.content.iter_any():
            yield chunk


def _refusal(message: str, status: int = 400) -> Response:
    return Response(orjson.dumps({"error": message}), status, media_type="application/json")
