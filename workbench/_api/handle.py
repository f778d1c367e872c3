"""What each part of `Model` stands on."""

from typing import TYPE_CHECKING

from workbench._frontends.operations import Operations
from workbench._runtime import ModelEntry, Runtime, State

if TYPE_CHECKING:
    from workbench._api.server import Server


class ModelHandle:
    def __init__(self, server: "Server", name: str) -> None:
        self._server = server
        self._endpoint = server._endpoint
        self._name = name
        if not server._is_inherited:
            server._entry(name)  # now, so that it still shows once the server's process has ended

    @property
    def name(self) -> str:
        return self._name

    @property
    def _runtime(self) -> Runtime:
        return self._server._runtime

    @property
    def _operations(self) -> Operations:
        return self._server._operations

    @property
    def _entry(self) -> ModelEntry:
        return self._server._entry(self._name)

    def _wait_until_loaded(self) -> None:
        """`%workbench` shows the app first, so the next cell may run while models load."""
        self._server._check_running()
        if self._entry.state[0] is State.LOADING:
            self._server._wait_until_started()
