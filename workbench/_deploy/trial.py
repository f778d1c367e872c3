"""Runs the models of an export on a private server, to learn what they answer and what they use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from workbench._base.errors import RequestError
from workbench._base.files import TemporaryFolder
from workbench._deploy import samples
from workbench._deploy.samples import ModelSamples
from workbench._deploy.triton_model import ExportedModel
from workbench._models.backends.python.observer import Usage
from workbench._server import RuntimeOptions, ServerCore
from workbench._triton.client import Client, Endpoint
from workbench._triton.config import schema
from workbench._triton.data_sets import DataSet, requests_of
from workbench._triton.network import Listen, NetworkOptions

_LOAD_SECONDS = 1800
MAX_GIVEN = 8  # of the user's requests, for each model


@dataclass
class Trial:
    """What one model did."""

    samples: list[ModelSamples] = field(default_factory=list)  # for each version
    usage: Usage = field(default_factory=Usage)
    error: str = ""  # why it does not load, or why its copy does not answer the samples


def record(
    repositories: Sequence[Path], models: Sequence[ExportedModel], inputs: Mapping[str, DataSet]
) -> dict[str, Trial]:
    """Ask the stored models for samples. `inputs` has more requests for some of them."""
    trials = {model.name: Trial() for model in models}
    with _serving(repositories, trials) as (core, client):
        for model in models:
            status, trial = core.status(model.name), trials[model.name]
            for version in model.versions:
                if version not in status.configs:
                    trial.error = (status.error or "it took too long").partition("\n")[0]
                    why = f"it does not load here ({trial.error:.300})"
                    trial.samples.append(ModelSamples(model.name, version, unchecked=why))
                    continue
                given = []
                if model.name in inputs:
                    contract = core.served(model.name, version).contract
                    try:
                        given = requests_of(contract, inputs[model.name])[:MAX_GIVEN]
                    except RequestError as error:
                        raise RequestError(f"the inputs for '{model.name}': {error}") from None
                blank = ModelSamples(model.name, version, sequence_id=_sequence_id(model, models))
                trial.samples.append(samples.record(client, blank, given, model.notes))
    return trials


def _sequence_id(model: ExportedModel, models: Sequence[ExportedModel]) -> str:
    """The kind of id that it needs from a client, if any. An ensemble passes the id on."""
    batcher = model.config.sequence_batching
    if model.config.HasField("sequence_batching") and not batcher.iterative_sequence:
        types = {each.data_type for tensor in batcher.control_input for each in tensor.control}
        return "text" if schema.TYPE_STRING in types else "number"
    steps = {step.model_name for step in model.config.ensemble_scheduling.step}
    return max((_sequence_id(each, models) for each in models if each.name in steps), default="")


def repeat(repository: Path, recorded: Sequence[ModelSamples]) -> dict[str, Trial]:
    """Send the samples to the exported copies."""
    trials = {each.model: Trial() for each in recorded}
    with _serving([repository], trials, load_all=True) as (core, client):
        for each in recorded:
            if (verdict := samples.replay(client, each)).is_fault:
                cause = core.status(each.model).error or verdict.detail
                trials[each.model].error = cause.partition("\n")[0]
    return trials


@contextmanager
def _serving(
    repositories: Sequence[Path], trials: Mapping[str, Trial], load_all: bool = False
) -> Iterator[tuple[ServerCore, Client]]:
    """Each trial has its usage once the block has ended."""
    records = TemporaryFolder("workbench-usage-")
    options = RuntimeOptions(
        startup_models=("*",) if load_all else tuple(trials),
        execution_seconds=samples.ANSWER_SECONDS,
        drain_seconds=5,
        pin_cpus=False,
        queue_delays=False,
        usage_records=records.path,
    )
    network = NetworkOptions(None, Listen(0), None, max_input_bytes=1 << 30)
    core = ServerCore(repositories, options, network)
    try:
        core.wait_until_started(_LOAD_SECONDS)
        endpoint = Endpoint(grpc_url=core.urls()["gRPC"])
        with closing(Client(endpoint, timeout=samples.ANSWER_SECONDS)) as client:
            yield core, client
    finally:
        core.stop()
    for name, trial in trials.items():
        trial.usage = Usage.read(records.path, name)
    records.remove()
