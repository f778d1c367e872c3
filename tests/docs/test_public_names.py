"""A public name has to keep working, so each is listed here and shown in a page."""

import ast
import inspect
import pkgutil
import re
import textwrap
import typing
from functools import cached_property

import pytest

import workbench as wb
from tests.docs.pages import PAGES, blocks, code_spans
from workbench._cli import _COMMANDS

JOB = "done error result stop"
MODEL = """name state reason versions config metadata statistics infer stream activity probe
    start_load benchmark runs draw request_panel dashboard"""
FIGURES = """settings requests errors seconds throughput latency_ms mean_batch_size batch_sizes
    queue_ms compute_ms notices marks recording"""
FINDING = "severity message field line column"
# Each class whose objects a user can hold.
MEMBERS = {
    "_api.server:Server": """repository http_url grpc_url metrics_url notices running add load
        add_pipeline unload index export app train_panel repository_panel stop""",
    "_api.model:Model": f"""{MODEL} notices config_text check apply configure trace timeline explain
        cost_curve simulate stepper tune doctor logs debug editor simulator stepper_panel
        config_draft config_history restore stored_versions serve_versions pad""",
    "_api.remote:Connection": "running close",
    "_api.remote:RemoteModel": MODEL,
    "_api.deploying:Deployment": "running close http_url replicas stop",
    "_api.server:RepositoryIndex": "models",
    "_api.versions:StoredVersion": "version state reason format saved size network accuracy",
    "_api.versions:StoredVersions": "",
    "_api.change:Change": "summary diff seconds warnings notes",
    "_api.change:ConfigHistory": "",
    "_api.change:Revision": "number time summary text diff",
    "_models.backends.python.backend:LogLine": "time level instance text",
    "_triton.client:InferResult": "model version latency_ms",
    "_triton.client:Stream": "close",
    "_triton.config:Finding": FINDING,
    "_debug.log:Capture": "inputs id parameters time version batch error traceback send save",
    "_debug.log:SavedRequest": "path curl",
    "_debug.comparison:Comparison": """names notes outputs errors max_error predictions changed
        accuracy cosine worst node""",
    "_debug.comparison:OutputPair": """names values errors max_error mean_error nans infinities
        cosine""",
    "_debug.probe:StepReport": "model version state start_ms duration_ms inputs outputs error",
    "_debug.input_checks:InputCheck": "findings unsure mended",
    "_debug.input_checks:InputFinding": "kind message fix",
    "_debug.log:Log": "lines requests failures load_error",
    "_debug.onnx_nodes:NodeFinding": "kind side name op_type output position row cause",
    "_debug.probe:Probe": """model version inputs outputs notes error latency_ms steps top curl
        responses python""",
    "_deploy.export:Export": "path repository target notes verify",
    "_deploy.samples:Verification": "results passed",
    "_models.doctor.problems:Problem": f"{FINDING} file fixes",
    "_models.doctor.problems:Remedy": "title certain",
    "_models.doctor.report:Applied": "file title diff",
    "_models.doctor.report:Report": "ok findings changes fix",
    "_lab.explanation:Explanation": "",
    "_lab.explanation:Insight": "kind title text advice step",
    "_lab.load.jobs:Benchmark": f"{JOB} progress stage runs",
    "_lab.load.jobs:Load": f"{JOB} windows",
    "_lab.recording:Recording": """model simulated requests batches timeline explain save
        responses places to_perfetto steps""",
    "_lab.run:Run": f"""{FIGURES} name send_times finish_times kept_up timeline explain save
        responses responses_per_second first_response_ms between_responses_ms steps""",
    "_lab.steps:Steps": "",
    "_lab.steps:StepFigures": """name model queue_ms compute_ms mean_batch_size busy calls after
        caller""",
    "_lab.run:Runs": "to_csv plot save",
    "_lab.run:Settings": "model version traffic protocol binary batch_size batching",
    "_lab.simulation.costs:CostCurve": """ms slowdown measured best_batch_size best_gain simulate
        stepper by_length""",
    "_lab.simulation.simulator:Comparison": "predicted measured error",
    "_lab.simulation.simulator:Measurement": f"{JOB} progress",
    "_lab.simulation.simulator:Prediction": f"""{FIGURES} traffic overloaded measure padding steps
        responses responses_per_second first_response_ms between_responses_ms ranges""",
    "_lab.tuning.result:Point": """settings throughput p99_ms meets_budget current on_frontier
        measured marks p99_range_ms""",
    "_lab.simulation.stepping:Stepper": """settings now_ms next_ms story log queue line instances
        latencies_ms first_response_ms recording send step wait""",
    "_lab.tuning.tuner:Tuner": f"{JOB} progress stage points",
    "_lab.tuning.result:Tuning": """traffic p99_ms points frontier current winner verdict diff
        notices replicas applied apply""",
    "_lab.traffic:Traffic": "concurrency rate arrivals seed",
    "_server.telemetry:Activity": "windows batch_sizes changes",
    "_notebook.panels:App": "close",
    "_notebook.panels:DrawPanel": "tensor",
    "_notebook.panels:RequestPanel": "probe close",
    "_notebook.panels:SimulatorPanel": "prediction",
    "_notebook.panels:StepperPanel": "stepper",
    "_notebook.panels:TrainPanel": "training",
    "mnist:Digits": "train_images train_labels test_images test_labels source notices",
    "mnist:Training": f"""{JOB} stage progress history accuracy confusion notices previous
        train_again""",
}
TOP = """CostCurve Model Server WorkbenchError check_inputs compare compare_answers connect mnist
    read serve serve_on_ray verify_export"""
MNIST = "Digits Training load normalize sample train"
COMMANDS = "convert demo doctor env export inspect lab perf ray serve simulate verify"


def members(kind):
    """What our own code defines on the class, or sets on its objects."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("workbench."):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for method in filter(inspect.isfunction, vars(base).values()):
                names |= set_by(method)
    return {name for name in names if not name.startswith("_")}


def set_by(method):
    if not method.__code__.co_filename.endswith(".py") or hasattr(method, "__wrapped__"):
        return set()  # a dataclass wrote it
    return {
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    }


def test_the_modules_and_the_commands():
    assert sorted(wb.__all__) == TOP.split()
    assert sorted(wb.mnist.__all__) == MNIST.split()
    assert sorted(_COMMANDS) == COMMANDS.split()
    modules = pkgutil.iter_modules(wb.__path__ + wb.mnist.__path__)
    assert [each.name for each in modules if not each.name.startswith("_")] == ["mnist"]


@pytest.mark.parametrize("place", MEMBERS)
def test_a_class_has_these_names_and_no_other(place):
    assert members(pkgutil.resolve_name(f"workbench.{place}")) == set(MEMBERS[place].split())


def test_the_pages_show_each():
    code = [each for page in PAGES.values() for each in code_spans(page) + blocks(page, "python")]
    shown = set(re.findall(r"\w+", " ".join(code)))
    assert set(" ".join([TOP, MNIST, *MEMBERS.values()]).split()) - shown == set()


def unexplained(name, thing):
    """What `help()` leaves out: the whole docstring, or the parameters that it does not name."""
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else inspect.getdoc(thing)
    if not text or text.startswith(f"{name}("):  # the second is what a dataclass writes itself
        return ["a docstring"]
    if not (inspect.isfunction(thing) or thing is wb.CostCurve):  # no other class is called
        return []
    names = []
    for parameter in inspect.signature(thing).parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            names += typing.get_args(parameter.annotation)[0].__annotations__
        elif parameter.name != "self" and not parameter.name.startswith("_"):
            names.append(parameter.name)
    named = re.findall(r"\w+", " ".join(re.findall("`([^`]+)`", text)))
    return [each for each in names if each not in named]


def test_help_explains_each_name_and_each_argument():
    things = {name: getattr(wb, name) for name in wb.__all__}
    things |= {f"mnist.{name}": getattr(wb.mnist, name) for name in wb.mnist.__all__}
    for place, names in MEMBERS.items():
        things[place] = kind = pkgutil.resolve_name(f"workbench.{place}")
        for name in names.split():
            member = inspect.getattr_static(kind, name, None)
            if inspect.isfunction(member) or isinstance(member, property | cached_property):
                things[f"{place}.{name}"] = getattr(kind, name)
    gaps = {place: unexplained(place.split(":")[-1], thing) for place, thing in things.items()}
    assert {place: gap for place, gap in gaps.items() if gap} == {}
