"""The files that put Triton around an exported repository."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from workbench._base.cpus import TENSORFLOW_THREADS
from workbench._base.errors import RequestError
from workbench._deploy.deployment import Replicas, requests_to_fill
from workbench._triton.config import ModelConfig

HEADER = "# Written by `workbench export`.\n"
MODELS = "model_repository"
FILES = "outside_files"  # each under its full path
HUB_CACHE = "opt/huggingface"
PLATFORM = "linux/amd64"
TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:26.09-py3"
_HTTP, _GRPC, _METRICS = 8000, 8001, 8002
_CACHE_BYTES = 64 << 20
_CPU_PERCENT = 70
_USER = 1000  # triton-server, in Triton's image
_THREAD_VARIABLES = (
    *TENSORFLOW_THREADS,
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)
_IMAGE = re.compile(
    r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.ASCII
)


@dataclass(frozen=True)
class Service:
    name: str
    image: str
    configs: Sequence[ModelConfig]
    requirements: Sequence[str]
    gpus: int
    files: Path  # the folder of those from outside the repository, which may not exist
    working_directory: Path | None  # where a model finds its files by a relative path


def service_name(folder: str) -> str:
    """Kubernetes wants a DNS label, and KServe adds suffixes to it."""
    words = re.sub(r"[^a-z0-9]+", "-", folder.lower()).lstrip("-0123456789")
    return words[:40].rstrip("-") or "models"


def checked_image(image: object) -> str:
    if not isinstance(image, str) or not _IMAGE.fullmatch(image):
        raise RequestError(
            f"{image!r:.100} is not an image's name; write it like registry.example.com/digits:1"
        )
    return image


def image_files(service: Service) -> dict[str, str]:
    command = ["tritonserver", "--model-repository=/models"]
    if any(config.response_cache.enable for config in service.configs):
        command.append(f"--cache-config=local,size={_CACHE_BYTES}")
    lines = [f"ARG TRITON_IMAGE={TRITON_IMAGE}", "FROM ${TRITON_IMAGE}"]
    files = {}
    if service.requirements:
        files["requirements.txt"] = "".join(f"{each}\n" for each in service.requirements)
        lines += [
            "COPY requirements.txt /opt/requirements.txt",
            "RUN python3 -m pip install --no-cache-dir --break-system-packages"
            " -r /opt/requirements.txt",
        ]
    if service.files.exists():  # the copy also sets the modes of the folders on the way
        lines += [f"COPY {FILES} /", "RUN chmod 1777 /tmp"]
    if (service.files / HUB_CACHE).exists():
        lines.append(f"ENV HF_HUB_CACHE=/{HUB_CACHE} HF_HUB_OFFLINE=1")
    if service.working_directory:
        lines.append(f"WORKDIR {_quoted(service.working_directory)}")
    lines += [
        f"COPY --chown={_USER}:{_USER} {MODELS} /models",
        f"USER {_USER}:{_USER}",
        "ENV HOME=/tmp",  # libraries keep their caches there
        f"EXPOSE {_HTTP} {_GRPC} {_METRICS}",
        f"CMD {json.dumps(command)}",
    ]
    return {"Dockerfile": HEADER + "".join(f"{line}\n" for line in lines), **files}


def _quoted(path: Path) -> str:
    if not str(path).isprintable():
        raise RequestError(f"a Dockerfile cannot name the folder {str(path)!r}; work in another")
    return '"' + re.sub(r'([\\"$])', r"\\\1", path.as_posix()) + '"'


def digest_of(folder: Path) -> str:
    """It changes with any file that goes into the image."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(bytes(path.relative_to(folder)))
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12]


def tagged(image: str, digest: str) -> str:
    """A tag that the user chose stays."""
    return image if ":" in image.rpartition("/")[2] else f"{image}:{digest}"


def compose_file(service: Service) -> str:
    triton: dict[str, Any] = {
        "build": ".",
        "image": service.image,
        # Triton has no authentication, and Docker's published ports bypass a host's firewall.
        "ports": [f"127.0.0.1:{port}:{port}" for port in (_HTTP, _GRPC, _METRICS)],
        "shm_size": "1gb",  # Python models get their tensors through shared memory
        "restart": "unless-stopped",
        "stop_grace_period": "40s",  # Triton drains for up to 30
        "healthcheck": {
            "test": ["CMD", "curl", "--fail", f"http://localhost:{_HTTP}/v2/health/ready"],
            "interval": "10s",
            "start_period": "10m",  # TensorRT may build an engine first
        },
    }
    if service.gpus:
        device = {"driver": "nvidia", "count": service.gpus, "capabilities": ["gpu"]}
        triton["deploy"] = {"resources": {"reservations": {"devices": [device]}}}
    return _yaml({"name": service.name, "services": {"triton": triton}})


def inference_service(
    service: Service, replicas: Replicas, scale_on: str, cpus: int, digest: str
) -> str:
    """With a container of its own, as KServe's Triton runtime lacks the models' packages."""
    by_cpu = scale_on == "cpu"
    resources: dict[str, Any] = {"cpu": str(cpus), "memory": "8Gi"}
    if service.gpus:
        resources["nvidia.com/gpu"] = str(service.gpus)
    container = {
        "name": "kserve-container",
        "image": service.image,
        "imagePullPolicy": "Always",  # a node may hold an earlier image with a tag of the user's
        "env": [
            # With this, a changed model is a changed manifest, and so is rolled out.
            {"name": "EXPORT_DIGEST", "value": digest},
            *({"name": name, "value": str(cpus)} for name in _THREAD_VARIABLES),
        ],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "ports": [{"containerPort": _HTTP, "protocol": "TCP"}],
        "readinessProbe": {"httpGet": {"path": "/v2/health/ready", "port": _HTTP}},
        "resources": {"requests": resources, "limits": dict(resources)},
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }
    annotations = {
        "serving.kserve.io/deploymentMode": "Standard" if by_cpu else "Knative",
        "prometheus.kserve.io/port": str(_METRICS),
        "prometheus.kserve.io/path": "/metrics",
    }
    predictor = {
        "minReplicas": replicas.fewest,
        "maxReplicas": replicas.most,
        "scaleMetric": scale_on,
        "scaleTarget": _CPU_PERCENT if by_cpu else requests_to_fill(service.configs),
        "containers": [container],
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],
    }
    return _yaml(
        {
            "apiVersion": "serving.kserve.io/v1beta1",
            "kind": "InferenceService",
            "metadata": {"name": service.name, "annotations": annotations},
            "spec": {"predictor": predictor},
        }
    )


def _yaml(document: dict[str, Any]) -> str:
    return HEADER + yaml.safe_dump(document, sort_keys=False)
