"""Two public tutorials' configs, model.py, clients and command line, read from their text."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import tritonclient.grpc as grpcclient
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from tests.models.python_backend.models import write
from workbench._api.examples import examples_root

SUM_OF_THREE = """
class TritonPythonModel:
    def execute(self, requests):
        sums = [sum(tensor.as_numpy() for tensor in request.inputs()) for request in requests]
        return [pb.InferenceResponse([pb.Tensor("output", total)]) for total in sums]
"""
# For each of the first client's kinds of input: a model for it, its type and its dims.
ECHOES = {
    "uint8": ("test_triton", "TYPE_UINT8", [-1]),
    "string": ("test_strings", "TYPE_STRING", [-1]),
    "fp32_chw": ("test_floats", "TYPE_FP32", [224, 224, 3]),
}


class Tutorial:
    def __init__(self, path):
        self.text = path.read_text()

    def between(self, start, end):
        first = self.text.index(start)
        return self.text[first : self.text.index(end, first)]


@pytest.fixture(scope="module")
def first(shared):
    return Tutorial(shared / "tutorials/config-python-backend-perf.txt")


@pytest.fixture(scope="module")
def second(shared):
    return Tutorial(shared / "tutorials/http-multi-input.txt")


def tensor(side, name, data_type, dims):
    return f'{side} {{ name: "{name}" data_type: {data_type} dims: {dims} }}\n'


def write_echo(first, repository, name, data_type, dims, more=""):
    config = tensor("input", "INPUT", data_type, dims) + tensor("output", "OUTPUT", data_type, dims)
    file = write(repository, name, "", f'backend: "python"\n{config}{more}')
    code = first.between("import json\n", "其他注意事项")
    file.write_text(re.sub(r"(?m)^(import|from) torch.*$", "", code))  # it never uses torch


def write_onnx(first, repository):
    """For the tutorial's config: the means of an image's first two channels."""
    config = first.between('name: "touchbreast_onnx"', "platform支持")
    (version := repository / "touchbreast_onnx" / "1").mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(config)
    graph = helper.make_graph(
        [
            helper.make_node("ReduceMean", ["INPUT"], ["means"], axes=[2, 3], keepdims=0),
            helper.make_node("MatMul", ["means", "pick"], ["OUTPUT"]),
        ],
        "means",
        [helper.make_tensor_value_info("INPUT", TensorProto.FLOAT, ["n", 3, 224, 224])],
        [helper.make_tensor_value_info("OUTPUT", TensorProto.FLOAT, ["n", 2])],
        [numpy_helper.from_array(np.eye(3, 2, dtype=np.float32), "pick")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(model, version / "touchbreast_model.onnx")


@contextmanager
def tritonserver(first, repository):
    """The tutorial's command, with our program, our folder and free ports."""
    _, *flags = shlex.split(first.between("tritonserver --log", "\n"))
    flags = [flag.replace("/app/models", str(repository)) for flag in flags]
    ports = ["--grpc-port", "0", "--http-port", "0", "--metrics-port", "0"]
    log = repository.with_suffix(".log")
    command = [sys.executable, "-m", "workbench", "serve", *flags, *ports]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            urls = {}
            while len(urls) < 3 and (line := process.stdout.readline()):
                urls.update(re.findall(r"Started (GRPC|HTTP|Metrics).* at (\S+)", line))
            yield SimpleNamespace(process=process, urls=urls, log=log)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def urls(first, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for echo in ECHOES.values():
        write_echo(first, repository, *echo)
    write_onnx(first, repository)
    shutil.copytree(examples_root() / "model_repository/add_sub", repository / "my_model")
    config = repository / "my_model/config.pbtxt"
    config.write_text(config.read_text().replace('"add_sub"', '"my_model"'))
    tensors = [tensor("input", n, "TYPE_INT32", [-1, -1]) for n in ("pixel_seq", "xy_seq", "text")]
    tensors.append(tensor("output", "output", "TYPE_INT32", [-1, -1]))
    write(repository, "model_1", SUM_OF_THREE, "".join(tensors))
    with tritonserver(first, repository) as server:
        assert server.urls, server.log.read_text()
        yield server.urls


@pytest.mark.parametrize("kind", ECHOES)
def test_the_grpc_client_against_the_model_py(first, urls, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_SERVER_URL", urls["GRPC"])
    Image.effect_mandelbrot((224, 224), (-2, -1, 1, 1), 50).convert("RGB").save("test_img.jpg")
    cv2 = SimpleNamespace(imread=lambda p: np.array(Image.open(p)), resize=lambda image, _: image)
    names = {"os": os, "cv2": cv2}
    exec(first.between("import tritonclient.grpc", "五、"), names)
    client = names["TritonInfer"](SimpleNamespace(input_data_type=kind, batch="True"))
    client.model_name = ECHOES[kind][0]
    sent = client.input_data.astype(bytes) if kind == "string" else client.input_data
    assert client.run().as_numpy("OUTPUT").tolist() == sent.tolist()


def test_the_model_py_completes_its_config(urls):
    with grpcclient.InferenceServerClient(urls["GRPC"]) as client:
        config = client.get_model_config("test_triton").config
    assert config.max_batch_size == 1
    assert config.HasField("dynamic_batching")


def test_the_onnx_config_is_served_as_written(urls):
    image = np.ones((4, 3, 224, 224), np.float32) * np.float32([1, 2, 3])[:, None, None]
    sent = grpcclient.InferInput("INPUT", image.shape, "FP32").set_data_from_numpy(image)
    with grpcclient.InferenceServerClient(urls["GRPC"]) as client:
        assert client.infer("touchbreast_onnx", [sent]).as_numpy("OUTPUT").tolist() == [[1, 2]] * 4
        config = client.get_model_config("touchbreast_onnx").config
    assert config.instance_group[0].count == 8
    assert config.dynamic_batching.max_queue_delay_microseconds == 5000


def test_finalize_runs_at_sigterm(first, tmp_path):
    write_echo(first, tmp_path / "models", *ECHOES["uint8"], "max_batch_size: 1")
    with tritonserver(first, tmp_path / "models") as server:
        assert "Cleaning up" not in server.log.read_text()
    assert server.process.returncode == 0
    assert "Cleaning up" in server.log.read_text()


def test_a_larger_max_batch_size_conflicts_with_the_model_py_as_in_triton(first, tmp_path):
    write_echo(first, tmp_path / "models", *ECHOES["uint8"], "max_batch_size: 4")
    with tritonserver(first, tmp_path / "models") as server:
        assert server.process.wait(60) == 1
    assert "config.pbtxt:4: configuration specified max_batch_size 4" in server.log.read_text()


@pytest.fixture
def http_script(second, urls):
    """The names that the second tutorial's snippets define, with its client connected."""
    names = {}
    for start, end in [
        ("import argparse", "定义推理函数"),
        ("def test_infer(", "1. 定义输入和输出"),
        ("def test_infer_no_outputs(", "1. 定义输入："),  # noqa: RUF001 - the page's own colon
        ("def create_triton_client", "通过这种方式"),
    ]:
        exec(second.between(start, end), names)
    names["torch"] = SimpleNamespace(tensor=lambda array, device: array)
    with names["create_triton_client"](urls["HTTP"]) as names["triton_client"]:
        yield names


def assert_sum_and_difference(result, a, b):
    assert result.as_numpy("OUTPUT0").tolist() == (a + b).tolist()
    assert result.as_numpy("OUTPUT1").tolist() == (a - b).tolist()


def test_the_http_example_with_and_without_named_outputs(second, http_script):
    exec(second.between('model_name = "my_model"', "另附"), http_script)
    for result in ("results_with_outputs", "results_no_outputs"):
        assert_sum_and_difference(http_script[result], http_script["input0"], http_script["input1"])


@pytest.mark.parametrize("function", ["test_infer", "test_infer_no_outputs"])
@pytest.mark.parametrize("compression", [("gzip", "deflate"), ("deflate", "gzip")])
def test_the_http_functions_with_headers_and_compression(http_script, function, compression):
    a, b = np.arange(32, dtype=np.int32).reshape(2, 1, 16)
    result = http_script[function]("my_model", a, b, {"X-Course": "1"}, *compression)
    assert_sum_and_difference(result, a, b)


def test_the_three_input_client(http_script):
    arrays = np.arange(18).reshape(3, 2, 3)
    output = http_script["triton_model_1"](http_script["triton_client"], *arrays, "cpu")
    assert output.tolist() == arrays.sum(axis=0).tolist()
