"""The request panel: a form built from any model's inputs, and what the model answers."""

import math
import re
import threading
from typing import TYPE_CHECKING, Any, cast

from workbench._base.display import Table, to_panel
from workbench._base.errors import RequestError
from workbench._base.files import write_file
from workbench._base.images import MAX_PIXELS
from workbench._debug.filling import default_pixels, default_shape, layout_of
from workbench._debug.images import PIXEL_RANGES
from workbench._debug.probe import Probe, StepReport, draw_graph
from workbench._debug.tensor_display import whole_text
from workbench._notebook.panels import assets
from workbench._notebook.panels.panel import (
    NO_CURL,
    UPLOAD_LIMIT_BYTES,
    AnyModelPanel,
    State,
    free_path,
)
from workbench._triton.client import version_number
from workbench._triton.config.contract import TensorConfig
from workbench._triton.tensors import Array, format_shape

if TYPE_CHECKING:
    from workbench._api.base_model import BaseModel
    from workbench._api.model import Model

# Of the values and bytes in a request.
_SHOWN_CODE_LIMIT, _COPIED_CODE_LIMIT = 20_000, 300_000
_WHOLE_LIMIT = 300_000  # values or bytes of an output that the page is given
_PLOTTED_ROWS = 4
_NAMES_OF_FILES = re.compile("image|img|jpe?g|png|file|audio|encoded", re.IGNORECASE)


class RequestPanel(AnyModelPanel["BaseModel"]):
    """Sends images, files, text, typed or random values to any model."""

    def __init__(self, model: "BaseModel") -> None:
        self._probe: Probe | None = None
        self._shown: State | None = None
        self._shown_responses = 0
        self._fields: dict[str, State] = {}
        self._files: dict[str, tuple[str, bytes]] = {}
        self._sent = 0
        self._has_plotted = False
        super().__init__(model)

    @property
    def probe(self) -> Probe | None:
        """The last request and what came of it, as `model.probe` gives it."""
        return self._probe

    def _describe(self) -> State:
        status = self._status()
        if status["state"] != "READY":
            return {"model": status}
        contract = self._model._panel_contract()
        probe, was_streaming = self._probe, self._shown and self._shown["streaming"]
        if (
            probe
            and was_streaming
            and (not probe._stream or probe.responses[self._shown_responses :])
        ):
            self._show(probe)
        return {
            "model": status,
            "versions": self._model.versions,
            "inputs": [_form(port) for port in contract.inputs.values()],
            "fields": self._fields,
            "files": {name: title for name, (title, _) in self._files.items()},
            "limits": {"bytes": UPLOAD_LIMIT_BYTES, "pixels": MAX_PIXELS},
            "answer": self._shown or {"report": self._empty_graph()},
            "plotly": assets.plotly_reference() if self._has_plotted else None,
        }

    def _empty_graph(self) -> list[object] | None:
        """The steps of an ensemble that is served here, drawn before any request is sent."""
        if self._model._is_remote:
            return None
        served = cast("Model", self._model)._served(None)
        steps = [StepReport._of(step) for step in served.steps]
        return to_panel(draw_graph(steps, list(served.contract.outputs), {})) if steps else None

    def _on_upload(self, content: bytes, name: str, title: str) -> None:
        self._files[name] = title, content

    def _on_send(self, fields: dict[str, State], version: int | None) -> None:
        # If this fails, the last answer must not pass for this request's.
        self._on_stop()
        self._fields, self._probe, self._shown = fields, None, None
        given = {name: field for name, field in fields.items() if field["source"] != "none"}
        inputs = {name: self._value(name, field) for name, field in given.items()}
        shapes = {n: sizes for n, field in given.items() if (sizes := _sizes(n, field))}
        pixels = {name: field["pixels"] for name, field in given.items() if "pixels" in field}
        probe = self._model._probe(version_number(version), (inputs, shapes, pixels, self._sent))
        with self._lock:
            self._sent += 1
            self._probe = probe
            self._show(probe)
        if probe._stream:
            threading.Thread(target=self._follow, args=[probe], daemon=True).start()

    def _follow(self, probe: Probe) -> None:
        """Refresh more often than the timer does, so that the stream is seen to grow."""
        reader = threading.Thread(target=probe._read_stream, name="workbench-stream", daemon=True)
        reader.start()
        while reader.is_alive():
            reader.join(0.1)
            self._refresh()

    def _on_stop(self) -> None:
        if (probe := self._probe) and (stream := probe._stream):
            probe.notes.append("You stopped the stream, which cancelled the request.")
            stream.close()

    def close(self) -> None:
        self._on_stop()
        super().close()

    def _show(self, probe: Probe) -> None:
        streaming, self._shown_responses = bool(probe._stream), len(probe.responses)
        self._shown = {
            "streaming": streaming,
            "number": self._sent,
            "report": to_panel(probe._parts(named=False)),
            "code": _code(probe, _SHOWN_CODE_LIMIT),
            "failed": probe.error is not None,
            "outputs": list(probe.outputs),
        }

    def _on_values(self, name: str) -> str:
        return whole_text(self._output(name, _WHOLE_LIMIT))

    def _on_plot(self, name: str) -> State:
        """The first rows, each flattened. A column of single values is one row."""
        array = self._output(name, _WHOLE_LIMIT)
        if array.dtype == object or not array.size:
            raise RequestError(f"{name} holds no numbers to plot. Choose Values to read it.")
        self._has_plotted = True
        rows = array.reshape(len(array) if array.squeeze().ndim > 1 else 1, -1)
        return {"rows": rows[:_PLOTTED_ROWS].astype(float).tolist(), "count": len(rows)}

    def _on_save(self, name: str) -> str:
        path = free_path(f"{self._model.name}-{name}", ".txt")
        write_file(path, whole_text(self._output(name)).encode())
        return path.name

    def _output(self, name: str, limit: float = math.inf) -> Array:
        if not self._probe or name not in self._probe.outputs:
            raise RequestError("That answer is gone. Press Send for a new one.")
        if _size(array := self._probe[name]) > limit:
            raise RequestError(f"{name} is too large to show here. Save writes it to a file.")
        return array

    def _on_code(self) -> State:
        """The code of a request too large to write out at each send."""
        if not (code := self._probe and _code(self._probe, _COPIED_CODE_LIMIT)):
            raise RequestError(
                f"This request has more than {_COPIED_CODE_LIMIT:,} values. In Python, "
                "probe.curl and probe.python give the code of any request."
            )
        return code

    def _value(self, name: str, field: State) -> Any:
        if field["source"] in ("image", "file"):
            if name not in self._files:
                raise RequestError(f"Choose a file for input '{name}', or make it Random.")
            return self._files[name][1]
        if field["source"] == "lines":
            return field["text"].rstrip("\n").split("\n")
        return None if field["source"] == "random" else field["text"]

    def _table(self) -> Table:
        title = f"The request panel for {self._model.name} needs a notebook with widgets."
        return Table([], [], title, ["model.probe(inputs) sends the same requests."])


def _form(port: TensorConfig) -> State:
    """What the page needs to build one input's fields. The first source is chosen at first."""
    layout = layout_of(port)
    if port.datatype == "BYTES":
        texts = ["lines"] if max(port.shape, default=1) > 1 else ["text"]
        if -1 in port.shape and "text" in texts:
            texts.append("lines")
        sources = ["file", *texts] if _NAMES_OF_FILES.search(port.name) else [*texts, "file"]
        sources.append("random")
    elif layout:
        sources = ["image", "file", "values", "random"]
    else:
        sources = ["random", "values", "file"]
    raw = port.datatype == "BYTES" or (port.datatype == "UINT8" and not layout)
    ranges = ["0..255"] if "INT" in port.datatype else list(PIXEL_RANGES)
    if not layout or layout.channels != 3:
        ranges = [each for each in ranges if each != "imagenet"]
    return {
        "name": port.name,
        "declared": f"{port.datatype} {format_shape(port.shape)}",
        "sources": ["none"] * port.optional + sources,
        "file": "Any file (sent as bytes) or a .npy array" if raw else "A .npy array",
        "ranges": ranges,
        "varies": -1 in port.dims,
        "pixels": default_pixels(port),
        "shape": ", ".join(map(str, default_shape(port))) if -1 in port.shape else None,
    }


def _sizes(name: str, field: State) -> list[int]:
    words = re.findall(r"[^\s,x\N{MULTIPLICATION SIGN}()\[\]]+", field.get("shape", ""))
    if not all(word.isdecimal() for word in words):
        raise RequestError(f"The shape of '{name}' must be whole numbers, such as 1, 16.")
    return [int(word) for word in words]


def _size(array: Array) -> int:
    return sum(map(len, array.flat)) if array.dtype == object else array.size


def _code(probe: Probe, limit: int) -> State:
    if sum(map(_size, probe.inputs.values())) > limit:
        return {}
    return {"curl": probe.curl if probe._endpoint.http_url else NO_CURL, "python": probe.python}
