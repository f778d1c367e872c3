"""The served rate of ResNet-50 under TensorRT, as a share of the bare engine's. It needs a GPU.

The bare engine is the served one, run back to back on one stream with its input already on the
GPU. The served rate counts the same images sent over loopback HTTP from another process.
"""

import argparse
import sys
import tempfile
import time

import workbench as wb
from workbench._base.tensorflow import import_tensorflow
from workbench._models.backends.base import Placement
from workbench._models.backends.tensorrt import cuda, library

BATCH = 32
TARGET = 0.8
ACCELERATOR = """
optimization {{
  execution_accelerators {{ gpu_execution_accelerator {{
    name: "tensorrt" parameters {{ key: "precision_mode" value: "{precision}" }}
  }} }}
  cuda {{ graphs: true }}
}}
"""
CONFIG = f"max_batch_size: {BATCH} dynamic_batching {{ }} instance_group {{ count: 2 gpus: 0 }}"


def resnet50(pixel_type):
    """With random weights, which cost the same to run."""
    import_tensorflow()
    import keras

    image = keras.Input((224, 224, 3), dtype=pixel_type, name="image")
    scaled = keras.layers.Rescaling(1 / 255)(image)
    return keras.Model(image, keras.applications.ResNet50(weights=None)(scaled))


def bare_rate(model, seconds):
    instance = model._core._runtime.route(model.name, None).plan.load(Placement("bare", 0))
    [context], stream = instance._contexts, instance._stream  # warmed up at the full batch
    with cuda.on_gpu(0):
        batches, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            for _ in range(10):
                context.enqueue()
            stream.wait()
            batches += 10
    instance.close()
    return BATCH * batches / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["FP16", "FP32"], default="FP16")
    parser.add_argument("--pixels", choices=["uint8", "float32"], default="uint8")
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    if why := library.why_unusable():
        print(f"Skipped: {why}")
        return 0
    with (
        tempfile.TemporaryDirectory() as repository,
        wb.serve(repository, http_port=0, grpc_port=0, metrics_port=0) as server,
    ):
        model = server.add("resnet50", resnet50(args.pixels), format="onnx")
        model.apply(CONFIG + ACCELERATOR.format(precision=args.precision))
        print(*model.notices, sep="\n")
        bare = bare_rate(model, args.seconds)
        runs = model.benchmark([2, 4, 8], batch_size=BATCH, seconds=args.seconds).result()
    served = BATCH * max(run.throughput for run in runs)
    print(f"Bare engine: {bare:,.0f} images/s\nServed: {served:,.0f} images/s")
    print(f"Served / bare: {served / bare:.0%} (target {TARGET:.0%})")
    return int(served < TARGET * bare)


if __name__ == "__main__":
    sys.exit(main())
