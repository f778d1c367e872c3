"""Each backend through the server, against its runtime called directly with its own defaults.

Each function here stores a model and returns the direct call. H2O is left out, as training a model
needs its cluster, and TensorRT, as it needs a GPU.
"""

import importlib.util
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from bench import calls_per_second, report
from clients import http_request, wrk

from tests.lab.simulation.models import dense_network
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.openvino import runtime as import_openvino

_WIDTHS = [64, 512, 512, 10]
_ROWS = np.random.default_rng(0).random((1024, _WIDTHS[0]), np.float32)
_TARGETS = _ROWS[:, :8].sum(axis=1)
_PMML = """<PMML xmlns="http://www.dmg.org/PMML-4_4" version="4.4"><Header/>
<DataDictionary>{}<DataField name="y" optype="continuous" dataType="double"/></DataDictionary>
<RegressionModel functionName="regression">
<MiningSchema>{}<MiningField name="y" usageType="target"/></MiningSchema>
<RegressionTable intercept="0">{}</RegressionTable></RegressionModel></PMML>"""
_PMML_COLUMN = (
    '<DataField name="x{}" optype="continuous" dataType="double"/>',
    '<MiningField name="x{}"/>',
    '<NumericPredictor name="x{}" coefficient="0.5"/>',
)


def _configure(folder, backend, output="y", width=_WIDTHS[-1], datatype="FP32"):
    """Returns the version's folder."""
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(f"""
backend: "{backend}" max_batch_size: {len(_ROWS)} instance_group {{ kind: KIND_CPU count: 1 }}
input {{ name: "x" data_type: TYPE_FP32 dims: {_WIDTHS[0]} }}
output {{ name: "{output}" data_type: TYPE_{datatype} dims: {width} }}""")
    return folder / "1"


def _layers(nn):
    pairs = [(nn.Linear(*shape), nn.ReLU()) for shape in itertools.pairwise(_WIDTHS)]
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def _onnx(folder):
    import onnxruntime

    dense_network(folder, _WIDTHS)
    session = onnxruntime.InferenceSession(_configure(folder, "onnxruntime") / "model.onnx")
    return lambda x: session.run(None, {"x": x})


def _savedmodel(folder):
    tf, path = import_tensorflow(), _configure(folder, "tensorflow") / "model.savedmodel"
    module = tf.Module()
    module.weights = [tf.Variable(tf.random.normal(each)) for each in itertools.pairwise(_WIDTHS)]

    @tf.function(input_signature=[tf.TensorSpec([None, _WIDTHS[0]], name="x")])
    def network(x):
        for matrix in module.weights[:-1]:
            x = tf.nn.relu(x @ matrix)
        return {"y": x @ module.weights[-1]}

    tf.saved_model.save(module, path, network)
    loaded = tf.saved_model.load(path)
    return lambda x: loaded.signatures["serving_default"](x=tf.constant(x))["y"].numpy()


def _torchscript(folder):
    import torch

    network = torch.jit.script(_layers(torch.nn).eval())
    network.save(_configure(folder, "pytorch") / "model.pt")
    return torch.inference_mode()(lambda x: network(torch.from_numpy(x)).numpy())


def _pt2(folder):
    import torch

    rows = torch.export.Dim("rows", max=len(_ROWS))
    example = (torch.from_numpy(_ROWS[:2].copy()),)
    program = torch.export.export(_layers(torch.nn).eval(), example, dynamic_shapes=[{0: rows}])
    torch.export.save(program, _configure(folder, "pytorch") / "model.pt2")
    network = program.module()
    return torch.inference_mode()(lambda x: network(torch.from_numpy(x)).numpy())


def _openvino(folder):
    dense_network(folder, _WIDTHS)
    openvino, version = import_openvino(), _configure(folder, "openvino")
    model = openvino.Core().read_model(version / "model.onnx")
    openvino.save_model(model, version / "model.xml", compress_to_fp16=False)
    return openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def _paddle(folder):
    import paddle

    stem = _configure(folder, "fastdeploy", "fetch_name_0") / "model"
    inputs = [paddle.static.InputSpec([None, _WIDTHS[0]], name="x")]
    paddle.jit.save(_layers(paddle.nn), str(stem), input_spec=inputs)
    options = paddle.inference.Config(f"{stem}.json", f"{stem}.pdiparams")
    options.disable_glog_info()
    predictor = paddle.inference.create_predictor(options)
    return lambda x: predictor.run([paddle.to_tensor(x)])[0].numpy()


def _dali(folder):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=len(_ROWS), num_threads=2, device_id=None, prefetch_queue_depth=1)
    def normalized():
        return fn.normalize(fn.external_source(name="x", dtype=types.FLOAT, ndim=1))

    file = _configure(folder, "dali", width=_WIDTHS[0]) / "model.dali"
    normalized().serialize(filename=str(file))
    pipeline = normalized()
    return lambda x: pipeline.run(x=x)[0].as_array()


def _sklearn(folder):
    import joblib
    from sklearn.ensemble import RandomForestRegressor

    forest = RandomForestRegressor(20, max_features=8, random_state=0).fit(_ROWS, _TARGETS)
    joblib.dump(forest, _configure(folder, "sklearn", "prediction", 1, "FP64") / "model.joblib")
    return forest.predict


def _xgboost(folder):
    import xgboost

    booster = xgboost.train({"max_depth": 5}, xgboost.DMatrix(_ROWS, _TARGETS), 100)
    booster.save_model(_configure(folder, "xgboost", "prediction", 1) / "xgboost.json")
    return booster.inplace_predict


def _pmml(folder):
    import pypmml

    text = _PMML.format(*("".join(map(each.format, range(_WIDTHS[0]))) for each in _PMML_COLUMN))
    (_configure(folder, "pmml", "prediction", 1, "FP64") / "model.pmml").write_text(text)
    pypmml.PMMLContext.getOrCreate(gateway="jpype")
    return pypmml.Model.fromString(text).predict


# The module that each needs, and its function.
_BACKENDS = {
    "ONNX Runtime": ("onnxruntime", _onnx),
    "TensorFlow": ("tensorflow", _savedmodel),
    "TorchScript": ("torch", _torchscript),
    "PyTorch .pt2": ("torch", _pt2),
    "OpenVINO": ("openvino", _openvino),
    "Paddle": ("paddle", _paddle),
    "DALI": ("nvidia.dali", _dali),
    "scikit-learn": ("sklearn", _sklearn),
    "XGBoost": ("xgboost", _xgboost),
    "PMML": ("pypmml", _pmml),
}


def backends(bench):
    """A process for each, since some frameworks crash beside others."""
    for label, (module, _) in _BACKENDS.items():
        if not all(map(importlib.util.find_spec, (module.partition(".")[0], module))):
            report(label, f"{module} is not installed")
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(_compare, bench, label).result()


def _compare(bench, label):
    store = _BACKENDS[label][1]
    repository = bench.root / "backends" / store.__name__
    call = store(repository / "model")
    with bench.workbench(repository=repository) as server:
        for rows in (_ROWS[:1], _ROWS):
            served = partial(wrk, server.http, "model", http_request("x", rows, "binary"), 1)
            direct = partial(calls_per_second, partial(call, rows))
            bench.compare(f"{label} against a direct call, {len(rows)} rows", None, served, direct)
