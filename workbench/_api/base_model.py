"""`BaseModel`: what needs only the inference protocol, and so works for a remote model too."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from workbench._base.display import ShownAsTable
from workbench._base.errors import RequestError, WorkbenchError
from workbench._debug.probe import Probe
from workbench._lab.load.jobs import Benchmark, BenchmarkOptions, Load, LoadOptions
from workbench._lab.load.runner import LocalServer
from workbench._lab.run import RunHistory, Runs
from workbench._server import Activity
from workbench._triton.client import (
    Endpoint,
    InferResult,
    Stream,
    describe,
    open_stream,
    version_number,
)
from workbench._triton.config.contract import Contract
from workbench._triton.tensors import Tensors

if TYPE_CHECKING:
    from workbench._api.remote import Connection
    from workbench._api.server import Server

ProbeArguments = tuple[object, object, object, int]  # inputs, shape, pixels and seed


class BaseModel(ShownAsTable, ABC):
    """What `Model` and `RemoteModel` have in common."""

    _is_remote: ClassVar[bool] = False

    def __init__(self, server: "Server | Connection", name: str) -> None:
        self._server, self._name = server, name

    @property
    def name(self) -> str:
        """The model's name on its server."""
        return self._name

    @property
    @abstractmethod
    def state(self) -> str: ...

    @property
    @abstractmethod
    def reason(self) -> str: ...

    @property
    @abstractmethod
    def versions(self) -> list[int]: ...

    @property
    def config(self) -> dict[str, Any]:
        """The config that is being served, as a dict, with the fields that were left out filled in.

        A remote server gives it only if it has Triton's model configuration extension.
        """
        return self._server._describer.config(self.name)

    def metadata(self) -> dict[str, Any]:
        """Return the protocol's model metadata: `versions`, `platform`, `inputs` and `outputs`."""
        return self._server._describer.metadata(self.name)

    def statistics(self) -> dict[str, Any]:
        """Return the protocol's statistics. `model_stats` has an entry for each served version.

        A remote server gives them only if it has Triton's statistics extension.
        """
        return self._server._describer.statistics(self.name)

    @abstractmethod
    def infer(
        self, inputs: Mapping[str, Any] | Any, *, version: int | None = None
    ) -> InferResult: ...

    def stream(
        self,
        inputs: Mapping[str, Any] | Any,
        *,
        version: int | None = None,
        protocol: str | None = None,
    ) -> Stream:
        """Send one request, and return a `Stream` that yields each response as it arrives.

        A response is like the result of `infer`, and so are `inputs` and `version`. Leaving the
        loop early cancels the request. A model that is not decoupled gives one response.
        `protocol` is "grpc" or "http"; the default is gRPC if the server's address for it is known.
        """
        contract = self._contract(version)
        tensors = contract.to_tensors(inputs)
        return open_stream(self._server._client, contract, tensors, version, protocol)

    def activity(self, seconds: float = 60) -> Activity:
        """Return the server's view of all traffic to the model in the last `seconds`, up to 600.

        The result has throughput and latency in `windows` of a quarter second, `batch_sizes`, and
        the `changes` of config. For a remote model it comes from the server's statistics, so it
        starts at the first call and has a `mean_ms` but no percentiles.
        """
        if not (isinstance(seconds, Real) and float(seconds) > 0):
            raise RequestError(f"seconds must be more than 0, got {seconds!r}")
        return self._activity(float(seconds))

    def start_load(self, concurrency: int | None = None, **options: Unpack[LoadOptions]) -> Load:
        """Start sending requests from another process, and return a `Load` job at once.

        The load runs for `seconds`, or until you call its `stop()`. Its `result()` is a `Run`.

        Give `concurrency` for that many clients, which each send again as soon as they are
        answered; the default is 8. Or give `rate` for that many requests a second, answered or not.
        `arrivals` then spaces them: "poisson" (the default), "even" or "bursty", drawn from `seed`.
        Without a rate, `arrivals` may be a list of send times to replay, in seconds.

        `inputs` is what to send: "random" (the default), "zero", or a data set. That is an array of
        rows, a dict of them, a data frame, a list of requests, or the path of perf_analyzer's input
        data. `shapes` sizes inputs of variable shape, as in {"tokens": [16]}, and `batch_size` is
        the rows in each request. `version` defaults to the newest. `protocol` is "http" or "grpc",
        and `binary=False` sends JSON tensors over HTTP. For a sequence model, `sequence_length` is
        the requests in each sequence; the default is 20.

        `warmup` is the seconds at the start that the run leaves out, `timeout` is how long a
        request may go unanswered (600 seconds), and `name` labels the run in tables and charts.
        """
        load = Load(
            self._endpoint,
            self.name,
            concurrency=concurrency,
            _local=self._local_server(),
            **options,
        )
        self._server._jobs.add(load)
        return load

    def benchmark(
        self, concurrency: int | Iterable[int] | None = None, **options: Unpack[BenchmarkOptions]
    ) -> Benchmark:
        """Measure throughput and latency at each level of load. Return a `Benchmark` job at once.

        Its `result()` has a `Run` for each level, and the model's `runs` keeps them too.
        `concurrency` is a number of clients, or a list of them. Or give `rate`, in requests a
        second, or a list of rates. Each level runs until its figures settle, or for `seconds`.

        `arrivals`, `seed`, `inputs`, `shapes`, `batch_size`, `version`, `protocol`, `binary`,
        `sequence_length`, `warmup`, `timeout` and `name` are as for `start_load`.
        """
        benchmark = Benchmark(
            self._endpoint,
            self.name,
            concurrency=concurrency,
            _local=self._local_server(),
            _keep=self._history.add,
            **options,
        )
        self._server._jobs.add(benchmark)
        return benchmark

    @property
    def runs(self) -> Runs:
        """The last 100 runs of this model's benchmarks, each labelled by name or by batching."""
        return self._history.runs

    def probe(
        self,
        inputs: Mapping[str, Any] | Any = None,
        *,
        version: int | None = None,
        shape: Mapping[str, Sequence[int]] | Sequence[int] | None = None,
        pixels: Mapping[str, str] | str | None = None,
        seed: int = 0,
    ) -> Probe:
        """Send one request, and return a `Probe` that shows its inputs, outputs and timing.

        `inputs` is an array, a list, text, typed values, a Pillow image, or a file as a `Path` or
        as bytes. A required input that is left out, or any that is None, gets random values drawn
        from `seed`. `shape` sizes variable axes, and `pixels` is the range to scale an image to:
        "0..1", "0..255", "-1..1" or "imagenet". If the model has several inputs, give these three
        as dicts by input name. `version` defaults to the newest.

        An error from the server is not raised: it is the result's `error`. For a model that is
        served here, the result also has the class labels and each step of an ensemble.
        """
        probe = self._probe(version_number(version), (inputs, shape, pixels, seed))
        probe._read_stream()
        return probe

    def draw(self, version: int | None = None, beside: int | None = None) -> Any:
        """Return a panel in which you draw a digit and see the model's answer.

        It asks `version`, by default the newest, and shows the answer of version `beside` too.
        """
        from workbench._notebook.panels import DrawPanel

        return DrawPanel(self, version_number(version), version_number(beside))

    def request_panel(self) -> Any:
        """Return a panel that does what `probe` does, with a form for each input."""
        from workbench._notebook.panels import RequestPanel

        return RequestPanel(self)

    def dashboard(self) -> Any:
        """Return a panel with live charts of the traffic, and controls for load and batching."""
        from workbench._notebook.panels import BatchingPanel

        return BatchingPanel(self)

    @property
    def _endpoint(self) -> Endpoint:
        return self._server._endpoint

    @property
    def _history(self) -> RunHistory:
        return self._server._histories.setdefault(self.name, RunHistory())

    def _contract(self, version: int | None) -> Contract:
        return describe(self._server._client, self.name, version).contract

    def _infer(self, inputs: Any, version: int | None, protocol: str | None) -> InferResult:
        """Asking for the model's tensors takes a round trip or two, so the last answer is tried.

        The server refuses what no longer fits. It cannot see the order of a data frame's columns.
        """
        server, key, sent = self._server, (self.name, version_number(version)), None
        send = partial(server._client.infer, self.name, version=version, protocol=protocol)
        if (known := server._contracts.get(key)) and not hasattr(inputs, "columns"):
            try:
                return send(sent := known.to_tensors(inputs))
            except RequestError:
                tensors = self._to_tensors(inputs, key)
                if sent and _layout(sent) == _layout(tensors):
                    raise
                return send(tensors)
            except WorkbenchError:  # some servers refuse outdated tensors with a 500
                server._contracts.pop(key, None)
                raise
        return send(self._to_tensors(inputs, key))

    def _to_tensors(self, inputs: Any, key: tuple[str, int | None]) -> Tensors:
        contract = self._server._contracts[key] = self._contract(key[1])
        return contract.to_tensors(inputs)

    @abstractmethod
    def _activity(self, seconds: float) -> Activity: ...

    @abstractmethod
    def _probe(self, version: int | None, given: ProbeArguments) -> Probe: ...

    # Panels ask for these three on every refresh, so they must be quick.

    @abstractmethod
    def _panel_metadata(self) -> dict[str, Any]: ...

    @abstractmethod
    def _panel_contract(self) -> Contract: ...

    @abstractmethod
    def _panel_batching(self) -> dict[str, Any]: ...

    def _local_server(self) -> LocalServer | None:
        """What lets a load read the server's trace, if the server is ours."""
        return None


def _layout(tensors: Tensors) -> list[object]:
    return [(name, array.dtype, array.shape) for name, array in tensors.items()]
