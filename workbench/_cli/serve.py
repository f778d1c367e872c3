"""`workbench serve`: the notebook's server, from a shell."""

import argparse
import contextlib
import logging
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from workbench._base.collector import collect_less_often
from workbench._base.display import Table
from workbench._base.errors import LoadError, WorkbenchError
from workbench._base.files import as_path
from workbench._cli import serve_flags

if TYPE_CHECKING:
    from workbench._api import Server
    from workbench._models.repository.base_paths import BasePath
    from workbench._server import LogSettings

_log = logging.getLogger("workbench")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from workbench._api import Server
    from workbench._server import LogSettings

    ignored = serve_flags.ignored_flags(args)
    models = serve_flags.base_paths(args, ignored)
    serve_flags.translate_tf_serving_flags(args, bool(models))
    options = serve_flags.runtime_options(args, ignored)
    network = serve_flags.network_options(args)
    network = serve_flags.with_spare_ports(network) if models else network
    log_settings = LogSettings()
    _start_log(args, log_settings)
    for setting in ignored:
        _log.warning("%s has no effect here", setting)

    stopping = threading.Event()

    def on_signal(*_: object) -> None:
        stopping.set()
        for number in (signal.SIGINT, signal.SIGTERM):  # a second one ends the process at once
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    repositories = _repositories(args.model_repository or ())
    with (
        _linked(models, args.file_system_poll_wait_seconds) as (linked, as_given),
        Server(
            [*repositories, *linked], replace(options, as_given=as_given), network, log_settings
        ) as server,
    ):
        while not (stopping.is_set() or server._core.wait_until_started(0.1)):
            pass
        if not stopping.is_set():
            _report(server, args.exit_on_error)
        collect_less_often()
        while not stopping.is_set():
            time.sleep(0.1)  # Event.wait holds a lock that the signal handler would wait for
        _log.info("stopping once the accepted requests are answered")
    return 0


def _repositories(given: Sequence[str]) -> list[Path]:
    for location in given:
        if "://" in location:
            raise WorkbenchError(f"{location} is not a folder on this machine; copy it here first")
    return list(dict.fromkeys(as_path(each).resolve() for each in given))


@contextlib.contextmanager
def _linked(
    models: Sequence["BasePath"], seconds: float
) -> Iterator[tuple[list[Path], Callable[[str], str]]]:
    """A repository that follows the base paths, if there are any, and its `as_given`."""
    from workbench._models.repository.base_paths import LinkedRepository

    if not models:
        yield [], str
        return
    ended = threading.Event()

    def follow() -> None:
        said = ""
        while seconds and not ended.wait(seconds):
            try:
                repository.refresh()
            except WorkbenchError as error:
                if said != (said := str(error)):
                    _log.error("%s", said)

    def name_given_paths(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            record.msg, record.args = repository.as_given(record.getMessage()), ()
        return True

    with tempfile.TemporaryDirectory(prefix="workbench-links-") as root:
        repository = LinkedRepository(Path(root), models)
        repository.refresh()
        for model in models:
            if not (repository.root / model.name).exists():
                _log.warning("waiting for a version of '%s' in %s", model.name, model.path / "1")
        follower = threading.Thread(target=follow, name="workbench-links")
        follower.start()
        _log.addFilter(name_given_paths)
        try:
            yield [repository.root], repository.as_given
        finally:
            _log.removeFilter(name_given_paths)
            ended.set()
            follower.join()


def _report(server: "Server", exit_on_error: bool) -> None:
    tried = server._core.statuses()
    rows = [
        (entry.name, version, " ".join(f"{state}: {why}".split()) if why else state)
        for entry in tried
        for version, (state, why) in entry.version_states.items()
        or [("", (entry.state, entry.reason))]
    ]
    print(Table(["Model", "Version", "Status"], rows).text(), flush=True)
    failed = [entry.name for entry in tried if entry.error]
    if failed and exit_on_error:
        raise LoadError(
            f"failed to load {', '.join(failed)}; pass --exit-on-error=false to serve the rest"
        )
    for notice in server.notices:
        _log.warning("%s", notice)
    # Start-up scripts written for Triton wait for these words.
    names = {"gRPC": "GRPCInferenceService", "HTTP": "HTTPService", "metrics": "Metrics Service"}
    for service, url in server._urls.items():
        print(f"Started {names[service]} at {url}", flush=True)


class _LogFormat(logging.Formatter):
    def __init__(self, settings: "LogSettings") -> None:
        super().__init__()
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        level, moment = record.levelname[0], time.gmtime(record.created)
        if self._settings.values["log_format"] == "ISO8601":
            start = time.strftime(f"%Y-%m-%dT%H:%M:%SZ {level}", moment)
        else:
            start = time.strftime(f"{level}%m%d %H:%M:%S.{int(record.msecs):03}", moment)
        return f"{start} {super().format(record)}"


def _start_log(args: argparse.Namespace, settings: "LogSettings") -> None:
    settings.values |= {
        "log_file": str(args.log_file or ""),
        "log_info": args.log_info,
        "log_warning": args.log_warning,
        "log_error": args.log_error,
        "log_verbose_level": args.log_verbose,
        "log_format": args.log_format,
    }
    try:
        handler = (
            logging.FileHandler(args.log_file, encoding="utf-8")
            if args.log_file
            else logging.StreamHandler(sys.stderr)
        )
    except OSError as error:
        raise WorkbenchError(f"cannot write the log to {args.log_file}: {error.strerror}") from None
    handler.setFormatter(_LogFormat(settings))
    handler.addFilter(settings)
    _log.addHandler(handler)
    _log.setLevel(logging.DEBUG)
    _log.propagate = False  # a framework may put a handler of its own on the root logger
