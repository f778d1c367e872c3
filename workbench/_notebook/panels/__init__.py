"""The notebook panels: thin views of the API. `panel.py` says how one works and how to add one."""

from workbench._notebook.panels.app import App
from workbench._notebook.panels.batching import BatchingPanel
from workbench._notebook.panels.config import ConfigPanel
from workbench._notebook.panels.cost import CostPanel
from workbench._notebook.panels.draw import DrawPanel
from workbench._notebook.panels.log import LogPanel
from workbench._notebook.panels.progress import ProgressPanel
from workbench._notebook.panels.repository import RepositoryPanel
from workbench._notebook.panels.request import RequestPanel
from workbench._notebook.panels.runs import RunsPanel
from workbench._notebook.panels.simulator import SimulatorPanel
from workbench._notebook.panels.stepper import StepperPanel
from workbench._notebook.panels.timeline import RecordingPanel, TimelinePanel
from workbench._notebook.panels.train import TrainPanel
from workbench._notebook.panels.tuner import TunerPanel

__all__ = [
    "App",
    "BatchingPanel",
    "ConfigPanel",
    "CostPanel",
    "DrawPanel",
    "LogPanel",
    "ProgressPanel",
    "RecordingPanel",
    "RepositoryPanel",
    "RequestPanel",
    "RunsPanel",
    "SimulatorPanel",
    "StepperPanel",
    "TimelinePanel",
    "TrainPanel",
    "TunerPanel",
]
