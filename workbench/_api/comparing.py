"""The part of `Model` that finds why an answer is wrong, and `compare_answers`."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from workbench._api import probing
from workbench._api.handle import ModelHandle
from workbench._api.remote import RemoteModel
from workbench._client.arguments import version_number
from workbench._config import parse
from workbench._debug import sides
from workbench._debug.comparison import Comparison
from workbench._debug.following import follow
from workbench._debug.probe import Probe
from workbench._errors import RequestError
from workbench._jobs import Job
from workbench._paths import as_path
from workbench._ranges import whole_number
from workbench._runtime.ensemble import EnsembleVersion
from workbench._runtime.planning import Plan, plan_model


class Comparing(ModelHandle):
    def probe(
        self,
        inputs: Mapping[str, Any] | Any = None,
        *,
        version: int | None = None,
        shape: Mapping[str, Sequence[int]] | Sequence[int] | None = None,
        pixels: Mapping[str, str] | str | None = None,
        seed: int = 0,
    ) -> Probe:
        """Send one request and show all that comes of it; for an ensemble, each step.

        An input is an array, a list, text, typed values, a Pillow image, or a file as a `Path` or
        as bytes. A required input that is left out is random, as is any that is None. `shape`
        sizes variable axes, and `pixels` is an image's range: "0..1", "0..255", "-1..1" or
        "imagenet". With several inputs, give these three as dicts by name. An error from the
        server is not raised: it is the result's `error`.
        """
        self._wait_until_loaded()
        served = self._runtime.route(self.name, version_number(version))
        labels, outputs = served.plan.labels, list(served.contract.outputs)
        probe = Probe(self.name, served.version, {}, [], self._endpoint, labels, outputs)
        probing.fill(probe, served.contract, inputs, shape, pixels, seed)
        if isinstance(served, EnsembleVersion):
            return follow(self._runtime, served, probe)
        probing.send(probe, self._server._client)
        return probe

    def _side(self, version: int | None, cleanup: ExitStack) -> sides.Side:
        self._wait_until_loaded()
        plan = None if version is None else self._unserved_plan(version)
        if plan:
            side = sides.stored_side(plan, cleanup)
        else:
            served = self._runtime.route(self.name, version)
            plan = served.plan
            side = sides.served_side(self._server._client, self.name, served.version)
        side.labels = plan.labels
        if plan.source.config.backend == "onnxruntime":
            file = plan.source.file
            side.graph = file / "model.onnx" if file.is_dir() else file
        return side

    def _unserved_plan(self, version: int) -> Plan | None:
        """For a stored version that `version_policy` leaves out, if it can run on its own."""
        runtime, folder = self._runtime, self._runtime.folder(self.name)
        if version in self._entry.served or version not in folder.versions():
            return None
        config = parse(folder.read_config() or "")
        config.ClearField("version_policy")
        config.version_policy.specific.versions.append(version)
        [plan] = plan_model(folder, config, runtime.backends, runtime.options)
        return plan if plan.backend and plan.backend.graph else None


def compare_answers(
    first: object,
    second: object,
    data: Mapping[str, Any] | Any,
    labels: Any = None,
    *,
    node_inputs: int = 16,
) -> Comparison:
    """Give two models the same data, and show where their answers differ.

    Each is a served or remote model, a `(model, version)` pair, a Keras model, the path of an ONNX
    file, or a function. `data` is an array, or a dict of arrays, whose first axis counts the
    inputs. The nodes of an ONNX graph are checked on `node_inputs` of them.
    """
    node_inputs = whole_number("node_inputs", node_inputs, 0, 10**9)
    with ExitStack() as cleanup:
        return Comparison(_side(first, cleanup), _side(second, cleanup), data, labels, node_inputs)


def _side(model: Any, cleanup: ExitStack) -> sides.Side:
    model, version = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    version = version_number(version)
    if isinstance(model, Comparing):
        return model._side(version, cleanup)
    if isinstance(model, RemoteModel):
        where = f" at {model._client.endpoint.address()}"
        return sides.served_side(model._client, model.name, version, where)
    if version is not None:
        raise RequestError("only a served or remote model can be given as (model, version)")
    if isinstance(model, str | os.PathLike):
        return sides.onnx_side(as_path(model))
    if isinstance(model, Job):
        model = model.result()
    keras = sys.modules.get("keras")  # if it was never imported, this is no Keras model
    if keras and isinstance(model, keras.Model):
        return sides.keras_side(model, keras)
    if callable(model):
        return sides.function_side(model)
    raise RequestError(
        f"cannot compare this {type(model).__name__}; give a served or remote model, "
        "a Keras model, the path of an ONNX file or a function"
    )
