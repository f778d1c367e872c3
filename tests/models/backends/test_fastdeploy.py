"""Paddle is imported only in other processes, since it can crash this one."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest

from tests.models.backends.serving import (
    FULL_BATCHES,
    in_one_batch,
    inspected,
    tensor,
    version_folder,
)
from workbench import WorkbenchError
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.fastdeploy import Capabilities, configure, fit, settings
from workbench._triton.config import ConfigError, parse

needs_paddle = pytest.mark.extra("paddle")

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 12
MAKE = """
import numpy as np, paddle

x = np.arange(12, dtype=np.float32).reshape(4, 3) / 12
net = paddle.nn.Sequential(paddle.nn.Linear(3, 2), paddle.nn.Softmax())
net.eval()
paddle.jit.save(net, "json/model", input_spec=[paddle.static.InputSpec([None, 3], name="x")])
np.save("json.npy", net(paddle.to_tensor(x)).numpy())

with paddle.pir_utils.OldIrGuard():
    paddle.enable_static()
    main, start = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, start):
        given = paddle.static.data("x", [None, 3])
        scores = paddle.static.nn.fc(given, 2, activation="softmax")
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(start)
    np.save("pdmodel.npy", executor.run(main, {"x": x}, [scores])[0])
    paddle.static.save_inference_model("pdmodel/model", [given], [scores], executor, program=main)
"""
XPU_VALUES = {
    "cpu_threads": "3",
    "use_paddle_log": "1",
    "kunlunxin_id": "1",
    "l3_workspace_size": "1024",
    "locked": "1",
    "autotune": "0",
    "precision": "int8",
    "adaptive_seqlen": "true",
    "enable_multi_stream": "0",
    "gm_default_size": "2048",
}


def block(device, name, **values):
    parameters = "".join(f'parameters {{ key: "{k}" value: "{v}" }} ' for k, v in values.items())
    return f'{device}_execution_accelerator {{ name: "{name}" {parameters} }}\n'


def optimization(*blocks):
    return "optimization { execution_accelerators { " + "".join(blocks) + " } }"


def tensorrt(low="1 3", best="2 3", high="4 3"):
    shapes = {"min_shape": low, "opt_shape": best, "max_shape": high}
    blocks = [block("gpu", name, x=shape) for name, shape in shapes.items() if shape]
    return optimization(block("gpu", "tensorrt", precision="trt_fp16"), *blocks)


XPU = optimization(block("cpu", "paddle_xpu", **XPU_VALUES))


def fitted(text, able, gpu=None, strict=False):
    """The findings, and the calls that would set up Paddle."""
    group = "" if gpu is None else f"gpus: {gpu}"
    config = parse(
        f"max_batch_size: 4 instance_group {{ {group} }} {tensor('input', 'x', [3])} {text}"
    )
    findings, options = list(fit(config, able, strict)), MagicMock()
    if all(finding.severity == "warning" for finding in findings):
        configure(options, ModelSource(Path(), 1, config), Placement("m_0", gpu))
    return findings, options


def test_the_xpu_parameters_reach_paddle():
    findings, options = fitted(XPU, Capabilities(xpus=2))
    assert findings == []
    options.enable_xpu.assert_called_once_with(
        l3_size=1024,
        l3_locked=True,
        conv_autotune=False,
        transformer_encoder_precision="int8",
        transformer_encoder_adaptive_seqlen=True,
        enable_multi_stream=False,
    )
    options.set_xpu_device_id.assert_called_once_with(1)
    assert options.set_xpu_config.call_args.args[0].context_gm_size == 2048
    options.disable_glog_info.assert_not_called()


@pytest.mark.parametrize(("xpus", "words"), [(0, "sees no XPU"), (1, "there is no XPU 1")])
def test_without_the_xpu_the_cpu_keeps_its_threads(xpus, words):
    [finding], options = fitted(XPU, Capabilities(xpus))
    assert words in finding.message
    options.enable_xpu.assert_not_called()
    options.set_cpu_math_library_num_threads.assert_called_once_with(3)
    assert fitted(XPU, Capabilities(xpus), strict=True)[0][0].severity == "error"


def test_the_tensorrt_blocks_reach_paddle():
    findings, options = fitted(tensorrt(), Capabilities(tensorrt=True), gpu=1)
    assert (findings, options.enable_use_gpu.call_args.args[1]) == ([], 1)
    assert (
        options.enable_tensorrt_engine.call_args.kwargs["precision_mode"] is options.Precision.Half
    )
    options.set_trt_dynamic_shape_info.assert_called_once_with(
        min_input_shape={"x": [1, 3]},
        optim_input_shape={"x": [2, 3]},
        max_input_shape={"x": [4, 3]},
    )
    [finding], options = fitted(tensorrt(), Capabilities(), gpu=1)
    assert "built without TensorRT" in finding.message
    options.enable_tensorrt_engine.assert_not_called()


@pytest.mark.parametrize(
    ("text", "severity", "words"),
    [
        (tensorrt(best=""), "error", "also needs a shape in opt_shape"),
        (tensorrt(best="2 4"), "error", "is [2,4], but the input's shape is [-1,3]"),
        (tensorrt(best="8 3"), "error", "min_shape <= opt_shape <= max_shape"),
        (tensorrt(high="2 3"), "warning", "allows 2 rows, but max_batch_size is 4"),
        (tensorrt().replace('"x"', '"y"'), "error", "no input 'y'"),
        (optimization(block("cpu", "paddle", threads="1")), "warning", "'threads' has no effect"),
        (optimization(block("cpu", "onnxruntime")), "warning", "Paddle runs the model on the CPU"),
    ],
    ids=lambda value: value[:20],
)
def test_blocks_are_checked_without_their_device(text, severity, words):
    finding = fitted(text, Capabilities())[0][0]
    assert (finding.severity, words in finding.message) == (severity, True)


def test_a_wrong_value_is_named():
    with pytest.raises(ConfigError, match="'precision' must be one of 'int8'"):
        settings(parse(XPU.replace("int8", "fp8")), "cpu")
    with pytest.raises(ConfigError, match="the shape of 'x' must be sizes"):
        settings(parse(tensorrt(low="1x3")), "gpu")


@needs_paddle
def test_paddle_takes_the_calls_for_devices_that_are_not_here():
    """Its Config checks the arguments of each call before it looks for the device."""
    script = f"""
import contextlib
from pathlib import Path
from paddle.inference import Config
from workbench._models.backends.base import ModelSource, Placement
from workbench._models.backends.fastdeploy import configure
from workbench._triton.config import parse

class Tolerant:
    def __getattr__(self, name):
        def call(*positional, **named):
            with contextlib.suppress(SystemError, RuntimeError):  # a wrong call is a TypeError
                print(name)
                return getattr(Config(), name)(*positional, **named)

        return Config.Precision if name == "Precision" else call

configure(Tolerant(), ModelSource(Path(), 1, parse({XPU!r})), Placement("m"))
configure(Tolerant(), ModelSource(Path(), 1, parse({tensorrt()!r})), Placement("m", 0))
"""
    calls = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"enable_xpu", "set_xpu_config", "set_trt_dynamic_shape_info"} <= set(calls)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    subprocess.run([sys.executable, "-c", MAKE], cwd=folder, check=True)
    return folder


@needs_paddle
@pytest.mark.parametrize("kind", ["json", "pdmodel"])
def test_it_is_batched_beside_tensorflow_and_answers_as_paddle(server, made, kind):
    import_tensorflow()
    shutil.copytree(made / kind, version_folder(server, FULL_BATCHES + XPU), dirs_exist_ok=True)
    model = server.load("m")
    scores = [next(iter(result.values())) for result in in_one_batch(model, [X[:1], X[1:]])]
    np.testing.assert_allclose(np.concatenate(scores), np.load(made / f"{kind}.npy"), atol=1e-6)
    [notice] = model.notices
    assert "sees no XPU" in notice
    [served] = model.config["optimization"]["execution_accelerators"]["cpu_execution_accelerator"]
    assert served == {"name": "paddle", "parameters": {"cpu_threads": "3", "use_paddle_log": "1"}}
    assert "paddle" not in sys.modules


@needs_paddle
def test_inspect_and_broken_files(server, made):
    folder = shutil.copytree(made / "json", version_folder(server), dirs_exist_ok=True)
    model = inspected(server)
    assert model.metadata()["outputs"][0]["shape"] == [-1, 2]
    (folder / "model.json").write_text('{"base_code": ')
    with pytest.raises(WorkbenchError, match="is not a Paddle inference program"):
        server.load("m")
    (folder / "model.pdiparams").unlink()
    with pytest.raises(WorkbenchError, match=r"model\.pdiparams is missing"):
        server.load("m")


@needs_paddle
def test_add_takes_a_program_with_its_weights(server, made, tmp_path):
    for suffix in ("json", "pdiparams"):
        shutil.copy(made / f"json/model.{suffix}", tmp_path / f"inference.{suffix}")
    (scores,) = server.add("m", tmp_path / "inference.json").infer(X).values()
    np.testing.assert_allclose(scores, np.load(made / "json.npy"), atol=1e-6)
    (tmp_path / "inference.pdiparams").unlink()
    with pytest.raises(WorkbenchError, match=r"inference\.pdiparams is missing"):
        server.add("m", tmp_path / "inference.json")
