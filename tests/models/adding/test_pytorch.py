import numpy as np
import pytest

import workbench as wb
from tests.models.backends.serving import tensor
from tests.models.tabular.tables import X, assert_answers

pytestmark = pytest.mark.extra("torch")

ROWS = X.astype(np.float32)


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def network(torch):
    nn = torch.nn
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def answers(torch, module):
    return module.eval()(torch.tensor(ROWS)).detach().numpy()


def test_a_module_is_served_for_inference_and_left_in_training(server, torch, network):
    model = server.add("network", network, example=torch.zeros(1, 3))
    assert network.training
    assert "answers as the live model does" in model.notices[0]
    assert_answers(model, ROWS, 1e-5, OUTPUT__0=answers(torch, network))

    model.apply(model.config_text.replace("INPUT__0", "rows").replace("OUTPUT__0", "scores"))
    network[3].bias.data += 1
    model = server.add("network", network, example=ROWS)
    assert "answers as the live model does" in model.notices[0]
    assert_answers(model, ROWS, 1e-5, scores=answers(torch, network))


@pytest.mark.parametrize("compiles", [True, False])
def test_dicts_name_the_tensors(server, torch, compiles):
    class Pair(torch.nn.Module):
        def forward(self, left, right):
            return {"gap": left - right, "total": (left + right).sum(1)}

    class TracedPair(torch.nn.Module):
        def forward(self, left, right):
            return (lambda: Pair().forward(left, right))()

    inputs = {"right": ROWS, "left": 3 * ROWS}
    model = server.add(f"pair-{compiles}", Pair() if compiles else TracedPair(), example=inputs)
    assert any("traced" in notice for notice in model.notices) != compiles
    assert_answers(model, inputs, 1e-5, gap=2 * ROWS, total=4 * ROWS.sum(1))


@pytest.mark.parametrize("threshold", [0, 1e6])  # no test input reaches the second
def test_a_trace_that_fits_only_its_example_is_refused(server, torch, threshold):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return (lambda: x + 1 if x.sum() > threshold else x - 1)()

    with pytest.raises(wb.WorkbenchError, match="disagrees with the live one"):
        server.add("branching", Branching(), example=torch.zeros(1, 3))
    assert not (server.repository / "branching").exists()


def test_a_wrong_example_is_named(server, network):
    with pytest.raises(wb.WorkbenchError, match="needs example="):
        server.add("wrong", network)
    with pytest.raises(wb.WorkbenchError, match=r"fails on float64 \[60, 3\]"):
        server.add("wrong", network, example=X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_file_needs_an_example_or_a_config(server, torch, network, tmp_path):
    torch.jit.script(network).save(tmp_path / "net.pth")
    with pytest.raises(wb.WorkbenchError, match="does not tell the type"):
        server.add("file", tmp_path / "net.pth")
    server.add("file", tmp_path / "net.pth", example=ROWS)
    model = server.add("file", tmp_path / "net.pth")
    assert_answers(model, ROWS, 1e-5, OUTPUT__0=answers(torch, network))


def test_an_exported_program(server, torch, network):
    rows = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(network.eval(), (torch.tensor(ROWS),), dynamic_shapes=rows)
    model = server.add("program", program)
    assert "model.pt2. On the test inputs it answers as the live model does" in model.notices[0]
    assert_answers(model, ROWS, 1e-5, OUTPUT__0=answers(torch, network))


def test_a_module_that_mixes_rows_is_not_batched(server, torch, network):
    assert server.add("plain", network, example=ROWS).config["max_batch_size"] == 32
    assert server.add("mixing", torch.nn.Softmax(0), example=ROWS).config["max_batch_size"] == 0


@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_module_that_changes_its_buffers_keeps_one_state(server, torch, kind):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(2))

        def forward(self, x):
            self.count[:1].add_(1)
            return x + self.count[0]

    zero, folder = np.zeros((2, 1), np.float32), server.repository / f"counter-{kind}"
    (folder / "1").mkdir(parents=True)
    if kind == "script":
        torch.jit.save(torch.jit.script(Counter()), folder / "1/model.pt")
        tensors = (tensor(side, f"{side}__0", [-1, 1]) for side in ("input", "output"))
        (folder / "config.pbtxt").write_text("".join(tensors))
    else:
        rows = [{0: torch.export.Dim("rows")}]
        program = torch.export.export(Counter(), (torch.tensor(zero),), dynamic_shapes=rows)
        torch.export.save(program, folder / "1/model.pt2")
    model = server.load(folder.name)
    assert [next(iter(model.infer(zero).values()))[0, 0] for _ in range(3)] == [1, 2, 3]
    assert model.config["max_batch_size"] == 0
