"""The part of `Model` that opens panels. Each is imported when it is asked for."""

from functools import partial
from typing import TYPE_CHECKING, Any, cast

from workbench._api.handle import ModelHandle
from workbench._api.predicting import Cost, Shapes
from workbench._lab.load.inputs import Inputs

if TYPE_CHECKING:
    from workbench._api.model import Model
    from workbench._api.remote import RemoteModel


class ClientPanels:
    """Those that need only the protocol, and so suit a model on another server too."""

    def draw(self) -> Any:
        from workbench._widgets import DrawPanel

        return DrawPanel(cast("Model | RemoteModel", self))

    def request_panel(self) -> Any:
        """A panel that does what `probe` does, with a form for each input."""
        from workbench._widgets import RequestPanel

        return RequestPanel(cast("Model | RemoteModel", self))

    def dashboard(self) -> Any:
        from workbench._widgets import BatchingPanel

        return BatchingPanel(cast("Model | RemoteModel", self))


class Panels(ModelHandle, ClientPanels):
    def editor(self) -> Any:
        from workbench._widgets import ConfigPanel

        return ConfigPanel(cast("Model", self))

    def simulator(self, *, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None) -> Any:
        """A panel over `simulate`, `stepper` and `tune`, whose arguments these are."""
        from workbench._widgets import SimulatorPanel

        return SimulatorPanel(cast("Model", self), cost, inputs, shapes)

    def stepper_panel(
        self, *, cost: Cost = None, inputs: Inputs = None, shapes: Shapes = None, **settings: Any
    ) -> Any:
        """`stepper` as a picture with buttons."""
        from workbench._widgets import StepperPanel

        make = partial(cast("Model", self).stepper, cost=cost, inputs=inputs, shapes=shapes)
        return StepperPanel(make, settings)
