"""`workbench env`: the driver, the GPUs, what each runtime sees, and what to install.

With --check, it also runs a tiny model along each path to the GPU.
"""

import argparse
import importlib.metadata
import pkgutil
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from workbench._base.child_process import ChildError, call_in_child
from workbench._base.display import Table

_CUDA = {"gpu": 12, "torch-gpu": 13}  # the major version that each extra's libraries are built for
_SECONDS = 180
_FAILS = "it fails"
_PIP = shlex.join([sys.executable, "-m", "pip"])
# The two packages share their files, and from 1.27 on the GPU one is built for CUDA 13.
_SWAP_ONNXRUNTIME = (
    f"{_PIP} uninstall -y onnxruntime onnxruntime-gpu && "
    f'{_PIP} install "onnxruntime-gpu[cuda,cudnn]<1.27"'
)


class Runtime(NamedTuple):
    title: str
    packages: tuple[str, ...]
    backend: str  # its class in `workbench._models.backends`


_RUNTIMES = (
    Runtime(
        "TensorRT",
        ("tensorrt-cu12", "tensorrt-cu13", "tensorrt"),
        "tensorrt.backend:TensorRTBackend",
    ),
    Runtime("TensorFlow", ("tensorflow",), "tensorflow.savedmodel:SavedModelBackend"),
    Runtime("ONNX Runtime", ("onnxruntime-gpu", "onnxruntime"), "onnx:OnnxBackend"),
    Runtime("PyTorch", ("torch",), "pytorch.backend:PyTorchBackend"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="run a tiny model along each path to the GPU, and compare its answers with the CPU's",
    )


def run(args: argparse.Namespace) -> int:
    from workbench._base import gpus

    readings = gpus.readings()
    if why := gpus.why_no_driver():
        print(f"Driver: none; {why}")
    else:
        print("Driver: {}, for CUDA up to {}".format(*gpus.driver_versions()))
    for gpu in readings:
        used, total = ((size or 0) / 2**30 for size in (gpu.memory_used, gpu.memory_total))
        memory = f", {used:.1f} of {total:.1f} GiB in use" if total else ""
        print(f"GPU {gpu.index}: {gpu.name}{memory}")
    versions = [_installed(runtime.packages) for runtime in _RUNTIMES]
    # With no GPU the answer is known, and the frameworks take seconds to start.
    asked = [r for r, version in zip(_RUNTIMES, versions, strict=True) if version and readings]
    with ThreadPoolExecutor() as pool:
        seen = dict(zip(asked, pool.map(_ask, asked), strict=True))
    rows = [
        (runtime.title, version or "not installed", seen.get(runtime, "none" if version else ""))
        for runtime, version in zip(_RUNTIMES, versions, strict=True)
    ]
    print(f"\n{Table(['Runtime', 'Package', 'GPUs that it sees'], rows).text()}\n")
    working = {runtime.title for runtime, answer in seen.items() if answer[:1].isdigit()}
    results = _check_paths(working, bool(readings)) if args.check else []
    if results:
        print(f"{Table(['Path', 'Result', 'Details'], results).text()}\n")
    advice = list(_advice(working, gpus.driver_versions()[1] if readings else None))
    print(*advice or ["Every installed runtime can use the GPU."], sep="\n")
    has_failed = any(answer.startswith(_FAILS) for answer in seen.values())
    return int(args.check and (has_failed or any(row[1] == "FAIL" for row in results)))


def _check_paths(working: set[str], has_gpu: bool) -> list[tuple[str, str, str]]:
    from workbench._base.frameworks import gpu_extra
    from workbench._models.doctor.gpu_check import PATHS

    needs = {
        "TensorRT": f"the {gpu_extra()} extra",
        "TensorFlow": "the gpu extra",
        "ONNX Runtime": "onnxruntime-gpu",
        "PyTorch": "the torch-gpu extra",
    }
    return [
        (title, *_check(title))
        if path.runtime in working
        else (title, "not run", f"it needs {'' if has_gpu else 'a GPU and '}{needs[path.runtime]}")
        for title, path in PATHS.items()
    ]


def _check(title: str) -> tuple[str, str]:
    """In a process of its own, and with an empty cache, so that each engine is really built."""
    from workbench._models.doctor.gpu_check import check_path

    try:
        with tempfile.TemporaryDirectory() as cache:
            closeness = call_in_child(
                check_path, title, environment={"XDG_CACHE_HOME": cache}, timeout=_SECONDS
            )
    except ChildError as error:
        return "FAIL", " ".join(str(error).split())[:400]
    return "pass", f"it answers as the CPU does, {closeness}"


def _installed(packages: Sequence[str]) -> str:
    found = (each for name in packages for each in importlib.metadata.distributions(name=name))
    return ", ".join(dict.fromkeys(f"{each.name} {each.version}" for each in found))


def _ask(runtime: Runtime) -> str:
    """In a process of its own, since a broken CUDA installation may crash the one that asks."""
    try:
        return ", ".join(call_in_child(_list_gpus, runtime.backend, timeout=_SECONDS)) or "none"
    except ChildError as error:
        return f"{_FAILS}: {' '.join(str(error).split())[:200]}"


def _list_gpus(name: str) -> list[str]:
    from workbench._models.backends.out_of_process import OutOfProcessBackend

    backend = pkgutil.resolve_name(f"workbench._models.backends.{name}")
    gpus = backend.gpus_in_child() if issubclass(backend, OutOfProcessBackend) else backend().gpus()
    return list(map(str, gpus))


def _advice(working: set[str], driver_cuda: int | None) -> Iterator[str]:
    """`driver_cuda` is None where there is no GPU."""
    from workbench._base.frameworks import gpu_extra, install_command
    from workbench._models.backends.tensorrt.library import why_unusable

    extra = gpu_extra()
    is_mixed = _installed(["onnxruntime"]) and _installed(["onnxruntime-gpu"])
    if is_mixed:
        yield "onnxruntime and onnxruntime-gpu have overwritten each other's files. Run:"
        yield f"  {_SWAP_ONNXRUNTIME}"
    if _installed(["nvidia-cudnn-cu12"]) and _installed(["nvidia-cudnn-cu13"]):
        yield "The cuDNN packages for CUDA 12 and 13 have overwritten each other's files. Make a"
        yield "new environment, with either the gpu extra or the torch-gpu extra."
    if driver_cuda is None:
        yield "Models run on the CPU. For an NVIDIA GPU, install its driver, then run:"
        yield f"  {install_command(extra)}"
        return
    if driver_cuda < _CUDA[extra]:
        yield f"Update NVIDIA's driver: the {extra} extra needs one for CUDA {_CUDA[extra]}."
    if "TensorRT" not in working:
        yield f"TensorRT: {why_unusable() or 'see its failure above'}"
    if extra == "torch-gpu":
        if "PyTorch" not in working:
            yield f"PyTorch needs its CUDA {_CUDA[extra]} build; pytorch.org gives the command."
        yield "Beside PyTorch, SavedModels and ONNX models use a GPU by the tensorrt accelerator."
        return
    if "TensorFlow" not in working:
        yield "TensorFlow uses a GPU on Linux, WSL included, after:"
        yield f"  {install_command('gpu')}"
    if "ONNX Runtime" not in working and not is_mixed:
        yield "An ONNX model reaches the GPU through the tensorrt accelerator, or else after:"
        yield f"  {_SWAP_ONNXRUNTIME}"
    if "PyTorch" not in working and _installed(["torch"]):
        yield "PyTorch uses a GPU in an environment of its own, with the torch-gpu extra."
