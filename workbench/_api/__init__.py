"""The public API. Every panel, magic and command is a thin view of it."""

from workbench._api.comparing import compare_answers
from workbench._api.deploying import serve_on_ray
from workbench._api.model import Model
from workbench._api.remote import connect
from workbench._api.server import Server
from workbench._api.serving import running_servers, serve
from workbench._debug.input_checks import check_inputs
from workbench._deploy.samples import verify_export
from workbench._lab.run import compare
from workbench._lab.run_file import read
from workbench._lab.simulation.costs import CostCurve

__all__ = [
    "CostCurve",
    "Model",
    "Server",
    "check_inputs",
    "compare",
    "compare_answers",
    "connect",
    "read",
    "running_servers",
    "serve",
    "serve_on_ray",
    "verify_export",
]
