import os
import signal

import numpy as np
import psutil
import pytest

from tests.models.backends.serving import (
    FULL_BATCHES,
    in_one_batch,
    inspected,
    parameter,
    tensor,
    version_folder,
)
from tests.server.protocol.rig import eventually
from workbench import WorkbenchError
from workbench._triton.tensors import DTYPES

pytestmark = [pytest.mark.extra("torch"), pytest.mark.filterwarnings("ignore:.*torch.jit")]

A, B = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
SCRIPT = 'platform: "pytorch_libtorch"\n'


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def net(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())

        def forward(self, left, right):
            return self.layers(left - right), left * 2

    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def expected(torch, net):
    return [each.detach().numpy() for each in net(torch.tensor(A), torch.tensor(B))]


@pytest.fixture(scope="module")
def program(torch, net):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(net, (torch.tensor(A), torch.tensor(B)), dynamic_shapes=[rows, rows])


def tensors(left="INPUT__0", right="INPUT__1", scores="OUTPUT__0", doubled="OUTPUT__1"):
    """In the opposite order to the model's."""
    inputs = tensor("input", right, [3]) + tensor("input", left, [3])
    return inputs + tensor("output", doubled, [3]) + tensor("output", scores, [2])


def assert_batches(model, expected, left, right, scores, doubled):
    results = in_one_batch(model, [{left: A[:1], right: B[:1]}, {left: A[1:], right: B[1:]}])
    for name, wanted in zip((scores, doubled), expected, strict=True):
        np.testing.assert_allclose(np.concatenate([r[name] for r in results]), wanted, atol=1e-6)


def scripted(torch, server, code, config):
    class Module(torch.jit.ScriptModule):
        pass

    module = Module()
    module.define(code + "\n")
    module.save(version_folder(server, SCRIPT + config) / "model.pt")
    return server.load("m")


@pytest.mark.parametrize(
    "names",
    [
        ("INPUT__0", "INPUT__1", "OUTPUT__0", "OUTPUT__1"),
        ("input__0", "input__1", "output__0", "output__1"),
        ("left", "right", "scores__0", "doubled__1"),
    ],
)
def test_torchscript_is_batched_and_answers_as_pytorch(server, torch, net, expected, names):
    folder = version_folder(server, SCRIPT + FULL_BATCHES + tensors(*names))
    torch.jit.script(net.train()).save(folder / "model.pt")  # served without its dropout
    net.eval()
    model = server.load("m")
    assert_batches(model, expected, *names)
    assert model.notices == model.doctor().findings == []


def test_other_names_are_taken_in_order(server, torch):
    config = tensor("input", "b", [1]) + tensor("input", "c", [1]) + tensor("output", "d", [1])
    model = scripted(torch, server, "def forward(self, a, b): return a - b", config)
    assert model.infer({"b": np.float32([5]), "c": np.float32([2])})["d"] == 3


def test_dicts_in_and_out(server, torch):
    code = "def forward(self, d: Dict[str, Tensor]): return {'n': -d['x'], 'gap': d['x'] - d['y']}"
    config = tensor("input", "y", [1]) + tensor("input", "x", [1]) + tensor("output", "gap", [1])
    model = scripted(torch, server, code, config)
    inputs = {"x": np.float32([5]), "y": np.float32([2])}
    assert model.infer(inputs)["gap"] == 3
    with pytest.raises(WorkbenchError, match="returned 'n', 'gap', not 'gaps'"):
        model.apply(config.replace("gap", "gaps"))
    assert model.infer(inputs)["gap"] == 3


def test_strings_bfloat16_and_an_argument_with_a_default(server, torch):
    code = """def forward(self, words: List[str], x, more: Optional[Tensor] = None):
        return [word + '!' for word in words], x.mul_(2)"""
    config = tensor("input", "words", [-1], "STRING") + tensor("input", "x", [1], "BF16")
    config += tensor("output", "said", [-1], "STRING") + tensor("output", "y", [1], "BF16")
    inputs = {"words": np.array(["é".encode(), b""], object), "x": np.array([1.5], DTYPES["BF16"])}
    result = scripted(torch, server, code, config).infer(inputs)
    assert (result["said"].tolist(), result["y"][0]) == (["é!".encode(), b"!"], 3)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("", "does not tell the type of input 'INPUT__0'"),
        (tensors(right="INPUT__2"), "'INPUT__2' is input number 2.*the model has 2"),
        (tensors(doubled="more__0"), "and so is 'more__0'"),
        (tensor("input", "left", [3]) + tensor("output", "y", [2]), "also needs.*INPUT__1"),
        (tensors() + parameter("INFERENCE_MODE", "maybe"), "must be true or false"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(server, torch, net, config, words):
    torch.jit.script(net).save(version_folder(server, config) / "model.pt")
    with pytest.raises(WorkbenchError, match=words):
        server.load("m")


def test_files_that_are_no_program_are_explained(server, torch, net):
    file = version_folder(server, SCRIPT + tensors()) / "model.pt"
    torch.save(net.state_dict(), file)
    with pytest.raises(WorkbenchError, match=r"is from torch\.save.*torch\.export\.save"):
        server.load("m")
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(WorkbenchError, match="is cut short"):
        server.load("m")


def test_inspect_starts_a_config_and_a_failure_names_its_cause(
    server, torch, net, expected, capsys
):
    torch.jit.trace(net, (torch.tensor(A), torch.tensor(B))).save(version_folder(server) / "net.pt")
    model = inspected(server)
    assert "not given" in capsys.readouterr().out
    assert "Correct each data_type" in model.config_text
    with pytest.raises(WorkbenchError, match=r"^PyTorch failed: .*cannot be multiplied"):
        model.infer({"INPUT__0": A[:, :2], "INPUT__1": B[:, :2]})
    result = model.infer({"INPUT__0": A, "INPUT__1": B})
    np.testing.assert_allclose(result["OUTPUT__0"], expected[0], atol=1e-6)


def test_pt2_is_completed_batched_and_restarted(server, torch, program, expected):
    torch.export.save(program, version_folder(server, FULL_BATCHES) / "model.pt2")
    others = set(psutil.Process().children())
    model = server.load("m")
    names = ("INPUT__0", "INPUT__1", "OUTPUT__0", "OUTPUT__1")
    assert [each["shape"] for each in model.metadata()["outputs"]] == [[-1, 2], [-1, 3]]
    assert_batches(model, expected, *names)

    [child] = set(psutil.Process().children()) - others
    os.kill(child.pid, signal.SIGSEGV)
    eventually(lambda: set(psutil.Process().children()) - others - {child})
    assert_batches(model, expected, *names)

    for names in (
        ("input__0", "input__1", "a__0", "b__1"),
        ("left", "ARGS[1]", "RESULT[0]", "RESULT[1]"),
    ):
        assert model.check(FULL_BATCHES + tensors(*names)) == []
    [finding] = model.check(FULL_BATCHES + tensors().replace("[2]", "[5]"))
    assert "its shape in the model is [-1,2]" in finding.message
    server.stop()
    assert set(psutil.Process().children()) <= others


@pytest.mark.slow
def test_a_compiled_package_is_batched(server, torch, program, expected):
    names = ("ARGS[0]", "ARGS[1]", "OUTPUT__0", "OUTPUT__1")
    folder = version_folder(server, 'platform: "torch_aoti"' + FULL_BATCHES + tensors(*names))
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    assert_batches(server.load("m"), expected, *names)


def test_without_a_gpu_it_says_so(server, torch, net, expected):
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    config = "instance_group { kind: KIND_GPU } optimization { cuda { graphs: true } }"
    folder = version_folder(server, "max_batch_size: 4 " + tensors() + config)
    torch.jit.script(net).save(folder / "model.pt")
    model = server.load("m")
    assert ["sees no GPU" in model.notices[0], "graphs" in model.notices[1]] == [True, True]
    np.testing.assert_array_equal(model.infer({"INPUT__0": A, "INPUT__1": B})["OUTPUT__1"], A * 2)


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of PyTorch")
    return torch.cuda


@pytest.mark.gpu
@pytest.mark.parametrize("file", ["model.pt", "model.pt2"])
@pytest.mark.parametrize("graphs", ["false", "true"])
def test_on_a_gpu_it_answers_as_on_the_cpu(
    server, cuda, torch, net, program, expected, file, graphs
):
    last = cuda.device_count() - 1
    config = (
        f"instance_group {{ count: 2 gpus: {last} }} optimization {{ cuda {{ graphs: {graphs} }} }}"
    )
    path = version_folder(server, "max_batch_size: 4 " + tensors() + config) / file
    torch.jit.script(net).save(path) if file == "model.pt" else torch.export.save(program, path)
    model = server.load("m")
    assert (model.notices, model.config["instance_group"][0]["gpus"]) == ([], [last])
    for rows in (slice(4), slice(1), slice(1, 2), slice(2, 4), slice(4)):
        result = model.infer({"INPUT__0": A[rows], "INPUT__1": B[rows]})
        np.testing.assert_allclose(result["OUTPUT__0"], expected[0][rows], atol=1e-3)


@pytest.mark.gpu
def test_each_instance_has_a_stream_and_replays_its_graphs(cuda, torch):
    from workbench._models.backends.pytorch.cuda import StreamRunner

    streams = []

    def double(inputs):
        streams.append(cuda.current_stream())
        return {"y": inputs["x"] * 2}

    first, second = StreamRunner(double, 0, graphs=True), StreamRunner(double, 0, graphs=False)
    first.run({"x": torch.ones(2)})
    calls = len(streams)
    assert first.run({"x": torch.tensor([3.0, 4.0])})["y"].tolist() == [6, 8]
    assert len(streams) == calls
    second.run({"x": torch.ones(2)})
    assert len({streams[0], streams[-1], cuda.default_stream()}) == 3


@pytest.mark.gpu
def test_a_model_that_cannot_be_captured_runs_without_graphs(cuda, torch):
    from workbench._models.backends.pytorch.cuda import StreamRunner

    runner = StreamRunner(
        lambda inputs: {"y": inputs["x"] * inputs["x"].sum().item()}, 0, graphs=True
    )
    assert [runner.run({"x": torch.tensor([x])})["y"].item() for x in (2.0, 3.0)] == [4, 9]
